"""`marin mixture`."""

from __future__ import annotations

import argparse
import dataclasses
import os
from typing import TYPE_CHECKING

from marin.cli.common import print_json
from marin.cli.forecast import number
from marin.errors import MarinError

if TYPE_CHECKING:
    from marin.scaling.mixtures.fitting import Budget


def add_parsers(subparsers: argparse._SubParsersAction) -> None:
    description = "Choose a mixture of sources from a table of small runs."
    parser = subparsers.add_parser("mixture", help=description, description=description)
    parser.set_defaults(run=mixture)
    parser.add_argument("swarm", help="CSV or JSON Lines with columns weight.<source> and loss.<set>; - for a pipe")
    parser.add_argument("--predict", metavar="TABLE", help="predict the losses of this table's mixtures too")
    parser.add_argument(
        "--objective",
        action="append",
        default=[],
        metavar="SET[=WEIGHT],...",
        help="the sets whose mean loss is to be lowest, as wiki=2,code (default: all, equally)",
    )
    parser.add_argument("--tokens", help="the hero's tokens, such as 18T, for the cap on epochs")
    parser.add_argument(
        "--available",
        action="append",
        default=[],
        metavar="SOURCE=N,...",
        help="the tokens that sources have, as web=15T,code=250B; or a table with the columns source and tokens",
    )
    parser.add_argument("--max_epochs", help="how often the hero may read a source (default: 4)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--column",
        action="append",
        default=[],
        metavar="FIELD=HEADING",
        help="the table's heading, as loss.wiki=eval/wiki",
    )
    parser.add_argument("--encoding", help="of the tables, if it is neither Unicode nor Windows-1252, as cp1251")


def mixture(arguments: argparse.Namespace) -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # The matrices are small, and idle threads spin on a busy host.

    from marin.scaling.mixtures.fitting import fit_swarm
    from marin.scaling.mixtures.swarm_table import read_candidates, read_swarm

    if [arguments.swarm, arguments.predict, *arguments.available].count("-") > 1:
        raise MarinError("Only one table can come through the pipe. Save the other as a file.")
    columns = {field: heading for field, _, heading in (pair.partition("=") for pair in arguments.column)}
    if not all(columns.values()):
        raise MarinError("--column takes FIELD=HEADING. Write it like loss.wiki=eval/wiki.")
    swarm = read_swarm(arguments.swarm, columns, arguments.encoding)
    objective = None
    if arguments.objective:
        objective = _numbers("--objective", arguments.objective, swarm.sets, default="1")
    candidates = None
    if arguments.predict is not None:
        candidates, notes = read_candidates(arguments.predict, swarm.sources, columns, arguments.encoding)
        swarm = dataclasses.replace(swarm, notes=[*swarm.notes, *notes])
    result = fit_swarm(swarm, objective, _budget(arguments, swarm.sources), candidates)
    if arguments.json:
        print_json(dataclasses.asdict(result))
    else:
        print(result.table())


def _numbers(flag: str, lists: list[str], names: list[str], default: str = "") -> dict[str, float]:
    """The numbers in lists such as `wiki=2,code=1`. One of `names` may itself hold a comma or an equals sign."""
    numbers = {}
    for text in lists:
        is_single = any("," in name and name in (text, text.rpartition("=")[0]) for name in names)
        for item in map(str.strip, [text] if is_single else text.split(",")):
            name, _, value = (item, "", default) if item in names or "=" not in item else item.rpartition("=")
            if not value or name.strip() in numbers:
                raise MarinError(f"Cannot read {flag} {text!r}. Name each once, as in web=15T,code=250B.")
            numbers[name.strip()] = number(flag, value)
    return numbers


def _budget(arguments: argparse.Namespace, sources: list[str]) -> Budget | None:
    from marin.data.mixing.mixture import HARMLESS_EPOCHS
    from marin.scaling.mixtures.fitting import Budget
    from marin.scaling.mixtures.swarm_table import read_sizes

    if arguments.tokens is None and arguments.max_epochs is None and not arguments.available:
        return None
    if arguments.tokens is None or not arguments.available:
        raise MarinError("A cap on epochs needs both the hero's --tokens and --available, as in web=15T,code=250B.")
    tables = [text for text in arguments.available if "=" not in text or os.path.isfile(text)]
    sizes = {name: size for path in tables for name, size in read_sizes(path, arguments.encoding, sources).items()}
    sizes |= _numbers("--available", [text for text in arguments.available if text not in tables], sources)
    tokens = number("--tokens", arguments.tokens)
    epochs = HARMLESS_EPOCHS if arguments.max_epochs is None else number("--max_epochs", arguments.max_epochs)
    if not (tokens and epochs):
        raise MarinError("--tokens and --max_epochs must be above 0.")
    return Budget.of(tokens, sizes, epochs)
