"""How operands and settings are spelled in a problem's one-line text. See docs/problems.md."""

import re
from collections.abc import Mapping
from typing import Any

from tapwise.errors import ArgumentError
from tapwise.problems import dtypes
from tapwise.problems.spec import Spec, channels_last, dense_strides

_SPEC = re.compile(r"(?P<shape>scalar|[0-9]+(x[0-9]+)*)(@(?P<strides>-?[0-9]+(,-?[0-9]+)*))?(?P<marks>(:\w+)*)")


def write_line(name: str, operands: Mapping[str, Spec], settings: Mapping[str, Any]) -> str:
    first = next(iter(operands.values()))
    words = [name, first.dtype, "cuda" if first.device == "cuda:0" else first.device]
    words += [f"{key}={write_spec(spec, first.dtype)}" for key, spec in operands.items()]
    words += [f"{key}={write_value(value)}" for key, value in settings.items()]
    return " ".join(words)


def write_spec(spec: Spec, usual_dtype: str) -> str:
    text = "x".join(map(str, spec.shape)) or "scalar"
    if spec.strides != dense_strides(spec.shape):
        is_last = spec.ndim > 2 and spec.strides == dense_strides(spec.shape, channels_last(spec.ndim))
        text += ":last" if is_last else "@" + ",".join(map(str, spec.strides))
    if spec.dtype != usual_dtype:
        text += f":{spec.dtype}"
    return text if spec.aligned else f"{text}:unaligned"


def read_spec(name: str, text: str, dtype: str, device: str) -> Spec:
    match = _SPEC.fullmatch(text)
    if match is None:
        raise ArgumentError(f"{name} is {text!r}; expected an array such as 8x64x56x56, 8x64x56x56:last or 4x4@1,4")
    shape = () if match["shape"] == "scalar" else tuple(map(int, match["shape"].split("x")))
    strides = tuple(map(int, match["strides"].split(","))) if match["strides"] else None
    aligned = True
    for mark in match["marks"].split(":")[1:]:
        if mark == "last" and strides is None and len(shape) > 2:
            strides = dense_strides(shape, channels_last(len(shape)))
        elif mark == "unaligned":
            aligned = False
        elif mark in dtypes.BY_LOWER_CASE:
            dtype = dtypes.BY_LOWER_CASE[mark]
        else:
            raise ArgumentError(
                f"{name} has the mark {mark!r}; expected a dtype, 'unaligned', or 'last' on an image without strides"
            )
    return Spec(shape, dtype, strides, device, aligned)


def write_value(value: Any, separator: str = ",") -> str:
    if isinstance(value, tuple):
        return separator.join(write_value(item, ":") for item in value)
    return str(value).lower()


def read_value(text: str) -> Any:
    """A number or word, or a tuple of them separated by commas. Within a tuple, a colon joins a pair."""
    items = tuple(
        tuple(map(_read_atom, item.split(":"))) if ":" in item else _read_atom(item) for item in text.split(",")
    )
    return items if len(items) > 1 or ":" in text else items[0]


def _read_atom(text: str) -> Any:
    if re.fullmatch(r"[-+]?[0-9]+", text):
        return int(text)
    try:
        return float(text)
    except ValueError:
        return {"true": True, "false": False}.get(text, text)
