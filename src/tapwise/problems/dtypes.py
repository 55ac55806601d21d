"""Element types, known by the names that NumPy and PyTorch share."""

from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the names of bfloat16 and the float8 types)
import numpy as np

from tapwise.errors import ArgumentError

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
FLOAT8S = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu")
NUMBERS = (*FLOATS, *INTEGERS, *FLOAT8S, "bool", "complex64", "complex128")
#: So many bytes with no meaning of their own. Every other type, such as a record or a date, is moved as one of these.
OPAQUE = tuple(f"V{size}" for size in range(1, 17))
ITEMSIZE = {name: np.dtype(name).itemsize for name in NUMBERS + OPAQUE}
BY_LOWER_CASE = {name.lower(): name for name in ITEMSIZE}


def name_of(dtype: Any) -> str:
    """The name of a type given as a string, a NumPy type or a PyTorch type."""
    if type(dtype) is str and dtype in ITEMSIZE:
        return dtype
    name, itemsize = _name_and_size(dtype)
    if name not in ITEMSIZE and f"V{itemsize}" not in ITEMSIZE:
        raise ArgumentError(f"dtype is {name}; expected a type of plain data with 1 to 16 bytes, such as float32")
    return name if name in ITEMSIZE else f"V{itemsize}"


def _name_and_size(dtype: Any) -> tuple[str, int]:
    """The size is 0 unless an element's bytes are all that there is to it."""
    if (type(dtype).__module__, type(dtype).__name__) == ("torch", "dtype"):
        name = str(dtype).removeprefix("torch.")
        return name, 0 if name.startswith(("qint", "quint")) else dtype.itemsize
    try:
        element = np.dtype("" if dtype is None else dtype)
    except (TypeError, ValueError, SyntaxError):
        return repr(dtype), 0
    return str(element), 0 if element.hasobject else element.itemsize


def accumulator(dtype: str) -> str:
    """The type in which values of `dtype` are summed."""
    return "float64" if dtype == "float64" else "float32"
