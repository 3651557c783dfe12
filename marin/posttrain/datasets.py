"""What post-training learns from, as an experiment declares it: chats, preferences and prompts."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, ClassVar

from marin import ExecutorStep, Input, MarinError
from marin.basics.numeric import is_number
from marin.data.settings import as_mapping
from marin.data.spec import Source, check_set_name

type Files = str | os.PathLike[str] | Input | ExecutorStep | Source

# Those settings of a `Source` that say how to read its files.
_SETTINGS = (
    "format",
    "encoding",
    "delimiter",
    "quoted",
    "pin",
    "transform",
    "max_bad_records",
    "max_document_megabytes",
)


class Dataset:
    """Files of records, and how to mix them, what to hold out of them and what to keep out of them.

    `files` is a path, a pattern, a URL, a step's output or a `Source`, or several of those by name. `weights` are the
    sources' shares of the examples, which otherwise follow their sizes. `held_out` is a share of each source's prompts,
    their number, or files. It defaults to a twentieth, and at most 1,000. `decontaminate` adds tasks, sets or corpora
    to those that were kept out of the model's earlier training, and False keeps nothing out. Other `settings` are a
    `Source`'s, and apply to all the files.
    """

    kind: ClassVar[str]

    def __init__(
        self,
        files: Files | Mapping[str, Files] | list[Files],
        *,
        weights: Mapping[str, float] | None = None,
        held_out: float | Files | None = None,
        decontaminate: Any = True,
        **settings: Any,
    ) -> None:
        title = type(self).__name__
        as_mapping(settings, title, (*_SETTINGS, "weights", "held_out", "decontaminate"))
        if isinstance(files, list | tuple):
            files = {f"{self.kind}-{number}": each for number, each in enumerate(files, start=1)}
        named = as_mapping(files, f"The files of {title}") if isinstance(files, Mapping) else {self.kind: files}
        if not named:
            raise MarinError(f"{title} has no files. Give a path, or several by name.")
        for name in named:
            check_set_name(name)
        self.sources = {name: _source(each, settings) for name, each in named.items()}
        self.weights = None if weights is None else _checked_weights(weights, self.sources, title)
        self.held_out = _checked_held_out(held_out, settings, title)
        self.decontaminate = decontaminate

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self.sources)})"


class Chats(Dataset):
    """Conversations for `sft`: `messages`, ShareGPT's `conversations`, a prompt and its completion, or Alpaca's."""

    kind = "chats"


class Preferences(Dataset):
    """Pairs for `dpo`: a `chosen` and a `rejected` answer to a prompt, or two whole conversations."""

    kind = "preferences"


class Prompts(Dataset):
    """Problems for `rl`: a `prompt`, `question` or `messages`. The reward is given the whole record."""

    kind = "prompts"


def _source(files: Any, settings: Mapping[str, Any]) -> Source:
    if isinstance(files, Source):
        return dataclasses.replace(files, **settings)
    return Source(files.output if isinstance(files, ExecutorStep) else files, **settings)


def _checked_weights(weights: Any, sources: Mapping[str, Source], title: str) -> dict[str, float]:
    given = as_mapping(weights, f"`weights` of {title}", sources)
    if given.keys() != sources.keys() or not all(is_number(weight) and 0 < weight < 1e100 for weight in given.values()):
        raise MarinError(f"{title}: weights is {given}. Give a number above 0 for each of: {', '.join(sources)}.")
    return {name: float(weight) for name, weight in given.items()}


def _checked_held_out(held_out: Any, settings: Mapping[str, Any], title: str) -> float | Source | None:
    if held_out is None:
        return None
    if not isinstance(held_out, int | float):
        return _source(held_out, settings)
    if held_out is True or not (0 <= held_out < 1 or (isinstance(held_out, int) and 0 < held_out < 2**53)):
        raise MarinError(f"{title}: held_out is {held_out}. Give a share below 1, a whole number of prompts, or files.")
    return float(held_out)
