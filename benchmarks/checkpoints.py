"""Saving one checkpoint from many hosts to a stand-in for GCS that takes one write a second to an object.

python benchmarks/checkpoints.py --processes 4   # real JAX processes, beside Levanter's own save
python benchmarks/checkpoints.py --hosts 176     # a thread for each host, beside hosts that share one database
"""

import argparse
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import tensorstore as ts
from jax.experimental import multihost_utils
from support.slow_bucket import BUCKET, Proxy, slow_bucket

import marin.overrides.levanter  # noqa: F401
from marin.cli.common import print_table
from marin.executor.store.storage import to_path
from marin.overrides.tensorstore import follow_emulator, kvstore_of
from marin.train.checkpoints.arrays import Share, copy_to_host, write_arrays
from marin.train.checkpoints.state import write_metadata

# isort: split
from levanter.checkpoint import load_checkpoint, save_checkpoint
from levanter.checkpoint_manifest import CheckpointArray

NAMES, COLUMNS = ("first", "second"), 1024
SAVERS = ("Marin", "Levanter")


def values_of(hosts: int) -> np.ndarray:
    """Each array has a row for each host."""
    return np.arange(1, hosts * COLUMNS + 1, dtype=np.float32).reshape(hosts, COLUMNS)


def url_of(saver: str) -> str:
    return f"gs://{BUCKET}/{saver}"


def be_process(rank: int, ranks: int, coordinator: str) -> None:
    """Save the same sharded arrays in both ways. Rank 0 prints the seconds that each took."""
    jax.distributed.initialize(
        coordinator, ranks, rank, cluster_detection_method="deactivate", coordinator_bind_address=coordinator
    )
    follow_emulator()
    by_row = jax.NamedSharding(jax.make_mesh((ranks,), ("hosts",)), jax.P("hosts"))
    tree = dict.fromkeys(NAMES, jax.make_array_from_callback((ranks, COLUMNS), by_row, values_of(ranks).__getitem__))
    for saver in SAVERS:
        multihost_utils.sync_global_devices(saver)
        began = time.perf_counter()
        if saver == "Marin":
            write_arrays(copy_to_host(tree), to_path(url_of(saver)), rank, ranks, threading.Event())
        else:
            save_checkpoint(tree, 0, url_of(saver))
        if rank == 0:
            print(f"seconds {time.perf_counter() - began}")
    jax.distributed.shutdown()


def with_processes(ranks: int) -> list[float]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, __file__, "--processes", str(ranks), "--coordinator", coordinator, "--rank"]
    processes = [subprocess.Popen([*command, str(rank)], stdout=subprocess.PIPE, text=True) for rank in range(ranks)]
    printed = [process.communicate()[0] for process in processes]
    return [float(line.split()[1]) for line in printed[0].splitlines() if line.startswith("seconds")]


def with_threads(hosts: int) -> list[float]:
    """Each thread has its own tensorstore context, and so shares no cache or connection with another."""
    values = values_of(hosts)
    arrays = [
        CheckpointArray(path=name, shape=values.shape, dtype="float32", chunk_shape=(1, COLUMNS)) for name in NAMES
    ]

    def as_marin(host: int) -> None:
        row = (slice(host, host + 1),)
        share = Share(arrays, {name: [(row, values[row])] for name in NAMES})
        write_arrays(share, to_path(url_of("Marin")), host, hosts, threading.Event())

    def as_levanter(host: int) -> None:
        kvstore, context = {"driver": "ocdbt", "base": kvstore_of(to_path(url_of("Levanter")))}, ts.Context()
        layout = {"dtype": ts.float32, "shape": values.shape, "chunk_layout": ts.ChunkLayout(chunk_shape=(1, COLUMNS))}
        specs = [{"driver": "zarr3", "kvstore": kvstore, "path": name} for name in NAMES]
        opening = [ts.open(spec, create=True, open=True, context=context, **layout) for spec in specs]
        for write in [array.result()[host].write(values[host]) for array in opening]:
            write.result()

    def seconds_of(save: Callable[[int], None]) -> float:
        began = time.perf_counter()
        with ThreadPoolExecutor(hosts) as pool:
            list(pool.map(save, range(hosts)))
        return time.perf_counter() - began

    return [seconds_of(as_marin), seconds_of(as_levanter)]


def row_of(saver: str, seconds: float, proxy: Proxy) -> list[str]:
    writes = [count for name, count in proxy.writes.items() if name.startswith(saver)]
    return [saver, f"{seconds:.1f}", f"{len(writes):,}", f"{sum(writes):,}", f"{max(writes):,}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--processes", type=int, default=4)
    parser.add_argument("--hosts", type=int)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--coordinator", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.coordinator:
        return be_process(flags.rank, flags.processes, flags.coordinator)
    with slow_bucket() as proxy:
        os.environ["STORAGE_EMULATOR_HOST"], proxy.limits_writes = proxy.url, True
        seconds = with_threads(flags.hosts) if flags.hosts else with_processes(flags.processes)
        rows = [row_of(*each, proxy) for each in zip(SAVERS, seconds, strict=True)]
        print_table(["saved as", "seconds", "objects", "writes asked for", "most to one object"], rows)

        follow_emulator()
        write_metadata(to_path(url_of("Marin")), 0)
        expected = jax.numpy.asarray(values_of(flags.hosts or flags.processes))
        loaded = load_checkpoint(dict.fromkeys(NAMES, expected), url_of("Marin"))
        assert all((array == expected).all() for array in loaded.values())
        print(f"Levanter reads Marin's checkpoint back whole. Marin took {seconds[0] / seconds[1]:.3f} of the time.")


if __name__ == "__main__":
    main()
