"""A script's options: flags and a YAML file, decoded by draccus into the dataclass that `build` takes.

draccus's own parser is not used. It rejects dashes and bare booleans, and `--a.x 2` resets the other fields of `a`.
"""

import argparse
import dataclasses
import enum
import inspect
import json
import re
import sys
import typing
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import draccus
from draccus.utils import DecodingError, ParsingError

from marin.errors import MarinError
from marin.executor.config.annotations import Declared, entry_types, fields_of, item_types
from marin.executor.step import Input, source

MAX_YAML_BYTES = 1 << 20
MAX_DIGITS = 100

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_OPTION = "option:"  # keeps the options apart from the executor's flags in the parsed namespace


def _decode_input(raw: Any, path: Sequence[str] = ()) -> Input:
    if isinstance(raw, Input):
        return raw
    if isinstance(raw, str):
        return source(raw)
    if isinstance(raw, dict) and "url" in raw and raw.keys() <= {"url", "pin"}:
        return source(raw["url"], raw.get("pin"))
    raise DecodingError(path, f"{raw!r} is not an input. Give a path or URL, or {{url: ..., pin: ...}}")


def _encode_input(value: Input, declared: Any = None) -> Any:
    if value.url is None:
        return value  # a step's output has no form as text
    return value.label if value.pin is None else {"url": value.label, "pin": value.pin}


draccus.decode.register(Input, _decode_input)
draccus.encode.register(Input, _encode_input)


def options_type(build: Callable[..., Any]) -> type | None:
    """The dataclass that `build` takes, or None if it takes nothing."""
    parameters = list(inspect.signature(build).parameters.values())
    if not parameters:
        return None
    kind = parameters[0].annotation
    if isinstance(kind, str):
        kind = getattr(inspect.unwrap(build), "__globals__", {}).get(kind)
    if not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
        raise MarinError(
            f"The parameter {parameters[0].name!r} of the function that builds the steps must be annotated with a "
            "dataclass that is defined at the top of the script, as in `def build(options: Options)`."
        )
    return kind


def parse_options(
    parser: argparse.ArgumentParser, kind: type | None, argv: Sequence[str] | None = None
) -> tuple[argparse.Namespace, Any]:
    """Parse `parser`'s own flags, and fill `kind` from its defaults, then the YAML file, then the other flags."""
    parser.allow_abbrev = False
    if kind is not None:
        _add_flags(parser, kind)
    arguments = parse_flags(parser, argv)
    if kind is None:
        return arguments, None
    given = {
        name.removeprefix(_OPTION): vars(arguments).pop(name)
        for name in list(vars(arguments))
        if name.startswith(_OPTION)
    }
    settings = _read_settings(given.pop("", None))
    for path, text in given.items():
        *parents, name = path.split(".")
        level = settings
        for parent in parents:
            if not isinstance(level.get(parent), dict):
                level[parent] = {}
            level = level[parent]
        level[name] = text
    return arguments, _fill(kind, None, settings, "")


def parse_flags(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    """Like `parse_args`, but dashes and underscores are alike, and a mistyped flag gets a suggestion."""
    typed = list(sys.argv[1:] if argv is None else argv)
    flags = {flag.replace("-", "_"): flag for flag in _flags_of(parser, typed[0] if typed else None)}
    words = []
    for word in typed:
        flag, equals, value = word.partition("=")
        words.append(flags.get(flag.replace("-", "_"), flag) + equals + value if word.startswith("--") else word)
    arguments, unknown = parser.parse_known_args(words)
    if unknown:
        word = unknown[0].partition("=")[0]
        raise MarinError(f"Unknown argument {word}.{suggestion(word, list(flags.values()))} See --help.")
    return arguments


def suggestion(word: str, choices: Sequence[str]) -> str:
    import difflib

    choices = [choice for choice in choices if choice != word]
    begun = [choice for choice in choices if word.strip("-") and choice.startswith(word)]
    close = difflib.get_close_matches(word, begun or choices, n=1, cutoff=0 if begun else 0.6)
    return f" Did you mean {close[0]}?" if close else ""


def _flags_of(parser: argparse.ArgumentParser, command: str | None = None) -> Iterator[str]:
    """The parser's own flags, and those of its sub-command `command`."""
    for action in parser._actions:
        yield from action.option_strings
        if isinstance(action, argparse._SubParsersAction) and command in action.choices:
            yield from _flags_of(action.choices[command])


def _add_flags(parser: argparse.ArgumentParser, kind: type) -> None:
    group = parser.add_argument_group("options of this experiment")
    leaves = list(_leaves(kind, None, ""))
    file_flags = ["--config_path"] if any(path == "config" for path, *_ in leaves) else ["--config", "--config_path"]
    group.add_argument(*file_flags, dest=_OPTION, metavar="FILE.yaml", help="read options from a file; flags win")
    for path, declared, default, owner in leaves:
        if f"--{path}" in _flags_of(parser):
            raise MarinError(f"The option {path!r} of {kind.__name__} is a flag of every script. Rename the field.")
        bare: dict[str, Any] = {"nargs": "?", "const": "true"} if bool in declared else {}
        group.add_argument(
            f"--{path}",
            dest=_OPTION + path,
            default=argparse.SUPPRESS,
            metavar=_metavar(owner, path.rpartition(".")[2], declared),
            help=_help(owner, path.rpartition(".")[2], default),
            **bare,
        )


def _leaves(kind: Any, instance: Any, prefix: str) -> Iterator[tuple[str, Declared, Any, type]]:
    """Each field that gets a flag, with its dotted path, its type, its default and the class that declares it."""
    for name, (declared, default) in _settable(kind, instance).items():
        nested = _nested_type(declared, default)
        if nested and prefix.count(".") < 8:  # a dataclass may contain its own kind
            yield from _leaves(nested, default, f"{prefix}{name}.")
        else:
            yield prefix + name, declared, default, kind


def _settable(kind: Any, instance: Any) -> dict[str, tuple[Declared, Any]]:
    """Each field's declared type and its default: the value in `instance`, if that is one, else the class's."""
    fields = {}
    for field, (name, declared, _, _) in zip(dataclasses.fields(kind), fields_of(kind), strict=True):
        if not field.init:
            continue
        if isinstance(instance, kind):
            fields[name] = declared, getattr(instance, name)
        else:
            factory = field.default_factory
            fields[name] = declared, field.default if factory is dataclasses.MISSING else factory()
    return fields


def _nested_type(declared: Declared, default: Any) -> Any:
    kinds = [each for each in declared if each is not type(None)]
    if len(kinds) != 1 or not dataclasses.is_dataclass(kinds[0]) or hasattr(kinds[0], "get_choice_class"):
        return None
    return type(default) if dataclasses.is_dataclass(default) else kinds[0]


def _fill(kind: Any, instance: Any, settings: dict[Any, Any], prefix: str) -> Any:
    """Build the options. Only the given settings are decoded, so every other field keeps its very default."""
    fields, hints = _settable(kind, instance), _hints(kind)
    values = {name: default for name, (_, default) in fields.items()}
    for key, raw in settings.items():
        name = str(key).replace("-", "_")
        if name not in fields:
            raise MarinError(f"Unknown option {prefix}{key}.{suggestion(name, list(fields))} See --help.")
        declared, default = fields[name]
        if isinstance(raw, dict) and (nested := _nested_type(declared, default)):
            values[name] = _fill(nested, default, raw, f"{prefix}{name}.")
        else:
            values[name] = _decode(hints[name], declared, raw, prefix + name)
    for name, value in values.items():
        if value is dataclasses.MISSING:
            if not (nested := _nested_type(fields[name][0], None)):
                raise MarinError(f"The option --{prefix}{name} is required.")
            values[name] = _fill(nested, None, {}, f"{prefix}{name}.")
    try:
        return kind(**values)
    except ValueError as error:
        raise MarinError(f"The options are not valid: {error}") from None


def _decode(hint: Any, declared: Declared, raw: Any, path: str) -> Any:
    raw = _interpret(raw, declared, path)
    if raw is None:
        return None
    try:
        return draccus.decode(hint, raw)
    except MarinError:
        raise
    except Exception as error:  # draccus raises bare Exceptions and KeyErrors beside its own
        cause = error.__cause__ if isinstance(error, ParsingError) and error.__cause__ else error
        choices = _choices(hint)
        problem = f"choose from {', '.join(choices)}" if choices else getattr(cause, "message", cause)
        raise MarinError(f"The option {path} cannot be {raw!r}: {str(problem).strip().rstrip('.')}.") from None


def _interpret(raw: Any, declared: Declared, path: str) -> Any:
    """Turn text, or lists and mappings of text, into values. The declared type decides what each word means."""
    structured = any(map(_is_structured, declared))
    if isinstance(raw, str):
        return _interpret_text(raw, declared, path, structured)
    if not structured:
        raise MarinError(f"The option {path} takes a single value, not a list or a mapping.")
    if isinstance(raw, list):
        return [_interpret(*pair, path) for pair in zip(raw, item_types(declared, len(raw)), strict=True)]
    records = [kind for kind in declared if dataclasses.is_dataclass(kind)]
    fields = {field.name: field.declared for kind in records for field in fields_of(kind)}
    return {
        key: _interpret(item, fields.get(key, entry_types(declared)[1]), f"{path}.{key}") for key, item in raw.items()
    }


def _interpret_text(text: str, declared: Declared, path: str, structured: bool) -> Any:
    word = text.strip().lower()
    if type(None) in declared and word in ("null", "~", "") + ("none",) * (str not in declared):
        return None
    if bool in declared and word in _BOOLEANS:
        return _BOOLEANS[word]
    if int in declared and re.fullmatch(r"[+-]?\d+(\.\d*)?(e\+?\d{1,2})?", word):  # 1e9 tokens
        from fractions import Fraction

        if len(word) > MAX_DIGITS:
            raise MarinError(f"The option {path} has {len(word):,} digits. Give a number of at most {MAX_DIGITS}.")
        return int(number) if (number := Fraction(word)).denominator == 1 else text
    if Any in declared:
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            return text
    if structured and str not in declared and Input not in declared:
        from marin.basics.yaml_text import load_yaml

        flow = text if word.startswith(("[", "{")) else f"[{text}]"
        return _interpret(load_yaml(flow, f"The option {path}"), declared, path)
    return text


def _is_structured(kind: Any) -> bool:
    origin = typing.get_origin(kind) or kind
    return (
        origin in (Any, Input)
        or dataclasses.is_dataclass(origin)
        or (
            isinstance(origin, type)
            and issubclass(origin, Collection)
            and not issubclass(origin, str | bytes | enum.Enum)
        )
    )


def _read_settings(file: str | None) -> dict[Any, Any]:
    if file is None:
        return {}
    try:
        with Path(file).open("rb") as stream:
            data = stream.read(MAX_YAML_BYTES + 1)
    except OSError as error:
        raise MarinError(f"Cannot read the options file {file}: {error.strerror}.") from None
    if len(data) > MAX_YAML_BYTES:
        raise MarinError(f"The options file {file} is larger than {MAX_YAML_BYTES >> 20} MiB.")
    if not data.strip():
        raise MarinError(f"The options file {file} is empty. To run with the defaults, leave out --config.")
    from marin.basics.yaml_text import load_yaml

    settings = load_yaml(data, file) or {}
    if not isinstance(settings, dict):
        raise MarinError(f"The options file {file} must be a mapping of option names to values.")
    return settings


def _hints(kind: type) -> dict[str, Any]:
    try:
        return typing.get_type_hints(kind)
    except NameError as error:
        raise MarinError(f"The annotations of {kind.__name__} cannot be read: {error}.") from None


def _choices(hint: Any) -> list[str]:
    if isinstance(hint, type) and issubclass(hint, enum.Enum):
        return [member.value if isinstance(member.value, str) else member.name for member in hint]
    if typing.get_origin(hint) is typing.Literal:
        return [str(choice) for choice in typing.get_args(hint)]
    options = [option for option in typing.get_args(hint) if option is not type(None)]
    return _choices(options[0]) if len(options) == 1 and type(None) in typing.get_args(hint) else []


def _metavar(owner: type, name: str, declared: Declared) -> str:
    choices = _choices(_hints(owner)[name])
    return "{" + ",".join(choices) + "}" if choices else getattr(declared[0], "__name__", "value").upper()


def _help(owner: Any, name: str, default: Any) -> str:
    """A field's `help` metadata, or the comment at the end of its line."""
    text = owner.__dataclass_fields__[name].metadata.get("help", "")
    if not text and {"-h", "--help"}.intersection(sys.argv):  # finding a class's source parses its whole file
        try:
            comment = re.search(rf"^\s*{name}\s*:.*?  # (.*)$", inspect.getsource(owner), re.MULTILINE)
        except (OSError, TypeError):
            comment = None
        text = comment[1] if comment else ""
    if isinstance(default, enum.Enum):
        default = default.value if isinstance(default.value, str) else default.name
    note = "(required)" if default is dataclasses.MISSING else f"(default: {getattr(default, 'label', default)})"
    return (text if default is None else f"{text} {note}").strip().replace("%", "%%")
