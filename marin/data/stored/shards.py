"""Sharded results: work on each shard as a part, and a `stats.json` that lists the shards."""

import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from marin import Context, Input, Resources
from marin.basics.stored import require_known_format
from marin.executor.upkeep.named import Prefix, Result, result_file

if TYPE_CHECKING:
    from upath import UPath

STATS = "stats.json"
_PART_SUMMARY = "part.json"
_USUAL_MEMORY = 500_000_000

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
    """Read a data step's JSON file, and refuse a newer format. A file that names no format is of format 1."""
    content = json.loads(path.read_bytes())
    if isinstance(content, dict):
        require_known_format(content.get("format", 1), str(path))
    return content


def read_stats(result: Result, *, prefix: Prefix = None) -> Json:
    """The `stats.json` of a step that reads, screens, curates, tokenizes or sorts a source."""
    return read_json(result_file(result, STATS, prefix))


def write_stats(folder: "UPath", shards: list[Json], **figures: Any) -> None:
    """Write a result's `stats.json`, with the totals over its `shards`.

    Each shard gives its `documents` and `bytes`, and its `file` within its `part` or else within `folder`.
    """
    totals = {key: sum(shard[key] for shard in shards) for key in ("documents", "bytes")}
    write_json(folder / STATS, {**totals, **figures, "shards": shards})


def list_shards(result: Input) -> list[Shard]:
    return [Shard(shard_path(result, each), each["documents"], each["bytes"]) for each in read_stats(result)["shards"]]


def shard_path(result: Input, listed: Json) -> "UPath":
    """Where one of the `shards` of a result's stats is."""
    assert result.content is not None
    return (result.content.parts[listed["part"]] if "part" in listed else result.content).path / listed["file"]


def map_shards[T](
    ctx: Context,
    fn: Callable[[T, "UPath"], Json],
    arguments: Sequence[T],
    stage: str = "shard",
    at_once: int | None = None,
    memory: int = 0,
) -> Iterator[tuple[str, Json]]:
    """Run `fn(argument, folder)` as one part for each argument. Gives each part's name and what `fn` returned.

    The summaries are kept in the parts, so a resumed step has those of its earlier attempts too. `memory` is the bytes
    that a task holds beyond what any needs. Where that is much, Ray is told, so that it puts fewer tasks on a node.
    """
    names = [f"{stage}-{number:06d}" for number in range(len(arguments))]
    resources = Resources(memory=memory + _USUAL_MEMORY) if memory > _USUAL_MEMORY else None
    tasks = dict(zip(names, arguments, strict=True))
    ctx.map_parts(functools.partial(_keep_summary, fn), tasks, resources=resources, at_once=at_once)
    parts = ctx.parts
    return zip(names, fetch_all(read_summary, [parts[name] for name in names]), strict=True)


def read_summary(part: "UPath") -> Json:
    """What the task of `map_shards` that wrote this part returned."""
    return read_json(part / _PART_SUMMARY)


def _keep_summary[T](fn: Callable[[T, "UPath"], Json], argument: T, folder: "UPath") -> None:
    write_json(folder / _PART_SUMMARY, fn(argument, folder))


def fetch_all[T, R](fetch: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Like `map`, with many requests to a bucket under way at once, and only a few results held at a time."""
    with ThreadPoolExecutor(16) as pool:
        for batch in itertools.batched(items, 64):
            yield from pool.map(fetch, batch)


def spread[T](items: Sequence[T], count: int) -> list[T]:
    """At most `count` of the items, evenly spaced."""
    count = min(count, len(items))
    return [items[i * len(items) // count] for i in range(count)]
