"""What this machine has to spare."""

import contextlib
from pathlib import Path


def free_memory() -> int:
    import psutil

    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # a container sees its host's memory, but may use only this much
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free
