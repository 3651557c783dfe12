"""Which launch the Data page is about, and which others may fill in what it left out with `--run_only`."""

from collections.abc import Callable

from data_browser.visit import Visit
from marin.executor import Launch

_STAGES = ("/read", "/screen", "/sort")


def mixes(launch: Launch) -> list[str]:
    return [name for name, step in launch.steps.items() if "tokens_needed" in step["facts"]]


def counts(launch: Launch) -> list[str]:
    """The steps that count a corpus. Nothing else reads all three of these stages of a source."""
    return [
        name
        for name, step in launch.steps.items()
        if all(any(other.endswith(stage) for other in step["inputs"]) for stage in _STAGES)
    ]


def has_data(launch: Launch) -> bool:
    return bool(_source_keys(launch) or mixes(launch))


def launch_with(visit: Visit, launch: Launch, steps: Callable[[Launch], list[str]]) -> Launch:
    """The launch itself if it has such steps. Otherwise the latest with them whose sources are the very same."""
    own = _source_keys(launch)
    if steps(launch) or not own or None in own.values():
        return launch
    return next(
        (each for each in visit.launches() if own.items() <= _source_keys(each).items() and steps(each)), launch
    )


def _source_keys(launch: Launch) -> dict[str, str | None]:
    return {n: step["key"] for n, step in launch.steps.items() if n.startswith("data/") and n.endswith(_STAGES)}
