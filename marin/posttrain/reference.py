"""The step that scores every pair of a `dpo` run with its reference model, and the reader of those scores."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

from marin import Context, ExecutorStep, Input, MarinError, Preempted, unhashed
from marin.model.levanter.declared import AnyModel
from marin.train.config import SLOW_SECONDS, Operation
from marin.train.tuning.step import narrowed

if TYPE_CHECKING:
    import numpy as np

PAIRS_IN_A_PART = 4096
_FILE = "log_probs.npy"


@dataclass(frozen=True)
class ReferenceConfig:
    weights: Input
    model: AnyModel
    examples: Input
    operation: Operation = unhashed(Operation())


def reference_step(name: str, weights: Input, shape: AnyModel, examples: Input, operation: Operation) -> ExecutorStep:
    """Its key has no setting of the training, so another rate, beta, seed or length does not run it again."""
    config, watchdog = ReferenceConfig(weights, shape, examples, operation), operation.watchdog_seconds
    return ExecutorStep(name, score_pairs, config, resources=operation.resources, version="1", watchdog=watchdog)


def score_pairs(config: ReferenceConfig, ctx: Context) -> None:
    ctx.allow(SLOW_SECONDS)
    import numpy as np

    from marin.data.stored.arrays import write_array
    from marin.posttrain.examples import HELD_OUT, TRAIN, read_examples
    from marin.posttrain.objectives import answer_log_probs
    from marin.train.checkpoints.state import load_model
    from marin.train.core.devices import join_ranks, model_mesh, on_any_rank
    from marin.train.sizing.start import sound_kernels

    examples = read_examples(config.examples)
    splits = {TRAIN: examples.train, HELD_OUT: examples.held_out}
    shape = narrowed(config.model, int(max(split.lengths.max(initial=0) for split in splits.values())))
    parts = {
        f"{name}-{first // PAIRS_IN_A_PART:06}": (split, range(first, min(first + PAIRS_IN_A_PART, len(split))))
        for name, split in splits.items()
        for first in range(0, len(split), PAIRS_IN_A_PART)
    }

    def progress(done: int, in_part: int, share: float) -> None:
        ctx.progress(done + int(share * in_part), sum(map(len, splits.values())))

    with join_ranks(config.operation, ctx), model_mesh(shape, config.operation) as mesh:
        model = load_model(shape, sound_kernels(shape, config.operation.kernels, ctx), config.weights.path, mesh)
        for part, (split, indices) in parts.items():
            if part in ctx.parts:
                continue
            if on_any_rank(ctx.preempted)[0]:
                raise Preempted
            ctx.allow(SLOW_SECONDS)  # the last part may have a shape of its own to compile
            pairs = split.take(indices)
            done = sum(len(parts[finished][1]) for finished in ctx.parts)
            scores = answer_log_probs(model, pairs, functools.partial(progress, done, len(indices)))
            if broken := np.flatnonzero(~np.isfinite(scores).all(axis=1)).tolist():
                raise MarinError(
                    f"{config.weights.label} gives no finite probability to the pair in {pairs[broken[0]].where}. "
                    "Start from an earlier checkpoint."
                )
            with ctx.part(part) as folder:
                if ctx.rank == 0:
                    write_array(folder / _FILE, scores.astype(np.float32))


def read_reference(result: Input, split: str) -> np.ndarray:
    """The log-probabilities of the chosen and the rejected answer of each of a split's pairs, as [pair, 2]."""
    import numpy as np

    from marin.data.stored.arrays import read_array
    from marin.data.stored.shards import fetch_all

    files = [folder / _FILE for part, folder in result.parts.items() if part.startswith(f"{split}-")]
    return np.concatenate([*fetch_all(read_array, files)])
