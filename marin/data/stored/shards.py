"""Sharded results: work on each shard as a part, and a `stats.json` that lists the shards."""

import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from marin import Context, Input
from marin.basics.stored import require_known_format

if TYPE_CHECKING:
    from upath import UPath

STATS = "stats.json"
_PART_SUMMARY = "part.json"

type Json = dict[str, Any]


@dataclass(frozen=True)
class Shard:
    """A file of documents, or the folder of a token cache."""

    path: "UPath"
    documents: int
    bytes: int


def write_json(path: "UPath", value: Any) -> None:
    path.write_bytes(json.dumps(value, indent=1).encode() + b"\n")


def read_json(path: "UPath") -> Any:
    """A data step's file that names no format is in the first."""
    content = json.loads(path.read_bytes())
    if isinstance(content, dict):
        require_known_format(content.get("format", 1), str(path))
    return content


def read_stats(result: Input) -> Json:
    """The `stats.json` of a step that reads, screens, curates, tokenizes or sorts a source."""
    return read_json(result.path / STATS)


def write_stats(folder: "UPath", shards: list[Json], **figures: Any) -> None:
    """`shards` have `documents` and `bytes`, and lie at `file` within `part`, or within `folder` if they have none."""
    totals = {key: sum(shard[key] for shard in shards) for key in ("documents", "bytes")}
    write_json(folder / STATS, {**totals, **figures, "shards": shards})


def list_shards(result: Input) -> list[Shard]:
    shards, parts = [], dict(result.parts)
    for entry in read_stats(result)["shards"]:
        folder = parts[entry["part"]] if "part" in entry else result.path
        shards.append(Shard(folder / entry["file"], entry["documents"], entry["bytes"]))
    return shards


def map_shards[T](
    ctx: Context,
    fn: Callable[[T, "UPath"], Json],
    arguments: Sequence[T],
    stage: str = "shard",
    at_once: int | None = None,
) -> Iterator[tuple[str, Json]]:
    """Run `fn(argument, folder)` as one part for each argument. Gives each part's name and what `fn` returned.

    The summaries are kept in the parts, so a resumed step has those of its earlier attempts too.
    """
    names = [f"{stage}-{number:06d}" for number in range(len(arguments))]
    ctx.map_parts(functools.partial(_keep_summary, fn), dict(zip(names, arguments, strict=True)), at_once=at_once)
    parts = dict(ctx.parts)
    return zip(names, fetch_all(read_json, [parts[name] / _PART_SUMMARY for name in names]), strict=True)


def _keep_summary[T](fn: Callable[[T, "UPath"], Json], argument: T, folder: "UPath") -> None:
    write_json(folder / _PART_SUMMARY, fn(argument, folder))


def fetch_all[T, R](fetch: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """`map` that overlaps a bucket's latencies, and holds only a few results at a time."""
    with ThreadPoolExecutor(16) as pool:
        for batch in itertools.batched(items, 64):
            yield from pool.map(fetch, batch)


def spread[T](items: Sequence[T], count: int) -> list[T]:
    """At most `count` of the items, evenly spaced."""
    count = min(count, len(items))
    return [items[i * len(items) // count] for i in range(count)]
