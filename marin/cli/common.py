"""Flags and printing that the commands share."""

import argparse
import json
import textwrap
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from marin.basics.formatting import printable, table
from marin.errors import MarinError
from marin.executor.store.store import Store

type Command = Callable[[argparse.Namespace], int | None]  # it returns the exit status, or None for 0


def add_command(
    subparsers: argparse._SubParsersAction, name: str, run: Command, *, lists: bool = False
) -> argparse.ArgumentParser:
    """Add a command that works on a store, with `run`'s docstring as its help. With `lists` it takes `--json`."""
    description = run.__doc__ or ""
    parser = subparsers.add_parser(name, help=description.partition("\n")[0], description=description)
    parser.set_defaults(run=run)
    add_prefix(parser)
    if lists:
        parser.add_argument("--json", action="store_true", help="print JSON")
    return parser


def add_prefix(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prefix", help="the store: a folder or a bucket's URL (default: MARIN_PREFIX, else ./store)")


def add_step(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("step", metavar="STEP", help="NAME for its current key, NAME:KEY, or a path inside a result")


def add_hosts(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: this machine only)")
    parser.add_argument(
        "--allow_host", action="append", default=[], metavar="NAME", help="a name by which others reach this server"
    )


def open_store(arguments: argparse.Namespace) -> Store:
    store = Store(arguments.prefix)
    if not store.storage.names(store.prefix):
        raise MarinError(f"There is no store at {store.prefix}. Give --prefix, or set MARIN_PREFIX.")
    return store


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """Print rows in aligned columns, under `headers` if there are any."""
    lines = [[plain("" if cell is None else str(cell)) for cell in row] for row in filter(None, [headers, *rows])]
    if lines:
        print(textwrap.indent(table(lines), indent))


def plain(text: str) -> str:
    """Text from a store, on one line, with anything that a terminal would act on escaped."""
    return printable(text).replace("\n", " ")


def moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
