"""What one update of a stored `sft` or `dpo` run trained on, as text, for `marin batch`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from marin.data.tokens.tokenizer import load_tokenizer
from marin.posttrain.examples import Example, read_examples
from marin.posttrain.packing import rows_of
from marin.train.config import shuffle_seed
from marin.train.records.run_records import RunRecord

if TYPE_CHECKING:
    from tokenizers import Tokenizer


def trace_rows(record: RunRecord, step: int, limit: int | None) -> Iterator[dict[str, Any]]:
    """Each row of the `step`-th batch: its sequences, in pieces of text that were either trained on or masked."""
    config, tokenizer = record.config, load_tokenizer(record.resolve(record.tokenizer))
    split = read_examples(record.resolve(record.inputs["lessons.examples"])).train
    seed = shuffle_seed(config["seed"], config.get("phase", 0))
    rows = rows_of(config["method"]["kind"], split, config["model"]["context"], seed)
    for indices in rows.examples_in(range((step - 1) * config["batch"], step * config["batch"])[:limit]):
        yield {"conversations": [each for example in split.take(indices) for each in _described(example, tokenizer)]}


def _described(example: Example, tokenizer: Tokenizer) -> Iterator[dict[str, Any]]:
    sides = [{"answer": "chosen"}, {"answer": "rejected"}] if len(example.ids) == 2 else [{}]
    for side, ids, marks in zip(sides, example.ids, example.trained, strict=True):
        trained, pieces, shown, end = [False, *marks[1:].tolist()], [], "", 0
        for is_trained, tokens in itertools.groupby(trained):
            start, end = end, end + len(list(tokens))
            # Some tokenizers drop the space that a text begins with, so each piece is decoded behind all before it.
            text = tokenizer.decode(ids[:end].tolist(), skip_special_tokens=False)
            pieces.append({"text": text[len(shown) :], "trained": is_trained, "ids": ids[start:end].tolist()})
            shown = text
        counts = {"tokens": len(ids), "trained_tokens": sum(trained)}
        yield {"source": example.source, "where": example.where, **side, **counts, "pieces": pieces}
