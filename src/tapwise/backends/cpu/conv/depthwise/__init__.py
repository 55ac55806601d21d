"""Convolutions in which each group has one input channel, with channels in the lanes of a vector."""

from tapwise.backends.cpu.conv.depthwise.passes import BackwardData, BackwardFilter, Forward

__all__ = ["BackwardData", "BackwardFilter", "Forward"]
