"""Reads an attempt's log, which is stored in numbered segments, and follows it as it grows."""

import time
from collections.abc import Iterator

from marin.executor.store.entry import Attempt
from marin.executor.store.storage import storage_for


def read_log(attempt: Attempt, stream: str, *, follow: bool, poll_seconds: float = 1.0) -> Iterator[bytes]:
    """The bytes of one log. With `follow` it waits for more, goes on into retries, and ends with the last attempt."""
    offsets: dict[str, int] = {}
    while True:
        entry = attempt.entry.reread()
        attempt = entry.attempt(attempt.number)
        ended = attempt.end is not None or attempt.known_dead  # judged first, so that the last lines are not missed
        segments = attempt.log_streams().get(stream, [])
        # Of the segments already seen, only the last can have grown.
        for url in segments[max(len(offsets) - 1, 0) :]:
            data = storage_for(url).read(url) or b""
            if fresh := data[offsets.get(url, 0) :]:
                yield fresh
            offsets[url] = max(len(data), offsets.get(url, 0))
        if not follow or (ended and attempt.status == "done"):
            return
        if ended and attempt is not entry.last:
            attempt, offsets = entry.attempt(attempt.number + 1), {}
            yield f"--- attempt {attempt.number} ---\n".encode()
            continue
        time.sleep(poll_seconds)
        if ended and entry.reread().attempts[-1].number == attempt.number:  # no retry has begun
            return
