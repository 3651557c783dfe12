"""Sending everything that a step prints, native libraries included, to its log in the store."""

from __future__ import annotations

import contextlib
import io
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from marin.executor.store.storage import is_local, storage_for

_SEGMENT_BYTES = 1 << 20
_UPLOAD_SECONDS = 5.0

debugging = threading.Event()  # set once a debugger has the terminal, which live progress would draw over


def segment_url(logs_url: str, stream: str, segment: int = 0) -> str:
    return f"{logs_url}/{stream}.{segment:05d}.log"


@contextlib.contextmanager
def capture(logs_url: str, stream: str) -> Iterator[None]:
    if is_local(logs_url):
        storage_for(logs_url).make_folder(logs_url)
        with open(segment_url(logs_url, stream), "ab", buffering=0) as log, _redirected(log.fileno()):
            yield
        return
    import tempfile

    with tempfile.TemporaryFile(buffering=0) as spool, _uploading(spool, logs_url, stream), _redirected(spool.fileno()):
        yield


@contextlib.contextmanager
def _uploading(spool: BinaryIO, logs_url: str, stream: str) -> Iterator[None]:
    """Upload the log as it grows. A bucket has no append, so the last segment is rewritten until it is full."""
    over = threading.Event()

    def upload() -> None:
        sent, last = 0, False
        while not last:
            last = over.wait(_UPLOAD_SECONDS)
            with contextlib.suppress(Exception):  # a log is not worth a run; the next round tries again
                while sent < os.fstat(spool.fileno()).st_size:
                    segment = sent // _SEGMENT_BYTES
                    data = os.pread(spool.fileno(), _SEGMENT_BYTES, segment * _SEGMENT_BYTES)
                    storage_for(logs_url).write(segment_url(logs_url, stream, segment), data)
                    sent = segment * _SEGMENT_BYTES + len(data)
                    if len(data) < _SEGMENT_BYTES:
                        break

    uploader = threading.Thread(target=upload, name="marin-log", daemon=True)
    uploader.start()
    try:
        yield
    finally:
        over.set()
        uploader.join()


class _Stream(io.TextIOWrapper):
    """A stand-in for stdout or stderr that never closes, since a step's logging handlers keep it for later steps."""

    def __init__(self, descriptor: int) -> None:
        raw = io.FileIO(descriptor, "w", closefd=False)
        super().__init__(raw, encoding="utf-8", errors="backslashreplace", write_through=True)

    def close(self) -> None:
        pass


@contextlib.contextmanager
def _redirected(log: int) -> Iterator[None]:
    if "bdb" in sys.modules and sys.gettrace():
        debugging.set()
        yield
        return
    with contextlib.ExitStack() as undo:
        for descriptor, name in ((1, "stdout"), (2, "stderr")):
            stream = getattr(sys, name)
            _flush(stream)
            saved = os.dup(descriptor)
            undo.callback(os.close, saved)
            undo.callback(os.dup2, saved, descriptor)
            undo.callback(_flush, stream)
            undo.callback(setattr, sys, name, stream)
            os.dup2(log, descriptor)
            setattr(sys, name, _Stream(descriptor))
        undo.callback(setattr, sys, "breakpointhook", sys.breakpointhook)
        sys.breakpointhook = _breakpoint_on_terminal(undo.close)
        yield


def _breakpoint_on_terminal(restore: Callable[[], None]) -> Callable[..., None]:
    def hook(*args: Any, **kwargs: Any) -> None:
        import pdb

        restore()
        debugging.set()
        pdb.Pdb().set_trace(sys._getframe(1))

    return hook


def _flush(stream: Any) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):
        stream.flush()
