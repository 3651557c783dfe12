"""Whether an attempt that did not finish gets a successor. It depends on the records alone, so all drivers agree."""

from marin.executor.store.entry import Entry

MAX_LOSSES = 100
# Attempts in a row that may commit no part before we stop.
MAX_FRUITLESS = {"lost": 4, "preempted": 10}


def why_not_retry(entry: Entry, retries: int) -> str | None:
    """None if the last attempt should be followed by another. Each launch has budgets of its own."""
    last = entry.attempts[-1]
    assert last.end is not None
    error = last.end.error or last.status
    if last.status == "cancelled" or last.cancel_requested:
        return "It was cancelled."
    attempts = [attempt for attempt in entry.run_attempts(last.run) if attempt.start.launch == last.start.launch]
    alike = sum(attempt.status == last.status for attempt in attempts)
    if last.status == "failed":
        return error if alike > retries else None
    if last.status == "interrupted":
        return None
    if last.status == "lost" and alike > MAX_LOSSES:
        return f"It was lost {alike} times. The last time, {error}"
    fruitless = 0
    for attempt in reversed(attempts):
        if attempt.has_own_parts:
            break
        fruitless += attempt.status == last.status
    if fruitless >= MAX_FRUITLESS[last.status]:
        return f"It was {last.status} {fruitless} times in a row without committing a part. The last time, {error}"
    return None
