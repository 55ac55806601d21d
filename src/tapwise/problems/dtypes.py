"""Element types, known by the names that NumPy and PyTorch share."""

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


def name_of(dtype: object) -> str:
    """The name of a type given as a string, a NumPy type or a PyTorch type."""
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    if name not in ITEMSIZE:
        raise ArgumentError(f"dtype is {name!r}; expected one of {', '.join(ITEMSIZE)}, in native byte order")
    return name


def accumulator(dtype: str) -> str:
    """The type in which values of `dtype` are summed."""
    return "float64" if dtype == "float64" else "float32"
