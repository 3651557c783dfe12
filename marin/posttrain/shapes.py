"""The shapes in which people keep chats, preferences and prompts, and the conversations that a record stands for.

Each reader takes a record and gives its conversations: one for a chat or a prompt, and the chosen and the rejected one
for a pair. It gives none if the record is well formed but teaches nothing, and raises a `MarinError` if it is not.
"""

import ast
import contextlib
import itertools
import re
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

from marin.data.tokens.messages import ROLES, Message, checked_messages, parsed
from marin.errors import MarinError

type Fields = dict[str, Any]
type Conversation = list[Message]

# The names that each part of a record goes by. The first that a record has counts.
_MESSAGES = ("messages", "conversations", "conversation", "chat", "dialogue", "dialog", "turns")
_SYSTEM = ("system", "system_prompt", "system_message")
_QUESTION = ("instruction", "prompt", "question", "query", "problem", "user", "input", "inputs")
_DETAILS = ("input", "context")
ANSWER = ("completion", "output", "response", "solution", "answer", "assistant", "target", "targets")
_CHOSEN = ("chosen", "chosen_response", "response_chosen", "preferred_output")
_REJECTED = ("rejected", "rejected_response", "response_rejected", "non_preferred_output")
_TOOLS = ("tools", "functions")
HEADINGS = (*_MESSAGES, *_SYSTEM, *_QUESTION, *_DETAILS, *ANSWER, *_CHOSEN, *_REJECTED)

_ROLE, _CONTENT = ("role", "from", "speaker"), ("content", "value", "text")
_TRANSCRIPT_TURN = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
_LONGEST_LITERAL = 1_000_000


def fields_of(record: Any) -> Fields:
    """A record's fields that are not null, under plain names: a spreadsheet's `Prompt ` is `prompt`."""
    record = {"messages": record} if isinstance(record, list) else record
    if not isinstance(record, Mapping):
        raise MarinError(f'It is {reprlib.repr(record)}, and not an object such as {{"messages": [...]}}.')
    fields = {re.sub(r"[\s-]+", "_", str(name).strip().casefold()): value for name, value in record.items()}
    if isinstance(inner := fields.get("input"), dict) and "messages" in inner:  # as in OpenAI's preference files
        fields |= {"input": None, **inner}
    return {name: value for name, value in fields.items() if value is not None and value == value}  # NaN is null too


def tools_of(fields: Fields) -> list[Any] | None:
    tools = parsed(_first(fields, _TOOLS) or None)
    if tools is not None and not isinstance(tools, list | dict):
        raise MarinError(f"Its tools are {reprlib.repr(tools)}. Give a list of JSON schemas.")
    return [tools] if isinstance(tools, dict) else tools or None


def read_chat(fields: Fields) -> list[Conversation]:
    if (listed := _first(fields, _MESSAGES)) is not None and listed != "":
        messages = _with_system(fields, _listed(listed))
    elif (asked := _asked(fields)) and (answer := _first(fields, ANSWER)) is not None:
        if not any(map(_says_something, asked)):
            return []
        messages = [*_as_context(asked), *_turns(answer, "assistant")]
    else:
        hint = " For pairs, use `Preferences`." * (_first(fields, _CHOSEN) is not None)
        raise _lacks(
            fields, "`messages`, `conversations`, `prompt` and `completion`, or `instruction` and `output`", hint
        )
    answers = [message for message in messages if message["role"] == "assistant"]
    if not answers:
        raise MarinError("It has no turn of the assistant's, so nothing to train on.")
    return [messages] if any(answer.get("weight") != 0 and _says_something(answer) for answer in answers) else []


def read_pair(fields: Fields) -> list[Conversation]:
    given = [_first(fields, names) for names in (_CHOSEN, _REJECTED)]
    if None in given:
        raise _lacks(fields, "`chosen` and `rejected`, with a `prompt` unless they are whole conversations")
    sides = [_turns(side, "assistant") for side in given]
    if all(side[0]["role"] == "assistant" for side in sides):
        listed = _first(fields, _MESSAGES)
        asked = _asked(fields) or (_with_system(fields, _listed(listed)) if listed else [])
        if not asked and all(isinstance(side, str) and _TRANSCRIPT_TURN.match(side) for side in given):
            asked, sides = _apart([_transcript(side) for side in given], fields)
    else:
        asked, sides = _apart(sides, fields)
    if sides[0] == sides[1]:
        return []
    if not asked:
        raise MarinError("Its answers have no prompt in common. Give a `prompt`, or start both with the same turns.")
    if not all(side and side[0]["role"] == "assistant" for side in sides):
        raise MarinError("Its `chosen` and `rejected` must be the same up to a turn of the assistant's.")
    if not (any(map(_says_something, asked)) and any(map(_says_something, sides[0]))):
        return []
    return [[*_as_context(asked), *side] for side in sides]


def read_prompt(fields: Fields) -> list[Conversation]:
    """Of a whole conversation, the prompt is what comes before its last answer."""
    listed = _first(fields, _MESSAGES)
    asked = _asked(fields) or (_with_system(fields, _listed(listed)) if listed else [])
    if not asked:
        raise _lacks(fields, "`prompt`, `question`, `problem`, `instruction` or `messages`")
    asked = question_of(asked)
    return [asked] if any(message["role"] != "system" and _says_something(message) for message in asked) else []


READERS: dict[str, Callable[[Fields], list[Conversation]]] = {
    "chats": read_chat,
    "preferences": read_pair,
    "prompts": read_prompt,
}


def question_of(messages: Conversation) -> Conversation:
    """The conversation without the assistant's turns at its end."""
    return [*itertools.dropwhile(lambda message: message["role"] == "assistant", reversed(messages))][::-1]


def _first(fields: Fields, names: tuple[str, ...]) -> Any:
    return next((fields[name] for name in names if name in fields), None)


def _lacks(fields: Fields, wanted: str, hint: str = "") -> MarinError:
    listed = ", ".join(repr(name[:40]) for name in itertools.islice(fields, 30)) or "none"
    return MarinError(f"It needs {wanted}, and its fields are: {listed}.{hint} A `transform` can rename them.")


def _says_something(message: Message) -> bool:
    return bool(message["content"].strip() or message.get("tool_calls"))


def _as_context(messages: Conversation) -> Conversation:
    """The turns of a prompt. Those that are the assistant's are not trained on."""
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]


def _asked(fields: Fields) -> Conversation:
    """The turns of a record that has its prompt in a field of its own, or none."""
    name = next((name for name in _QUESTION if name in fields), None)
    if name is None:
        return []
    asked = _turns(fields[name], "user")
    details = [
        fields[other] for other in _DETAILS if other != name and isinstance(fields.get(other), str | int | float)
    ]
    if name == "instruction" and isinstance(question := fields.get("question"), str):
        details += [question] * all(question not in str(text) for text in (asked[-1]["content"], *details))
    if details := [text for text in map(str, details) if text.strip()]:
        asked[-1]["content"] = "\n\n".join(filter(None, [asked[-1]["content"], *details]))
    history = parsed(fields.get("history") or [])  # Alpaca's earlier exchanges, as pairs
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise MarinError(f"Its `history` is {reprlib.repr(history)}. Give a list of [question, answer].")
    earlier = [
        turn for question, answer in history for turn in (*_turns(question, "user"), *_turns(answer, "assistant"))
    ]
    return _with_system(fields, earlier + asked)


def _with_system(fields: Fields, messages: Conversation) -> Conversation:
    system = _first(fields, _SYSTEM)
    is_wanted = system and str(system).strip() and messages[0]["role"] != "system"
    return [*_turns(system, "system"), *messages] if is_wanted else messages


def _turns(value: Any, role: str) -> Conversation:
    """The turns that a field holds. Text or a number is one turn of `role`."""
    found = _from_cell(value)
    first = found[0] if isinstance(found, list) and found else found
    # Text that merely spells JSON stays text.
    if (
        isinstance(first, dict)
        and (role_given := _first(first, _ROLE))
        and (found is value or str(role_given) in ROLES)
    ):
        return _listed(found)
    return checked_messages([{"role": role, "content": str(value) if isinstance(value, int | float) else value}])


def _from_cell(value: Any) -> Any:
    """The list that a table's cell holds, as JSON or as pandas writes one. Anything else is returned as it is."""
    if isinstance(value, str) and re.match(r"\s*\[\s*\{'", value) and len(value) <= _LONGEST_LITERAL:
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(value.replace("}\n {", "}, {"))  # NumPy's arrays print no commas
    return parsed(value) if isinstance(value, str) and value.lstrip().startswith("[") else value


def _listed(turns: Any) -> Conversation:
    """Messages from a list of turns in OpenAI's or ShareGPT's words, or from one list for each of their fields."""
    turns = _from_cell(turns)
    if isinstance(turns, dict) and isinstance(_first(turns, _ROLE), list):
        columns = {name: column for name, column in turns.items() if isinstance(column, list)}
        if len(set(map(len, columns.values()))) > 1:
            raise MarinError(f"The lists {', '.join(columns)} of its messages differ in length.")
        turns = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    turns = [turns] if isinstance(turns, dict) else turns
    return checked_messages(list(map(_renamed, turns)) if isinstance(turns, list) else turns)


def _renamed(turn: Any) -> Any:
    if not isinstance(turn, dict):
        return turn
    given = {name: value for name, value in turn.items() if value is not None}
    role, content = _first(given, _ROLE), _first(given, _CONTENT)
    others = {name: value for name, value in given.items() if name not in (*_ROLE, *_CONTENT)}
    if role in ("function_call", "tool_call"):
        return others | {"role": "assistant", "tool_calls": content}
    return others | {"role": role, "content": content}


def _transcript(text: str) -> Conversation:
    """The turns of a text that starts each with `Human:` or `Assistant:` after an empty line, as HH-RLHF does."""
    _, *pieces = _TRANSCRIPT_TURN.split(text)
    return checked_messages([{"role": role, "content": said} for role, said in itertools.batched(pieces, 2)])


def _apart(sides: list[Conversation], fields: Fields) -> tuple[Conversation, list[Conversation]]:
    """The turns with which two whole conversations start, and what follows those in each."""
    shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(*sides, strict=False)))
    return _with_system(fields, sides[0][:shared]) if shared else [], [side[shared:] for side in sides]
