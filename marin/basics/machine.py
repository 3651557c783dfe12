"""What this machine has to spare."""

import contextlib
import os
from pathlib import Path


def free_memory() -> int:
    import psutil

    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # a container sees its host's memory, but may use only this much
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # a container sees its host's cores, but may have only this quota
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, max(1, quota // period))
    return cores
