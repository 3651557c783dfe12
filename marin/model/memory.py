"""An estimate of the memory that a training step needs on one device, beyond its weights and optimizer state.

It counts the large arrays that are alive together. The true figure depends on how the compiler fuses and schedules.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from marin.model.config import ModelConfig, feed_forward_part, layer_params
from marin.model.kernels import Kernels, block_pieces, recomputes_blocks
from marin.model.kernels.attention import XLA_FLASH_BLOCK
from marin.model.kernels.experts import block_size
from marin.model.kernels.loss import LOSS_BLOCK, head_losses
from marin.model.levanter.declared import LevanterModel, uses_flash_attention
from marin.model.losses import target_losses
from marin.model.part_layers import PartModule, RunningLayer
from marin.model.parts import Objective, OwnCode, stored_params

_FLOAT32 = 4
_KEPT_BY_AUTODIFF = 2.5  # without recomputing, a layer keeps its float32 intermediates as well as its working arrays
_GATHERING_ROOM = 1 / 3  # of a layer, when its experts come from other devices. The compiler took a fifth on the 535B


def activation_bytes(config: ModelConfig, kernels: Kernels, sequences: int, expert_shards: int) -> int:
    """The peak of the backward pass over one device's sequences, without the gradients that it returns."""
    number = np.dtype(kernels.compute_dtype).itemsize
    exchanged = expert_shards > 1 and kernels.exchange != "gather"
    tokens = sequences * config.context
    piece = tokens // block_pieces(kernels, sequences, config.context)
    experts_held = config.experts // expert_shards if exchanged else config.experts
    block = piece * _block_bytes_per_token(config, kernels, exchanged)
    block += _copies_of_experts(config, kernels, piece, experts_held)
    matrices = number * layer_params(config, experts_held)  # one layer's, gathered whole
    if expert_shards > 1 and not exchanged:
        block += _GATHERING_ROOM * matrices

    kept: float
    if recomputes_blocks(kernels):
        kept = config.layers * tokens * config.width * number
    elif kernels.recompute:
        kept = config.layers * tokens * _matmul_results_per_token(config, kernels, exchanged)
    else:
        kept = config.layers * (_KEPT_BY_AUTODIFF * block + matrices)
    stream = 7 * tokens * config.width * number  # the arrays between blocks, their gradients, and the norms at the ends
    return int(kept + stream + _ends(config, kernels, tokens, block + 2 * matrices))


def levanter_activation_bytes(model: LevanterModel, kernels: Kernels, sequences: int) -> int:
    """`activation_bytes` for one of Levanter's models, whose layers take all the sequences at once."""
    number, counts, tokens = np.dtype(kernels.compute_dtype).itemsize, model.counts, sequences * model.context
    keys = _keys_in_memory(model.context, kernels) if uses_flash_attention(model, kernels) else model.context
    scores = _FLOAT32 * 3 * counts.heads * keys
    # Each matrix's output and its gradient, and the norms and attention, which are in float32.
    block = tokens * (2 * number * counts.layer_outputs + _FLOAT32 * 8 * model.width + scores)
    matrices = number * counts.layer_params
    kept: float
    if recomputes_blocks(kernels):
        kept = model.layers * tokens * model.width * number
    elif kernels.recompute:
        kept = model.layers * tokens * (number * (counts.layer_outputs + 3 * model.width) + scores)
    else:
        kept = model.layers * (block + matrices)
    if model.fields.get("final_logit_softcapping"):
        kernels = dataclasses.replace(kernels, loss="plain")
    return int(kept + _ends(model, kernels, tokens, block + 2 * matrices))


def evaluation_bytes(config: ModelConfig, kernels: Kernels, tokens: int) -> int:
    """The memory of an evaluation.

    So as to drop no token, it gathers all experts of a layer, and the grouped matmul joins two of their three matrices.
    """
    number = np.dtype(kernels.compute_dtype).itemsize
    block = tokens * _block_bytes_per_token(config, kernels, exchanged=False)
    block += _copies_of_experts(config, kernels, tokens, config.experts)
    return int(_ends(config, kernels, tokens, block + 2 * number * layer_params(config, config.experts)))


@functools.lru_cache(maxsize=16)
def objective_bytes(objective: Objective, model: ModelConfig | LevanterModel, kernels: Kernels, sequences: int) -> int:
    """What the user's objective adds to a backward pass: its whole weights, their gradients, and what it keeps."""

    def losses(module: PartModule, x: Array, segments: Array) -> Any:
        head = jnp.zeros((model.width, model.vocab_size), x.dtype)
        states, rows = x.reshape(*segments.shape, -1), (segments,) * 4

        def score(states: Array, targets: Array) -> tuple[Array, Array]:
            return head_losses(states, head, targets, 1.0, kernels)

        return target_losses(module, states, rows, model, score, lambda x: (x @ head).astype(jnp.float32))

    kept = sequences * model.context * _kept_per_token(objective, model, kernels, losses)
    # The second term is one more gradient of the head, before it is added to the first.
    return int(kept + _FLOAT32 * (2 * stored_params(objective, model) + model.width * model.vocab_size))


def _ends(model: ModelConfig | LevanterModel, kernels: Kernels, tokens: int, block: float) -> float:
    """The whole embedding and head, beside either a block at work or the loss."""
    number = np.dtype(kernels.compute_dtype).itemsize
    table = model.vocab_size * model.width
    bytes_of_logits = {
        "plain": 3 * _FLOAT32 * model.vocab_size,
        "whole": (_FLOAT32 + number) * model.vocab_size,
        "fused": 3 * _FLOAT32 * min(model.vocab_size, LOSS_BLOCK),
    }[kernels.loss]
    loss = tokens * (bytes_of_logits + 3 * _FLOAT32 * model.width) + (_FLOAT32 + number) * table
    return (_FLOAT32 + number) * table + max(block, loss)


def _matmul_results_per_token(config: ModelConfig, kernels: Kernels, exchanged: bool) -> float:
    """What one block keeps under recompute="elementwise": its input, and the result of each matmul and transfer."""
    number = np.dtype(kernels.compute_dtype).itemsize
    kept: float = number * (3 * config.width + 2 * config.gate_rank)
    if config.attention is None:
        heads = 2 * (config.heads + config.local_kv_heads) * config.head_size
        scores = _FLOAT32 * config.heads * (config.context if kernels.attention == "plain" else 2)
        kept += number * (heads + config.width) + scores
    else:
        kept += _part_bytes(config.attention, config, kernels)
    if (part := feed_forward_part(config)) is not None:
        return kept + _part_bytes(part, config, kernels)
    kept += _part_bytes(config.router, config, kernels) if config.router else 0
    rows = _rows_per_token(config, kernels, exchanged)
    routed = rows * (2 * config.expert_width + config.latent_width * (exchanged + (kernels.experts == "blocks")))
    always = 2 * (config.shared_experts * config.shared_width + config.latent_width + config.width)
    return kept + number * (routed + always) + _FLOAT32 * (2 * config.experts + 8 * rows)


def _block_bytes_per_token(config: ModelConfig, kernels: Kernels, exchanged: bool) -> float:
    """What one block's backward pass holds at once."""
    number = np.dtype(kernels.compute_dtype).itemsize
    return (
        12 * config.width * number + _attention_bytes(config, kernels) + _feed_forward_bytes(config, kernels, exchanged)
    )


def _keys_in_memory(context: int, kernels: Kernels) -> float:
    """For how many keys each query's scores are held at once. The fused kernels hold theirs on the chip."""
    return {"plain": context, "xla_flash": min(context, XLA_FLASH_BLOCK) ** 2 / context}.get(kernels.attention, 0)


def _attention_bytes(config: ModelConfig, kernels: Kernels) -> float:
    scores = _FLOAT32 * 3 * config.heads * _keys_in_memory(config.context, kernels)
    if config.attention is None:
        return np.dtype(kernels.compute_dtype).itemsize * 4 * config.heads * config.head_size + scores
    return _part_bytes(config.attention, config, kernels) + (0 if kernels.attention == "plain" else scores)


def _feed_forward_bytes(config: ModelConfig, kernels: Kernels, exchanged: bool) -> float:
    if (part := feed_forward_part(config)) is not None:
        return _part_bytes(part, config, kernels)
    routed = _rows_per_token(config, kernels, exchanged) * (3 * config.latent_width + 4 * config.expert_width)
    shared = 3 * config.shared_experts * config.shared_width
    router = _FLOAT32 * 4 * config.experts + (_part_bytes(config.router, config, kernels) if config.router else 0)
    return np.dtype(kernels.compute_dtype).itemsize * (shared + routed) + router


def _rows_per_token(config: ModelConfig, kernels: Kernels, exchanged: bool) -> float:
    padding = (kernels.capacity_factor if exchanged else 1) * (1.25 if kernels.experts == "blocks" else 1)
    return config.experts_per_token * padding


def _copies_of_experts(config: ModelConfig, kernels: Kernels, tokens: int, experts_held: int) -> float:
    """The bytes of the plain kernel's copies: an expert's matrices and their gradients, for each block of rows."""
    if kernels.experts != "blocks" or not config.routed:
        return 0
    assignments = round(tokens * config.experts_per_token * kernels.capacity_factor)
    blocks = assignments // block_size(assignments, experts_held) + experts_held
    return 2 * blocks * 3 * config.latent_width * config.expert_width * np.dtype(kernels.compute_dtype).itemsize


@functools.lru_cache(maxsize=16)
def _part_bytes(part: OwnCode, config: ModelConfig, kernels: Kernels) -> float:
    if kernels.attention == "gpu_fa4_cute":  # it cannot be traced without its GPU
        kernels = dataclasses.replace(kernels, attention="xla_flash")

    def forward(module: PartModule, x: Array, segments: Array) -> Any:
        return module.alone(x, RunningLayer(config, kernels, jnp.int32(0), jnp.bool_(True), segments))

    return _kept_per_token(part, config, kernels, forward)


def _kept_per_token(part: OwnCode, config: Any, kernels: Kernels, forward: Callable[..., Any]) -> float:
    """What autodiff keeps of `forward(module, x, segments)`. The compiler keeps less where it fuses."""

    def kept(sequences: int) -> object:
        module, segments = PartModule.create(part, config), jnp.zeros((sequences, config.context), jnp.int32)
        x = jnp.zeros((segments.size, config.width), kernels.compute_dtype)

        def blank(weights: Array) -> Array:
            return jnp.zeros(weights.shape, kernels.compute_dtype)

        return jax.vjp(lambda module, x: forward(module, x, segments), jax.tree.map(blank, module), x)[1]

    # The difference leaves out the weights.
    one, two = (jax.tree.leaves(jax.eval_shape(functools.partial(kept, sequences))) for sequences in (1, 2))
    return (sum(_bytes(leaf) for leaf in two) - sum(_bytes(leaf) for leaf in one)) / config.context


def _bytes(array: Array) -> int:
    return array.size * array.dtype.itemsize
