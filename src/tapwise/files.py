"""Files in the cache folder, which other processes may be reading and writing too."""

import hashlib
import os
import uuid
from pathlib import Path


def digest(text: str) -> str:
    """A file name for any text."""
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def replace(path: Path, contents: bytes) -> None:
    """Readers see the old file or the whole new one, even if this process is killed. It takes no lock."""
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        draft.write_bytes(contents)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
