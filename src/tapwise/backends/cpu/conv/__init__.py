"""Convolution: a module or package for each family of algorithms, with its three passes."""
