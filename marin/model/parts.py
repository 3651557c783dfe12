"""The bases of the user's own attention, feed-forward block, router and objective. Nothing here imports JAX."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol

from marin.errors import MarinError

type Shape = Any  # a `ModelConfig`. That class holds parts, so this module cannot import it

_GROUPS = ("muonh", "adamh", "adam")


@dataclass(frozen=True)
class Weight:
    """One array of one layer."""

    shape: tuple[int, ...]
    _: KW_ONLY
    group: str = "muonh"  # "muonh" for a matrix or a stack of them, "adamh" for one like the head, "adam" for the rest
    fill: float | None = None  # its first value everywhere. None: random, like the recipe's matrices
    active: float = 1.0  # the share of it that one token is multiplied by, which counts in `active_params`


@dataclass(frozen=True)
class Output:
    """What a part, a router or an objective returns in place of its `value` alone, to add a loss term or figures.

    Each of those is [batch, position], [batch] or one number, and is averaged over the targets as the cross-entropy is.
    """

    value: Any
    _: KW_ONLY
    loss: Any = None  # every layer's is added to the loss that training minimises
    figures: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # recorded as means over the layers


class Layer(Protocol):
    """Where a part is running, and what most parts need. Heads are [batch, position, head, size]."""

    @property
    def shape(self) -> Shape: ...

    @property
    def index(self) -> Any:
        """The layer's number, from 0. It is traced: one compiled block serves every layer."""

    @property
    def is_global(self) -> Any:
        """Whether the recipe's attention would see the whole document here. Traced too, except in `decode`."""

    @property
    def segments(self) -> Any:
        """[batch, position]: a number for each document. Sequences hold several documents, end to end."""

    @property
    def positions(self) -> Any:
        """[batch, position]: each token's place in its document, from 0."""

    def mask(self, *, window: int | None = None) -> Any:
        """[batch, query, key]: whether the key is in the query's document, not after it, and within `window`."""

    def attend(self, queries: Any, keys: Any, values: Any, *, window: int | None = None) -> Any:
        """Softmax attention under `mask`, with the run's kernel. Consecutive query heads may share a key head."""

    def rotate(self, heads: Any) -> Any:
        """Rotary positions on all channels, with the shape's `rope_theta`."""

    def normalize(self, x: Any) -> Any:
        """RMS normalisation of the last axis, without a gain."""

    def best_experts(self, scores: Any) -> Any:
        """From [batch, position, expert] to the numbers of the `experts_per_token` best, with the run's kernel."""


class Head(Protocol):
    """Where an objective runs. States are [batch, position, width], and all else is [batch, position]."""

    @property
    def shape(self) -> Any:
        """The run's model."""

    @property
    def tokens(self) -> Any: ...

    @property
    def segments(self) -> Any: ...

    @property
    def targets(self) -> Any:
        """Each position's next token."""

    @property
    def next_token_loss(self) -> Any:
        """What a run without an objective minimises. It is already computed, so using it costs nothing."""

    def ahead(self, distance: int) -> tuple[Any, Any]:
        """The tokens `distance` positions on, and whether each counts: not beyond its document or its sequence."""

    def loss(self, states: Any, targets: Any) -> Any:
        """The model's usual loss for predicting `targets` from `states` through its head, with the run's kernel."""

    def logits(self, states: Any) -> Any:
        """[batch, position, vocabulary], in float32. Unlike `loss`, this always holds them all in memory."""

    def normalize(self, x: Any) -> Any:
        """RMS normalisation of the last axis, without a gain."""


@dataclass(frozen=True)
class Part:
    """Takes the place of attention or of the feed-forward block. Subclass it as a frozen dataclass.

    For fast generation, add `decode(self, weights, x, state, layer)`. It gets only new tokens, and returns their output
    and the next state. There `layer.attend` and `layer.rotate` know of the earlier tokens, and the state is None. To
    remember more, add `decode_state(self, shape)`, which gives one sequence's first state as arrays. `decode` then gets
    one position at a time, and a state with an axis of sequences in front.
    """

    def weights(self, shape: Shape) -> Mapping[str, Weight]:
        """The arrays of one layer, by name."""
        raise NotImplementedError

    def forward_flops(self, shape: Shape, index: int) -> float:
        """FLOPs for one token in the forward pass of the layer `index`. A multiply-add is two."""
        raise NotImplementedError

    def __call__(self, weights: Mapping[str, Any], x: Any, layer: Layer) -> Any:
        """From x to an array like it: [batch, position, width], one device's sequences. Or an `Output` of that."""
        raise NotImplementedError


@dataclass(frozen=True)
class Router:
    """Chooses each token's experts in place of quantile balancing. The experts stay spread over the devices.

    Like a `Part`, it may have `decode(self, weights, x, scores, state, layer)`.
    """

    def weights(self, shape: Shape) -> Mapping[str, Weight]:
        """The arrays of one layer, beyond the matrix that gives the scores."""
        return {}

    def forward_flops(self, shape: Shape, index: int) -> float:
        """FLOPs for one token, as for a `Part`, without the matrix that gives the scores."""
        return 2 * active_params(self, shape)

    def __call__(self, weights: Mapping[str, Any], x: Any, scores: Any, layer: Layer) -> Any:
        """The chosen experts' numbers and their gates, both [batch, position, experts_per_token]. Or an `Output`.

        `scores` are x times the recipe's router matrix: [batch, position, expert], in float32.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class Objective:
    """Takes the place of the next-token loss. Its weights train with the model's, but are no part of the model."""

    def weights(self, shape: Any) -> Mapping[str, Weight]:
        return {}

    def forward_flops(self, shape: Any) -> float:
        """Further FLOPs for one token's forward pass. Each use of the output head is 2 x width x vocab_size."""
        raise NotImplementedError

    def __call__(self, weights: Mapping[str, Any], states: Any, head: Head) -> Any:
        """From the last hidden states to each position's loss, [batch, position]. Or an `Output` of that."""
        raise NotImplementedError


type OwnCode = Part | Router | Objective

_REQUIRED_METHODS: dict[type, tuple[str, ...]] = {
    Part: ("weights", "forward_flops", "__call__"),
    Router: ("__call__",),
    Objective: ("forward_flops", "__call__"),
}


@dataclass(frozen=True)
class Dense(Part):
    """What `dense=True` stands for: one SwiGLU."""

    def weights(self, shape: Shape) -> dict[str, Weight]:
        inwards = Weight((shape.width, shape.dense_width))
        return {"gate": inwards, "up": inwards, "down": Weight((shape.dense_width, shape.width))}

    def forward_flops(self, shape: Shape, index: int) -> float:
        return 2 * active_params(self, shape)

    def __call__(self, weights: Mapping[str, Any], x: Any, layer: Layer) -> Any:
        from marin.model.kernels.experts import swiglu

        return swiglu(x.reshape(-1, x.shape[-1]), (weights["gate"], weights["up"], weights["down"])).reshape(x.shape)

    def decode(self, weights: Mapping[str, Any], x: Any, state: None, layer: Layer) -> tuple[Any, None]:
        return self(weights, x, layer), state


def stored_params(part: OwnCode, shape: Any) -> int:
    return sum(math.prod(weight.shape) for weight in part.weights(shape).values())


def active_params(part: OwnCode, shape: Any) -> int:
    return round(sum(weight.active * math.prod(weight.shape) for weight in part.weights(shape).values()))


def check_statements(role: str, part: Any, shape: Any) -> None:
    """Refuse what can be seen to be wrong without running the part, the router or the objective."""
    base: Any = {"router": Router, "objective": Objective}.get(role, Part)
    field = f"The {'run' if base is Objective else 'model'}'s {role}"
    if isinstance(part, type) and issubclass(part, base):
        raise MarinError(f"{field} is the class {part.__name__}. Pass an instance: {part.__name__}().")
    if not isinstance(part, base):
        raise MarinError(f"{field} is {part!r}. Make it an instance of a subclass of marin.model.{base.__name__}.")
    owner, required = type(part).__name__, _REQUIRED_METHODS[base]
    for method in required:
        if getattr(type(part), method) is getattr(base, method):
            raise MarinError(f"{owner} has no method {method}. A {base.__name__} defines {', '.join(required)}.")
    require_comparable(part)

    weights = part.weights(shape)
    if not isinstance(weights, Mapping):
        raise MarinError(f"{owner}.weights returned {weights!r}. Return a dictionary from names to Weights.")
    for name, weight in weights.items():
        if problem := _problem(name, weight):
            raise MarinError(f"{owner}'s weight {name!r} {problem}")

    # Too few FLOPs would make the part look better for its compute than it is.
    least = 2 * sum(each.active * math.prod(each.shape) for each in weights.values() if len(each.shape) > 1)
    for layer in [()] if base is Objective else [(index,) for index in range(shape.layers)]:
        flops = part.forward_flops(shape, *layer)
        if not _is_finite(flops) or flops < least - 1:
            raise MarinError(
                f"{owner}.forward_flops returned {flops!r}, and its active matrices alone cost {least:,.0f}. "
                "Count two FLOPs for each of their weights, or lower `active` where a token meets only some."
            )


def require_comparable(settings: Any) -> None:
    """Refuse settings that `==` cannot tell apart. JAX finds compiled code by comparing what it was compiled for."""
    kind, fields = type(settings), dataclasses.fields(settings)
    compared = {field.name for field in fields if field.compare and kind.__dataclass_params__.eq}
    held = {name for name in vars(settings) if not isinstance(getattr(kind, name, None), functools.cached_property)}
    if ignored := ", ".join(sorted(held - compared)):
        raise MarinError(
            f"{kind.__name__} holds {ignored}, which `==` ignores, so one run could get another's compiled code. "
            "Use plain fields of a @dataclass(frozen=True), and properties for what follows from them."
        )
    for field in fields:
        value = getattr(settings, field.name)
        try:
            hash(value)
        except TypeError:
            raise MarinError(
                f"{kind.__name__}.{field.name} is {value!r}, which could change after it is compiled. "
                "Use numbers, strings, tuples or frozen dataclasses."
            ) from None


def _problem(name: object, weight: object) -> str | None:
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
        return "needs another name: it names a folder in checkpoints. Use letters, digits and underscores."
    if not isinstance(weight, Weight):
        return f"is {weight!r}. Make it a marin.model.Weight."
    sides = weight.shape
    if not (isinstance(sides, tuple) and all(type(side) is int and side > 0 for side in sides)):
        return f"has the shape {sides!r}. Make it a tuple of whole numbers above 0."
    if weight.group not in _GROUPS:
        return f"is in the optimizer group {weight.group!r}. Choose from {', '.join(_GROUPS)}."
    if weight.fill is not None and not _is_finite(weight.fill):
        return f"has the fill {weight.fill!r}. Make it a finite number, or None for random values."
    if not (_is_finite(weight.active) and 0 <= weight.active <= 1):
        return f"has active={weight.active!r}. Make it a share from 0 to 1."
    if weight.group != "adam" and len(sides) < 2:
        return f"is not a matrix, which the group {weight.group} needs. Give it group='adam'."
    if weight.group != "adam" and weight.fill == 0:
        return f"would stay zero, as the group {weight.group} keeps a matrix's norm. Give it group='adam'."
    return None


def _is_finite(value: object) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value)
