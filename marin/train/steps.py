"""The builders of training steps. Midtraining and forks both start from one checkpoint of an earlier step."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from marin import Context, ExecutorStep, Input
from marin.basics.number_checks import is_count
from marin.basics.rounding import six_digits
from marin.data import Mixture
from marin.data.kept_out import warn_unless_kept_out
from marin.data.mixing.mixture import EPOCHS
from marin.errors import MarinError
from marin.executor.planning.copies import same_data
from marin.model import LevanterModel, Optimizer
from marin.train.config import SLOW_SECONDS, Leg, Operation, RunSpec, TrainConfig, leg_of, tokenizer_of
from marin.train.open_models import OpenModel, model_differences
from marin.train.run_records import checkpoint_name


def train(config: TrainConfig, ctx: Context) -> None:
    ctx.allow(SLOW_SECONDS)
    from marin.train.epochs import record_epochs, require_within_cap

    rebuilt = ctx.must_reproduce  # a finished run stays as it was, also one from before the check and the record
    if ctx.rank == 0 and rebuilt is None:
        require_within_cap(config)
    from marin.train.loop import train_stretch

    train_stretch(config, ctx)
    if ctx.rank == 0 and (rebuilt is None or EPOCHS in rebuilt):
        record_epochs(config, ctx)


def pretrain(
    name: str,
    run: RunSpec,
    mixture: Mixture,
    eval_sets: Mapping[str, Input],
    *,
    start: OpenModel | None = None,
    after: Iterable[ExecutorStep] = (),
) -> ExecutorStep:
    """A step that trains the first `pretrain_share` of a run, from fresh weights or from the open model `start`."""
    return _step(name, _beginning(name, run, "pretrain", mixture, eval_sets, start), after)


def midtrain(
    name: str,
    parent: ExecutorStep | OpenModel,
    mixture: Mixture,
    *,
    run: RunSpec | None = None,
    eval_sets: Mapping[str, Input] | None = None,
) -> ExecutorStep:
    """The rest of `parent`'s run on another mixture. Weights, optimizer, schedule and data position carry over.

    An open model brings only weights, so it takes a `run`, which is all midtraining, and `eval_sets`.
    """
    if isinstance(parent, OpenModel):
        if run is None or eval_sets is None:
            raise MarinError(f"{name}: an open model has no schedule to continue. Give run= and eval_sets=.")
        whole = dataclasses.replace(run, pretrain_share=1.0)
        return _step(name, _beginning(name, whole, "midtrain", mixture, eval_sets, parent))
    before = _config_of(parent)
    if run is not None or eval_sets is not None:
        raise MarinError(f"{name} continues {parent.name}'s run and eval_sets. Leave them out, or use fork.")
    if before.stop_step == before.steps:
        raise MarinError(f"{name}: {parent.name} already trains to the end of its run. Lower its pretrain_share.")
    legs = (*before.legs, _next_leg(before.legs[-1], "midtrain", before.stop_step, mixture))
    start = checkpoint(parent)
    return _step(name, dataclasses.replace(before, legs=legs, start=start, **_stretch(before.stop_step, before.steps)))


def whole_run(
    name: str, run: RunSpec, pretraining: Mixture, midtraining: Mixture, eval_sets: Mapping[str, Input]
) -> ExecutorStep:
    """One step that trains both phases. It gives the same losses as `pretrain` followed by `midtrain`."""
    first = _beginning(name, run, "pretrain", pretraining, eval_sets, None)
    rest = [_next_leg(first.legs[0], "midtrain", first.stop_step, midtraining)] if first.stop_step < run.steps else []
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
    before = _config_of(parent)
    if skip_batches < 0:
        raise MarinError(f"{name}: skip_batches is {skip_batches}. Make it 0 or more.")
    config = dataclasses.replace(
        before,
        model=before.model if context is None else dataclasses.replace(before.model, context=context),
        optimizer=_changed(before.optimizer, optimizer or {}),
        batch=before.batch if batch is None else batch,
        operation=operation or before.operation,
    )
    if config.model.total_params != before.model.total_params:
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
    extends = before.tokens_at(at) + (total - at) * config.batch * config.model.context > before.total_tokens
    forked = Leg("fork", at, sequence, config.batch, config.model.context, mixture or current.mixture, extends)
    # If the fork replaces a mixture before any batch was read from it, that mixture must not count in the key.
    earlier.append(dataclasses.replace(current, mixture=forked.mixture) if current.step == at else current)
    later = [_next_leg(forked, leg.kind, max(at, boundary), leg.mixture) for leg in before.legs[len(earlier) :]]
    legs = (*earlier, forked, *later)
    return _step(name, dataclasses.replace(config, legs=legs, start=start, steps=total, **_stretch(at, stop)), after)


def checkpoint(run: ExecutorStep, step: int | None = None) -> Input:
    """The checkpoint that a run has after `step` updates, by default the last of the training step `run`.

    An earlier phase's checkpoint is found through the steps that `run` continues.
    """
    config = _config_of(run)
    step = config.stop_step if step is None else step
    if not is_count(step) or step > config.stop_step:
        raise MarinError(f"{run.name} has no checkpoint {step!r}. Choose a whole number from 1 to {config.stop_step}.")
    if step > config.start_step:
        return run.part(checkpoint_name(step))
    assert config.start is not None
    assert config.start.step is not None
    if leg_of(config.legs, config.stop_step).kind == "fork" or config.legs[-1].step != config.start_step:
        raise MarinError(
            f"{run.name} is a fork that starts at step {config.start_step}. "
            f"For step {step}, name the run that it came from, {config.start.step.name}."
        )
    return checkpoint(config.start.step, step)


def _beginning(
    name: str, run: RunSpec, kind: str, mixture: Mixture, eval_sets: Mapping[str, Input], start: OpenModel | None
) -> TrainConfig:
    """The config of the step that starts a run."""
    spec = {field.name: getattr(run, field.name) for field in dataclasses.fields(RunSpec)}
    if start is not None:
        if not isinstance(start, OpenModel):
            raise MarinError(f"{name}: start must come from open_model. To continue a run, use midtrain or fork.")
        problem = model_differences(run.model, start.model) if isinstance(run.model, LevanterModel) else "its family"
        if problem:
            raise MarinError(f"{name}: the open model is not the run's ({problem}). Use model=start.at_context(...).")
        if (other := tokenizer_of(mixture.plan)) and other.label != start.tokenizer.label:
            raise MarinError(
                f"{name}: the corpus is tokenized with {other.label}, and the open model reads only its own tokens. "
                "Declare the corpus with prepare(spec, tokenizer=start.tokenizer)."
            )
        spec |= {"open_weights": start.weights, "open_origin": start.origin}
    first = Leg(kind, 0, 0, run.batch, run.model.context, mixture)
    return TrainConfig(**spec, legs=(first,), eval_sets=dict(eval_sets), stop_step=run.pretrain_steps)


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


def _config_of(run: ExecutorStep) -> TrainConfig:
    if not isinstance(getattr(run, "config", None), TrainConfig):
        raise MarinError(f"{run!r} is not a training step. Pass what pretrain, midtrain or fork returned.")
    return run.config


def _changed(optimizer: Optimizer, changes: Mapping[str, Any]) -> Optimizer:
    known = [field.name for field in dataclasses.fields(optimizer)]
    if unknown := sorted(set(changes) - set(known)):
        raise MarinError(f"The optimizer has no field {', '.join(unknown)}. Its fields are {', '.join(known)}.")
    return dataclasses.replace(optimizer, **changes)


def _next_leg(leg: Leg, kind: str, step: int, mixture: Mixture) -> Leg:
    return dataclasses.replace(leg, kind=kind, step=step, sequence=leg.sequence_at(step), mixture=mixture)


def _stretch(start: int, stop: int) -> dict[str, Any]:
    """The fields that change in a config that continues another. Only a run's first step loads open weights."""
    return {"start_step": start, "stop_step": stop, "open_weights": None, "open_origin": None}


def _step(name: str, config: TrainConfig, after: Iterable[ExecutorStep] = ()) -> ExecutorStep:
    _check_tokens(name, config)
    warn_unless_kept_out([leg.mixture for leg in config.legs], config.eval_sets)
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
        train,
        config,
        resources=operation.resources,
        version="1",
        after=after,
        facts=facts,
        watchdog=operation.watchdog_seconds,
    )
