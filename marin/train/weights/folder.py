"""Writing a model as one plain folder: safetensors, config.json and its tokenizer. Averages and exports are such."""

from __future__ import annotations

import math
import os
import shutil
from collections.abc import Sequence
from typing import Any

from upath import UPath

from marin import Context, Input, Resources
from marin.basics.stored import FORMAT
from marin.data import read_tokenizer
from marin.data.stored.shards import write_json
from marin.data.tokens.settings import settings_in
from marin.executor.store.storage import is_local
from marin.executor.upkeep.catalog import find
from marin.model.safetensors_files import CONFIG_FILE, INDEX_FILE
from marin.train.weights import shards as writing
from marin.train.weights.layout import Tensor
from marin.train.weights.stored import Weights
from marin.train.weights.tokenizer_files import write_tokenizer

# A checkpoint's largest chunk, and how many copies of it are in memory while it is read.
_CHUNK_BYTES, _CHUNK_COPIES = 512 << 20, 3


def write_description(settings: dict[str, Any], shape: dict[str, Any], tokenizer: Input, folder: UPath) -> None:
    """Write config.json and the tokenizer. `settings` say how to read the tensors, and `shape` is the encoded model."""
    markers = read_tokenizer(tokenizer)
    settings = settings | {"bos_token_id": markers.bos_id, "eos_token_id": markers.eos_id}
    if (padding := settings_in(tokenizer.path).generation.get("pad_token_id")) is not None:
        settings["pad_token_id"] = padding
    write_json(folder / CONFIG_FILE, settings | {"marin": {"format": FORMAT, "model": shape}})
    write_tokenizer(tokenizer, shape["context"], folder)


def write_weights(
    sources: Sequence[Weights], tensors: Sequence[Tensor], shard_bytes: float, ctx: Context, copies: int = 1
) -> None:
    """Write the safetensors files and their index.

    Each file is a part, so a retry writes only those that are missing. Once all are there, they move into the output.
    `copies` is how many times a source holds a file's tensors while it is read.
    """
    shards = writing.into_shards(tensors, shard_bytes)
    sizes = [sum(tensor.bytes for tensor in shard) for shard in shards.values()]
    summing = 2 if len(sources) > 1 else 1  # a mean is summed in float64
    memory = copies * summing * max(sizes) + _CHUNK_COPIES * min(_CHUNK_BYTES, 2 * sum(sizes))
    tasks = {name: (sources, name, shard) for name, shard in shards.items()}
    ctx.map_parts(writing.write_shard, tasks, resources=Resources(memory=memory))
    parts = ctx.parts
    storage, entry = ctx.store.storage, find(ctx.store, str(ctx.output))
    # An attempt that stopped while it copied may have left terabytes, in a folder that gc keeps with this result.
    stopped = [each.url for each in entry.attempts if each.number < ctx.attempt and each.status != "done"]
    storage.map(storage.delete, [f"{url}/{name}" for url in stopped for name in storage.names(url) if name in shards])
    storage.map(lambda name: _share(parts[name] / name, ctx.output / name), shards)
    for name in shards:
        ctx.prune(name)
    places = dict(sorted((tensor.name, name) for name, shard in shards.items() for tensor in shard))
    totals = {"total_parameters": sum(math.prod(tensor.shape) for tensor in tensors), "total_size": sum(sizes)}
    write_json(ctx.output / INDEX_FILE, {"metadata": totals, "weight_map": places})


def _share(source: UPath, target: UPath) -> None:
    """Copy a file without reading it here: a disk links it, and a bucket copies it by itself."""
    if not is_local(str(source)):
        source.fs.cp_file(source.path, target.path)
        return
    try:
        os.link(source.path, target.path)
    except OSError:  # a file system without links
        shutil.copyfile(source.path, target.path)
