"""What a published tokenizer has beside its tokenizer.json: named tokens, a chat template and how to generate."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from marin.data.stored.shards import write_json
from marin.errors import MarinError
from marin.executor.planning.corrections import StoredResult, corrected

if TYPE_CHECKING:
    from upath import UPath

TOKENIZER_CONFIG = "tokenizer_config.json"
GENERATION_CONFIG = "generation_config.json"
TEMPLATE_FILE = "chat_template.jinja"
SETTINGS_FILES = (GENERATION_CONFIG, TEMPLATE_FILE)  # beside those that say which tokens are special
MOST_TEMPLATE_CHARACTERS = 2**20
PLAIN_CLASS = "PreTrainedTokenizerFast"  # which does just what tokenizer.json says
WHOLE_TOKENIZER = "whole-tokenizer"
_PORTABLE = (
    "chat_template",
    "model_max_length",
    "padding_side",
    "truncation_side",
    "additional_special_tokens",
    "extra_special_tokens",
)

type Finder = Callable[[str], Any]  # gives the file of a name, or None


@dataclass(frozen=True)
class Settings:
    """transformers' settings for a tokenizer, with its chat template among them, and those for generating."""

    tokenizer: dict[str, Any] = field(default_factory=dict)
    generation: dict[str, Any] = field(default_factory=dict)

    @property
    def template(self) -> str | None:
        return self.templates.get("default")

    @property
    def templates(self) -> dict[str, str]:
        """The chat templates by name. Most models have only `default`, and a few have `tool_use` too."""
        given = self.tokenizer.get("chat_template") or {}
        if isinstance(given, list):
            given = {each.get("name"): each.get("template") for each in given if isinstance(each, dict)}
        named = given if isinstance(given, dict) else {"default": given}
        if not all(isinstance(text, str) and len(text) <= MOST_TEMPLATE_CHARACTERS for text in named.values()):
            raise MarinError(f"A chat template must be text of at most {MOST_TEMPLATE_CHARACTERS:,} characters.")
        return named

    @property
    def named_tokens(self) -> dict[str, str]:
        """The spellings of `bos_token`, `pad_token` and the like."""
        named = {key: value for key, value in self.tokenizer.items() if key.endswith("_token")}
        named = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
        return {key: value for key, value in named.items() if isinstance(value, str)}

    @property
    def portable(self) -> dict[str, Any]:
        """Those of the tokenizer's settings that mean the same without its own class, for the plain one."""
        kept = {key: self.tokenizer[key] for key in _PORTABLE if self.tokenizer.get(key) is not None}
        return {"tokenizer_class": PLAIN_CLASS, **self.named_tokens, **kept}

    @property
    def stop_ids(self) -> frozenset[int]:
        given = self.generation.get("eos_token_id")
        return frozenset(each for each in (given if isinstance(given, list) else [given]) if type(each) is int)


def read_settings(find: Finder, label: str) -> Settings:
    """The settings of the tokenizer `label`. A template in a file of its own wins, as it does in transformers."""
    tokenizer = read_object(find(TOKENIZER_CONFIG), label)
    named = read_object(find("special_tokens_map.json"), label)
    tokenizer |= {key: value for key, value in named.items() if tokenizer.get(key) is None}
    if file := find(TEMPLATE_FILE):
        try:
            tokenizer["chat_template"] = file.read_bytes().decode("utf-8-sig")
        except UnicodeDecodeError:
            raise MarinError(f"The {TEMPLATE_FILE} of {label} is not UTF-8. Save it as that.") from None
    return Settings(tokenizer, read_object(find(GENERATION_CONFIG), label))


def write_settings(settings: Settings, folder: "UPath") -> None:
    write_json(folder / TOKENIZER_CONFIG, settings.tokenizer)
    if settings.generation:
        write_json(folder / GENERATION_CONFIG, settings.generation)


def corrected_for_settings[F](affects: Callable[[StoredResult], bool] = lambda _: True) -> Callable[[F], F]:
    """The correction for each step that hands an open model's tokenizer on."""
    return corrected(WHOLE_TOKENIZER, "an open model's chat template and settings were not kept", affects=affects)


def read_object(file: Any, label: str) -> dict[str, Any]:
    """A JSON file's object, which is empty if there is no file."""
    try:
        return dict(json.loads(file.read_bytes()).items()) if file else {}
    except (ValueError, AttributeError, RecursionError):
        raise MarinError(f"The {file.name} of {label} is not a JSON object. Download it again.") from None


def in_folder(folder: "UPath") -> Finder:
    return lambda name: file if (file := folder / name).is_file() else None


def settings_in(folder: "UPath") -> Settings:
    """The settings in a tokenizer step's result, an export or a folder that transformers wrote."""
    return read_settings(in_folder(folder), str(folder))


def stop_ids(folder: "UPath") -> frozenset[int]:
    """The tokens that end a text, according to the folder's generation_config.json."""
    return settings_in(folder).stop_ids
