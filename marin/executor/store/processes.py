"""Naming a process, so that another on the same host can tell at once that it has died."""

import functools
import os
import socket
from pathlib import Path


@functools.cache
def _machine() -> str:
    """An id of this machine's space of process ids. Containers on one host each have their own."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return socket.gethostname()


def _born(pid: int) -> float | None:
    """When a living process started, which tells it from a later one with its pid."""
    if os.path.exists("/proc/self/stat"):
        # Ticks since boot: psutil's figure moves when the clock is set, which would make a living process look dead.
        try:
            state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        except (FileNotFoundError, ProcessLookupError):
            return None
        return None if state in (b"Z", b"X") else int(fields[18])
    import psutil

    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else process.create_time()
    except psutil.NoSuchProcess:
        return None


@functools.cache
def _describe(pid: int) -> dict:
    return {"host": socket.gethostname(), "machine": _machine(), "user": os.getuid(), "pid": pid, "born": _born(pid)}


def this_process() -> dict:
    return _describe(os.getpid())


def has_died(process: dict | None) -> bool:
    """Whether a process has certainly died. It is False in any doubt, as when another user's processes are hidden."""
    if not process or (process["machine"], process["user"]) != (_machine(), os.getuid()):
        return False
    return _born(process["pid"]) != process["born"]
