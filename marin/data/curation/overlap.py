"""The step that finds which documents and items of evaluation sets are in the training text too."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from marin import Context, ExecutorStep, Input
from marin.basics.stored import read_stored, write_stored
from marin.data.curation.held_out import Trained, index_of, search_training_text
from marin.data.curation.word_rule import follows_unicode, splits_words
from marin.data.stored.shards import STATS, list_shards
from marin.data.tasks.step import read_items

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True)
class OverlapConfig:
    texts: Mapping[str, Input]
    tasks: Mapping[str, Input]
    trained: tuple[Input, ...]


@splits_words()
def search_for_sets(config: OverlapConfig, ctx: Context) -> None:
    import numpy as np

    from marin.data.stored.documents import read_batches

    trained = tuple(Trained(documents, passages=True) for documents in config.trained)
    texts, tasks = config.texts.values(), config.tasks.values()
    found = search_training_text(lambda: index_of(texts, tasks, follows_unicode(ctx)), trained, ctx)
    for name, result in {**config.texts, **config.tasks}.items():
        seen = np.concatenate([found.covers(batch) for shard in list_shards(result) for batch in read_batches(shard)])
        if name in config.tasks:
            seen |= found.quotes(read_items(result))
        (ctx.output / name).mkdir(parents=True, exist_ok=True)
        rows = np.flatnonzero(seen).tolist()
        write_stored(ctx.output / name / STATS, {"documents": len(seen), "overlapping": len(rows), "rows": rows})


def read_overlap(result: Input) -> "np.ndarray":
    """For each document or item of one set, whether the training text has it."""
    import numpy as np

    stats = read_stored(result.path / STATS)
    seen = np.zeros(stats["documents"], bool)
    seen[stats["rows"]] = True
    return seen


def find_overlap(
    name: str, texts: Mapping[str, Input], tasks: Mapping[str, Input], trained: tuple[Input, ...]
) -> dict[str, Input]:
    """One pass over the training text serves all the sets."""
    step = ExecutorStep(name, search_for_sets, OverlapConfig(dict(texts), dict(tasks), trained), version="1")
    return {key: step.output / key for key in (*texts, *tasks)}
