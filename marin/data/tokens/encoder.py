"""Text to token ids: gigatoken where it agrees with `tokenizers` on a sample, and `tokenizers` where it does not."""

import functools
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterator
from unicodedata import normalize

import gigatoken
import numpy as np
from tokenizers import Tokenizer

from marin.data.stored.arrays import offsets_of
from marin.data.stored.documents import excerpt, read_batches
from marin.data.stored.shards import Shard
from marin.data.stored.token_cache import TokenDocuments
from marin.data.tokens.tokenizer import TokenizerInfo
from marin.errors import MarinError

logger = logging.getLogger(__name__)

CHECKED_BYTES = 4000  # of each batch, and as much again of its text outside ASCII, where engines differ most

# Checked too, with the added tokens, since a sample of ordinary text might hold none of these.
_RARE_TEXT = (
    "  It'S 1234567.89\t\r\n\n\x00 \x85\u2028\u00a0e\u0301 \ufb01 \u0130 \u6f22\u5b57 \U0001f642\u200d \ufeff\ufffd  "
)

type Encoded = tuple[np.ndarray, np.ndarray]  # all the ids, and each document's count of them


class EnginesDifferError(Exception):
    pass


class Encoder:
    def __init__(self, description: bytes, info: TokenizerInfo) -> None:
        self._info = info
        self._reference = Tokenizer.from_buffer(description)
        self._reference.encode_special_tokens = True  # their spelling inside a document is plain text
        self._fast = _load_fast(description)
        added = self._reference.get_added_tokens_decoder().values()
        self._probes = [text.encode() for text in (_RARE_TEXT, *(f"a{token.content} b" for token in added))]

    def encode(self, shard: Shard) -> tuple[TokenDocuments, str]:
        """The shard's tokens, and the engine that made them. After one difference, the reference makes them all."""
        if self._fast:
            try:
                self._encode_fast(self._probes)
                return self._encode_shard(shard, self._encode_fast), "gigatoken"
            except EnginesDifferError as error:
                logger.warning("Using `tokenizers` for %s: %s", shard.path, error)
        return self._encode_shard(shard, self._encode_reference), "tokenizers"

    def encode_texts(self, texts: list[str]) -> list[np.ndarray]:
        """Each text's tokens after a BOS, and with no EOS."""
        encoded = [text.encode() for text in texts]
        tokens, counts = self._mark(encoded, self._encode_reference(encoded))
        return [row[:-1] for row in np.split(tokens, offsets_of(counts)[1:-1])]

    def loses_text(self, shard: Shard) -> bool:
        """Whether a sample comes back changed from its tokens, by more than spaces at its ends or Unicode's forms."""
        texts = [text.decode() for batch in read_batches(shard, at_most=1) for text in _samples(batch.texts)]
        back = self._reference.decode_batch([row[1:].tolist() for row in self.encode_texts(texts)], False)
        return any(normalize("NFC", a).strip() != normalize("NFC", b).strip() for a, b in zip(texts, back, strict=True))

    def _encode_shard(self, shard: Shard, engine: Callable[[list[bytes]], Encoded]) -> TokenDocuments:
        batches = [(*self._mark(batch.texts, engine(batch.texts)), batch.sizes) for batch in read_batches(shard)]
        tokens, counts, sizes = map(np.concatenate, zip(*batches, strict=True))
        return TokenDocuments(tokens, offsets_of(counts), sizes)

    def _encode_reference(self, texts: list[bytes]) -> Encoded:
        encodings = self._reference.encode_batch_fast([text.decode() for text in texts], add_special_tokens=False)
        rows = [encoding.ids for encoding in encodings]
        return np.fromiter(itertools.chain.from_iterable(rows), np.int32), np.array(list(map(len, rows)), np.int64)

    def _encode_fast(self, texts: list[bytes]) -> Encoded:
        assert self._fast is not None
        samples = list(_samples(texts))
        layout = self._fast.encode_batch(texts + samples, parallel=False).layout
        ids, offsets = layout.content.data.astype(np.int32), layout.offsets.data
        end, counts = offsets[len(texts)], np.diff(offsets)
        expected_ids, expected_counts = self._encode_reference(samples)
        if not (np.array_equal(ids[end:], expected_ids) and np.array_equal(counts[len(texts) :], expected_counts)):
            raise EnginesDifferError("gigatoken gave other ids for a sample")
        return ids[:end], counts[: len(texts)]

    def _mark(self, texts: list[bytes], encoded: Encoded) -> Encoded:
        """Put BOS and EOS around each document, and see that they occur nowhere else."""
        ids, counts = encoded
        if self._is_marker(ids).any():
            rows = np.split(ids, offsets_of(counts)[1:-1])
            rows = [self._respell(t) if self._is_marker(row).any() else row for t, row in zip(texts, rows, strict=True)]
            ids, counts = np.concatenate(rows), np.array([len(row) for row in rows])
        offsets = offsets_of(counts + 2)
        tokens, is_text = np.empty(offsets[-1], np.int32), np.ones(offsets[-1], bool)
        is_text[offsets[:-1]] = is_text[offsets[1:] - 1] = False
        tokens[is_text], tokens[offsets[:-1]], tokens[offsets[1:] - 1] = ids, self._info.bos_id, self._info.eos_id
        return tokens, counts + 2

    def _is_marker(self, ids: np.ndarray) -> np.ndarray:
        return (ids == self._info.bos_id) | (ids == self._info.eos_id)

    def _respell(self, text: bytes) -> np.ndarray:
        """Some vocabularies reach a marker from its spelling all the same. Cutting the spelling in two prevents it."""
        markers = [self._reference.id_to_token(number) for number in (self._info.bos_id, self._info.eos_id)]
        within = "|".join(f"(?<={re.escape(marker[0])})(?={re.escape(marker[1:])})" for marker in markers)
        ids, _ = self._encode_reference([piece.encode() for piece in re.split(within, text.decode(), flags=re.I)])
        if self._is_marker(ids).any():
            raise MarinError(
                f"The tokenizer turns ordinary text into {markers[0]!r} or {markers[1]!r}, which mark documents. "
                f"Choose others as `bos_token` and `eos_token`. The document starts: {excerpt(text)[:80]!r}"
            )
        return ids


def _samples(texts: list[bytes]) -> Iterator[bytes]:
    for candidates in (texts, (text for text in reversed(texts) if not text.isascii())):
        left = CHECKED_BYTES
        for text in candidates:
            outside_ascii = None if candidates is texts else re.search(rb"[\x80-\xff]", text)
            start = max(outside_ascii.start() - 50, 0) if outside_ascii else 0
            yield text[start : start + CHECKED_BYTES // 8].decode(errors="ignore").encode()
            left -= min(len(text), CHECKED_BYTES // 8)
            if left <= 0:
                break


def _load_fast(description: bytes) -> gigatoken.Tokenizer | None:
    plain = json.loads(description)
    plain["added_tokens"] = [token for token in plain["added_tokens"] if not token["special"]]
    plain["post_processor"] = None
    try:
        return gigatoken.Tokenizer.from_json(json.dumps(plain))
    except Exception as error:  # it has no one exception for "unsupported"
        logger.warning("Using `tokenizers`, since gigatoken does not support this tokenizer: %s", error)
        return None


@functools.lru_cache(maxsize=1)
def load_encoder(description: bytes, info: TokenizerInfo) -> Encoder:
    """A worker's shards share one encoder: a large vocabulary takes a second to load."""
    return Encoder(description, info)
