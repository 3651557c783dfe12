"""Small models and batches."""

import functools
from dataclasses import dataclass

import jax
import numpy as np

from marin.model import Objective, Output, Part, Router, Weight, recipe_shape
from marin.model.losses import with_objective
from marin.model.parameters import list_parameters, map_parameters
from marin.model.transformer import Transformer

# These tests spend their time compiling, not running.
jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def toy_shape(**overrides):
    sizes = {"layers": 2, "head_size": 8, "heads": 4, "local_kv_heads": 2, "experts": 6, "experts_per_token": 2}
    sizes |= {"expert_width": 12, "shared_width": 20, "vocab_size": 40, "context": 12, "window": 4, "gate_rank": 4}
    return recipe_shape(16, **sizes | overrides)


@dataclass(frozen=True)
class Pooling(Part):
    """An attention with two query heads to a key head, and a window."""

    def weights(self, shape):
        return {"inwards": Weight((shape.width, 2 * shape.width)), "gain": Weight((), group="adam", fill=2, active=0)}

    def forward_flops(self, shape, index):
        return 4 * shape.width**2 + 4 * shape.width * 5

    def __call__(self, weights, x, layer):
        heads = (x @ weights["inwards"]).reshape(*x.shape[:2], 8, -1)
        queries, keys = (layer.rotate(layer.normalize(some)) for some in (heads[:, :, :4], heads[:, :, 4:6]))
        return weights["gain"] * layer.attend(queries, keys, heads[:, :, 6:], window=5).reshape(x.shape)


@dataclass(frozen=True)
class Mixing(Part):
    """A feed-forward block with a weight of each kind, one of them with a longer side that no mesh divides."""

    def weights(self, shape):
        return {
            "router": Weight((shape.width, 2), group="adam"),
            "experts": Weight((2, shape.width, 19), active=0.5),
            "down": Weight((19, shape.width), group="adamh"),
            "offset": Weight((shape.width,), group="adam", fill=0, active=0),
        }

    def forward_flops(self, shape, index):
        return 2 * shape.width * 40 + index

    def __call__(self, weights, x, layer):
        hidden = jax.numpy.einsum("bpw,ewh,bpe->bph", x, weights["experts"], jax.nn.softmax(x @ weights["router"]))
        return jax.nn.gelu(hidden) @ weights["down"] / (1 + layer.index) + weights["offset"]


@dataclass(frozen=True)
class Tilted(Router):
    """A router with a weight, a loss term for each sequence, and a figure that tells the layers apart."""

    def weights(self, shape):
        return {"tilt": Weight((shape.width, shape.experts))}

    def __call__(self, weights, x, scores, layer):
        shares = jax.nn.softmax(scores + x @ weights["tilt"])
        chosen = layer.best_experts(shares)
        gates = jax.numpy.take_along_axis(shares, chosen, axis=-1)
        return Output((chosen, gates), loss=(shares.mean(axis=1) ** 2).sum(axis=-1), figures={"index": layer.index})


@dataclass(frozen=True)
class SecondToken(Objective):
    def weights(self, shape):
        return {"further": Weight((shape.width, shape.width))}

    def forward_flops(self, shape):
        return 2 * shape.width * (shape.width + shape.vocab_size)

    def __call__(self, weights, states, head):
        targets, counts = head.ahead(2)
        return head.next_token_loss + counts * head.loss(states @ weights["further"], targets)


def scrambled(config, kernels=None, seed=0, objective=None):
    """A model whose gains, gates, filters and bias are random too, so that each of them shows in the result."""
    rng = np.random.default_rng(seed)

    def fill(parameter, leaf):
        return np.float32(rng.normal(parameter.name.endswith("gain"), 0.3, leaf.shape))

    def create(key):
        return with_objective(Transformer.create(config, key, kernels), objective, config, key)

    return map_parameters(fill, jax.eval_shape(create, jax.random.key(0)))


def by_name(model):
    return {parameter.name: np.asarray(leaf, np.float64) for parameter, leaf in list_parameters(model).items()}


def toy_batch(config, rows=2):
    """Tokens, segments, targets and weights. Each row has a long document, one of two tokens, and a third."""
    rng = np.random.default_rng(1)
    tokens, targets = rng.integers(config.vocab_size, size=(2, rows, config.context), dtype=np.int32)
    first_ends = config.context // 2 + np.arange(rows)[:, None] % 3
    segments = np.int32(np.digitize(np.arange(config.context) - first_ends, [0, 2]))
    return tokens, segments, targets, np.float32(rng.integers(3, size=tokens.shape))


def loss_and_gradients(model, batch):
    (loss, totals), gradients = jax.value_and_grad(lambda model: model.loss(*batch), has_aux=True)(model)
    return loss, totals, gradients
