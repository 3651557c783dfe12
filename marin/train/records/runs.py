"""Finding and reading a run, finished or still training."""

from __future__ import annotations

import dataclasses
import itertools
import json
import os
import re
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from marin import Input, MarinError
from marin.basics.formatting import first_few
from marin.executor import Store
from marin.executor.step import KEY, check_name
from marin.executor.store import records
from marin.executor.store.storage import storage_for
from marin.executor.upkeep import catalog
from marin.train.records.history import Run, Speed, read_history, run_from, stored_row, summary_of
from marin.train.records.run_records import Reference, RunRecord, checkpoint_name, checkpoint_steps, settings_of

if TYPE_CHECKING:
    from upath import UPath

    from marin.executor.store.content import Content
    from marin.executor.store.entry import Attempt, Entry

LIVE_FILE = "live.json"
WANDB_FILE = "wandb.url"

_PHASE = re.compile(r"/(pretrain|midtrain)$")
_IN_ATTEMPT = re.compile(rf"/{KEY.pattern}/\d+(?=(\.parts/[^/]+)?$)")
_MOST_NAMED = 20
# The history in each unfinished step's latest checkpoint, with what tells that checkpoint from the next.
_saved: dict[str, tuple[object, Run]] = {}


def read_run(run: Input | str, *, prefix: str | os.PathLike[str] | None = None) -> Run:
    """A run as far as it has come, by its name in the store at `prefix`. "local/hero" names both of its phases.

    Given a training step's output or one of its checkpoints, it is the run up to there.
    """
    if isinstance(run, str):
        store = Store(prefix)
        record = training_record(store, run)
        if ":" not in run:
            _warn_if_outdated(store, {run_name(record.attempt.entry.name): record})
        return run_of(store, record.attempt, run.strip("/"))
    if not isinstance(run, Input):
        raise MarinError(f'read_run takes a name such as "local/hero", or a result such as outcome[step], not {run!r}.')
    history = read_history(run.path)
    if run.content and run.content.prefix and (place := _IN_ATTEMPT.search(run.content.url)):
        start = records.load(records.Start, f"{run.content.url[: place.end()]}.start.json")
        history.config = settings_of(start) if start else {}
    history.name = run_name(run.producer or "")
    return history


def read_runs(pattern: str = "", *, prefix: str | os.PathLike[str] | None = None) -> list[Run]:
    """The runs in the store at `prefix` whose name matches a regular expression, in order of name.

    These are the current ones, unless the pattern ends in `:KEY`.
    """
    store = Store(prefix)
    return read_records(store, find_runs(store, pattern))


def run_name(step_name: str) -> str:
    """What a run is called after its step: "local/hero" for "local/hero/midtrain". It does not say which steps join."""
    return _PHASE.sub("", step_name)


def group_runs(parents: Mapping[str, str | None]) -> dict[str, list[str]]:
    """Each run's training steps in order, by the run's name. `parents` says which step each step continues, if any.

    A run goes by its last step. Where several steps continue one parent, each is a run of its own.
    """
    runs: dict[str, list[str]] = {}
    for last in sorted(parents.keys() - set(parents.values()), reverse=True):
        steps = [last]
        while (parent := parents[steps[0]]) and parent in parents and parent not in steps:
            steps.insert(0, parent)
        name = run_name(last)
        runs[last if name in runs or (name in parents and name not in steps) else name] = steps
    return runs


def write_live(run: Run, saved_step: int, logs: UPath) -> None:
    """Publish the metrics since the last checkpoint, so that `marin track` and the browser can follow the run."""
    rows = [stored_row(row) for row in run.metrics[saved_step:]]
    speeds = [stored_row(row) for row in run.speeds if row.step > saved_step]
    url = str(logs / LIVE_FILE)
    storage_for(url).write(url, json.dumps({"run": summary_of(run), "metrics": rows, "speeds": speeds}).encode())


def find_runs(store: Store, pattern: str, *, earlier: bool = False) -> dict[str, RunRecord]:
    """The latest phase of each current run whose name matches, in order of name.

    With `earlier`, the other results of those names come before the current one, and are called NAME:KEY. A pattern
    that ends in `:KEY` picks the runs with that key or label.
    """
    regex, key = catalog.split_pattern(pattern)
    matches = catalog.matcher(regex)
    steps = store.names()
    names = {run_name(step) for step in steps if matches(step) or matches(run_name(step))}
    wanted = [step for step in steps if run_name(step) in names]
    entries = [entry for entries in store.storage.map(store.entries, wanted) for entry in entries]
    latest = {} if key else _latest_phases(store, catalog.current_entries(store, entries))
    _warn_if_outdated(store, latest)
    current = {record.attempt.entry.place for record in latest.values()}
    others = _last_phases(store, catalog.having_key(store, entries, key)) if key or earlier else []
    runs = {
        catalog.label_of(run_name(entry.name), entry.key): record
        for record in others
        if (entry := record.attempt.entry).place not in current
    } | latest
    if not runs:
        raise MarinError(f"{store.prefix} has no run to read that matches {pattern!r}. {_known_runs(store)}")
    return {name: runs[name] for name in sorted(runs, key=lambda name: _natural_order(name.partition(":")[0]))}


def read_records(store: Store, runs: Mapping[str, RunRecord], *, metrics: bool = True) -> list[Run]:
    """The history of each of these runs. One that was deleted or has only just begun is left out, with a note."""

    def read(name: str) -> Run | None:
        try:
            return run_of(store, runs[name].attempt, name, metrics=metrics)
        except _NothingToRead as error:
            print(f"Left out: {error}", file=sys.stderr)
            return None

    if not (found := [run for run in store.storage.map(read, list(runs)) if run]):
        raise MarinError(f"{store.prefix} has no run to read: those that match are deleted, or have only just begun.")
    return found


def training_record(store: Store, name: str) -> RunRecord:
    """The record of the step `name`, or of the latest phase that the run `name` has reached.

    A folder that holds the steps of just one run names that run too, whatever its steps are called. In `NAME:KEY`,
    the key is that of the run's last step, and the key of an earlier phase gives the run up to there.
    """
    name = name.strip("/")
    if ":" in name:
        found = _last_phases(store, catalog.find_all(store, name))
        if len(found) > 1:
            choices = ", ".join(catalog.label_of(*record.attempt.entry.place) for record in found)
            raise MarinError(f"{name} could be any of {choices}. Name one of these.")
        if not found:
            raise MarinError(f"{name} is not a training run. {_known_runs(store)}")
        return found[0]
    check_name(name, "run")
    inside = catalog.steps_inside(store, name)
    entries = [entry for entry in store.storage.map(store.current, [name, *inside]) if entry]
    runs = _latest_phases(store, entries)
    if name in runs or len(runs) == 1:
        return runs.get(name) or runs.popitem()[1]
    for entry in entries:  # a first phase that several steps continue
        if run_name(entry.name) == name and (record := RunRecord.latest(store, entry)):
            return record
    raise MarinError(f"{store.prefix} has no training run named {name}. {_known_runs(store)}")


def wandb_url(attempt: Attempt) -> str | None:
    """The page of the attempt's W&B run, if it logged online."""
    url = storage_for(attempt.logs_url).read(f"{attempt.logs_url}/{WANDB_FILE}")
    return url.decode() if url else None


class _NothingToRead(MarinError):
    pass


def _warn_if_outdated(store: Store, runs: Mapping[str, RunRecord]) -> None:
    """Warn of runs that the latest launch has not reached yet.

    Halfway through one, a ladder has new runs and old ones.
    """
    shown = [(run, record.attempt.entry.name, record.attempt.entry.key) for run, record in runs.items()]
    shown += [(run, parent["step"], parent["key"]) for run, record in runs.items() if (parent := _continued(record))]
    launched = store.launched_keys(step for _, step, _ in shown)
    if earlier := sorted({run for run, step, key in shown if launched.get(step, key) != key}, key=_natural_order):
        print(
            f"Warning: the latest launch has not reached {', '.join(earlier)}. "
            "The figures are an earlier launch's, whose settings may differ.",
            file=sys.stderr,
        )


def _natural_order(name: str) -> list[tuple[str, int]]:
    """A sort key by which seed10 follows seed9."""
    return [(text, int(number or -1)) for text, number in re.findall(r"(\D*)(\d*)", name)]


def _known_runs(store: Store) -> str:
    entries = [entry for step in store.names() for entry in store.entries(step)[-1:]]
    runs = sorted(_latest_phases(store, entries), key=_natural_order)
    return f"Its runs are {first_few(runs, _MOST_NAMED)}." if runs else "It holds no runs: check --prefix."


def _continued(record: RunRecord) -> Reference | None:
    """The checkpoint of an earlier phase of the same run. A fork, or a step in another folder, starts a new run."""
    if (parent := record.parent) is None:
        return None
    step = record.attempt.entry.name
    beside = parent["step"].rpartition("/")[0] == step.rpartition("/")[0] != "" and not record.is_fork
    return parent if beside or run_name(parent["step"]) == run_name(step) else None


def _last_phases(store: Store, entries: list[Entry]) -> list[RunRecord]:
    """The training steps among `entries`, of any key, that no other of them continues. The oldest is first."""
    trained = [record for record in store.storage.map(lambda entry: RunRecord.latest(store, entry), entries) if record]
    # By digest, because a later phase stays cached when its parent gets a new key and the same weights.
    continued = {(start["step"], start["digest"]) for record in trained if (start := _continued(record))}

    def is_last(record: RunRecord) -> bool:
        step = record.attempt.entry.name
        return not any((step, part.digest) in continued for part in record.attempt.parts.values())

    last = itertools.compress(trained, store.storage.map(is_last, trained))
    return sorted(last, key=lambda record: record.attempt.start.time)


def _latest_phases(store: Store, entries: list[Entry]) -> dict[str, RunRecord]:
    """The runs that the training steps among `entries` make up, each by the latest phase that it has reached."""
    found = store.storage.map(lambda entry: RunRecord.latest(store, entry), entries)
    trained = {record.attempt.entry.name: record for record in found if record}

    def follows(step: str, parent: str) -> bool:
        """Whether `step` started from this very `parent`, and is not left over from an earlier launch."""
        saved = trained[parent].attempt.parts.values() if parent in trained else ()
        return trained[step].inputs["start"]["digest"] in [part.digest for part in saved]

    parents: dict[str, str | None] = dict.fromkeys(trained)
    for step, record in trained.items():
        if (start := _continued(record)) and (
            follows(step, start["step"]) or run_name(start["step"]) == run_name(step)
        ):
            parents[step] = start["step"]
    return {
        name: trained[next((old for old, new in itertools.pairwise(steps) if not follows(new, old)), steps[-1])]
        for name, steps in group_runs(parents).items()
    }


def run_of(
    store: Store, attempt: Attempt, name: str, *, metrics: bool = True, read: Callable[[UPath], Run] = read_history
) -> Run:
    """The history of one attempt, with its name and its settings. `read` may be the faster `read_columns`."""
    if attempt.gone:
        raise _NothingToRead(f"The run {name} was deleted from {store.prefix}. Run its experiment again to rebuild it.")
    if attempt.status == "done":
        run = read(attempt.content.path) if metrics else read_history(attempt.content.path, metrics=False)
    else:
        try:
            run = _unfinished_run(store, attempt, read)
        except FileNotFoundError:  # its checkpoint was replaced by a newer one while we read
            run = _unfinished_run(store, attempt, read)
    return dataclasses.replace(run, name=name, config=settings_of(attempt.start))


def _saved_run(attempt: Attempt, checkpoint: Content | Input, read: Callable[[UPath], Run]) -> Run:
    """The history in a checkpoint. It is remembered, because a long run's takes seconds to read and watchers poll."""
    version, known = (str(checkpoint.path), attempt.start.time, read), _saved.get(attempt.entry.url)
    if known is None or known[0] != version:
        known = _saved[attempt.entry.url] = version, read(checkpoint.path)
    return known[1]


def _unfinished_run(store: Store, attempt: Attempt, read: Callable[[UPath], Run]) -> Run:
    """The history of a run in progress: that in its last checkpoint, followed by the live rows."""
    url = f"{attempt.logs_url}/{LIVE_FILE}"
    # Read the live rows before the checkpoint, so that a save in between leaves no gap between the two.
    live = storage_for(url).read(url)
    parts = attempt.parts
    saved = None
    if steps := checkpoint_steps(parts):
        saved = _saved_run(attempt, attempt.entry.part_content(parts[checkpoint_name(steps[-1])]), read)
    elif start := attempt.start.inputs.get("start"):
        saved = _saved_run(attempt, store.resolve(start), read)
    if live is None:
        if saved is None:
            raise _NothingToRead(f"{attempt.entry.name} has not reported an update yet. Try again once it trains.")
        return saved
    fields = json.loads(live)
    run = run_from(fields["run"], fields["metrics"])
    run.speeds = [Speed(**row) for row in fields.get("speeds", ())]
    if saved is None:
        return run
    if run.step < saved.step:
        return saved
    saved_step = saved.step
    run.speeds = saved.speeds + [row for row in run.speeds if row.step > saved_step]
    run.metrics = saved.metrics + [row for row in run.metrics if row.step > saved_step]
    return run
