"""The words of many documents at once, as 64-bit hashes. Letter case, width, punctuation and spacing do not count.

A word is a run of letters and digits. In a script without spaces, each character with its marks stands in for a word,
so its n-grams are of characters. A Chinese or Japanese character says about as much as a word, and counts as one. A
letter of Thai and its neighbours says much less, and counts as half: there a "13-gram" has 26 letters.
"""

import functools
from dataclasses import dataclass

import numpy as np
import xxhash

from marin.data.curation.characters import Kind, folded, kinds_of, wide_characters
from marin.data.stored.arrays import offsets_of, scramble

_IS_LETTER = bytes(chr(byte).isalnum() or byte >= 0x80 for byte in range(256))
_LOW_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_GOLDEN_INVERSE = np.uint64(pow(int(_GOLDEN), -1, 2**64))
_HASHED_BYTES = 24  # of a word in ASCII: the first, middle and last eight


@dataclass(frozen=True)
class Words:
    """Document i has the words `hashes[offsets[i]:offsets[i + 1]]`, which lie in `text` at `starts` to `ends`.

    `text` holds the folded documents, and `sizes` the bytes of each. `halves` says which words count as half, if any.
    """

    text: bytes
    sizes: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    hashes: np.ndarray
    offsets: np.ndarray
    halves: np.ndarray | None

    @property
    def counts(self) -> np.ndarray:
        """The entries of `hashes` in each document."""
        return np.diff(self.offsets)

    @property
    def documents(self) -> np.ndarray:
        """The document of each word."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def length(self, first: np.ndarray, end: np.ndarray) -> np.ndarray:
        """How many whole words the entries from `first` up to `end` count as."""
        return end - first if self.halves is None else (self._reach[end] - self._reach[first]) // 2

    def end_of(self, first: np.ndarray, n: int | np.ndarray) -> np.ndarray:
        """Where the runs of `n` words from `first` end. That may be beyond their document, or the whole text."""
        return first + n if self.halves is None else np.searchsorted(self._reach, self._reach[first] + 2 * n)

    def hash_of(self, first: np.ndarray, end: np.ndarray) -> np.ndarray:
        """The hash of each run of words: a polynomial in their hashes, taken from running sums."""
        if not len(first):
            return np.empty(0, np.uint64)
        sums, powers = self._running_sums
        return (sums[end] - sums[first]) * powers[end]

    def ngrams(self, n: int) -> tuple[np.ndarray, np.ndarray]:
        """The hash of every run of `n` words within a document, and the index of the run's first word."""
        documents = self.documents
        if self.halves is not None:
            ends = self.end_of(np.arange(len(self.hashes)), n)
            first = np.flatnonzero(ends <= self.offsets[documents + 1])
            return self.hash_of(first, ends[first]), first
        # The same hashes as above, but faster where all runs have equally many entries.
        count = max(len(self.hashes) - n + 1, 0)
        hashes = self.hashes[:count].copy()
        for shift in range(1, n):
            hashes *= _GOLDEN
            hashes += self.hashes[shift : shift + count]
        first = np.flatnonzero(documents[:count] == documents[n - 1 : n - 1 + count])
        return hashes[first], first

    @functools.cached_property
    def _reach(self) -> np.ndarray:
        """How much text lies before each entry of `hashes`, counted in half words."""
        assert self.halves is not None
        return offsets_of(2 - self.halves)

    @functools.cached_property
    def _running_sums(self) -> tuple[np.ndarray, np.ndarray]:
        powers, inverses = (np.full(len(self.hashes) + 1, base).cumprod() for base in (_GOLDEN, _GOLDEN_INVERSE))
        return np.concatenate([np.zeros(1, np.uint64), np.cumsum(self.hashes * inverses[1:])]), powers


def split_words(texts: list[bytes], *, unicode: bool = True) -> Words:
    """Split documents into words. Without `unicode`, use the first release's rule: see word_rule.py."""
    fold = folded if unicode else lambda text: text.decode().lower().encode()
    lowered = [text.lower() if text.isascii() else fold(text) for text in texts]
    # The padding lets every word be read as whole 8-byte numbers.
    text = b" ".join([b"", *lowered, b" " * 8])
    letter = np.frombuffer(text.translate(_IS_LETTER), np.bool_).copy()
    leads = cuts = halves = np.empty(0, np.int64)
    if not text.isascii():
        leads = np.flatnonzero(np.frombuffer(text, np.uint8) >= 0xC2)  # where each character outside ASCII starts
        cuts, halves = _by_unicode(text, leads, letter) if unicode else (_by_first_byte(text, leads, letter), halves)
    edges = np.flatnonzero(letter[1:] != letter[:-1]) + 1
    if len(cuts):
        cuts = cuts[letter[cuts] & letter[cuts - 1]]
        edges = np.sort(np.concatenate([edges, cuts, cuts]), kind="stable")  # fast on runs that are sorted already
    starts, ends = edges[0::2], edges[1::2]

    hashes = _hash_words(text, starts, ends)
    if unicode and len(leads):
        # A few letters of Tamil or Korean already exceed the bytes that are hashed above.
        long = np.flatnonzero(ends - starts > _HASHED_BYTES)
        long = long[np.searchsorted(leads, starts[long]) < np.searchsorted(leads, ends[long])]
        places = zip(starts[long].tolist(), ends[long].tolist(), strict=True)
        hashes[long] = np.array([xxhash.xxh3_64_intdigest(text[start:end]) for start, end in places], np.uint64)
    sizes = np.array([*map(len, lowered)], np.int64)
    offsets = np.searchsorted(starts, offsets_of(sizes + 1))
    sizes = sizes if unicode else np.array([*map(len, texts)], np.int64)
    return Words(
        text, sizes, starts, ends, hashes, offsets, np.isin(starts, halves, kind="table") if len(halves) else None
    )


def _hash_words(text: bytes, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    eight_bytes = np.ndarray(len(text) - 7, "<u8", text, strides=(1,))
    lengths = ends - starts
    hashes = scramble(eight_bytes[starts] & _LOW_BYTES[np.minimum(lengths, 8)])
    long = np.flatnonzero(lengths > 8)
    for position in ((starts[long] + ends[long]) // 2 - 4, ends[long] - 8):
        hashes[long] = scramble(hashes[long] + eight_bytes[position] * _GOLDEN + lengths[long].astype(np.uint64))
    return hashes


def _by_unicode(text: bytes, leads: np.ndarray, letter: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Clear `letter` for the bytes of separators. Gives where words part without one, and where half words start."""
    data, kinds = np.frombuffer(text, np.uint8), kinds_of(wide_characters(text))
    widths = 2 + (data[leads] >= 0xE0) + (data[leads] >= 0xF0)

    # A cluster is a character with the marks that follow it. Marks after an ASCII character share its kind.
    continues = (kinds == Kind.MARK) & (data[leads - 1] >= 0x80)
    after_ascii = np.flatnonzero((kinds == Kind.MARK) & ~continues)
    kinds[after_ascii] = np.where(letter[leads[after_ascii] - 1], Kind.SPACED, Kind.SEPARATOR)
    heads = np.flatnonzero(~continues)
    kinds, starts, widths = kinds[heads], leads[heads], np.add.reduceat(widths, heads)

    letter[data >= 0x80] = np.repeat(kinds != Kind.SEPARATOR, widths)
    alone = kinds >= Kind.IDEOGRAPH
    return _merged(starts[alone], starts[alone] + widths[alone]), starts[kinds == Kind.UNSPACED]


def _by_first_byte(text: bytes, leads: np.ndarray, letter: np.ndarray) -> np.ndarray:
    """The first release's rule for text outside ASCII, which goes by each character's first byte.

    Separators are U+0080 to U+00BF, U+2000 to U+303F and U+FF00 to U+FF3F. Any other character from U+3040 to U+9FFF is
    a word of its own.
    """
    data = np.frombuffer(text, np.uint8)
    lead, second = data[leads], data[leads + 1]
    wide = (lead == 0xE2) | ((lead == 0xE3) & (second == 0x80)) | ((lead == 0xEF) & (second == 0xBC))
    letter[leads[lead == 0xC2, None] + np.arange(2)] = False
    letter[leads[wide, None] + np.arange(3)] = False
    alone = leads[(lead >= 0xE3) & (lead <= 0xE9) & ~wide]
    return _merged(alone, alone + 3)


def _merged(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """The edges of ranges that are in order and may touch, each once."""
    return np.concatenate([starts[:1], starts[1:][starts[1:] != ends[:-1]], ends])
