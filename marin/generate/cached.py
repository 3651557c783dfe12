"""Running a network over its cache: the compiled stages, and which tokens go into each call.

Slots are split over all the devices as evaluation splits its rows, and a layer's matrices are gathered as it runs.
"""

import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from marin.basics.machine import free_memory
from marin.errors import MarinError
from marin.generate.choosing import Rated, rate
from marin.generate.full_passes import on_devices
from marin.model.cache import LayerCache, Pieces, Room, forked
from marin.model.levanter.declared import AnyModel
from marin.model.network import Network
from marin.model.sharding import BATCH, device_count, place, rows_over
from marin.model.stages import Stages, stages_of

# A CPU pays for every token of padding, and a GPU for every kernel that it launches.
_CPU_PIECE, _GPU_PIECE = 16, 64
_SMALLEST_PAGE, _LARGEST_PAGE = 64, 512
_NUMBERS_IN_A_CPU_PAGE = 2**16  # over all slots. With fewer, going round the loop costs more than the work inside it
_FEWEST_PIECES, _MOST_TOKENS_IN_A_CALL = 4, 2048


def room_for(shape: AnyModel, slots: int, length: int | None = None) -> Room:
    """A cache of so many slots on each device. Lengths are rounded up to a power of two, since each is compiled."""
    page, piece = _LARGEST_PAGE, _GPU_PIECE
    if jax.default_backend() == "cpu":
        fitting = 2 ** math.floor(math.log2(_NUMBERS_IN_A_CPU_PAGE / (slots * shape.width)))
        page, piece = min(max(fitting, _SMALLEST_PAGE), page), _CPU_PIECE
    page, piece = min(page, shape.context), min(piece, shape.context)
    length = min(shape.context, max(page, 1 << ((length or shape.context) - 1).bit_length()))
    return Room(slots, length, page, min(max(_FEWEST_PIECES, slots // 2), _MOST_TOKENS_IN_A_CALL // piece), piece)


class Span(NamedTuple):
    """A sequence whose slot holds its tokens before `start`."""

    ids: Sequence[int]
    start: int


class Weights:
    """A network, and a copy of its weights by layer. The copy is made when it is first needed."""

    def __init__(self, network: Network) -> None:
        self.network = network

    @functools.cached_property
    def by_stage(self) -> tuple[Any, list[Any]]:
        stages = stages_of(self.network.shape, self.network.kernels)
        assert stages is not None
        layers = [stages.layer_of(self.network, number) for number in range(self.network.shape.layers)]
        return stages.ends_of(self.network), layers


class Cache:
    """What every layer remembers of every slot. Call it under the mesh. Consecutive slots share a device."""

    def __init__(self, stages: Stages, room: Room, devices: int) -> None:
        self._stages, self._kinds, self._room, self._devices = stages, stages.kinds, room, devices
        self._entries: list[Any] = []  # by layer

    def free(self) -> None:
        self._entries = []

    def read(self, weights: Weights, sequences: Mapping[int, Sequence[int]]) -> None:
        """Fill slots with these sequences. Those of a device that are equal are read once, and then copied."""
        slots, firsts = self._room.slots, dict[Hashable, int]()
        parents = np.arange(slots * self._devices, dtype=np.int32)
        for slot, ids in sequences.items():
            parents[slot] = firsts.setdefault((slot // slots, *ids), slot)
        for tokens, pieces, _ in self._calls({slot: Span(sequences[slot], 0) for slot in firsts.values()}):
            # Waiting here keeps the host from running far ahead of the devices.
            self._run(weights, tokens, pieces).block_until_ready()
        if longest := max((len(ids) for slot, ids in sequences.items() if parents[slot] != slot), default=0):
            sources = on_devices(parents % slots)
            self._entries = [_fork(each, sources, np.int32(longest), self._room.page) for each in self._entries]

    def rate(self, weights: Weights, spans: Mapping[int, Span], alternatives: int) -> list[Rated]:
        """Read each span up to its last token, and rate its tokens after `start`."""
        found: dict[int, list[Rated]] = {slot: [] for slot in spans}
        for tokens, pieces, rows in self._calls({slot: Span(ids[:-1], start) for slot, (ids, start) in spans.items()}):
            targets, counts = np.zeros_like(tokens), np.minimum(pieces.end - pieces.start, tokens.shape[1])
            for row, slot in rows.items():
                first = pieces.start[row] + 1
                targets[row, : counts[row]] = spans[slot].ids[first : first + counts[row]]
            logits = head(self._stages, weights.by_stage[0], self._run(weights, tokens, pieces), is_last=False)
            rated = jax.device_get(rate(logits, on_devices(targets), np.int32(alternatives)))
            for row, slot in rows.items():
                found[slot].append(Rated(*(each[row, : counts[row]] for each in rated)))
        return [Rated(*map(np.concatenate, zip(*parts, strict=True))) for parts in found.values()]

    def next_logits(self, weights: Weights, sequences: Mapping[int, Sequence[int]]) -> Array:
        """Read the last token of each sequence, and give the logits [slot, vocabulary] of the next."""
        slots = self._room.slots * self._devices
        tokens, pieces = np.zeros((slots, 1), np.int32), Pieces(*np.zeros((4, slots), np.int32))
        for slot, ids in sequences.items():
            tokens[slot], pieces.slot[slot], pieces.end[slot] = ids[-1], slot % self._room.slots, len(ids)
        pieces.start[:] = pieces.first[:] = np.maximum(pieces.end - 1, 0)
        return head(self._stages, weights.by_stage[0], self._run(weights, tokens, pieces), is_last=True)

    def _calls(self, spans: Mapping[int, Span]) -> Iterator[tuple[np.ndarray, Pieces, dict[int, int]]]:
        """The spans in pieces, as each call's tokens, where they belong, and the slot of each row that is in use."""
        room, width = self._room, self._room.piece_length
        queues: list[list[tuple[int, int]]] = [[] for _ in range(self._devices)]
        for slot, (ids, start) in spans.items():
            queues[slot // room.slots] += [(slot, position) for position in range(start, len(ids), width)]
        for call in itertools.zip_longest(*(itertools.batched(queue, room.pieces) for queue in queues), fillvalue=()):
            count, rows = room.pieces * self._devices, {}
            tokens, pieces = np.zeros((count, width), np.int32), Pieces(*np.zeros((4, count), np.int32))
            for device, own in enumerate(call):
                firsts, lasts = dict(reversed(own)), dict(own)
                for row, (slot, start) in enumerate(own, device * room.pieces):
                    ids, rows[row] = spans[slot].ids, slot
                    tokens[row, : len(ids) - start] = ids[start : start + width]
                    pieces.slot[row], pieces.start[row] = slot % room.slots, start
                    pieces.first[row], pieces.end[row] = firsts[slot], min(lasts[slot] + width, len(ids))
            yield tokens, pieces, rows

    def _run(self, weights: Weights, tokens: np.ndarray, pieces: Pieces) -> Array:
        (ends, layers), stages, room = weights.by_stage, self._stages, self._room
        if not self._entries:
            self._entries = self._allocated(layers)
        x, places = embed(stages, room, ends, on_devices(np.column_stack([*pieces, tokens])))
        for number, (kind, layer) in enumerate(zip(self._kinds, layers, strict=True)):
            x, self._entries[number] = run_layer(stages, kind, room, layer, x, places, self._entries[number])
        return x

    def _allocated(self, layers: list[Any]) -> list[Any]:
        stages, room, pairs = self._stages, self._room, list(zip(self._kinds, layers, strict=True))
        shapes = {kind: empty_entries.eval_shape(stages, kind, layer, room) for kind, layer in dict(pairs).items()}
        needed = sum(each.size * each.dtype.itemsize for kind in self._kinds for each in jax.tree.leaves(shapes[kind]))
        # A GPU refuses what it cannot hold, where a host would end the process without a word.
        if jax.default_backend() == "cpu" and needed / jax.process_count() > (free := free_memory()):
            raise MarinError(
                f"A cache of {room.slots * self._devices} sequences of {room.length:,} tokens takes "
                f"{needed / 1e9:,.1f} GB, and this machine has {free / 1e9:,.1f} free. Ask for fewer or shorter ones."
            )
        return [empty_entries(stages, kind, layer, room) for kind, layer in pairs]


def _on_each_device(function: Any, weights: Any, specs: Any, *rows: Any) -> Any:
    """`function(shards of the weights, a device's rows...)`, whose results are rows too."""
    split = rows_over(*BATCH)
    mapped = jax.shard_map(function, in_specs=(specs, *[split] * len(rows)), out_specs=split, check_vma=False)
    return mapped(place(weights, specs), *place(rows, split))


@jax.jit(static_argnames=("stages", "room"))
def embed(stages: Stages, room: Room, ends: Any, call: Array) -> tuple[Array, Array]:
    """`call` has the columns of `Pieces` and then the tokens. The first are returned, to be on the devices."""
    specs = stages.end_specs(ends)

    def run(shards: Any, call: Array) -> tuple[Array, Array]:
        places, tokens = jnp.split(call, [len(Pieces._fields)], axis=1)
        positions = LayerCache(room, Pieces(*places.T), tokens.shape[1], []).positions
        return stages.embed(shards, specs, tokens, positions), places

    return _on_each_device(run, ends, specs, call)


@jax.jit(static_argnames=("stages", "kind", "room"), donate_argnames="entries")
def run_layer(
    stages: Stages, kind: Hashable, room: Room, layer: Any, x: Array, places: Array, entries: list[Any]
) -> tuple[Array, list[Any]]:
    """One layer on x [row, position, width], and its cache afterwards. `places` has the columns of `Pieces`."""
    specs = stages.layer_specs(kind, layer)

    def run(shards: Any, x: Array, places: Array, entries: list[Any]) -> tuple[Array, list[Any]]:
        cache = LayerCache(room, Pieces(*places.T), x.shape[1], entries)
        return stages.layer(kind, shards, specs, x, cache), cache.entries

    return _on_each_device(run, layer, specs, x, places, entries)


@jax.jit(static_argnames=("stages", "kind", "room"))
def empty_entries(stages: Stages, kind: Hashable, layer: Any, room: Room) -> list[Any]:
    rows = device_count(*BATCH)
    x = jnp.zeros((rows, 1, stages.shape.width), stages.kernels.compute_dtype)
    run = functools.partial(run_layer, stages, kind, room)
    _, shapes = jax.eval_shape(run, layer, x, jnp.zeros((rows, len(Pieces._fields)), jnp.int32), [])
    return jax.tree.map(lambda each: jnp.zeros(each.shape, each.dtype, out_sharding=rows_over(*BATCH)), shapes)


@jax.jit(static_argnames=("stages", "is_last"))
def head(stages: Stages, ends: Any, x: Array, is_last: bool) -> Array:
    specs = stages.end_specs(ends)
    logits = _on_each_device(lambda shards, x: stages.logits(shards, specs, x), ends, specs, x)
    return logits[:, -1] if is_last else logits


@jax.jit(static_argnames="page", donate_argnames="entries")
def _fork(entries: list[Any], parents: Array, tokens: Array, page: int) -> list[Any]:
    def fork(tokens: Array, entries: list[Any], parents: Array) -> list[Any]:
        return forked(entries, parents, tokens, page)

    return _on_each_device(fork, tokens, PartitionSpec(), entries, parents)
