"""Making any model ready to chat: the default template, its markers, and an embedding and head with room for them."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass

from marin import Context, ExecutorStep, Input, MarinError
from marin.data.spec import MEGABYTE
from marin.data.tokens.settings import TEMPLATE_FILE, Settings, settings_in, write_settings
from marin.data.tokens.special import plain_tokenizer
from marin.data.tokens.tokenizer import load_tokenizer, read_tokenizer, save_tokenizer
from marin.executor.config.encoding import encode_config
from marin.model.levanter.declared import AnyModel
from marin.model.safetensors_files import OWN_LAYOUT
from marin.train.models import Model, ModelLike, model_of
from marin.train.open_models import publishes_template

END = "<|end|>"
MARKERS = ("<|system|>", "<|user|>", "<|assistant|>", "<|tool|>", "<|call|>", END)
# A turn is its role's marker, its text and the end marker. Tools are listed in a system turn of their own.
DEFAULT_TEMPLATE = """\
{{- bos_token }}
{%- if tools %}<|system|>{{ tools | tojson }}<|end|>{% endif %}
{%- for message in messages %}
    {{- '<|' + message.role + '|>' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}<|call|>{{ (call.function or call) | tojson }}{% endfor %}
    {{- '<|end|>' }}
{%- endfor %}
{%- if add_generation_prompt %}<|assistant|>{% endif %}"""
ROWS_MULTIPLE = 64  # so that the embedding and the head divide among the devices of a rack
_SHARD_BYTES = 500 * MEGABYTE


@dataclass(frozen=True)
class AddMarkersConfig:
    base: Input
    vocab_size: int


@dataclass(frozen=True)
class GrowConfig:
    weights: Input
    shape: AnyModel
    tokenizer: Input
    marked: Input  # the tokenizer with the markers
    vocab_size: int

    @property
    def grown(self) -> AnyModel:
        return dataclasses.replace(self.shape, vocab_size=self.vocab_size)

    def as_model(self, output: Input) -> Model:
        base = model_of(self.weights)
        about = f"{base.about}, with markers for chat"
        return dataclasses.replace(
            base, weights=output, shape=self.grown, tokenizer=self.marked, about=about, training=None
        )


def chat_ready(name: str, model: ModelLike) -> ModelLike:
    """The model itself if it has a chat template. Otherwise a step that gives it the default one, and its markers.

    The tokens that the model had keep their ids and weights. The step makes one file of the result at a time.
    """
    base = model_of(model)
    made_by = base.tokenizer.step
    if (made_by and isinstance(made_by.config, AddMarkersConfig)) or publishes_template(base.tokenizer):
        return model
    size = -(-(base.shape.vocab_size + len(MARKERS)) // ROWS_MULTIPLE) * ROWS_MULTIPLE
    marked = ExecutorStep(f"{name}/tokenizer", add_markers, AddMarkersConfig(base.tokenizer, size), version="1")
    config = GrowConfig(base.weights, base.shape, base.tokenizer, marked.output, size)
    return ExecutorStep(name, grow, config, version="1", facts={"export_bytes": 4 * config.grown.total_params})


def add_markers(config: AddMarkersConfig, ctx: Context) -> None:
    from tokenizers import AddedToken, Tokenizer

    tokenizer, info, settings = load_tokenizer(config.base), read_tokenizer(config.base), settings_in(config.base.path)
    if settings.template is not None:
        raise MarinError(
            f"{config.base.label} has a chat template of its own, which the plan did not find in the hub's cache. "
            f"Run `hf download MODEL {TEMPLATE_FILE}` on the machine that plans, and launch again."
        )
    # The template writes the start token, so the tokenizer must not add another.
    tokenizer = Tokenizer.from_str(json.dumps(json.loads(tokenizer.to_str()) | {"post_processor": None}))
    tokenizer.add_special_tokens([AddedToken(marker, special=True, normalized=False) for marker in MARKERS])
    bos, eos = map(tokenizer.id_to_token, (info.bos_id, info.eos_id))
    named = {"pad_token": eos, **settings.portable, "bos_token": bos, "eos_token": eos}
    ends = [tokenizer.token_to_id(END), *sorted(settings.stop_ids | {info.eos_id})]
    generation = settings.generation | {"bos_token_id": info.bos_id, "eos_token_id": ends}
    settings = Settings(named | {"chat_template": DEFAULT_TEMPLATE}, generation)
    save_tokenizer(tokenizer, dataclasses.replace(info, vocab_size=config.vocab_size), ctx)
    write_settings(settings, ctx.output)


def grow(config: GrowConfig, ctx: Context) -> None:
    """The result is a folder like an average's."""
    from marin.train.weights.folder import write_description, write_weights
    from marin.train.weights.growing import GrownWeights
    from marin.train.weights.layout import own_tensors
    from marin.train.weights.stored import StoredWeights, arrays_of

    old, new, eos_id = (
        load_tokenizer(config.tokenizer),
        load_tokenizer(config.marked),
        read_tokenizer(config.marked).eos_id,
    )
    known, plain = 1 + max(old.get_vocab().values()), plain_tokenizer(old)
    # A role's marker starts out like its word, and the end marker like the end of a document.
    like = {
        new.token_to_id(marker): [eos_id] if marker == END else plain.encode(marker[2:-2], add_special_tokens=False).ids
        for marker in MARKERS
        if (new.token_to_id(marker) or 0) >= known
    }
    arrays = arrays_of(config.grown)
    source = GrownWeights(StoredWeights.at(config.weights.path, config.shape), arrays, known, like)
    settings = {"model_type": OWN_LAYOUT, "dtype": "float32"}
    write_description(settings, encode_config(config.grown).tree, config.marked, ctx.output)
    write_weights([source], own_tensors(arrays, "float32"), _SHARD_BYTES, ctx, copies=3)
