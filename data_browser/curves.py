"""Every figure of a run as data for `static/curves.js`, which zooms and smooths it in the page.

A long run is sent as an outline, in which each stretch of updates has its lowest value, its highest and its mean. So a
spike of one update shows at any zoom. The updates themselves are in tiles, which the page loads as it zooms in. All of
it is plain files, so a published site works as the server does.
"""

import itertools
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from data_browser.histories import History, address_of, addressed_record, history_of
from data_browser.store import UNREADABLE, NotFound
from data_browser.visit import Shown, Visit
from marin.executor import Attempt
from marin.train import Run
from marin.train.records.run_records import RunRecord
from marin.train.tuning.spec import NOT_HELD_OUT

AXES = {"steps": "Steps", "tokens": "Tokens", "flops": "FLOPs", "time": "Time", "progress": "Progress"}
STRETCHES = 1000
TILE_UPDATES = 8192
MOST_SPIKES, MOST_PUBLISHED_SPIKES = 50, 5
_EARLY_STRETCHES = 200  # growing in length, since a log axis gives the first updates most of its width

# Titles and explanations, in the order of the charts. Figures of the user's own follow these.
_FIGURES = {
    "reward": ("Reward", "The mean reward of the answers."),
    "margin": ("Margin", "How much more the chosen answer has gained than the rejected one."),
    "accuracy": ("Accuracy", "The share of pairs that are ranked rightly."),
    "loss": ("Loss", "The loss of each batch."),
    "lr": ("Learning rate", "The rate that each update applied to the matrices."),
    "grad_norm": ("Gradient norm", "The length of each update's gradient."),
    "expert_imbalance": ("Expert imbalance", "The busiest expert's load over an even one."),
    "dropped": ("Dropped tokens", "The share of assignments that found their expert full."),
    "tokens_per_second": ("Throughput", "Tokens a second, without evaluations and saves."),
    "utilisation": ("Utilisation", "The model's FLOPs as a share of the cards' peak."),
    "kl": ("KL from the start", "In nats a token."),
    "entropy": ("Entropy", "In nats a token."),
    "length": ("Answer length", "In tokens."),
    "cut_off": ("Answers cut off", "The share that reached the limit on their length."),
    "no_signal": ("Groups without signal", "The share whose answers all got the same reward."),
    "logprob_gap": ("Gap between sampler and trainer", "In a token's log-probability."),
}
_OWN_RANK, _DOMAIN_RANK = 2 * len(_FIGURES), 2 * len(_FIGURES) + 1


def chosen_axis(visit: Visit, default: str) -> str:
    if (axis := visit.text("x") or default) not in AXES:
        raise NotFound(f"There is no axis {axis!r}. Choose from {', '.join(AXES)}.")
    return axis


def curves_link(visit: Visit, attempt: Attempt, run: Run) -> str | None:
    """Where a run's curves are. While it trains, the address changes with each update, so that a page loads it anew."""
    growing = attempt.status != "done" and not visit.audience.published
    return visit.link("curves", **address_of(attempt), at=growing and f"{run.step}.{len(run.evaluations)}")


def marked_spikes(visit: Visit, attempt: Attempt, history: History) -> list[Shown]:
    """The highest spikes in order of time, each with the link to its batch."""
    highest = history.spikes[: MOST_PUBLISHED_SPIKES if visit.audience.published else MOST_SPIKES]
    return [
        vars(spike) | {"batch": visit.link("batch", **address_of(attempt), step=spike.step)}
        for spike in sorted(highest, key=lambda spike: spike.step)
    ]


def curves(visit: Visit) -> str:
    """A script that hands the data to its own element. A page that is opened from a disk may not fetch JSON."""
    record = addressed_record(visit)
    history = history_of(visit.store, record.attempt)
    data = _tile(history, visit.number("tile")) if visit.text("tile") else _overview(visit, record, history)
    return f"document.currentScript.data = {json.dumps(data, separators=(',', ':'), allow_nan=False)};\n"


def _overview(visit: Visit, record: RunRecord, history: History) -> Shown:
    run, address, steps = history.run, address_of(record.attempt), history.columns.arrays["step"]
    tiles = [steps[start : start + TILE_UPDATES] for start in range(0, len(steps), TILE_UPDATES)]
    served = not visit.audience.published
    return {
        "series": [*_held_out(run), *_of_updates(history), *_speeds(run)],
        "axes": _axes(record, history),
        "diverged": run.state == "diverged",
        "joins": [{"step": join.step, "kind": join.kind} for join in run.joins if join.step <= run.step],
        "spikes": marked_spikes(visit, record.attempt, history),
        "batch": visit.link("batch", **address) if served else None,
        "tiles": [
            {"first": tile[0], "last": tile[-1]}
            | {"url": visit.link("curves", **address, tile=number, at=served and len(tile))}
            for number, tile in enumerate(tiles if len(steps) > 2 * STRETCHES else [], 1)
        ],
    }


def _tile(history: History, number: int) -> Shown:
    rows = history.columns[max(number - 1, 0) * TILE_UPDATES : number * TILE_UPDATES]
    if not rows:
        raise NotFound(f"This run has no tile {number}.")
    values = {name: _short(array) for name, array in rows.arrays.items() if name not in ("step", "tokens")}
    return {"steps": rows.column("step"), "values": values}


def _described(figure: str, *, held_out: bool = False) -> Shown:
    """What a figure's chart is called, and where it goes. Its held-out values come just before its batches'."""
    title, about = _FIGURES.get(figure, (figure.replace("_", " ").capitalize(), ""))
    rank = 2 * list(_FIGURES).index(figure) if figure in _FIGURES else _OWN_RANK
    if figure == "loss":
        title, about = ("Held-out loss", "The mean over the held-out sets.") if held_out else ("Training loss", about)
    elif held_out:
        title = f"{title}, held out"
    return {"chart": f"{'held_out' if held_out else 'train'}/{figure}", "title": title, "about": about, "rank": rank}


def _held_out(run: Run) -> Iterator[Shown]:
    rows = list(filter(None, [run.initial, *run.evaluations]))

    def points(values: Sequence[float | None]) -> Shown:
        return _points([row.step for row in rows], values) | {"dots": True}

    if rows:
        remark = (
            {"about": "Nothing was held out, so this is on training data."} if NOT_HELD_OUT in rows[0].losses else {}
        )
        yield _described("loss", held_out=True) | remark | points([row.loss for row in rows])
    for figure in dict.fromkeys(name for row in rows for name in row.figures):
        yield _described(figure, held_out=True) | points([row.figures.get(figure) for row in rows])
    sets = dict.fromkeys(name for row in rows for name in row.losses)
    for name in sets if len(sets) > 1 else ():
        described = {"chart": f"set/{name}", "title": f"Loss on {name}", "about": "", "rank": _DOMAIN_RANK, "set": name}
        yield described | points([row.losses.get(name) for row in rows])


def _of_updates(history: History) -> Iterator[Shown]:
    arrays = history.columns.arrays
    for figure, values in arrays.items():
        known = np.isfinite(values)
        if figure not in ("step", "tokens") and known.any():
            yield _described(figure) | {"column": figure} | outline(arrays["step"][known], values[known])


def _speeds(run: Run) -> Iterator[Shown]:
    for figure in ("tokens_per_second", "utilisation"):
        points = _points([row.step for row in run.speeds], [getattr(row, figure) for row in run.speeds])
        if points["steps"]:
            yield _described(figure) | points


def _points(steps: Sequence[int], values: Sequence[float | None]) -> Shown:
    array = np.array(values, float)
    return outline(np.array(steps)[np.isfinite(array)], array[np.isfinite(array)])


def outline(steps: np.ndarray, values: np.ndarray) -> Shown:
    """The points that stand for a line. With a long one come `means`: for each point, that of its stretch."""
    if len(values) <= 2 * STRETCHES:
        return {"steps": steps.astype(int).tolist(), "values": _short(values)}
    even = np.linspace(0, len(values), STRETCHES + 1).astype(int)
    early = np.geomspace(1, even[STRETCHES // 40], _EARLY_STRETCHES).astype(int)
    kept: dict[int, float] = {}
    for start, end in itertools.pairwise(np.unique([*even, *early, len(values) - 1]).tolist()):
        stretch = values[start:end]
        kept |= dict.fromkeys(sorted(start + int(at) for at in (stretch.argmin(), stretch.argmax())), stretch.mean())
    means = _short(np.array(list(kept.values())))
    return {"steps": steps[list(kept)].astype(int).tolist(), "values": _short(values[list(kept)]), "means": means}


def _short(values: np.ndarray) -> list[float | None]:
    return [float(f"{value:.7g}") if math.isfinite(value) else None for value in values.tolist()]


def _axes(record: RunRecord, history: History) -> dict[str, list[Any]]:
    """For each axis, some steps and their places on it. Between two of them it runs evenly."""
    run = history.run
    steps, tokens = (np.append(0, history.columns.arrays[name]) for name in ("step", "tokens"))
    bends = np.unique([0, *(np.flatnonzero(np.diff(tokens, 2)) + 1), len(steps) - 1])
    scales = {"tokens": 1, "flops": float(run.flops_per_token), "progress": 1 / run.total_tokens}
    axes = {name: [steps[bends].tolist(), (tokens[bends] * scale).tolist()] for name, scale in scales.items()}

    timed = np.unique([*steps[bends], *(row.step for row in run.speeds if row.step <= run.step)])
    speeds = [row.tokens_per_second for row in run.speeds] or [_mean_speed(record, run)]
    # A row of speeds covers the updates up to its own, and the last one also those since.
    rows = np.searchsorted([row.step for row in run.speeds], timed[1:]).clip(max=len(speeds) - 1)
    seconds = np.cumsum(np.diff(np.interp(timed, steps, tokens)) / np.array(speeds)[rows])
    return axes | {"time": [timed.tolist(), [0, *seconds.tolist()]], "steps": [[0, run.step], [0, run.step]]}


def _mean_speed(record: RunRecord, run: Run) -> float:
    """For a run without a row of speeds, the mean over its attempts, start-up included."""
    try:
        attempts = [each.attempt for each in record.ancestry()]
    except UNREADABLE:  # it was copied here without its earlier phases
        attempts = [record.attempt]
    seconds = sum(each.seconds for attempt in attempts for each in attempt.entry.run_attempts(attempt.run))
    return max(run.tokens, 1) / max(seconds, 1e-3)
