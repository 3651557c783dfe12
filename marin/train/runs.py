"""Finding and reading a run, finished or still training."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from marin import Input, MarinError
from marin.executor import Store
from marin.executor.step import KEY, check_name
from marin.executor.store import records
from marin.executor.store.storage import storage_for
from marin.executor.upkeep import catalog
from marin.train.history import Run, read_history, run_from, summary_of
from marin.train.settings import settings_of

if TYPE_CHECKING:
    from upath import UPath

    from marin.executor.store.content import Content
    from marin.executor.store.entry import Attempt, Entry

LIVE_FILE = "live.json"
WANDB_FILE = "wandb.url"

_CHECKPOINT = re.compile(r"step-(\d+)")
_PHASE = re.compile(r"/(pretrain|midtrain)$")
_IN_ATTEMPT = re.compile(rf"/{KEY.pattern}/\d+(?=(\.parts/[^/]+)?$)")
_MOST_NAMED = 20
_saved: dict[str, tuple[object, Run]] = {}  # by step, so that each checkpoint takes the place of the one before


def checkpoint_name(step: int) -> str:
    """The part that holds a run after `step` updates."""
    return f"step-{step}"


def checkpoint_steps(part_names: Iterable[str]) -> list[int]:
    return sorted(int(match[1]) for name in part_names if (match := _CHECKPOINT.fullmatch(name)))


def read_run(run: Input | str, *, prefix: str | os.PathLike[str] | None = None) -> Run:
    """A run as far as it has come, by its name in the store at `prefix`. "local/hero" names both of its phases.

    Given a training step's output or one of its checkpoints, it is the run up to there.
    """
    if isinstance(run, str):
        store = Store(prefix)
        attempt = training_attempt(store, run)
        _warn_if_outdated(store, [attempt])
        return _run_of(store, attempt, run.strip("/"))
    if not isinstance(run, Input):
        raise MarinError(f'read_run takes a name such as "local/hero", or a result such as outcome[step], not {run!r}.')
    history = read_history(run.path)
    if run.content and run.content.prefix and (place := _IN_ATTEMPT.search(run.content.url)):
        start = records.load(records.Start, f"{run.content.url[: place.end()]}.start.json")
        history.config = settings_of(start) if start else {}
    history.name = run_name(run.producer or "")
    return history


def read_runs(pattern: str = "", *, prefix: str | os.PathLike[str] | None = None) -> list[Run]:
    """The runs in the store at `prefix` whose name matches a regular expression, in order of name."""
    return find_runs(Store(prefix), pattern)


def run_name(step_name: str) -> str:
    return _PHASE.sub("", step_name)


def write_live(run: Run, saved_step: int, logs: UPath) -> None:
    """Publish the rows since the last checkpoint, for those who watch the run."""
    rows = [vars(row) for row in run.metrics[saved_step:]]
    url = str(logs / LIVE_FILE)
    storage_for(url).write(url, json.dumps({"run": summary_of(run), "metrics": rows}).encode())


def find_run(store: Store, name: str) -> Run:
    return _run_of(store, training_attempt(store, name), name.strip("/"))


def find_runs(store: Store, pattern: str, *, metrics: bool = True) -> list[Run]:
    """Runs with nothing to show, because they were deleted or have only just begun, are named on standard error."""
    matches = catalog.matcher(pattern)
    names = {run_name(step) for step in store.names() if matches(step) or matches(run_name(step))}
    wanted = [step for name in names for step in (name, f"{name}/pretrain", f"{name}/midtrain")]
    entries = [entry for entries in store.storage.map(store.entries, wanted) for entry in entries]
    current = {entry.name: entry for entry in catalog.current_entries(store, entries)}

    ordered = sorted(names, key=_natural_order)
    attempts = dict(
        zip(ordered, store.storage.map(lambda name: _latest_phase(current.get, name), ordered), strict=True)
    )
    _warn_if_outdated(store, [attempt for attempt in attempts.values() if attempt])

    def read(name: str) -> Run | None:
        attempt = attempts[name]
        try:
            return _run_of(store, attempt, name, metrics=metrics) if attempt else None
        except _NothingToRead as error:
            print(f"Left out: {error}", file=sys.stderr)
            return None

    runs = [run for run in store.storage.map(read, ordered) if run]
    if not runs:
        raise MarinError(f"{store.prefix} has no run to read that matches {pattern!r}. {_known_runs(store)}")
    return runs


def training_attempt(store: Store, name: str) -> Attempt:
    """The latest attempt of the step `name`, or of the latest phase that the run `name` has reached."""
    name = name.strip("/")
    check_name(name, "run")
    if attempt := _latest_phase(store.current, name):
        return attempt
    raise MarinError(f"{store.prefix} has no training run named {name}. {_known_runs(store)}")


def wandb_url(attempt: Attempt) -> str | None:
    """The page of the attempt's W&B run, if it logged online."""
    url = storage_for(attempt.logs_url).read(f"{attempt.logs_url}/{WANDB_FILE}")
    return url.decode() if url else None


class _NothingToRead(MarinError):
    pass


def _warn_if_outdated(store: Store, attempts: list[Attempt]) -> None:
    """Halfway through a launch with new settings, a ladder is part new and part old."""
    shown: list[tuple[str, str, str]] = []  # a run, and the name and key of one of its phases
    for attempt in attempts:
        run, parent = run_name(attempt.entry.name), attempt.start.inputs.get("start", {})
        shown.append((run, attempt.entry.name, attempt.entry.key))
        if parent.get("step") == f"{run}/pretrain":
            shown.append((run, parent["step"], parent["key"]))
    launched = catalog.launched_keys(store, (step for _, step, _ in shown))
    if earlier := dict.fromkeys(run for run, step, key in shown if launched.get(step, key) != key):
        print(
            f"Warning: the latest launch has not reached {', '.join(earlier)}. "
            "The figures are an earlier launch's, whose settings may differ.",
            file=sys.stderr,
        )


def _natural_order(name: str) -> list[tuple[str, int]]:
    """So that seed10 follows seed9."""
    return [(text, int(number or -1)) for text, number in re.findall(r"(\D*)(\d*)", name)]


def _known_runs(store: Store) -> str:
    trained = (step for step in store.names() if _training(next(reversed(store.entries(step)), None)))
    runs = sorted({run_name(step) for step in trained}, key=_natural_order)
    more = f" and {len(runs) - _MOST_NAMED} more" if len(runs) > _MOST_NAMED else ""
    return f"Its runs are {', '.join(runs[:_MOST_NAMED])}{more}." if runs else "It holds no runs: check --prefix."


def _training(entry: Entry | None) -> Attempt | None:
    """The latest attempt, if the step is one that trains."""
    attempt = (entry.unfinished or entry.result or entry.last) if entry else None
    config = attempt.start.identity["config"] if attempt else None
    return attempt if isinstance(config, dict) and "stop_step" in config else None


def _latest_phase(current: Callable[[str], Entry | None], name: str) -> Attempt | None:
    first = _training(current(name)) or _training(current(f"{name}/pretrain"))
    midtraining = _training(current(f"{name}/midtrain"))
    if not (first and midtraining):
        return first or midtraining
    # A midtraining step may be left from an earlier pretraining, and must not pass for this one's.
    origin = midtraining.start.inputs.get("start", {}).get("digest")
    return midtraining if origin in [part.digest for part in first.parts.values()] else first


def _run_of(store: Store, attempt: Attempt, name: str, *, metrics: bool = True) -> Run:
    if attempt.gone:
        raise _NothingToRead(f"The run {name} was deleted from {store.prefix}. Run its experiment again to rebuild it.")
    if attempt.status == "done":
        run = read_history(attempt.content.path, metrics=metrics)
    else:
        try:
            run = _unfinished_run(store, attempt)
        except FileNotFoundError:  # its checkpoint was replaced by a newer one while we read
            run = _unfinished_run(store, attempt)
    return dataclasses.replace(run, name=name, config=settings_of(attempt.start))


def _saved_run(attempt: Attempt, checkpoint: Content | Input) -> Run:
    """A watcher asks every few seconds, and a long run's checkpoint takes seconds to read."""
    version, known = (str(checkpoint.path), attempt.start.time), _saved.get(attempt.entry.url)
    if known is None or known[0] != version:
        known = _saved[attempt.entry.url] = version, read_history(checkpoint.path)
    return known[1]


def _unfinished_run(store: Store, attempt: Attempt) -> Run:
    """The last checkpoint's rows, and then the live ones."""
    url = f"{attempt.logs_url}/{LIVE_FILE}"
    live = storage_for(url).read(url)  # first, so that the checkpoint reaches at least to where these rows start
    parts = attempt.parts
    saved = None
    if steps := checkpoint_steps(parts):
        saved = _saved_run(attempt, attempt.entry.part_content(parts[checkpoint_name(steps[-1])]))
    elif start := attempt.start.inputs.get("start"):
        saved = _saved_run(attempt, store.resolve(start))
    if live is None:
        if saved is None:
            raise _NothingToRead(f"{attempt.entry.name} has not reported an update yet. Try again once it trains.")
        return saved
    fields = json.loads(live)
    run = run_from(fields["run"], fields["metrics"])
    if saved is None:
        return run
    if run.step < saved.step:
        return saved
    run.metrics = [*saved.metrics, *(row for row in run.metrics if row.step > saved.step)]
    return run
