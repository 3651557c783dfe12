"""Naming each topic by the words that set it apart from the others."""

import collections
import math
from collections.abc import Sequence

import numpy as np
import regex
import stopwordsiso

from marin.data.stored.shards import spread

NAME_WORDS = 3
_DOCUMENTS_PER_TOPIC = 400
_BYTES_PER_DOCUMENT = 3000

# A word stands alone, and is no part of an address, a name in code or a command of some markup.
_WORD = regex.compile(
    r"(?V1)(?<![\\/=&.@_\d]|[\w--[\p{Han}\p{Hiragana}\p{Katakana}]])"
    r"(?:\p{Hangul}{2,10}|[[\p{L}\p{M}]--[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=SA}\u30fc]]{3,20}+)"
    r"(?![\w--[\p{Han}\p{Hiragana}\p{Katakana}]]|://|['\u2019]t\b)"
    r"|[\p{Katakana}\u30fc]{3,20}"
)
# Scripts without spaces do not show their words, so every run of about a word's length is a candidate.
_RUN = regex.compile(r"\p{Han}{2}|(?:(?=\p{Line_Break=SA})\p{L}\p{M}*+){4}")


def name_topics(texts: Sequence[bytes], assigned: np.ndarray, topics: int) -> list[str]:
    """For each topic, words that many of its documents use and few of the other topics' do."""
    common = stopwordsiso.stopwords(stopwordsiso.langs())  # "the", "nicht" and their like, which no topic is about
    shares = []
    for topic in range(topics):
        rows = spread(np.flatnonzero(assigned == topic).tolist(), _DOCUMENTS_PER_TOPIC)
        counts = collections.Counter(word for row in rows for word in _words(texts[row]) - common)
        # One more document than there is keeps a tiny topic's accidents from looking certain.
        shares.append({word: count / (len(rows) + 1) for word, count in counts.items()})
    overall: collections.Counter[str] = collections.Counter()
    for own in shares:
        overall.update(own)

    names = []
    for own in shares:
        elsewhere = {word: (overall[word] - share) / max(topics - 1, 1) for word, share in own.items()}
        ranked = sorted(
            (round(-share * math.log(share / (elsewhere[word] + 0.01)), 9), word) for word, share in own.items()
        )
        chosen: list[str] = []
        for _, word in ranked:
            if len(chosen) == NAME_WORDS:
                break
            if not any(_repeats(word, other) for other in chosen):
                chosen.append(word)
        names.append(", ".join(chosen) or "(no words)")
    return names


def _words(text: bytes) -> set[str]:
    """The candidate words of a document. They come from its middle, since its start is often a licence or a menu."""
    start = max(len(text) - _BYTES_PER_DOCUMENT, 0) // 2
    piece = text[start : start + _BYTES_PER_DOCUMENT].decode(errors="ignore").lower()
    return {*_WORD.findall(piece), *(() if piece.isascii() else _RUN.findall(piece, overlapped=True))}


def _repeats(word: str, other: str) -> bool:
    """Whether one is the other with an ending, or both are runs that overlap."""
    if _RUN.fullmatch(word) and _RUN.fullmatch(other):
        width = 1 if len(word) == 2 else 2
        return any(word[start : start + width] in other for start in range(len(word) - width + 1))
    return word.startswith(other[:5]) or other.startswith(word[:5])
