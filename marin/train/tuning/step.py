"""The builder and the function of the step that `sft`, `dpo` and `rl` all declare."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from marin import Context, ExecutorStep, MarinError
from marin.basics.numeric import is_count
from marin.model import AdamW, Kernels, Optimizer
from marin.model.levanter.declared import AnyModel
from marin.model.optimizers.schedules import Linear, Schedule
from marin.train.config import SLOW_SECONDS, Operation
from marin.train.models import Model, at_context
from marin.train.steps import training_step
from marin.train.tuning.spec import Lessons, Method, TuneConfig

OPEN_CONTEXT = 2048  # an open model may read far more, which few chats need and every row would pay for
_ROW_MULTIPLE = 16
# On a CPU, a microbatch's tokens times the model's parameters. The activations then take a few gigabytes at most.
_CPU_MICROBATCH = 7e10
_QUICK_EVALUATION = 3 * 10**11  # tokens times parameters that a CPU scores in a few seconds


def tuning_step(
    name: str,
    model: Model,
    method: Method,
    lessons: Lessons,
    *,
    steps: int,
    batch: int,
    context: int | None = None,
    lr: float | None = None,
    optimizer: Optimizer | None = None,
    schedule: Schedule | None = None,
    seed: int = 0,
    eval_tokens: int | None = None,
    operation: Operation | None = None,
    after: Iterable[ExecutorStep] = (),
) -> ExecutorStep:
    """A training step that updates `model` with `steps` batches of `batch` rows, which `lessons` supply."""
    for setting, value in (("steps", steps), ("batch", batch)):
        if not is_count(value):
            raise MarinError(f"{name}: {setting} is {value!r}. Make it a whole number above 0.")
    shape = at_context(model.shape, context_for(name, model, context))
    config = TuneConfig(
        model=shape,
        optimizer=_optimizer(name, lr, optimizer),
        schedule=Linear() if schedule is None else schedule,
        batch=batch,
        steps=steps,
        pretrain_share=1.0,
        seed=seed,
        eval_tokens=_eval_tokens(shape, steps * batch * shape.context) if eval_tokens is None else eval_tokens,
        operation=operation_for(name, model, batch, operation),
        method=method,
        lessons=lessons,
        model_tokenizer=model.tokenizer,
        legs=(),
        eval_sets={},
        stop_step=steps,
        open_weights=model.weights if model.is_open else None,
        own_weights=None if model.is_open else model.weights,
        open_origin=model.origin,
        phase=model.runs,
    )
    return training_step(name, run_tuning, config, after)


def context_for(name: str, model: Model, context: int | None) -> int:
    """The longest sequence of a post-training step: `context`, or else the model's own."""
    if context is None:
        return min(model.shape.context, OPEN_CONTEXT) if model.is_open else model.shape.context
    if not is_count(context, 2):
        raise MarinError(f"{name}: context is {context!r}. Make it a whole number of tokens, 2 or more.")
    return context


def operation_for(name: str, model: Model, batch: int, operation: Operation | None) -> Operation:
    """`operation`, or else the machines that the model trained on, as far as they can share the batch."""
    if operation is None:
        operation = model.operation.fitted_to(batch)
        if model.is_open:  # it never trained here. On a CPU this takes a quarter less memory, and no more time
            operation = dataclasses.replace(operation, kernels=Kernels(recompute="auto"))
    elif not isinstance(operation, Operation):
        raise MarinError(f"{name}: operation is {operation!r}. Make it an Operation(resources=...).")
    tokens = operation.microbatch_tokens
    if tokens is None and not operation.resources.gpu:
        tokens = max(1, int(_CPU_MICROBATCH / model.shape.total_params))
    dropless = dataclasses.replace(operation.kernels, exchange="gather")
    return dataclasses.replace(operation, kernels=dropless, microbatch_tokens=tokens)


def _optimizer(name: str, lr: float | None, optimizer: Optimizer | None) -> Optimizer:
    """With `lr`, the AdamW that other fine-tuning libraries use, so that their learning rates carry over."""
    if (lr is None) == (optimizer is None):
        raise MarinError(f"{name}: give either lr, as in lr=1e-5, or a whole optimizer, as in optimizer=AdamW(...).")
    if optimizer is not None:
        return optimizer
    return AdamW(lr=lr, beta2=0.999, weight_decay=0.0, warmup=0.03)  # type: ignore[arg-type]


def _eval_tokens(shape: AnyModel, trained: int) -> int:
    """So many that a run's evaluations add about a tenth to its time, or more where that takes only seconds."""
    cheap = min(max(_QUICK_EVALUATION // shape.total_params, 2**11), 2**14)
    return min(max(trained // 20, cheap), 2**20)


def run_tuning(config: TuneConfig, ctx: Context) -> None:
    ctx.allow(SLOW_SECONDS)
    from marin.train.core.loop import train_stretch

    if longest := config.lessons.longest():
        config = dataclasses.replace(config, model=narrowed(config.model, longest))
    train_stretch(config, ctx, config.lessons.open)


def narrowed(shape: AnyModel, longest: int) -> AnyModel:
    """The shape whose rows are just long enough for sequences of `longest` tokens, if its weights allow that."""
    shorter = dataclasses.replace(shape, context=min(shape.context, -(-longest // _ROW_MULTIPLE) * _ROW_MULTIPLE))
    return shorter if shorter.total_params == shape.total_params else shape
