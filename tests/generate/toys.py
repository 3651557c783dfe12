"""Small models that write bytes."""

import jax
import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from marin.generate.text_model import TextModel
from marin.model import LevanterModel
from marin.model.levanter.network import weight_specs
from marin.model.network import create_network
from marin.model.sharding import build_mesh, parameter_specs
from tests.model.toys import scrambled

BOS, EOS, VOCABULARY = 0, 1, 264  # the last rows have no token


def byte_tokenizer():
    pieces = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return tokenizer


def text_model(shape, kernels=None, seed=0):
    """A model whose every weight is random and large enough to show."""
    mesh, rng = build_mesh(shape), np.random.default_rng(seed)
    with jax.set_mesh(mesh):
        if isinstance(shape, LevanterModel):
            blank = jax.eval_shape(lambda key: create_network(shape, key, kernels), jax.random.key(0))
            weights = {
                name: np.float32(rng.normal("norm" in name or "act_fn" in name, 0.3, array.shape))
                for name, array in blank.weights.items()
            }
            network = type(blank)(jax.device_put(weights, weight_specs(shape)), shape, blank.kernels)
        else:
            network = scrambled(shape, kernels, seed)
            network = jax.device_put(network, parameter_specs(network))
    return TextModel(network, mesh, byte_tokenizer(), BOS, EOS)


def random_ids(length):
    return [BOS, *np.random.default_rng([length, 0]).integers(2, 258, length - 1).tolist()]


def gap_to_a_full_pass(model, completion):
    """The largest difference from a full pass in the log-probabilities that a completion lists."""
    request = completion.request
    expected = np.asarray(jax.nn.log_softmax(model.logits([*request.prompt, *completion.ids][:-1])))
    tops = [*completion.prompt_top, *completion.top]
    chosen = [*completion.prompt_logprobs, *completion.logprobs]
    tokens = [*request.prompt, *completion.ids][-len(chosen) :]
    rows = zip(expected[-len(chosen) :], tops, tokens, chosen, strict=True)
    return max(abs(row[token] - value) for row, top, *own in rows for token, value in [*top, own])
