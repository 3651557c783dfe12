"""Comparing each fast kernel with its plain twin on the devices at hand, on random numbers and with gradients.

A kernel can compile and still be wrong on one card or driver, and a run would show that only as a slightly worse loss.
"""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from marin.model.config import ModelConfig
from marin.model.kernels import Kernels
from marin.model.kernels.attention import attend
from marin.model.kernels.exchange import mix_experts
from marin.model.kernels.experts import run_experts
from marin.model.kernels.loss import head_losses
from marin.model.kernels.router import best_experts, router_scores
from marin.model.levanter.declared import AnyModel
from marin.model.sharding import BATCH, EXPERT, device_count, rows_over

PLAIN = Kernels()
# The largest error that rounding explains, as a share of the result's size. bfloat16 keeps 8 bits.
TOLERANCE = {"float32": 1e-3, "bfloat16": 3e-2}
# Widths and tiles are the real ones. These bound the rest, so that a plain twin fits beside the kernel.
_MOST_POSITIONS, _MOST_TOKENS, _MOST_EXPERTS = 4096, 1024, 4

type Trial = tuple[Callable[..., Any], list[np.ndarray]]  # a function of (kernels, *arrays), and those arrays


@dataclass(frozen=True)
class KernelCheck:
    name: str  # the field of `Kernels` that chooses the kernel
    ok: bool
    detail: str


def check_kernels(model: AnyModel, kernels: Kernels) -> list[KernelCheck]:
    """A check for each fast kernel that the model uses. Under a mesh that spreads the experts, every rank must call."""
    rng = np.random.default_rng(0)
    trials = [(name, trial) for name, trial in _trials(model) if getattr(kernels, name) != getattr(PLAIN, name)]
    return [_check(name, kernels, *trial(model, rng)) for name, trial in trials]


def with_plain(kernels: Kernels, names: list[str]) -> Kernels:
    return dataclasses.replace(kernels, **{name: getattr(PLAIN, name) for name in names})


def _trials(model: AnyModel) -> Iterator[tuple[str, Callable[..., Trial]]]:
    yield from (("attention", _attention), ("loss", _loss))
    if isinstance(model, ModelConfig) and model.routed:
        yield from (("router", _router), ("experts", _experts))
        if device_count(EXPERT) > 1:
            yield "exchange", _exchange


def _check(name: str, kernels: Kernels, function: Callable[..., Any], arrays: list[np.ndarray]) -> KernelCheck:
    """Compare one fast kernel with its plain twin, which works in float32 on the same rounded inputs."""
    dtype, choice = kernels.compute_dtype, getattr(kernels, name)
    fast = dataclasses.replace(PLAIN, compute_dtype=dtype, **{name: choice})
    try:
        with jax.set_mesh(jax.sharding.get_mesh() if name == "exchange" else None):
            error = float(jax.jit(lambda *given: _largest_error(function, fast, given))(*arrays))
    except Exception as failure:  # whatever keeps a kernel from compiling or starting on this card
        reason = str(failure).strip().partition("\n")[0][:300]
        return KernelCheck(name, False, f"{choice} failed: {type(failure).__name__}: {reason}")
    detail = f"{choice} differs from {getattr(PLAIN, name)} by {error:.1e}, where {TOLERANCE[dtype]:.0e} is allowed"
    return KernelCheck(name, error <= TOLERANCE[dtype], detail)


def _largest_error(function: Callable[..., Any], fast: Kernels, arrays: tuple[Array, ...]) -> Array:
    def results(kernels: Kernels, inputs: list[Array]) -> list[Array]:
        exact = kernels.compute_dtype == "float32"
        with jax.default_matmul_precision("highest" if exact else "default"):
            output, pull_back = jax.vjp(lambda *inputs: function(kernels, *inputs).astype(jnp.float32), *inputs)
            return [output, *pull_back(cotangent_like(output))]

    def cotangent_like(output: Array) -> Array:
        return jnp.zeros_like(output) + jnp.cos(jnp.arange(output.size, dtype=jnp.float32)).reshape(output.shape)

    def error(got: Array, wanted: Array) -> Array:
        """The larger of two relative errors. The worst element shows one wrong tile, and the mean a small bias."""
        miss, size = jnp.abs(got - wanted), jnp.abs(wanted)
        worst = jnp.maximum(miss.max() / (size.max() + 1e-20), miss.mean() / (size.mean() + 1e-20))
        return jnp.where(jnp.isfinite(miss).all(), worst, jnp.inf)

    rounded = [jax.lax.reduce_precision(array, exponent_bits=8, mantissa_bits=7) for array in arrays]
    got = results(fast, [array.astype(fast.compute_dtype) for array in rounded])
    return jnp.max(jnp.stack(list(map(error, got, results(PLAIN, rounded)))))


def _normal(rng: np.random.Generator, *shape: int, fan_in: int = 1) -> np.ndarray:
    return rng.standard_normal(shape, np.float32) / np.float32(fan_in**0.5)


def _attention(model: AnyModel, rng: np.random.Generator) -> Trial:
    length = min(model.context, _MOST_POSITIONS)
    if isinstance(model, ModelConfig):
        group, size = model.heads // model.local_kv_heads, model.head_size
    else:
        heads = model.counts.heads
        group = heads // (model.fields.get("num_kv_heads") or heads)
        size = model.fields.get("head_dim") or model.width // heads
    # One sequence of documents that end inside tiles, and one that is a single document, longer than the window.
    segments = np.stack([np.digitize(np.arange(length), [length // 7, length // 7 + 1, length * 2 // 3]), [0] * length])

    def function(kernels: Kernels, q: Array, k: Array, v: Array) -> Array:
        return attend(q, k, v, jnp.asarray(segments), kernels, window=max(1, length * 2 // 5))

    return function, [_normal(rng, 2, length, 1, queries, size) for queries in (group, 1, 1)]


def _loss(model: AnyModel, rng: np.random.Generator) -> Trial:
    width, vocab_size = min(model.width, 512), model.vocab_size
    targets = rng.integers(vocab_size, size=min(model.context, _MOST_TOKENS))

    def function(kernels: Kernels, hidden: Array, head: Array) -> Array:
        losses, _ = head_losses(hidden, head, jnp.asarray(targets), 1e-2, kernels)
        return losses - np.log(vocab_size)  # or the constant part of the loss would hide an error in the rest

    return function, [_normal(rng, len(targets), width), _normal(rng, width, vocab_size, fan_in=width)]


def _router(model: ModelConfig, rng: np.random.Generator) -> Trial:
    # Scores without ties, from which both kernels must choose the same experts in the same order.
    ranks = rng.permuted(np.tile(np.arange(model.experts, dtype=np.float32), (_MOST_TOKENS, 1)), axis=1)

    def function(kernels: Kernels, x: Array, router: Array) -> Array:
        chosen, cut_off = best_experts(jnp.asarray(ranks), model.experts_per_token, kernels)
        scores = router_scores(x, router.astype(jnp.float32), kernels)
        return jnp.take_along_axis(scores, chosen, axis=1) + cut_off / model.experts

    return function, [
        _normal(rng, _MOST_TOKENS, model.width),
        _normal(rng, model.width, model.experts, fan_in=model.width),
    ]


def _experts(model: ModelConfig, rng: np.random.Generator) -> Trial:
    experts, tokens = min(model.experts, _MOST_EXPERTS), min(model.context, _MOST_TOKENS)
    # The first expert takes every token, the last may take none, and no group ends where a tile does.
    chosen = np.stack([np.zeros(tokens, int), rng.integers(1, max(2, experts - 1), tokens)], axis=1)

    def function(kernels: Kernels, x: Array, weights: Array, *matrices: Any) -> Array:
        return run_experts(x, jnp.asarray(chosen), weights.astype(jnp.float32), matrices, kernels)

    return function, _expert_inputs(rng, chosen, experts, model.latent_width, model.expert_width)


def _exchange(model: ModelConfig, rng: np.random.Generator) -> Trial:
    """A trial of the exchange on the real mesh, with narrow experts and a load too even to drop anything."""
    experts, size = model.experts, 16
    tokens = device_count(*BATCH) * experts
    chosen = (rng.permutation(experts)[np.arange(tokens) % experts, None] + np.arange(2)) % experts
    rows, by_expert = rows_over(*BATCH), PartitionSpec(EXPERT)

    def function(kernels: Kernels, x: Array, weights: Array, *matrices: Array) -> Array:
        def on_device(x: Array, chosen: Array, weights: Array, matrices: Any) -> Array:
            return mix_experts(x, chosen, weights.astype(jnp.float32), matrices, kernels)[0]

        specs = (rows, rows, rows, by_expert)
        placed = map(jax.sharding.reshard, (x, jnp.asarray(chosen), weights, matrices), specs)
        return jax.shard_map(on_device, in_specs=specs, out_specs=rows, check_vma=False)(*placed)

    return function, _expert_inputs(rng, chosen, experts, size, size)


def _expert_inputs(
    rng: np.random.Generator, chosen: np.ndarray, experts: int, latent: int, hidden: int
) -> list[np.ndarray]:
    gate, up = (_normal(rng, experts, latent, hidden, fan_in=latent) for _ in range(2))
    down = _normal(rng, experts, hidden, latent, fan_in=hidden)
    return [_normal(rng, len(chosen), latent), rng.random(chosen.shape, np.float32), gate, up, down]
