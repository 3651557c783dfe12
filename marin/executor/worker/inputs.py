"""Making sure that nothing made from a changed input is published, or resumed from, under the old key.

Looking at every input file for every part would cost files x parts. So a step with many files looks only now and
then. A part that is committed in between records a hash of the files' stamps, which cannot come back once a file has
been written to. Such a part counts only after a later look has found the same stamps.
"""

from __future__ import annotations

import contextlib
import hashlib
import time
from collections.abc import Collection

from marin.errors import MarinError
from marin.executor.store.entry import Attempt
from marin.executor.store.records import PartRecord
from marin.executor.store.sources import SourceContent
from marin.executor.worker.job import Job
from marin.executor.worker.stopping import Lost

# Each committed part pays for checking this many files, so an input with no more is checked every time.
_FILES_FOR_EACH_PART = 8
_FREE_LOOKS = 4
_SHARE_OF_TIME = 0.05  # a look that takes no more of the time since the last one, and at least a second, is free too
_TOUCHED = "an input was written to while it ran, so its latest parts are made again"


class InputWatch:
    """Looks at a step's inputs before it starts, as it commits parts, and when it ends."""

    def __init__(self, job: Job, attempt: Attempt) -> None:
        self._job = job
        self._files = sum(content.changeable_files for content in job.contents)
        self._credit = _FREE_LOOKS * self._files
        self._stamps: str | None = None
        self._unchecked = False
        self._free_at = 0.0
        # A step that itself moves its inputs' stamps, as a hard link does, would be restarted without end.
        earlier = (attempt.entry.attempt(job.number - back).end for back in (1, 2))
        self._always = self._files <= _FILES_FOR_EACH_PART or all(e and _TOUCHED in (e.error or "") for e in earlier)
        self._look()

    def before_commit(self, parts: int, *, awaited: bool) -> str | None:
        """Check the inputs before parts are committed, if a check is due.

        Returns None if they were checked and are as planned. If the check was skipped, returns the stamps that those
        parts rely on.
        """
        self._credit += parts * _FILES_FOR_EACH_PART
        paid = self._credit >= self._files
        if not (paid or awaited or self._stamps is None or time.monotonic() > self._free_at):
            self._unchecked = True
            return self._stamps
        self._credit -= self._files * paid
        self._look()
        return None

    def finish(self) -> None:
        if self._unchecked:
            self._look()

    def _look(self) -> None:
        began = time.monotonic()
        stamps = None if self._always else _stamps(self._job)
        require_unchanged(self._job)
        if self._unchecked and stamps != self._stamps:
            raise Lost(_TOUCHED)  # it is as planned again, but a part may have read it while it was not
        self._stamps, self._unchecked, now = stamps, False, time.monotonic()
        self._free_at = now + max(1.0, (now - began) / _SHARE_OF_TIME)


def require_unchanged(job: Job) -> None:
    for content in job.contents:
        if isinstance(content, SourceContent):
            content.require_unchanged()
        elif edits := content.edits(job.launched_at):
            raise MarinError(
                f"In its input {content.url}, {edits[0]} after it was published. Steps must only read inputs."
            )


def doubtful_parts(job: Job, previous: Attempt, parts: Collection[PartRecord]) -> set[str]:
    """The parts not to resume from. `previous` committed them after its last check, and an input has changed since."""
    own = [part for part in parts if part.attempt == previous.number]
    last_look = max((part.order for part in own if part.unchecked is None), default=-1)
    unchecked = [part for part in own if part.order > last_look]
    stamps = _stamps(job) if unchecked else None
    return {part.name for part in unchecked if part.unchecked != stamps}


def _stamps(job: Job) -> str | None:
    """A hash of the input files' stamps, or None if some file has no stamp or cannot be listed."""
    digest = hashlib.sha256()
    with contextlib.suppress(MarinError, OSError):
        for content in job.contents:
            for stamp in content.stamps():
                if stamp is None:
                    return None
                digest.update(f"{stamp}\n".encode())
        return digest.hexdigest()[:16]
    return None
