"""Which learning rate a user's optimizer really applied.

Its `build` is handed Marin's schedule, but may ignore it, scale it or add a schedule of its own. So we trace one
update, and follow each value of the schedule through the traced program to the changes of the weights.
"""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import ClosedJaxpr, Literal, jaxpr_as_fun

_MARK = "marin_learning_rate"
# Operations that pass a value on at the same size, whatever its sign, type or place.
_NEUTRAL = {"neg", "convert_element_type", "broadcast_in_dim", "reshape", "transpose", "copy", "copy_p", "reshard"}


def applied_rate(
    build: Callable[[Callable[[Any], Array]], optax.GradientTransformation],
    rate: Callable[[Any], Array],
    arguments: tuple[dict[str, Any], Any, dict[str, Any]],
    names: Collection[str],
) -> Array:
    """The value of `rate` by which the update of `arguments` multiplies the changes of all the weights in `names`.

    It is NaN if there is no such value, or if the program is beyond what we can follow.
    """

    def changes() -> list[Array]:
        found, _ = build(lambda count: checkpoint_name(rate(count), _MARK)).update(*arguments)
        return [found[name] for name in names]

    traced = jax.make_jaxpr(changes)()
    equations, carried = traced.jaxpr.eqns, {}  # from a variable to the value of the schedule that it is scaled by
    for equation in equations:
        if _is_marked(equation):
            carried[equation.outvars[0]] = equation.outvars[0]
        elif (origin := _carried_by(equation, carried)) is not None:
            carried[equation.outvars[0]] = origin

    origins = [None if isinstance(change, Literal) else carried.get(change) for change in traced.jaxpr.outvars]
    # A schedule that scales the gradients before Marin's does would look like any other part of the direction.
    parts = jax.tree.leaves(arguments[1], is_leaf=lambda part: isinstance(part, optax.ScaleByScheduleState))
    schedules = sum(isinstance(part, optax.ScaleByScheduleState) for part in parts)
    if not origins or any(origin is None for origin in origins) or schedules > sum(map(_is_marked, equations)):
        return jnp.array(jnp.nan)
    rates = jnp.stack(jaxpr_as_fun(ClosedJaxpr(traced.jaxpr.replace(outvars=origins), traced.consts))())
    return jnp.where(rates.min() == rates.max(), rates[0], jnp.nan)


def _is_marked(equation: Any) -> bool:
    return equation.primitive.name == "name" and equation.params["name"] == _MARK


def _carried_by(equation: Any, carried: dict[Any, Any]) -> Any:
    """The value of the schedule that the equation's result is still proportional to, with no other factor."""
    origins = [None if isinstance(operand, Literal) else carried.get(operand) for operand in equation.invars]
    known, operation = [origin for origin in origins if origin is not None], equation.primitive.name
    if not known:
        return None
    if operation in _NEUTRAL:
        return known[0]
    if operation in ("add", "sub"):  # such as a decay of the weights, added to their change
        return known[0] if equation.outvars[0].aval.ndim else None
    if len(known) == 1 and (operation == "mul" or (operation == "div" and origins[1] is None)):
        other = equation.invars[origins.index(None)]
        is_direction, is_sign = other.aval.ndim > 0, isinstance(other, Literal) and abs(other.val) == 1
        return known[0] if is_direction or is_sign else None
    return None
