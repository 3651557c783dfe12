"""A network with its tokenizer: text in, text out. Each token takes a whole forward pass, as there is no cache."""

from __future__ import annotations

import math
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray
from tokenizers import Tokenizer

from marin.data.tokens.special import plain_tokenizer
from marin.errors import MarinError
from marin.evaluate.config import Sample, Sampling, check_prompt
from marin.model.network import Network
from marin.model.sharding import BATCH, place, rows_over

_TOKENS_PER_DEVICE = 2048  # in one call, unless a single row is longer
_NARROWEST_ROW = {"cpu": 32}
_FLASH_BLOCK = 128


@dataclass
class _Draft:
    prompt: str
    ids: list[int]
    start: int  # where the completion begins in `ids`
    rng: np.random.Generator
    ended: bool = False


class TextModel:
    """A loaded model that continues text, as `load_export` returns it.

    `tokenizer` is a `tokenizers.Tokenizer`, and `network` is the model in JAX.
    """

    def __init__(self, network: Network, mesh: Mesh, tokenizer: Tokenizer, bos_id: int, eos_id: int) -> None:
        self.network, self.tokenizer = network, tokenizer
        self.context: int = network.shape.context
        self._mesh, self._bos_id, self._eos_id = mesh, bos_id, eos_id
        tokenizer.encode_special_tokens = True  # as in training, a special token's spelling is plain text
        # Some vocabularies can still produce a special token from its spelling, which this copy cannot.
        self._plain = plain_tokenizer(tokenizer, (bos_id, eos_id))
        # A network may have more rows than its tokenizer has tokens.
        self._allowed = np.isin(np.arange(network.shape.vocab_size), [*tokenizer.get_vocab().values()])
        self._allowed[bos_id] = bos_id == eos_id

    def encode(self, text: str) -> list[int]:
        """The ids of a document that begins with `text`: the start marker, then the text's tokens."""
        check_prompt(text)
        return [self._bos_id, *self._plain.encode(text, add_special_tokens=False).ids]

    def logits(self, ids: Sequence[int]) -> NDArray[np.float32]:
        """The logits, as [position, vocabulary], for one sequence of up to `context` ids."""
        given, size = np.asarray(ids), len(self._allowed)
        if given.ndim != 1 or not 0 < len(given) <= self.context:
            raise MarinError(f"The ids have shape {given.shape}. Give one sequence of 1 to {self.context} of them.")
        if given.dtype.kind not in "iu" or given.min() < 0 or given.max() >= size:
            raise MarinError(f"Ids are whole numbers from 0 to {size - 1}. `encode` makes them from text.")
        with jax.set_mesh(self._mesh):
            tokens = self._rows([given.tolist()], self._width(len(given)))
            return np.asarray(_first_row(self.network, tokens))[: len(given)]

    def generate(
        self,
        prompt: str,
        *,
        max_tokens: int = Sampling.max_tokens,
        temperature: float = Sampling.temperature,
        top_p: float = Sampling.top_p,
        top_k: int | None = None,
        seed: int = 0,
    ) -> str:
        """What follows `prompt`, up to the end of the document."""
        sampling = Sampling(max_tokens=max_tokens, temperature=temperature, top_p=top_p, top_k=top_k, seed=seed)
        latest = ""
        for samples in continuations(self, [prompt], sampling):
            latest = samples[0].completion
        return latest

    def _width(self, length: int) -> int:
        """The width to pad a row to. There are only a few, since each is compiled."""
        narrowest = _NARROWEST_ROW.get(jax.default_backend(), _FLASH_BLOCK)
        return min(self.context, max(narrowest, 1 << (length - 1).bit_length()))

    def _rows(self, sequences: Sequence[Sequence[int]], width: int) -> Array:
        """The sequences as an array with a row for every device. The padding is on the right, where it is not seen."""
        tokens = np.zeros((math.ceil(len(sequences) / self._mesh.size) * self._mesh.size, width), np.int32)
        for row, ids in zip(tokens, sequences, strict=False):
            row[: len(ids)] = ids
        return self._on_mesh(tokens)

    def _on_mesh(self, rows: NDArray[np.int32]) -> Array:
        return jax.make_array_from_callback(rows.shape, NamedSharding(self._mesh, rows_over(*BATCH)), rows.__getitem__)

    def _next_logits(self, sequences: Sequence[Sequence[int]], width: int) -> NDArray[np.float32]:
        """The logits of each sequence's next token, given its last `width` tokens. Every rank gets them all."""
        windows = [ids[-width:] for ids in sequences]
        with jax.set_mesh(self._mesh):
            last = self._rows([[len(window) - 1] for window in windows], 1)
            logits = np.asarray(_logits_at(self.network, self._rows(windows, width), last, len(windows)))
        if np.isnan(logits).any() or np.isposinf(logits).any():
            raise MarinError("The model's logits are not finite, so its weights are damaged or its run diverged.")
        return np.where(self._allowed, logits, -np.inf)

    def _sample_of(self, draft: _Draft) -> Sample:
        # Some tokenizers drop the space before a first word, so the completion is decoded after the prompt's end.
        first = max(1, draft.start - 8)
        lead, text = (self.tokenizer.decode(draft.ids[first:end], False) for end in (draft.start, None))
        completion = text[len(lead) :]
        # A character may still lack its last bytes.
        return Sample(draft.prompt, completion if draft.ended else completion.rstrip("\ufffd"), draft.ended)


def continuations(model: TextModel, prompts: Sequence[str], sampling: Sampling) -> Iterator[list[Sample]]:
    """Yields all the samples after each new token. A sample depends on the seed, and not on the other prompts."""
    drafts, repeats = [], Counter[str]()
    for prompt in prompts:
        ids = model.encode(prompt)
        rng = np.random.default_rng([sampling.seed, zlib.crc32(prompt.encode()), repeats[prompt]])
        drafts.append(_Draft(prompt, ids, len(ids), rng))
        repeats[prompt] += 1
    width = model._width(max(draft.start for draft in drafts) + sampling.max_tokens - 1)
    batch = min(len(drafts), model._mesh.size * max(1, _TOKENS_PER_DEVICE // width))
    for _ in range(sampling.max_tokens):
        open_drafts = [draft for draft in drafts if not draft.ended]
        if not open_drafts:
            return
        for first in range(0, len(open_drafts), batch):
            group = open_drafts[first : first + batch]
            sequences = [draft.ids for draft in group] + [[0]] * (batch - len(group))  # one shape, so one compilation
            for draft, logits in zip(group, model._next_logits(sequences, width), strict=False):
                token = choose(logits, sampling, draft.rng)
                draft.ended = token == model._eos_id
                if not draft.ended:
                    draft.ids.append(token)
        yield [model._sample_of(draft) for draft in drafts]


def choose(logits: NDArray[Any], sampling: Sampling, rng: np.random.Generator) -> int:
    """Draw the next token."""
    if sampling.temperature == 0:
        return int(logits.argmax())
    likeliest = np.argsort(-logits, kind="stable")[: sampling.top_k]
    with np.errstate(over="ignore"):  # at a temperature near 0
        weights = np.exp((logits[likeliest].astype(np.float64) - logits.max()) / sampling.temperature)
    cumulative = weights.cumsum()
    kept = np.searchsorted(cumulative, sampling.top_p * cumulative[-1])
    return int(likeliest[np.searchsorted(cumulative, rng.random() * cumulative[kept])])


@jax.jit
def _first_row(network: Network, tokens: Array) -> Array:
    return place(network.logits(tokens, jnp.zeros_like(tokens)), PartitionSpec())[0]


@jax.jit(static_argnames="rows")
def _logits_at(network: Network, tokens: Array, positions: Array, rows: int) -> Array:
    wanted = jnp.arange(tokens.shape[1]) == positions
    logits = jnp.where(wanted[..., None], network.logits(tokens, jnp.zeros_like(tokens)), 0).sum(axis=1)
    return place(logits, PartitionSpec())[:rows]
