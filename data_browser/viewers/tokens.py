"""A token cache, decoded by the tokenizer that made it."""

import functools
from collections.abc import Iterator

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from data_browser.store import ConfinedStore
from data_browser.viewers.paging import PageWindow, take_page
from data_browser.visit import Shown
from marin import MarinError
from marin.data.stored.token_cache import open_tokens, read_offsets
from marin.data.tokens.tokenizer import TOKENIZER
from marin.executor import Attempt
from marin.executor.store.storage import to_path

DOCUMENTS = 10
TOKENS, WHOLE_TOKENS = 400, 50_000


def view_tokens(store: ConfinedStore, attempt: Attempt, url: str, window: PageWindow) -> Shown:
    store.check_folder(url, deep=True)
    tokenizer = _load(_tokenizer_of(store, attempt))
    offsets, tokens = read_offsets(to_path(url)), open_tokens(to_path(url)).result()
    limit = WHOLE_TOKENS if window.whole else TOKENS

    def ids_of(row: int, most: int) -> list[int]:
        start, end = offsets[row : row + 2].tolist()
        return tokens[start : min(end, start + most)].read().result().tolist()

    def cut(row: int) -> Shown:
        length = int(offsets[row + 1] - offsets[row])
        return {"pieces": list(_pieces(tokenizer, ids_of(row, limit))), "length": length, "cut": length > limit}

    rows = ((row, row) for row in range(window.start, len(offsets) - 1))
    page = take_page(rows, window, DOCUMENTS, lambda row: tokenizer.decode(ids_of(row, WHOLE_TOKENS)), cut)
    return {"kind": "tokens", "page": page, "total": len(offsets) - 1, "tokens": int(offsets[-1])}


def _pieces(tokenizer: Tokenizer, ids: list[int]) -> Iterator[tuple[str, list[int]]]:
    """Each token's text and id. Tokens that only together make a character are one piece."""
    stream, pending = DecodeStream(skip_special_tokens=False), []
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
