"""What a driver hands to a worker for one attempt, and what comes of running a step's function."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from marin.basics import outages
from marin.executor.fingerprint.check import CodeCheck
from marin.executor.fingerprint.loaded import Loaded
from marin.executor.step import Resources
from marin.executor.store.content import Content
from marin.executor.store.records import End, Status
from marin.executor.store.sources import PinnedContent


@dataclass(frozen=True)
class Job:
    """What a worker needs for one attempt. The function and config go separately, to the process that calls them."""

    prefix: str
    name: str
    key: str
    number: int  # the attempt to claim
    run: int  # the run that it continues, or `number`
    rerun: bool
    launch: str
    launched_at: float
    experiment: str
    identity: dict
    nameless_key: str
    code_check: CodeCheck
    inputs: dict[str, dict]
    after: dict[str, dict]
    contents: list[Content]  # of its inputs
    expected: End | None  # for a rebuild, the result that it must reproduce
    resources: Resources
    retries: int
    watchdog: float | None
    facts: dict[str, Any]
    lease: float
    driver: dict | None
    git: dict | None

    @property
    def url(self) -> str:
        return f"{self.prefix}/{self.name}/{self.key}/{self.number}"

    @property
    def places(self) -> list[str]:
        """The store, and the sources that the launch has reached. It does not try a pinned web address."""
        reached = [c.url for c in self.contents if not (isinstance(c, PinnedContent) and c.url.startswith("http"))]
        return list({outages.place_of(url) for url in (self.prefix, *reached) if "://" in url})


@dataclass(frozen=True)
class Ending:
    status: Status
    error: str | None = None
    traceback: str | None = None
    warnings: tuple[str, ...] = ()
    pruned: frozenset[str] = field(default_factory=frozenset)  # parts that leave the result, but still have records
    loaded: Loaded = field(default_factory=dict)  # the user's modules in the process that ran the step
