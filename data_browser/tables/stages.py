"""Finding the other steps that a source passed through, from any one of them."""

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
    for launch in store.newest_launches(every=False, also=attempt.start.launch) if own != "sort" else ():
        if isinstance(launch, Launch):
            later = max(later, _later_stages(store, launch, own, attempt, near or attempt.entry.name), key=len)
            if "sort" in later:
                break
    return found | later


def _later_stages(store: ConfinedStore, launch: Launch, own: str, attempt: Attempt, near: str) -> dict[str, Attempt]:
    def place(name: str) -> tuple[str, str | None]:
        return launch.steps[name].get("stored_as", name), launch.steps[name]["key"]

    found, names = {own: attempt}, {name for name in launch.steps if place(name) == attempt.entry.place}
    for stage, before, field in _CHAIN:
        if before not in found:
            continue
        readers = [n for n, step in launch.steps.items() if n.endswith(f"/{stage}") and names & set(step["inputs"])]
        readers.sort(key=lambda name: (-len(posixpath.commonpath([name, near])), name.count("/")))
        for name in readers:
            stored_as, key = place(name)
            try:
                result = store.entry(stored_as, key).result if key else None
                if result and not result.gone and _has_read(result, field, found[before]):
                    found[stage], names = result, {name}
                    break
            except UNREADABLE:
                continue  # its own page says what is wrong with it
    return {stage: result for stage, result in found.items() if stage != own}


def _has_read(result: Attempt, field: str, before: Attempt) -> bool:
    """A result can outlast its input's key, and an input can be made again, so this goes by the content."""
    return bool(before.end) and result.start.inputs[field]["digest"] == getattr(before.end, "digest", None)
