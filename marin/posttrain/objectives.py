"""The losses of `sft` and `dpo`, and the log-probabilities of whole answers by which both are evaluated."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from marin.model.balancing import Totals
from marin.model.network import Network
from marin.model.sharding import BATCH, place
from marin.posttrain.examples import Example
from marin.posttrain.packing import laid_out, pack
from marin.train.core.update import Batch
from marin.train.tuning.objective import SCORED, TuningObjective, log_probs, scored

# Log-probabilities that differ by less than this, in nats, differ by rounding. Such a pair counts as half right.
_TIE = 1e-3


class _Counted(Totals):
    conversations: Array
    tokens: Array  # all but padding


class ChatObjective(TuningObjective):
    """The mean cross-entropy of the batch's trained tokens, whichever conversation, row or device they are in."""

    def loss(self, model: Network, batch: Batch) -> tuple[Array, Totals]:
        loss, totals = super().loss(model, batch)
        segments = batch["segments"]
        conversations = jnp.sum(segments.max(axis=1) + 1)
        return loss, _Counted(**vars(totals), conversations=conversations, tokens=jnp.sum(segments >= 0))

    def figures(self, totals: Totals) -> dict[str, Array]:
        assert isinstance(totals, _Counted)
        counts = {"conversations": totals.conversations, "chat_tokens": totals.tokens, "trained_tokens": totals.weight}
        return super().figures(totals) | counts


class PreferenceObjective(TuningObjective):
    """The mean of DPO's loss over the pairs. A batch's arrays are [pair, chosen or rejected, position]."""

    beta: Array  # not a constant, so that runs which differ in it share their compiled step

    @classmethod
    def of(cls, beta: float) -> Self:
        return cls(np.asarray(beta, np.float32))  # type: ignore[arg-type]

    def loss(self, model: Network, batch: Batch) -> tuple[Array, Totals]:
        pairs, _, width = batch["tokens"].shape
        shape, by_row = (2 * pairs, width), PartitionSpec(BATCH)
        each, routing = log_probs(
            model, {name: jax.lax.reshape(batch[name], shape, out_sharding=by_row) for name in SCORED}
        )
        answers, reference = place((each.sum(axis=1), batch["reference"][:, :, 0]), PartitionSpec())
        gains = answers.reshape(pairs, 2) - reference
        sums = {name: jnp.sum(values) for name, values in pair_figures(gains, self.beta, jnp).items()}
        totals = Totals(jnp.float32(pairs), sums.pop("loss"), routing, own_sums=sums)
        return totals.cross_entropy, totals


def pair_figures[A: (Array, np.ndarray)](gains: A, beta: Array | float, numbers: Any = np) -> dict[str, A]:
    """Each pair's loss and figures, with NumPy or with JAX as `numbers`.

    `gains` is [pair, 2]: by how much the model's log-probability of each answer exceeds the reference's.
    """
    lead = gains[:, 0] - gains[:, 1]
    return {
        "loss": numbers.logaddexp(0.0, -beta * lead),
        "margin": beta * lead,
        "accuracy": numbers.where(abs(lead) < _TIE, 0.5, lead > 0),
        "chosen_reward": beta * gains[:, 0],
        "rejected_reward": beta * gains[:, 1],
    }


def answer_log_probs(
    model: Network, examples: Sequence[Example], progress: Callable[[float], None] | None = None
) -> np.ndarray:
    """The summed log-probability of the trained tokens, as [example, sequence]. The sequences are packed to score."""
    sequences = [each for example in examples for each in zip(example.ids, example.trained, strict=True)]
    context = model.shape.context
    rows = pack([len(ids) for ids, _ in sequences], context)
    batch = laid_out([[sequences[index] for index in row] for row in rows], context)
    sums = np.zeros(len(sequences))
    for row, segments, each in zip(rows, batch["segments"], scored(model, batch, progress), strict=True):
        sums[row] = np.bincount(segments[1:] + 1, each, minlength=len(row) + 1)[1:]
    return sums.reshape(len(examples), -1)
