"""The shape of the model, and what follows from it: parameters and FLOPs."""

import dataclasses
import itertools
import math
from dataclasses import dataclass
from typing import Any

from marin.basics.numeric import is_number
from marin.errors import MarinError
from marin.markers import added
from marin.model import parts
from marin.model.parts import Part, Router

GLOBAL_LAYER_PERIOD = 4
FILTER_TAPS = 4
_OWN_ROLES = ("attention", "feed_forward", "router")
_CHOICES = ("dense", *_OWN_ROLES)  # the fields that are not numbers

# Width -> layers of the Marin team's ladder and hero.
_PUBLISHED_DEPTHS = {768: 8, 1024: 12, 1536: 16, 2048: 22, 6144: 48}


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Everything that decides what the model computes. `recipe_shape` fills it in from a width."""

    width: int
    layers: int
    heads: int
    head_size: int
    local_kv_heads: int
    global_kv_heads: int  # global layers use the first of the stored local ones
    experts: int
    experts_per_token: int
    expert_width: int
    latent_width: int
    shared_experts: int
    shared_width: int
    vocab_size: int
    context: int
    window: int  # positions that a local layer sees, its own included
    gate_rank: int
    rope_theta: float = 10_000.0
    query_scale: float = 1.3
    routed_scale: float = 2.5
    init_scale: float = 0.5
    z_loss: float = 1e-4
    dense: bool = added(False)  # one SwiGLU of `dense_width` in place of the router and all experts
    attention: Part | None = added(None)  # None: the recipe's
    feed_forward: Part | None = added(None)
    router: Router | None = added(None)  # None: quantile balancing

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.name not in _CHOICES:
                _check_number(field.name, getattr(self, field.name), whole=field.type is int)
        if self.head_size % 4:
            raise MarinError(
                f"The model's head_size is {self.head_size}. Make it a multiple of 4: "
                "the rotary embedding turns half of each head, in pairs."
            )
        for fewer, more in (("local_kv_heads", "heads"), ("global_kv_heads", "local_kv_heads")):
            if getattr(self, more) % getattr(self, fewer):
                raise MarinError(
                    f"The model's {fewer} is {getattr(self, fewer)}. Make it divide {more} ({getattr(self, more)})."
                )
        if self.experts_per_token >= self.experts:
            raise MarinError(
                f"The model's experts_per_token is {self.experts_per_token}. Make it less than experts "
                f"({self.experts}): balancing needs the score of the best expert that was not chosen."
            )
        if not isinstance(self.dense, bool):
            raise MarinError(f"The model's dense is {self.dense!r}. Make it True or False.")
        if self.dense and self.feed_forward is not None:
            raise MarinError("The model has both dense=True and a feed_forward of its own. Leave one out.")
        if self.router is not None and not self.routed:
            raise MarinError("The model has a router, but dense or feed_forward replaces its experts. Leave one out.")
        for role, part in self.own_parts.items():
            parts.check_statements(role, part, self)

    @property
    def own_parts(self) -> dict[str, Part | Router]:
        """The user's classes, by the fields that hold them."""
        return {role: part for role in _OWN_ROLES if (part := getattr(self, role)) is not None}

    def is_global(self, layer: int) -> bool:
        """Whether a layer, counted from 0, attends to the whole prefix."""
        return (layer + 1) % GLOBAL_LAYER_PERIOD == 0 or layer == self.layers - 1

    @property
    def routed(self) -> bool:
        """Whether the model has the recipe's experts, and so a router."""
        return feed_forward_part(self) is None

    @property
    def dense_width(self) -> int:
        """The hidden width of a SwiGLU that has, within 1%, the active parameters of the router and the experts."""
        exact = self._active_in_experts / (3 * self.width)
        unit = 2 ** min(max(0, math.floor(math.log2(exact / 64))), 7)  # round sides suit matrix units
        return max(1, round(exact / unit)) * unit

    @property
    def active_params(self) -> int:
        """Weights that one token is multiplied by, without the embedding, head, norms, gates and filters."""
        attention, feed_forward = self.attention, feed_forward_part(self)
        return self.layers * (
            (self._attention_matrices if attention is None else parts.active_params(attention, self))
            + (self._active_in_experts if feed_forward is None else parts.active_params(feed_forward, self))
            + (0 if self.router is None else parts.active_params(self.router, self))
        )

    @property
    def total_params(self) -> int:
        """Every number that the model stores, the balancing bias included."""
        norm = self.width * (1 + 2 * self.gate_rank)
        small = 2 * norm + 2 * FILTER_TAPS * self.width
        if self.attention is None:
            small += self.width * self.heads + FILTER_TAPS * self.head_size * self.local_kv_heads
        if self.routed:
            small += self.latent_width + (self.experts if self.router is None else 0)
        return self.layers * (layer_params(self, self.experts) + small) + 2 * self.vocab_size * self.width + 2 * norm

    @property
    def flops_per_token(self) -> int:
        """FLOPs of the forward and backward pass. Recomputation does not count."""
        return self.flops_per_token_without_head + 3 * 2 * self.width * self.vocab_size

    @property
    def flops_per_token_without_head(self) -> int:
        """Training FLOPs without the output head."""

        def forward(part: Part | Router | None, recipe: int) -> int:
            return recipe if part is None else round(sum(part.forward_flops(self, each) for each in range(self.layers)))

        # As published, this counts a last layer that is off the period as a local one.
        global_layers = self.layers // GLOBAL_LAYER_PERIOD
        unused_kv = 2 * self.head_size * self.width * (self.local_kv_heads - self.global_kv_heads)
        keys = global_layers * self.context + (self.layers - global_layers) * min(self.window, self.context)
        matrices = self.layers * self._attention_matrices - global_layers * unused_kv
        attention = forward(self.attention, 2 * matrices + self.heads * (4 * self.head_size + 3) * keys)
        feed_forward = forward(feed_forward_part(self), 2 * self.layers * self._active_in_experts)
        return 3 * (attention + feed_forward + forward(self.router, 0))

    @property
    def _attention_matrices(self) -> int:
        return 2 * self.width * self.head_size * (self.heads + self.local_kv_heads)

    @property
    def _active_in_experts(self) -> int:
        return self._feed_forward_matrices(self.experts_per_token)

    def _feed_forward_matrices(self, routed_experts: int) -> int:
        always = self.experts + 2 * self.latent_width + 3 * self.shared_experts * self.shared_width
        return self.width * always + routed_experts * 3 * self.latent_width * self.expert_width


def feed_forward_part(config: ModelConfig) -> Part | None:
    """What takes the experts' place, if anything does."""
    return parts.Dense() if config.dense else config.feed_forward


def layer_params(config: ModelConfig, routed_experts: int) -> int:
    """The large arrays of one layer, with so many of its routed experts."""
    attention, feed_forward = config.attention, feed_forward_part(config)
    count = config._attention_matrices if attention is None else parts.stored_params(attention, config)
    if feed_forward is None:
        router = 0 if config.router is None else parts.stored_params(config.router, config)
        return count + router + config._feed_forward_matrices(routed_experts)
    return count + parts.stored_params(feed_forward, config)


def recipe_shape(width: int, **overrides: Any) -> ModelConfig:
    """The recipe's model at any width. Derived fields follow the overrides: heads follows head_size, and so on."""
    check_overrides(ModelConfig, overrides)
    for name, value in {"width": width, **overrides}.items():
        if name not in _CHOICES:
            _check_number(name, value, whole=name in ("width", "heads", "head_size", "context"))

    head_size = overrides.get("head_size", 128)
    if "heads" not in overrides and width % head_size:
        raise MarinError(
            f"The model's width ({width}) is not a multiple of head_size ({head_size}). Change one, or give heads."
        )
    heads = overrides.get("heads", width // head_size)
    context = overrides.get("context", 4096)
    local_kv_heads = overrides.get("local_kv_heads", _largest_divisor(heads, at_most=heads // 4))
    recipe = {
        "width": width,
        "layers": _depth(width),
        "heads": heads,
        "head_size": head_size,
        "local_kv_heads": local_kv_heads,
        "global_kv_heads": _largest_divisor(local_kv_heads, at_most=heads // 8),
        "experts": 384,
        "experts_per_token": 8,
        "expert_width": width // 2,
        "latent_width": width // 2,
        "shared_experts": 2,
        "shared_width": width // 2,
        "vocab_size": 128_256,
        "context": context,
        "window": max(1, context // 2),
        "gate_rank": 128,
    }
    return ModelConfig(**recipe | overrides)


def check_overrides(config_type: type, overrides: dict[str, Any]) -> None:
    known = [field.name for field in dataclasses.fields(config_type)]
    if unknown := ", ".join(sorted(set(overrides) - set(known))):
        raise MarinError(f"{config_type.__name__} has no field {unknown}. Its fields are {', '.join(known)}.")


def _depth(width: int) -> int:
    """Layers for a width: a power law between published shapes, and the nearest one's proportions beyond them."""
    for (narrow, shallow), (wide, deep) in itertools.pairwise(_PUBLISHED_DEPTHS.items()):
        if narrow <= width <= wide:
            return round(shallow * (deep / shallow) ** math.log(width / narrow, wide / narrow))
    nearest = min(_PUBLISHED_DEPTHS, key=lambda published: abs(published - width))
    return max(2, round(width * _PUBLISHED_DEPTHS[nearest] / nearest))


def _largest_divisor(number: int, at_most: int) -> int:
    return max((divisor for divisor in range(1, at_most + 1) if number % divisor == 0), default=1)


def _check_number(name: str, value: object, whole: bool) -> None:
    may_be_zero = name in ("shared_experts", "z_loss")
    if is_number(value) and (isinstance(value, int) or not whole):
        in_range = 0 < value < math.inf or (may_be_zero and value == 0)
        if in_range:
            return
    kind = "a whole number" if whole else "a finite number"
    raise MarinError(f"The model's {name} is {value!r}. Make it {kind}, {'0 or more' if may_be_zero else 'above 0'}.")
