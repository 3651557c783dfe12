"""Stopping a step's function from outside, and telling it that its machine is about to go."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator

from marin.basics import outages
from marin.executor.store.records import Status

_GRACE_SECONDS = 10.0
_DEFAULT_NOTICE_SECONDS = 600.0


class Preempted(Exception):
    """A step raises this once it has saved its work after `ctx.preempted`. It is restarted, and spends no retry."""


class Lost(Exception):
    """A step raises this for a fault of its machines. It is restarted as after a lost node, and spends no retry."""


class Stopped(KeyboardInterrupt):
    """Raised in a step that was superseded or cancelled. Like Ctrl-C, it passes `except Exception`, and Ray."""

    def __init__(self, status: Status) -> None:
        super().__init__(status)
        self.status = status


@contextlib.contextmanager
def handling(number: int, handler: Callable[[], None]) -> Iterator[None]:
    """Call `handler` on a signal, if this is the main thread: no other can have one."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(number, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(number, previous or signal.SIG_DFL)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """In a driver: SIGTERM acts like Ctrl-C, and after either, winding up does not wait for a store that is down."""
    on_ctrl_c = signal.getsignal(signal.SIGINT)

    def interrupt() -> None:
        outages.hurry()
        raise KeyboardInterrupt

    with contextlib.ExitStack() as handlers:
        handlers.enter_context(handling(signal.SIGTERM, interrupt))
        if on_ctrl_c is signal.default_int_handler:  # else the user ignores it, or has a handler of their own
            handlers.enter_context(handling(signal.SIGINT, interrupt))
        yield


class Signals:
    """What the outside has told one call of a step's function."""

    def __init__(self, *, may_exit: bool) -> None:
        self.stopped: Status | None = None
        self.terminated = False
        self._may_exit = may_exit
        self.is_listening = False
        self._interruptible = False
        self._lock = threading.Lock()
        self._noticed = False
        self._notice_time = _slurm_notice_time()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with contextlib.ExitStack() as handlers:
            handlers.enter_context(handling(signal.SIGUSR2, self._on_stop_signal))
            handlers.enter_context(handling(signal.SIGUSR1, self.give_notice))
            if self._may_exit:  # Ray's own handler raises SystemExit, which would pass for the step's own doing
                handlers.enter_context(handling(signal.SIGTERM, self._on_terminate))
            self._interruptible = threading.current_thread() is threading.main_thread()
            self.is_listening = True
            try:
                self.raise_if_stopped()
                yield
            finally:
                with self._lock:  # no signal may follow the handler's removal
                    self.is_listening = False

    def _on_stop_signal(self) -> None:
        if self.is_listening:
            self.raise_if_stopped()

    def _on_terminate(self) -> None:
        self.terminated, self.stopped = True, "lost"
        outages.hurry()
        self._on_stop_signal()

    def raise_if_stopped(self) -> None:
        if self.stopped:
            raise Stopped(self.stopped)

    def stop(self, status: Status) -> None:
        """Stop the step, from another thread.

        A worker that is stuck in native code, or ignores this, exits after a while.
        """
        with self._lock:
            self.stopped = status
            outages.abandon_waits()
            if self.is_listening and self._interruptible:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)
        if self._may_exit:
            timer = threading.Timer(_GRACE_SECONDS, lambda: self.is_listening and os._exit(1))
            timer.daemon = True
            timer.start()

    def give_notice(self) -> None:
        self._noticed = True

    @property
    def preempted(self) -> bool:
        return self._noticed or time.time() >= self._notice_time


def _slurm_notice_time() -> float:
    """When to save before Slurm's time limit. A call that starts later than that gets no notice, or it would loop."""
    end = os.environ.get("SLURM_JOB_END_TIME", "")
    if end.isdigit():
        notice = int(end) - float(os.environ.get("MARIN_NOTICE_SECONDS") or _DEFAULT_NOTICE_SECONDS)
        if notice > time.time():
            return notice
    return float("inf")
