"""Is a run on track? Its checkpoints against its forecast, and its health against the rungs'.

A forecast's interval is a few percent wide, and most of that is one offset which lasts the whole run. So a fault can
hide inside it, and each checkpoint is also held against the run's own earlier distance from the forecast.

The terminal, the report, the model card and the browser all quote a verdict's `summary` and its `caveats`.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from marin.basics.formatting import short_count
from marin.errors import MarinError
from marin.scaling.curves import CHECKPOINTS, HEALTH_FIGURES, PROGRESS_SLACK, Curve, Point, curve_of
from marin.scaling.results import Z_90, Estimate, Forecast, error_text, forecast_error
from marin.train import Run

ON_TRACK, AHEAD, BEHIND, TOO_EARLY = "on track", "ahead", "behind", "too early"

HEALTH_LABELS = {"grad_norm": "Gradient norm", "expert_imbalance": "Expert imbalance"}

JUDGED_FROM = 0.1  # Before that, warm-up decides the loss, and it differs between sizes.

# A run within this share of the forecast's size counts as that run: its loss moves far less than the interval.
_SAME_RUN = 0.1
# A run's level, its distance from the forecast, is the median over this many evaluations, so one stray is ignored.
_RECENT = 3
_LEAST_NOISE = 0.003  # of one evaluation, in log loss
_LEAST_BENDS = 5
_NOISE_WINDOW = 50
_SHIFT_SIGMAS = 4.0  # a change of level this large does not happen by chance, even in a long run
# The forecast fall in log loss between two checkpoints is right to within this share, nine times in ten.
_SHAPE_ERROR = 0.3

_SPIKE_WINDOW = 50
_SPIKE_LEAST_HISTORY = 5
_SPIKE_LEAST = 0.03
_SPIKE_SIGMAS = 6.0
_MAD_TO_SIGMA = 1.4826
_HEALTH_FACTOR = 2.0


@dataclass(frozen=True)
class Judged:
    """The judgement of one evaluation. `expected` is the final loss to expect, given the evaluations up to this one."""

    progress: float
    loss: float
    forecast: Estimate | None
    status: str
    reason: str
    expected: Estimate

    @property
    def error(self) -> float | None:
        return forecast_error(self.forecast.loss, self.loss) if self.forecast else None


@dataclass(frozen=True)
class Spike:
    progress: float
    loss: float
    usual: float


@dataclass(frozen=True)
class Health:
    """A health figure of the run, beside the range that the rungs had at the same progress."""

    figure: str
    progress: float
    value: float
    low: float
    high: float
    unusual: bool


@dataclass(frozen=True)
class Verdict:
    """How a run is doing against its forecast. `status`, `reason` and `expected` are those of its latest evaluation.

    `caveats` are sentences with the bad news that the status leaves out, about the forecast and about the run.
    """

    status: str
    reason: str
    progress: float
    finished: bool
    expected: Estimate
    checkpoints: list[Judged]
    spikes: list[Spike]
    health: list[Health]
    caveats: list[str] = field(default_factory=list)

    @property
    def latest_health(self) -> list[Health]:
        return list({check.figure: check for check in self.health}.values())

    @property
    def unwell(self) -> bool:
        """Whether a health figure is unusual now, or the loss has spiked since the evaluation before the latest."""
        since = self.checkpoints[-2].progress if len(self.checkpoints) > 1 else 0
        return any(check.unusual for check in self.latest_health) or any(at.progress > since for at in self.spikes)

    @property
    def summary(self) -> str:
        when = "at the end" if self.finished else f"at {self.progress:.0%}"
        return f"{self.status.capitalize()} {when}: {self.reason}."

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"summary": self.summary}


def judge(curve: Curve, forecast: Forecast, training: Sequence[tuple[float, float]] = ()) -> Verdict:
    """The verdict on any run's curve.

    `training` has the progress and the loss of each update. Without it, spikes are looked for among the evaluations.
    """
    target = forecast.target
    if max(abs(math.log(curve.params / target.params)), abs(math.log(curve.tokens / target.tokens))) > _SAME_RUN:
        raise MarinError(
            f"The forecast is for {short_count(target.params)} parameters and {short_count(target.tokens)} tokens, but "
            f"{curve.run!r} has {short_count(curve.params)} and {short_count(curve.tokens)}. Forecast this run instead."
        )
    checkpoints = _judge_checkpoints(curve.points, forecast)
    latest = checkpoints[-1] if checkpoints else Judged(0, 0, None, TOO_EARLY, "no evaluation yet", forecast.final)
    verdict = Verdict(
        status=latest.status,
        reason=latest.reason,
        progress=latest.progress,
        finished=curve.finished,
        expected=latest.expected,
        checkpoints=checkpoints,
        spikes=find_spikes(training or [(point.progress, point.loss) for point in curve.points]),
        health=[check for figure in HEALTH_FIGURES for check in _health(figure, curve, forecast)],
    )
    return replace(verdict, caveats=[*forecast.fit.caveats, *_run_caveats(verdict)])


def judge_run(run: Run, forecast: Forecast) -> Verdict:
    """The verdict on a run that Marin trained, or is training."""
    training = list(
        zip([tokens / run.total_tokens for tokens in run.column("tokens")], run.column("loss"), strict=True)
    )
    verdict = judge(curve_of(run.name or "run", run), forecast, training)
    forks = [
        f"The run was forked after update {join.step:,}, so it may not have been trained as its rungs were."
        for join in run.joins
        if join.kind == "fork" and join.step < run.step
    ]
    return replace(verdict, caveats=verdict.caveats + forks)


def _run_caveats(verdict: Verdict) -> Iterator[str]:
    def when(shares: Sequence[float]) -> str:
        if len(shares) == 1:
            return f"at {shares[0]:.0%} of the run"
        return f"{len(shares):,} times, from {shares[0]:.0%} to {shares[-1]:.0%} of the run"

    behind = [at.progress for at in verdict.checkpoints if at.status == BEHIND]
    if behind and behind != [verdict.progress]:
        yield f"The loss was judged behind {when(behind)}."
    if verdict.spikes:
        yield f"The loss spiked {when([spike.progress for spike in verdict.spikes])}."
    for figure, label in HEALTH_LABELS.items():
        if unusual := [check.progress for check in verdict.health if check.unusual and check.figure == figure]:
            yield f"{label} was far above the rungs' {when(unusual)}."


def _judge_checkpoints(points: Sequence[Point], forecast: Forecast) -> list[Judged]:
    largest = [rung.curve for rung in forecast.fit.rungs if rung.fitted][-1]
    noise = _wobble([math.log(point.loss) for point in largest.points if point.progress >= JUDGED_FROM])
    judged: list[Judged] = []
    offsets: list[float] = []
    # The evaluations that define the run's level. Shifted ones never join, so a shift stays flagged while it lasts.
    settled: list[tuple[Point, float]] = []
    for point in points:
        last = point.progress >= 1 - PROGRESS_SLACK
        if not (last or forecast.curve):
            reason = "the ladder has final losses only, so only the end can be judged"
            judged.append(Judged(point.progress, point.loss, None, TOO_EARLY, reason, forecast.final))
            continue
        if point.progress < JUDGED_FROM - PROGRESS_SLACK:
            band = forecast.at(point.progress) if point.progress >= CHECKPOINTS[0] - PROGRESS_SLACK else None
            reason = f"the first {JUDGED_FROM:.0%} of a run is warm-up"
            judged.append(Judged(point.progress, point.loss, band, TOO_EARLY, reason, forecast.final))
            continue
        band = forecast.at(point.progress)
        offsets.append(math.log(point.loss / band.loss))
        shift = _shift(offsets[-1], band, settled[-_RECENT:], forecast, max(noise, _wobble(offsets[-_NOISE_WINDOW:-1])))
        status, reason = _status(point, band, shift)
        if shift:
            reason += _what_moved(settled[-1][0], point, shift, forecast)
        else:
            settled.append((point, offsets[-1]))
        level = offsets[-1] if shift else statistics.median(offsets[-_RECENT:])
        final = Estimate(*[point.loss] * 3) if last else _expected_final(level, point.progress, forecast, noise)
        judged.append(Judged(point.progress, point.loss, band, status, reason, final))
    return judged


def _shift(
    offset: float, band: Estimate, recent: Sequence[tuple[Point, float]], forecast: Forecast, noise: float
) -> float:
    """How far the run's distance from the forecast has changed lately, or 0 if chance could explain that."""
    if not recent:
        return 0.0
    change = offset - statistics.median(earlier for _, earlier in recent)
    fall = math.log(forecast.at(recent[(len(recent) - 1) // 2][0].progress).loss / band.loss)
    return change if abs(change) > math.hypot(_SHIFT_SIGMAS * noise, _SHAPE_ERROR * fall) else 0.0


def _status(point: Point, band: Estimate, shift: float) -> tuple[str, str]:
    """The status of an evaluation, and in words where its loss stands."""
    error = forecast_error(band.loss, point.loss)
    against = f"the loss is {'above' if error < 0 else 'below'} the forecast (error {error_text(error)})"
    if not band.low <= point.loss <= band.high:
        return BEHIND if error < 0 else AHEAD, f"{against}, outside its interval"
    status = BEHIND if shift > 0 else AHEAD if shift < 0 < error else ON_TRACK
    return status, f"{against}, inside its interval"


def _what_moved(since: Point, point: Point, shift: float, forecast: Forecast) -> str:
    """The rest of the reason, for a run whose distance from the forecast has changed by `shift` in log loss."""
    then, now = (forecast.at(each.progress).loss for each in (since, point))
    usual = forecast_error(now, point.loss * math.exp(-shift))
    turn = "and" if (shift > 0) == (point.loss > now) else "but"
    return (
        f", {turn} the run has {'lost' if shift > 0 else 'gained'} ground against it since {since.progress:.0%}. "
        f"Until then the error was about {error_text(usual)}. Then the loss went from {since.loss:.4f} to "
        f"{point.loss:.4f}, while the forecast went from {then:.4f} to {now:.4f}"
    )


def _expected_final(level: float, progress: float, forecast: Forecast, noise: float) -> Estimate:
    """The final loss to expect, between the forecast and where the run is heading.

    The less of its fall in loss remains, the more the run's present distance from the forecast counts.
    """
    final = forecast.final
    remaining = max(abs(math.log(point.loss / final.loss)) for point in forecast.curve if point.progress > progress)
    remaining = max(remaining, math.log(forecast.at(progress).loss / final.loss))
    spread = math.log(final.high / final.loss) / Z_90
    # Where the curve is flat, the rest of the run can still reveal its share of the forecast's error.
    level_variance = noise**2 + (_SHAPE_ERROR * remaining / Z_90) ** 2 + (spread * (1 - progress)) ** 2
    # A run outside its interval has shown that interval to be wrong.
    band = forecast.at(progress)
    prior_variance = (spread if band.low <= band.loss * math.exp(level) <= band.high else level) ** 2
    trust = prior_variance / (prior_variance + level_variance)
    loss, width = final.loss * math.exp(trust * level), Z_90 * math.sqrt(trust * level_variance)
    return Estimate(loss, loss * math.exp(-width), loss * math.exp(width))


def _wobble(log_losses: Sequence[float]) -> float:
    """The noise of one evaluation, from the median second difference, which a trend or a single jump does not move."""
    bends = [abs(a - 2 * b + c) for a, b, c in zip(log_losses, log_losses[1:], log_losses[2:], strict=False)]
    if len(bends) < _LEAST_BENDS:
        return _LEAST_NOISE
    return max(_LEAST_NOISE, _MAD_TO_SIGMA * statistics.median(bends) / math.sqrt(6))


def find_spikes(series: Sequence[tuple[float, float]]) -> list[Spike]:
    """The peak of each stretch of (progress, loss) that stands well above the losses just before it."""
    losses = [loss for _, loss in series]
    spikes: list[Spike] = []
    previous = -_SPIKE_WINDOW
    for index in _risen(losses):
        progress, loss = series[index]
        window = losses[max(0, index - _SPIKE_WINDOW) : index]
        if loss <= min(window) * (1 + _SPIKE_LEAST):
            continue
        usual = statistics.median(window[-_SPIKE_LEAST_HISTORY:])
        # Differences, so that the fall of a healthy curve does not count as noise.
        steps = [abs(after - before) for before, after in itertools.pairwise(window)]
        sigma = _MAD_TO_SIGMA * statistics.median(steps) / math.sqrt(2)
        if loss - usual > max(_SPIKE_LEAST * usual, _SPIKE_SIGMAS * sigma):
            if index > previous + _SPIKE_LEAST_HISTORY:
                spikes.append(Spike(progress, loss, usual))
            elif loss > spikes[-1].loss:
                spikes[-1] = Spike(progress, loss, spikes[-1].usual)
            previous = index
    return spikes


def _risen(losses: Sequence[float]) -> list[int]:
    """The indices of the losses that rise far enough to be a spike. A long run has few, and the rest need no look."""
    import numpy as np

    if len(losses) <= _SPIKE_LEAST_HISTORY:
        return []
    values = np.array(losses, float)
    usual = np.median(np.lib.stride_tricks.sliding_window_view(values[:-1], _SPIKE_LEAST_HISTORY), axis=1)
    rise = values[_SPIKE_LEAST_HISTORY:] - usual
    return (np.flatnonzero(rise > _SPIKE_LEAST * usual) + _SPIKE_LEAST_HISTORY).tolist()


def _health(figure: str, curve: Curve, forecast: Forecast) -> list[Health]:
    rungs = [
        points
        for rung in forecast.fit.rungs
        if rung.fitted and (points := [point for point in rung.curve.points if getattr(point, figure) is not None])
    ]
    checks = []
    for point in curve.points:
        nearest = [min(points, key=lambda other: abs(other.progress - point.progress)) for points in rungs]
        peers = [getattr(peer, figure) for peer in nearest if abs(peer.progress - point.progress) <= CHECKPOINTS[0]]
        if peers and (value := getattr(point, figure)) is not None:
            unusual = value > _HEALTH_FACTOR * max(peers)
            checks.append(Health(figure, point.progress, value, min(peers), max(peers), unusual))
    return checks
