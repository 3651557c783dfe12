"""Running a chat template, which is a stranger's program, in a process of its own.

Jinja's sandbox keeps a template from Python's internals, but not from looping for ever or filling the memory. So this
file is also the script of a child process that has limits on both, and that can open no file. It imports nothing of
Marin's, and ends when its parent does.
"""

import atexit
import contextlib
import functools
import importlib
import json
import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from datetime import datetime
from typing import Any, NoReturn

MOST_SECONDS = 5  # of processor time, for one rendering
MOST_MEMORY = 2**30
MOST_CHARACTERS = 2**25

_lock = threading.Lock()


class TemplateFailedError(Exception):
    """Says, as the end of a sentence about the template, why it gave no text."""


def render(template: str, variables: dict[str, Any], today: datetime) -> str:
    """The template's text for these JSON `variables`. `today` is the date that the template sees."""
    request = json.dumps([template, variables, today.isoformat(), MOST_SECONDS]).encode() + b"\n"
    with _lock:
        child, reply = _child(os.getpid()), b""
        assert child.stdin is not None
        assert child.stdout is not None
        try:
            with contextlib.suppress(BrokenPipeError):
                child.stdin.write(request)
                child.stdin.flush()
                reply = child.stdout.readline()
        finally:
            if not reply.endswith(b"\n"):  # it died, or we were interrupted and its answer would come out of turn
                _child.cache_clear()
                _end(child)
    if child.returncode == -signal.SIGPROF:
        raise TemplateFailedError(f"ran for more than {MOST_SECONDS} seconds")
    if child.returncode is not None:
        raise TemplateFailedError(f"ended the process that ran it, with status {child.returncode}")
    text, problem = json.loads(reply)
    if problem:
        raise TemplateFailedError(problem)
    return text


@functools.cache
def _child(parent: int) -> subprocess.Popen[bytes]:
    """The child of the process `parent`. A forked process must not share another's."""
    command, paths = [sys.executable, "-P", __file__], {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=paths, start_new_session=True)
    atexit.register(_end, child)
    return child


def _end(child: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), child:
        child.kill()


def _compiler() -> Callable[[str], Any]:
    """Compiles templates with the settings, tags and helpers that transformers gives them."""
    from jinja2 import TemplateError, ext, nodes, parser, sandbox

    class Generation(ext.Extension):
        """Some templates put this tag around the assistant's turns. Marin finds those turns without it."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: parser.Parser) -> nodes.Node:
            next(parser.stream)
            return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = lambda value, ensure_ascii=False, **options: json.dumps(
        value, ensure_ascii=ensure_ascii, **options
    )
    environment.globals["raise_exception"] = refuse
    return functools.lru_cache(maxsize=8)(environment.from_string)


def _serve() -> None:
    for module in ("encodings.unicode_escape", "html", "jinja2.debug", "pprint", "textwrap"):
        importlib.import_module(module)  # Jinja would import it later, when no file can be opened
    compiled = _compiler()
    for limit, most in ((resource.RLIMIT_AS, MOST_MEMORY), (resource.RLIMIT_NOFILE, 0), (resource.RLIMIT_CORE, 0)):
        with contextlib.suppress(ValueError):  # macOS has no limit on memory
            resource.setrlimit(limit, (most, most))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for line in sys.stdin.buffer:
        template, variables, today, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends this process, even inside a C function
        text = problem = None
        try:
            text = compiled(template).render(variables, strftime_now=datetime.fromisoformat(today).strftime)
            if len(text) > MOST_CHARACTERS:
                text, problem = None, f"wrote more than {MOST_CHARACTERS:,} characters"
        except MemoryError:
            problem = f"took more than {MOST_MEMORY >> 30} GiB of memory"
        except Exception as error:  # a template can raise anything
            problem = f"failed: {str(error)[:500] or type(error).__name__}"
        print(json.dumps([text, problem]), flush=True)


if __name__ == "__main__":
    _serve()
