"""Cutting held-out text in two, so that a choice that is made on one half can be judged on the other."""

from collections.abc import Mapping
from dataclasses import dataclass

from marin import Context, ExecutorStep, Input
from marin.data.stored.shards import list_shards, write_stats
from marin.errors import MarinError

_HALVES = ("first", "second")


@dataclass(frozen=True)
class HalvesConfig:
    sets: Mapping[str, Input]


def cut_in_two(config: HalvesConfig, ctx: Context) -> None:
    from marin.data.stored.documents import read_batches, write_documents

    for name, result in config.sets.items():
        # Copies of a document count once, since they could otherwise land on both sides.
        documents = list(
            {
                text: score for shard in list_shards(result) for batch in read_batches(shard) for text, score in batch
            }.items()
        )
        if len(documents) == 1:
            whole, score = documents[0][0].decode(), documents[0][1]
            middle = len(whole) // 2
            documents = [(text.encode(), score) for text in (whole[:middle], whole[middle:]) if text]
        if len(documents) < 2:
            raise MarinError(f"The held-out set {name} is too short to be cut in two. Add text to it, or leave it out.")
        for first, half in enumerate(_HALVES):
            folder = ctx.output / half / name
            write_stats(folder, write_documents(folder, documents[first::2]))


def halves(name: str, sets: Mapping[str, Input]) -> tuple[dict[str, Input], dict[str, Input]]:
    """The documents of each set, dealt in turn to two halves. A set of one document is cut in its middle."""
    step = ExecutorStep(name, cut_in_two, HalvesConfig(dict(sets)), version="1")
    first, second = ({key: step.output / half / key for key in sets} for half in _HALVES)
    return first, second


def whole_of(text: Input) -> Input:
    """The set that `text` is half of, or else `text` itself."""
    config = text.step.config if text.step else None
    return config.sets[text.subpath.partition("/")[2]] if isinstance(config, HalvesConfig) else text
