"""What an export step is told."""

import dataclasses
import re
from dataclasses import dataclass

from marin import Input, MarinError, added
from marin.basics.numeric import is_number
from marin.model.levanter.declared import AnyModel
from marin.train.models import Model, model_of

DTYPES = {"float32": 4, "bfloat16": 2}  # bytes a number
MOST_SHARD_MEGABYTES = 50_000  # the hub takes no larger file
_LICENSE = re.compile(r"[a-z0-9][a-z0-9.+-]{0,63}")


@dataclass(frozen=True)
class ExportConfig:
    """What to export, and how.

    A checkpoint's shape and history are not here: they are read from its own records, so they always match the weights.
    """

    checkpoint: Input  # or the weights of any other model
    tokenizer: Input
    mixtures: tuple[Input, ...]
    origin: Input | None  # of the open model that the run started from
    evaluation: Input | None
    label: str | None  # of the checkpoint in `evaluation`
    dtype: str
    shard_megabytes: float
    title: str
    license: str | None
    model: AnyModel | None = added(None)  # the shape of weights that are not a checkpoint
    about: str | None = added(None)  # and what they are, for the card

    def as_model(self, output: Input) -> Model:
        source = model_of(self.checkpoint)
        about = source.about if self.dtype == "float32" else f"{source.about}, rounded to {self.dtype}"
        return dataclasses.replace(source, weights=output, training=None, about=about)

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
