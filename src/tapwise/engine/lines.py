"""A problem and the options that bear on it as one line of text, and files of such lines."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tapwise.engine import options
from tapwise.engine.options import Options
from tapwise.errors import ArgumentError
from tapwise.problems import notation

_CONSTRAINTS = [name for name in Options._fields if name != "search"]
_CONSTRAINT = re.compile(rf" ({'|'.join(_CONSTRAINTS)})=(\S*)")


def write_constraints(constraints: Options) -> str:
    """The words that follow a problem's own. Defaults are left out."""
    changed = {name: value for name, value in constraints.changed().items() if name in _CONSTRAINTS}
    values = {name: tuple(sorted(value)) if isinstance(value, frozenset) else value for name, value in changed.items()}
    return " ".join(f"{name}={notation.write_value(value)}" for name, value in values.items())


class Line(NamedTuple):
    place: str  # where it stands, for messages
    text: str
    comment: str

    @classmethod
    def of(cls, place: str, typed: str) -> "Line":
        text, _, comment = (" ".join(part.split()) for part in typed.partition("#"))
        return cls(place, re.sub(r" ?([=,]) ?", r"\1", text.lower()), comment)

    def split(self) -> tuple[str, dict[str, Any]]:
        """The problem's text, and the keywords for `tw.options`."""
        changes: dict[str, Any] = {}
        for name, value in _CONSTRAINT.findall(self.text):
            if name in changes:
                raise ArgumentError(f"{name} is given twice; expected it once")
            changes[name] = options.check(name, notation.read_value(value), name)
        return _CONSTRAINT.sub("", self.text), changes

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Adds the place to what is found wrong within."""
        try:
            yield
        except ArgumentError as error:
            raise ArgumentError(f"{self.place}: {error}") from None


def read_text(path: Path, name: str, expected: str) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ArgumentError(f"{name}: {error.strerror}; expected {expected}") from None
    except UnicodeDecodeError as error:
        raise ArgumentError(f"{name} has the byte {error.object[error.start]:#x}; expected UTF-8 text") from None


def read_lines(path: Path, name: str, expected: str = "a file of problems") -> list[Line]:
    """Those that hold more than a comment. `name` is how the user knows the file."""
    numbered = enumerate(read_text(path, name, expected).split("\n"), 1)
    lines = [line for number, typed in numbered if (line := Line.of(f"{name}, line {number}", typed)).text]
    if not lines:
        raise ArgumentError(f"{name} holds no problem; expected one on each line")
    return lines
