"""What the step that tokenizes chats, preferences or prompts is told."""

from dataclasses import dataclass

from marin import Input


@dataclass(frozen=True)
class SampleSource:
    name: str
    samples: Input
    weight: float | None  # None: by its size
    max_bad_records: int  # those that the chat template refuses count too
    is_held_out: bool


@dataclass(frozen=True)
class TokenizeSamplesConfig:
    kind: str
    sources: tuple[SampleSource, ...]
    tokenizer: Input
    context: int | None
    held_out: float | None  # of each source's prompts: a share, or from 1 on their number. None: the default
    evaluation: Input | None  # the index of what is kept out
    tasks: tuple[Input, ...]  # the items that went into that index
