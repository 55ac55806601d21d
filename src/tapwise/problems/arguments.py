"""Checks that turn what a user passed into plain numbers, or say what is wrong with it."""

import numbers
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tapwise.errors import ArgumentError

#: The types that `integers` leaves as they are. A tracer adds that of its symbolic sizes.
SIZE_TYPES: set[type] = {int}


def plain(value: Any) -> Any:
    """`value` with built-in numbers, strings and tuples in place of their look-alikes, such as NumPy's numbers."""
    if value is None or type(value) in SIZE_TYPES or type(value) in (float, str, bool):
        return value
    if is_sequence(value) or isinstance(value, range) or (isinstance(value, np.ndarray) and value.ndim):
        return tuple(map(plain, value))
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return str.__str__(value) if isinstance(value, str) else value


def integer(name: str, value: Any, least: int | None = None) -> int:
    """`value` as an int of at least `least`."""
    if not _is_integer(value) or (least is not None and value < least):
        bound = "" if least is None else f" of at least {least}"
        raise ArgumentError(f"{name} is {value!r}; expected an integer{bound}")
    return int(value)


def integers(name: str, values: Any, least: int | None = None) -> tuple[int, ...]:
    """`values` as a tuple of ints, each at least `least`."""
    is_plain = type(values) is tuple and SIZE_TYPES.issuperset(map(type, values))  # the usual case, and a quick one
    are_integers = is_plain or (is_sequence(values) and all(map(_is_integer, values)))
    if not are_integers or (least is not None and any(value < least for value in values)):
        bound = "" if least is None else f" of at least {least}"
        raise ArgumentError(f"{name} is {values!r}; expected a sequence of integers{bound}")
    return tuple(values if is_plain else map(int, values))


def per_axis(name: str, value: Any, rank: int, least: int) -> tuple[int, ...]:
    """One int for each of `rank` axes, from a single int or a sequence."""
    if not is_sequence(value):
        return (integer(name, value, least),) * rank
    if len(value) not in (1, rank):
        raise ArgumentError(f"{name} is {value!r}; expected one integer, or one for each of {rank} spatial axes")
    return integers(name, value, least) * (rank // len(value))


def check_64_bits(**values: Sequence[int]) -> None:
    """Kernels receive their settings as signed 64-bit integers."""
    for name, amounts in values.items():
        if any(amount >= 2**63 for amount in amounts):
            raise ArgumentError(f"{name} holds {max(amounts)}; expected less than 2**63")


def groups(value: Any, in_channels: int, out_channels: int) -> int:
    """`value` as a number of groups for a convolution with these channels."""
    count = integer("groups", value, least=1)
    if in_channels % count or out_channels % count:
        raise ArgumentError(
            f"groups is {count}; expected it to divide the {in_channels} input and {out_channels} output channels"
        )
    return count


def real(name: str, value: Any) -> float:
    """`value` as a finite float."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) <= sys.float_info.max:
        raise ArgumentError(f"{name} is {value!r}; expected a finite number")
    return float(value)


def real_pair(name: str, value: Any) -> tuple[float, float]:
    """`value` as two floats."""
    if not is_sequence(value) or len(value) != 2:
        raise ArgumentError(f"{name} is {value!r}; expected a pair of numbers")
    return real(f"{name}[0]", value[0]), real(f"{name}[1]", value[1])


def one_of(name: str, value: Any, choices: Sequence[str]) -> str:
    """`value`, which must be among `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}")
    return value


def is_sequence(value: object) -> bool:
    return isinstance(value, (tuple, list))


def _is_integer(value: object) -> bool:
    return type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool))
