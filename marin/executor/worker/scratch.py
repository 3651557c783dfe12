"""`ctx.scratch`: a local folder that does not outlast its step, even one that is killed.

The step's process holds a lock on its folder, which the kernel drops however the process ends. Any folder of this
host that can be locked is therefore abandoned.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

_swept = False


def _prefix() -> str:
    """The start of this host's folders' names. Locks do not reach other hosts that share the temporary folder."""
    return f"marin-scratch-{socket.gethostname()}@"


@contextlib.contextmanager
def folder() -> Iterator[Path]:
    remove_abandoned(again=True)
    new = Path(tempfile.mkdtemp(prefix="marin-"))
    with _locked(new):  # before it gets the name that others look for
        path = new.rename(new.with_name(_prefix() + new.name.removeprefix("marin-")))
        try:
            yield path
        finally:
            _remove(path)


def remove_abandoned(*, again: bool) -> None:
    """Delete the scratch folders of killed steps. Listing is slow, so a process does it only once, unless `again`."""
    global _swept
    if _swept and not again:
        return
    _swept, prefix, top = True, _prefix(), Path(tempfile.gettempdir())
    with contextlib.suppress(OSError):
        for path in [top / name for name in os.listdir(top) if name.startswith(prefix)]:
            with contextlib.suppress(OSError), _locked(path):  # it is in use, or has just gone
                if path.lstat().st_uid == os.getuid():
                    _remove(path)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    for parent, folders, _ in os.walk(path):  # a step may have made a folder read-only
        for below in (os.path.join(parent, name) for name in folders):
            with contextlib.suppress(OSError):
                if not os.path.islink(below):
                    os.chmod(below, 0o700)
    shutil.rmtree(path, ignore_errors=True)
