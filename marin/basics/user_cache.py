"""Where Marin keeps what only saves time, and may be deleted."""

import os
import tempfile
from pathlib import Path


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "marin" / name


def remember(file: Path, data: bytes) -> None:
    """Write a file of the cache so that another process reads all of it or none."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as draft:
        draft.write(data)
    os.replace(draft.name, file)
