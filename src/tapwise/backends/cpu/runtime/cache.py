"""Object files on disk. An entry starts with a checksum of its key and contents, so a damaged one is a miss."""

import contextlib
import hashlib
from pathlib import Path

from tapwise import environment, files

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def read(key: str) -> bytes | None:
    try:
        entry = _path(key).read_bytes()
    except OSError:
        return None
    checksum, code = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return code if checksum == _checksum(key, code) else None


def write(key: str, code: bytes) -> None:
    """Readers see a whole entry or none. A folder that cannot be written costs only persistence."""
    path = _path(key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        files.replace(path, _checksum(key, code) + code)


def _path(key: str) -> Path:
    return environment.cache_dir() / "cpu" / f"{files.digest(key)}.kernel"


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()
