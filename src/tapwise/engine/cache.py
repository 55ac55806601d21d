"""The tuning cache: a JSON file for each entry, in a folder for each family of problems.

No file is ever changed in place and none is shared between entries, so processes need no lock.
"""

import contextlib
import json
import logging
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from tapwise import environment, files
from tapwise.engine.entries import Entry
from tapwise.errors import ArgumentError

FORMAT = 1  # of exported files
_MOST_BYTES = 1 << 20  # of an entry's file

_log = logging.getLogger("tapwise")
_unsaved: dict[str, dict[str, Entry]] = {}  # by family and identity, where the folder cannot be written


def folder() -> Path:
    return environment.cache_dir() / "tuning"


def entries(family: str | None = None) -> list[Entry]:
    """Those of one family, or all. A file that is not the entry that its name promises is passed over."""
    pattern = f"{files.digest(family) if family else '*'}/*.json"
    found = []
    with contextlib.suppress(OSError):
        found = [entry for path in sorted(folder().glob(pattern)) if (entry := _read(path))]
    return [*_unsaved.get(family or "", {}).values(), *found]


def remember(entry: Entry) -> None:
    """A folder that cannot be written costs only persistence."""
    try:
        save(entry)
    except OSError as error:
        _log.warning("a tuning result will last only for this process: %s", error)
        _unsaved.setdefault(entry.family, {})[entry.identity] = entry


def save(entry: Entry) -> None:
    path = _path(entry)
    path.parent.mkdir(parents=True, exist_ok=True)
    files.replace(path, json.dumps(entry.as_json()).encode())


def clear() -> None:
    _unsaved.clear()
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(folder())


def export(exported: Iterable[Entry]) -> str:
    return json.dumps({"format": FORMAT, "entries": [entry.as_json() for entry in exported]}, indent=1) + "\n"


def read_export(text: str, name: str) -> Iterator[Entry]:
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{name} is not JSON ({error}); expected a file from `tapwise cache export`") from None
    if not isinstance(data, dict) or "format" not in data:
        raise ArgumentError(f"{name} has no format; expected a file from `tapwise cache export`")
    if data["format"] != FORMAT or not isinstance(data.get("entries"), list):
        raise ArgumentError(f"{name} has format {data['format']!r}; expected format {FORMAT}, with a list of entries")
    for number, item in enumerate(data["entries"], 1):
        try:
            yield Entry.from_json(item)
        except ArgumentError as error:
            raise ArgumentError(f"{name}, entry {number}: {error}") from None


def _path(entry: Entry) -> Path:
    return folder() / files.digest(entry.family) / f"{files.digest(entry.identity)}.json"


def _read(path: Path) -> Entry | None:
    try:
        with path.open("rb") as file:
            entry = Entry.from_json(json.loads(file.read(_MOST_BYTES)))
    except (OSError, ValueError, RecursionError) as error:
        _log.debug("passed over %s: %s", path, error)
        return None
    return entry if _path(entry) == path else None
