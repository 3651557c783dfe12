"""Judging another driver's attempt without comparing clocks."""

import time

from marin.executor.store.entry import Attempt

# After a longer gap between looks the bucket may have been down for the owner too, so the count starts again.
_LONGEST_GAP_SECONDS = 20


class LeaseWatch:
    """An attempt is lost when we have seen its beat stand still for a whole lease, by our own monotonic clock."""

    def __init__(self) -> None:
        self._seen: tuple[int, int] | None = None
        self._first_seen = self._last_look = time.monotonic()

    def close_if_lost(self, attempt: Attempt) -> bool:
        seen = attempt.number, attempt.beat.sequence if attempt.beat else 0
        # This read began after the last look ended. Time since then may have passed after the read, in a pause of ours.
        silent = self._last_look - self._first_seen
        blind = time.monotonic() - self._last_look > _LONGEST_GAP_SECONDS
        self._last_look = time.monotonic()
        if seen != self._seen or blind:
            self._seen, self._first_seen, silent = seen, self._last_look, 0.0
        if attempt.known_dead:
            attempt.close("lost", "its process or its driver died")
        elif silent > attempt.start.lease:
            attempt.close("lost", f"it sent no heartbeat for {attempt.start.lease:g} seconds")
        else:
            return False
        return True
