"""Asking Levanter about a model while an experiment is declared, without importing it.

Only Levanter knows its models' fields and weights, and importing it takes seconds. So a process of its own answers,
and each answer is kept in the user's cache folder.
"""

import atexit
import contextlib
import functools
import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from marin.basics.user_cache import cache_folder, remember
from marin.errors import MarinError

_ANSWERS = "marin.model.levanter.answers"
_ANSWERING_FILES = ("answers.py", "families.py", "hf_config.py")
_ANSWERING_PACKAGES = ("marin-levanter", "transformers")


def ask(question: str, **arguments: Any) -> Any:
    """What the function `question` of `answers` returns. Arguments and result are JSON."""
    return json.loads(_answer(json.dumps([question, arguments], sort_keys=True)))


@functools.cache
def _answer(request: str) -> str:
    file = cache_folder("models") / f"{hashlib.sha256((_versions() + request).encode()).hexdigest()[:32]}.json"
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # a damaged cache only costs time
        return json.dumps(json.loads(file.read_text())["answer"])
    text = _reply(request)
    if refusal := (reply := json.loads(text)).get("refusal"):
        raise MarinError(refusal)
    with contextlib.suppress(OSError):
        remember(file, text.encode())
    return json.dumps(reply["answer"])


@functools.cache
def _versions() -> str:
    from importlib.metadata import version

    code = "".join(Path(__file__).with_name(name).read_text() for name in _ANSWERING_FILES)
    return " ".join([*map(version, _ANSWERING_PACKAGES), code])


def _reply(request: str) -> str:
    # Tracing starts JAX, which would take this process's GPUs.
    if "levanter" in sys.modules and os.environ.get("JAX_PLATFORMS") == "cpu":
        from marin.model.levanter.answers import reply

        return reply(request)
    for _ in range(2):  # the process leaves when it has been idle
        process = _answering_process()
        assert process.stdin is not None
        assert process.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(f"{request}\n".encode())
            if line := process.stdout.readline():
                return line.decode()
        _answering_process.cache_clear()
    raise MarinError(f"Levanter could not be started to describe a model. Try `{sys.executable} -m {_ANSWERS}`.")


@functools.cache
def _answering_process() -> subprocess.Popen[bytes]:
    folders = filter(None, [str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH")])
    settings = {"JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(folders)}
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", _ANSWERS],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | settings,
    )
    atexit.register(process.communicate)
    atexit.register(process.kill)
    return process
