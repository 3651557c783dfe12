"""What scoring and sampling are told, and what sampling returns. Planning imports this, so it needs no JAX."""

from collections.abc import Sequence
from dataclasses import dataclass

from marin import Input, added, unhashed
from marin.data.tasks.eval_sets import EvalSet
from marin.data.tasks.generation import Writing
from marin.generate.requests import check_sampling
from marin.model.levanter.declared import AnyModel
from marin.train import Operation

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
    answers: Input | None = added(None)  # what the models wrote for the generative tasks


@dataclass(frozen=True)
class Questions:
    """A generative task without its extractor and metric, which have no bearing on what a model writes."""

    prompts: Input
    writing: Writing


@dataclass(frozen=True)
class AnswersConfig:
    subjects: tuple[Subject, ...]
    tasks: dict[str, Questions]
    operation: Operation = unhashed(Operation())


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
    stop: Sequence[str] = added(())  # the text ends before the first of these

    def __post_init__(self) -> None:
        check_sampling(vars(self))
        object.__setattr__(self, "stop", tuple(self.stop))
