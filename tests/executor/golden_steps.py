"""Steps whose keys are fixed by test_keys.py. Run as a script, it prints them. Do not edit what they reach."""

import enum
import functools
import json
import math
import re
from abc import ABC, abstractmethod
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from marin import ExecutorStep, Input, source
from marin.executor.planning.keys import Identifier
from marin.markers import added, unhashed

HERE = Path(__file__).parent
WORD = re.compile(r"\w+")
STOP_WORDS = {"a", "an", "the"}


class Case(enum.StrEnum):
    LOWER = enum.auto()

    def apply(self, text):
        return text.lower()


class Span(NamedTuple):
    start: int
    scale: float = 1


@dataclass(frozen=True, slots=True)
class Config:
    text: Input
    case: Case = Case.LOWER
    weights: dict[str, float] = field(default_factory=lambda: {"web": 1, "códe": 1e-7})
    extra: Any = (Span(1), {2: math.nan}, frozenset("xy"), Path("a/b"), b"\0", 10**30)
    threads: int = unhashed(4)
    dropout: float = added(0.0)

    @property
    def total(self):
        return sum(self.weights.values())


class Cleaner[T](ABC):
    limit = 3

    @abstractmethod
    def clean(self, text: T): ...


class Trimmer(Cleaner[str]):
    def __init__(self, width):
        super().__init__()
        self.width = width

    @functools.cached_property
    def padding(self):
        return " " * self.width

    def clean(self, text):
        return f"{text!r:>{self.width}}{text=}" f"{{{self.limit}}}" "."  # fmt: skip


@contextmanager
def opened(path):
    yield path


@functools.cache
def words(text, *, pattern=WORD, kind=Path):
    match pattern.findall(text):
        case [first, *rest] if size := len(rest):
            return kind(first), size
    return [word for word in text.split() if word not in STOP_WORDS]


def count(config, ctx, scale=2):
    from statistics import mean

    with opened(HERE / "words"):
        return mean([scale, len(words(Trimmer(4).clean(config.text)))]), Config, Span(0), math.floor(config.total)


def scaled(factor):
    return lambda config, ctx: count(config, ctx) * factor


CONFIG = Config(source("notes.txt"))
STEPS = [
    ExecutorStep("versioned", count, {"text": source("notes.txt"), "lr": 0.003}, version="1"),
    ExecutorStep("versioned-config", count, CONFIG, version="1"),
    ExecutorStep("function", count, CONFIG),
    ExecutorStep("partial", functools.partial(count, scale=3), CONFIG),
    ExecutorStep("closure", scaled(2), CONFIG),
    ExecutorStep("code-in-config", count, {"clean": Trimmer, "words": words, "round": math.floor}, version="1"),
]


def keys():
    return {step.name: Identifier().identify(step).key({"text": "0" * 32}) for step in STEPS}


if __name__ == "__main__":
    print(json.dumps(keys(), indent=4))
