"""Writing a checkpoint's arrays from many hosts, so that no object in the store has two writers.

The format is Levanter's: Zarr arrays in one tensorstore OCDBT database, listed in `manifest.json`. Levanter has every
host commit to that database, whose root is one object, and GCS takes one write a second to an object. Here each rank
commits its share to a database of its own, in a subfolder. Rank 0 then writes the root, which only points into them.
"""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorstore as ts
from levanter.checkpoint_manifest import MANIFEST_FILENAME, CheckpointArray, build_manifest
from upath import UPath

from marin import Lost
from marin.basics.outages import outage_seconds, working_clock
from marin.executor.store.storage import storage_for
from marin.overrides.levanter import shards_to_write
from marin.overrides.tensorstore import kvstore_of
from marin.train.config import SLOW_SECONDS
from marin.train.core.background import pauses

_WHOLE = "whole"  # an empty file that marks a share as written
_DATA_FILE_BYTES = 2**30  # a rank uploads files of about this size side by side, and repeats one that fails


@dataclass(frozen=True)
class Share:
    """One rank's part of a checkpoint, in host memory."""

    arrays: list[CheckpointArray]  # every array of the checkpoint, the same on all ranks
    pieces: dict[str, list[tuple[tuple[slice, ...], np.ndarray]]]  # by an array's path: where each goes, and its values

    @property
    def checkpoint_bytes(self) -> int:
        """The size of all the ranks' shares together."""
        return sum(int(np.prod(array.shape)) * np.dtype(array.dtype).itemsize for array in self.arrays)


def copy_to_host(tree: Any) -> Share:
    """This rank's share of a tree of arrays, as a copy that the next update cannot touch. Replicas divide the work."""
    share = Share([], {})
    for path, array, chunk_shape, pieces in shards_to_write(tree):
        share.arrays.append(
            CheckpointArray(path=path, shape=array.shape, dtype=array.dtype.name, chunk_shape=chunk_shape)
        )
        share.pieces[path] = pieces
    return share


def write_arrays(share: Share, folder: UPath, rank: int, ranks: int, given_up: threading.Event) -> None:
    """Write this rank's share. Rank 0 goes on to wait for the others' and join them, so it returns when all is whole.

    The ranks meet only in the store, because a thread beside the training loop cannot use the devices' collectives.
    """
    _write_share(share, folder, rank)
    # The database cannot be its own mark: if the reply to a commit is lost, tensorstore commits again.
    storage_for(str(folder)).create(str(_share_folder(folder, rank) / _WHOLE), b"")
    if rank == 0:
        # Another rank may be waiting out an outage that this one does not see.
        missing, deadline = list(range(1, ranks)), working_clock() + outage_seconds() + SLOW_SECONDS
        for pause in pauses():
            if not (missing := _unwritten_shares(folder, missing)):
                break
            if given_up.wait(pause) or working_clock() > deadline:
                raise Lost(f"rank {missing[0]} did not write its share of the checkpoint {folder.name}")
        _join_shares(folder, ranks)
        manifest = build_manifest(share.arrays, array_driver="zarr3", kvstore_driver="ocdbt")
        (folder / MANIFEST_FILENAME).write_text(manifest.model_dump_json(indent=2))


def _write_share(share: Share, folder: UPath, rank: int) -> None:
    """Write a share to its own database in one transaction, so that each object is written once."""
    database, transaction = _open_database(_share_folder(folder, rank), ts.Context()), ts.Transaction(atomic=True)
    opening = []
    for array in share.arrays:
        grid = {"name": "regular", "configuration": {"chunk_shape": array.chunk_shape}}
        spec = {"driver": "zarr3", "metadata": {"shape": array.shape, "data_type": array.dtype, "chunk_grid": grid}}
        kvstore = database.result() / f"{array.path}/"
        opening.append(ts.open(spec, kvstore=kvstore, create=True, open=True, transaction=transaction))
    for array, stored in zip(share.arrays, opening, strict=True):
        for index, values in share.pieces[array.path]:
            stored.result()[index].write(values, can_reference_source_data_indefinitely=True).result()
    transaction.commit_sync()


def _unwritten_shares(folder: UPath, ranks: list[int]) -> list[int]:
    storage = storage_for(str(folder))
    found = storage.map(storage.info, [str(_share_folder(folder, rank) / _WHOLE) for rank in ranks])
    return [rank for rank, info in zip(ranks, found, strict=True) if info is None]


def _join_shares(folder: UPath, ranks: int) -> None:
    """Write the root database that joins the shares.

    Only their indexes are copied, and the values stay where they are.
    """
    context, transaction = ts.Context(), ts.Transaction(atomic=True)
    whole = _open_database(folder, context).result().with_transaction(transaction)
    shares = [_open_database(_share_folder(folder, rank), context) for rank in range(ranks)]
    for copying in [share.result().experimental_copy_range_to(whole) for share in shares]:
        copying.result()
    transaction.commit_sync()


def _share_folder(folder: UPath, rank: int) -> UPath:
    return folder / f"rank-{rank}"


def _open_database(folder: UPath, context: ts.Context) -> ts.Future:
    # Without `assume_config`, a new database would first be written empty, and then again within the second.
    settings = {"assume_config": True, "target_data_file_size": _DATA_FILE_BYTES}
    return ts.KvStore.open({"driver": "ocdbt", "base": kvstore_of(folder), **settings}, context=context)
