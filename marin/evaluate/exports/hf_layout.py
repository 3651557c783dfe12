"""Where each tensor of Hugging Face's layout lies in the checkpoint of a Levanter model.

Levanter converts only a whole model in memory. Its conversion just moves numbers, so we trace it on shapes and follow
each axis: that tells which slices of which arrays make a tensor.
"""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
from jax.extend.core import Literal

from marin.errors import MarinError
from marin.model import LevanterModel
from marin.model.levanter.families import weights_of, with_weights
from marin.model.levanter.network import skeleton_of
from marin.train.weights.layout import MODEL, Slice, Tensor

# isort: split
import haliax as hax
from haliax.state_dict import flatten_modules_for_export, to_state_dict

_WEIGHTS = f"{MODEL}weights/"


@dataclass(frozen=True)
class _View:
    """A rearrangement of one array of the checkpoint, whose own shape is `sides`.

    Each axis of the view merges some of the array's axes. An axis of size 1 merges none.
    """

    array: str
    sides: tuple[int, ...]
    fixed: dict[int, int]
    axes: tuple[tuple[int, ...], ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(self.sides[axis] for axis in merged) for merged in self.axes)

    def reshaped(self, shape: tuple[int, ...]) -> "_View":
        left, axes = [axis for merged in self.axes for axis in merged], []
        for size in shape:
            merged: list[int] = []
            while math.prod(self.sides[axis] for axis in merged) < size:
                merged.append(left.pop(0))
            axes.append(tuple(merged))
            if math.prod(self.sides[axis] for axis in merged) != size:
                raise _unsupported("splits an axis")
        return dataclasses.replace(self, axes=tuple(axes))

    def at(self, axis: int, index: int) -> "_View":
        """The view at one index of an axis. The axis stays, with a size of 1."""
        if len(self.axes[axis]) > 1:
            raise _unsupported("cuts merged axes")
        axes = (*self.axes[:axis], (), *self.axes[axis + 1 :])
        return dataclasses.replace(self, axes=axes, fixed=self.fixed | dict.fromkeys(self.axes[axis], index))

    def arranged(self, order: list[int]) -> "_View":
        return dataclasses.replace(self, axes=tuple(self.axes[axis] for axis in order))


@dataclass(frozen=True)
class _Value:
    """A value in the traced conversion: one view, or several that are joined along `axis`."""

    views: tuple[_View, ...]
    axis: int | None = None

    def arranged(self, order: list[int]) -> "_Value":
        axis = None if self.axis is None else order.index(self.axis)
        return _Value(tuple(view.arranged(order) for view in self.views), axis)

    def at(self, axis: int, index: int) -> "_Value":
        if axis == self.axis:
            raise _unsupported("cuts what it has joined")
        return _Value(tuple(view.at(axis, index) for view in self.views), self.axis)

    def without(self, *axes: int) -> "_Value":
        return self.arranged([axis for axis in range(len(self.views[0].axes)) if axis not in axes])


def hf_layout(model: LevanterModel, dtype: str) -> list[Tensor]:
    """The tensors of Hugging Face's layout, each with the slices of the checkpoint that make it."""
    blank = skeleton_of(model)
    weights = dict(sorted(weights_of(blank).items()))  # the order in which JAX flattens them

    def convert(weights: Mapping[str, Any]) -> dict[str, Any]:
        arrays = flatten_modules_for_export(eqx.filter(with_weights(blank, weights), eqx.is_array))
        return dict(to_state_dict(arrays, "transformer" if model.family == "gpt2" else None))

    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())), hax.axis_mapping({}):
        traced, results = jax.make_jaxpr(convert, return_shape=True)(weights)
    arrays = [_whole(_WEIGHTS + name.replace(".", "/"), weight.shape) for name, weight in weights.items()]
    tensors = []
    for name, value in zip(sorted(results), _follow(traced.jaxpr, arrays), strict=True):
        slices = tuple(Slice(view.array, view.fixed, sum(view.axes, ()), view.shape) for view in value.views)
        tensors.append(Tensor(name, dtype, slices, value.axis or 0))
    return tensors


def _whole(path: str, sides: tuple[int, ...]) -> _Value:
    ones = {axis: 0 for axis, side in enumerate(sides) if side == 1}
    return _Value((_View(path, sides, ones, tuple(() if axis in ones else (axis,) for axis in range(len(sides)))),))


def _follow(jaxpr: Any, arguments: list[_Value]) -> list[_Value]:
    """Interpret the traced conversion on views, in place of arrays."""
    known = dict(zip(jaxpr.invars, arguments, strict=True))
    for equation in jaxpr.eqns:
        # Levanter multiplies each matrix by its parametrisation's scale, which is 1.
        scaled = equation.primitive.name == "mul" and getattr(equation.invars[1], "val", None) == 1
        operands = equation.invars[:1] if scaled else equation.invars
        if not operands or any(isinstance(each, Literal) or each not in known for each in operands):
            raise _unsupported(f"computes with {equation.primitive.name}")
        known.update(zip(equation.outvars, _apply(equation, [known[each] for each in operands]), strict=True))
    return [known[each] for each in jaxpr.outvars]


def _apply(equation: Any, operands: list[_Value]) -> list[_Value]:
    value, settings = operands[0], equation.params
    before, after = equation.invars[0].aval.shape, equation.outvars[0].aval.shape
    match equation.primitive.name:
        case "jit":
            return _follow(settings["jaxpr"].jaxpr, operands)
        case "mul" if len(operands) == 1:
            return [value]
        case "transpose":
            return [value.arranged(list(settings["permutation"]))]
        case "squeeze":
            return [value.without(*settings["dimensions"])]
        case "unstack":
            return [
                value.at(settings["axis"], index).without(settings["axis"]) for index in range(len(equation.outvars))
            ]
        case "slice" if all(new in (1, old) for old, new in zip(before, after, strict=True)):
            for axis, start in enumerate(settings["start_indices"]):
                value = value if before[axis] == after[axis] else value.at(axis, start)
            return [value]
        case "reshape" if value.axis is None and settings["dimensions"] is None:
            return [_Value((value.views[0].reshaped(after),))]
        case "concatenate" if all(operand.axis is None for operand in operands):
            return [_Value(tuple(operand.views[0] for operand in operands), settings["dimension"])]
    raise _unsupported(f"computes with {equation.primitive.name}")


def _unsupported(what: str) -> MarinError:
    return MarinError(f"Levanter's conversion of this model to Hugging Face's layout {what}, which cannot be streamed.")
