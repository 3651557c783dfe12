"""A completion while it is being written: its random numbers, its text and when it ends."""

import functools
from collections.abc import Collection

import numpy as np
from tokenizers import Tokenizer

from marin.generate.requests import Completion

_LEADING_TOKENS = 8
_PART_OF_A_CHARACTER = "\ufffd"


class Draft:
    """`ids` are the prompt's and then the completion's."""

    def __init__(
        self, completion: Completion, prompt: list[int], tokenizer: Tokenizer, end_ids: Collection[int]
    ) -> None:
        self.completion, self.request, self.ids = completion, completion.request, prompt
        self._tokenizer, self._end_ids = tokenizer, end_ids
        # Some tokenizers drop the space before a first word, so new tokens are decoded after a few that lead up to
        # them. `_settled` is the text of the completion's tokens before `_unsettled`.
        self._leading, self._unsettled = max(1, len(prompt) - _LEADING_TOKENS), len(prompt)
        self._settled = ""

    @functools.cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self.request.seed)

    @property
    def final_length(self) -> int:
        """The most tokens that the model will have to read. It never reads the last that it writes."""
        return len(self.request.prompt) + self.request.max_tokens - 1

    def add(self, token: int) -> None:
        completion, stops = self.completion, self.request.stop
        completion.ids.append(token)
        if token in self._end_ids:
            completion.finish = "end"
        else:
            self.ids.append(token)
            if len(completion.ids) == self.request.max_tokens:
                completion.finish = "length"

        text = self._text()
        if completion.finish != "end":
            text = text.rstrip(_PART_OF_A_CHARACTER)
        shown = len(completion.text)
        if found := [start for stop in stops if (start := text.find(stop, shown)) >= 0]:
            completion.finish, text = "stop", text[: min(found)]
        elif stops and completion.finish is None:
            starts = range(max(shown, len(text) - max(map(len, stops))), len(text))
            held = (start for start in starts if any(stop.startswith(text[start:]) for stop in stops))
            text = text[: next(held, None)]
        completion.text += text[shown:]

    def _text(self) -> str:
        lead, whole = (self._tokenizer.decode(self.ids[self._leading : end], False) for end in (self._unsettled, None))
        text = self._settled + whole[len(lead) :]
        if len(whole) > len(lead) and not whole.endswith(_PART_OF_A_CHARACTER):
            self._settled, self._leading, self._unsettled = text, self._unsettled, len(self.ids)
        return text
