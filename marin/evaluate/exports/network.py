"""Putting stored weights on this machine's devices."""

import math

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from tokenizers import Tokenizer
from upath import UPath

from marin.errors import MarinError
from marin.evaluate.exports.shards import MODEL, own_tensors
from marin.evaluate.generation import TextModel
from marin.model import Kernels
from marin.model.levanter.declared import AnyModel
from marin.model.network import Network, create_network
from marin.model.safetensors_files import TensorFiles
from marin.model.sharding import build_mesh
from marin.overrides.tensorstore import follow_emulator
from marin.train.checkpoints.state import load_model
from marin.train.devices import cache_compilations

# isort: split
from levanter.utils.jax_utils import leaf_key_paths


def load_here(
    model: AnyModel, folder: UPath, tokenizer: Tokenizer, bos_id: int, eos_id: int, *, own_layout: bool = False
) -> TextModel:
    """Load the checkpoint or the export in `folder`, with the plain kernels, which run anywhere in float32."""
    follow_emulator()
    cache_compilations()
    mesh = build_mesh(model)
    room = sum((device.memory_stats() or {}).get("bytes_limit", math.inf) for device in mesh.devices.flat)
    if 4 * model.total_params > room:
        raise MarinError(
            f"The weights take {4 * model.total_params / 1e9:,.1f} GB, and the GPUs here hold {room / 1e9:,.1f}. "
            "Set JAX_PLATFORMS=cpu, or use a `sample` step, which runs on the machines that the run trained on."
        )
    with jax.set_mesh(mesh):
        network = _read_own_layout(model, folder, mesh) if own_layout else load_model(model, Kernels(), folder, mesh)
    return TextModel(network, mesh, tokenizer, bos_id, eos_id)


def _read_own_layout(model: AnyModel, folder: UPath, mesh: Mesh) -> Network:
    files = TensorFiles(folder)
    unread = set(files.shapes)
    remedy = "Export the model again. If it has parts of your own, give their classes as they were when it trained."

    def read(name: str, blank: jax.ShapeDtypeStruct) -> jax.Array:
        array = np.empty(blank.shape, blank.dtype)
        for tensor in own_tensors({MODEL + name.replace(".", "/"): (blank.shape, "float32")}, "float32"):
            if (found := files.shapes.get(tensor.name)) != tensor.shape:
                problem = "is missing" if found is None else f"has the shape {found}, not {tensor.shape}"
                raise MarinError(f"In {folder}, the tensor {tensor.name} {problem}. {remedy}")
            array[tuple(tensor.slices[0].fixed.values())] = files.read(tensor.name)
            unread.remove(tensor.name)
        return jax.device_put(array, NamedSharding(mesh, blank.sharding.spec))

    blanks = eqx.filter_eval_shape(create_network, model, jax.random.PRNGKey(0), Kernels())
    network = jax.tree.map(read, leaf_key_paths(blanks), blanks)
    if unread:
        raise MarinError(f"{folder} has the tensor {min(unread)}, for which its model has no place. {remedy}")
    return network
