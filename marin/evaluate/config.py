"""What scoring and sampling are told, and what sampling returns. Planning imports this, so it needs no JAX."""

import math
from dataclasses import dataclass
from typing import Any

from marin import Input, MarinError, added, unhashed
from marin.data.tasks.eval_sets import EvalSet
from marin.model.levanter.declared import AnyModel
from marin.train import Operation

MOST_TOKENS = 100_000
# An open model is scored at no more than this unless `context` asks. Some take 128k tokens, whose attention and logits
# would not fit in memory.
OPEN_CONTEXT = 4096


@dataclass(frozen=True)
class Subject:
    """A model to score, under the label that its scores will have."""

    label: str
    model: AnyModel
    checkpoint: Input
    tokenizer: Input
    context: int
    is_open: bool


@dataclass(frozen=True)
class EvaluateConfig:
    subjects: tuple[Subject, ...]
    sets: dict[str, EvalSet]
    operation: Operation = unhashed(Operation())
    by_position: bool = added(False)


@dataclass(frozen=True)
class Sample:
    """A prompt and its completion. `ended` says that the model closed the document before `max_tokens`."""

    prompt: str
    completion: str
    ended: bool


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How the next token is chosen."""

    max_tokens: int = 48
    temperature: float = 0.8  # 0 takes the likeliest token
    top_p: float = 0.95  # only the likeliest tokens that together have this probability
    top_k: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        rules = {
            "max_tokens": (_is_within(self.max_tokens, 1, MOST_TOKENS), f"a whole number from 1 to {MOST_TOKENS:,}"),
            "temperature": (_is_within(self.temperature, 0, 100, int | float), "a number from 0 to 100"),
            "top_p": (_is_within(self.top_p, 0, 1, int | float) and self.top_p > 0, "above 0 and at most 1"),
            "top_k": (self.top_k is None or _is_within(self.top_k, 1, math.inf), "a whole number above 0"),
            "seed": (_is_within(self.seed, 0, 2**32 - 1), "a whole number from 0 to 2^32 - 1"),
        }
        for name, (holds, wanted) in rules.items():
            if not holds:
                raise MarinError(f"{name} is {getattr(self, name)!r}. Make it {wanted}.")


def check_prompt(prompt: str) -> None:
    if not isinstance(prompt, str):
        raise MarinError(f"A prompt must be text, and one is {prompt!r}.")
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise MarinError(f"The prompt is not valid Unicode at character {error.start + 1}. Give it as UTF-8.") from None


def _is_within(value: float, low: float, high: float, kind: Any = int) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool) and low <= value <= high
