"""What a layer remembers of the tokens that it has read, so that it need not read them again.

A device keeps a slot for each of its sequences. A call brings rows of new tokens, and each row is a piece of one
sequence: a single token while writing, or part of a prompt. A sequence's rows in a call are consecutive.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

_UNSEEN = -1e30  # the score of a key that is out of sight. It is finite, so that it can be subtracted from itself


@dataclass(frozen=True)
class Room:
    """The size of one device's cache."""

    slots: int
    length: int  # the most tokens of one sequence
    page: int  # attention reads so many keys at a time
    pieces: int  # a call that reads prompts has so many rows
    piece_length: int


class Pieces(NamedTuple):
    """Where each row's tokens belong. All are [row], and all are 0 for an idle row."""

    slot: Any
    start: Any  # the position of the row's first token
    first: Any  # the call brings its sequence's positions from `first` up to `end`. Those from `end` on are padding
    end: Any


class Pages(NamedTuple):
    """[slot, place, kv head, size]. A layer with a window has fewer places than positions, and goes round them."""

    keys: Any
    values: Any


class LayerCache:
    """One layer's cache during one call, on one device.

    A layer asks for the same things in the same order at every call, and each has an entry, whose arrays begin with
    an axis of slots. Missing entries are made, so tracing a layer with none shows which it needs.
    """

    def __init__(self, room: Room, pieces: Pieces, width: int, entries: list[Any], asked: int = 0) -> None:
        self.room, self.entries = room, list(entries)
        self._pieces, self._asked = Pieces(*(each[:, None] for each in pieces)), asked
        positions = self._pieces.start + jnp.arange(width)
        self._is_token = positions < self._pieces.end
        self.positions = jnp.where(self._is_token, positions, 0)  # [row, position]

    @jax.named_scope("cached_attention")
    def attend(self, q: Array, k: Array, v: Array, window: int | None, scale: float, cap: float | None = None) -> Array:
        """Attention over the remembered keys and the new ones, whose heads are [row, position, kv head, size].

        Queries and the result are [row, position, kv head, group, size]. `cap` bounds the scores softly.
        """
        room, page, slot = self.room, self.room.page, self._pieces.slot
        window = min(window or room.length, room.length)
        pages = -(-min(room.length, window - 1 + room.pieces * room.piece_length) // page)
        index = self._entry(Pages(*(jax.ShapeDtypeStruct((pages * page, *h.shape[2:]), h.dtype) for h in (k, v))))
        places = jnp.where(self._is_token, self.positions % (pages * page), pages * page)
        pairs = zip(self.entries[index], (k, v), strict=True)
        kept = self.entries[index] = Pages(*(old.at[slot, places].set(new, mode="drop") for old, new in pairs))

        # Each row goes through its own pages in order, and a page that it cannot see leaves its sums exactly as they
        # are. So neither the other rows nor the size of the cache change a bit of its result.
        rows, width, kv_heads, group, size = q.shape
        queries = (q * scale).astype(k.dtype).swapaxes(1, 2).reshape(rows, kv_heads, -1, size)
        own_positions = jnp.repeat(self.positions, group, axis=1)[:, None, :, None]
        first_page = jnp.maximum(self._pieces.start - window + 1, 0) // page

        def add_page(number: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            highest, total, mixed = sums
            at = (slot * pages + (first_page + number) % pages)[:, 0]
            keys, values = (heads.reshape(-1, page, *heads.shape[2:])[at].swapaxes(1, 2) for heads in kept)
            scores = jnp.matmul(queries, keys.mT, preferred_element_type=jnp.float32)
            scores = cap * jnp.tanh(scores / cap) if cap else scores
            key_positions = ((first_page + number) * page + jnp.arange(page))[:, None, None]
            # What the slot's last sequence left behind gets no weight, but it might not be finite.
            values = jnp.where(key_positions.mT < self._pieces.end[..., None, None], values, 0)
            distance = own_positions - key_positions
            visible = (distance >= 0) & (distance < window)
            now_highest = jnp.maximum(highest, jnp.where(visible, scores, _UNSEEN).max(axis=-1, keepdims=True))
            weights, faded = jnp.where(visible, jnp.exp(scores - now_highest), 0), jnp.exp(highest - now_highest)
            added = jnp.matmul(weights.astype(values.dtype), values, preferred_element_type=jnp.float32)
            return now_highest, total * faded + weights.sum(axis=-1, keepdims=True), mixed * faded + added

        nothing = jnp.zeros((*queries.shape[:3], 1))
        sums = nothing + _UNSEEN, nothing, jnp.zeros((*queries.shape[:3], v.shape[-1]))
        _, total, mixed = jax.lax.fori_loop(0, jnp.max(self.positions // page - first_page) + 1, add_page, sums)
        attended = mixed / jnp.where(total > 0, total, 1)  # padding may see no key
        return attended.astype(q.dtype).reshape(rows, kv_heads, width, group, -1).swapaxes(1, 2)

    def earlier(self, x: Array, count: int) -> list[Array]:
        """For x [token, channels], what it was 1 to `count` positions before. Before the sequence's start it is 0."""
        index = self._entry(jax.ShapeDtypeStruct((count, x.shape[-1]), x.dtype))
        kept, (slot, _, first, end) = self.entries[index], self._pieces
        found = []
        for delay in range(1, count + 1):
            wanted = self.positions - delay
            before = jnp.where((wanted >= 0)[..., None], kept[slot, wanted % count], 0).reshape(x.shape)
            found.append(jnp.where((wanted >= first).reshape(-1, 1), jnp.roll(x, delay, axis=0), before))
        places = jnp.where(self._is_token & (self.positions >= end - count), self.positions % count, count)
        self.entries[index] = kept.at[slot, places].set(x.reshape(*places.shape, -1), mode="drop")
        return found

    def with_state[T](self, initial: Any, run: Callable[..., tuple[T, Any]], *inputs: Array) -> T:
        """Call `run(cache, state, *inputs)` a position at a time, and carry the state that it returns to the next.

        `initial` is one sequence's first state. Inputs and results are [row, position, ...].
        """
        rows, width = self.positions.shape
        if width > 1:
            return self._token_by_token(lambda cache, *token: cache.with_state(initial, run, *token), inputs)
        initial = jax.tree.map(jnp.asarray, initial)
        index, slot = self._entry(initial), self._pieces.slot[:, 0]

        def recalled(kept: Array, first: Array) -> Array:
            return jnp.where((self.positions == 0).reshape(rows, *[1] * first.ndim), first, kept[slot])

        def stored(kept: Array, new: Array) -> Array:
            return kept.at[jnp.where(self._is_token[:, 0], slot, len(kept))].set(new.astype(kept.dtype), mode="drop")

        result, state = run(self, jax.tree.map(recalled, self.entries[index], initial), *inputs)
        self.entries[index] = jax.tree.map(stored, self.entries[index], state)
        return result

    def _token_by_token[T](self, run: Callable[..., T], inputs: tuple[Array, ...]) -> T:
        shape, asked = self.positions.shape, self._asked

        def step(entries: list[Any], token: tuple[Pieces, tuple[Array, ...]]) -> tuple[list[Any], T]:
            cache = LayerCache(self.room, token[0], 1, entries, asked)
            result = run(cache, *token[1])
            self._asked = cache._asked
            return cache.entries, result

        slots, ends = jnp.broadcast_to(self._pieces.slot, shape), jnp.where(self._is_token, self.positions + 1, 0)
        pieces = Pieces(*(each.reshape(-1, 1) for each in (slots, self.positions, self.positions, ends)))
        tokens = tuple(each.reshape(-1, 1, 1, *each.shape[2:]) for each in inputs)
        self.entries, results = jax.lax.scan(step, self.entries, (pieces, tokens))
        return jax.tree.map(lambda each: each.reshape(*shape, *each.shape[3:]), results)

    def _entry(self, of_one_slot: Any) -> int:
        if self._asked == len(self.entries):
            self.entries.append(
                jax.tree.map(lambda one: jnp.zeros((self.room.slots, *one.shape), one.dtype), of_one_slot)
            )
        self._asked += 1
        return self._asked - 1


def forked(entries: list[Any], parents: Array, tokens: Array, page: int) -> list[Any]:
    """On one device: each slot becomes a copy of the slot `parents` [slot], which holds at most so many tokens."""

    def copy_page(number: Array, heads: Array) -> Array:
        copied = jax.lax.dynamic_slice_in_dim(heads, number * page, page, axis=1)[parents]
        return jax.lax.dynamic_update_slice_in_dim(heads, copied, number * page, axis=1)

    def copy(entry: Any) -> Any:
        if not isinstance(entry, Pages):
            return jax.tree.map(lambda kept: kept[parents], entry)
        pages = jnp.minimum(-(-tokens // page), entry.keys.shape[1] // page)
        return Pages(*(jax.lax.fori_loop(0, pages, copy_page, heads) for heads in entry))

    return [copy(entry) for entry in entries]
