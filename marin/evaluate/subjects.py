"""Loading a model that is to be scored, and its tokenizer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from marin import Context
from marin.data.tokens.encoder import Encoder, load_encoder
from marin.data.tokens.settings import stop_ids
from marin.data.tokens.tokenizer import TOKENIZER, load_tokenizer, read_tokenizer
from marin.evaluate.config import Subject
from marin.train.config import SLOW_SECONDS, Operation

if TYPE_CHECKING:
    from marin.generate.text_model import TextModel


@contextlib.contextmanager
def loaded(subject: Subject, operation: Operation, ctx: Context) -> Iterator[TextModel]:
    """The model, sharded as in training. Its mesh is the ambient one within the block."""
    from marin.generate.text_model import TextModel
    from marin.train.checkpoints.state import load_model
    from marin.train.core.devices import model_mesh
    from marin.train.sizing.start import sound_kernels

    ctx.allow(SLOW_SECONDS)
    markers = read_tokenizer(subject.tokenizer)
    with model_mesh(subject.model, operation) as mesh:
        kernels = sound_kernels(subject.model, operation.kernels, ctx)
        network = load_model(subject.model, kernels, subject.checkpoint.path, mesh)
        tokenizer, folder = load_tokenizer(subject.tokenizer), subject.tokenizer.path
        yield TextModel(
            network, mesh, tokenizer, markers.bos_id, markers.eos_id, end_ids=stop_ids(folder), folder=folder
        )


def encoder_of(subject: Subject, special_tokens: bool = False) -> Encoder:
    saved = (subject.tokenizer.path / TOKENIZER).read_bytes()
    return load_encoder(saved, read_tokenizer(subject.tokenizer), special_tokens)
