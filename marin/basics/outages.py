"""Waiting out the passing faults of buckets, the hub and web servers. `docs/store.md` states the rules for users.

Wrap whatever is safe to repeat:

    patiently(url, save, state, folder)

Requests through a step's own paths are wrapped already, by the clients in `marin/overrides`. The state here belongs
to the whole process, because one outage holds up all of its threads.
"""

from __future__ import annotations

import contextlib
import errno
import math
import os
import random
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

from marin.basics.formatting import duration
from marin.errors import MarinError

DEFAULT_OUTAGE_SECONDS = 2 * 3600.0
FIRST_CONTACT_SECONDS = 10.0  # for a place that has never answered, since its name may simply be wrong
CONNECT_SECONDS = 10.0
SILENCE_SECONDS = 30.0  # without a byte, after which a request is sent again
PASSING_STATUSES = frozenset({408, 429, 500, 502, 503, 504, *range(520, 525)})

_HURRIED_SECONDS = 4.0  # what a request still gets after Ctrl-C
_LONGEST_PAUSE, _LONGEST_PAUSE_WHEN_THROTTLED = 5.0, 60.0
_QUIET_SECONDS = 2.0  # a fault that passes sooner is not worth a line
_REMINDER_SECONDS = 60.0
_TICK_SECONDS = 0.2
# Error classes by name, so that none of the clients (aiohttp, httpx, requests, botocore, google-auth) is imported here.
_NETWORK_ERRORS = frozenset(
    ("ConnectionError", "TimeoutError", "ClientConnectionError", "ClientPayloadError", "IncompleteReadError",
     "TransportError", "HTTPClientError")
)  # fmt: skip
_LASTING_ERRORS = frozenset(("OfflineModeIsEnabled", "UnsupportedProtocol", "LocalProtocolError"))
_TENSORSTORE_FAULTS = ("UNAVAILABLE:", "DEADLINE_EXCEEDED:", "ABORTED: All ")


class Outage(MarinError):
    """A place did not come back in time."""


class Refused(MarinError, PermissionError):
    """A place answered, and will not serve us. Waiting would not help."""

    errno = errno.EACCES


class Unavailable(Exception):
    """A reply with one of `PASSING_STATUSES`."""

    def __init__(self, status: int, retry_after: str | None = None) -> None:
        super().__init__(status, retry_after)
        self.status = status
        self.retry_after = float(retry_after) if retry_after and retry_after.isdigit() else 0.0


def patiently[R](url: object, operation: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
    """Call `operation` until it gets past the faults of the place that `url` lies in. Raises `Outage` at the bound."""
    if "://" not in str(url):
        return operation(*args, **kwargs)
    with _Wait(place_of(url)) as wait:
        while True:
            try:
                return operation(*args, **kwargs)
            except Exception as error:
                resume_at = wait.after(error)
            while time.monotonic() < resume_at:
                time.sleep(_TICK_SECONDS)
                wait.check()


async def patiently_async[R](
    url: object, request: Callable[[], Awaitable[R]], *, quick: bool = False, timeout: float = math.inf
) -> R:
    """Like `patiently`, on fsspec's event loop, where a request that hangs can also be dropped.

    A `quick` request is one whose reply starts at once. If it is the first to a place, it gets a shorter timeout.
    """
    import asyncio

    timeout = min(timeout, _request_limit.get())
    with _Wait(place_of(url)) as wait:
        while True:
            task, began = asyncio.ensure_future(request()), time.monotonic()
            try:
                while not (await asyncio.wait([task], timeout=_TICK_SECONDS))[0]:
                    wait.check(in_flight=True, quick=quick)
                    if time.monotonic() - began > timeout:
                        raise TimeoutError
                return task.result()
            except Exception as error:
                resume_at = wait.after(error)
            finally:
                task.cancel()
            while time.monotonic() < resume_at:
                await asyncio.sleep(_TICK_SECONDS)
                wait.check()


def place_of(url: object) -> str:
    """The place that a URL lies in, which goes down as a whole: a bucket, a web server, or the hub."""
    protocol, _, rest = str(url).partition("://")
    host = "" if protocol == "hf" else rest.lstrip("/").split("/")[0].split("?")[0].rpartition("@")[2]
    return f"{'gs' if protocol == 'gcs' else protocol}://{host}"


def outage_seconds() -> float:
    text = os.environ.get("MARIN_OUTAGE_SECONDS") or DEFAULT_OUTAGE_SECONDS
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise MarinError(f"MARIN_OUTAGE_SECONDS={text} must be a number of seconds, such as 7200.")


def passing_fault(error: BaseException | None) -> tuple[str, int | None] | None:
    """A few words and the HTTP status, if this error or one of its causes may go away by itself."""
    while error is not None and not isinstance(error, MarinError):
        kinds = {kind.__name__ for kind in type(error).__mro__}
        if kinds & _LASTING_ERRORS:
            break
        if status := http_status(error):
            return (f"HTTP {status}", status) if status in PASSING_STATUSES else None
        if kinds & _NETWORK_ERRORS:
            return "no answer" if any("Timeout" in kind for kind in kinds) else "no connection", None
        if isinstance(error, ValueError) and str(error).startswith(_TENSORSTORE_FAULTS):
            return "no connection", None
        error = error.__cause__
    return None


def http_status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore's
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    status = getattr(response, "status_code", None) or getattr(error, "status", None)
    return status if isinstance(status, int) and status >= 400 else None


def rely_on(urls: Iterable[object]) -> None:
    """Note that the places of these URLs exist, so that even a first request to them waits out an outage."""
    _state.known.update(place_of(url) for url in urls if "://" in str(url))


def known_places() -> frozenset[str]:
    return frozenset(_state.known)


def current_outage() -> str | None:
    """In words, what this process has been waiting for, if anything."""
    wait = _state.longest_wait()
    return wait.description if wait and time.monotonic() - wait.failed_at >= _QUIET_SECONDS else None


def seconds_waited() -> float:
    """In all, for how long some request of this process has been held up by a fault."""
    with _state.lock:
        return _state.waited + (time.monotonic() - _state.waiting_since if _state.waits else 0.0)


def working_clock() -> float:
    """A monotonic clock that stands still during outages, for watchdogs."""
    return time.monotonic() - seconds_waited()


@contextlib.contextmanager
def announcing(say: Callable[[str], None]) -> Iterator[None]:
    """Have `say` told when an outage begins, each minute of it, and when it ends. By default, stderr is told."""
    _state.listeners.append(say)
    try:
        yield
    finally:
        _state.listeners.remove(say)


@contextlib.contextmanager
def starting_afresh() -> Iterator[None]:
    """Give one launch a clean slate: forget which places have answered, and undo any `hurry` at the end."""
    outage_seconds()
    _state.known.clear()
    _state.gave_up.clear()
    try:
        yield
    finally:
        _state.hurried = False
        _state.gave_up.clear()


def hurry() -> None:
    """Stop waiting, after Ctrl-C. No request is repeated, and one that gets no answer within seconds is dropped."""
    _state.hurried = True


def abandon_waits() -> None:
    """Make every request that is being held up raise `Outage`, so that the threads of a stopped step can end."""
    _state.abandoned_at = time.monotonic()


def limit_requests(seconds: float) -> None:
    """From now on, this thread sends a request to a bucket again when it has taken this long."""
    _request_limit.set(seconds)


@contextlib.contextmanager
def waiting_elsewhere(description: str) -> Iterator[None]:
    """Count an outage that another process of this step has met as one of our own."""
    wait = _Wait("")
    wait.description, wait.failed_at = description, time.monotonic() - _QUIET_SECONDS
    _state.add(wait)
    try:
        yield
    finally:
        _state.remove(wait)


class _Wait:
    """One request, through all of its tries."""

    def __init__(self, place: str) -> None:
        self.place = place
        self.description = ""
        self.failed_at = math.inf
        self._began = time.monotonic()
        self._cause = "no answer"
        self._tries = 0

    def __enter__(self) -> _Wait:
        if _state.hurried and self.place in _state.gave_up:
            raise self._outage()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: object) -> None:
        if error is None or isinstance(error, FileNotFoundError | FileExistsError):
            _state.known.add(self.place)
            _state.gave_up.pop(self.place, None)
            _state.answered_at = time.monotonic()
        if self._tries:
            _state.remove(self)

    def after(self, error: Exception) -> float:
        """When to try again. Raises if the error is no passing fault, or patience has run out."""
        fault = passing_fault(error)
        if fault is None:
            raise error
        self._cause, status = fault
        # A server that asks us to slow down surely exists. A bucket's 5xx does not prove that, since one front end
        # answers for every bucket name.
        if status == 429 or (status and self.place.startswith(("hf:", "http"))):
            _state.known.add(self.place)
        self._tries += 1
        now = time.monotonic()
        self.failed_at = min(self.failed_at, now)
        self.check()
        self.description = f"{self._name} ({self._cause})"
        _state.add(self)
        longest = _LONGEST_PAUSE_WHEN_THROTTLED if status == 429 else _LONGEST_PAUSE
        pause = min(0.4 * 2 ** min(self._tries - 1, 10), longest) * random.SystemRandom().uniform(0.5, 1)
        return now + max(pause, min(getattr(error, "retry_after", 0.0), 600))

    def check(self, *, in_flight: bool = False, quick: bool = True) -> None:
        """Raises `Outage` if this request should not go on."""
        now = time.monotonic()
        if self._began < _state.abandoned_at:
            raise self._outage()
        if _state.hurried:
            spent = not in_flight or now - self._began > _HURRIED_SECONDS
        elif self.place not in _state.known:
            spent = quick and now - self._began > FIRST_CONTACT_SECONDS
        else:
            spent = not in_flight and now - self.failed_at >= outage_seconds()
        # Once one request has given up, those that clean up after it must not each wait as long again.
        if spent or (not in_flight and now - _state.gave_up.get(self.place, -math.inf) < _REMINDER_SECONDS):
            _state.gave_up[self.place] = now if spent else _state.gave_up.get(self.place, now)
            raise self._outage()

    @property
    def _name(self) -> str:
        return "the Hugging Face hub" if self.place == "hf://" else self.place

    def _outage(self) -> Outage:
        if self.place not in _state.known:
            return Outage(
                f"Cannot reach {self._name} ({self._cause}): check the address, your credentials, "
                "and this machine's network and proxy settings."
            )
        return Outage(
            f"Gave up waiting for {self._name} ({self._cause}): run the same command when it is back, "
            f"or raise MARIN_OUTAGE_SECONDS, which is {outage_seconds():g}."
        )


class _State:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.known: set[str] = set()
        self.gave_up: dict[str, float] = {}  # by place
        self.hurried = False
        self.abandoned_at = self.answered_at = -math.inf
        self.listeners: list[Callable[[str], None]] = []
        self.waits: set[_Wait] = set()  # those that have met a fault
        self.waiting_since = 0.0
        self.waited = 0.0
        self._announcer: threading.Thread | None = None

    def add(self, wait: _Wait) -> None:
        with self.lock:
            if not self.waits:
                self.waiting_since = time.monotonic()
            self.waits.add(wait)
            # On a thread of its own, since a listener may block, and the caller may be fsspec's event loop.
            if self._announcer is None:
                self._announcer = threading.Thread(target=self._announce, name="marin-outage", daemon=True)
                self._announcer.start()

    def remove(self, wait: _Wait) -> None:
        with self.lock:
            if self.waits == {wait}:
                self.waited += time.monotonic() - self.waiting_since
            self.waits.discard(wait)

    def longest_wait(self) -> _Wait | None:
        with self.lock:
            return min((w for w in self.waits if w.place in self.known or not w.place), default=None, key=_failed_at)

    def _announce(self) -> None:
        said_at, told = -math.inf, None
        while True:
            time.sleep(_TICK_SECONDS)
            now, wait = time.monotonic(), self.longest_wait()
            if wait and now - wait.failed_at >= _QUIET_SECONDS and now - said_at >= _REMINDER_SECONDS:
                said_at, told = now, told or wait
                waited, bound = duration(now - wait.failed_at), duration(outage_seconds())
                self._say(f"Waiting for {wait.description}: {waited} so far, and for up to {bound}.")
            with self.lock:
                if not self.waits:
                    self._announcer = None
                    break
        if told and not self.gave_up and self.answered_at > told.failed_at:
            self._say(f"The outage is over after {duration(now - told.failed_at)}.")

    def _say(self, text: str) -> None:
        for say in list(self.listeners) or [lambda text: print(text, file=sys.stderr)]:
            with contextlib.suppress(Exception):
                say(text)


def _failed_at(wait: _Wait) -> float:
    return wait.failed_at


_state = _State()
_request_limit: ContextVar[float] = ContextVar("request_limit", default=math.inf)
