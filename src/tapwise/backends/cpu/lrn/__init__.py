"""Local response normalisation."""

from tapwise.backends.cpu.lrn.passes import Backward, Forward

__all__ = ["Backward", "Forward"]
