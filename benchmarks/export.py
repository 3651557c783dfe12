"""The peak memory of an export or an average, on a checkpoint of many shards. It needs Linux, and 10 GB of disk.

python benchmarks/export.py --shard_megabytes 250 1000
python benchmarks/export.py --shard_megabytes 500 --models 2 4   # the mean of so many copies
"""

import argparse
import itertools
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from marin import Context, ExecutorStep, run_steps
from marin.executor.store.storage import to_path

# The hero's stacks of experts, smaller. As on a mesh, a chunk has a few experts of every layer.
SHAPE, CHUNK = (16, 32, 1024, 1024), (16, 2, 512, 1024)
STACKS = ("up", "down")


def write_checkpoint(folder: str) -> None:
    import numpy as np
    import tensorstore as ts

    from marin.overrides.tensorstore import kvstore_of

    values = np.random.default_rng(0).standard_normal(CHUNK, np.float32)
    rows = [{"path": f"model/blocks/{name}", "shape": SHAPE, "dtype": "float32"} for name in STACKS]
    for row in rows:
        kvstore = {"driver": "ocdbt", "base": kvstore_of(to_path(folder)), "path": row["path"]}
        grid = {"name": "regular", "configuration": {"chunk_shape": CHUNK}}
        metadata = {"shape": SHAPE, "data_type": "float32", "chunk_grid": grid}
        array = ts.open({"driver": "zarr3", "kvstore": kvstore, "metadata": metadata}, create=True).result()
        for place in np.ndindex(*(side // chunk for side, chunk in zip(SHAPE, CHUNK, strict=True))):
            array[tuple(slice(at * side, (at + 1) * side) for at, side in zip(place, CHUNK, strict=True))] = values
    Path(folder, "manifest.json").write_text(json.dumps({"arrays": rows}))


def write(config: tuple[str, float, int], ctx: Context) -> None:
    from marin.train.weights.folder import write_weights
    from marin.train.weights.layout import own_tensors
    from marin.train.weights.stored import StoredWeights, model_arrays

    folder = to_path(config[0])
    sources = [StoredWeights(folder, share=1 / config[2])] * config[2]
    write_weights(sources, own_tensors(model_arrays(folder), "float32"), config[1] * 1e6, ctx)


def measure(folder: str, shard_megabytes: float, models: int) -> str:
    step, started = ExecutorStep("export", write, (folder, shard_megabytes, models)), time.monotonic()
    with tempfile.TemporaryDirectory() as store:
        sizes = [file.stat().st_size for file in run_steps([step], prefix=store, backend="inline")[step].files]
        seconds = time.monotonic() - started
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return f"{sum(sizes) / 1e6:,.0f} MB in {len(sizes) - 1} shards: peak {peak / 1e6:,.0f} MB, {seconds:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shard_megabytes", type=float, nargs="+", default=[250, 1000])
    parser.add_argument("--models", type=int, nargs="+", default=[1])
    arguments = parser.parse_args()
    fresh = multiprocessing.get_context("spawn")  # a process for each, so that each peak is its own
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, fresh, max_tasks_per_child=1) as pool:
        pool.submit(write_checkpoint, folder).result()
        for size, models in itertools.product(arguments.shard_megabytes, arguments.models):
            print(f"Shards of {size:g} MB, from {models}. {pool.submit(measure, folder, size, models).result()}")


if __name__ == "__main__":
    main()
