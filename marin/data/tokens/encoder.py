"""Turning text into token ids.

There are two engines. `tokenizers` is the reference. gigatoken is many times faster, and is used for a shard only if
it gives the reference's ids on samples of that shard.
"""

import collections
import functools
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from unicodedata import normalize

import gigatoken
import numpy as np
from tokenizers import Tokenizer

from marin.data.stored.arrays import offsets_of
from marin.data.stored.documents import excerpt, read_batches
from marin.data.stored.shards import Shard, spread
from marin.data.stored.token_cache import TokenDocuments
from marin.data.tokens.special import Description, make_plain, special_spellings, spelling_of
from marin.data.tokens.tokenizer import TokenizerInfo
from marin.errors import MarinError

logger = logging.getLogger(__name__)

# The engines are compared on this much of each batch, and on as much again of its text outside ASCII, where they are
# likeliest to differ.
CHECKED_BYTES = 4000
_CHECKED_TOGETHER = 8  # batches. `tokenizers` is much faster on samples in a row, with its tables in the CPU's cache
_WATCHED_DOCUMENTS, _WATCHED_BYTES = 100, 400  # of each batch, and at each end of a document

# They are also compared on these characters and on the added tokens, which a sample of ordinary text might lack.
_RARE_TEXT = (
    "  It'S 1234567.89\t\r\n\n\x00 \x85\u2028\u00a0e\u0301 \ufb01 \u0130 \u6f22\u5b57 \U0001f642\u200d \ufeff\ufffd  "
)

type Encoded = tuple[np.ndarray, np.ndarray]  # all the ids, and each document's count of them
type Engine = Callable[[list[list[bytes]]], Iterator[Encoded]]  # encodes each of some batches


class EnginesDifferError(Exception):
    pass


@dataclass
class Spellings:
    """Counts the spellings of special tokens in a sample of documents. Rendered chat has them at a document's ends."""

    pattern: re.Pattern[bytes]
    documents: int = 0
    affected: int = 0
    found: collections.Counter[bytes] = field(default_factory=collections.Counter)

    def watch(self, texts: list[bytes]) -> None:
        for text in spread(texts, _WATCHED_DOCUMENTS):
            ends = text[:_WATCHED_BYTES] + text[max(_WATCHED_BYTES, len(text) - _WATCHED_BYTES) :]
            self.documents += 1
            if found := self.pattern.findall(ends):
                self.affected += 1
                self.found.update(found)


class Encoder:
    """Turns documents into token ids. With `special_tokens`, a special token's spelling becomes that token."""

    def __init__(self, saved: bytes, info: TokenizerInfo, special_tokens: bool = False) -> None:
        self._info, self._special_tokens = info, special_tokens
        description = json.loads(saved)
        self._markers = [spelling_of(description, number) for number in (info.bos_id, info.eos_id)]
        spellings = sorted({*special_spellings(description), *self._markers} - {""}, reverse=True)
        self._spellings = re.compile(b"|".join(re.escape(spelling.encode()) for spelling in spellings) or b"(?!)")
        added = [token["content"] for token in description["added_tokens"]]
        self._probes = [text.encode() for text in (_RARE_TEXT, *(f"a{spelling} b" for spelling in added))]

        changed = make_plain(description, self._markers, special_tokens=special_tokens)
        self._reference = Tokenizer.from_buffer(json.dumps(description).encode() if changed else saved)
        self._reference.encode_special_tokens = not special_tokens  # true means that they are encoded as text
        self._fast = _load_fast(description, special_tokens)

    def spellings(self) -> Spellings:
        """An empty count, for `encode` to fill."""
        return Spellings(self._spellings)

    def encode(self, shard: Shard, spellings: Spellings | None = None) -> tuple[TokenDocuments, str]:
        """The shard's tokens, and the engine that made them. If the engines differ at all, `tokenizers` makes them."""
        if self._fast:
            try:
                next(self._encode_fast([self._probes]))
                return self._encode_shard(shard, self._encode_fast, spellings), "gigatoken"
            except EnginesDifferError as error:
                logger.warning("Using `tokenizers` for %s: %s", shard.path, error)
        return self._encode_shard(shard, functools.partial(map, self._encode_reference), spellings), "tokenizers"

    def encode_texts(self, texts: list[str]) -> list[np.ndarray]:
        """Each text's tokens after a BOS, and with no EOS."""
        encoded = [text.encode() for text in texts]
        tokens, counts = self._mark(encoded, self._encode_reference(encoded))
        return [row[:-1] for row in np.split(tokens, offsets_of(counts)[1:-1])]

    def loses_text(self, shard: Shard) -> bool:
        """Whether a sample comes back changed from its tokens, by more than spaces at its ends or Unicode's forms."""
        texts = [text.decode() for batch in read_batches(shard, at_most=1) for text in _samples(batch.texts)]
        encodings = self._reference.encode_batch_fast(texts, add_special_tokens=False)
        back = self._reference.decode_batch([encoding.ids for encoding in encodings], skip_special_tokens=False)
        return any(normalize("NFC", a).strip() != normalize("NFC", b).strip() for a, b in zip(texts, back, strict=True))

    def _encode_shard(self, shard: Shard, engine: Engine, spellings: Spellings | None) -> TokenDocuments:
        marked = []
        for batches in itertools.batched(read_batches(shard), _CHECKED_TOGETHER):
            for batch, encoded in zip(batches, engine([batch.texts for batch in batches]), strict=True):
                marked.append((*self._mark(batch.texts, encoded), batch.sizes))
                if spellings:
                    spellings.watch(batch.texts)
        tokens, counts, sizes = map(np.concatenate, zip(*marked, strict=True))
        return TokenDocuments(tokens, offsets_of(counts), sizes)

    def _encode_reference(self, texts: list[bytes]) -> Encoded:
        encodings = self._reference.encode_batch_fast([text.decode() for text in texts], add_special_tokens=False)
        rows = [encoding.ids for encoding in encodings]
        return np.fromiter(itertools.chain.from_iterable(rows), np.int32), np.array(list(map(len, rows)), np.int64)

    def _encode_fast(self, batches: list[list[bytes]]) -> Iterator[Encoded]:
        assert self._fast is not None
        sampled = [list(_samples(texts)) for texts in batches]
        expected = [list(map(self._expected_ids, samples)) for samples in sampled]
        for texts, samples, rows in zip(batches, sampled, expected, strict=True):
            layout = self._fast.encode_batch(texts + samples, parallel=False).layout
            assert layout.content.data.itemsize == 4
            ids, offsets = layout.content.data.view(np.int32), layout.offsets.data[len(texts) :]
            if [ids[start:end].tolist() for start, end in itertools.pairwise(offsets)] != rows:
                raise EnginesDifferError("gigatoken gave other ids for a sample")
            yield ids[: offsets[0]], np.diff(layout.offsets.data[: len(texts) + 1])

    def _expected_ids(self, sample: bytes) -> list[int]:
        """A batch of one stays on this thread. Waking others would cost more than a sample does."""
        return self._reference.encode_batch_fast([sample.decode()], add_special_tokens=False)[0].ids

    def _mark(self, texts: list[bytes], encoded: Encoded) -> Encoded:
        """Put BOS and EOS around each document."""
        ids, counts = encoded
        if len(inside := np.flatnonzero((ids == self._info.bos_id) | (ids == self._info.eos_id))):
            if not self._special_tokens:
                raise self._reachable_marker(texts[np.searchsorted(offsets_of(counts), inside[0], "right") - 1])
            rows = [self._without_markers(row) for row in np.split(ids, offsets_of(counts)[1:-1])]
            ids, counts = np.concatenate(rows), np.array([len(row) for row in rows])
        offsets = offsets_of(counts + 2)
        tokens, is_text = np.empty(offsets[-1], np.int32), np.ones(offsets[-1], bool)
        is_text[offsets[:-1]] = is_text[offsets[1:] - 1] = False
        tokens[is_text], tokens[offsets[:-1]], tokens[offsets[1:] - 1] = ids, self._info.bos_id, self._info.eos_id
        return tokens, counts + 2

    def _without_markers(self, row: np.ndarray) -> np.ndarray:
        """Drop a BOS or EOS that a document spells at its own ends, so that it does not get a second one."""
        row = row[1:] if len(row) and row[0] == self._info.bos_id else row
        return row[:-1] if len(row) and row[-1] == self._info.eos_id else row

    def _reachable_marker(self, text: bytes) -> MarinError:
        """A marker that is a single character, or the unknown token, cannot be put out of reach."""
        return MarinError(
            f"The tokenizer turns ordinary text into {' or '.join(map(repr, self._markers))}, which mark "
            f"documents. Choose others as `bos_token` and `eos_token`. The document starts: {excerpt(text)[:80]!r}"
        )


def _samples(texts: list[bytes]) -> Iterator[bytes]:
    """Short pieces: the starts of the first texts, and of the last ones the place where they leave ASCII."""
    for candidates in (texts, (text for text in reversed(texts) if not text.isascii())):
        left = CHECKED_BYTES
        for text in candidates:
            outside_ascii = None if candidates is texts else re.search(rb"[\x80-\xff]", text)
            start = max(outside_ascii.start() - 50, 0) if outside_ascii else 0
            yield text[start : start + CHECKED_BYTES // 8].decode(errors="ignore").encode()
            left -= min(len(text), CHECKED_BYTES // 8)
            if left <= 0:
                break


def _load_fast(description: Description, special_tokens: bool) -> gigatoken.Tokenizer | None:
    if "merges" not in description["model"]:  # gigatoken has only BPE
        return None
    sought = [token for token in description["added_tokens"] if special_tokens or not token["special"]]
    plain = description | {"added_tokens": sought, "post_processor": None}
    try:
        return gigatoken.Tokenizer.from_json(json.dumps(plain))
    except Exception as error:  # it has no one exception for "unsupported"
        logger.warning("Using `tokenizers`, since gigatoken does not support this tokenizer: %s", error)
        return None


@functools.lru_cache(maxsize=2)
def load_encoder(saved: bytes, info: TokenizerInfo, special_tokens: bool = False) -> Encoder:
    """The encoder for a tokenizer. A worker's shards share it, since a large vocabulary takes a second to load."""
    return Encoder(saved, info, special_tokens)
