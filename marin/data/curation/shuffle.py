"""Tables sorted by `key`, of which a task reads only its own range.

They are regrouped in rounds, so that no task opens more than a few hundred files, however many there are.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from upath import UPath

from marin import Context
from marin.data.curation.spans import TABLE, Span, TableFile
from marin.data.stored.arrays import number_column, numbers_in
from marin.data.stored.shards import Json, fetch_all, map_shards

FAN_IN = 256
_ROWS_PER_GROUP = 4096

type Table = dict[str, np.ndarray]  # every column is uint64


def write_sorted(path: UPath, table: Table) -> int:
    """Gives the number of rows."""
    order = np.argsort(table["key"], kind="stable")
    columns = [number_column(column[order]) for column in table.values()]
    with path.open("wb") as file:
        pq.write_table(
            pa.Table.from_arrays(columns, list(table)),
            file,
            row_group_size=_ROWS_PER_GROUP,
            compression="none",
            use_dictionary=False,
            write_statistics=["key"],
        )
    return len(order)


def read_span(span: Span, columns: Sequence[str]) -> Table:
    """The span's rows, in the order of its files."""
    first, last = span.first, span.last

    def read(path: UPath) -> Table:
        with path.open("rb") as file:
            reader = pq.ParquetFile(file)
            bounds = [reader.metadata.row_group(i).column(0).statistics for i in range(reader.num_row_groups)]
            groups = [i for i, keys in enumerate(bounds) if keys and keys.min <= last and keys.max >= first]
            rows = reader.read_row_groups(groups, list(columns), use_threads=False)
        keys = numbers_in(rows["key"], np.uint64)
        wanted = (keys >= first) & (keys <= last)
        return {name: numbers_in(rows[name], np.uint64)[wanted] for name in columns}

    tables = list(fetch_all(read, [file.path for file in span.files if file.rows]))
    return {name: np.concatenate([np.empty(0, np.uint64), *(table.pop(name) for table in tables)]) for name in columns}


def table_files(ctx: Context, summaries: list[tuple[str, Json]]) -> list[TableFile]:
    """The table that each of these parts wrote."""
    parts = ctx.parts
    return [TableFile(parts[part] / TABLE, summary["rows"], part) for part, summary in summaries]


def regroup(ctx: Context, whole: Span, columns: Sequence[str], stage: str) -> list[Span]:
    """The same rows as narrower spans of at most `FAN_IN` files. Rows with one key keep their order."""
    spans, rounds = [whole], itertools.count(1)
    while any(len(span.files) > FAN_IN for span in spans):
        tasks, planned = [], []
        for span in spans:
            chunks = [Span(span.first, span.last, files) for files in itertools.batched(span.files, FAN_IN)]
            for first, last in span.cut(max(chunk.rows for chunk in chunks)):
                tasks += [(Span(first, last, chunk.files), columns) for chunk in chunks]
                planned.append((first, last, len(chunks)))
        merged = iter(table_files(ctx, list(map_shards(ctx, _merge, tasks, f"{stage}{next(rounds)}"))))
        spans = [Span(first, last, list(itertools.islice(merged, count))) for first, last, count in planned]
    return spans


def _merge(task: tuple[Span, Sequence[str]], folder: UPath) -> Json:
    return {"rows": write_sorted(folder / TABLE, read_span(*task))}
