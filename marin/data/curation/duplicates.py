"""The step that finds exact and near duplicates across sources."""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass

from marin import Context, ExecutorStep, Input
from marin.data.curation.spans import ROW_BITS, TABLE, Span, TableFile
from marin.data.spec import require_range
from marin.data.stored.shards import list_shards, map_shards, read_json, write_json

_INDEX = "duplicates.json"
_SCRATCH = "keys"


@dataclass(frozen=True)
class DuplicatesConfig:
    """Of two duplicates, the one in `earlier` is kept, and else the one that comes first in `order`."""

    sources: Mapping[str, Input]
    order: tuple[str, ...]
    earlier: Input | None = None
    threshold: float = 0.65

    def __post_init__(self) -> None:
        require_range("threshold", self.threshold, 0.5, 1)


@dataclass(frozen=True)
class Numbering:
    """Shards are numbered through all the sources: source i has those from `first_shards[i]` on."""

    sources: list[str]
    first_shards: list[int]

    def source_of(self, shard: int) -> str:
        return self.sources[bisect.bisect_right(self.first_shards, shard) - 1]


@dataclass(frozen=True)
class Duplicates:
    numbering: Numbering
    keys: list[TableFile]
    losers: list[Span]

    def losers_of(self, shard: int) -> Span:
        first, last = shard << ROW_BITS, ((shard + 1) << ROW_BITS) - 1
        start, end = (bisect.bisect_right(self.losers, key, key=lambda span: span.first) for key in (first, last))
        return Span(first, last, [file for span in self.losers[start - 1 : end] for file in span.files])


def read_duplicates(result: Input) -> Duplicates:
    index, parts = read_json(result.path / _INDEX), dict(result.parts)
    keys = [TableFile(parts[part] / name, rows, part) for part, name, rows in index["keys"]]
    losers = [
        Span(first, last, [TableFile(parts[part] / TABLE, rows, part) for part, rows in files])
        for first, last, files in index["losers"]
    ]
    return Duplicates(Numbering(index["sources"], index["first_shards"]), keys, losers)


def match_documents(config: DuplicatesConfig, ctx: Context) -> None:
    from marin.data.curation.minhash import KEY_COLUMNS, LOSER_COLUMNS, match_span, sign_shard
    from marin.data.curation.shuffle import regroup, table_files

    earlier = read_duplicates(config.earlier) if config.earlier else Duplicates(Numbering([], [0]), [], [])
    first_shards, shards = list(earlier.numbering.first_shards), []
    for name in config.order:
        shards += list_shards(config.sources[name])
        first_shards.append(earlier.numbering.first_shards[-1] + len(shards))

    signed = map_shards(ctx, sign_shard, list(enumerate(shards, earlier.numbering.first_shards[-1])), "sign")
    parts = ctx.parts
    keys = [TableFile(parts[part] / name, rows, part) for part, summary in signed for name, rows in summary["files"]]
    spans = regroup(ctx, Span(0, 2**64 - 1, earlier.keys + keys), KEY_COLUMNS, _SCRATCH)

    tasks = [(Span(first, last, span.files), config.threshold) for span in spans for first, last in span.cut(span.rows)]
    found = table_files(ctx, list(map_shards(ctx, match_span, tasks, "match")))
    losers = regroup(ctx, Span(0, (first_shards[-1] << ROW_BITS) - 1, found), LOSER_COLUMNS, "losers")
    index = {
        "sources": [*earlier.numbering.sources, *config.order],
        "first_shards": first_shards,
        "keys": [(file.part, file.path.name, file.rows) for file in keys],
        "losers": [(span.first, span.last, [(file.part, file.rows) for file in span.files]) for span in losers],
    }
    write_json(ctx.output / _INDEX, index)
    for part in [name for name in ctx.parts if name.startswith(_SCRATCH)]:
        ctx.prune(part)


def find_duplicates(name: str, sources: Mapping[str, Input], *, earlier: Input | None = None) -> ExecutorStep:
    """A step that marks duplicates for `curate`. With `earlier`, also those of that result's sources."""
    return ExecutorStep(name, match_documents, DuplicatesConfig(dict(sources), tuple(sources), earlier), version="1")
