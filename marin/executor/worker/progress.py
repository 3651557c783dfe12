"""How far a running step has come."""

import threading
import time
from typing import Any

from marin.basics import outages


class Progress:
    """A step's latest progress. The step's thread writes it, and the heartbeat's reads it."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._advanced = self._began
        self._allowed_until = 0.0
        self._allowed_for: threading.Thread | None = None
        self._first: tuple[float, float] | None = None
        self._under_way = False
        self._fields: dict[str, Any] = {}
        self._stalled_since = self._began
        self._waited_before_stall = self._waited_at_last_look = outages.seconds_waited()

    def report(self, done: float, total: float | None, figures: dict[str, Any]) -> None:
        now = time.monotonic()
        if done != self._fields.get("done"):
            if self._allowed_until and self._first and not self._under_way:
                self._first = None  # a step that asked for patience before its first advance was compiling, say
            self._under_way = "done" in self._fields
            self._advanced, self._allowed_until = now, 0.0
        # The rate counts from the first report, which leaves out start-up, and work that was resumed.
        first_time, first_done = self._first = self._first or (now, done)
        left = (total - done) * (now - first_time) / (done - first_done) if total and done > first_done else None
        self._fields = self._fields | {"done": done, "total": total, "figures": figures, "seconds_left": left}

    def saved(self) -> None:
        self._advanced = time.monotonic()
        if threading.current_thread() is self._allowed_for:  # a commit in the background ends no other thread's wait
            self._allowed_until = 0.0
        self._fields = self._fields | {"saved_seconds": self._advanced - self._began}

    def allow(self, seconds: float) -> None:
        self._allowed_until, self._allowed_for = time.monotonic() + seconds, threading.current_thread()

    @property
    def seconds_stalled(self) -> float:
        """The seconds since the step last advanced, less the time that it was allowed and any outages."""
        since, waited = max(self._advanced, self._allowed_until), outages.seconds_waited()
        if since != self._stalled_since:
            self._stalled_since, self._waited_before_stall = since, self._waited_at_last_look
        self._waited_at_last_look = waited
        return max(0.0, time.monotonic() - since - (waited - self._waited_before_stall))

    def beat_fields(self) -> dict[str, Any]:
        return self._fields | {"seconds": time.monotonic() - self._began, "outage": outages.current_outage()}
