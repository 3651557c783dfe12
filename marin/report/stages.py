"""The report on post-training: what each stage gained on held-out problems, and what it cost in language loss."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from marin import Context, ExecutorStep, Input, MarinError
from marin.basics.formatting import printable, table
from marin.basics.stored import read_stored, write_stored
from marin.evaluate import Scores, read_scores
from marin.evaluate.config import EvaluateConfig
from marin.executor.upkeep.named import Prefix, Result, result_file
from marin.posttrain import read_rollouts
from marin.report.step import JSON_FILE, PAGE_FILE
from marin.train import read_run
from marin.train.models import is_training
from marin.train.tuning.spec import method_of


@dataclass(frozen=True)
class Training:
    """A run that the report draws. `kind` is its method's, or "text" for a phase on a corpus."""

    label: str
    kind: str
    run: Input


@dataclass(frozen=True)
class StageReportConfig:
    title: str
    evaluation: Input
    greedy: str
    sampled: str
    runs: tuple[Training, ...]
    notes: tuple[str, ...]


def stage_report(
    name: str,
    *,
    evaluation: ExecutorStep,
    runs: Mapping[str, ExecutorStep],
    greedy: str = "greedy",
    sampled: str = "sampled",
    notes: Sequence[str] = (),
    title: str | None = None,
) -> ExecutorStep:
    """A step that writes the report on the models of an `evaluate` step, each of which was trained from the one before.

    `greedy` and `sampled` name two of its tasks, and its texts give the language loss. The page draws the curves of
    `runs`, which are training steps by label, and shows `notes` beside the figures.
    """
    config = getattr(evaluation, "config", None)
    if not isinstance(config, EvaluateConfig):
        raise MarinError(f"{name}: evaluation is {evaluation!r}. Pass what `evaluate` returned.")
    tasks = [key for key, given in config.sets.items() if given.is_task]
    if greedy not in tasks or sampled not in tasks or len(tasks) == len(config.sets):
        raise MarinError(
            f"{name}: {evaluation.name} must score a text, and tasks called {greedy!r} and {sampled!r}. "
            "Add them to its sets, or name its tasks with greedy= and sampled=."
        )
    if not isinstance(runs, Mapping):
        raise MarinError(f'{name}: runs is a {type(runs).__name__}. Give the steps by label, as in {{"sft": tuned}}.')
    if others := [label for label, run in runs.items() if not is_training(run)]:
        raise MarinError(f"{name}: {others[0]!r} of `runs` is not a training step. Leave it out.")
    trainings = tuple(
        Training(label, method.kind if (method := method_of(run.config)) else "text", run.output)
        for label, run in runs.items()
    )
    title, notes = title or name.removesuffix("/report"), [notes] if isinstance(notes, str) else notes
    settings = StageReportConfig(title, evaluation.output, greedy, sampled, trainings, tuple(notes))
    return ExecutorStep(name, write_stage_report, settings, version="1")


def write_stage_report(config: StageReportConfig, ctx: Context) -> None:
    from marin.report.stage_page import stage_page

    scores = read_scores(config.evaluation)
    runs = [(each.label, each.kind, read_run(each.run)) for each in config.runs]
    findings = {
        "title": config.title,
        "problems": next(iter(scores.values())).tasks[config.greedy].items,
        "stages": _stages(scores, config.greedy, config.sampled),
        "runs": [
            {"name": label, "kind": kind, "updates": run.step}
            | {"first": run.initial and asdict(run.initial), "last": asdict(run.evaluations[-1])}
            for label, kind, run in runs
            if run.evaluations
        ],
        "notes": config.notes,
    }
    rollouts = {each.label: read_rollouts(each.run) for each in config.runs if each.kind == "rl"}
    write_stored(ctx.output / JSON_FILE, findings)
    (ctx.output / PAGE_FILE).write_text(stage_page(findings, runs, rollouts), encoding="utf-8")


def _stages(scores: Mapping[str, Scores], greedy: str, sampled: str) -> list[dict[str, Any]]:
    """A gain is over the best of the earlier stages, and a cost over the stage just before."""
    stages: list[dict[str, Any]] = []
    for label, model in scores.items():
        stage: dict[str, Any] = {"name": label}
        for key, task in (("accuracy", model.tasks[greedy]), ("sampled_accuracy", model.tasks[sampled])):
            gain = task.accuracy - max(earlier[key] for earlier in stages) if stages else None
            stage |= {key: task.accuracy, f"{key}_se": task.accuracy_se, f"{key}_gain": gain}
        cost = model.loss - stages[-1]["language_loss"] if stages else None
        stages.append(stage | {"language_loss": model.loss, "language_cost": cost})
    return stages


def stage_table(result: Result, *, prefix: Prefix = None) -> str:
    """The lines that end a post-training run: each stage's accuracies and language loss, and where the report is."""
    found = read_stored(result_file(result, JSON_FILE, prefix))
    if "stages" not in found:
        raise MarinError(f"{result!r} is the report on a hero. `closing_table` prints that.")
    rows = [["Stage", "Greedy", "Gain", "Sampled", "Gain", "Language loss", "Cost"]]
    for stage in found["stages"]:
        row = [printable(stage["name"])]
        for key in ("accuracy", "sampled_accuracy"):
            row += [f"{stage[key]:.1%}", "" if (gain := stage[f"{key}_gain"]) is None else f"{100 * gain:+.1f}"]
        cost = stage["language_cost"]
        rows.append([*row, f"{stage['language_loss']:.4f}", "" if cost is None else f"{cost:+.4f}"])
    legend = f"On {found['problems']:,} held-out problems. A gain is in points, over the best earlier stage."
    return f"{table(rows, range(1, 7))}\n{legend}\n{'Report':<10}{result_file(result, PAGE_FILE, prefix)}"
