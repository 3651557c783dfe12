"""The step that reads files of chats, preferences or prompts. It needs no model, so all models share its work.

It is a corpus's reader, and stores each record as a document that holds a `Sample` as JSON.
"""

import dataclasses
import functools
import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from marin import Context, ExecutorStep, MarinError
from marin.data.reading.names import reads_by_name
from marin.data.reading.step import read
from marin.data.spec import ReadConfig, Source
from marin.posttrain.shapes import HEADINGS, READERS, Conversation, fields_of, tools_of

if TYPE_CHECKING:
    from marin.data.reading.formats import BadRecord

SHARD_MEGABYTES = 16.0


@dataclass(frozen=True)
class Sample:
    """One record, whatever its shape was. Only a prompt keeps the `record` itself, for the reward."""

    conversations: list[Conversation]
    tools: list[Any] | None
    record: dict[str, Any] | None
    where: str  # its file and line

    @classmethod
    def of(cls, document: bytes) -> "Sample":
        return cls(**json.loads(document))


@dataclass(frozen=True, kw_only=True)
class ReadSamplesConfig(ReadConfig):
    kind: str


@reads_by_name
def read_samples(config: ReadSamplesConfig, ctx: Context) -> None:
    from marin.data.reading.ingest import Interpreter, ingest

    ingest(config, ctx, Interpreter(functools.partial(_document, config.kind), HEADINGS))


def _document(kind: str, record: Any, where: str) -> "str | BadRecord":
    """The record's sample as JSON, which is empty if there is nothing to learn from it."""
    from marin.data.reading.formats import BadRecord

    try:
        fields = fields_of(record)
        conversations = READERS[kind](fields)
        kept = dict(record if isinstance(record, dict) else fields) if kind == "prompts" else None
        sample = Sample(conversations, tools_of(fields), kept, where)
        return json.dumps(vars(sample), ensure_ascii=False, default=str) if conversations else ""
    except MarinError as error:
        return BadRecord(as_problem(error))
    except RecursionError:
        return BadRecord("it is nested hundreds of levels deep")


def as_problem(error: MarinError) -> str:
    """An error's message, to follow a record's place and a colon."""
    return (str(error)[:1].lower() + str(error)[1:]).removesuffix(".")


def samples(name: str, kind: str, files: Source) -> ExecutorStep:
    usual = read(name, files, shard_megabytes=SHARD_MEGABYTES)
    config = ReadSamplesConfig(**vars(usual.config) | {"text_field": "text", "score_field": None}, kind=kind)
    return dataclasses.replace(usual, fn=read_samples, config=config, version="1")
