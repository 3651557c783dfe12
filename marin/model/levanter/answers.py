"""The answers to `questions`. As a program, it reads a request from each line and prints its reply."""

import json
import os
import select
import sys
from typing import Any

from marin.errors import MarinError
from marin.model.levanter.families import levanter_config, modules_of, plain_fields, skeleton, weights_of
from marin.model.levanter.hf_config import from_hf_config

# isort: split
import haliax as hax
from haliax.nn import BlockSeq, Linear, MoELinear, Stacked
from levanter.layers.attention import Attention

_IDLE_SECONDS = 30  # a launch may last for months


def describe(family: str, fields: dict[str, Any], vocab_size: int, context: int) -> dict[str, Any]:
    """All of a model's fields, and its counts."""
    try:
        config = levanter_config(family, fields, context)
        model = skeleton(config, vocab_size)
        _check_heads(config, context)
    except (AssertionError, ArithmeticError, NotImplementedError, TypeError, ValueError) as error:
        raise MarinError(f"Levanter cannot build this {family}: {str(error).rstrip('.')}. Change its fields.") from None
    complete = plain_fields(config)
    if "max_seq_len" not in fields:
        del complete["max_seq_len"]
    return {"fields": complete, "counts": _count(config, model, context)}


def _head_size(config: Any) -> int:
    if hasattr(config, "attention_config"):
        return config.attention_config().head_size
    return config.hidden_dim // config.num_heads


def _check_heads(config: Any, context: int) -> None:
    """What Levanter would notice only at the first update."""
    size = _head_size(config)
    if not size or (hasattr(config, "rope") and size % 2):
        raise ValueError(f"its heads have size {size}, and a rotary embedding needs an even one above 0.")
    if getattr(config, "num_experts_per_tok", 0) > _experts(config):
        raise ValueError("num_experts_per_tok is more than it has experts.")
    if getattr(config, "use_sliding_window", False) and context > (config.sliding_window or context):
        raise ValueError("it has not implemented use_sliding_window for this family.")


def _experts(config: Any) -> int:
    return getattr(config, "num_experts", None) or getattr(config, "n_routed_experts", 1)


def _count(config: Any, model: Any, context: int) -> dict[str, int]:
    """The fields of the model's `Counts`."""
    (blocks,) = modules_of(model, Stacked, BlockSeq).values()
    layers, active, outputs = config.num_layers, 0, 0
    for linear in modules_of(blocks, Linear, MoELinear).values():
        size = linear.weight.array.size
        if isinstance(linear, MoELinear):
            size = size // _experts(config) * config.num_experts_per_tok
        active += size
        outputs += size // hax.axis_size(linear.In)
    # A stack holds one module for all its layers, and GPT-2's attention is a class of its own.
    windows = [module.config.sliding_window for module in modules_of(blocks, Attention).values()] or [None]
    keys = sum(min(window or context, context) for window in windows) * layers // len(windows)
    return dict(
        width=config.Embed.size,
        layers=layers,
        heads=config.num_heads,
        total_params=sum(array.size for array in weights_of(model).values()),
        active_params=active,
        layer_params=sum(array.size for array in weights_of(blocks).values()) // layers,
        layer_outputs=outputs // layers,
        attention_flops=config.num_heads * (4 * _head_size(config) + 3) * keys,
    )


def reply(request: str) -> str:
    question, arguments = json.loads(request)
    answers: dict[str, Any] = {"describe": describe, "from_hf_config": from_hf_config}
    try:
        return json.dumps({"answer": answers[question](**arguments)})
    except MarinError as error:
        return json.dumps({"refusal": str(error)})


def main() -> None:
    with os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)  # whatever a library prints is no reply
        while select.select([sys.stdin], [], [], _IDLE_SECONDS)[0] and (request := sys.stdin.readline()):
            try:
                text = reply(request)
            except Exception as error:  # the asker sees no traceback
                text = json.dumps({"refusal": f"Levanter failed to describe the model: {error!r}"})
            print(text, file=replies, flush=True)


if __name__ == "__main__":
    main()
