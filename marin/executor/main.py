"""The two ways in: `executor_main` for scripts, and `run_steps` for notebooks and tests."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

from marin.errors import MarinError
from marin.executor.action import Action, Selection
from marin.executor.driver.driver import BACKENDS, Settings, launch
from marin.executor.driver.outcome import Outcome, StepsFailed
from marin.executor.options import options_type, parse_options
from marin.executor.step import ExecutorStep


def run_steps(
    steps: Iterable[ExecutorStep],
    *,
    prefix: str | os.PathLike[str] | None = None,
    backend: str = "inline",
    ray_address: str | None = None,
    dry_run: bool = False,
    run_only: str | None = None,
    rerun: str | None = None,
    restart: str | None = None,
    keep: str | None = None,
    check: bool = True,
) -> Outcome:
    """Run what `steps` are missing. Raises `MarinError` if it refuses to, or, with `check`, if a step fails."""
    settings = Settings(prefix, dry_run, run_only, rerun, restart, keep, backend, ray_address)
    outcome = launch(steps, settings, sys.stdout)
    if check and outcome.failures:
        raise StepsFailed("\n".join(f"{name} failed: {reason}" for name, reason in outcome.failures.items()))
    return outcome


def executor_main(
    steps: Iterable[ExecutorStep] | Action | Callable[..., Iterable[ExecutorStep] | Action],
    *,
    summary: Callable[[Outcome], object] | None = None,
    argv: Sequence[str] | None = None,
) -> Outcome:
    """Run a list of steps, or those that `build(options)` returns, as the command line asks.

    It returns, after calling `summary`, only if all went well. Otherwise it exits: with 1 if a step failed, with 2 if
    it refused to run, and with 130 if it was interrupted. Given an `Action`, it performs that and always exits.
    """
    try:
        kind = options_type(steps) if callable(steps) else None
        flags, options = parse_options(_parser(), kind, sys.argv[1:] if argv is None else list(argv))
        # Two of the settings are options of the script, if it has them. The others are flags of every script.
        own = {name: getattr(options, name, None) for name in ("scale", "label")}
        given = {
            field.name: getattr(flags, field.name) for field in dataclasses.fields(Settings) if field.name not in own
        }
        given |= {name: str(value) for name, value in own.items() if value is not None}
        settings = Settings(**given)
        with _only_json_on_stdout(flags.json):
            if callable(steps):
                steps = steps(options) if kind else steps()
        if isinstance(steps, Action):
            _perform(steps, settings, as_json=flags.json)
        with _only_json_on_stdout(flags.json):
            outcome = launch(steps, settings, sys.stdout)
            if summary and not flags.dry_run and outcome.exit_status == 0:
                summary(outcome)
        if not flags.dry_run:
            sys.stdout.flush()  # so that the next line is the last, also in a pipe
            print(f"Look inside: marin browse --prefix {shlex.quote(outcome.store.prefix)}", file=sys.stderr)
    except MarinError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from here.", file=sys.stderr)
        sys.exit(130)
    if flags.json:
        print(json.dumps(outcome.as_json()))
    if outcome.exit_status:
        sys.exit(outcome.exit_status)
    return outcome


def _perform(action: Action, settings: Settings, *, as_json: bool) -> NoReturn:
    with _only_json_on_stdout(as_json):
        findings = action.perform(Selection(action.steps, settings))
        print(findings.text, file=sys.stderr if findings.status == 2 else sys.stdout)
    if as_json:
        print(json.dumps(findings.data))
    sys.exit(findings.status)


def _only_json_on_stdout(as_json: bool) -> contextlib.AbstractContextManager[object]:
    return contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        usage="python %(prog)s [options]",
        description=sys.modules["__main__"].__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--prefix", help="the store: a folder or a bucket URL (default: $MARIN_PREFIX, else ./store)")
    add("--dry_run", action="store_true", help="print the plan, and write nothing")
    add("--json", action="store_true", help="print the plan or the outcome as JSON")
    add("--run_only", metavar="REGEX", help="run only the steps that match, and what they need")
    add("--rerun", metavar="REGEX", help="run the steps that match again, from nothing")
    add("--restart", metavar="REGEX", help="let the steps that match start afresh in place of a costly run")
    add("--keep", metavar="REGEX", help="bind the steps that match to their existing run, despite changes")
    add("--backend", choices=BACKENDS, default="ray", help="inline runs the steps in this process, for a debugger")
    add("--ray_address", help="a running Ray cluster (default: $RAY_ADDRESS, else one on this machine)")
    return parser
