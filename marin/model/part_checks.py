"""Trying the user's parts on random numbers before they train or are scored.

A part that sees the future has a wonderful loss and is worthless, and nothing later in a run would show it. So each
layer is run at its real size, and what a token must not depend on is changed under it.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from marin.errors import MarinError
from marin.model.cache import LayerCache, Pieces, Room
from marin.model.config import ModelConfig
from marin.model.kernels import Kernels
from marin.model.part_layers import LOSS, PartModule, RunningLayer
from marin.model.parts import Part, Router, Weight

# As a share of the largest output. Sums that cancel, as in a convolution by FFT, leave less than this in float32.
_ROUNDING = 1e-4
_CUTS = 4
_DECODED_TOKENS = 512
_OTHER_SEQUENCE = "another sequence of the batch"


class _Probe(NamedTuple):
    """Two sequences, of which the first's `watched` positions must not notice the `changed` ones or `segments`."""

    leak: str
    watched: NDArray[np.bool_]
    changed: NDArray[np.bool_]
    segments: NDArray[np.int32]


def check_parts(config: ModelConfig, kernels: Kernels) -> None:
    """Raise if a part lets a token see what it must not. Call it outside any mesh: it runs on one local device."""
    exact = dataclasses.replace(kernels, compute_dtype="float32")
    if kernels.attention == "gpu_fa4_cute":  # it takes no float32
        exact = dataclasses.replace(exact, attention="xla_flash")
    for part in config.own_parts.values():
        _check(part, config, exact)


def _check(part: Part | Router, config: ModelConfig, kernels: Kernels) -> None:
    @jax.jit
    def run(weights: dict[str, Array], x: Array, segments: Array, index: Array, is_global: Array) -> list[Array]:
        """The first sequence's output and its loss term, each with an axis of positions and one more."""
        with jax.default_matmul_precision("highest"):
            module = dataclasses.replace(PartModule.create(part, config), weights=weights)
            layer = RunningLayer(config, kernels, index, is_global, segments)
            output, terms = module.alone(x.reshape(-1, config.width), layer)
            return [each.reshape(*segments.shape, -1)[0] for each in (output, terms.get(LOSS, 0.0 * segments))]

    rng, name = np.random.default_rng(0), type(part).__name__
    weights = jax.device_put({label: _trial(weight, config, rng) for label, weight in part.weights(config).items()})
    x, other = rng.standard_normal((2, 2, config.context, config.width), np.float32)
    other = 1 + 2 * other  # unlike x, or a mean or a ranking over a long sequence would hardly move
    # Three documents in each sequence. The middle one is the one that is watched.
    ends = [config.context // 8, config.context - config.context // 8]
    segments = np.tile(np.digitize(np.arange(config.context), ends).astype(np.int32), (2, 1))

    for index in range(config.layers):
        place = np.int32(index), np.bool_(config.is_global(index))
        before, term = jax.device_get(run(weights, x, segments, *place))
        if not (np.isfinite(before).all() and np.isfinite(term).all()):
            or_choice = f", or an expert that is not from 0 to {config.experts - 1}," * isinstance(part, Router)
            raise MarinError(f"{name} gives NaN or infinity{or_choice} for random inputs in layer {index}. Mend that.")
        for probe in _probes(segments, rng):
            changed = np.where(probe.changed[..., None], other, x)
            after, next_term = jax.device_get(run(weights, changed, probe.segments, *place))
            if probe.leak == _OTHER_SEQUENCE and _moved(term, next_term).any():
                raise MarinError(
                    f"{name}'s loss term depends on {probe.leak}, so the run would change with its devices and "
                    "microbatches. Give a term for each sequence or each token, and Marin takes their mean."
                )
            if (leaking := probe.watched & _moved(before, after)).any():
                raise MarinError(
                    f"{name} sees {probe.leak}: in layer {index}, that changed its output at position "
                    f"{leaking.argmax()}. Its loss would be too good to be true. Let a token depend only on its "
                    "own document up to itself, as layer.attend and layer.mask do."
                )


def check_decoding(config: ModelConfig, room: Room) -> None:
    """Raise if a part's `decode` does not give what its `__call__` does. Call it outside any mesh."""
    length = min(config.context, _DECODED_TOKENS)
    room = dataclasses.replace(room, slots=1, length=length, pieces=1, piece_length=1)
    for part in config.own_parts.values():
        rng, name = np.random.default_rng(0), type(part).__name__
        weights = {label: jnp.asarray(_trial(weight, config, rng)) for label, weight in part.weights(config).items()}
        module = dataclasses.replace(PartModule.create(part, config), weights=weights)
        x = rng.standard_normal((length, config.width), np.float32)
        for index in sorted({0, config.layers - 1}):  # a local layer and a global one
            try:
                whole, decoded = jax.device_get(_both_ways(module, x, config, room, index))
            except jax.errors.UnexpectedTracerError:
                raise MarinError(
                    f"{name}.decode calls layer.attend inside a JAX loop or condition, where it cannot keep its keys. "
                    "Call it directly: in `decode`, layer.is_global is a plain bool."
                ) from None
            if (differs := _moved(whole, decoded)).any():
                raise MarinError(
                    f"{name}.decode differs from its `__call__`, at position {differs.argmax()} of layer {index}. "
                    "Mend it, or remove it: the model then generates by full passes."
                )


@jax.jit(static_argnames=("config", "room", "index"))
def _both_ways(module: PartModule, x: Array, config: ModelConfig, room: Room, index: int) -> tuple[Array, Array]:
    def run(x: Array, is_global: Any, cache: LayerCache | None) -> Array:
        segments = jnp.zeros((1, len(x)), jnp.int32)
        return module.alone(x, RunningLayer(config, Kernels(), jnp.int32(index), is_global, segments, cache))[0]

    def decode(entries: list[Any], position: Array) -> tuple[list[Any], Array]:
        cache = LayerCache(room, Pieces(0 * position, position, position, position + 1), 1, entries)
        output = run(x[position], config.is_global(index), cache)
        return cache.entries, output[0]

    with jax.default_matmul_precision("highest"):
        positions = jnp.arange(len(x))[:, None]
        entries, _ = decode([], positions[0])
        return run(x, jnp.bool_(config.is_global(index)), None), jax.lax.scan(decode, entries, positions)[1]


def _moved(before: NDArray[np.float32], after: NDArray[np.float32]) -> NDArray[np.bool_]:
    """For each position, whether it changed by more than rounding."""
    return ~(np.abs(after - before).max(axis=-1) <= _ROUNDING * np.abs(before).max())


def _probes(segments: NDArray[np.int32], rng: np.random.Generator) -> Iterator[_Probe]:
    rows, positions = np.indices(segments.shape)
    document = segments[0] == 1
    yield _Probe(_OTHER_SEQUENCE, np.ones_like(document), rows == 1, segments)
    # Neighbouring cuts, as a part that works in chunks hides its leak from a cut between two of them.
    inside = np.flatnonzero(document)[:-1]
    starts = rng.choice(inside, min(_CUTS, len(inside)), replace=False)
    for cut in sorted({*inside[:1], *starts, *(starts + 1)}):
        later = (rows == 0) & (positions > cut)
        yield _Probe("later tokens", ~later[0], later, segments)
        yield _Probe("where its document will end", ~later[0], np.zeros_like(later), segments + later)
    yield _Probe("another document", document, (rows == 0) & ~document, segments)


def _trial(weight: Weight, config: ModelConfig, rng: np.random.Generator) -> NDArray[np.float32]:
    """Weights to try a part with.

    They are near their first values, but never zero, since a shut gate would hide a leak.
    """
    noise = rng.standard_normal(weight.shape, np.float32)
    if weight.fill is None:
        return np.asarray(noise / math.sqrt(config.width), np.float32)
    return np.asarray(weight.fill * (1 - 0.1 * np.abs(noise)) if weight.fill else 0.1 * noise, np.float32)
