"""From a conversation to the sampler's request for the assistant's next turn."""

from __future__ import annotations

import zlib
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, Any

from marin.data.tokens.chat import load_chat_template
from marin.data.tokens.messages import checked_messages
from marin.errors import MarinError
from marin.generate.requests import MOST_TOKENS, Request

if TYPE_CHECKING:
    from marin.generate.text_model import TextModel

NO_TEMPLATE = 'The model has no chat template, so it continues a plain transcript of "User:" and "Assistant:" lines.'
_FEWEST_TOKENS = 16
_SPEAKERS = {"system": "", "user": "User: ", "assistant": "Assistant: "}


def seeds_for(model: TextModel, seed: int, prompt: list[int], count: int = 1) -> list[tuple[int, ...]]:
    """A seed for each of a prompt's choices. As in `marin generate`, one `seed` gives each prompt other draws."""
    text = model.tokenizer.decode(prompt[prompt[:1] == [model.bos_id] :], skip_special_tokens=False)
    checksum = zlib.crc32(text.encode())
    return [(seed, checksum, choice) for choice in range(count)]


class Conversations:
    """Words conversations by the model's chat template or, for a base model, as a transcript."""

    def __init__(self, model: TextModel) -> None:
        self._model = model
        self.template = load_chat_template(model.folder) if model.folder else None

    def prompt(self, messages: Any) -> list[int]:
        if self.template:
            return self.template.prompt(messages, today=datetime.now())
        lines = []
        for message in checked_messages(messages):
            if message["role"] not in _SPEAKERS or message.get("tool_calls"):
                raise MarinError("The model has no chat template. Send only system, user and assistant messages.")
            lines.append(_SPEAKERS[message["role"]] + message["content"])
        return self._model.encode("\n".join([*lines, "Assistant:"]))

    def room(self, prompt: list[int]) -> int:
        """How long an answer may be unless the user says: the rest of the context, but never next to nothing."""
        return min(max(self._model.context - len(prompt), _FEWEST_TOKENS), MOST_TOKENS)

    def for_one_turn(self, request: Request) -> Request:
        """`request`, made to end where the assistant's turn does."""
        if self.template:
            return replace(request, end_ids=self.template.stop_ids | set(self._model.end_ids))
        return replace(request, stop=(*request.stop, "\nUser:"))

    def content(self, text: str) -> str:
        """The assistant's message, from the text that the model wrote."""
        return text if self.template else text.removeprefix(" ")
