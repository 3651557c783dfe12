"""One key of one step: why it ran, what it read and made, and what it said."""

import functools
import re
from collections import Counter

from data_browser.charts import lines_chart
from data_browser.findings import downloads, views_of
from data_browser.origins import origin_of
from data_browser.privacy import publishable
from data_browser.states import ACTIVE, cause_of, cpu_hours, live_beat, state_of
from data_browser.store import UNREADABLE, ConfinedStore, NotFound, addressable
from data_browser.views.corpus.links import documents_link
from data_browser.visit import Shown, Visit
from marin import MarinError
from marin.drawing.vega import Spec
from marin.evaluate.scores import SCORES_FILE, read_scores
from marin.executor import Attempt, Entry, Launch
from marin.executor.config.differences import flatten
from marin.executor.store.content import Content
from marin.executor.store.processes import has_died
from marin.executor.upkeep import catalog

LOG_BYTES = 100_000
MOST_ROWS = 50
_MOST_STREAMS = 20
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def step(visit: Visit) -> Shown:
    store, name = visit.store, visit.text("name")
    if visit.text("launch"):
        return _in_launch(visit, store.launch(visit.text("launch")), name)
    entry = visit.entry()
    if entry is None or not entry.attempts:
        raise NotFound(f"This store has no record of {name!r}{' with that key' if visit.text('key') else ''}.")
    return _started(visit, entry)


def _in_launch(visit: Visit, launch: Launch, name: str) -> Shown:
    """The page of a step that is named by its launch, as it is before it has a key. Once started, its usual page."""
    if name not in launch.steps:
        raise NotFound(f"This launch has no step named {name!r}.")
    state = visit.state(launch)
    planned, described = state.steps[name], launch.steps[name]
    could_not_start = planned.state == "failed" and not planned.run
    if planned.key and not could_not_start and (entry := visit.store.entry(planned.stored_as, planned.key)).attempts:
        return _started(visit, entry)
    needs = [state.steps[other] for other in dict.fromkeys([*described["inputs"], *described["after"]])]
    return {"name": name, "entry": None, "launch": launch, "planned": planned, "needs": needs, "live": state.live}


def _started(visit: Visit, entry: Entry) -> Shown:
    store, last = visit.store, entry.attempts[-1]
    shown = entry.unfinished or catalog.shown_attempt(entry)
    identity, inputs = _identity(visit, shown), _public(visit, shown.start.inputs)
    others = [other for other in store.entries(entry.name) if other.key != entry.key]
    origin = origin_of(store, shown, others, functools.partial(_identity, visit))
    launches = [
        (launch, name)
        for launch in reversed(visit.launches(also=last.start.launch))
        for name, described in launch.steps.items()
        if described.get("stored_as", name) == entry.name
        # A launch records a key a little after it has started the step.
        and (described["key"] == entry.key or launch.id == last.start.launch)
    ]
    stored = catalog.shown_attempt(entry)
    return {
        "name": entry.name,
        "entry": entry,
        "launch": next(
            (each for each, _ in launches if each.id == shown.start.launch), launches[-1][0] if launches else None
        ),
        "state": state_of(last),
        "shown": shown,
        "beat": live_beat(last),
        "cause": cause_of(last),
        "attempts": [(attempt, state_of(attempt)) for attempt in reversed(entry.attempts)],
        "totals": {
            "seconds": sum(attempt.seconds for attempt in entry.attempts),
            "gpu_hours": sum(attempt.gpu_hours for attempt in entry.attempts),
            "cpu_hours": sum(map(cpu_hours, entry.attempts)),
        },
        "origin": origin,
        "inputs": inputs,
        "facts": _public(visit, shown.start.facts),
        "others": [(other, state_of(other.attempts[-1])) for other in reversed(others)],
        "config": [row for row in flatten(identity["config"]) if row[0] not in inputs],
        "unhashed": [row for path, tree in identity["unhashed"].items() for row in flatten(tree, path)],
        "consumers": _consumers(visit, launches),
        "stored": stored,
        "content": None if stored.gone else stored.content,
        "own_views": views_of(stored.content.manifest) if entry.result and not stored.gone else [],
        "documents": documents_link(visit, stored),
        "downloads": downloads(visit, stored),
        "by_position": _position_chart(store, stored),
        "comparisons": [] if stored.gone or visit.audience.published else _comparisons(store, stored, origin.replaced),
        "log": _log(visit, entry) if visit.audience.logs else None,
        "addressable": addressable,
        "most_rows": MOST_ROWS,
        "live": state_of(last) in (*ACTIVE, "silent") or any(_goes_on(launch) for launch, _ in launches[-1:]),
    }


def _goes_on(launch: Launch) -> bool:
    return launch.status == "running" and not has_died(launch.driver)


def _position_chart(store: ConfinedStore, attempt: Attempt) -> Spec | None:
    """The chart of loss by position, or None unless this is an evaluate step that was asked for it."""
    if attempt.gone or attempt.status != "done" or SCORES_FILE not in attempt.content.manifest:
        return None
    try:
        models = read_scores(store.output_of(attempt))
    except UNREADABLE:  # a user's step may have a file of that name
        return None
    lines = {label: [(span.last, span.loss) for span in scores.by_position] for label, scores in models.items()}
    return lines_chart(lines, "position", "Loss", log_x=True) if any(lines.values()) else None


def _identity(visit: Visit, attempt: Attempt) -> Shown:
    """An attempt's config, inputs and code, as the visitor may see them."""
    identity = attempt.start.identity
    return identity | {part: _public(visit, identity[part]) for part in ("config", "unhashed", "inputs")}


def _public(visit: Visit, recorded: dict) -> dict:
    return publishable(recorded, visit.store) if visit.audience.published else recorded


def _consumers(visit: Visit, launches: list[tuple[Launch, str]]) -> list[tuple[str, str | None]]:
    """A label and a link for each step that some launch declared on this result."""
    found = {
        (other, described["key"]): launch
        for launch, name in launches
        for other, described in launch.steps.items()
        if name in described["inputs"]
    }
    keys = Counter(name for name, key in found if key)

    def link(name: str, key: str | None, launch: Launch) -> str | None:
        if key and launch.status == "done":  # so it has surely started
            return visit.link("step", name=launch.steps[name].get("stored_as", name), key=key)
        return visit.link("step", name=name, launch=launch.id)

    return [
        (catalog.label_of(name, key) if keys[name] > 1 else name, link(name, key, launch))
        for (name, key), launch in found.items()
        if key or not keys[name]
    ]


def _comparisons(store: ConfinedStore, attempt: Attempt, previous: Attempt | None) -> list[tuple[str, str, str]]:
    """A label and two paths, for the outputs that are worth seeing beside this one."""
    pairs = []
    own = _showpiece(attempt.content)
    ref = attempt.start.inputs.get("documents")
    if own and ref and "step" in ref:
        try:
            source = store.entry(ref["step"], ref["key"]).attempt(ref["attempt"])
            if not source.gone and (theirs := _showpiece(source.content)):
                pairs.append((f"its input, {ref['step']}", theirs, own))
        except MarinError:
            pass  # its records were removed, so there is nothing to show beside this
    if previous and previous is not attempt and not previous.gone and attempt.status == "done":
        pairs.append(("its previous result", _showpiece(previous.content) or previous.url, own or attempt.url))
    return [(label, store.path_of(left), store.path_of(right)) for label, left, right in pairs]


def _showpiece(content: Content) -> str | None:
    """What to show of a result beside another: its first shard of documents or of tokens."""
    for folder in (content, *content.parts.values()):
        if "shard_ledger.json" in folder.manifest:
            return folder.url
        if documents := sorted(name for name in folder.manifest if name.endswith(".parquet")):
            return f"{folder.url}/{documents[0]}"
    return None


def _log(visit: Visit, entry: Entry) -> Shown:
    """The end of one stream of one attempt. The file viewer has the rest."""
    store, number = visit.store, visit.number("attempt")
    attempt = entry.attempt(number) if number else entry.attempts[-1]
    if attempt not in entry.attempts:
        raise NotFound(f"{entry.name} has no attempt {number}.")
    streams = {} if attempt.gone else attempt.log_streams()
    stream = visit.text("stream") or "step"
    data, cut = b"", False
    for url in reversed(streams.get(stream, [])):
        if cut := len(data) >= LOG_BYTES:
            break
        with store.storage.open(store.url_of(store.path_of(url))) as file:
            start = max(file.seek(0, 2) - (LOG_BYTES - len(data)), 0)
            file.seek(start)
            data, cut = file.read(LOG_BYTES) + data, start > 0
    text = _TERMINAL_CODES.sub("", data.decode(errors="replace"))
    if cut:  # the first line is only the end of one
        text = text.partition("\n")[2] or text
    names = sorted(streams, key=lambda name: name != "step")[:_MOST_STREAMS]
    return {"attempt": attempt, "stream": stream, "streams": names, "text": text, "cut": cut}
