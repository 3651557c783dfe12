"""What the evaluate step writes, and its reader."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from marin.basics.stored import from_plain, read_stored, write_stored
from marin.executor.upkeep.named import Prefix, Result, result_file

if TYPE_CHECKING:
    from upath import UPath

SCORES_FILE = "scores.json"


@dataclass(frozen=True, kw_only=True)
class Mean:
    """Losses in nats a token and in bits a byte. Each `_se` is a standard error, or None for a single document."""

    loss: float
    loss_se: float | None
    bits_per_byte: float
    bits_per_byte_se: float | None


@dataclass(frozen=True)
class PositionLoss:
    """The loss on the `tokens` that were predicted from `first` to `last` earlier tokens of their document."""

    first: int
    last: int
    tokens: int
    loss: float


@dataclass(frozen=True, kw_only=True)
class SetScore(Mean):
    """The scores on a text.

    `overlapping` counts its documents that are also in the training text, and `unseen` scores the others.
    """

    loss_with_ends: float  # each document's end-of-document token counts too, as it does in training
    tokens: int
    bytes: int
    documents: int
    overlapping: int | None = None  # None: the set was kept out of the training text, or not searched for
    unseen: SetScore | None = None
    lossy: bool = False  # the tokenizer loses some of the text, which flatters bits per byte
    by_position: list[PositionLoss] | None = None  # if `evaluate` was asked for it


@dataclass(frozen=True)
class Estimate:
    """A mean over a task's items, and its standard error, which is None for a single item."""

    value: float
    se: float | None


@dataclass(frozen=True, kw_only=True)
class Written:
    """How the answers to a generative task were written and judged. A function goes by its name."""

    samples: int
    temperature: float
    max_tokens: int
    chat: bool  # asked through the model's chat template
    extract: str | None
    metric: str
    is_share: bool  # every score is from 0 to 1, which the user's metric need not be
    cut_off: int  # answers that reached `max_tokens` or the end of the context
    unanswered: int  # those in which the extractor found nothing
    first_text: str  # what the model wrote for the first item

    @property
    def summary(self) -> str:
        """The rest of a sentence about the model, for the report and the model card."""
        answers = "1 answer" if self.samples == 1 else f"{self.samples:,} answers"
        drawn = f"at temperature {self.temperature:g}" if self.temperature else "greedily"
        found = f" by the extractor {self.extract} and" if self.extract else " by"
        counts = {"Cut off for their length": self.cut_off, "With no answer to extract": self.unanswered}
        return (
            f"wrote {answers} to each item, {drawn}{', in its chat template' if self.chat else ''}, of at most "
            f"{self.max_tokens:,} tokens, judged{found} the metric {self.metric}."
        ) + "".join(f" {remark}: {count:,}." for remark, count in counts.items() if count)


@dataclass(frozen=True, kw_only=True)
class TaskScore:
    """The scores on a task.

    `truncated` counts the items that did not fit the context. `overlapping` and `unseen` mean what they do for a text.
    A generative task's `accuracy` is its metric's mean, and `metrics` has its further figures, such as pass@4.
    """

    accuracy: float
    accuracy_se: float | None
    normalised_accuracy: float
    normalised_accuracy_se: float | None
    chance: float
    bits_per_byte: float | None  # of the right answers. A generative task in a chat, or without answers, has none
    items: int
    shots: int
    truncated: int
    overlapping: int | None = None
    unseen: TaskScore | None = None
    # How the task was asked, and its first item as the model got it. Scores of the first release have none of these.
    shape: str | None = None
    first_prompt: str | None = None
    first_answer: str | None = None
    metrics: dict[str, Estimate] = field(default_factory=dict, hash=False)
    written: Written | None = None


@dataclass(frozen=True, kw_only=True)
class Scores:
    """One model's scores. `macro` weighs each of `sets` equally, and `micro` each token or byte."""

    context: int
    open_model: bool
    sets: dict[str, SetScore]
    tasks: dict[str, TaskScore]
    macro: Mean | None
    micro: Mean | None

    @property
    def loss(self) -> float:
        return self.macro.loss if self.macro else math.nan

    @property
    def bits_per_byte(self) -> float:
        return self.macro.bits_per_byte if self.macro else math.nan

    @property
    def by_position(self) -> list[PositionLoss]:
        """Over all the texts, with every token weighing the same. It is empty unless `evaluate` was asked for it."""
        spans: dict[tuple[int, int], list[PositionLoss]] = {}
        for span in (span for score in self.sets.values() for span in score.by_position or ()):
            spans.setdefault((span.first, span.last), []).append(span)
        return [
            PositionLoss(*ends, tokens, sum(span.loss * span.tokens for span in same) / tokens)
            for ends, same in sorted(spans.items())
            if (tokens := sum(span.tokens for span in same))
        ]


def write_scores(folder: UPath, scores: Mapping[str, Scores]) -> None:
    def fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        # Only generative tasks store these, so the scores of other sets keep their bytes from release to release.
        return {name: value for name, value in pairs if value or name not in ("metrics", "written")}

    models = {label: asdict(row, dict_factory=fields) for label, row in scores.items()}
    write_stored(folder / SCORES_FILE, {"models": models})


def read_scores(result: Result, *, prefix: Prefix = None) -> dict[str, Scores]:
    """The scores of an evaluate step, by the labels of its models and in their order."""
    return from_plain(dict[str, Scores], read_stored(result_file(result, SCORES_FILE, prefix))["models"])
