"""What the rehearsal of one run finds. Its rank 0 writes this after each stage, so that a crash loses only the rest."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field

from marin.executor.store.storage import storage_for

_FILE = "rehearsal-{}.json"  # numbered, since a bucket would slow the rewriting of one file


@dataclass(frozen=True)
class Check:
    """A warning is a check that is `ok`, and whose detail begins with "Warning:"."""

    name: str
    ok: bool
    detail: str


@dataclass
class Record:
    stage: str = "gang"  # the one that was begun last
    checks: list[Check] = field(default_factory=list)
    card: str | None = None  # None on a CPU
    tokens_per_second: float | None = None
    utilisation: float | None = None
    peak_bytes: int | None = None
    checkpoint_bytes: int | None = None
    checkpoint_seconds: float | None = None

    def write(self, logs_url: str, number: int) -> None:
        storage_for(logs_url).write(f"{logs_url}/{_FILE.format(number)}", json.dumps(asdict(self)).encode())

    @classmethod
    def read(cls, logs_url: str) -> Record:
        """The last that was written."""
        record, number = cls(), 0
        while text := storage_for(logs_url).read(f"{logs_url}/{_FILE.format(number)}"):
            fields = json.loads(text)
            record, number = cls(**fields | {"checks": [Check(**check) for check in fields["checks"]]}), number + 1
        return record
