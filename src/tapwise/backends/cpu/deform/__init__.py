"""Deformable convolution: samples are gathered a tile at a time, and multiplied while they are still in cache."""

from tapwise.backends.cpu.deform.backward import Backward
from tapwise.backends.cpu.deform.forward import Forward

__all__ = ["Backward", "Forward"]
