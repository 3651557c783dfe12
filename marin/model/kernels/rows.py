"""Sorting rows into groups, for the experts and for the exchange between devices, without a sort or a scattered sum."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array


def queue_places(group: Array, groups: int) -> tuple[Array, Array]:
    """Each item's place in its group's queue, in the items' order, and each queue's length.

    An item whose group is `groups` is in no queue.
    """
    joins = group[:, None] == jnp.arange(groups)
    ahead = jnp.cumsum(joins, axis=0, dtype=jnp.int32)
    return jnp.sum(jnp.where(joins, ahead - 1, 0), axis=1), ahead[-1]


class Seating(NamedTuple):
    """Which slot of a buffer each of the tokens' choices has. An index past the end stands for none."""

    slot_of_choice: Array  # [token, choice]
    choice_in_slot: Array  # [slot], counting through all tokens' choices

    @classmethod
    def of(cls, slot_of_choice: Array, slots: int) -> Self:
        choices = slot_of_choice.size
        choice_in_slot = jnp.full(slots, choices).at[slot_of_choice.ravel()].set(jnp.arange(choices), mode="drop")
        # Without the barrier, XLA works a row's index out again for every number of that row.
        return jax.lax.optimization_barrier(cls(slot_of_choice, choice_in_slot))

    def by_slot(self, values: Array) -> Array:
        """From a number for each choice, [token, choice], to one for each slot. An empty slot has zero."""
        each_alone = Seating(self.slot_of_choice.reshape(-1, 1), self.choice_in_slot)
        return to_slots(values.reshape(-1, 1), each_alone)[:, 0]


@jax.custom_vjp
def to_slots(x: Array, seating: Seating) -> Array:
    """Copy each token's row of x to the slots of its choices. Empty slots are zero."""
    return _rows_or_zeros(x, seating.choice_in_slot // seating.slot_of_choice.shape[1])


@jax.custom_vjp
def from_slots(slots: Array, seating: Seating) -> Array:
    """For each token, the sum of its slots' rows."""
    return _rows_or_zeros(slots, seating.slot_of_choice).sum(axis=1, dtype=jnp.float32).astype(slots.dtype)


# Each is the other's gradient. Autodiff's would scatter with atomic additions, in bfloat16 and in no fixed order.
to_slots.defvjp(lambda x, seating: (to_slots(x, seating), seating), lambda seating, g: (from_slots(g, seating), None))
from_slots.defvjp(lambda x, seating: (from_slots(x, seating), seating), lambda seating, g: (to_slots(g, seating), None))


def _rows_or_zeros(x: Array, rows: Array) -> Array:
    # With `jnp.where`, JAX would make the zeros once outside the loop over layers, and each layer would read them all.
    return x.at[rows].get(mode="fill", fill_value=0)
