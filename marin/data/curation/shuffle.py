"""Bringing together the rows that share a key, from more files than one task could read.

Every file is sorted by `key`, so a task can read just its own range of each. With very many files those reads would be
tiny, so groups of files are first merged into files of narrower ranges. One such round serves a million files.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from upath import UPath

from marin import Context
from marin.data.curation.spans import Span, TableFile
from marin.data.stored.arrays import number_column, numbers_in, open_parquet
from marin.data.stored.shards import Json, fetch_all, map_shards

FAN_IN = 1024  # files that one task reads
FILE_ROWS = 2_000_000
# A task takes one file's worth of rows for every so many files that it opens. It then reads about four row groups of
# each file, which is enough that the footer and the unwanted rows at both ends are a small overhead.
FILES_PER_LOAD = 128
_GROUP_ROWS = 4096
_SAMPLED_KEYS = 32

type Table = dict[str, np.ndarray]  # every column is uint64
type Range = tuple[int, int]  # the first key and the last


def write_sorted(path: UPath, table: Table, order: np.ndarray | None = None) -> int:
    """Write the table sorted by key, or only its rows in `order`. Gives the number of rows."""
    order = np.argsort(table["key"], kind="stable") if order is None else order
    columns = [number_column(column[order]) for column in table.values()]
    with path.open("wb") as file:
        pq.write_table(
            pa.Table.from_arrays(columns, list(table)),
            file,
            row_group_size=_GROUP_ROWS,
            compression="none",
            use_dictionary=False,
            write_statistics=["key"],
        )
    return len(order)


def read_span(span: Span, columns: Sequence[str]) -> Table:
    """The span's rows, in the order of its files. Only the row groups that hold any of them are downloaded."""
    first, last = span.first, span.last

    def read(file: TableFile) -> Table:
        with open_parquet(file.path, "parts") as reader:
            metadata = reader.metadata
            bounds = [metadata.row_group(i).column(0).statistics for i in range(metadata.num_row_groups)]
            groups = [i for i, keys in enumerate(bounds) if keys and keys.min <= last and keys.max >= first]
            rows = reader.read_row_groups(groups, list(columns), use_threads=False)
        keys = numbers_in(rows["key"], np.uint64)
        wanted = (keys >= first) & (keys <= last)
        return {name: numbers_in(rows[name], np.uint64)[wanted] for name in columns}

    # Each column grows in place, where joining a list of arrays would hold the whole table twice.
    buffers = {name: bytearray() for name in columns}
    for table in fetch_all(read, [file for file in span.files if file.rows]):
        for name, column in table.items():
            buffers[name] += column.data
    return {name: np.frombuffer(buffer, np.uint64) for name, buffer in buffers.items()}


def sample_of(keys: np.ndarray) -> list[int]:
    """A few keys at random, for `TableFile.sample`.

    The keys seed the draw, so that similar tables pick different places.
    """
    return np.random.default_rng(keys.sum()).choice(keys, _SAMPLED_KEYS).tolist() if len(keys) else []


def loads_of(files: Sequence[TableFile]) -> int:
    """How many times `FILE_ROWS` rows a task takes from these files: from 1 to 8, which is 770 MB of signatures."""
    return max(1, math.ceil(min(len(files), FAN_IN) / FILES_PER_LOAD))


def memory_for(rows: int, columns: Sequence[str]) -> int:
    """The bytes that it takes to hold and sort a table."""
    return 8 * rows * (len(columns) + 4)


def cut(span: Span, count: int) -> list[Range]:
    """At most `count` ranges that cover the span, with about as many of its rows in each."""
    filled, width = [file for file in span.files if file.rows], span.last - span.first + 1
    if filled and all(file.sample for file in filled):
        keys = np.concatenate([np.array(file.sample, np.uint64) for file in filled])
        order = np.argsort(keys, kind="stable")
        below = np.cumsum(np.repeat([file.rows for file in filled], _SAMPLED_KEYS)[order])
        starts = keys[order[np.searchsorted(below, [int(below[-1]) * i // count for i in range(1, count)])]].tolist()
    else:
        starts = [span.first + width * i // count for i in range(1, count)]
    edges = sorted({span.first, *starts, span.last + 1})
    return [(first, end - 1) for first, end in itertools.pairwise(edges)]


def regroup(ctx: Context, whole: Span, columns: Sequence[str], stage: str, most_files: int) -> list[Span]:
    """The same rows as narrower spans of at most `most_files` files. Rows with one key keep their order."""
    spans, rounds, loads = [whole], itertools.count(1), FAN_IN // FILES_PER_LOAD
    while any(len(span.files) > most_files for span in spans):
        tasks, targets = [], []  # for each task, the new spans that its files go into
        merged: dict[Range, list[TableFile]] = {}
        for span in spans:
            groups = [Span(span.first, span.last, files) for files in itertools.batched(span.files, FAN_IN)]
            ranges = cut(span, math.ceil(max(group.rows for group in groups) / FILE_ROWS))
            merged |= {keys: [] for keys in ranges}
            for some, group in itertools.product(itertools.batched(ranges, loads), groups):
                tasks.append((Span(some[0][0], some[-1][1], group.files), some, columns))
                targets.append(some)
        largest = min(loads * FILE_ROWS, whole.rows)
        written = map_shards(ctx, _merge, tasks, f"merge.{stage}{next(rounds)}", memory=memory_for(largest, columns))
        folders = ctx.parts
        for (part, summary), some in zip(written, targets, strict=True):
            for keys, (name, rows, sample) in zip(some, summary["files"], strict=True):
                merged[keys].append(TableFile(folders[part] / name, rows, part, sample))
        spans = [Span(first, last, files) for (first, last), files in merged.items()]
    return spans


def _merge(task: tuple[Span, Sequence[Range], Sequence[str]], folder: UPath) -> Json:
    """Write one file for each range. A single large one would have a footer larger than what a later task reads."""
    span, ranges, columns = task
    table = read_span(span, columns)
    order = np.argsort(table["key"], kind="stable")
    starts = np.searchsorted(table["key"], np.array([first for first, _ in ranges[1:]], np.uint64), sorter=order)
    uneven = any(file.sample for file in span.files)
    files = []
    for number, rows in enumerate(np.split(order, starts)):
        name = f"table-{number}.parquet"
        files.append((name, write_sorted(folder / name, table, rows), sample_of(table["key"][rows]) if uneven else []))
    return {"files": files}
