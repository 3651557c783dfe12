"""What an export step is told."""

import re
from dataclasses import dataclass

from marin import Input, MarinError
from marin.basics.number_checks import is_number

DTYPES = {"float32": 4, "bfloat16": 2}  # bytes a number
MOST_SHARD_MEGABYTES = 50_000  # the hub takes no larger file
_LICENSE = re.compile(r"[a-z0-9][a-z0-9.+-]{0,63}")


@dataclass(frozen=True)
class ExportConfig:
    """What to export, and how.

    The model's shape and history are not here: they are read from the checkpoint's own records, so they always match
    the weights.
    """

    checkpoint: Input
    tokenizer: Input
    mixtures: tuple[Input, ...]
    origin: Input | None  # of the open model that the run started from
    evaluation: Input | None
    label: str | None  # of the checkpoint in `evaluation`
    dtype: str
    shard_megabytes: float
    title: str
    license: str | None

    def __post_init__(self) -> None:
        if not isinstance(self.dtype, str) or self.dtype not in DTYPES:
            raise MarinError(f"An export's dtype is {self.dtype!r}. Choose {' or '.join(map(repr, DTYPES))}.")
        size = self.shard_megabytes
        if not is_number(size) or not 0.001 <= size <= MOST_SHARD_MEGABYTES:
            raise MarinError(f"shard_megabytes is {size!r}. Make it a number from 0.001 to {MOST_SHARD_MEGABYTES:,}.")
        if not isinstance(self.title, str) or not self.title.strip():
            raise MarinError(f"An export's title is {self.title!r}. Give the model's name, or leave it out.")
        if self.license is not None and not (isinstance(self.license, str) and _LICENSE.fullmatch(self.license)):
            raise MarinError(f"An export's license is {self.license!r}. Give the hub's name for it, like 'apache-2.0'.")
