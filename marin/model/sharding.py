"""Where things live on a mesh.

A domain is a set of devices with a fast interconnect, such as an NVL72 rack. Each domain holds one copy of the
weights, and each device its own sequences. The forward pass runs in one `shard_map`, so a layer is written for one
device and sees plain arrays.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, AxisType, Mesh, PartitionSpec

import marin.overrides.levanter  # noqa: F401
from marin.errors import MarinError
from marin.model.config import ModelConfig
from marin.model.levanter.declared import AnyModel
from marin.model.parameters import Group, Parameter, SizeClass, map_parameters

REPLICA, DATA, EXPERT = "replica_dcn", "data", "expert"
DOMAIN = (DATA, EXPERT)
BATCH = (REPLICA, DATA, EXPERT)

# Levanter's layers may name the last two. They always have size 1.
_AXES = (*BATCH, "replica", "model")
_EXPLICIT = (AxisType.Explicit,) * len(_AXES)
_CAST_GROUPS = (Group.MUONH, Group.ADAMH)  # the matrices that are multiplied in the compute type


def expert_shards(config: AnyModel, devices_per_domain: int) -> int:
    """Over how many of a domain's devices the experts are spread. The rest of the domain splits each matrix."""
    return math.gcd(config.experts, devices_per_domain) if isinstance(config, ModelConfig) and config.routed else 1


def build_mesh(config: AnyModel, domains: int = 1, devices: Sequence[Any] | None = None) -> Mesh:
    """A mesh over `devices` (all, by default), where consecutive processes share a domain."""
    ordered = sorted(devices or jax.devices(), key=lambda device: (device.process_index, device.id))
    if len(ordered) % domains:
        raise MarinError(f"{len(ordered)} devices do not make {domains} equal domains. Change the number of nodes.")
    sizes = _axis_sizes(config, domains, len(ordered) // domains)
    return Mesh(np.array(ordered).reshape(sizes), _AXES, axis_types=_EXPLICIT)


def abstract_mesh(config: AnyModel, domains: int, devices_per_domain: int) -> AbstractMesh:
    """`build_mesh` without the hardware, for `jax.sharding.use_abstract_mesh`."""
    return AbstractMesh(_axis_sizes(config, domains, devices_per_domain), _AXES, axis_types=_EXPLICIT)


def _axis_sizes(config: AnyModel, domains: int, devices_per_domain: int) -> tuple[int, ...]:
    shards = expert_shards(config, devices_per_domain)
    return domains, devices_per_domain // shards, shards, 1, 1


def split_axes(*axes: str) -> tuple[str, ...]:
    """Those of `axes` that have several devices on the current mesh."""
    sizes = jax.sharding.get_abstract_mesh().shape
    return tuple(axis for axis in axes if sizes.get(axis, 1) > 1)


def device_count(*axes: str) -> int:
    sizes = jax.sharding.get_abstract_mesh().shape
    return math.prod(sizes.get(axis, 1) for axis in axes)


def rows_over(*axes: str) -> PartitionSpec:
    return PartitionSpec(split_axes(*axes) or None)


def place[T](tree: T, specs: Any) -> T:
    """Shard a tree on the current mesh, if there is one."""
    return tree if jax.sharding.get_abstract_mesh().empty else jax.sharding.reshard(tree, specs)


def parameter_specs[M](model: M) -> M:
    """Experts over the expert axis, and each large matrix over the rest of the domain, by a side that divides."""

    def spec(parameter: Parameter, weights: Array) -> PartitionSpec:
        entries: list[tuple[str, ...] | None] = [None] * weights.ndim
        if parameter.size is SizeClass.PER_EXPERT:
            entries[-3] = split_axes(EXPERT) or None
        if parameter.size is not SizeClass.SMALL:
            axes = (DATA,) if parameter.size is SizeClass.PER_EXPERT else DOMAIN
            longer_first = (-1, -2) if weights.shape[-1] > weights.shape[-2] else (-2, -1)
            if side := next((side for side in longer_first if weights.shape[side] % device_count(*axes) == 0), None):
                entries[side] = split_axes(*axes) or None
        return PartitionSpec(*entries)

    return map_parameters(spec, model)


@jax.named_scope("weights")
def gather_matrices[M](module: M, specs: M, dtype: Any, sinks: M | None = None) -> M:
    """On one device: whole matrices from their shards. Other devices' experts stay where they are.

    The matrices that the compute type is for are cast first, which halves the traffic. `sinks` are those that
    `with_gradient_sinks` gave for the module.
    """

    def gather(parameter: Parameter, shard: Array, spec: PartitionSpec, sink: Array | None = None) -> Array:
        if parameter.group in _CAST_GROUPS:
            shard = shard.astype(dtype) if sink is None else _cast_like_sink(shard, sink)
        for side, axes in zip((-1, -2), reversed(tuple(spec)), strict=False):
            if axes:
                shard = jax.lax.all_gather(shard, axes, axis=shard.ndim + side, tiled=True)
        return shard

    return map_parameters(gather, module, specs, *([] if sinks is None else [sinks]))


def cast_matrices[M](module: M, dtype: Any) -> M:
    """The module with the matrices that the compute type is for in that type."""
    return map_parameters(lambda parameter, x: x.astype(dtype) if parameter.group in _CAST_GROUPS else x, module)


def with_gradient_sinks[M](module: M, dtype: Any) -> tuple[M, M]:
    """Arrange for the matrices' gradients to be stacked and summed over domains in the compute type.

    JAX gives a gradient the type of its array, so those of float32 weights would take twice the memory and traffic
    that their bfloat16 matmuls justify. A sink is an array of the compute type that is never read, and so never
    stored. It collects a matrix's gradient, and passes it on to the weights once it is whole.
    """

    def has_sink(parameter: Parameter, weights: Array) -> bool:
        return parameter.group in _CAST_GROUPS and weights.dtype != dtype

    def detached(parameter: Parameter, weights: Array) -> Array:
        return jax.lax.stop_gradient(weights) if has_sink(parameter, weights) else weights

    def sink(parameter: Parameter, weights: Array) -> Array | None:
        return _sink_of(weights.astype(dtype)) if has_sink(parameter, weights) else None

    return map_parameters(detached, module), map_parameters(sink, module)


@jax.custom_jvp
def _sink_of(weights: Array) -> Array:
    return jnp.zeros_like(weights)


@jax.custom_jvp
def _cast_like_sink(weights: Array, sink: Array) -> Array:
    return weights.astype(sink.dtype)


_sink_of.defjvps(lambda tangent, *_: tangent)
_cast_like_sink.defjvp(lambda arrays, tangents: (arrays[0].astype(arrays[1].dtype), tangents[1]))
