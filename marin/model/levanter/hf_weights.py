"""The weights of a `LevanterNetwork`, from tensors under transformers' names.

Levanter converts a whole model at once. Here its conversion is traced, and then run for one weight at a time, so that
a host holds no more than one kind of matrix of every layer.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import NamedSharding

import marin.overrides.levanter  # noqa: F401
from marin.errors import MarinError
from marin.model.kernels import Kernels
from marin.model.levanter.declared import LevanterModel
from marin.model.levanter.families import weights_of
from marin.model.levanter.network import LevanterNetwork, skeleton_of, weight_specs
from marin.model.safetensors_files import TensorFiles
from marin.overrides.haliax import without_axis_mapping

# isort: split
from haliax.state_dict import from_torch_compatible_state_dict

if TYPE_CHECKING:
    from upath import UPath

# What transformers has saved at one time or another, and works out again when it loads a model.
_DERIVED = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)")
_TIED_HEAD = "lm_head.weight"


class _Conversion:
    """A function from named arrays to named arrays, of which any part can be run alone, on the host."""

    def __init__(self, convert: Callable[..., dict[str, Any]], shapes: Mapping[str, jax.ShapeDtypeStruct]) -> None:
        with jax.set_mesh(None), without_axis_mapping():
            self._program, self.results = jax.make_jaxpr(convert, return_shape=True)(dict(shapes))
        self._arguments = sorted(shapes)

    def needs(self, *results: str) -> list[str]:
        return self._part(set(results))[1]

    def run(self, result: str, read: Callable[[str], np.ndarray]) -> np.ndarray:
        program, arguments = self._part({result})
        values = list(map(read, arguments))
        with jax.set_mesh(None), jax.default_device(jax.local_devices(backend="cpu")[0]):
            return np.asarray(jax.jit(jaxpr_as_fun(program))(*values)[0])

    def _part(self, results: set[str]) -> tuple[ClosedJaxpr, list[str]]:
        part, used = dce_jaxpr(self._program.jaxpr, [name in results for name in sorted(self.results)])
        return ClosedJaxpr(part, self._program.consts), [n for n, u in zip(self._arguments, used, strict=True) if u]


def checked_conversion(shape: LevanterModel, files: TensorFiles) -> _Conversion:
    """Raises unless the tensors are the model's weights, all of them and nothing else."""
    model = skeleton_of(shape)
    prefix = "transformer" if "transformer.wte.weight" in files.shapes else None  # GPT-2 is saved in both ways
    names = [name for name in files.shapes if not _DERIVED.fullmatch(name)]

    def convert(tensors: dict[str, Any]) -> dict[str, Any]:
        loaded = weights_of(from_torch_compatible_state_dict(model, tensors, prefix=prefix))
        return {name: array.astype(jnp.float32) for name, array in loaded.items()}

    misfit = f"The tensors do not fit the {shape.family} that config.json describes"
    shapes = {name: jax.ShapeDtypeStruct(files.shapes[name], files.dtype(name)) for name in names}
    try:
        conversion = _Conversion(convert, shapes)
    except KeyError as error:
        raise MarinError(f"{misfit}: {error.args[0]} is missing. Use a model with its language-model head.") from None
    except (AssertionError, TypeError, ValueError) as error:
        raise MarinError(f"{misfit}: {error}") from None
    for name, wanted in weights_of(model).items():
        if (found := conversion.results[name].shape) != wanted.shape:
            raise MarinError(f"{misfit}: {conversion.needs(name)[0]} gives {found}, and not {wanted.shape}.")
    used = set(conversion.needs(*conversion.results))
    if unused := [name for name in names if name not in used and name != _TIED_HEAD]:
        raise MarinError(f"{misfit}: Levanter has no place for {unused[0]}, so it would compute another model.")
    if _TIED_HEAD in names and _TIED_HEAD not in used:
        (embedding,) = conversion.needs("embeddings.token_embeddings.weight")
        if not np.array_equal(files.read(_TIED_HEAD), files.read(embedding)):
            raise MarinError(f"{misfit}: its head differs from its embedding, and Levanter would tie the two.")
    return conversion


def load_open_weights(shape: LevanterModel, kernels: Kernels, folder: UPath) -> LevanterNetwork:
    """The network in a folder of safetensors, on the current mesh."""
    files = TensorFiles(folder)
    conversion, mesh = checked_conversion(shape, files), jax.sharding.get_mesh()
    weights: dict[str, jax.Array] = {}
    for name, spec in weight_specs(shape).items():
        array = conversion.run(name, files.read)
        weights[name] = jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), array.__getitem__)
    return LevanterNetwork(weights, shape, kernels)
