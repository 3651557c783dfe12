"""Pages of text. A search finds a phrase also where it runs over from one line into the next."""

import itertools
from collections.abc import Iterator
from typing import IO

from data_browser.viewers.cells import cell_of
from data_browser.viewers.paging import PageWindow, take_page
from data_browser.visit import Shown
from marin.basics.text import BYTE_ORDER_MARK
from marin.data.reading.streams import CHUNK_BYTES

LINES = 500
_LONGEST_MATCH = 1 << 14  # so much of one block is searched again with the next


def view_text(text: IO[str], window: PageWindow) -> Shown:
    first = text.readline(CHUNK_BYTES)
    if "\0" in first:
        return {"kind": "binary"}
    first = first.removeprefix(BYTE_ORDER_MARK)
    lines = _matching_lines(text, first, window) if window.phrase else enumerate(_lines(text, first))
    page = take_page(lines, window, LINES, str, lambda line: cell_of(line.removesuffix("\n"), window))
    return {"kind": "text", "page": page}


def _lines(text: IO[str], line: str) -> Iterator[str]:
    """The lines from `line` on, each cut at a megabyte."""
    begins = True
    while line:
        if begins:
            yield line
        begins, line = line.endswith("\n"), text.readline(CHUNK_BYTES)


def _matching_lines(text: IO[str], first: str, window: PageWindow) -> Iterator[tuple[int, str]]:
    """The lines of each match as one item, under the number of the first.

    Between them come empty items, which tell a search that is short of time how far it has come.
    """
    found = _in_blocks(text, first, window)
    for number, pieces in itertools.groupby(found, key=lambda item: item[0]):  # a line may be longer than a block
        joined = ""
        for _, piece in pieces:
            if piece and len(joined) < 4 * CHUNK_BYTES:
                joined += "\u2026" * bool(joined) + piece
        yield number, joined


def _in_blocks(text: IO[str], held: str, window: PageWindow) -> Iterator[tuple[int, str]]:
    """`held` is the text that was read and is not done with, and `number` that of the line on which it starts."""
    number, more = 0, True
    while more:
        more = bool(chunk := text.read(CHUNK_BYTES))
        block, position = held + chunk, 0
        settled = _end_of_settled(block) if more else len(block)
        if number + block.count("\n") >= window.start:
            for begin, end in _lines_with_matches(block, settled, window):
                number += block.count("\n", position, begin)
                position = begin
                yield number, block[begin:end]
                settled = max(settled, end)
        number += block.count("\n", position, settled)
        held = block[settled:]
        if more:
            yield number, ""


def _end_of_settled(block: str) -> int:
    """Up to where no later text can add to a match. That is the end of a line, if one ends near enough."""
    most = max(len(block) - _LONGEST_MATCH, 0)
    return block.rfind("\n", max(most - _LONGEST_MATCH, 0), most) + 1 or most


def _lines_with_matches(block: str, before: int, window: PageWindow) -> Iterator[tuple[int, int]]:
    """The stretches of whole lines that hold the matches which start `before` a position, or share a line with one."""
    first = last = 0
    for begin, end in window.spans(block):
        if begin >= last:
            if begin >= before:
                break
            if last:
                yield first, last
            first = block.rfind("\n", 0, begin) + 1
        if end > last:
            line_end = block.find("\n", end, before)
            last = line_end if line_end >= 0 else max(end, before)
    if last:
        yield first, last
