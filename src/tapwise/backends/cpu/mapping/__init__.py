"""Applies a routine on vectors to each element of one or two arrays, whatever their strides."""
