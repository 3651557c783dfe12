"""The step that finds exact and near duplicates across sources.

It signs every document, regroups the signatures by key, and matches each range of keys. A document that repeats an
earlier one is a loser. The losers are then regrouped by shard, for the `screen` steps to read.
"""

import bisect
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from marin import Context, ExecutorStep, Input
from marin.data.curation.spans import ROW_BITS, TABLE, Span, TableFile
from marin.data.curation.word_rule import CORRECTION, follows_unicode, splits_words
from marin.data.settings import require_range
from marin.data.stored.shards import Json, Shard, list_shards, map_shards, read_json, write_json

MOST_SIGNING_TASKS = 16_384  # beyond that, each signs several shards
MOST_LOSER_FILES = 16  # that screening opens for one shard
_INDEX = "duplicates.json"
_FINISHED, _FIRST_RULE = "finished", "first-rule"  # empty parts that serve as markers for a later attempt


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


class Duplicates:
    """The result of a `find_duplicates` step."""

    def __init__(self, result: Input) -> None:
        self._index, self._folders = read_json(result.path / _INDEX), result.parts
        self.numbering = Numbering(self._index["sources"], self._index["first_shards"])

    def signatures(self) -> list[TableFile]:
        return [self._file(part, rows, name) for part, name, rows in self._index["keys"]]

    def losers_of(self, shard: int) -> Span:
        first, last, spans = shard << ROW_BITS, ((shard + 1) << ROW_BITS) - 1, self._index["losers"]
        start, end = (bisect.bisect_right(spans, key, key=lambda span: span[0]) for key in (first, last))
        return Span(first, last, [self._file(*file) for _, _, files in spans[start - 1 : end] for file in files])

    def _file(self, part: str, rows: int, name: str = TABLE) -> TableFile:
        return TableFile(self._folders[part] / name, rows, part)


@splits_words()
def match_documents(config: DuplicatesConfig, ctx: Context) -> None:
    unicode = _signs_by_unicode(config, ctx)
    index = read_json(ctx.parts[_FINISHED] / _INDEX) if _FINISHED in ctx.parts else _search(config, ctx, unicode)
    write_json(ctx.output / _INDEX, index)

    needed = {file[0] for _, _, files in index["losers"] for file in files} | {file[0] for file in index["keys"]}
    if scratch := [part for part in ctx.parts if part not in needed]:
        # Commit a marker before deleting the intermediate parts. If this attempt is killed while it deletes them, the
        # marker tells the next one that only the deleting is left. The newest part survives a kill even when it is
        # pruned.
        if _FINISHED not in scratch:
            with ctx.part(_FINISHED) as folder:
                write_json(folder / _INDEX, index)
            scratch.append(_FINISHED)
        for part in scratch:
            ctx.prune(part)


def _signs_by_unicode(config: DuplicatesConfig, ctx: Context) -> bool:
    """Whether to sign documents by Unicode's rule for words (see word_rule.py).

    All attempts of a run must use the same rule, even if `earlier` is made again between them.
    """
    if _FIRST_RULE in ctx.parts:
        ctx.forgo(CORRECTION)
    elif follows_unicode(ctx) and not follows_unicode(ctx, config.earlier):
        with ctx.part(_FIRST_RULE) as folder:
            write_json(folder / "rule.json", {"unicode": False})
    return follows_unicode(ctx)


def _search(config: DuplicatesConfig, ctx: Context, unicode: bool) -> Json:
    from marin.data.curation.minhash import LOSER_COLUMNS
    from marin.data.curation.shuffle import regroup

    earlier = Duplicates(config.earlier) if config.earlier else None
    numbering = earlier.numbering if earlier else Numbering([], [0])
    first_shards, shards = list(numbering.first_shards), []
    for name in config.order:
        shards += list_shards(config.sources[name])
        first_shards.append(numbering.first_shards[-1] + len(shards))

    signatures = _sign(ctx, list(enumerate(shards, numbering.first_shards[-1])), unicode)
    found = _match(ctx, [*(earlier.signatures() if earlier else ()), *signatures], config.threshold)
    losers = regroup(ctx, Span(0, (first_shards[-1] << ROW_BITS) - 1, found), LOSER_COLUMNS, "losers", MOST_LOSER_FILES)

    def entry(file: TableFile) -> tuple:
        return (file.part, file.rows) if file.path.name == TABLE else (file.part, file.rows, file.path.name)

    return {
        "sources": [*numbering.sources, *config.order],
        "first_shards": first_shards,
        "keys": [(file.part, file.path.name, file.rows) for file in signatures],
        "losers": [(span.first, span.last, [*map(entry, span.files)]) for span in losers],
    }


def _sign(ctx: Context, shards: list[tuple[int, Shard]], unicode: bool) -> list[TableFile]:
    from marin.data.curation.minhash import sign_shards

    # The first release had a part for each shard however many there were, and a run that it began keeps those.
    each = 1 if any(part.startswith("sign-") for part in ctx.parts) else math.ceil(len(shards) / MOST_SIGNING_TASKS)
    tasks = [(some, unicode) for some in itertools.batched(shards, max(each, 1))]
    signed = map_shards(ctx, sign_shards, tasks, f"sign{each}" if each > 1 else "sign")
    folders = ctx.parts
    return [TableFile(folders[part] / name, rows, part) for part, summary in signed for name, rows in summary["files"]]


def _match(ctx: Context, signatures: list[TableFile], threshold: float) -> list[TableFile]:
    from marin.data.curation import shuffle
    from marin.data.curation.minhash import KEY_COLUMNS, match_span

    whole = Span(0, 2**64 - 1, signatures)
    rows_each = min(shuffle.loads_of(signatures) * shuffle.FILE_ROWS, max(whole.rows, 1))
    spans = shuffle.regroup(ctx, whole, KEY_COLUMNS, "keys", shuffle.FAN_IN) if whole.rows > rows_each else [whole]
    # The first release gave no task more than `FILE_ROWS` rows. Where tasks now take more, their parts get other names,
    # so that a resumed run does not mistake the old parts for them.
    wide = rows_each > shuffle.FILE_ROWS
    tasks = [
        (Span(first, last, span.files), threshold, wide)
        for span in spans
        for first, last in shuffle.cut(span, math.ceil(span.rows / rows_each))
    ]
    memory = shuffle.memory_for(rows_each, KEY_COLUMNS)
    matched = map_shards(ctx, match_span, tasks, "match.wide" if wide else "match", memory=memory)
    folders = ctx.parts
    return [TableFile(folders[part] / TABLE, found["rows"], part, found.get("sample", ())) for part, found in matched]


def find_duplicates(name: str, sources: Mapping[str, Input], *, earlier: Input | None = None) -> ExecutorStep:
    """A step that marks duplicates for `curate`. With `earlier`, also those of that result's sources."""
    return ExecutorStep(name, match_documents, DuplicatesConfig(dict(sources), tuple(sources), earlier), version="1")
