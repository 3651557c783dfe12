"""Commands that only read a store: ls, show, path, logs, diff and lineage."""

import argparse
import sys
from collections.abc import Mapping
from typing import Any

from marin.basics.formatting import byte_size, duration, first_few
from marin.cli.common import add_command, add_step, moment, open_store, plain, print_json, print_table
from marin.errors import MarinError
from marin.executor.config.differences import flatten
from marin.executor.upkeep import catalog, lineage
from marin.executor.upkeep.catalog import SHORT_KEY, label_of
from marin.executor.upkeep.following import read_log


def add_parsers(subparsers: argparse._SubParsersAction) -> None:
    parser = add_command(subparsers, "ls", ls, lists=True)
    parser.add_argument(
        "pattern", nargs="?", default="", metavar="REGEX", help="only steps whose name matches. It may end in :KEY"
    )
    parser.add_argument("-a", "--all", action="store_true", help="every key of each step, not only the current one")

    add_step(add_command(subparsers, "show", show, lists=True))

    parser = add_command(subparsers, "path", path)
    add_step(parser)
    parser.add_argument("--part", help="the folder of this part, which an unfinished run may have too")

    parser = add_command(subparsers, "logs", logs)
    add_step(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="keep printing until the step ends")
    parser.add_argument("--attempt", type=int, help="default: the last")
    parser.add_argument("--stream", default="step", help="step (the default), rank-N or part-NAME")

    parser = add_command(subparsers, "diff", diff, lists=True)
    add_step(parser)
    parser.add_argument("other", nargs="?", metavar="OTHER", help="default: compare STEP's previous key with STEP")

    parser = add_command(subparsers, "lineage", show_lineage, lists=True)
    parser.add_argument("step", metavar="STEP", help="NAME, NAME:KEY, or with --down a source's path or URL")
    parser.add_argument("--up", action="store_true", help="only what it was made from")
    parser.add_argument("--down", action="store_true", help="only what was made from it")


def ls(arguments: argparse.Namespace) -> None:
    """List the steps in a store."""
    store = open_store(arguments)
    pattern, key = catalog.split_pattern(arguments.pattern)
    entries = catalog.having_key(store, catalog.all_entries(store, pattern), key)
    rows = store.storage.map(
        catalog.summary, entries if arguments.all or key else catalog.current_entries(store, entries)
    )
    if arguments.json:
        print_json(rows)
        return
    print_table(
        ["STEP", "KEY", "STATE", "SIZE", "GPU-HOURS", "WHEN"],
        [
            [
                row["name"],
                row["key"][:SHORT_KEY],
                _state(row),
                byte_size(row["bytes"]),
                _hours(row),
                moment(row["time"]),
            ]
            for row in rows
        ],
    )


def show(arguments: argparse.Namespace) -> None:
    """Show a result's config, inputs and attempts."""
    entry = catalog.find(open_store(arguments), arguments.step)
    found: dict[str, Any] = catalog.details(entry) | {"code_changes": catalog.code_changes(entry)}
    if arguments.json:
        print_json(found)
        return
    facts = [
        ("step", found["name"]),
        ("key", found["key"]),
        ("state", _state(found)),
        ("size", byte_size(found["bytes"])),
    ]
    print_table([], facts + [(name, found[name]) for name in ("path", "digest", "version", "pin_note") if found[name]])
    unhashed = [
        (f"{field} (unhashed)", text) for path, tree in found["unhashed"].items() for field, text in flatten(tree, path)
    ]
    sections: dict[str, list] = {
        "Config": [row for row in flatten(found["config"]) if row[0] not in found["inputs"]] + unhashed,
        "Inputs": [(field, _origin(ref), ref["digest"][:SHORT_KEY]) for field, ref in found["inputs"].items()],
        "Started after": [(_origin(ref),) for ref in found["after"].values()],
        "Facts": list(found["facts"].items()),
        "Parts": list(found["parts"].items()),
        "Attempts": [_attempt_row(attempt) for attempt in found["attempts"]],
        "Changes in code": found["code_changes"],
    }
    for title, rows in sections.items():
        if rows:
            print(f"\n{title}")
            print_table([], rows, indent="  ")


def path(arguments: argparse.Namespace) -> None:
    """Print a result's output folder."""
    entry = catalog.find(open_store(arguments), arguments.step)
    attempt = catalog.shown_attempt(entry)
    label, state = label_of(entry.name, entry.key), catalog.attempt_state(attempt)
    if attempt.gone or (state != "done" and not arguments.part):
        raise MarinError(f"{label} has no result: it is {state}. `marin ls --all {entry.name}` lists its other keys.")
    part = attempt.part(arguments.part) if arguments.part else None
    if arguments.part and part is None:
        raise MarinError(f"{label} has no part {arguments.part}. `marin show {label}` lists its parts.")
    if problems := entry.part_damage([part]).get(part.name) if part else attempt.damage():
        raise MarinError(f"{label} is damaged: {plain(problems[0])}. Launch its experiment again to rebuild it.")
    print(entry.part_content(part).url if part else attempt.url)


def logs(arguments: argparse.Namespace) -> None:
    """Print a step's log."""
    entry = catalog.find(open_store(arguments), arguments.step)
    attempts = {attempt.number: attempt for attempt in entry.attempts}
    attempt = entry.attempts[-1] if arguments.attempt is None else attempts.get(arguments.attempt)
    if attempt is None:
        raise MarinError(f"{entry.name} has no attempt {arguments.attempt}. Its last is {max(attempts)}.")
    if attempt.gone:
        raise MarinError(f"The logs of attempt {attempt.number} of {entry.name} were deleted with its data.")
    others = [stream for stream in attempt.log_streams() if stream != arguments.stream]
    if arguments.stream not in ("step", *attempt.log_streams()) and attempt.end:
        raise MarinError(f"Attempt {attempt.number} has no stream {arguments.stream}. It has: {', '.join(others)}.")
    for chunk in read_log(attempt, arguments.stream, follow=arguments.follow):
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()
    if others:
        print(f"Other logs, for --stream: {first_few(others, 5)}", file=sys.stderr)


def diff(arguments: argparse.Namespace) -> None:
    """Say why two results differ, and in which files."""
    store = open_store(arguments)
    first = catalog.find(store, arguments.step)
    if arguments.other:
        found = catalog.compare(first, catalog.find(store, arguments.other))
    elif others := [entry for entry in store.entries(first.name) if entry.key != first.key]:
        found = catalog.compare(others[-1], first)
    else:
        raise MarinError(f"{first.name} has only one key. Name another result to compare it with.")
    if arguments.json:
        print_json(found)
        return
    files = (
        ["not compared: one has not finished"]
        if found["files"] is None
        else [f"{change} {name}" for name, change in found["files"].items()]
    )
    print(f"{label_of(**found['old'])} -> {label_of(**found['new'])}")
    sections = {"In the key": found["causes"], "Outside the key": found["outside_key"], "Files": files or ["identical"]}
    for title, lines in sections.items():
        if lines:
            print(f"\n{title}", *map(plain, lines), sep="\n  ")


def show_lineage(arguments: argparse.Namespace) -> None:
    """List what a result was made from, and everything made from it or from a source."""
    store = open_store(arguments)
    both = arguments.up == arguments.down
    found = {}
    if arguments.up or (both and lineage.is_step(store, arguments.step)):
        found["up"] = lineage.upstream(store, arguments.step)
    if arguments.down or both:
        found["down"] = lineage.downstream(store, arguments.step)
    if arguments.json:
        print_json(found)
        return
    for direction, rows in found.items():
        title, link = ("Made from", "read by") if direction == "up" else ("Made from it", "from")
        print(title if rows else f"{title}: nothing")
        table = [[row["name"], (row["key"] or "")[:SHORT_KEY], row["state"], f"{link} {row['via']}"] for row in rows]
        print_table([], table, indent="  ")


def _state(row: Mapping[str, Any]) -> str:
    return f"{row['state']}, pinned" if row["pinned"] else row["state"]


def _hours(row: Mapping[str, Any]) -> str:
    return f"{row['gpu_hours']:,.2f}" if row["gpu_hours"] else ""


def _origin(ref: Mapping[str, Any]) -> str:
    origin = label_of(ref["step"], ref["key"]) if "step" in ref else ref["url"]
    extras = [f"{name} {ref[name]}" for name in ("part", "pin") if ref.get(name)]
    return " ".join(filter(None, [origin, *extras, ref.get("subpath")]))


def _attempt_row(attempt: Mapping[str, Any]) -> list:
    progress = ", ".join(f"{name} {value}" for name, value in (attempt["progress"] or {}).items() if value is not None)
    used = duration(attempt["seconds"]) + (f", {_hours(attempt)} GPU-hours" if attempt["gpu_hours"] else "")
    if attempt["lost_seconds"]:
        used += f", {duration(attempt['lost_seconds'])} lost"
    return [
        attempt["number"],
        attempt["state"],
        moment(attempt["time"]),
        used,
        attempt["host"],
        attempt["error"] or progress,
    ]
