"""Tables sorted by `key`, of which a task reads only its own range. They carry the shuffle that finds duplicates."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from upath import UPath

from marin.data.curation.shuffle import Span
from marin.data.stored.columns import number_column, numbers_in
from marin.data.stored.shards import fetch_all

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
