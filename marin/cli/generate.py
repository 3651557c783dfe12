"""`marin generate`: continue a prompt with any model."""

from __future__ import annotations

import argparse
import dataclasses
import logging
import os
import sys
import unicodedata
from typing import TYPE_CHECKING

from marin.cli.common import add_command, open_store, plain, print_json
from marin.errors import MarinError

if TYPE_CHECKING:
    from marin.executor import Store
    from marin.generate.text_model import TextModel

_SETTINGS = ("max_tokens", "temperature", "top_p", "top_k", "seed", "stop")
_FOLDER_KINDS = {"ExportConfig": "export", "AverageConfig": "average", "FetchConfig": "open model"}
_REORDERING = {"LRE", "RLE", "PDF", "LRO", "RLO", "LRI", "RLI", "FSI", "PDI"}  # Unicode's bidirectional controls


def add_parsers(subparsers: argparse._SubParsersAction) -> None:
    parser = add_command(subparsers, "generate", generate, lists=True)
    add_model_arguments(parser)
    parser.add_argument("prompt", metavar="PROMPT", nargs="?", default="", help="left out, the model starts a document")
    parser.add_argument("--max_tokens", type=int, help="stop here, unless the document ends first (default: 48)")
    parser.add_argument("--temperature", type=float, help="0 takes the likeliest token (default: 0.8)")
    parser.add_argument("--top_p", type=float, help="keep the likeliest tokens with this probability (default: 0.95)")
    parser.add_argument("--top_k", type=int, help="keep this many of the likeliest tokens (default: all)")
    parser.add_argument("--seed", type=int, help="default: 0")
    parser.add_argument("--stop", action="append", metavar="TEXT", help="end before this text. It may be repeated")


def add_model_arguments(parser: argparse.ArgumentParser, metavar: str = "RUN") -> None:
    """What `load_text_model` reads."""
    parser.add_argument(
        "source", metavar=metavar, help="a run such as local/hero, another model's name, a folder, or hf://OWNER/NAME"
    )
    parser.add_argument("--step", type=int, help="of the run's checkpoint (default: its latest)")
    parser.add_argument("--parts", metavar="FILE.py", help="run this file for the classes of the model's own parts")
    parser.add_argument("--context", type=int, help="the most tokens that the model sees (default: its own number)")


def generate(arguments: argparse.Namespace) -> None:
    """Continue a prompt with a run's checkpoint, an average, an export or an open model.

    The run may be still training. The same seed gives the same text.
    """
    from marin.evaluate.config import Sample, Sampling
    from marin.generate.requests import check_prompt

    sampling = Sampling(**{name: value for name in _SETTINGS if (value := getattr(arguments, name)) is not None})
    check_prompt(arguments.prompt)
    model = load_text_model(arguments)
    (request,) = model.requests([arguments.prompt], **dataclasses.asdict(sampling))
    if (length := len(request.prompt)) > model.context:
        _note(f"The prompt has {length:,} tokens, and the model sees only the last {model.context:,} at any time.")
    sampler = model.sampler_for([request], slots=1)
    completion, shown = sampler.submit(request), 0
    while sampler.step():
        if not arguments.json:
            text = arguments.prompt + completion.text
            print(for_terminal(text[shown:]), end="", flush=True)
            shown = len(text)
    if arguments.json:
        print_json(dataclasses.asdict(Sample(arguments.prompt, completion.text, completion.finish == "end")))
    else:
        print()


def for_terminal(text: str) -> str:
    """`text` with control characters spelled out. Unlike `printable`, it keeps tabs, joiners and all spaces."""
    safe = "".join(repr(char)[1:-1] if char not in "\n\t" and _is_control(char) else char for char in text)
    encoding = sys.stdout.encoding or "utf-8"
    return safe.encode(encoding, "backslashreplace").decode(encoding)


def _is_control(char: str) -> bool:
    return unicodedata.category(char) == "Cc" or unicodedata.bidirectional(char) in _REORDERING


def _note(text: str) -> None:
    print(plain(text), file=sys.stderr)


def load_text_model(arguments: argparse.Namespace) -> TextModel:
    """The model that a command names."""
    from marin.evaluate.exports.loading import CONFIG_FILE, hub_folder, load_export

    logging.getLogger("levanter").setLevel(logging.ERROR)  # it warns of each weight that a model does without
    source = arguments.source
    if "://" in source or source.startswith(("/", ".", "~")) or os.path.isfile(os.path.join(source, CONFIG_FILE)):
        folder = source
    elif (on_hub := hub_folder(source)) and not _has_step(arguments):
        folder = on_hub
    elif not (folder := _folder_named(store := open_store(arguments), source)):
        return _load_run(store, arguments)
    if arguments.step is not None:
        raise MarinError(
            "An export holds one checkpoint, and so does an average or an open model. Drop --step, or name the run."
        )
    return load_export(folder, parts=_classes_in(arguments.parts), context=arguments.context)


def _has_step(arguments: argparse.Namespace) -> bool:
    """Whether the store has anything of that name, which then comes before the hub's model."""
    from marin.executor import Store

    store = Store(arguments.prefix)
    return bool(store.storage.names(f"{store.prefix}/{arguments.source}"))


def _folder_named(store: Store, name: str) -> str | None:
    """The folder of the export, average or open model `name`, or None if none has that name."""
    from marin.executor.upkeep.catalog import find, shown_attempt

    bare, colon, key = name.partition(":")
    for step in (name, f"{bare.rstrip('/')}/fetch{colon}{key}"):
        try:
            entry = find(store, step)
        except MarinError:
            continue
        config = shown_attempt(entry).start.identity["config"]
        if not isinstance(config, dict) or not (kind := _FOLDER_KINDS.get(config.get("$class", ""))):
            return None
        if entry.result is None or entry.result.gone:
            raise MarinError(f"The {kind} {name} is unfinished or deleted. Run its experiment again, or name the run.")
        if problems := entry.result.damage():
            raise MarinError(
                f"The {kind} {name} is damaged: {problems[0]}. Launch with --rerun {step}, or name the run."
            )
        return entry.result.url
    return None


def _load_run(store: Store, arguments: argparse.Namespace) -> TextModel:
    from marin.evaluate.exports.loading import load_checkpoint
    from marin.train.records.runs import training_record

    name = arguments.source
    run, classes = training_record(store, name), _classes_in(arguments.parts)
    while True:
        if not (saved := run.checkpoints()):
            raise MarinError(f"{name} has no checkpoint in the store. Wait for its first, or run its experiment again.")
        step = max(saved) if arguments.step is None else arguments.step
        if step not in saved:
            raise MarinError(f"{name} has no checkpoint of step {step}. It has {', '.join(map(str, saved))}.")
        try:
            model = load_checkpoint(*saved[step], parts=classes, context=arguments.context)
        except Exception:
            if step in run.checkpoints():
                raise
        else:
            # A run that is training deletes each rolling checkpoint, perhaps while we read it.
            if step in run.checkpoints():
                _note(f"{name} at step {step:,} of {run.config['steps']:,}")
                return model


def _classes_in(file: str | None) -> list[type]:
    """The classes that a file defines or imports. Its folder is put on the path, as when it runs as a script."""
    if file is None:
        return []
    import importlib.util

    if not (file.endswith(".py") and os.path.isfile(file)):
        raise MarinError(f"--parts is {file}, which is not a Python file. Name the one that defines the parts.")
    sys.path.append(os.path.dirname(os.path.abspath(file)))
    spec = importlib.util.spec_from_file_location("marin_own_parts", file)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise MarinError(f"--parts: running {file} raised {error!r}. Mend it, or name another file.") from None
    return [value for value in vars(module).values() if isinstance(value, type)]
