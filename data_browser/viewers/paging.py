"""A page of a long sequence, with a search that stops in good time."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from data_browser.phrases import LONGEST_PHRASE, Phrase
from marin import MarinError

SEARCH_SECONDS = 2.0


@dataclass(frozen=True)
class PageWindow:
    """The items that contain `wanted`, from item number `start` on. With `whole`, only the first of them, uncut."""

    start: int = 0
    wanted: str = ""
    whole: bool = False
    encoding: str = ""  # of the file, where its first bytes do not tell

    @functools.cached_property
    def phrase(self) -> Phrase:
        if len(self.wanted) > LONGEST_PHRASE:
            raise MarinError(f"A search has at most {LONGEST_PHRASE} characters. Look for a part of it.")
        return Phrase(self.wanted)

    def spans(self, text: str) -> Iterator[tuple[int, int]]:
        return self.phrase.spans(text)


@dataclass
class Page[T]:
    size: int
    items: list[tuple[int, T]] = field(default_factory=list)
    next: int | None = None
    gave_up: bool = False  # the search ran out of time at `next`


def take_page[T, S](
    items: Iterable[tuple[int, T]],
    window: PageWindow,
    size: int,
    text_of: Callable[[T], str | None],
    cut: Callable[[T], S],
) -> Page[S]:
    """`items` are numbered from 0, and may begin before the window. Only what `cut` returns of one is kept.

    `text_of` gives None for an item that cannot be searched. It is listed, since it may hold a match.
    """
    page: Page[S] = Page(1 if window.whole else size)
    began, deadline = time.monotonic(), None
    for number, item in items:
        if number < window.start:
            continue
        is_full = len(page.items) == page.size
        if is_full or (window.phrase and deadline is not None and time.monotonic() > deadline):
            page.next, page.gave_up = number, not is_full
            break
        # A file is read from its start again for each page. Searching for as long again keeps the total in proportion.
        deadline = deadline or time.monotonic() + SEARCH_SECONDS + (time.monotonic() - began)
        if not window.phrase or (text := text_of(item)) is None or any(window.spans(text)):
            page.items.append((number, cut(item)))
    return page
