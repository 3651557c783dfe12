"""Running a reward in processes of its own, so that one which hangs or crashes is reported with its rollout.

A thread could not be stopped, and would not even let the step go on while, say, a regular expression backtracks. This
module is also the program that those processes run.
"""

from __future__ import annotations

import contextlib
import faulthandler
import io
import itertools
import marshal
import math
import os
import pickle
import reprlib
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection, Pipe
from types import CodeType
from typing import Any

import cloudpickle

from marin.errors import MarinError
from marin.executor.fingerprint.check import CodeCheck
from marin.executor.fingerprint.graph import CodeReader
from marin.executor.fingerprint.live import Value
from marin.executor.worker.shipping import current_snapshot
from marin.posttrain.reinforcement.rewards import Reward

type Question = tuple[dict[str, Any], str]  # a prompt's record, and an answer to it

_SECONDS_TO_START = 600  # the reward's module may import large libraries
_SECONDS_TO_DIE = 5
_MOST_TRACE = 4000  # characters
# It reads a pipe that closes when the step's process ends, however that happens, and then kills its process group.
_GUARD = "/bin/sh", "-c", "read line; kill -s KILL 0"


class RewardError(MarinError):
    """The reward gave no score for the answer with index `index`. The message says what it did instead."""

    def __init__(self, problem: str, index: int = 0) -> None:
        super().__init__(problem)
        self.index = index


class Judges(contextlib.ExitStack):
    """`count` processes that share the answers out. Each call of `reward` may take `timeout` seconds. Close it."""

    def __init__(self, reward: Reward, timeout: float, count: int = 1) -> None:
        super().__init__()
        try:
            packed = _packed(reward)
        except Exception as error:  # whatever the user's object raises as it is pickled
            raise MarinError(
                f"The reward cannot be sent to its process ({type(error).__name__}: {error}). "
                "Create such objects inside the function."
            ) from error
        # A judge imports the user's modules anew, which must give their constants the values that the key has.
        check = CodeCheck(CodeReader().fingerprint([Value(reward, "reward")], strict=False), has_user_code=True)
        setup = sys.path, current_snapshot(), packed, check, timeout
        self._threads = self.enter_context(ThreadPoolExecutor(count))
        self._judges = [self.enter_context(_Judge(timeout, setup)) for _ in range(count)]

    def score(self, questions: Sequence[Question]) -> list[float]:
        """Each answer's reward, in order. If several fail, the `RewardError` is about the first of them."""
        count = len(self._judges)
        ends = [len(questions) * number // count for number in range(count + 1)]
        shares = [
            self._threads.submit(judge.score, questions[first:last], first)
            for judge, (first, last) in zip(self._judges, itertools.pairwise(ends), strict=True)
        ]
        return [reward for share in shares for reward in share.result()]


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """cloudpickle leaves out the name of a function's file, which the user needs in a traceback."""
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _packed(reward: Reward) -> bytes:
    _Pickler(file := io.BytesIO()).dump(reward)
    return file.getvalue()


class _Judge(contextlib.ExitStack):
    """One process, as the step sees it. It is in its guard's process group, as are the programs that it starts."""

    def __init__(self, timeout: float, setup: object) -> None:
        super().__init__()
        self._timeout, self._setup, self._is_ready = timeout, setup, False
        self._line, theirs = Pipe()
        self.enter_context(self._line)
        self._trace = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shared = theirs.fileno(), self._trace.fileno()
        self._guard = self.enter_context(subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0))
        # With one seed for hashes, a reward that goes through a set gives the same number after a restart.
        settings = {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_PLATFORMS": "cpu", "PYTHONHASHSEED": "0"}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *map(str, shared)],
                stdin=subprocess.DEVNULL,
                pass_fds=shared,
                process_group=self._guard.pid,
                env=os.environ | settings,
            )
        self.callback(self._stop)

    def score(self, questions: Sequence[Question], first: int) -> list[float]:
        if not self._is_ready:
            self._send(self._setup)
            if problem := self._receive(_SECONDS_TO_START):
                raise MarinError(f"The reward could not be loaded: it {problem}")
            self._is_ready = True
        # Pickled apart, the answers of a group each get their own copy of the record, which the reward may then change.
        self._send([pickle.dumps(question) for question in questions])
        rewards: list[float] = []
        for index in range(first, first + len(questions)):
            reply = self._receive(self._timeout + _SECONDS_TO_DIE)
            if isinstance(reply, str):
                raise RewardError(reply, index)
            rewards.append(reply)
        return rewards

    def _send(self, message: object) -> None:
        with contextlib.suppress(ConnectionError):  # the process has ended, and `_receive` says how
            self._line.send(message)

    def _receive(self, seconds: float) -> Any:
        """The process's next reply, or in words why there is none."""
        with contextlib.suppress(EOFError, ConnectionError):
            if self._line.poll(seconds):
                return self._line.recv()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_DIE)
        self._trace.seek(0)
        trace = self._trace.read(_MOST_TRACE).decode(errors="replace").strip()
        if (status := self._process.returncode) is None or trace.startswith("Timeout"):
            where = trace.partition("\n")[2]
            return f"did not return within {self._timeout:g} s. If it is only slow, raise reward_timeout.\n{where}"
        how = f"by the signal {signal.Signals(-status).name}" if status < 0 else f"with status {status}"
        return f"ended its process {how}.\n{trace}"

    def _stop(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._guard.pid, signal.SIGKILL)
        self._process.kill()  # in case the reward has left the group
        self._process.wait()


def _serve(line: Connection, trace: int) -> None:
    """In a judge's process: reply to each answer with its reward, or with what went wrong in words."""
    sys.path[:], snapshot, packed, check, timeout = line.recv()
    faulthandler.enable(trace)
    try:
        if snapshot:
            snapshot.install()
        reward = pickle.loads(packed)
    except BaseException as error:
        line.send(_raised(error))
        return
    try:
        check.verify_constants()
    except MarinError as error:
        line.send(f"reads a global that its module does not set so. {error} Use functools.partial for that.")
        return
    line.send(None)
    while True:
        for question in map(pickle.loads, line.recv()):
            # This watchdog needs no interpreter lock.
            faulthandler.dump_traceback_later(timeout, exit=True, file=trace)
            reply = _judge(reward, question)
            faulthandler.cancel_dump_traceback_later()
            with contextlib.suppress(Exception):  # a program that the reward ran may have closed it
                sys.stdout.flush()
            line.send(reply)
            if isinstance(reply, str):
                break


def _judge(reward: Reward, question: Question) -> float | str:
    try:
        given: Any = reward(*question)
    except BaseException as error:  # also the SystemExit of a model's program that the reward ran
        return _raised(error)
    with contextlib.suppress(Exception):  # such as a tensor of several numbers
        if not isinstance(given, str | bytes) and math.isfinite(score := float(given)):
            return score
    return f"returned {reprlib.repr(given)}. Make it return a finite number for every answer."


def _raised(error: BaseException) -> str:
    below = error.__traceback__.tb_next if error.__traceback__ else None
    trace = "".join(traceback.format_exception(type(error), error, below))[-_MOST_TRACE:]
    return f"raised {type(error).__name__}: {str(error)[:500]}\n{trace}"


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):  # the step has ended
        for descriptor in map(int, sys.argv[1:]):
            os.set_inheritable(descriptor, False)
        _serve(Connection(int(sys.argv[1])), int(sys.argv[2]))
