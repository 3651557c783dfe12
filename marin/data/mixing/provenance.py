"""From a training sequence back to the documents that it was cut from."""

from collections.abc import Iterable, Iterator

import numpy as np
from tokenizers import Tokenizer
from upath import UPath

from marin import Input
from marin.data.mixing.sequences import Sequences
from marin.data.selection import topic_and_quality
from marin.data.stored.shards import Json
from marin.data.stored.token_cache import open_tokens, read_offsets
from marin.data.tokens.tokenizer import load_tokenizer


def trace_sequences(sequences: Sequences, indices: Iterable[int], tokenizer: Input) -> Iterator[Json]:
    """For each sequence: its `source`, `topic`, `quality` and `documents`.

    A document has its whole `text`, the `excerpt` that lies in the sequence, and the `tokens` of that excerpt.
    """
    decoder = load_tokenizer(tokenizer)
    for index in indices:
        (source, cell), ranges = sequences.origin(index)
        topic, quality = topic_and_quality(cell)
        documents = [document for cache, first, end in ranges for document in _documents(cache, first, end, decoder)]
        yield {"sequence": index, "source": source, "topic": topic, "quality": quality, "documents": documents}


def _documents(cache: UPath, first: int, end: int, decoder: Tokenizer) -> Iterator[Json]:
    offsets, tokens = read_offsets(cache), open_tokens(cache).result()
    for row in range(np.searchsorted(offsets, first, "right") - 1, np.searchsorted(offsets, end)):
        start, stop = offsets[row : row + 2].tolist()
        ids = tokens[start:stop].read().result().tolist()
        text_ids = ids[max(first - start, 1) : min(end, stop - 1) - start]  # without BOS and EOS
        yield {
            "text": decoder.decode(ids[1:-1], skip_special_tokens=False),
            "excerpt": decoder.decode(text_ids, skip_special_tokens=False),
            "tokens": ids[max(first - start, 0) : end - start],
        }
