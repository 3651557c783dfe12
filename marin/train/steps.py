"""The builders of training steps. Midtraining, forks and cooldowns all start from a checkpoint of an earlier step."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from marin import Context, ExecutorStep, Input
from marin.basics.numeric import is_count, six_digits
from marin.data import Mixture
from marin.data.kept_out import warn_unless_kept_out
from marin.data.mixing.mixture import EPOCHS
from marin.errors import MarinError
from marin.executor.planning.copies import same_data
from marin.executor.planning.corrections import corrected
from marin.model import AdamW, OptimizerConfig
from marin.model.config import check_overrides
from marin.model.optimizers.schedules import Cooling, Course
from marin.train.config import SLOW_SECONDS, Leg, Operation, RunSpec, TrainConfig, tokenizer_of
from marin.train.models import ModelLike, checkpoint, config_of, is_training, model_of, weight_differences
from marin.train.tuning.spec import method_of


@corrected(
    "applied-rate",
    "the recorded learning rate was Marin's, even if an optimizer of your own applied another",
    affects=lambda stored: type(stored.config.optimizer).build not in (AdamW.build, OptimizerConfig.build),
)
def run_training(config: TrainConfig, ctx: Context) -> None:
    ctx.allow(SLOW_SECONDS)
    from marin.train.epochs import record_epochs, require_within_cap

    rebuilt = ctx.must_reproduce  # a finished run stays as it was, also one from before the check and the record
    if ctx.rank == 0 and rebuilt is None:
        require_within_cap(config)
    from marin.train.core.loop import train_stretch

    train_stretch(config, ctx)
    if ctx.rank == 0 and (rebuilt is None or EPOCHS in rebuilt):
        record_epochs(config, ctx)


def train(
    name: str,
    run: RunSpec,
    mixture: Mixture,
    eval_sets: Mapping[str, Input],
    *,
    start: ModelLike | None = None,
    after: Iterable[ExecutorStep] = (),
) -> ExecutorStep:
    """A step that trains a whole schedule on one mixture, from fresh weights or from those of any model.

    The optimizer's state is new and the rate warms up. The run's model may have another context, window or rotary base
    than `start`.
    """
    whole = dataclasses.replace(run, pretrain_share=1.0) if isinstance(run, RunSpec) else run
    return _step(name, _beginning(name, whole, "train", mixture, eval_sets, start), after)


def pretrain(
    name: str,
    run: RunSpec,
    mixture: Mixture,
    eval_sets: Mapping[str, Input],
    *,
    start: ModelLike | None = None,
    after: Iterable[ExecutorStep] = (),
) -> ExecutorStep:
    """A step that trains the first `pretrain_share` of a run, from fresh weights or from the model `start`."""
    return _step(name, _beginning(name, run, "pretrain", mixture, eval_sets, start), after)


def midtrain(
    name: str,
    parent: ModelLike,
    mixture: Mixture,
    *,
    run: RunSpec | None = None,
    eval_sets: Mapping[str, Input] | None = None,
    after: Iterable[ExecutorStep] = (),
) -> ExecutorStep:
    """The rest of `parent`'s run on another mixture. Weights, optimizer, schedule and data position carry over.

    Any other model than a training step brings only weights, so it takes a `run`, which is all midtraining, and
    `eval_sets`.
    """
    if not is_training(parent) or method_of(parent.config):
        what = "an open model" if model_of(parent).is_open else "a model that is not a training step"
        what = "a post-trained model" if is_training(parent) else what
        if run is None or eval_sets is None:
            raise MarinError(f"{name}: {what} has no schedule to continue. Give run= and eval_sets=.")
        whole = dataclasses.replace(run, pretrain_share=1.0)
        return _step(name, _beginning(name, whole, "midtrain", mixture, eval_sets, parent), after)
    before = config_of(parent)
    if run is not None or eval_sets is not None:
        raise MarinError(f"{name} continues {parent.name}'s run and eval_sets. Leave them out, or use fork or train.")
    if before.stop_step == before.steps:
        raise MarinError(
            f"{name}: {parent.name} already trains to the end of its run. "
            "Lower its pretrain_share, or start a new schedule from it with train(start=)."
        )
    legs = (*before.legs, _next_leg(before.legs[-1], "midtrain", before.stop_step, mixture))
    rest = _stretch(before.stop_step, before.steps)
    return _step(name, dataclasses.replace(before, legs=legs, start=checkpoint(parent), **rest), after)


def whole_run(
    name: str, run: RunSpec, pretraining: Mixture, midtraining: Mixture, eval_sets: Mapping[str, Input]
) -> ExecutorStep:
    """One step that trains both phases. It gives the same losses as `pretrain` followed by `midtrain`."""
    first = _beginning(name, run, "pretrain", pretraining, eval_sets, None)
    rest = [_next_leg(first.legs[-1], "midtrain", first.stop_step, midtraining)] if first.stop_step < run.steps else []
    return _step(name, dataclasses.replace(first, legs=(*first.legs, *rest), stop_step=run.steps))


def fork(
    name: str,
    parent: ExecutorStep,
    at: int,
    *,
    mixture: Mixture | None = None,
    optimizer: Mapping[str, Any] | None = None,
    steps: int | None = None,
    context: int | None = None,
    batch: int | None = None,
    skip_batches: int = 0,
    operation: Operation | None = None,
    after: Iterable[ExecutorStep] = (),
) -> ExecutorStep:
    """`parent`'s run from its checkpoint of `at` updates, with the given changes, as far as `parent` goes.

    It needs only that checkpoint, so `parent` may be still training, or failed. If `parent` is a midtraining step and
    `at` lies in its pretraining, the fork switches to the midtraining mixture where the run would have.
    """
    before = _continued(name, parent)
    check_overrides(type(before.optimizer), dict(optimizer or {}))
    if skip_batches < 0:
        raise MarinError(f"{name}: skip_batches is {skip_batches}. Make it 0 or more.")
    model = before.model if context is None else dataclasses.replace(before.model, context=context)
    if model.total_params != before.model.total_params:
        raise MarinError(
            f"{name}: the model has weights for each position, so its context cannot change. "
            "Declare it for the longest context that it will need: in one of Levanter's, as max_seq_len."
        )
    start = checkpoint(parent, at)
    total = before.steps if steps is None else steps
    boundary = round(before.pretrain_share * total)
    stop = total if before.stop_step == before.steps else boundary
    if at >= stop:
        raise MarinError(f"{name}: it would end at step {stop}, so nothing follows {at}. Fork earlier, or raise steps.")

    *earlier, current = (leg for leg in before.legs if leg.step <= at)
    sequence = current.sequence_at(at + skip_batches)
    forked = Leg(
        "fork", at, sequence, current.batch if batch is None else batch, model.context, mixture or current.mixture
    )
    ahead = before.legs[len(earlier) + 1 :]
    # If the fork replaces a mixture before any batch was read from it, that mixture must not count in the key.
    earlier.append(dataclasses.replace(current, mixture=forked.mixture) if current.step == at else current)
    legs = [forked]
    for leg in ahead:
        if leg.kind != "ramp":
            legs.append(_next_leg(legs[-1], leg.kind, max(at, boundary), leg.mixture))
        elif batch is None and leg.step < boundary:
            legs.append(dataclasses.replace(_next_leg(legs[-1], "ramp", leg.step, forked.mixture), batch=leg.batch))
    config = dataclasses.replace(
        before,
        model=model,
        optimizer=dataclasses.replace(before.optimizer, **optimizer or {}),
        steps=total,
        batch=legs[-1].batch,
        batch_ramp=None,  # what is left of it is in the legs
        operation=operation or before.operation,
        legs=(*earlier, *legs),
        start=start,
        **_stretch(at, stop),
    )
    if config.total_tokens > before.total_tokens:
        config = dataclasses.replace(config, legs=(*earlier, *(dataclasses.replace(leg, extends=True) for leg in legs)))
    return _step(name, config, after)


def cooldown(
    name: str,
    parent: ExecutorStep,
    at: int,
    steps: int,
    *,
    mixture: Mixture | None = None,
    operation: Operation | None = None,
    after: Iterable[ExecutorStep] = (),
) -> ExecutorStep:
    """`steps` further updates from `parent`'s checkpoint of `at`, while the rate falls from that update's to nothing.

    The result is a finished run of `at + steps` updates, whose history begins with its parent's. It keeps the batch
    that update `at` had, and without `mixture` it reads on in that update's mixture.
    """
    if not is_count(steps) or not is_count(at):
        raise MarinError(f"{name}: at is {at!r} and steps is {steps!r}. Make both whole numbers above 0.")
    _continued(name, parent)
    start = checkpoint(parent, at)
    assert start.step is not None
    before = config_of(start.step)
    earlier = tuple(leg for leg in before.legs if leg.step < at)
    cooling = _next_leg(earlier[-1], "cooldown", at, mixture or earlier[-1].mixture)
    extends = cooling.extends or at + steps > before.steps
    config = dataclasses.replace(
        before,
        schedule=Cooling(at, six_digits(Course.of(before.schedule, before.optimizer, before.steps).share(at))),
        steps=at + steps,
        pretrain_share=1.0,
        batch=cooling.batch,
        batch_ramp=None,
        operation=operation or before.operation,
        legs=(*earlier, dataclasses.replace(cooling, extends=extends)),
        start=start,
        **_stretch(at, at + steps),
    )
    return _step(name, config, after)


def _continued(name: str, parent: ExecutorStep) -> TrainConfig:
    """The config of a run that is to go on from one of its checkpoints."""
    if method := method_of(config := config_of(parent)):
        raise MarinError(
            f"{name}: {parent.name} is post-training, which has no forks or cooldowns. "
            f"Start another step from its weights, as in {method.kind}(name, checkpoint(run, step), ...)."
        )
    return config


def _beginning(
    name: str, run: RunSpec, kind: str, mixture: Mixture, eval_sets: Mapping[str, Input], start: ModelLike | None
) -> TrainConfig:
    """The config of the step that starts a run."""
    if not isinstance(run, RunSpec) or not isinstance(mixture, Mixture):
        raise MarinError(f"{name}: run must be a RunSpec, and mixture what `mix` returned. Name them, as in run=spec.")
    spec = {field.name: getattr(run, field.name) for field in dataclasses.fields(RunSpec)}
    if isinstance(run.schedule, Cooling):
        raise MarinError(f"{name}: its run has the schedule of a cooldown. Give it one of its own, such as Linear().")
    if start is not None:
        model = model_of(start)
        if problem := weight_differences(run.model, model.shape):
            what, remedy = "model to start from", "Give the run that model's shape"
            if model.is_open:
                what, remedy = "open model", "Use model=start.at_context(...)"
            raise MarinError(f"{name}: the {what} is not the run's ({problem}). {remedy}.")
        if (other := tokenizer_of(mixture.plan)) and not same_data(other, model.tokenizer):
            raise MarinError(
                f"{name}: the corpus is tokenized with {other.label}, and the model reads only its own tokens, "
                f"those of {model.tokenizer.label}. Declare the corpus with that, as in "
                "prepare(spec, tokenizer=start.tokenizer) for an open model, or start.config.tokenizer for a run."
            )
        spec["open_weights" if model.is_open else "own_weights"] = model.weights
        spec |= {"open_origin": model.origin, "phase": model.runs}
    legs = [Leg(kind, 0, 0, run.batches[0][1], run.model.context, mixture)]
    for step, batch in run.batches[1:]:
        legs.append(dataclasses.replace(_next_leg(legs[-1], "ramp", step, mixture), batch=batch))
    return TrainConfig(**spec, legs=tuple(legs), eval_sets=dict(eval_sets), stop_step=run.pretrain_steps)


def _check_mixtures(name: str, config: TrainConfig) -> None:
    for leg in config.legs:
        if not isinstance(leg.mixture, Mixture):
            raise MarinError(
                f"{name}: its mixture has the type {type(leg.mixture).__name__}. Pass what `mix` returned."
            )


def _check_tokens(name: str, config: TrainConfig) -> None:
    """Refuse data from another tokenizer, or with ids beyond the embedding: it would train, and learn nonsense."""
    data = [*(leg.mixture.plan for leg in config.legs), *config.eval_sets.values()]
    tokenizers = {tokenizer.label: tokenizer for tokenizer in map(tokenizer_of, data) if tokenizer}
    if not all(same_data(*pair) for pair in itertools.pairwise(tokenizers.values())):
        raise MarinError(
            f"{name}: its data is tokenized with {' and with '.join(tokenizers)}. "
            "Take its mixtures and eval_sets from one corpus, or give the other `tokenizer=corpus.tokenizer`."
        )
    for tokenizer in tokenizers.values():
        size = getattr(tokenizer.step and tokenizer.step.config, "vocab_size", 0)
        if size > config.model.vocab_size:
            raise MarinError(
                f"{name}: the corpus has a vocabulary of {size:,} tokens, and the model one of "
                f"{config.model.vocab_size:,}. Give the model vocab_size=corpus.vocab_size."
            )


def _check_exchange(name: str, operation: Operation) -> None:
    if operation.kernels.exchange == "ragged" and operation.resources.nodes > operation.domains:
        raise MarinError(
            f"{name}: exchange='ragged' cannot span the nodes of a domain. On JAX 0.11.1 the ragged all-to-all is "
            "reported to fail across processes with 'Peer access must be enabled' (openxla/xla#47146). "
            "Use exchange='fixed', as Kernels.for_gpu() does."
        )


def _next_leg(leg: Leg, kind: str, step: int, mixture: Mixture) -> Leg:
    return dataclasses.replace(leg, kind=kind, step=step, sequence=leg.sequence_at(step), mixture=mixture)


def _stretch(start: int, stop: int) -> dict[str, Any]:
    """The fields that change in a config that continues another. Only a run's first step loads a model."""
    return {"start_step": start, "stop_step": stop, "open_weights": None, "own_weights": None, "open_origin": None}


def _step(name: str, config: TrainConfig, after: Iterable[ExecutorStep] = ()) -> ExecutorStep:
    _check_mixtures(name, config)
    _check_tokens(name, config)
    warn_unless_kept_out([leg.mixture for leg in config.legs], config.eval_sets)
    return training_step(name, run_training, config, after)


def training_step(
    name: str, function: Callable[[Any, Context], None], config: TrainConfig, after: Iterable[ExecutorStep]
) -> ExecutorStep:
    """The step of any kind of training, with the machines and the costs that follow from its config."""
    _check_exchange(name, config.operation)
    operation = config.operation
    tokens = config.tokens_at(config.stop_step) - config.tokens_at(config.start_step)
    facts: dict[str, Any] = {
        "total_params": config.model.total_params,
        "active_params": config.model.active_params,
        "tokens": tokens,
        "flops": float(tokens) * config.flops_per_token,
        "gpus": int(operation.resources.total_gpus),
    }
    if facts["gpus"]:
        gpu_hours = facts["flops"] / operation.flops_per_gpu_hour
        facts |= {"days": six_digits(gpu_hours / facts["gpus"] / 24), "gpu_hours": six_digits(gpu_hours)}
    return ExecutorStep(
        name,
        function,
        config,
        resources=operation.resources,
        version="1",
        after=after,
        facts=facts,
        watchdog=operation.watchdog_seconds,
    )
