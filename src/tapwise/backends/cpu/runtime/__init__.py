"""Compiles kernels, keeps them on disk and runs them on threads."""
