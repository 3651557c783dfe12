"""Commands that look after a store: verify, cancel, pin and gc."""

import argparse

from marin.basics.formatting import byte_size
from marin.cli.common import add_command, add_step, open_store, plain, print_json, print_table
from marin.errors import MarinError
from marin.executor.upkeep import catalog, garbage
from marin.executor.upkeep.catalog import label_of


def add_parsers(subparsers: argparse._SubParsersAction) -> None:
    parser = add_command(subparsers, "verify", verify, lists=True)
    parser.add_argument("steps", nargs="*", metavar="STEP", help="NAME or NAME:KEY (default: every result)")

    parser = add_command(subparsers, "cancel", cancel)
    add_step(parser)
    parser.add_argument("--no_wait", action="store_true", help="ask, and return without waiting for it to stop")

    parser = add_command(subparsers, "pin", pin)
    add_step(parser)
    parser.add_argument("--note", default="", help="why, for whoever finds the pin")
    parser.add_argument("--remove", action="store_true", help="take the pin off")

    parser = add_command(subparsers, "gc", gc, lists=True)
    parser.add_argument("--delete", action="store_true", help="delete what the preview lists")
    parser.add_argument(
        "--keep_days",
        type=float,
        default=garbage.DEFAULT_KEEP_DAYS,
        metavar="DAYS",
        help="keep what any launch this recent needs (default: %(default)g)",
    )
    parser.add_argument("--costly", action="append", default=[], metavar="NAME:KEY", help="let this costly run go too")
    parser.add_argument("-a", "--all", action="store_true", help="also list what is kept, and why")


def verify(arguments: argparse.Namespace) -> int:
    """Check results' files against their manifests. Exits with 1 if any is damaged."""
    store = open_store(arguments)
    entries = [catalog.find(store, step) for step in arguments.steps] or catalog.all_entries(store)
    attempts = [attempt for attempt in map(catalog.shown_attempt, entries) if not attempt.gone]
    if arguments.steps and len(attempts) < len(entries):
        deleted = next(entry for entry in entries if catalog.shown_attempt(entry).gone)
        raise MarinError(f"{label_of(deleted.name, deleted.key)} has been deleted, so there is nothing to verify.")
    rows = [
        {"name": attempt.entry.name, "key": attempt.entry.key, "problems": problems}
        for attempt, problems in zip(attempts, store.storage.map(catalog.verify, attempts), strict=True)
    ]
    damaged = [(attempt, row["problems"]) for attempt, row in zip(attempts, rows, strict=True) if row["problems"]]
    if arguments.json:
        print_json(rows)
    else:
        for attempt, problems in damaged:
            print(label_of(attempt.entry.name, attempt.entry.key), *map(plain, problems), sep="\n  ")
        remedy = " Restore those files, or launch with --rerun for those steps." if damaged else ""
        print(f"Checked {len(rows)}, damaged {len(damaged)}.{remedy}")
    return 1 if damaged else 0


def cancel(arguments: argparse.Namespace) -> None:
    """Stop a running step. Its committed parts stay, and the next launch resumes from them."""
    store = open_store(arguments)
    # After an edit, the attempt that is still running may belong to an earlier key.
    running = [entry for entry in catalog.find_all(store, arguments.step) if entry.attempts[-1].end is None]
    alive = [entry for entry in running if not entry.attempts[-1].known_dead] or running
    if len(alive) > 1:
        choices = ", ".join(label_of(entry.name, entry.key) for entry in alive)
        raise MarinError(f"More than one is running: {choices}. Name the one to cancel.")
    entry = alive[0] if alive else catalog.find(store, arguments.step)
    print(f"{label_of(entry.name, entry.key)}: {catalog.cancel(entry, wait=not arguments.no_wait)}")


def pin(arguments: argparse.Namespace) -> None:
    """Keep a result from gc."""
    entry = catalog.find(open_store(arguments), arguments.step)
    label = label_of(entry.name, entry.key)
    if not arguments.remove:
        catalog.pin(entry, arguments.note)
    elif entry.pinned:
        entry.unpin()
    else:
        raise MarinError(f"{label} is not pinned. `marin ls --all {entry.name}` shows which keys are.")
    print(f"{label}: {'unpinned' if arguments.remove else 'pinned'}")


def gc(arguments: argparse.Namespace) -> None:
    """List the results that nothing needs, and with --delete free their space."""
    if not arguments.keep_days >= 0:
        raise MarinError("--keep_days must be 0 or more.")
    run = garbage.collect if arguments.delete else garbage.preview
    verdicts = run(open_store(arguments), arguments.keep_days, arguments.costly)
    rows: list[dict] = [
        {
            "name": verdict.entry.name,
            "key": verdict.entry.key,
            "action": "delete" if verdict.through else "keep",
            "bytes": sum(verdict.files.values()) if verdict.through else catalog.summary(verdict.entry)["bytes"],
            "reason": verdict.reason,
        }
        for verdict in verdicts
    ]
    if arguments.json:
        print_json(rows)
        return
    table = [
        [row["action"], label_of(verdict.entry.name, verdict.entry.key), byte_size(row["bytes"]), verdict.reason]
        for verdict, row in zip(verdicts, rows, strict=True)
        if verdict.through or verdict.awaits_name or verdict.named or arguments.all
    ]
    print_table([], table)
    freed = [sum(verdict.files.values()) for verdict in verdicts if verdict.through]
    counts = f"{len(freed)} of {len(verdicts)} ({byte_size(sum(freed))})"
    print(
        f"Deleted {counts}."
        if arguments.delete
        else f"Would delete {counts}." + " Add --delete to do it." * bool(freed)
    )
    if any(verdict.awaits_name for verdict in verdicts):
        print("A costly run is deleted only when it is named: --costly NAME:KEY.")
