"""A network with its tokenizer: text in, text out."""

import dataclasses
import zlib
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec
from numpy.typing import NDArray
from tokenizers import Tokenizer
from upath import UPath

from marin.data.tokens.special import plain_tokenizer
from marin.errors import MarinError
from marin.generate.cached import Weights
from marin.generate.full_passes import all_logits, on_devices, padded, row_width
from marin.generate.requests import Completion, Request, check_prompt, check_sampling
from marin.generate.sampler import Sampler, checked_ids
from marin.model.network import Network
from marin.model.sharding import place


class TextModel:
    """A loaded model that continues text, as `load_export` returns it.

    `tokenizer` is a `tokenizers.Tokenizer`, and `network` is the model in JAX. `end_ids` are further tokens that end a
    text, such as the end of a turn, and `folder` holds the tokenizer's files.
    """

    def __init__(
        self,
        network: Network,
        mesh: Mesh,
        tokenizer: Tokenizer,
        bos_id: int,
        eos_id: int,
        *,
        end_ids: Collection[int] = (),
        folder: UPath | None = None,
    ) -> None:
        self.network, self.tokenizer, self.folder = network, tokenizer, folder
        self.context: int = network.shape.context
        self.bos_id, self.eos_id, self.end_ids = bos_id, eos_id, frozenset({eos_id, *end_ids})
        self._mesh, self._weights = mesh, Weights(network)
        tokenizer.encode_special_tokens = True  # as in training, a special token's spelling is plain text
        # Some vocabularies can still produce a special token from its spelling, which this copy cannot.
        self._plain = plain_tokenizer(tokenizer, (bos_id, eos_id))
        # A network may have more rows than its tokenizer has tokens.
        self._allowed = np.isin(np.arange(network.shape.vocab_size), [*tokenizer.get_vocab().values()])
        self._allowed[bos_id] = bos_id in self.end_ids

    def encode(self, text: str) -> list[int]:
        """The ids of a document that begins with `text`: the start marker, then the text's tokens."""
        check_prompt(text)
        return [self.bos_id, *self._plain.encode(text, add_special_tokens=False).ids]

    def logits(self, ids: Sequence[int]) -> NDArray[np.float32]:
        """The logits, as [position, vocabulary], for one sequence of up to `context` ids."""
        if len(shape := np.shape(ids)) != 1 or not 0 < shape[0] <= self.context:
            raise MarinError(f"The ids have shape {shape}. Give one sequence of 1 to {self.context} of them.")
        tokens = padded([checked_ids(ids, len(self._allowed))], self._mesh.size, row_width(len(ids), self.context))
        with jax.set_mesh(self._mesh):
            return np.asarray(_first_row(self.network, on_devices(tokens)))[: len(ids)]

    def generate(
        self,
        prompt: str,
        *,
        max_tokens: int = 48,
        temperature: float = 0.8,
        top_p: float = 0.95,
        top_k: int | None = None,
        seed: int = 0,
        stop: Sequence[str] = (),
    ) -> str:
        """What follows `prompt`, up to the end of the document or the first of the `stop` texts."""
        choice: dict[str, Any] = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "seed": seed}
        return self.complete([prompt], max_tokens=max_tokens, stop=stop, slots=1, **choice)[0].text

    def complete(
        self,
        prompts: Sequence[str],
        *,
        max_tokens: int = 48,
        temperature: float = 0.8,
        top_p: float = 0.95,
        top_k: int | None = None,
        seed: int = 0,
        stop: Sequence[str] = (),
        top_logprobs: int = 0,
        prompt_logprobs: bool = False,
        slots: int | None = None,
    ) -> list[Completion]:
        """`generate` for many prompts, `slots` at a time, with the tokens and their log-probabilities."""
        if isinstance(prompts, str):
            raise MarinError("`complete` takes a list of prompts. For one, use `generate`.")
        choice: dict[str, Any] = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "seed": seed}
        listed = {"top_logprobs": top_logprobs, "prompt_logprobs": prompt_logprobs}
        requests = self.requests(prompts, max_tokens=max_tokens, stop=stop, **choice, **listed)
        return self.sampler_for(requests, slots).run(requests)

    def requests(self, prompts: Sequence[str], **settings: Any) -> list[Request]:
        """A request for each prompt, with a seed of its own that does not depend on the other prompts."""
        check_sampling(settings)
        requests, repeats = [], Counter[str]()
        for prompt in prompts:
            request = Request(self.encode(prompt), **settings)
            seed = settings["seed"], zlib.crc32(prompt.encode()), repeats[prompt]
            requests.append(dataclasses.replace(request, seed=seed))
            repeats[prompt] += 1
        return requests

    def sampler(self, slots: int | None = None, length: int | None = None, *, cached: bool = True) -> Sampler:
        """A sampler of `slots` sequences at once, over all devices. Its cache holds `length` tokens of each."""
        if self._weights.network is not self.network:
            self._weights = Weights(self.network)
        return Sampler(self._weights, self._mesh, self.tokenizer, self.end_ids, self._allowed, slots, length, cached)

    def sampler_for(self, requests: Sequence[Request], slots: int | None = None) -> Sampler:
        """A sampler whose cache is no larger than these requests need."""
        return self.sampler(slots, max((len(each.prompt) + each.max_tokens for each in requests), default=1))


@jax.jit
def _first_row(network: Network, tokens: Array) -> Array:
    return place(all_logits(network, tokens), PartitionSpec())[0]
