"""The output head's loss for each of one device's tokens."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

import marin.overrides.levanter  # noqa: F401
from marin.model.kernels import Kernels

# isort: split
from levanter.kernels.pallas.fused_cross_entropy_loss import BlockSizes
from levanter.kernels.pallas.fused_cross_entropy_loss.xla import linear_softmax_cross_entropy_loss_xla

LOSS_BLOCK = 4096
_CHUNKS, _LEAST_CHUNK = 8, 128  # in how many pieces `where_trained` takes the tokens, and the fewest in one

type Score = Callable[[Array, Array, Array], Array]  # from hidden states, the head and targets to each target's loss


@jax.named_scope("loss")
def head_losses(hidden: Array, head: Array, targets: Array, z_loss: float, kernels: Kernels) -> tuple[Array, Array]:
    """The cross-entropy with z-loss, to differentiate, and without it, to report. Both have the shape of `targets`."""
    rows, labels = hidden.reshape(-1, hidden.shape[-1]), targets.ravel()
    by_name: dict[str, Callable[..., tuple[Array, Array]]] = {"plain": _plain, "fused": _fused, "whole": _whole}
    cross_entropy, normalizer = by_name[kernels.loss](rows, head, labels)
    loss = cross_entropy + z_loss * normalizer**2
    return loss.reshape(targets.shape), cross_entropy.reshape(targets.shape)


@jax.named_scope("trained_loss")
def where_trained(score: Score, hidden: Array, head: Array, targets: Array, trained: Array) -> Array:
    """`score` where `trained` is set, and 0 elsewhere. No logits are computed for most of the other tokens.

    The trained tokens are moved to the front, and a loop takes chunks until it has passed the last of them.
    `score` must be a plain function: JAX would take a network's method for an argument that holds its weights.
    """
    tokens = targets.size
    size = min(tokens, max(_LEAST_CHUNK, -(-tokens // _CHUNKS)))
    places = jnp.nonzero(trained.ravel(), size=-(-tokens // size) * size, fill_value=tokens)[0].reshape(-1, size)
    chunks = -(-jnp.sum(trained) // size)
    return _in_chunks(score, hidden.reshape(tokens, -1), head, targets.ravel(), places, chunks).reshape(targets.shape)


# A loop whose length depends on the data has no automatic gradient.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _in_chunks(score: Score, hidden: Array, head: Array, targets: Array, places: Array, chunks: Array) -> Array:
    def add(chunk: Array, losses: Array) -> Array:
        at = places[chunk]
        return losses.at[at].set(score(_taken(hidden, at), head, _taken(targets, at)), mode="drop")

    return jax.lax.fori_loop(0, chunks, add, jnp.zeros(len(hidden), jnp.float32))


def _in_chunks_backward(score: Score, kept: tuple[Array, ...], of_losses: Array) -> tuple[Array | None, ...]:
    hidden, head, targets, places, chunks = kept

    def add(chunk: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        at = places[chunk]
        pull_back = jax.vjp(lambda states, head: score(states, head, _taken(targets, at)), _taken(hidden, at), head)[1]
        of_states, of_head = pull_back(_taken(of_losses, at))
        return sums[0].at[at].set(of_states, mode="drop"), sums[1] + of_head

    of_hidden, of_head = jax.lax.fori_loop(0, chunks, add, (jnp.zeros_like(hidden), jnp.zeros(head.shape, jnp.float32)))
    return of_hidden, of_head.astype(head.dtype), None, None, None


_in_chunks.defvjp(lambda score, *arrays: (_in_chunks(score, *arrays), arrays), _in_chunks_backward)


def _taken(values: Array, places: Array) -> Array:
    return jnp.take(values, places, axis=0, mode="fill", fill_value=0)


def _plain(hidden: Array, head: Array, targets: Array) -> tuple[Array, Array]:
    """Each token's cross-entropy and log-sum-exp, with all logits in memory."""
    normalizer = jax.nn.logsumexp(jnp.matmul(hidden, head, preferred_element_type=jnp.float32), axis=-1)
    # Picking the targets from the logits instead would cost the backward pass another array of their size.
    return normalizer - jnp.sum(hidden.astype(jnp.float32) * head.T[targets], axis=-1), normalizer


def _fused(hidden: Array, head: Array, targets: Array) -> tuple[Array, Array]:
    """Like `_plain`, by Levanter's kernel, which holds the logits of one block of the vocabulary at a time.

    Levanter's front end to this kernel would time candidates on a GPU while tracing, which preflight cannot repeat.
    """
    rows, vocab_size = len(hidden), head.shape[1]
    # With only one block, the kernel would fall back to other code, and small tests would miss what large runs use.
    blocks = BlockSizes(b_block_size=min(rows, 2 * LOSS_BLOCK), v_block_size=min(-(-vocab_size // 2), LOSS_BLOCK))
    return linear_softmax_cross_entropy_loss_xla(hidden, targets, head, block_sizes=blocks, fast_backward=True)[:2]


@jax.custom_vjp
def _whole(hidden: Array, head: Array, targets: Array) -> tuple[Array, Array]:
    """Like `_plain`, for a GPU with room for all logits.

    They are kept, and the backward pass is in the compute type.
    """
    return _whole_forward(hidden, head, targets)[0]


def _whole_forward(hidden: Array, head: Array, targets: Array) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
    logits = jnp.matmul(hidden, head, preferred_element_type=jnp.float32)
    normalizer = jax.nn.logsumexp(logits, axis=-1)
    cross_entropy = normalizer - jnp.take_along_axis(logits, targets[:, None], axis=-1)[:, 0]
    return (cross_entropy, normalizer), (hidden, head, targets, logits, normalizer)


def _whole_backward(kept: tuple[Array, ...], gradients: tuple[Array, Array]) -> tuple[Array, Array, None]:
    (hidden, head, targets, logits, normalizer), (of_cross_entropy, of_normalizer) = kept, gradients
    shares = jnp.exp(logits - normalizer[:, None]) * (of_cross_entropy + of_normalizer)[:, None]
    is_target = targets[:, None] == jnp.arange(head.shape[1])
    of_logits = (shares - jnp.where(is_target, of_cross_entropy[:, None], 0)).astype(hidden.dtype)
    return of_logits @ head.T, hidden.T @ of_logits, None


_whole.defvjp(_whole_forward, _whole_backward)
