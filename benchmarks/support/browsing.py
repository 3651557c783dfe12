"""A new `marin browse` to measure."""

import contextlib
import re
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path


def seconds_for(work: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def fetch(url: str) -> str:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        return response.read().decode()


@contextlib.contextmanager
def fresh_server(prefix: str) -> Iterator[tuple[str, int]]:
    """Its URL and its process id. It has answered one request, for its icon."""
    command = [sys.executable, "-m", "marin", "browse", "--prefix", prefix, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout is not None
        try:
            (url,) = re.findall(r"http://\S+/", server.stdout.readline())
            fetch(f"{url}static/icon.svg")
            yield url, server.pid
        finally:
            server.terminate()


def peak_bytes(pid: int) -> int:
    """The most resident memory that a process has had, as Linux records it."""
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) * 1024
