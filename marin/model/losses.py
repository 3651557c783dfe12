"""The loss that training minimises: the next token's or the user's `Objective`, with the terms of their parts."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from marin.errors import MarinError
from marin.model.balancing import Routing, Totals
from marin.model.layers import rms_normalize
from marin.model.parameters import draw_weights
from marin.model.part_layers import LOSS, PartModule, Terms
from marin.model.parts import Objective
from marin.model.sharding import parameter_specs, place

type Rows = tuple[Array, ...]  # tokens, segments, targets and weights, each [batch, position]


@dataclass(frozen=True)
class RunningHead:
    """`marin.model.Head` describes each member."""

    shape: Any
    tokens: Array
    segments: Array
    targets: Array
    _weights: Array
    next_token_loss: Array
    _loss: Callable[[Array, Array], Array]
    logits: Callable[[Array], Array]

    def ahead(self, distance: int) -> tuple[Array, Array]:
        if not (isinstance(distance, int) and distance > 0):
            raise MarinError(f"head.ahead got {distance!r}. Give a whole number above 0, where 1 is the next token.")
        targets, weights, segments = (
            jnp.pad(rows, [(0, 0), (0, distance - 1)])[:, distance - 1 :]
            for rows in (self.targets, self._weights, self.segments)
        )
        return targets, (weights > 0) & (segments == self.segments)

    def loss(self, states: Array, targets: Array) -> Array:
        if states.shape != (*targets.shape, self.shape.width):
            raise MarinError(
                f"head.loss got states {list(states.shape)} and targets {list(targets.shape)}. "
                f"Give one state of width {self.shape.width} for each target."
            )
        return self._loss(states, targets)

    def normalize(self, x: Array) -> Array:
        return rms_normalize(x)


def with_objective[N](network: N, objective: Objective | None, shape: Any, key: Array) -> N:
    """The network with the objective's first weights, which are then sharded, trained and saved like its own."""
    if objective is None:
        return network
    module = PartModule.create(objective, shape)
    specs = parameter_specs(module)
    return dataclasses.replace(network, objective=place(draw_weights(module, specs, shape, key), specs))  # type: ignore[type-var]


def target_losses(
    objective: PartModule | None,
    states: Array,
    rows: Rows,
    shape: Any,
    score: Callable[[Array, Array], tuple[Array, Array]],
    logits: Callable[[Array], Array],
) -> tuple[Array, Array, dict[str, Terms]]:
    """On one device: each target's loss, its cross-entropy, and the objective's terms.

    `score(states, targets)` gives the network's usual loss and its cross-entropy. An objective changes only the first,
    so that the recorded loss can be compared between runs.
    """
    tokens, segments, targets, weights = rows
    losses, cross_entropy = score(states, targets)
    if objective is None:
        return losses, cross_entropy, {}

    def loss(other_states: Array, other_targets: Array) -> Array:
        return score(other_states.astype(states.dtype), other_targets)[0]

    with jax.named_scope("objective"):
        head = RunningHead(shape, tokens, segments, targets, weights, losses, loss, logits)
        own, terms = objective.run(tokens.shape, states, head)
    objective.require(own, jnp.floating, tokens.shape, "a loss for each position")
    terms[LOSS] = own.astype(jnp.float32) + terms.get(LOSS, 0)
    return jnp.zeros_like(losses), cross_entropy, {"objective": terms}


def mean_loss(
    losses: Array, cross_entropy: Array, terms: dict[str, Terms], weights: Array, routing: Routing | None
) -> tuple[Array, Totals]:
    """The weighted mean of `losses` and of every role's loss term, and the batch's totals."""
    own = {f"{role}/{name}": jnp.sum(weights * term) for role, each in terms.items() for name, term in each.items()}
    totals = Totals(weights.sum(), jnp.sum(weights * cross_entropy), routing, own_sums=own)
    losses = sum((each[LOSS] for each in terms.values() if LOSS in each), start=losses)
    return jnp.sum(weights * losses) / jnp.where(totals.weight > 0, totals.weight, 1), totals
