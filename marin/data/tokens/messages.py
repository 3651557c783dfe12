"""Checking a conversation's messages, and putting them in the one form that chat templates expect."""

import contextlib
import json
import reprlib
from typing import Any

from marin.errors import MarinError

type Message = dict[str, Any]

MOST_MESSAGES = 1000
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "bing", "bard"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response", "tool_response"), "tool"),
}


def checked_messages(messages: Any) -> list[Message]:
    """Messages whose role is system, user, assistant or tool and whose content is text. Other fields are kept."""
    if not isinstance(messages, list | tuple) or not messages:
        raise MarinError(f"The messages are {reprlib.repr(messages)}. Give a list, each with a `role` and a `content`.")
    if len(messages) > MOST_MESSAGES:
        raise MarinError(f"There are {len(messages):,} messages. A conversation may have {MOST_MESSAGES:,}.")
    return [_checked(message, f"Message {number}") for number, message in enumerate(messages, start=1)]


def _checked(given: Any, what: str) -> Message:
    if not isinstance(given, dict):
        raise MarinError(f"{what} is {reprlib.repr(given)}. Give an object with a `role` and a `content`.")
    # A table gives every message every column, and a template takes a null `tool_calls` for a call.
    message = {key: value for key, value in given.items() if value is not None and value != []}
    role = message.get("role")
    if not isinstance(role, str) or role.strip().lower() not in ROLES:
        raise MarinError(f"{what} has the role {reprlib.repr(role)}. Use system, user, assistant or tool.")
    message["role"] = ROLES[role.strip().lower()]
    if calls := message.pop("tool_calls", None) or message.pop("function_call", None):
        message["tool_calls"] = _calls(calls, what)
    elif "content" not in message:
        raise MarinError(f"{what} has no `content`.")
    return message | {"content": _text(message.get("content", ""), what)}


def _text(content: Any, what: str) -> str:
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise MarinError(f"{what} has the content {reprlib.repr(content)}. Marin reads only text.")
    return "".join(map(str, texts))


def _calls(calls: Any, what: str) -> list[dict[str, Any]]:
    """Tool calls in OpenAI's shape, but with arguments that are objects. A template would quote JSON text again."""
    calls, checked = parsed(calls), []
    for call in calls if isinstance(calls, list) else [calls]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise MarinError(f"{what} has the tool call {reprlib.repr(call)}. Give its `name` and its `arguments`.")
        function = {"name": function["name"], "arguments": parsed(function.get("arguments") or {})}
        checked.append({"type": "function", "function": function} | ({"id": call["id"]} if call.get("id") else {}))
    return checked


def parsed(value: Any) -> Any:
    """The list or object that `value` spells in JSON, as a table's cell may. Anything else is returned as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value
