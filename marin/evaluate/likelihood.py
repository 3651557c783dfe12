"""One model's log-likelihoods for a set's documents or a task's choices, computed on the ambient mesh."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import jax
import numpy as np

from marin import Input
from marin.basics.machine import free_memory
from marin.data.stored.shards import list_shards, read_stats
from marin.data.tasks.step import Prompt, read_prompts
from marin.data.tokens.encoder import Encoder
from marin.evaluate.estimates import CHOICE, DOCUMENT, POSITION
from marin.evaluate.windows import Fork, Window, choice_windows, document_windows, pack, shared_start
from marin.generate.sampler import Sampler
from marin.generate.text_model import TextModel
from marin.train.core.devices import on_any_rank
from marin.train.core.scoring import first_guesses, losses_of_each, rows_per_call, target_losses
from marin.train.sizing.start import real_usable_bytes

_ITEMS_AT_ONCE = 2048  # whose tokens are in memory
_CACHED_TOKENS, _MOST_SLOTS = 16_384, 64  # on a device, unless the choices of one item need more
_MEMORY_SHARE = 0.8  # of what is free. The rest is for a call's activations and logits


@dataclass(frozen=True)
class Scorer:
    """Scores sets with one model.

    `progress` is called with the share of a set that is done. Every rank makes the same batches, and gets all the
    results.
    """

    model: TextModel
    encoder: Encoder
    context: int
    progress: Callable[[float], None]

    def documents(self, text: Input) -> tuple[np.ndarray, np.ndarray]:
        """A `DOCUMENT` row for each document of a text, and a `POSITION` row for each place in the context.

        Only one shard's tokens are in memory at a time.
        """
        positions = np.zeros(self.context, POSITION)
        rows = np.zeros(read_stats(text)["documents"], DOCUMENT)
        nats, end_nats, tokens = rows["nats"], rows["end_nats"], rows["tokens"]
        size, finished = read_stats(text)["bytes"], 0.0

        def windows() -> Iterator[Window]:
            first = 0
            for shard in list_shards(text):
                documents, _ = self.encoder.encode(shard)
                tokens[first : first + len(documents)] = np.diff(documents.offsets) - 2
                rows["bytes"][first : first + len(documents)] = documents.bytes
                for index in range(len(documents)):
                    yield from document_windows(first + index, documents[index], self.context)
                first += len(documents)

        batches, ahead = itertools.tee(pack(windows(), rows_per_call(self.context), self.context))
        scored = losses_of_each(self.model.network, ((each.tokens, each.segments, each.targets) for each in ahead))
        for batch, losses in zip(batches, scored, strict=True):
            for window, place in batch.places:
                found = losses[place]
                if window.is_last:
                    end_nats[window.row], found = found[-1], found[:-1]
                nats[window.row] += found.sum()
                positions["nats"][: len(found)] += found
                positions["tokens"][: len(found)] += 1
                finished += window.scored * rows["bytes"][window.row] / (tokens[window.row] + 1)
            self.progress(min(finished / size, 1))
        return rows, positions

    def choices(self, prompts: Input, *, share: bool = True) -> np.ndarray:
        """A `CHOICE` row for each choice of each item of a task. Without `share` each choice reads its prompt anew."""
        counts = [len(prompt.continuations) for prompt in read_prompts(prompts)]
        rows, numbers = np.zeros(sum(counts), CHOICE), itertools.count()
        is_cloze, done = max(counts) == 1, 0
        may_share = share and not is_cloze and self.model.sampler().has_cache
        for some in itertools.batched(enumerate(read_prompts(prompts)), _ITEMS_AT_ONCE):
            tokenized: list[dict[int, tuple[np.ndarray, int]]] = []  # each item's choices, by their rows
            for item, prompt in some:
                choices, right = self._tokenized(prompt), (prompt.answer, *prompt.also_right)
                tokenized.append(dict(zip(itertools.islice(numbers, len(choices)), choices, strict=True)))
                for choice, (row, (tokens, _)) in enumerate(tokenized[-1].items()):
                    sizes = prompt.length(choice), len(prompt.continuations[choice].encode())
                    rows[row] = item, 0, *sizes, choice in right, is_cloze, len(tokens) > self.context + 1
            # Where an item does not fit, each choice keeps as much of the prompt as it can, so they share none.
            forks = [Fork.of(item) for item in tokenized if may_share and not rows["truncated"][list(item)].any()]
            sampler = self._sampler_for(forks) if forks else None
            shared = {branch.row for fork in forks for branch in fork.branches} if sampler else set()
            apart = (each for item in tokenized for each in item.items() if each[0] not in shared)
            windows = (window for row, choice in apart for window in choice_windows(row, *choice, self.context))
            finished = self._score_windows(windows, rows, is_cloze)
            for count in itertools.chain(self._score_forks(forks, sampler, rows) if sampler else (), finished):
                done += count
                self.progress(done / len(rows))
        return rows

    def _sampler_for(self, forks: list[Fork]) -> Sampler | None:
        """A sampler with room for these, or None if its cache and its copy of the weights might not fit in memory."""
        length = max(len(fork.prefix) + len(branch.tokens) - 1 for fork in forks for branch in fork.branches)
        length = min(1 << (length - 1).bit_length(), self.context)
        fewest = max(len(fork.branches) for fork in forks)  # the branches of one prefix must share a device
        shape, devices = self.model.network.shape, jax.sharding.get_mesh().size
        weights = sum(array.addressable_shards[0].data.nbytes for array in jax.tree.leaves(self.model.network))
        slot = 4 * 2 * shape.layers * shape.width * length  # at most, with every head's keys and values in float32
        on_cpu = jax.default_backend() == "cpu"
        room = _MEMORY_SHARE * (free_memory() / jax.local_device_count() if on_cpu else real_usable_bytes() - weights)
        for slots in (max(fewest, min(_MOST_SLOTS, _CACHED_TOKENS // length)), fewest):
            if not any(on_any_rank(weights + slots * slot > room)):
                return self.model.sampler(slots * devices, length)
        print("There is too little memory for a cache, so each choice reads its prompt anew.")
        return None

    def _score_forks(self, forks: list[Fork], sampler: Sampler, rows: np.ndarray) -> Iterator[int]:
        """Add their losses to `rows`, reading each prefix once. Yields how many more choices are done."""
        items = ((fork.prefix.tolist(), [branch.tokens.tolist() for branch in fork.branches]) for fork in forks)
        for fork, scores in zip(forks, sampler.score(items), strict=True):
            for branch, score in zip(fork.branches, scores, strict=True):
                rows["nats"][branch.row] -= branch.sign * score.logprob
            yield len({branch.row for branch in fork.branches})

    def _score_windows(self, windows: Iterable[Window], rows: np.ndarray, is_cloze: bool) -> Iterator[int]:
        """Add their losses to `rows`. Yields how many more choices are done."""
        for batch in pack(windows, rows_per_call(self.context), self.context):
            arrays = self.model.network, batch.tokens, batch.segments, batch.targets
            losses, guessed = first_guesses(*arrays) if is_cloze else (target_losses(*arrays), None)
            for window, place in batch.places:
                rows["nats"][window.row] += losses[place].sum()
                if guessed is not None:
                    rows["likeliest"][window.row] &= guessed[place].all()
            yield sum(window.is_last for window, _ in batch.places)

    def _tokenized(self, prompt: Prompt) -> list[tuple[np.ndarray, int]]:
        """Each choice's tokens, and the first that is scored.

        A choice is tokenized together with its prompt, as the model would meet them in a document. A token may then
        span the boundary, so scoring starts where any choice's tokens first differ from the prompt's. Spaces at
        the prompt's end count as the choice's, as in lm-evaluation-harness.
        """
        pairs = list(zip(prompt.openings, prompt.continuations, strict=True))
        wholes = self.encoder.encode_texts([prompt.shared + opening + rest for opening, rest in pairs])
        openings = list(dict.fromkeys(prompt.openings))
        firsts = {}
        for opening, alone in zip(
            openings, self.encoder.encode_texts([(prompt.shared + o).rstrip() for o in openings]), strict=True
        ):
            rivals = [whole[:-1] for whole, own in zip(wholes, prompt.openings, strict=True) if own == opening]
            firsts[opening] = max(1, shared_start([alone, *rivals]))
        return [(whole, firsts[opening]) for whole, opening in zip(wholes, prompt.openings, strict=True)]
