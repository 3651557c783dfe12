"""A token cache, decoded by the tokenizer that made it."""

import functools
import itertools
from bisect import bisect
from collections.abc import Iterator

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from data_browser.phrases import Phrase
from data_browser.store import ConfinedStore
from data_browser.viewers.paging import PageWindow, take_page
from data_browser.visit import Shown
from marin import MarinError
from marin.data.stored.token_cache import CacheReader
from marin.data.tokens.tokenizer import TOKENIZER
from marin.executor import Attempt
from marin.executor.store.storage import to_path

DOCUMENTS = 10
TOKENS, WHOLE_TOKENS = 400, 50_000
_LEAD_TOKENS = 20


def view_tokens(store: ConfinedStore, attempt: Attempt, url: str, window: PageWindow) -> Shown:
    store.check_folder(url, deep=True)
    tokenizer, cache = _tokenizer_of(store, attempt), CacheReader(to_path(url))
    offsets, limit = cache.offsets, WHOLE_TOKENS if window.whole else TOKENS

    def text_of(row: int) -> str:
        return _load(tokenizer).decode(cache.ids(row).tolist())

    def cut(row: int) -> Shown:
        """With a filter, the tokens from just before its first match, and the places of those that match."""
        length, first = int(offsets[row + 1] - offsets[row]), 0
        pieces = list(token_pieces(tokenizer, cache.ids(row, 0, None if window.wanted else limit).tolist()))
        matching = _matching(pieces, Phrase(window.wanted))
        if matching and (length > limit if not window.whole else min(matching) >= limit):
            first = max(min(matching) - _LEAD_TOKENS, 0)
        shown = pieces[first : first + limit]
        marked = {place - first for place in matching if place < first + limit}
        return {"pieces": shown, "length": length, "cut": length > limit, "skipped": first, "marked": marked}

    rows = ((row, row) for row in range(window.start, len(offsets) - 1))
    page = take_page(rows, window, DOCUMENTS, text_of, cut)
    return {"kind": "tokens", "page": page, "total": len(offsets) - 1, "tokens": int(offsets[-1])}


def _matching(pieces: list[tuple[str, list[int]]], phrase: Phrase) -> set[int]:
    ends = list(itertools.accumulate(len(text) for text, _ in pieces))
    spans = phrase.spans("".join(text for text, _ in pieces))
    return {place for start, end in spans for place in range(bisect(ends, start), bisect(ends, end - 1) + 1)}


def token_pieces(tokenizer_url: str, ids: list[int]) -> Iterator[tuple[str, list[int]]]:
    """Each token's text and id. Tokens that only together make a character are one piece."""
    tokenizer, stream, pending = _load(tokenizer_url), DecodeStream(skip_special_tokens=False), []
    for token in ids:
        pending.append(token)
        if (text := stream.step(tokenizer, token)) is not None:
            yield text, pending
            pending = []
    if pending:
        yield tokenizer.decode(pending, skip_special_tokens=False), pending


def _tokenizer_of(store: ConfinedStore, attempt: Attempt) -> str:
    """The tokenizer of a token cache. Its step either used one, or copied the `tokens` of a step that did."""
    for _ in range(10):
        inputs = attempt.start.inputs
        ref = inputs.get("tokenizer") or inputs.get("tokens")
        if not ref or "step" not in ref:
            break
        attempt = store.entry(ref["step"], ref["key"]).attempt(ref["attempt"])
        if "tokenizer" in inputs:
            return str(store.output_of(attempt).path / TOKENIZER)
    raise MarinError("These tokens cannot be decoded, because no tokenizer of this store is among their step's inputs.")


@functools.lru_cache(maxsize=2)
def _load(url: str) -> Tokenizer:
    return Tokenizer.from_buffer(to_path(url).read_bytes())
