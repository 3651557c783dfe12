"""From a conversation to token ids, through a model's own chat template.

The ids are those of transformers' `apply_chat_template`, with one difference: a marker that is spelt inside a message
stays text. To tell the two apart, the tokenizer knows each marker only by a secret name. The spellings in messages are
hidden while the template runs, so any that its text has are its own, and only these get their secret names.
"""

import functools
import json
import os
import re
import secrets
from collections.abc import Collection, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any

import numpy as np
from tokenizers import Tokenizer

from marin.data.tokens import sandbox
from marin.data.tokens.messages import Message, checked_messages
from marin.data.tokens.settings import Settings, settings_in
from marin.data.tokens.special import Description, mark_special, rename_tokens
from marin.data.tokens.tokenizer import TOKENIZER
from marin.errors import MarinError

if TYPE_CHECKING:
    from upath import UPath

# Some templates write the date. A step's result must not depend on the day on which it ran.
FIXED_DATE = datetime(2025, 1, 1)
MOST_NESTING = 64
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can spell half of a character, which no tokenizer takes


def _secret() -> str:
    """A name that no text has. It is all digits, which neither a template's filters nor a normalizer changes."""
    return str(10**24 + secrets.randbelow(9 * 10**24))


class _Swap:
    """Replaces each key of `table` in a text by its value."""

    def __init__(self, table: Mapping[str, str]) -> None:
        self._table, self._pattern = table, _any_of(table)

    def __call__(self, text: str) -> str:
        return self._pattern.sub(lambda match: self._table[match[0]], text)


def _any_of(spellings: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


def _shared_start(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (these are no paths)


def _pre_tokenizer(description: Description, settings: Settings) -> Any:
    """How text is cut into words, which is as tokenizer.json says but for one case.

    transformers 5 builds a GPT2Tokenizer without the step that sets digits apart, which SmolLM2's file has. That
    changes the spaces before a digit, and a model must be tuned on the ids that it will get there.
    """
    steps = (description.get("pre_tokenizer") or {}).get("pretokenizers", ())
    is_gpt2 = str(settings.tokenizer.get("tokenizer_class")).removesuffix("Fast") == "GPT2Tokenizer"
    if is_gpt2 and [step["type"] for step in steps] == ["Digits", "ByteLevel"]:
        return steps[1]
    return description.get("pre_tokenizer")


class ChatTemplate:
    """A model's chat template and its tokenizer. Several threads may use one.

    `stop_ids` are the tokens that end the assistant's turn, and `end_id` is the one that the template writes, if any.
    """

    def __init__(self, description: Description, settings: Settings) -> None:
        self._templates, self._named = settings.templates, settings.named_tokens
        mark_special(description, settings.tokenizer)
        added = {token["content"]: token for token in description["added_tokens"] if len(token["content"].strip()) > 1}
        # Some tokenizers do not call their markers special. Tokens such as <think>, which belong in messages, stay out.
        answer = {"role": "assistant", "content": (word := _secret())}
        question = {"role": "user", "content": "?"}
        last, earlier = self._run([question, answer]), self._run([question, answer, question])
        stops = {name for name, token in added.items() if token["id"] in settings.stop_ids}
        stops |= added.keys() & {self._named.get("eos_token", "")}
        markers = {name for name, token in added.items() if token["special"] or name in earlier} | stops
        following = (text.partition(word)[2].lstrip() for text in (last, earlier))
        ends = [end[0] for end in map(_any_of(markers).match, following) if end]
        self.end_id: int | None = added[ends[0]]["id"] if ends else None
        self.stop_ids: frozenset[int] = settings.stop_ids | {added[name]["id"] for name in (*stops, *ends[:1])}
        self._has_header = self._run([question], asking=True) != self._run([question])

        names, disguises = ({marker: f"<{_secret()}>" for marker in markers}, {marker: _secret() for marker in markers})
        self._hide = _Swap(disguises)
        self._reveal = _Swap(names | {disguise: marker for marker, disguise in disguises.items()})
        self._stop = _any_of([names[name] for name in (*stops, *ends)])
        rename_tokens(description, names)
        description["model"].pop("dropout", None)
        description["pre_tokenizer"] = _pre_tokenizer(description, settings)
        plain = dict.fromkeys(("post_processor", "padding", "truncation"))  # the template writes any start token
        self._tokenizer = Tokenizer.from_str(json.dumps(description | plain))

    def prompt(self, messages: Any, tools: Any = None, today: datetime | None = None) -> list[int]:
        """The ids from which the model writes the assistant's next turn. Add no start token to them."""
        messages, tools = self._hidden(checked_messages(messages)), self._hidden(tools)
        return self._tokenizer.encode(self._text(messages, tools, asking=True, today=today)).ids

    def conversation(self, messages: Any, tools: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """The ids of a whole conversation, and whether each is of an assistant's turn or of that turn's end marker.

        A turn that has `"weight": 0`, as in OpenAI's files, is not marked. Nor is one whose tool call the template
        passes over, since what is left of it would teach the model to stop without an answer.
        """
        messages, tools = self._hidden(checked_messages(messages)), self._hidden(tools)
        unwritten = self.unwritten_calls(messages, tools)
        text = self._text(messages, tools)
        encoding = self._tokenizer.encode(text)
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        trained = np.zeros(len(starts), bool)
        for number, message in enumerate(messages):
            if message["role"] == "assistant" and message.get("weight") != 0 and number not in unwritten:
                start, end = self._turn(messages, number, tools, text)
                trained |= (ends > start) & (starts < end)
        trained[:1] = False  # nothing predicts the first token
        return np.array(encoding.ids, np.int32), trained

    def unwritten_calls(self, messages: Any, tools: Any = None) -> set[int]:
        """The indices of the messages with a tool call that the template does not write.

        Many templates write none, some only the first of a turn, and some only if they are given `tools`.
        """
        messages, turn_of = checked_messages(messages), {}  # with copies of the calls
        for number, message in enumerate(messages):
            for call in message.get("tool_calls", ()):
                call["function"]["name"] = name = _secret()
                turn_of[name] = number
        try:
            text = self._run(self._hidden(messages), self._hidden(tools)) if turn_of else ""
        except MarinError:  # then it does not pass over them
            return set()
        return {number for name, number in turn_of.items() if name not in text}

    def _turn(self, messages: list[Message], number: int, tools: Any, text: str) -> tuple[int, int]:
        """Where in the conversation's `text` the assistant's turn lies, from its header's end to its marker's end."""
        asked = self._text(messages[:number], tools, asking=True) if number and self._has_header else None
        answered = text if number == len(messages) - 1 else self._text(messages[: number + 1], tools)
        if asked and text.startswith(answered) and answered.startswith(asked):
            start, end = len(asked), len(answered)
        else:
            # The template has no header to ask with, or it rewrites earlier turns, as those that drop old reasoning do.
            # The turn is then whatever changes when another is put in its place.
            stand_in = {"role": "assistant", "content": (word := _secret())}
            other = self._text([*messages[:number], stand_in, *messages[number + 1 :]], tools)
            before, found, after = other.partition(word)
            if not found:
                raise MarinError(f"The chat template leaves out message {number + 1}, which is the assistant's.")
            start = _shared_start(before, text)
            end = len(text) - _shared_start(after[::-1], text[start:][::-1])
        # The turn ends with the first marker that follows all that it says. Reasoning may have a marker of its own.
        marked = None
        for stop in self._stop.finditer(text, start):
            if text[end : stop.start()].strip():
                break
            if marked is None or text[marked : stop.start()].strip():
                marked = stop.end()
        return start, marked or end

    def _hidden(self, value: Any, depth: int = 0) -> Any:
        """A copy of a JSON value in which the markers' spellings are disguised."""
        if depth > MOST_NESTING:
            raise MarinError(f"The conversation is nested more than {MOST_NESTING} levels deep.")
        if isinstance(value, dict):
            return {self._hidden(str(key)): self._hidden(each, depth + 1) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self._hidden(each, depth + 1) for each in value]
        return value if value is None or isinstance(value, int | float) else self._hide(str(value))

    def _text(self, messages: list[Message], tools: Any, asking: bool = False, today: datetime | None = None) -> str:
        return self._reveal(self._run(messages, tools, asking, today))

    def _run(
        self, messages: list[Message], tools: Any = None, asking: bool = False, today: datetime | None = None
    ) -> str:
        template = (tools and self._templates.get("tool_use")) or self._templates["default"]
        variables = {"messages": messages, "tools": tools or None, "documents": None, "add_generation_prompt": asking}
        try:
            text = sandbox.render(template, self._named | variables, today or FIXED_DATE)
        except sandbox.TemplateFailedError as error:
            raise MarinError(f"The model's chat template {str(error).rstrip('.')}.") from None
        return _LONE_SURROGATE.sub("\ufffd", text)


def load_chat_template(folder: "UPath") -> ChatTemplate | None:
    """The template of the tokenizer in a step's result, an export or a folder of transformers', if it has one."""
    settings = settings_in(folder)
    if settings.template is None:
        return None
    return _loaded((folder / TOKENIZER).read_bytes(), json.dumps([settings.tokenizer, settings.generation]))


@functools.lru_cache(maxsize=2)
def _loaded(tokenizer: bytes, settings: str) -> ChatTemplate:
    """A worker's shards share a template, since a large vocabulary takes a second to load."""
    return ChatTemplate(json.loads(tokenizer), Settings(*json.loads(settings)))
