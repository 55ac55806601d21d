"""Checks and times tapwise beside other libraries. See docs/benchmarking.md."""
