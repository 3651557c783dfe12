"""Today's API in the words of api.txt. `python -m tests.compatibility.api NAME` prints the line to add for a name."""

import argparse
import ast
import inspect
import pkgutil
import re
import sys

from data_browser.pages import VIEWS
from data_browser.server import create_app
from marin import cli
from marin.executor import main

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
    """The words of each `marin` command, and of every script. What may be left out is in brackets."""
    (subparsers,) = (each for each in cli._parser(None)._actions if isinstance(each, argparse._SubParsersAction))
    parsers = {f"marin {name}": parser for name, parser in subparsers.choices.items()} | {
        "python SCRIPT": main._parser()
    }
    return {name: [word for action in parser._actions for word in _words(action)] for name, parser in parsers.items()}


def _words(action):
    if isinstance(action, argparse._HelpAction):
        return []
    value = "|".join(action.choices) if action.choices else "X"
    if action.option_strings:
        words = [flag if action.nargs == 0 else f"{flag}={value}" for flag in action.option_strings]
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


def routes():
    paths = {route.path for route in create_app(None).routes}
    return paths | {f"/{view}" for view in VIEWS if "/{view}" in paths}


if __name__ == "__main__":
    for name in sys.argv[1:]:
        if name in commands():
            print("$", name, *commands()[name])
        else:
            print(name + (signature(find(name)) if callable(find(name)) else ""))
