"""Cutting token sequences into windows that fit the context, or into a prefix and its branches, to be scored."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True)
class Window:
    """Tokens that fit the context, of which the last `scored` are predicted from those before them.

    `row` is the document or the choice that they come from.
    """

    row: int
    tokens: np.ndarray
    scored: int
    is_last: bool = False


def document_windows(row: int, tokens: np.ndarray, context: int) -> Iterator[Window]:
    """Cut a document into windows that overlap by one token, so that each token after the first is predicted once."""
    for start in range(0, len(tokens) - 1, context):
        piece = tokens[start : start + context + 1]
        yield Window(row, piece, len(piece) - 1, is_last=start + len(piece) == len(tokens))


def choice_windows(row: int, tokens: np.ndarray, first: int, context: int) -> Iterator[Window]:
    """Windows that score `tokens[first:]`, after as much of the prompt as fits.

    A choice that is itself longer than the context is scored half a context at a time.
    """
    stride = context if len(tokens) - first <= context else max(1, context // 2)
    for start in range(first, len(tokens), stride):
        end = min(start + stride, len(tokens))
        yield Window(row, tokens[max(0, end - context - 1) : end], end - start, is_last=end == len(tokens))


def shared_start(sequences: list[np.ndarray]) -> int:
    """How many tokens all the sequences begin with."""
    shortest = min(map(len, sequences))
    differs = (np.stack([tokens[:shortest] for tokens in sequences]) != sequences[0][:shortest]).any(axis=0)
    return int(differs.argmax()) if differs.any() else shortest


class Branch(NamedTuple):
    """Tokens that follow a prefix. Their log-likelihood, times `sign`, counts towards the choice `row`."""

    row: int
    tokens: np.ndarray
    sign: int


@dataclass(frozen=True)
class Fork:
    """An item as the tokens that all its choices start with, and what follows those."""

    prefix: np.ndarray
    branches: list[Branch]

    @classmethod
    def of(cls, choices: Mapping[int, tuple[np.ndarray, int]]) -> "Fork":
        """Each choice is given by its row, as its tokens and the first that is scored.

        In WinoGrande the choices part before the scored tokens, so what lies between is scored too and subtracted.
        """
        unscored = [tokens[:first] for tokens, first in choices.values()]
        split = shared_start(unscored)
        branches = []
        for row, (tokens, first) in choices.items():
            branches.append(Branch(row, tokens[split:], 1))
            if first > split:
                branches.append(Branch(row, tokens[split:first], -1))
        return cls(unscored[0][:split], branches)


class Packed:
    """One batch. Each window is a segment of its own, and so sees nothing of the others in its row."""

    def __init__(self, rows: int, context: int) -> None:
        self.tokens, self.targets = np.zeros((2, rows, context), np.int32)
        # positions that no window fills keep this id, as padding
        self.segments = np.full((rows, context), context, np.int32)
        self.places: list[tuple[Window, tuple[int, slice]]] = []  # where each window's scored targets are
        self._room = np.full(rows, context)

    def add(self, window: Window) -> bool:
        """Put the window into the first row that has room. Returns whether there was one."""
        length = len(window.tokens) - 1
        row = int((self._room >= length).argmax())
        if self._room[row] < length:
            return False
        start = self.tokens.shape[1] - int(self._room[row])
        span = row, slice(start, start + length)
        self.tokens[span], self.targets[span], self.segments[span] = window.tokens[:-1], window.tokens[1:], start
        self._room[row] -= length
        self.places.append((window, (row, slice(start + length - window.scored, start + length))))
        return True


def pack(windows: Iterable[Window], rows: int, context: int) -> Iterator[Packed]:
    batch = Packed(rows, context)
    for window in windows:
        if not batch.add(window):
            yield batch
            batch = Packed(rows, context)
            batch.add(window)
    if batch.places:
        yield batch
