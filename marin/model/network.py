"""Either kind of network. Both have `shape`, `kernels`, `loss`, `rebalanced`, `token_losses` and `logits`."""

import jax
from jax import Array

from marin.model.kernels import Kernels
from marin.model.levanter.declared import AnyModel, LevanterModel
from marin.model.levanter.network import LevanterNetwork
from marin.model.sharding import cast_matrices
from marin.model.transformer import Transformer

type Network = Transformer | LevanterNetwork


def create_network(model: AnyModel, key: Array, kernels: Kernels | None = None) -> Network:
    if isinstance(model, LevanterModel):
        return LevanterNetwork.create(model, key, kernels)
    return Transformer.create(model, key, kernels)


def frozen(network: Network) -> Network:
    """A network that will not be trained, with the same results. What each pass would cast is kept in that type."""
    dtype = network.kernels.compute_dtype
    if isinstance(network, LevanterNetwork):
        return jax.tree.map(lambda weights: weights.astype(dtype), network)
    return cast_matrices(network, dtype)
