"""Chats, preference pairs, rollouts, and tasks' prompts and answers, as tables of conversations."""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from upath import UPath

from data_browser.tables.sources import ShardTable
from data_browser.tables.table import Address, Document, Layout, Table, Tokens, Turn
from marin.data.stored.documents import BATCH_BYTES, read_rows
from marin.data.tasks.step import Prompt
from marin.data.tokens.messages import ROLES, Message
from marin.evaluate import Answer
from marin.evaluate import Sample as Completion
from marin.evaluate.answers.stored import Texts
from marin.posttrain import Rollout
from marin.posttrain.examples import Example, Split
from marin.posttrain.reading import Sample

if TYPE_CHECKING:
    from tokenizers import Tokenizer

NOUNS = {"chats": "chat", "preferences": "pair", "prompts": "prompt"}
ROLLOUTS = Layout("rollout", ("step", "reward", "advantage", "length", "fate"), ("ended", "cut_off"))
ANSWERS = Layout("answer", ("item", "score", "length", "fate"), ("right", "wrong", "unanswered"))
_SIDES = ("chosen", "rejected")
_EXAMPLES_AT_ONCE = 256
# How a turn opens and closes in Marin's template, and in those of ChatML, Llama 3 and Gemma.
_OPENING = re.compile(
    r"<\|(system|user|assistant|tool)\|>|<\|im_start\|>(\w+)\n|<\|start_header_id\|>(\w+)<\|end_header_id\|>\n*"
    r"|<start_of_turn>(\w+)\n"
)
_CLOSING = re.compile(r"(?:<\|(?:end|im_end|eot_id)\|>|<end_of_turn>)\s*\Z")
_LONE_MARKER = re.compile(r"\s*(<[^<>\s]*>\s*)?")


def rendered_turns(text: str) -> list[Turn]:
    """The turns of a prompt that a chat template has rendered. With an unknown template or none, it is one turn."""
    openings = list(_OPENING.finditer(text))
    if not openings:
        return [Turn("prompt", text)]
    before = text[: openings[0].start()]
    turns = [] if _LONE_MARKER.fullmatch(before) else [Turn("prompt", before)]
    for opening, end in zip(openings, [*(each.start() for each in openings[1:]), len(text)], strict=True):
        role = next(filter(None, opening.groups()))
        if body := text[opening.end() : end]:  # a prompt ends with the opening of the answer
            turns.append(Turn(ROLES.get(role, role), _CLOSING.sub("", body)))
    return turns


def _lines(value: Any, path: str = "") -> Iterator[str]:
    """Nested fields as lines of `path: value`, with their text as it reads and not as JSON escapes it."""
    if isinstance(value, dict) and value:
        for name, inner in value.items():
            yield from _lines(inner, f"{path}.{name}" if path else name)
    elif isinstance(value, list) and value:
        for index, inner in enumerate(value):
            yield from _lines(inner, f"{path}[{index}]" if len(value) > 1 else path)
    else:
        yield f"{path}: " * bool(path) + (value if isinstance(value, str) else json.dumps(value))


def _note(role: str, value: Any) -> list[Turn]:
    return [Turn(role, "\n".join(_lines(value)))] if value else []


def _message_turns(message: Message) -> list[Turn]:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    others = {name: value for name, value in message.items() if name not in ("role", "content", "tool_calls")}
    role, said = message["role"], [message["content"]] * bool(message["content"] or not calls)
    if others.pop("weight", None) == 0 and role == "assistant":
        others["trained on"] = False
    return [*(Turn(role, text) for text in said), *_note("tool call", calls), *_note("fields", others)]


def _paired(sides: list[list[Turn]]) -> list[Turn]:
    """One conversation as it is. Of two, the turns that they share and then each one's own."""
    if len(sides) == 1:
        return sides[0]
    shared = next((n for n, (one, other) in enumerate(zip(*sides, strict=False)) if one != other), min(map(len, sides)))
    own = [Turn(t.role, t.text, side) for side, turns in zip(_SIDES, sides, strict=True) for t in turns[shared:]]
    return sides[0][:shared] + own


class SampleTable(ShardTable):
    """Chats, pairs or prompts as they were read. Their shards hold JSON, so they are searched once it is decoded."""

    texts, column = Table.texts, Table.column

    def documents(self, shard: int, rows: Sequence[int]) -> Iterator[Document]:
        for _, text in read_rows(self.shard(shard), rows):
            sample = Sample.of(text)
            sides = [[turn for message in side for turn in _message_turns(message)] for side in sample.conversations]
            turns = [*_note("tools", sample.tools), *_paired(sides), *_note("record", sample.record)]
            yield Document(turns, origin=sample.where)


class ExampleTable(Table):
    """Chats, pairs or prompts as a model trains on them, decoded from their tokens."""

    def __init__(self, address: Address, split: Split, tokenizer: "Tokenizer", tokenizer_url: str) -> None:
        self._split, self._tokenizer, self._tokenizer_url = split, tokenizer, tokenizer_url
        firsts = range(0, len(split), _EXAMPLES_AT_ONCE)
        super().__init__(address, [min(_EXAMPLES_AT_ONCE, len(split) - first) for first in firsts])

    def documents(self, shard: int, rows: Sequence[int]) -> Iterator[Document]:
        for example in self._split.take(self.starts[shard] + np.array(rows)):
            turns = [*_paired(list(self._sides(example))), *_note("record", example.record)]
            yield Document(turns, {"tokens": sum(map(len, example.ids))}, f"{example.source}: {example.where}")

    def _sides(self, example: Example) -> Iterator[list[Turn]]:
        for ids, trained in zip(example.ids, example.trained, strict=True):
            if _OPENING.search(text := self._decode(ids)):
                yield rendered_turns(text)
            else:  # whatever the template, what is trained on is the assistant's
                cuts = np.flatnonzero(np.diff(trained)) + 1
                runs = zip(np.split(ids, cuts), np.split(trained, cuts), strict=True)
                yield [Turn("assistant" if marks[0] else "prompt", self._decode(run)) for run, marks in runs]

    def _decode(self, ids: np.ndarray) -> str:
        return self._tokenizer.decode(ids.tolist(), skip_special_tokens=False)

    def tokens(self, number: int) -> list[Tokens]:
        example = self._split[number]

        def sequence(label: str, ids: np.ndarray, trained: np.ndarray) -> Tokens:
            return Tokens(label, self._tokenizer_url, len(ids), lambda a, b: ids[a:b].tolist(), trained.tolist())

        return list(map(sequence, _SIDES if len(example.ids) == 2 else [""], example.ids, example.trained))


class LineTable(Table):
    """Files of JSON Lines, with a document for each line. They are read once to cut them into shards."""

    def __init__(self, address: Address, files: list[UPath], document: Callable[[dict[str, Any]], Document]) -> None:
        self._document, self._ranges, counts = document, [], []
        for file in files:
            with file.open("rb") as stream:
                start = 0
                while block := stream.read(BATCH_BYTES) + stream.readline():
                    self._ranges.append((file, start, start := start + len(block)))
                    counts.append(len(block.splitlines()))
        super().__init__(address, counts)

    def documents(self, shard: int, rows: Sequence[int]) -> Iterator[Document]:
        file, start, end = self._ranges[shard]
        lines = file.fs.cat_file(file.path, start=start, end=end).splitlines()
        return (self._document(json.loads(lines[row])) for row in rows)


class ListTable(Table):
    """A few documents that are held in memory."""

    def __init__(self, address: Address, documents: list[Document]) -> None:
        self._documents = documents
        super().__init__(address, [len(documents)])

    def documents(self, shard: int, rows: Sequence[int]) -> Iterator[Document]:
        return (self._documents[row] for row in rows)


def rollout_document(row: dict[str, Any]) -> Document:
    rollout = Rollout(**row)
    values = {name: row[name] for name in ("step", "reward", "advantage")} | {"fate": int(not rollout.ended)}
    return Document([*rendered_turns(rollout.prompt), Turn("assistant", rollout.answer)], values, rollout.where)


def answer_document(row: dict[str, Any]) -> Document:
    answer = Answer(**row)
    fate = "unanswered" if answer.answer is None else "right" if answer.score >= 1 else "wrong"
    extracted = None if answer.answer == answer.text else answer.answer
    notes = [*_note("extracted", extracted), *_note("reference", "\n".join(answer.references))]
    return Document(
        [*rendered_turns(answer.prompt), Turn("assistant", answer.text), *notes],
        {"item": answer.item + 1, "score": answer.score, "fate": ANSWERS.fates.index(fate)},
        f"Sample {answer.sample + 1}" + ", cut off" * (answer.finish == "length"),
    )


def written_document(row: dict[str, Any]) -> Document:
    written = Texts(**row)
    return Document([*rendered_turns(written.prompt), *(Turn("assistant", text) for text in written.texts)])


def prompt_document(row: dict[str, Any]) -> Document:
    prompt = Prompt(**row)
    roles = itertools.cycle(("user", "assistant"))
    asked = list(map(Turn, roles, prompt.turns)) or [Turn("prompt", prompt.shared)]
    right = {prompt.answer, *prompt.also_right}
    choices = enumerate(zip(prompt.openings, prompt.continuations, strict=True))
    return Document(asked + [Turn("right answer" if n in right else "choice", "".join(text)) for n, text in choices])


def completion_document(sample: Completion) -> Document:
    return Document([*(rendered_turns(sample.prompt) if sample.prompt else ()), Turn("assistant", sample.completion)])
