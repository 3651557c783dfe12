"""What a published tokenizer has beside its tokenizer.json: named tokens, a chat template and how to generate."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from marin.errors import MarinError

if TYPE_CHECKING:
    from upath import UPath

TOKENIZER_CONFIG = "tokenizer_config.json"
GENERATION_CONFIG = "generation_config.json"
TEMPLATE_FILE = "chat_template.jinja"
MOST_TEMPLATE_CHARACTERS = 2**20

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
    def stop_ids(self) -> frozenset[int]:
        given = self.generation.get("eos_token_id")
        return frozenset(each for each in (given if isinstance(given, list) else [given]) if type(each) is int)


def read_settings(find: Finder, label: str) -> Settings:
    """The settings of the tokenizer `label`. A template in a file of its own wins, as it does in transformers."""
    tokenizer = read_object(find("special_tokens_map.json"), label) | read_object(find(TOKENIZER_CONFIG), label)
    if file := find(TEMPLATE_FILE):
        try:
            tokenizer["chat_template"] = file.read_bytes().decode("utf-8-sig")
        except UnicodeDecodeError:
            raise MarinError(f"The {TEMPLATE_FILE} of {label} is not UTF-8. Save it as that.") from None
    return Settings(tokenizer, read_object(find(GENERATION_CONFIG), label))


def read_object(file: Any, label: str) -> dict[str, Any]:
    """A JSON file's object without its nulls, which is empty if there is no file."""
    try:
        found = json.loads(file.read_bytes()) if file else {}
        return {key: value for key, value in found.items() if value is not None}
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
