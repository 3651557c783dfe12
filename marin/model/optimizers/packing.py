"""Parameters joined into a few large arrays for the optimizer.

Matrices of one shape make one stack, and small vectors one long vector. The optimizer is then a few batched
operations, which compile faster than several for each parameter. Packs do not depend on the mesh, so neither do
checkpoints.
"""

import math
from collections import defaultdict
from typing import Any

import jax.numpy as jnp
from jax import Array

from marin.model.parameters import Group, Parameter, SizeClass, list_parameters, map_parameters

type Packs = dict[str, Array]


def pack(tree: Any, *groups: Group) -> Packs:
    """The parameters of `groups`. MuonH's matrices are turned so that they are at least as wide as tall."""
    members = defaultdict(list)
    for parameter, leaf in list_parameters(tree).items():
        if parameter.group in groups:
            name, shape = _slot(parameter, leaf)
            members[name].append(_turned(parameter, leaf, leaf).reshape(shape))
    return {name: jnp.concatenate(arrays) for name, arrays in members.items()}


def unpack[M](packs: Packs, like: M) -> M:
    """The inverse of `pack`. Parameters that are in no pack are zero."""
    taken: dict[str, int] = defaultdict(int)

    def take(parameter: Parameter, leaf: Array) -> Array:
        name, shape = _slot(parameter, leaf)
        if name not in packs:
            return jnp.zeros_like(leaf)
        start, taken[name] = taken[name], taken[name] + shape[0]
        part = packs[name][start : taken[name]].reshape(_turned(parameter, leaf, leaf).shape)
        return _turned(parameter, part, leaf)

    return map_parameters(take, like)


def _slot(parameter: Parameter, leaf: Array) -> tuple[str, tuple[int, ...]]:
    """The name of a parameter's pack, and its shape in there."""
    if parameter.size is SizeClass.SMALL:
        return f"{parameter.group}_small", (leaf.size,)
    if parameter.group is Group.MUONH and parameter.size is SizeClass.LARGE:
        rows, columns = sorted(leaf.shape[-2:])
        return f"muonh_{rows}x{columns}", (math.prod(leaf.shape[:-2]), rows, columns)
    # Joining the routed experts would copy nearly the whole model.
    return parameter.name.replace(".", "_"), _turned(parameter, leaf, leaf).shape


def _turned(parameter: Parameter, array: Array, leaf: Array) -> Array:
    return array.mT if parameter.group is Group.MUONH and leaf.shape[-2] > leaf.shape[-1] else array
