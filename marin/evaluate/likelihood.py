"""One model's log-likelihoods for a set's documents or a task's choices, computed on the ambient mesh."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from marin import Input
from marin.data.stored.shards import list_shards, read_stats
from marin.data.tasks.step import Prompt, read_prompts
from marin.data.tokens.encoder import Encoder
from marin.evaluate.estimates import CHOICE, DOCUMENT, POSITION
from marin.evaluate.windows import Window, choice_windows, document_windows, pack, shared_start
from marin.generate.text_model import TextModel
from marin.train.scoring import first_guesses, rows_per_call, target_losses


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

        for batch in pack(windows(), rows_per_call(self.context), self.context):
            losses = target_losses(self.model.network, batch.tokens, batch.segments, batch.targets)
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

    def choices(self, prompts: Input) -> np.ndarray:
        """A `CHOICE` row for each choice of each item of a task."""
        counts = [len(prompt.continuations) for prompt in read_prompts(prompts)]
        rows = np.zeros(sum(counts), CHOICE)
        is_cloze = max(counts) == 1

        def windows() -> Iterator[Window]:
            numbers = itertools.count()
            for item, prompt in enumerate(read_prompts(prompts)):
                right = prompt.answer, *prompt.also_right
                for choice, (tokens, first) in enumerate(self._tokenized(prompt)):
                    row, text = next(numbers), prompt.continuations[choice]
                    sizes, is_right = (prompt.length(choice), len(text.encode())), choice in right
                    rows[row] = item, 0, *sizes, is_right, is_cloze, len(tokens) > self.context + 1
                    yield from choice_windows(row, tokens, first, self.context)

        for batch in pack(windows(), rows_per_call(self.context), self.context):
            arrays = batch.tokens, batch.segments, batch.targets
            losses, guessed = (
                first_guesses(self.model.network, *arrays)
                if is_cloze
                else (target_losses(self.model.network, *arrays), None)
            )
            for window, place in batch.places:
                rows["nats"][window.row] += losses[place].sum()
                if guessed is not None:
                    rows["likeliest"][window.row] &= guessed[place].all()
            self.progress(batch.places[-1][0].row / len(rows))
        return rows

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
