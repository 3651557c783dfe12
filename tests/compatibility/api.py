"""Today's API in the words of the listings, api.txt and api_2.txt.

`python -m tests.compatibility.api` prints the lines that they lack. Members of classes are private until they are
listed, so give those by name, as in `python -m tests.compatibility.api marin.train.Run.speeds`.
"""

import argparse
import ast
import inspect
import pkgutil
import re
import sys
import tempfile
from pathlib import Path

from marin import cli
from marin.executor import main, options
from tests.compatibility import routes
from tests.experiments.voyage import EXPERIMENTS, imported

LISTINGS = sorted(Path(__file__).parent.glob("api*.txt"))
PROMISES = [line for file in LISTINGS for line in file.read_text().splitlines() if line and line[0] != "#"]
PACKAGES = [
    "marin",
    *(f"marin.{name}" for name in ("data", "evaluate", "executor", "model", "posttrain", "report", "scaling", "train")),
]
# Users are handed these, and never import them.
HANDED = {
    "Completion": "marin.generate.requests:Completion",
    "Effect": "marin.scaling.trials.comparison:RungEffect",
    "Measured": "marin.scaling.trials.comparison:Measured",
    "Seeds": "marin.scaling.trials.comparison:Seeds",
    "SweepPoint": "marin.scaling.trials.sweeps:SweepPoint",
    "TextModel": "marin.generate.text_model:TextModel",
    "Variant": "marin.scaling.trials.comparison:Variant",
}


def exported():
    return [f"{package}.{name}" for package in PACKAGES for name in pkgutil.resolve_name(package).__all__]


def find(name):
    """What a dotted name stands for: None for an attribute that only instances have, and LookupError for nothing."""
    if name in exported():
        return pkgutil.resolve_name(":".join(name.rsplit(".", 1)))
    if name in HANDED:
        return pkgutil.resolve_name(HANDED[name])
    owner, _, member = name.rpartition(".")
    if owner and isinstance(kind := find(owner), type):
        if hasattr(kind, member) or member in getattr(kind, "__dataclass_fields__", ()):
            return getattr(kind, member, None)
        if re.search(rf"\bself\.{member}\b", inspect.getsource(kind.__init__)):
            return None
    raise LookupError(name)


def signature(function):
    """Without annotations. A default that is no plain value is `...`."""
    parameters = []
    for each in inspect.signature(function).parameters.values():
        is_plain = each.default in (each.empty, None, ()) or isinstance(each.default, int | float | str)
        if each.name != "self":
            parameters.append(each.replace(annotation=each.empty, default=each.default if is_plain else ...))
    return str(inspect.Signature(parameters)).replace("=Ellipsis", "=...")


def accepts_calls_of(old, new):
    """Whether every call that suits the signature `old` means the same under `new`."""
    (old_order, before), (new_order, after) = _parameters(old), _parameters(new)
    kept = all(name in after and default in (None, after[name]) for name, default in before.items())
    additions_are_optional = all(default for name, default in after.items() if name not in before)
    return new_order[: len(old_order)] == old_order and kept and additions_are_optional


def _parameters(text):
    """The positional parameters in order, and each parameter's default as text."""
    given = ast.parse(f"def _{text}: ...").body[0].args
    order = [each.arg for each in (*given.posonlyargs, *given.args)]
    defaults = [*[None] * (len(order) - len(given.defaults)), *given.defaults, *given.kw_defaults]
    names = [*order, *(each.arg for each in given.kwonlyargs)]
    parameters = {name: default and ast.unparse(default) for name, default in zip(names, defaults, strict=True)}
    return order, parameters | ({"**": "{}"} if given.kwarg else {})


def commands():
    """The words of each `marin` command, of every script, and of each script's own. Optional ones are in brackets."""
    top = cli._parser(None)
    (subparsers,) = (each for each in top._actions if isinstance(each, argparse._SubParsersAction))
    parsers = {"marin COMMAND": top} | {f"marin {name}": parser for name, parser in subparsers.choices.items()}
    parsers["python SCRIPT"] = main._parser()
    for script in sorted(EXPERIMENTS.glob("*.py")):
        if "executor_main(" in script.read_text():
            parsers[f"python {script.name}"] = parser = argparse.ArgumentParser()
            if build := getattr(imported(script.stem), "build", None):
                options._add_flags(parser, options.options_type(build))
    return {name: [word for action in parser._actions for word in _words(action)] for name, parser in parsers.items()}


def _words(action):
    if isinstance(action, argparse._HelpAction | argparse._SubParsersAction):
        return []
    value = "|".join(action.choices) if action.choices else "X"
    if action.option_strings:
        endings = {0: [""], "?": ["", f"={value}"]}.get(action.nargs, [f"={value}"])
        words = [flag + ending for flag in action.option_strings for ending in endings]
    else:
        words = [value + "..." * (action.nargs in ("*", "+"))]
    return [word if action.required and action.nargs != "*" else f"[{word}]" for word in words]


def accepts_words_of(old, new):
    def spelled_out(words):
        """A flag counts once for each of its choices, and arguments by their place."""
        arguments = [word for word in words if not word.strip("[").startswith("-")]
        flags = (word.strip("[]").partition("=") for word in words if word not in arguments)
        return arguments, {(flag, choice) for flag, _, choices in flags for choice in choices.split("|")}

    (old_arguments, old_flags), (new_arguments, new_flags) = spelled_out(old), spelled_out(new)
    additions_are_optional = all(word.startswith("[") or new.count(word) <= old.count(word) for word in new)
    return new_arguments[: len(old_arguments)] == old_arguments and old_flags <= new_flags and additions_are_optional


def accepts_fields_of(old, new):
    """Whether every request with the parameters or fields `old` is still taken."""
    kept = {word.strip("[]") for word in old} <= {word.strip("[]") for word in new}
    return kept and all(word.startswith("[") or word in old for word in new)


def line_of(name):
    """Only a name that is listed without a signature, being a class that is handed to users, stays without."""
    return name + (signature(find(name)) if callable(find(name)) and name not in PROMISES else "")


def lines():
    yield from map(line_of, sorted({*exported(), *(line.partition("(")[0] for line in PROMISES if "(" in line)}))
    yield from (" ".join(["$", name, *words]) for name, words in commands().items())
    with tempfile.TemporaryDirectory() as folder:
        served = routes.of_browser(Path(folder)) | routes.of_model_server()
    yield from (" ".join([name, *words]) for name, words in served.items())


if __name__ == "__main__":
    print(*map(line_of, sys.argv[1:]) if sys.argv[1:] else (line for line in lines() if line not in PROMISES), sep="\n")
