"""The settings of a generative task: how the model writes its answers, and how they are judged."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from marin.data.settings import as_mapping, convert_fields, converted, require_range
from marin.data.tasks.answers import EXTRACTORS, GSM8K, METRICS, REGEX, STRICT
from marin.data.tasks.items import Record
from marin.errors import MarinError

type Extractor = Callable[[str], Any]
type Metric = Callable[[Record, Any], float]

_BLANK_LINE = "\n\n"  # it follows each solved example, so by default it ends an answer
MOST_TOKENS, MOST_SAMPLES, MOST_STOPS, LONGEST_STOP = 100_000, 1024, 16, 256


@dataclass(frozen=True, kw_only=True)
class Generation:
    """Makes a `Task` generative: the model writes on after each prompt, and what it wrote is scored.

    `extract` finds the answer in that text, and `metric` scores the answer. Each is a built-in's name, or a function:
    `extract(text)` gives the answer or None, and `metric(record, answer)` gives a number, with 1 for a right answer.
    """

    stop: Sequence[str] | None = None  # left out, a blank line, or in a chat only the end of the turn
    max_tokens: int = 256
    extract: Extractor | str | None = None  # left out, the whole text, or its final number for the metric `number`
    metric: Metric | str | None = None  # left out, `exact`
    samples: int | None = None  # answers to each item. Left out, the largest of `pass_at`, or 1
    pass_at: Sequence[int] | None = None  # each k of pass@k. Left out with several samples, 1 and their number
    temperature: float | None = None  # left out, 0 for one sample and 1 for several
    top_p: float = 1.0
    top_k: int | None = None
    seed: int = 0
    chat: bool = False  # ask as a user's turn, through the model's chat template
    system: str | None = None  # the chat's system message

    def __post_init__(self) -> None:
        convert_fields(self)
        for name, kind in (("stop", str), ("pass_at", int)):
            if (given := getattr(self, name)) is not None:
                listed = given if isinstance(given, list | tuple) else [given]
                object.__setattr__(self, name, tuple(converted(each, kind, name) for each in listed))
        self._check_sampling()
        self._check_judging()

    def _check_sampling(self) -> None:
        require_range("max_tokens", self.max_tokens, 1, MOST_TOKENS)
        require_range("samples", self.samples, 1, MOST_SAMPLES)
        for k in self.pass_at or ():
            require_range("pass_at", k, 1, self.samples or MOST_SAMPLES)
        require_range("temperature", self.temperature, 0, 100)
        require_range("top_p", self.top_p, 1e-6, 1)
        require_range("top_k", self.top_k, 1, 2**31)
        require_range("seed", self.seed, 0, 2**32 - 1)
        if len(self.stop or ()) > MOST_STOPS or not all(0 < len(text) <= LONGEST_STOP for text in self.stop or ()):
            raise MarinError(f"`stop` must be at most {MOST_STOPS} texts, of 1 to {LONGEST_STOP} characters each.")
        if self.temperature == 0 and self._samples > 1:
            raise MarinError(f"at `temperature` 0 all {self._samples} samples would be the same. Raise it.")
        if self.system is not None and not self.chat:
            raise MarinError("`system` is a message of a chat. Set `chat: true`, or put its text in the template.")

    def _check_judging(self) -> None:
        if isinstance(self.extract, str) and self.extract.startswith(REGEX):
            try:
                re.compile(self.extract.removeprefix(REGEX))
            except (re.error, RecursionError, OverflowError) as error:
                raise MarinError(f"the pattern of `extract` is not a valid regular expression: {error}.") from None
        elif not _is_function_or_one_of(self.extract, list(EXTRACTORS)):
            raise MarinError(
                f"`extract` is {repr(self.extract)[:60]}, and must be one of: {', '.join(EXTRACTORS)}, {REGEX}PATTERN. "
                "In Python it may be a function of the model's text."
            )
        if not _is_function_or_one_of(self.metric, list(METRICS)):
            raise MarinError(
                f"`metric` is {repr(self.metric)[:60]}, and must be one of: {', '.join(METRICS)}. In Python it may be "
                "a function of a record and an answer. For pass@k, list each k in `pass_at`."
            )

    @property
    def _samples(self) -> int:
        return self.samples or max(self.pass_at or (1,))

    @classmethod
    def of(cls, given: Any) -> "Generation":
        """From the settings that a data file has."""
        if isinstance(given, cls):
            return given
        return cls(**as_mapping(given, "`generate`", [field.name for field in dataclasses.fields(cls)]))


def _is_function_or_one_of(given: Any, names: list[str]) -> bool:
    return given is None or callable(given) or given in names


@dataclass(frozen=True)
class Writing:
    """Those settings of a `Generation` that decide what a model writes, with their defaults filled in."""

    stop: tuple[str, ...]
    max_tokens: int
    samples: int
    temperature: float
    top_p: float
    top_k: int | None
    seed: int
    chat: bool
    system: str | None


@dataclass(frozen=True)
class Judging:
    """Those that decide what it scores. They are kept apart, so that changing one writes no answer again."""

    extract: Extractor | str | None
    metric: Metric | str
    pass_at: tuple[int, ...]


def settled(given: Generation, shape: str) -> tuple[Writing, Judging]:
    """The settings in force for a task of this shape. The harness's GSM8K brings defaults of its own."""
    stop, metric = [] if given.chat else [_BLANK_LINE], given.metric or "exact"
    if shape == GSM8K:
        stop, metric = ["Question:", "</s>", "<|im_end|>"], given.metric or GSM8K
    usual_extract = {"number": "number", GSM8K: STRICT}.get(metric) if isinstance(metric, str) else None
    samples = given._samples
    writing = Writing(
        stop=tuple(stop if given.stop is None else given.stop),
        max_tokens=given.max_tokens,
        samples=samples,
        temperature=float(samples > 1 if given.temperature is None else given.temperature),
        top_p=given.top_p,
        top_k=given.top_k,
        seed=given.seed,
        chat=given.chat,
        system=given.system,
    )
    pass_at = given.pass_at if given.pass_at is not None else (1, samples) if samples > 1 else ()
    return writing, Judging(given.extract or usual_extract, metric, tuple(sorted(set(pass_at))))
