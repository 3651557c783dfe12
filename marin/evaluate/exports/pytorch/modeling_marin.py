"""Marin's mixture of experts and its dense twin in PyTorch, for `transformers` with `trust_remote_code=True`.

Parameters have the names of the export's tensors, and matrices are [input, output]. Marin's manual describes the model.
"""

import dataclasses
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import DynamicCache, GenerationMixin, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

from .configuration_marin import MarinConfig

FILTER_TAPS = 4
FILTERS_IN_BLOCK = 3


def weight(*sides: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(sides))


def rms_normalize(x: Tensor, gain: Tensor | float = 1.0) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-5) * gain).to(x.dtype)


def swiglu(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return (functional.silu(x @ gate) * (x @ up)) @ down


@dataclasses.dataclass
class Sequences:
    """Where the new tokens stand. Padding is at either end of a row, and a position of 0 begins a document."""

    positions: Tensor  # [batch, new token]
    real: Tensor  # [batch, cached or new token]: false for padding
    cache: DynamicCache | None

    def visible(self, keys: int, window: int | None, device: torch.device) -> Tensor:
        """Which of the last `keys` tokens each new one attends to, as [batch, 1, new token, key]."""
        columns, reach = torch.arange(keys, device=device), self.positions.to(device)
        distance = columns[-reach.shape[1] :, None] - columns
        reach = reach if window is None else reach.clamp(max=window - 1)
        earlier = (distance > 0) & (distance <= reach[..., None]) & self.real[:, None, -keys:].to(device)
        return (earlier | (distance == 0))[:, None]


class GatedNorm(nn.Module):
    """RMSNorm, then a low-rank gate on each channel."""

    def __init__(self, shape: SimpleNamespace) -> None:
        super().__init__()
        self.gain = weight(shape.width)
        self.down, self.up = weight(shape.width, shape.gate_rank), weight(shape.gate_rank, shape.width)

    def forward(self, x: Tensor) -> Tensor:
        y = rms_normalize(x, self.gain)
        return y * torch.sigmoid(functional.silu(y @ self.down) @ self.up)


class CausalFilter(nn.Module):
    """A short filter along the sequence for each channel. Its last inputs are kept in a layer of the cache."""

    def __init__(self, channels: int, cache_layer: int) -> None:
        super().__init__()
        self.taps, self.cache_layer = weight(FILTER_TAPS, channels), cache_layer

    def forward(self, x: Tensor, sequences: Sequences) -> Tensor:
        new, positions = x.shape[1], sequences.positions.to(x.device)
        inputs = x * sequences.real[:, -new:, None].to(x.device)
        if sequences.cache is not None:
            inputs = sequences.cache.update(inputs[:, None], inputs[:, None, :, :1], self.cache_layer)[0][:, 0]
        inputs = functional.pad(inputs, (0, 0, FILTER_TAPS - 1, 0))
        end = inputs.shape[1]
        terms = (
            inputs[:, end - delay - new : end - delay] * (positions >= delay)[..., None] * tap
            for delay, tap in enumerate(self.taps)
        )
        return torch.stack(list(terms)).sum(0).to(x.dtype)


class Attention(nn.Module):
    """A local layer has a window and rotary positions. A global one has neither, and uses fewer key heads."""

    def __init__(self, shape: SimpleNamespace, index: int, window: int | None, filter_layer: int) -> None:
        super().__init__()
        self.shape, self.index, self.window = shape, index, window
        query_width, kv_width = shape.heads * shape.head_size, shape.local_kv_heads * shape.head_size
        self.query, self.output = weight(shape.width, query_width), weight(query_width, shape.width)
        self.key, self.value = weight(shape.width, kv_width), weight(shape.width, kv_width)
        self.head_gate = weight(shape.width, shape.heads)
        self.key_filter = CausalFilter(kv_width, filter_layer)

    def forward(self, x: Tensor, sequences: Sequences) -> Tensor:
        shape = self.shape
        kv_heads = shape.global_kv_heads if self.window is None else shape.local_kv_heads
        flat = x @ self.query, self.key_filter(x @ self.key, sequences), x @ self.value
        # From here on, arrays are [batch, head, token, head_size].
        q, k, v = (each.unflatten(-1, (-1, shape.head_size)).transpose(1, 2) for each in flat)
        q, k, v = rms_normalize(q, shape.query_scale), rms_normalize(k[:, :kv_heads]), v[:, :kv_heads]
        if self.window is not None:
            q, k = self.rotate(q, sequences.positions), self.rotate(k, sequences.positions)

        keys, values = (k, v) if sequences.cache is None else sequences.cache.update(k, v, self.index)
        visible = sequences.visible(keys.shape[2], self.window, x.device)
        y = functional.scaled_dot_product_attention(q, keys, values, visible, enable_gqa=True).float()

        # Each head's output loses its component along the token's own value, and is then gated.
        own = v.float().repeat_interleave(shape.heads // kv_heads, dim=1)
        y = y - own * (y * own).sum(-1, keepdim=True) / (own.square().sum(-1, keepdim=True) + 1e-6)
        gate = 2 * torch.sigmoid(x @ self.head_gate)
        return (y.to(x.dtype).transpose(1, 2) * gate[..., None]).flatten(2) @ self.output

    def rotate(self, heads: Tensor, positions: Tensor) -> Tensor:
        """Turn channel i of the first quarter with channel i of the second."""
        pairs = self.shape.head_size // 4
        # Late positions need float64 angles, which not every accelerator has.
        frequencies = self.shape.rope_theta ** (-torch.arange(pairs, dtype=torch.float64, device="cpu") / pairs)
        angles = positions.cpu()[:, None, :, None] * frequencies
        cos, sin = angles.cos().float().to(heads.device), angles.sin().float().to(heads.device)
        first, second, rest = heads.split([pairs, pairs, 2 * pairs], dim=-1)
        return torch.cat([first * cos - second * sin, first * sin + second * cos, rest], dim=-1).to(heads.dtype)


class Experts(nn.Module):
    """Several SwiGLUs of one size."""

    def __init__(self, count: int, width: int, hidden: int) -> None:
        super().__init__()
        self.gate = nn.ParameterList(weight(width, hidden) for _ in range(count))
        self.up = nn.ParameterList(weight(width, hidden) for _ in range(count))
        self.down = nn.ParameterList(weight(hidden, width) for _ in range(count))

    def expert(self, index: int, x: Tensor) -> Tensor:
        return swiglu(x, self.gate[index], self.up[index], self.down[index])


class SharedExperts(Experts):
    def forward(self, x: Tensor) -> Tensor:
        return sum(self.expert(index, x) for index in range(len(self.gate)))


class RoutedExperts(Experts):
    """Each token goes to its best experts, in a narrow latent space. None is ever dropped."""

    def __init__(self, shape: SimpleNamespace) -> None:
        super().__init__(shape.experts, shape.latent_width, shape.expert_width)
        self.shape, self.router = shape, weight(shape.width, shape.experts)
        self.to_latent, self.latent_gain = weight(shape.width, shape.latent_width), weight(shape.latent_width)
        self.from_latent = weight(shape.latent_width, shape.width)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        """x: [token, width]. The balancing `bias` [expert] takes part in the choice, and not in the weights."""
        scores = x.float() @ self.router.float()
        chosen = (scores + bias).topk(self.shape.experts_per_token).indices
        weights = self.shape.routed_scale * functional.logsigmoid(scores.gather(1, chosen)).softmax(-1)
        latent = rms_normalize(x @ self.to_latent, self.latent_gain)
        mixed = torch.zeros_like(latent, dtype=torch.float32)
        for index in chosen.unique().tolist():
            tokens, choices = torch.where(chosen == index)
            mixed.index_add_(0, tokens, self.expert(index, latent[tokens]) * weights[tokens, choices, None])
        return mixed.to(x.dtype) @ self.from_latent


class MixtureOfExperts(nn.Module):
    def __init__(self, shape: SimpleNamespace) -> None:
        super().__init__()
        self.routed = RoutedExperts(shape)
        self.shared = SharedExperts(shape.shared_experts, shape.width, shape.shared_width)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        return self.routed(x.flatten(0, 1), bias).view_as(x) + self.shared(x)


class Dense(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        matrices = {"gate": weight(width, hidden), "up": weight(width, hidden), "down": weight(hidden, width)}
        self.weights = nn.ParameterDict(matrices)

    def forward(self, x: Tensor, bias: None) -> Tensor:
        return swiglu(x, **self.weights)


class MarinBlock(nn.Module):
    def __init__(self, config: MarinConfig, shape: SimpleNamespace, index: int) -> None:
        super().__init__()
        window = config.sliding_window if config.layer_types[index] == "sliding_attention" else None
        first_filter = shape.layers + FILTERS_IN_BLOCK * index  # in the cache, the filters follow the attention layers
        self.attention_norm, self.feed_forward_norm = GatedNorm(shape), GatedNorm(shape)
        self.attention = Attention(shape, index, window, first_filter)
        self.attention_filter = CausalFilter(shape.width, first_filter + 1)
        self.feed_forward = Dense(shape.width, config.intermediate_size) if shape.dense else MixtureOfExperts(shape)
        self.feed_forward_filter = CausalFilter(shape.width, first_filter + 2)

    def forward(self, x: Tensor, bias: Tensor | None, sequences: Sequences) -> Tensor:
        x = x + self.attention_filter(self.attention(self.attention_norm(x), sequences), sequences)
        return x + self.feed_forward_filter(self.feed_forward(self.feed_forward_norm(x), bias), sequences)


class MarinForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = MarinConfig
    _no_split_modules = ["MarinBlock"]  # noqa: RUF012 (transformers wants lists)
    # Rounding the balancing bias would change which experts are chosen.
    _keep_in_fp32_modules_strict = ["bias", "gain", "taps"]  # noqa: RUF012
    _is_stateful = True  # the cache forgets what a filter or a window has passed, so it cannot be rewound
    _supports_sdpa = True

    def __init__(self, config: MarinConfig) -> None:
        super().__init__(config)
        shape = SimpleNamespace(**{"dense": False} | config.marin["model"])
        self.embedding, self.head = weight(shape.vocab_size, shape.width), weight(shape.width, shape.vocab_size)
        self.embedding_norm, self.final_norm = GatedNorm(shape), GatedNorm(shape)
        self.blocks = nn.ModuleList(MarinBlock(config, shape, index) for index in range(shape.layers))
        self.register_buffer("bias", None if shape.dense else torch.empty(shape.layers, shape.experts))
        self.post_init()

    def get_input_embeddings(self) -> nn.Embedding:
        """The embedding as the module that other tools expect. It shares this model's parameter."""
        module = nn.Embedding(*self.embedding.shape, device="meta")
        module.weight = self.embedding
        return module

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: DynamicCache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        cache: DynamicCache | None = None,  # newer versions of transformers call past_key_values this
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        cache = past_key_values if cache is None else cache
        if cache is None and use_cache is not False:
            cache = DynamicCache()
        sequences = self._sequences(input_ids, attention_mask, position_ids, cache)

        x, states = self.embedding_norm(functional.embedding(input_ids, self.embedding)), []
        for index, block in enumerate(self.blocks):
            states += [x] if output_hidden_states else []
            x = block(x, None if self.bias is None else self.bias[index], sequences)
        x = self.final_norm(x)

        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = x[:, kept].to(self.head.device) @ self.head
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(loss, logits, cache, (*states, x) if states else None)

    def _sequences(self, ids: Tensor, mask: Tensor | None, positions: Tensor | None, cache: Any) -> Sequences:
        if cache is not None and not isinstance(cache, DynamicCache):
            raise ValueError(
                f"This model cannot use a {type(cache).__name__}. Leave cache_implementation at its default."
            )
        cached = 0 if cache is None else cache.get_seq_length()
        if cache is not None and not cached:
            windows = [block.attention.window for block in self.blocks]
            windows += [FILTER_TAPS] * FILTERS_IN_BLOCK * len(windows)
            cache.layers = [DynamicSlidingWindowLayer(sliding_window=w) if w else DynamicLayer() for w in windows]
        real = ids.new_ones(len(ids), cached + ids.shape[1]).bool() if mask is None else mask.bool()
        positions = (real.cumsum(1) - 1)[:, -ids.shape[1] :] if positions is None else positions.expand_as(ids)
        return Sequences(positions, real, cache)
