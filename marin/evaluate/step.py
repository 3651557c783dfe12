"""The evaluate step: checkpoints and open models, on texts and tasks."""

from __future__ import annotations

from collections.abc import Mapping

from marin import Context, ExecutorStep, Input, MarinError, Resources
from marin.basics.numeric import is_count
from marin.data import Source, Task
from marin.data.spec import check_set_name
from marin.data.tasks.eval_sets import EvalSet, eval_set
from marin.data.tokens.tokenizer import corrected_for_special_tokens
from marin.evaluate.config import OPEN_CONTEXT, AnswersConfig, EvaluateConfig, Questions, Subject
from marin.train import Operation
from marin.train.config import SLOW_SECONDS
from marin.train.models import Model, ModelLike, at_context, model_of


@corrected_for_special_tokens(lambda config: [subject.tokenizer for subject in config.subjects])
def score_models(config: EvaluateConfig, ctx: Context) -> None:
    ctx.allow(SLOW_SECONDS)
    from marin.evaluate.scoring import score_all

    score_all(config, ctx)


def write_answers(config: AnswersConfig, ctx: Context) -> None:
    ctx.allow(SLOW_SECONDS)
    from marin.evaluate.answers.writing import write_all

    write_all(config, ctx)


def evaluate(
    name: str,
    models: Mapping[str, ModelLike],
    sets: Mapping[str, EvalSet | Source | Task | Input],
    *,
    context: int | None = None,
    operation: Operation | None = None,
    by_position: bool = False,
) -> ExecutorStep:
    """A step that scores each of `models` on each of `sets`, for `read_scores`.

    A model is a training step (its last checkpoint), a `checkpoint(run, step)`, an average, an export or an
    `open_model`. Without `context` each is read at its own. Without `operation` the step uses the machines of the run
    that trains on the most. `by_position` adds each text's loss by the position in the context, and lets `context`
    exceed a model's own, which shows how it fares beyond what it trained on.

    The models write their answers to generative tasks in a step before it, `name`/answers. `read_answers` gives them.
    """
    for what, given, example in (("models", models, '{"hero": run}'), ("sets", sets, "corpus.all_eval")):
        if not isinstance(given, Mapping) or not given or not all(isinstance(key, str) for key in given):
            raise MarinError(f"{name}: `{what}` must name at least one, as {example} does.")
    if context is not None and not is_count(context):
        raise MarinError(f"{name}: the context is {context!r}. Make it a whole number above 0.")
    for key in sets:
        check_set_name(key)
    handles = {label: model_of(given) for label, given in models.items()}
    subjects = tuple(_subject(name, label, model, context, by_position) for label, model in handles.items())
    if operation is None:
        runs = [model.operation for model in handles.values() if not model.is_open]
        operation = max(reversed(runs), key=lambda run: (run.resources.total_gpus, run.devices), default=Operation())
    declared = {key: eval_set(f"{name}/{key}", given) for key, given in sets.items()}
    generative = {key: Questions(given.data, given.writing) for key, given in declared.items() if given.writing}
    answers, resources, watchdog = None, operation.resources, operation.watchdog_seconds
    if generative:
        asked = AnswersConfig(subjects, generative, operation)
        answers = ExecutorStep(
            f"{name}/answers", write_answers, asked, resources=resources, version="1", watchdog=watchdog
        ).output
    if len(generative) == len(declared):  # judging answers needs no model
        resources = Resources()
    config = EvaluateConfig(subjects, declared, operation, by_position, answers)
    return ExecutorStep(name, score_models, config, resources=resources, version="2", watchdog=watchdog)


def _subject(name: str, label: str, model: Model, context: int | None, may_exceed: bool) -> Subject:
    longest, is_open = model.shape.context, model.is_open
    context = context or (min(longest, OPEN_CONTEXT) if is_open else longest)
    if context > longest and not may_exceed:
        raise MarinError(f"{name}: {label} reads at most {longest} tokens. Lower the context to that.")
    shape = at_context(model.shape, context) if context > longest else model.shape
    return Subject(label, shape, model.weights, model.tokenizer, context, is_open)
