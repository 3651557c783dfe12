"""The feed-forward block: routed experts in a narrow latent space, beside shared experts at full width."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from marin.model.balancing import Routing, choose_experts
from marin.model.config import ModelConfig
from marin.model.kernels import Kernels
from marin.model.kernels.exchange import mix_experts
from marin.model.kernels.experts import swiglu
from marin.model.kernels.router import router_scores
from marin.model.layers import rms_normalize
from marin.model.parameters import Group, SizeClass, parameter, random

type Choice = tuple[Array, Array]  # the experts that the user's router chose, and their gates: [token, choice]


class RoutedExperts(eqx.Module):
    router: Array = parameter(Group.ADAM)  # [width, expert]
    to_latent: Array = parameter(Group.MUONH)  # [width, latent]
    latent_gain: Array = parameter(Group.ADAM, SizeClass.SMALL)  # [latent]
    gate: Array = parameter(Group.MUONH, SizeClass.PER_EXPERT)  # [expert, latent, expert_width]
    up: Array = parameter(Group.MUONH, SizeClass.PER_EXPERT)  # [expert, latent, expert_width]
    down: Array = parameter(Group.MUONH, SizeClass.PER_EXPERT)  # [expert, expert_width, latent]
    from_latent: Array = parameter(Group.MUONH)  # [latent, width]

    @classmethod
    def create(cls, config: ModelConfig) -> Self:
        experts, latent, hidden = config.experts, config.latent_width, config.expert_width
        return cls(
            router=random(config.width, experts),
            to_latent=random(config.width, latent),
            latent_gain=jnp.ones(latent),
            gate=random(experts, latent, hidden),
            up=random(experts, latent, hidden),
            down=random(experts, hidden, latent),
            from_latent=random(latent, config.width),
        )

    @jax.named_scope("latent")
    def __call__(
        self, x: Array, by: Array | Choice, config: ModelConfig, kernels: Kernels, is_padding: Array | None = None
    ) -> tuple[Array, Routing]:
        with jax.named_scope("router"):
            if isinstance(by, tuple):
                (chosen, weights), margins = by, None
            else:
                chosen, weights, margins = choose_experts(router_scores(x, self.router, kernels), by, config, kernels)
            counted = chosen if is_padding is None else jnp.where(is_padding[:, None], config.experts, chosen)
            load = jnp.bincount(counted.ravel(), length=config.experts)
        latent = rms_normalize(x @ self.to_latent, self.latent_gain)
        mixed, dropped = mix_experts(latent, chosen, weights, (self.gate, self.up, self.down), kernels)
        mixed = checkpoint_name(mixed, "mixed")  # keeping this sum spares keeping each expert's output
        return mixed @ self.from_latent, Routing(load, margins, dropped)


class SharedExperts(eqx.Module):
    gate: Array = parameter(Group.MUONH)  # [shared expert, width, shared_width]
    up: Array = parameter(Group.MUONH)  # [shared expert, width, shared_width]
    down: Array = parameter(Group.MUONH)  # [shared expert, shared_width, width]

    @classmethod
    def create(cls, config: ModelConfig) -> Self:
        experts, width, hidden = config.shared_experts, config.width, config.shared_width
        return cls(random(experts, width, hidden), random(experts, width, hidden), random(experts, hidden, width))

    @jax.named_scope("shared_experts")
    def __call__(self, x: Array) -> Array:
        # Side by side, the experts are one wider SwiGLU.
        width = x.shape[-1]
        gate, up = (matrix.swapaxes(0, 1).reshape(width, -1) for matrix in (self.gate, self.up))
        return swiglu(x, (gate, up, self.down.reshape(-1, width)))


class FeedForward(eqx.Module):
    routed: RoutedExperts
    shared: SharedExperts | None

    @classmethod
    def create(cls, config: ModelConfig) -> Self:
        return cls(RoutedExperts.create(config), SharedExperts.create(config) if config.shared_experts else None)

    def __call__(
        self, x: Array, by: Array | Choice, config: ModelConfig, kernels: Kernels, is_padding: Array | None = None
    ) -> tuple[Array, Routing]:
        """x: [token, width]. It is routed `by` the balancing bias [expert], or by a choice that is already made.

        Tokens that are padding do not count in the experts' load.
        """
        routed, routing = self.routed(x, by, config, kernels, is_padding)
        return routed if self.shared is None else routed + self.shared(x), routing
