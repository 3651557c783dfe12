"""The tokenizer's files in an export or an average, as transformers reads them."""

from __future__ import annotations

import json
from typing import Any

from upath import UPath

from marin import Context, Input
from marin.data import read_tokenizer
from marin.data.stored.shards import write_json
from marin.data.tokens.chat import load_chat_template
from marin.data.tokens.settings import (
    GENERATION_CONFIG,
    PLAIN_CLASS,
    TOKENIZER_CONFIG,
    WHOLE_TOKENIZER,
    Settings,
    settings_in,
    write_settings,
)
from marin.data.tokens.tokenizer import TOKENIZER, load_tokenizer


def write_tokenizer(result: Input, context: int, folder: UPath) -> None:
    """Write a tokenizer with whatever settings it was published with.

    One with a chat template stays as it is, since the template decides how a prompt starts. Any other is made to put
    the start marker before a text, as training did, and to add nothing else.
    """
    tokenizer, markers, published = load_tokenizer(result), read_tokenizer(result), settings_in(result.path)
    description = json.loads(tokenizer.to_str())
    if published.templates and "auto_map" not in published.tokenizer:  # which would name code that is not copied
        settings = {"tokenizer_class": PLAIN_CLASS, "model_max_length": context} | published.tokenizer
    else:
        bos, eos = tokenizer.id_to_token(markers.bos_id), tokenizer.id_to_token(markers.eos_id)
        settings = {"tokenizer_class": PLAIN_CLASS, "bos_token": bos, "eos_token": eos, "model_max_length": context}
        settings |= {"clean_up_tokenization_spaces": False} | published.portable
        if not published.templates:
            description["post_processor"] = _starting_with(bos, markers.bos_id)
    if isinstance(longest := settings["model_max_length"], int | float):
        settings["model_max_length"] = max(longest, context)
    write_json(folder / TOKENIZER, description)
    write_settings(Settings(settings, published.generation), folder)


def stop_at_end_of_turn(result: Input, folder: UPath) -> None:
    """For a tuned model. Many base models have a chat template, but stop only at the end of a document."""
    template, published = load_chat_template(result.path), settings_in(result.path)
    stops = published.stop_ids or {read_tokenizer(result).eos_id}
    if template and template.end_id is not None and template.end_id not in stops:
        ends = {"eos_token_id": [template.end_id, *sorted(stops)]}
        write_json(folder / GENERATION_CONFIG, published.generation | ends)


def _starting_with(bos: str, bos_id: int) -> dict[str, Any]:
    start, first, second = (
        {"SpecialToken": {"id": bos, "type_id": 0}},
        *({"Sequence": {"id": each, "type_id": 0}} for each in "AB"),
    )
    return {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, second],
        "special_tokens": {bos: {"id": bos, "ids": [bos_id], "tokens": [bos]}},
    }


def warn_unless_whole(tokenizer: Input, ctx: Context) -> None:
    """For the tokenizer of an open model. If an earlier release stored it, plans go on offering the correction."""
    if not (tokenizer.path / TOKENIZER_CONFIG).exists():
        ctx.forgo(WHOLE_TOKENIZER)
        ctx.warn(
            f"An earlier release stored {tokenizer.label} without any chat template or settings, so this folder lacks "
            "them too. The next plan gives the --rerun that adds them."
        )
