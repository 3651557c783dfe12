"""Any `Optimizer` as the training step uses it: on the run's schedule, with clipping, for any tree of weights."""

import copy
import functools
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import PartitionSpec

from marin.errors import MarinError
from marin.model.optimizers.applied_rate import applied_rate
from marin.model.optimizers.optimizer import build_optimizer, gradient_norm
from marin.model.optimizers.optimizer_config import AdamW, Optimizer, OptimizerConfig
from marin.model.optimizers.schedules import Course, Linear, Schedule
from marin.model.parameters import Group, list_parameters
from marin.model.parts import require_comparable
from marin.model.transformer import Transformer

# These fields are inputs of the compiled step, so that runs that differ in them share it. A user's class, a subclass
# too, is given plain numbers: it may branch on them.
_TRACED: dict[type, tuple[str, ...]] = {
    OptimizerConfig: ("lr", "adam_lr", "eps"),
    AdamW: ("lr", "eps", "weight_decay"),
}
_COURSE = 5  # how many numbers describe a schedule


class RunOptimizer(eqx.Module):
    """An optimizer with its run's schedule and clipping. Pass it to `jit` as an ordinary argument.

    Its state holds no setting, so a run can continue under other settings.
    """

    fixed: Optimizer = eqx.field(static=True)  # with stand-ins for what `numbers` holds
    decay_after: Array
    numbers: Array  # the schedule's course, then the traced fields
    table: Array | None  # each update's share of the peak rate, if the schedule is a function

    @classmethod
    def of(cls, optimizer: Optimizer, steps: int, schedule: Schedule = Linear()) -> Self:  # noqa: B008
        """The optimizer of a run of `steps` updates, over all of its phases."""
        require_comparable(optimizer)  # a subclass's `__post_init__` may not have called ours
        course, traced = Course.of(schedule, optimizer, steps), _TRACED.get(type(optimizer), ())
        shape = [1 / course.warmup_steps, 1 / course.decay_steps, course.height, course.depth, course.is_cosine]
        numbers: Any = np.array([*shape, *(getattr(optimizer, name) for name in traced)], np.float32)
        table: Any = np.array([*map(course.share, range(1, steps + 1))], np.float32) if course.function else None
        fixed = _with(optimizer, dict.fromkeys((*traced, "warmup", "final_ratio"), 0.0)) if traced else optimizer
        return cls(fixed, np.array(course.decay_after, np.int32), numbers, table)  # type: ignore[arg-type]

    def share(self, step: Any) -> Array:
        """The share of the peak rate for an update, counted from 0."""
        if self.table is not None:
            return jnp.asarray(self.table).at[jnp.asarray(step, jnp.int32)].get(mode="clip")
        rise, fall, height, depth, is_cosine = self.numbers[:_COURSE]
        decayed = jnp.clip((step + 1 - self.decay_after) * fall, 0, 1)
        decayed = jnp.where(is_cosine, (1 - jnp.cos(jnp.pi * decayed)) / 2, decayed)
        return jnp.minimum((step + 1) * rise, height - depth * decayed)

    def rate(self, step: Any) -> Array:
        return self._settings.lr * self.share(step)

    def applied_rate(self, step: Any, gradients: Any, state: Any, model: Any) -> Array:
        """The rate at which `update` moves the model's matrices. It is NaN if a user's optimizer hides that."""
        if self._is_recipe or type(self.fixed).build is AdamW.build:
            return self.rate(step)
        matrices = [name for name, group in parameter_groups(model).items() if group == Group.MUONH]

        def follow(optimizer: Self, *arguments: Any) -> Array:
            build = functools.partial(optimizer._transformation, model)
            return applied_rate(build, optimizer.rate, arguments, matrices)

        if jax.sharding.get_abstract_mesh().are_all_axes_explicit:
            follow = jax.sharding.auto_axes(follow, out_sharding=PartitionSpec())
        return follow(self, _trained(gradients), state, _trained(model))

    @jax.named_scope("optimizer")
    def gradient_norm(self, gradients: Any) -> Array:
        """The norm that clipping looks at. In the same `jit` as the update, it is computed only once."""
        return gradient_norm(gradients) if self._is_recipe else optax.tree.norm(_trained(gradients))

    def init(self, model: Any) -> Any:
        if self._is_recipe:
            return build_optimizer(self._settings, self.share).init(model)
        return self._transformation(model).init(_trained(model))

    @jax.named_scope("optimizer")
    def update[M](self, gradients: M, state: Any, model: M) -> tuple[M, Any]:
        """What to add to the model's weights, and the next state."""
        if self._is_recipe:
            return build_optimizer(self._settings, self.share).update(gradients, state, model)
        slopes, weights = _trained(gradients), _trained(model)
        if (limit := self.fixed.max_grad_norm) is not None:
            slopes = optax.tree.scale(limit / jnp.maximum(self.gradient_norm(gradients), limit), slopes)

        def step(optimizer: Self, *arguments: Any) -> tuple[dict[str, Any], Any]:
            changes, next_state = optimizer._transformation(model).update(*arguments)
            self._require_alike("updates", changes, "the weights", weights)
            self._require_alike("next state", next_state, "its first state", state)
            return changes, next_state

        if jax.sharding.get_abstract_mesh().are_all_axes_explicit:
            # The compiler then places what lies between, so the class need know nothing of the mesh.
            specs = jax.tree.map(lambda leaf: jax.typeof(leaf).sharding.spec, (weights, state))
            step = jax.sharding.auto_axes(step, out_sharding=specs)
        changes, next_state = step(self, slopes, state, weights)
        nothing = jax.tree.map(jnp.zeros_like, gradients)
        unnamed = [changes.get(name, zero) for name, zero in _by_name(nothing).items()]
        return jax.tree.unflatten(jax.tree.structure(gradients), unnamed), next_state

    @property
    def _is_recipe(self) -> bool:
        return isinstance(self.fixed, OptimizerConfig)

    @property
    def _settings(self) -> Any:
        return _with(self.fixed, dict(zip(_TRACED.get(type(self.fixed), ()), self.numbers[_COURSE:], strict=True)))

    def _transformation(self, model: Any, rate: Callable[[Any], Array] | None = None) -> optax.GradientTransformation:
        groups = {name: group for name, group in parameter_groups(model).items() if group != Group.BALANCING}
        built = self._settings.build(rate or self.rate, groups)
        if not isinstance(built, optax.GradientTransformation):
            raise MarinError(
                f"{type(self.fixed).__name__}.build returned a {type(built).__name__}. "
                "Return an optax.GradientTransformation, such as optax.sgd(schedule)."
            )
        return built

    def _require_alike(self, what: str, got: Any, model_name: str, expected: Any) -> None:
        found, wanted = (
            {_name(path): f"{jnp.result_type(leaf)}{list(jnp.shape(leaf))}" for path, leaf in leaves}
            for leaves in map(jax.tree.leaves_with_path, (got, expected))
        )
        for name in wanted | found:
            if found.get(name) != wanted.get(name):
                raise MarinError(
                    f"{type(self.fixed).__name__} gives {found.get(name, 'nothing')} for {name} in its {what}. "
                    f"Make it {wanted.get(name, 'nothing')}, as in {model_name}."
                )


def parameter_groups(model: Any) -> dict[str, str]:
    """Each parameter's name, with "muonh", "adamh", "adam" or "balancing"."""
    if isinstance(model, Transformer):
        return {parameter.name: parameter.group.value for parameter in list_parameters(model)}
    stated = {f"objective.{each.name}": each.group for each in list_parameters(getattr(model, "objective", None))}
    return {name: (stated.get(name) or _group_by_role(name, array)).value for name, array in _by_name(model).items()}


def _group_by_role(name: str, weights: Any) -> Group:
    """The group that the recipe would give a weight of another family, which states none."""
    if "lm_head" in name:
        return Group.ADAMH
    stacked = ".stacked." in name  # then its first axis is the layers
    is_matrix = weights.ndim - stacked >= 2 and not any(word in name for word in ("embed", "bias", "norm"))
    return Group.MUONH if is_matrix else Group.ADAM


def _trained(tree: Any) -> dict[str, Any]:
    """The weights to train, as a plain dictionary. Optax would take a callable model for a function."""
    groups = parameter_groups(tree)
    return {name: leaf for name, leaf in _by_name(tree).items() if groups[name] != Group.BALANCING}


def _by_name(tree: Any) -> dict[str, Any]:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _with(optimizer: Optimizer, fields: dict[str, Any]) -> Optimizer:
    """A copy that skips validation, which cannot look at traced numbers."""
    changed = copy.copy(optimizer)
    for name, value in fields.items():
        object.__setattr__(changed, name, value)
    return changed
