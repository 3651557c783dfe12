"""Checkpoints of any arrays, in Levanter's format, cut into chunks as a mesh would cut them."""

import json

import tensorstore as ts

from marin.overrides.tensorstore import kvstore_of


def write_checkpoint(folder, arrays, chunk_of):
    rows = []
    for path, values in arrays.items():
        kvstore = {"driver": "ocdbt", "base": kvstore_of(folder), "path": path}
        layout = ts.ChunkLayout(read_chunk_shape=chunk_of(values.shape), write_chunk_shape=chunk_of(values.shape))
        spec = {"driver": "zarr3", "kvstore": kvstore}
        array = ts.open(spec, create=True, dtype=values.dtype, shape=values.shape, chunk_layout=layout).result()
        array.write(values).result()
        rows.append({"path": path, "shape": values.shape, "dtype": values.dtype.name})
    (folder / "manifest.json").write_text(json.dumps({"arrays": rows}))


def halves(shape):
    return [(side + 1) // 2 for side in shape]
