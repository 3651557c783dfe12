"""Finding the other steps that a source passed through, from any one of them."""

import contextlib
import posixpath

from data_browser.store import UNREADABLE, ConfinedStore
from data_browser.tables.sources import attempt_of
from marin.executor import Attempt, Launch

STAGE_OF_CONFIG = {
    **dict.fromkeys(("ReadConfig", "SnapshotConfig", "ReadTaskConfig"), "read"),
    "ScreenConfig": "screen",
    "CurateConfig": "curate",
    "TokenizeConfig": "tokenize",
    "SortConfig": "sort",
}
# Each later stage, the stage before it, and the field of its config that takes that one's result.
_CHAIN = (
    ("screen", "read", "documents"),
    ("curate", "screen", "removals"),
    ("tokenize", "curate", "documents"),
    ("sort", "tokenize", "tokens"),
)


def config_name(attempt: Attempt) -> str:
    """The class of a step's config if that is one of Marin's, whose code the record lists. Users' may be namesakes."""
    config, code = attempt.start.identity.get("config"), attempt.start.identity.get("watched") or {}
    name = config.get("$class", "") if isinstance(config, dict) else ""
    return name if any(each.endswith(f".{name}") for each in code.get("marin", ())) else ""


def stages_around(store: ConfinedStore, attempt: Attempt, near: str = "") -> dict[str, Attempt]:
    """The finished steps of this step's source, by stage. It has "read" only if those documents were curated here.

    A step's record names those before it, and a launch those after it. Where corpora share a step, the one that is
    followed is the corpus whose steps' names are the most like `near`.
    """
    own = STAGE_OF_CONFIG[config_name(attempt)]
    found = {own: attempt}
    for stage, before, field in reversed(_CHAIN):
        ref = found[stage].start.inputs[field] if stage in found else {}
        if "step" in ref and STAGE_OF_CONFIG.get(config_name(earlier := attempt_of(store, ref))) == before:
            found[before] = earlier
    later: dict[str, Attempt] = {}
    tried = []
    for launch in store.newest_launches(every=False, also=attempt.start.launch) if own != "sort" else ():
        places = _later_places(launch, own, attempt, near or attempt.entry.name) if isinstance(launch, Launch) else {}
        if len(places) > len(later) and places not in tried:
            tried.append(places)
            later = max(later, _finished(store, own, attempt, places), key=len)
        if "sort" in later:
            break
    return found | later


def _later_places(launch: Launch, own: str, attempt: Attempt, near: str) -> dict[str, tuple[str, str]]:
    """By stage, the name and the key of each step that follows this one in a launch."""
    places = {name: (step.get("stored_as", name), step["key"]) for name, step in launch.steps.items() if step["key"]}
    chain = {own: {name for name, place in places.items() if place == attempt.entry.place}}
    for stage, before, _ in _CHAIN:
        named = (name for name in places if name.endswith(f"/{stage}"))
        if readers := [name for name in named if chain.get(before, set()) & set(launch.steps[name]["inputs"])]:
            chain[stage] = {max(readers, key=lambda n: (len(posixpath.commonpath([n, near])), -n.count("/")))}
    return {stage: places[names.pop()] for stage, names in chain.items() if stage != own}


def _finished(
    store: ConfinedStore, own: str, attempt: Attempt, places: dict[str, tuple[str, str]]
) -> dict[str, Attempt]:
    """Of those later steps, the ones up to the first that has no result of this step's documents."""

    def result_at(place: tuple[str, str]) -> Attempt | None:
        with contextlib.suppress(*UNREADABLE):  # its own page says what is wrong with it
            result = store.entry(*place).result
            return result if result and not result.gone and result.start else None
        return None

    results, found = dict(zip(places, store.storage.map(result_at, places.values()), strict=True)), {own: attempt}
    for stage, before, field in _CHAIN:
        if before in found and (result := results.get(stage)) and _has_read(result, field, found[before]):
            found[stage] = result
    return {stage: result for stage, result in found.items() if stage != own}


def _has_read(result: Attempt, field: str, before: Attempt) -> bool:
    """A result can outlast its input's key, and an input can be made again, so this goes by the content."""
    return bool(before.end) and result.start.inputs[field]["digest"] == getattr(before.end, "digest", None)
