"""The evaluate step: checkpoints and open models, on texts and tasks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from marin import Context, ExecutorStep, Input, MarinError, unhashed
from marin.basics.number_checks import is_count
from marin.data import Source, Task
from marin.data.spec import check_set_name
from marin.data.tasks.eval_sets import EvalSet, eval_set
from marin.model.levanter.declared import AnyModel
from marin.train import OpenModel, Operation, checkpoint
from marin.train.config import SLOW_SECONDS, TrainConfig, tokenizer_of

# Some open models take 128k tokens, which a row of attention or logits could not hold. `context` can ask for more.
OPEN_CONTEXT = 4096


@dataclass(frozen=True)
class Subject:
    label: str
    model: AnyModel
    checkpoint: Input
    tokenizer: Input
    context: int
    is_open: bool


@dataclass(frozen=True)
class EvaluateConfig:
    subjects: tuple[Subject, ...]
    sets: dict[str, EvalSet]
    operation: Operation = unhashed(Operation())


def score_models(config: EvaluateConfig, ctx: Context) -> None:
    ctx.allow(SLOW_SECONDS)
    from marin.evaluate.scoring import score_all

    score_all(config, ctx)


def evaluate(
    name: str,
    models: Mapping[str, ExecutorStep | Input | OpenModel],
    sets: Mapping[str, EvalSet | Source | Task | Input],
    *,
    context: int | None = None,
    operation: Operation | None = None,
) -> ExecutorStep:
    """A step that scores each of `models` on each of `sets`, for `read_scores`.

    A model is a training step (its last checkpoint), a `checkpoint(run, step)` or an `open_model`. Without `context`
    each is read at its own. Without `operation` the step uses the machines of the run that trains on the most.
    """
    for what, given, example in (("models", models, '{"hero": run}'), ("sets", sets, "corpus.all_eval")):
        if not isinstance(given, Mapping) or not given or not all(isinstance(key, str) for key in given):
            raise MarinError(f"{name}: `{what}` must name at least one, as {example} does.")
    if context is not None and not is_count(context):
        raise MarinError(f"{name}: the context is {context!r}. Make it a whole number above 0.")
    for key in sets:
        check_set_name(key)
    subjects = tuple(_subject(name, label, model, context) for label, model in models.items())
    if operation is None:
        runs = [run.operation for subject in subjects if (run := _run_of(subject.checkpoint))]
        operation = max(reversed(runs), key=lambda run: (run.resources.total_gpus, run.devices), default=Operation())
    config = EvaluateConfig(subjects, {key: eval_set(f"{name}/{key}", given) for key, given in sets.items()}, operation)
    return ExecutorStep(
        name, score_models, config, resources=operation.resources, version="2", watchdog=operation.watchdog_seconds
    )


def _subject(name: str, label: str, given: ExecutorStep | Input | OpenModel, context: int | None) -> Subject:
    if isinstance(given, OpenModel):
        usual = min(given.model.context, OPEN_CONTEXT)
        subject = Subject(label, given.model, given.weights, given.tokenizer, context or usual, is_open=True)
    elif run := _run_of(weights := checkpoint(given) if isinstance(given, ExecutorStep) else given):
        subject = Subject(label, run.model, weights, tokenizer_of(run), context or run.model.context, is_open=False)
    else:
        raise MarinError(f"{name}: {label} is {given!r}. Pass a training step, checkpoint(run, step) or open_model().")
    if subject.context > subject.model.context:
        raise MarinError(f"{name}: {label} reads at most {subject.model.context} tokens. Lower the context to that.")
    return subject


def _run_of(weights: object) -> TrainConfig | None:
    if isinstance(weights, Input) and weights.step and weights.part and isinstance(weights.step.config, TrainConfig):
        return weights.step.config
    return None
