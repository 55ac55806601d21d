"""Copies between any two layouts, which convert and blend on the way."""

from tapwise.backends.cpu.relayout.runs import Copy, Gather, Pitched, Runs
from tapwise.backends.cpu.relayout.transpose import Transpose

__all__ = ["Copy", "Gather", "Pitched", "Runs", "Transpose"]
