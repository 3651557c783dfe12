"""Putting stored weights on this machine's devices."""

import jax
from jax.sharding import Mesh
from upath import UPath

from marin.errors import MarinError
from marin.model import Kernels
from marin.model.levanter.declared import AnyModel
from marin.model.network import Network
from marin.model.sharding import build_mesh
from marin.overrides.tensorstore import follow_emulator
from marin.train.checkpoints.state import load_model
from marin.train.core.devices import cache_compilations, memory_limit


def load_here(model: AnyModel, folder: UPath) -> tuple[Network, Mesh]:
    """Load the weights in `folder`, with the plain kernels, which run anywhere in float32."""
    follow_emulator()
    cache_compilations()
    mesh = build_mesh(model)
    room = sum(map(memory_limit, mesh.devices.flat))
    if 4 * model.total_params > room:
        raise MarinError(
            f"The weights take {4 * model.total_params / 1e9:,.1f} GB, and the GPUs here hold {room / 1e9:,.1f}. "
            "Set JAX_PLATFORMS=cpu, or use a `sample` step, which runs on the machines that the run trained on."
        )
    with jax.set_mesh(mesh):
        network = load_model(model, Kernels(), folder, mesh)
    return network, mesh
