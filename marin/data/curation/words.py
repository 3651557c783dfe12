"""The words of many documents at once, as 64-bit hashes. Letter case, punctuation and spacing do not count."""

from dataclasses import dataclass

import numpy as np

from marin.data.stored.arrays import offsets_of, scramble

_IS_LETTER = bytes(chr(byte).isalnum() or byte >= 0x80 for byte in range(256))
_LOW_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Words:
    """Document i has the words `hashes[offsets[i]:offsets[i + 1]]`, which lie in `text` at `starts` to `ends`."""

    text: bytes
    starts: np.ndarray
    ends: np.ndarray
    hashes: np.ndarray
    offsets: np.ndarray

    @property
    def counts(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def documents(self) -> np.ndarray:
        """The document of each word."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def ngrams(self, n: int) -> tuple[np.ndarray, np.ndarray]:
        """The hash of every run of `n` words within a document, and the index of the run's first word."""
        count = max(len(self.hashes) - n + 1, 0)
        hashes = self.hashes[:count].copy()
        for shift in range(1, n):
            hashes *= _GOLDEN
            hashes += self.hashes[shift : shift + count]
        documents = self.documents
        first = np.flatnonzero(documents[:count] == documents[n - 1 : n - 1 + count])
        return hashes[first], first

    def runs(self, first: np.ndarray, longest: int) -> np.ndarray:
        """[length - 1, start]: as `ngrams`, the hashes of the runs from each word of `first`, wherever they end."""
        hashes = self.hashes[np.minimum(first + np.arange(longest)[:, None], len(self.hashes) - 1)]
        for row in range(1, longest):
            hashes[row] += hashes[row - 1] * _GOLDEN
        return hashes


def split_words(texts: list[bytes]) -> Words:
    lowered = [text.lower() if text.isascii() else text.decode().lower().encode() for text in texts]
    # The padding lets every word be read as whole 8-byte numbers.
    text = b" ".join([b"", *lowered, b" " * 8])
    starts, ends = _boundaries(text)
    eight_bytes = np.ndarray(len(text) - 7, "<u8", text, strides=(1,))
    lengths = ends - starts
    hashes = scramble(eight_bytes[starts] & _LOW_BYTES[np.minimum(lengths, 8)])
    long = np.flatnonzero(lengths > 8)
    for position in ((starts[long] + ends[long]) // 2 - 4, ends[long] - 8):
        hashes[long] = scramble(hashes[long] + eight_bytes[position] * _GOLDEN + lengths[long].astype(np.uint64))
    offsets = np.searchsorted(starts, offsets_of([len(document) + 1 for document in lowered]))
    return Words(text, starts, ends, hashes, offsets)


def _boundaries(text: bytes) -> tuple[np.ndarray, np.ndarray]:
    letter = np.frombuffer(text.translate(_IS_LETTER), np.bool_).copy()
    cut = np.empty(0, np.int64)
    if not text.isascii():
        data = np.frombuffer(text, np.uint8)
        leads = np.flatnonzero(data >= 0xC2)
        lead, second = data[leads], data[leads + 1]
        # By first byte: Latin-1 punctuation; U+2000 to U+2FFF (dashes, quotes, symbols); CJK punctuation.
        wide = (lead == 0xE2) | ((lead == 0xE3) & (second == 0x80)) | ((lead == 0xEF) & (second == 0xBC))
        letter[leads[lead == 0xC2, None] + np.arange(2)] = False
        letter[leads[wide, None] + np.arange(3)] = False
        # Chinese and Japanese have no spaces, so each of their characters is a word.
        cut = leads[(lead >= 0xE3) & (lead <= 0xE9) & ~wide]
    edges = np.flatnonzero(letter[1:] != letter[:-1]) + 1
    if len(cut):
        cut = np.union1d(cut, cut + 3)
        cut = cut[letter[cut] & letter[cut - 1]]
        edges = np.sort(np.concatenate([edges, cut, cut]))
    return edges[0::2], edges[1::2]
