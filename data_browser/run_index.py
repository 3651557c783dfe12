"""The runs of a whole store, across its launches, and the run or launch that an address means."""

from collections.abc import Iterable

from data_browser.runs import LaunchedRun, main_runs, runs_of
from data_browser.store import NotFound
from data_browser.visit import Visit
from marin.executor import Launch


def distinct_runs(visit: Visit, newest_first: Iterable[Launch]) -> list[LaunchedRun]:
    """Each run that has a key, once: as the latest launch in which it had started left it."""
    runs: list[LaunchedRun] = []
    places: dict[tuple[str, str], int] = {}
    for launch in newest_first:
        for name, steps in runs_of(launch).items():
            if not (keys := _keys(visit, launch, steps)):
                continue
            if (place := places.get((name, keys[-1]))) is None:
                places = {(name, key): len(runs) for key in keys} | places
                runs.append(LaunchedRun(visit.store, visit.state(launch), name))
            elif not runs[place].started and (earlier := LaunchedRun(visit.store, visit.state(launch), name)).started:
                runs[place] = earlier
    return runs


def _keys(visit: Visit, launch: Launch, steps: list[str]) -> list[str]:
    """The keys that these steps have so far. A driver may start a step before it has recorded the key."""
    keys = [launch.steps[step]["key"] for step in steps]
    if launch.status == "running" and None in keys:
        keys = [visit.state(launch).steps[step].key for step in steps]
    return list(filter(None, keys))


def keyed_run(visit: Visit, label: str) -> tuple[Launch, str]:
    """The latest launch with the run that NAME:KEY means, and that run's name."""
    name, _, key = label.partition(":")
    keys = {entry.key for entry in visit.store.named(name, key)}  # a launch's label picks one for each phase

    def runs_in(launch: Launch) -> list[str]:
        named = {run: steps for run, steps in runs_of(launch).items() if any(step.startswith(name) for step in steps)}
        return [run for run, steps in named.items() if keys <= set(_keys(visit, launch, steps))]

    if not keys or not (launch := visit.store.latest_launch(runs_in)):
        raise NotFound(f"This store has no run {label!r}, or it has several. `marin table --all` lists them.")
    return launch, name if name in runs_in(launch) else runs_in(launch)[0]


def voyage_link(visit: Visit, launch: Launch | None) -> str | None:
    """The voyage of a launch's own experiment, as fully as the store has it."""
    return visit.link("voyage", launch=launch and whole_launch(visit, launch).id)


def whole_launch(visit: Visit, launch: Launch) -> Launch:
    """The launch that has this one's experiment most fully.

    That is another only if this is a `--run_only` of some of that one's runs, with nothing changed.
    """
    if not launch.run_only:
        return launch

    def keyed(each: Launch) -> set[tuple[str, str | None]]:
        return {(step, each.steps[step]["key"]) for steps in runs_of(each).values() for step in steps}

    def is_fuller(other: Launch) -> bool:
        same = (other.script, other.scale, other.label) == (launch.script, launch.scale, launch.label)
        return same and keyed(other) > keyed(launch) and main_runs(other) != main_runs(launch)

    fuller = next(filter(is_fuller, visit.launches()), None)
    return whole_launch(visit, fuller) if fuller else launch
