"""The step that compares ladders, and its chart."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace

from marin import Context, ExecutorStep, Input, MarinError, added
from marin.basics.stored import from_plain, read_stored, write_stored
from marin.evaluate import read_scores
from marin.executor.upkeep.named import Prefix, Result, result_file
from marin.scaling.mixtures.objective import objective_shares
from marin.scaling.results import Target
from marin.scaling.trials.common_text import (
    Texts,
    bits_per_byte,
    caveats,
    common_text,
    same_held_out,
    score_label,
    score_rungs,
)
from marin.scaling.trials.comparison import BITS_PER_BYTE, Comparison, Seeds
from marin.train import Run, read_run
from marin.train.config import TrainConfig

COMPARISON_FILE = "comparison.json"

_LEAST_SPAN = 2  # rungs must span this factor in FLOPs, or their trend is only noise

type Ladder = Mapping[str, ExecutorStep]


@dataclass(frozen=True)
class ComparedRun:
    ladder: str
    rung: str
    seed: int
    result: Input


@dataclass(frozen=True)
class CompareConfig:
    runs: tuple[ComparedRun, ...]  # the baseline's first
    target: Target
    warnings: tuple[str, ...] = ()
    scores: Mapping[str, Input] = added({})  # by rung, if the runs are compared by these and not by their own losses
    objective: Mapping[str, float] = added({})  # each set's share of a run's score, if they are not all equal


def compare(
    name: str,
    ladders: Mapping[str, Ladder | Sequence[Ladder]],
    target: Target,
    *,
    sets: Texts | None = None,
    objective: Mapping[str, float] | None = None,
) -> ExecutorStep:
    """Compare each ladder with the first, rung by rung and at the size of `target`, the baseline's hero.

    A ladder gives each rung's last training step by the rung's name, as `ladder` returns it. List one for each seed.
    Ladders on different corpora are compared on the baseline's held-out text, as far as none has trained on it.
    With `sets` they are scored on those texts instead, and `objective` may give each of them a weight.
    """
    if not isinstance(ladders, Mapping) or len(ladders) < 2:
        raise MarinError(f"{name}: give 2 or more ladders by name, the baseline first, as {{'moe': a, 'dense': b}}.")
    if not isinstance(target, Target) or target.flops is None:
        raise MarinError(f"{name}: give the hero as Target(params=..., tokens=..., flops=...).")
    rungs = {label: _seeds_by_rung(f"{name}: the ladder {label}", seeds) for label, seeds in ladders.items()}
    baseline = next(iter(rungs.values()))
    warnings = [warning for label in rungs for warning in _check_ladder(name, label, rungs[label], baseline)]
    trained = [step for ladder in rungs.values() for steps in ladder.values() for step in steps]
    shares = {}
    if objective is not None:
        sets = sets or trained[0].config.eval_sets
        shares = objective_shares(objective, sets)
        sets = {key: sets[key] for key in shares}
    texts = common_text(name, [step.config for step in trained], sets)
    if not texts and (odd := [step for step in trained if not same_held_out(step.config, trained[0].config)]):
        raise MarinError(
            f"{name}: {odd[0].name} and {trained[0].name} differ in their held-out sets, tokenizer or eval_tokens, so "
            "their losses cannot be compared. Train each with its corpus.eval, and both with the same eval_tokens."
        )
    runs = tuple(
        ComparedRun(label, rung, step.config.seed, step.output)
        for label, ladder in rungs.items()
        for rung, steps in ladder.items()
        for step in steps
    )
    scores = score_rungs(name, rungs, texts) if texts else {}
    config = CompareConfig(runs, target, tuple(warnings), scores, shares if len(set(shares.values())) > 1 else {})
    return ExecutorStep(name, run_compare, config, version="1")


def _seeds_by_rung(subject: str, seeds: Ladder | Sequence[Ladder]) -> dict[str, list[ExecutorStep]]:
    rungs: dict[str, list[ExecutorStep]] = {}
    for ladder in seeds if isinstance(seeds, Sequence) else [seeds]:
        if not isinstance(ladder, Mapping):
            raise MarinError(f"{subject} holds {ladder!r}. Give training steps by rung, as `ladder` returns them.")
        for rung, step in ladder.items():
            config = getattr(step, "config", None)
            if not isinstance(config, TrainConfig) or config.stop_step < config.steps:
                raise MarinError(f"{subject} has {step!r} for {rung}. Give the training step that ends that run.")
            rungs.setdefault(rung, []).append(step)
    for rung, steps in rungs.items():
        if len({step.config.seed for step in steps}) < len(steps):
            raise MarinError(f"{subject} has the same seed twice at {rung}, which would hide its noise. Change one.")
        if len({(step.config.total_flops, step.config.model.context) for step in steps}) > 1:
            raise MarinError(f"{subject} has runs of different sizes at {rung}. Let them differ only in their seed.")
    return {rung: sorted(steps, key=lambda step: step.config.seed) for rung, steps in rungs.items()}


def _check_ladder(
    name: str, label: str, ladder: Mapping[str, list[ExecutorStep]], baseline: Mapping[str, list[ExecutorStep]]
) -> list[str]:
    """Refuse a ladder whose losses cannot be compared with the baseline's, and return warnings about lesser gaps."""
    if len(ladder) < 2 or not ladder.keys() <= baseline.keys():
        raise MarinError(
            f"{name}: the ladder {label} needs at least 2 of the baseline's rungs ({', '.join(baseline) or 'none'}), "
            f"and no other. It has {', '.join(ladder) or 'none'}."
        )
    flops = [baseline[rung][0].config.total_flops for rung in ladder]
    if max(flops) < _LEAST_SPAN * min(flops):
        raise MarinError(f"{name}: the rungs of {label} span less than {_LEAST_SPAN}x in FLOPs. Add a larger one.")
    contexts = ([side[rung][0].config.model.context for side in (ladder, baseline)] for rung in ladder)
    return [
        f"{label} has a context of {ours:,}, and the baseline of {theirs:,}. A longer one lowers the held-out loss by "
        "itself, so the difference is not the model's alone. `evaluate` can score both at one context."
        for ours, theirs in contexts
        if ours != theirs
    ][:1]


def run_compare(config: CompareConfig, ctx: Context) -> None:
    from marin.drawing.images import to_svg, write_chart
    from marin.scaling.trials.charts import worth_chart
    from marin.scaling.trials.worth import compare_losses

    found: dict[str, dict[str, dict[int, Run]]] = {}
    for run in config.runs:
        found.setdefault(run.ladder, {}).setdefault(run.rung, {})[run.seed] = read_run(run.result)
    # Leaving out only the runs that diverged would flatter their ladder.
    diverged = {label: remark for label, ladder in found.items() if (remark := _divergence(ladder))}
    scores = {rung: read_scores(result) for rung, result in config.scores.items()}

    def seeds_of(label: str, rung: str, runs: Mapping[int, Run]) -> Seeds:
        losses = [
            bits_per_byte(scores[rung][score_label(label, seed)], config.objective) if scores else runs[seed].final_loss
            for seed in runs
        ]
        first = next(iter(runs.values()))
        return Seeds(
            first.params, first.total_tokens, float(first.flops_per_token * first.total_tokens), [*runs], losses
        )

    ladders = {
        label: {rung: seeds_of(label, rung, runs) for rung, runs in ladder.items()}
        for label, ladder in found.items()
        if label not in diverged
    }
    if config.runs[0].ladder in diverged or len(ladders) < 2:
        raise MarinError(f"There is nothing to compare. {' '.join(diverged.values())} Lower the learning rate.")
    notes = [*config.warnings, *(f"{label} is left out. {remark}" for label, remark in diverged.items())]
    notes += dict.fromkeys(note for each in scores.values() for note in caveats(each))
    for note in notes:
        ctx.warn(note)
    result = compare_losses(ladders, config.target, notes)
    if scores:
        result = replace(result, unit=BITS_PER_BYTE)
    # Without the usual unit, a result that is rebuilt has the same bytes in every release.
    write_stored(ctx.output / COMPARISON_FILE, {key: x for key, x in asdict(result).items() if key != "unit" or scores})
    write_chart(ctx.output, "worth", to_svg(worth_chart(result)))


def _divergence(ladder: Mapping[str, Mapping[int, Run]]) -> str:
    runs = (run for seeds in ladder.values() for run in seeds.values() if run.state == "diverged")
    return " ".join(f"{run.name} diverged at step {run.diverged_at:,}." for run in runs)


def read_comparison(result: Result, *, prefix: Prefix = None) -> Comparison:
    return from_plain(Comparison, read_stored(result_file(result, COMPARISON_FILE, prefix)))
