"""Why a step ran, and which result it replaced."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from data_browser.store import RECENT_LAUNCHES, UNREADABLE, ConfinedStore
from marin.executor import Attempt, Entry
from marin.executor.planning import reasons
from marin.executor.planning.keys import explain, watched_differences
from marin.executor.store.launches import series_in
from marin.executor.upkeep.catalog import changed_files

# The plan's shortest reasons, as sentences.
_SENTENCES = {
    reasons.NEW: "It is new: the store had no result of this name",
    reasons.RERUN: "It was asked for with --rerun",
    reasons.REBUILT: "Its earlier output was missing or damaged, so it was built again",
}


@dataclass(frozen=True)
class Origin:
    """`why` is a sentence, or None if the `changes` say it all. `files` is None unless both results have finished."""

    why: str | None
    setback: Attempt | None  # the unfinished attempt that `why` speaks of
    replaced: Attempt | None
    changes: list[str]
    outside_key: list[str]
    files: dict[str, str] | None


def origin_of(
    store: ConfinedStore, attempt: Attempt, others: list[Entry], identity: Callable[[Attempt], dict]
) -> Origin:
    """`others` are the step's other keys, and `identity` gives an attempt's config and code as they may be shown."""
    causes, replaced = reasons.recorded_causes(attempt), _replaced(store, attempt, others)
    setback = next(
        (each for each in reversed(attempt.entry.run_attempts(attempt.run)) if each.number < attempt.number), None
    )
    compared = replaced
    if not (causes or replaced):
        tried = [each for other in others for each in other.attempts if each.start.time < attempt.start.time]
        compared = setback = max(tried, key=lambda each: each.start.time, default=None)
        is_over = setback and (setback.known_dead or setback.status not in ("running", "done"))
        if not is_over:  # it only ran beside this one
            compared = setback = None
        causes = [f"{reasons.last_time(setback)}, under another key" if setback else reasons.NEW]
    changes = explain(identity(compared), identity(attempt)) if compared else []
    why = "; ".join(_SENTENCES.get(cause, cause) for cause in causes or ([] if changes else [reasons.KEY_CHANGED]))
    return Origin(
        why=f"{why[0].upper()}{why[1:]}." if why else None,
        setback=setback,
        replaced=replaced,
        changes=changes,
        outside_key=watched_differences(identity(replaced), identity(attempt)) if replaced else [],
        files=changed_files(replaced, attempt) if replaced and attempt.status == "done" else None,
    )


def _replaced(store: ConfinedStore, attempt: Attempt, others: list[Entry]) -> Attempt | None:
    """The result that was in use when an attempt began: one under its own key, or else that of an earlier launch."""
    own = [each for each in attempt.entry.attempts if each.status == "done" and each.number < attempt.number]
    if own:
        return own[-1]
    results = {
        other.key: each
        for other in others
        for each in other.attempts
        if each.end and each.status == "done" and each.end.time <= attempt.start.time
    }
    if len(results) > 1:
        # A launch may have gone back to an older result, which leaves no attempt. Those of this experiment come first.
        launch_id, name = attempt.start.launch, attempt.entry.name
        earlier = [each for each in reversed(store.launch_ids()) if each < launch_id]
        alike = [each for each in earlier if series_in(each) == series_in(launch_id)]
        for each in itertools.chain(alike[:RECENT_LAUNCHES], earlier[:RECENT_LAUNCHES]):
            try:
                key = store.launch(each).steps.get(name, {}).get("key")
            except UNREADABLE:
                continue
            if key in results:
                return results[key]
    return max(results.values(), key=lambda each: each.start.time, default=None)
