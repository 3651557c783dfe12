"""The driver's side of a rehearsal: launching it in a store of its own, reporting on it and clearing it away."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from marin import Context, ExecutorStep, MarinError, Outcome
from marin.basics.formatting import byte_size, duration, quantity, table
from marin.basics.user_cache import cache_folder
from marin.executor import Attempt, Findings, Selection, Store
from marin.executor.driver.driver import launch
from marin.executor.store.storage import is_local, to_path
from marin.train.cards import card_named
from marin.train.config import RunSpec, TrainConfig
from marin.train.rehearsal.buckets import bucket_checks
from marin.train.rehearsal.record import Check, Record
from marin.train.tuning.spec import method_of

type Program = tuple[Any, ...]  # what runs must share for one rehearsal to stand for them all

_PREFIX = "rehearse/"
_FOLDER = "_rehearsal-"  # then the time and a random word. The store takes no name that starts with "_" for a step
_WATCHDOG_SECONDS = 1800  # for one stage, of which compiling is the longest
_SECONDS_TO_CANCEL = 30
_DAY = 86_400


def rehearse(selection: Selection) -> Findings:
    """The action behind `--rehearse`, for the training steps that the command line selects."""
    steps = [node.step for node in selection.with_config(TrainConfig)]
    if not steps:
        raise MarinError("There is no training step to rehearse.")
    trials, real = _trials(steps), Store(selection.settings.prefix)
    settings = dataclasses.replace(selection.settings, run_only=None, rerun=None, restart=None, keep=None)
    if settings.dry_run:
        launch(trials.values(), settings, sys.stdout)
        return Findings("Nothing was rehearsed.", {"steps": [], "checks": []})

    with _passing_store(real) as store:
        outcome = launch(trials.values(), dataclasses.replace(settings, prefix=store.prefix), sys.stdout)
        records = {program: _record_of(trial, outcome) for program, trial in trials.items()}
        notes = [_keep_logs(trial, outcome) for trial in trials.values()]
    checks = [
        dataclasses.replace(check, name=f"{trials[program].name.removeprefix(_PREFIX)}: {check.name}")
        for program, record in records.items()
        for check in record.checks
    ]
    measured = [(step, records[_program(step.config)]) for step in steps]
    sources = [found.url for node in selection.nodes for found in node.identity.inputs.values() if found.url]
    checks += bucket_checks(real.prefix, sources, max(_saved_bytes_per_second(*each) for each in measured))

    failed = [check.name for check in checks if not check.ok]
    verdict = f"The rehearsal failed: {', '.join(failed)}." if failed else _advice(measured)
    paragraphs = [_checks_text(checks), _steps_text(measured), "\n".join(filter(None, [*notes, verdict]))]
    data = {"steps": [_figures(*each) for each in measured], "checks": [*map(dataclasses.asdict, checks)]}
    return Findings("".join(f"\n{paragraph}\n" for paragraph in paragraphs).rstrip(), data, status=int(bool(failed)))


def _program(run: RunSpec) -> Program:
    return run.model, type(run.optimizer), run.objective, method_of(run), run.batch, run.operation


def _trials(steps: list[ExecutorStep]) -> dict[Program, ExecutorStep]:
    """A step for each program, with the run's machines and none of its data.

    They run in turn, so that none slows another, and smallest first, as a process's peak memory never falls.
    """
    trials: dict[Program, ExecutorStep] = {}
    for step in sorted(steps, key=lambda step: step.config.model.total_params):
        if _program(step.config) not in trials:
            run = step.config.without_data()
            settings: dict[str, Any] = {"resources": step.resources, "version": "1", "watchdog": _WATCHDOG_SECONDS}
            before = [*trials.values()][-1:]
            trials[_program(run)] = ExecutorStep(f"{_PREFIX}{step.name}", _try_run, run, after=before, **settings)
    return trials


def _try_run(run: RunSpec, ctx: Context) -> None:
    if ctx.attempt > 1:
        raise MarinError("Its first attempt was lost, and a rehearsal reports that and does not try again.")
    from marin.train.rehearsal.stages import Rehearsal

    Rehearsal(run, ctx).perform()


@contextlib.contextmanager
def _passing_store(real: Store) -> Iterator[Store]:
    """A store inside the real one, on the same disk or bucket, which is deleted at the end."""
    store = Store(f"{real.prefix}/{_FOLDER}{time.time():.0f}-{os.urandom(4).hex()}")
    is_new = is_local(real.prefix) and not os.path.exists(real.prefix)
    try:
        yield store
    finally:
        with contextlib.suppress(OSError, MarinError):  # the launch has already said why it cannot use the store
            _cancel_all(store)
            real.storage.delete(store.prefix)
            for name in real.storage.names(real.prefix):  # those of drivers that were killed
                if (began := re.fullmatch(rf"{_FOLDER}(\d+)-\w+", name)) and int(began[1]) < time.time() - _DAY:
                    real.storage.delete(f"{real.prefix}/{name}")
            if is_new:
                os.rmdir(real.prefix)


def _cancel_all(store: Store) -> None:
    """Cancel the trials that are still running. On a standing cluster, a gang would outlive an interrupted driver."""
    for entry in (entry for name in store.names() for entry in store.entries(name)):
        if entry.last and entry.last.end is None:
            print(f"Cancelling {entry.name}.", file=sys.stderr)
            entry.last.cancel()
            deadline = time.monotonic() + _SECONDS_TO_CANCEL
            while entry.reread().attempts[-1].end is None and time.monotonic() < deadline:
                time.sleep(1)


def _first_attempt(trial: ExecutorStep, outcome: Outcome) -> Attempt | None:
    return next((entry.attempts[0] for entry in outcome.store.entries(trial.name)), None)


def _record_of(trial: ExecutorStep, outcome: Outcome) -> Record:
    """What the trial measured. If it did not finish, the stage at which it stopped is a check that failed."""
    attempt = _first_attempt(trial, outcome)
    if attempt is None and outcome.states[trial.name] == "blocked":  # by the failure of a smaller run
        return Record()
    record = Record.read(attempt.logs_url) if attempt else Record()
    if trial not in outcome:
        cause = attempt.end.error if attempt and attempt.end else None
        record.checks.append(Check(record.stage, False, cause or outcome.reasons[trial.name]))
    return record


def _keep_logs(trial: ExecutorStep, outcome: Outcome) -> str | None:
    """Copy the logs of a trial that failed or was profiled to this machine, and say where they are."""
    attempt, has_failed = _first_attempt(trial, outcome), trial not in outcome
    if attempt is None or not (has_failed or trial.config.operation.profile):
        return None
    logs, kept = to_path(attempt.logs_url), cache_folder("rehearsals") / trial.name.removeprefix(_PREFIX)
    if not logs.exists():
        return None
    shutil.rmtree(kept, ignore_errors=True)
    logs.fs.get(f"{logs.path}/", f"{kept}/", recursive=True)
    return f"The {'logs are' if has_failed else 'profile is'} in {kept}"


def _saved_bytes_per_second(step: ExecutorStep, record: Record) -> float:
    if not (record.checkpoint_bytes and record.checkpoint_seconds):
        return 0
    return record.checkpoint_bytes / max(step.config.operation.checkpoints.every_seconds, record.checkpoint_seconds)


def _figures(step: ExecutorStep, record: Record) -> dict[str, Any]:
    """A trial's figures for `--json`, with None for what a failure left unmeasured."""
    speed = record.tokens_per_second
    return {
        "name": step.name,
        "tokens_per_second": speed,
        "peak_bytes": record.peak_bytes,
        "checkpoint_seconds": record.checkpoint_seconds,
        "days": speed and step.facts["tokens"] / speed / _DAY,
    }


def _checks_text(checks: list[Check]) -> str:
    def verdict(check: Check) -> str:
        return "FAILED" if not check.ok else "warning" if check.detail.startswith("Warning:") else "ok"

    width = max(len(check.name) for check in checks)
    return "\n".join(f"{verdict(check):<9}{check.name:<{width}}  {check.detail}" for check in checks)


def _steps_text(measured: list[tuple[ExecutorStep, Record]]) -> str:
    rows = [["step", "tokens/s", "utilisation", "peak", "checkpoint", "training"]]
    for step, record in measured:
        cells: list[tuple[float | None, Callable[[float], str]]] = [
            (record.tokens_per_second, quantity),
            (record.utilisation, "{:.1%}".format),
            (record.peak_bytes, byte_size),
            (record.checkpoint_seconds, duration),
            (_figures(step, record)["days"], lambda days: duration(days * _DAY)),
        ]
        rows.append([step.name, *("-" if value is None else show(value) for value, show in cells)])
    return table(rows, right_aligned=range(1, len(rows[0])))


def _advice(measured: list[tuple[ExecutorStep, Record]]) -> str:
    days = sum(_figures(*each)["days"] for each in measured)
    step, record = max(measured, key=lambda each: each[0].facts["flops"])
    total = (
        f"Every check passed. One after another, the updates of these steps take {duration(days * _DAY)}, "
        "without starts, evaluations and restarts."
    )
    if record.card is None or record.utilisation is None:
        return f"{total}\nPlans count days only for GPUs. There, a rehearsal gives the --card and --utilisation to use."
    return f"{total}\nTo plan at the speed of {step.name}, add: {_flags(record.card, record.utilisation)}"


def _flags(card_name: str, utilisation: float) -> str:
    if utilisation <= 1:
        return f"--card {shlex.quote(card_name)} --utilisation {utilisation:.3g}"
    # The plan assumed too low a peak for a card that Marin does not know. Days follow from the product of the two.
    card = card_named(card_name)
    return f"--card {card.memory_bytes / 1e9:g}GB,{card.peak_flops * utilisation / 1e12:.0f}TFLOPS --utilisation 1"
