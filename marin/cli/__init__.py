"""The `marin` command. Its modules only parse and print, and import what they need when a command runs.

A command module has `add_parsers(subparsers)`, which sets `run` to a function from the parsed arguments to an exit
status. Other packages add such a function through the `marin.commands` entry point group.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any

from marin.cli.common import plain
from marin.errors import MarinError
from marin.executor.options import parse_flags, suggestion

COMMAND_MODULES = [
    "marin.cli.results",
    "marin.cli.upkeep",
    "marin.cli.table",
    "marin.cli.forecast",
    "marin.cli.track",
    "marin.cli.mixture",
    "marin.cli.batch",
    "marin.cli.generate",
    "marin.cli.chat",
    "marin.cli.serve",
    "marin.cli.init",
]
_ABOUT = "Work with a store's results. An experiment is a script of its own: python experiments/hero_535b.py --help"


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        parser = _parser(words[0] if words else None)
        arguments = parse_flags(parser, words or ["--help"])
        status = arguments.run(arguments)
        sys.stdout.flush()
        return status or 0
    except MarinError as error:
        print(f"marin: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `marin ls | head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:  # a name that is too long, a folder that may not be read, a full disk
        place = f": {plain(str(error.filename))[:200]}" if error.filename else ""
        print(f"marin: {error.strerror or error}{place}. Check the paths that you gave.", file=sys.stderr)
        return 2


class _Parser(argparse.ArgumentParser):
    """A parser that takes no abbreviated flags, since `gc --d`, meant as a dry run, would be read as `--delete`.

    The commands' own parsers inherit the class.
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.allow_abbrev = False


def _parser(command: str | None) -> argparse.ArgumentParser:
    parser = _Parser(prog="marin", description=_ABOUT)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in COMMAND_MODULES:
        importlib.import_module(module).add_parsers(subparsers)
        if command in subparsers.choices:
            break
    else:  # finding entry points reads every installed package's metadata
        from importlib.metadata import entry_points, version

        parser.add_argument("--version", action="version", version=f"marin {version('marin')}")
        for entry_point in entry_points(group="marin.commands"):
            try:
                entry_point.load()(subparsers)
            except Exception as error:
                print(f"marin: cannot load the commands of {entry_point.value}: {error}", file=sys.stderr)
    if command and not command.startswith("-") and command not in subparsers.choices:
        raise MarinError(f"Unknown command {command!r}.{suggestion(command, list(subparsers.choices))} See --help.")
    return parser
