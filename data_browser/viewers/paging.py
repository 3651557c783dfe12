"""A page of a long sequence, with a filter whose search stops in good time."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

SEARCH_SECONDS = 2.0


@dataclass(frozen=True)
class PageWindow:
    """Up to `size` items that contain `wanted`, from item number `start` on. With `whole`, that one item, uncut."""

    start: int = 0
    wanted: str = ""
    whole: bool = False
    encoding: str = ""  # of the file, where its first bytes do not tell


@dataclass
class Page[T]:
    size: int
    items: list[tuple[int, T]] = field(default_factory=list)
    next: int | None = None
    gave_up: bool = False  # the search ran out of time at `next`


def take_page[T, S](
    items: Iterable[tuple[int, T]], window: PageWindow, size: int, text_of: Callable[[T], str], cut: Callable[[T], S]
) -> Page[S]:
    """`items` are numbered from 0, and may begin before the window. Only what `cut` returns of one is kept."""
    page: Page[S] = Page(1 if window.whole else size)
    wanted, deadline = "" if window.whole else window.wanted.casefold(), None
    for number, item in items:
        if number < window.start:
            continue
        page.gave_up = bool(wanted) and deadline is not None and time.monotonic() > deadline
        if len(page.items) == page.size or page.gave_up:
            page.next = number
            break
        deadline = deadline or time.monotonic() + SEARCH_SECONDS
        if not wanted or wanted in text_of(item).casefold():
            page.items.append((number, cut(item)))
    return page
