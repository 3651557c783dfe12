"""How a module declares its parameters: each field states its optimizer group and how it is sharded."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from marin.model.config import ModelConfig

# Each draw takes a CPU a second or two to compile, so a small model has just one, which every device repeats.
_MOST_IN_ONE_DRAW = 2**26


class Group(StrEnum):
    MUONH = "muonh"
    ADAMH = "adamh"
    ADAM = "adam"
    BALANCING = "balancing"  # set by quantile balancing, and left alone by the optimizer


class SizeClass(Enum):
    SMALL = auto()  # every device holds a copy
    LARGE = auto()  # matrices, each split over a domain
    PER_EXPERT = auto()  # a matrix for each routed expert


def parameter(group: Group, size: SizeClass = SizeClass.LARGE) -> Any:
    """A module's field."""
    return eqx.field(metadata={"group": group, "size": size})


@dataclass(frozen=True)
class Parameter:
    name: str  # such as "blocks.attention.query"
    group: Group
    size: SizeClass


def map_parameters[M](fn: Callable[..., Any], module: M, *others: Any) -> M:
    """Like `jax.tree.map`, with each leaf's `Parameter` as the first argument."""

    def visit(path: tuple[Any, ...], *leaves: Any) -> Any:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if isinstance(path[-1], jax.tree_util.DictKey):  # a part's, which its module declares all together
            stated = functools.reduce(getattr, name.split(".")[:-2], module).declared  # type: ignore[attr-defined]
            return fn(next(Parameter(name, *rest) for key, *rest in stated if key == path[-1].key), *leaves)
        owner: Any = functools.reduce(getattr, name.split(".")[:-1], module)
        declared = next(field.metadata for field in dataclasses.fields(owner) if field.name == path[-1].name)
        return fn(Parameter(name, declared["group"], declared["size"]), *leaves)

    return jax.tree.map_with_path(visit, module, *others)


def list_parameters(module: Any) -> dict[Parameter, Any]:
    found: dict[Parameter, Any] = {}
    map_parameters(found.__setitem__, module)
    return found


def random(*shape: int) -> Any:
    """Stands for random weights in a new module, until `draw_weights` fills in the whole model's."""
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def stacked[M](module: M, copies: int) -> M:
    """A new module with a leading axis on every parameter."""

    def stack(leaf: Any) -> Any:
        shape = (copies, *leaf.shape)
        return random(*shape) if isinstance(leaf, jax.ShapeDtypeStruct) else jnp.broadcast_to(leaf, shape)

    return jax.tree.map(stack, module)


def draw_weights[M](module: M, specs: M, config: Any, key: Array) -> M:
    """Fill in each `random` with a normal cut at three sigma, scaled by the model's width whatever its shape."""
    scale = getattr(config, "init_scale", ModelConfig.init_scale)  # Levanter's models have none

    def draw(key: Array, shape: tuple[int, ...], spec: PartitionSpec | None = None) -> Array:
        normal = jax.random.truncated_normal(key, -3, 3, shape, jnp.float32, out_sharding=spec)
        return normal * (scale / math.sqrt(config.width))

    leaves, structure = jax.tree.flatten(module)
    blanks = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, jax.ShapeDtypeStruct)}
    if not blanks:
        return module
    ends = np.cumsum([blank.size for blank in blanks.values()])
    if ends[-1] <= _MOST_IN_ONE_DRAW:
        parts = jnp.split(draw(key, (ends[-1],)), ends[:-1])
        for (index, blank), part in zip(blanks.items(), parts, strict=True):
            leaves[index] = part.reshape(blank.shape)
    else:
        flat_specs = jax.tree.leaves(specs)
        for index, blank in blanks.items():
            spec = flat_specs[index] if any(flat_specs[index]) else None
            leaves[index] = draw(jax.random.fold_in(key, index), blank.shape, spec)
    return jax.tree.unflatten(structure, leaves)
