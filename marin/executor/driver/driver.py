"""A launch from beginning to end: plan, consent, record, run."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TextIO

from marin.basics import outages
from marin.errors import MarinError
from marin.executor.backends.backend import Backend, InlineBackend
from marin.executor.backends.ray_setup import connected
from marin.executor.driver.display import Display, plan_text, tally
from marin.executor.driver.journal import Journal, Origin
from marin.executor.driver.outcome import Outcome
from marin.executor.driver.scheduler import Scheduler
from marin.executor.fingerprint.modules import loaded_user_modules
from marin.executor.planning import consent
from marin.executor.planning.graph import as_steps, build_graph, matching, select
from marin.executor.planning.node import Node
from marin.executor.planning.notices import notices
from marin.executor.planning.plan import Choices, Plan
from marin.executor.planning.reasons import explain
from marin.executor.step import ExecutorStep
from marin.executor.store.store import Store
from marin.executor.worker.shipping import Snapshot
from marin.executor.worker.stopping import interruptible

BACKENDS = ("ray", "inline")


@dataclass(frozen=True)
class Settings:
    """The executor's flags."""

    prefix: str | os.PathLike[str] | None = None
    dry_run: bool = False
    run_only: str | None = None
    rerun: str | None = None
    restart: str | None = None
    keep: str | None = None
    backend: str = "ray"
    ray_address: str | None = None
    scale: str | None = None
    label: str | None = None


def launch(steps: Iterable[ExecutorStep], settings: Settings, stream: TextIO) -> Outcome:
    """Run the steps whose results are missing. A refusal raises `MarinError`; a failed step is in the outcome."""
    if settings.backend not in BACKENDS:
        raise MarinError(f"There is no back end {settings.backend!r}. Choose one of: {', '.join(BACKENDS)}.")
    store = Store(settings.prefix)
    steps = as_steps(steps)
    origin = Origin.of_this_process(settings.scale, steps, settings.run_only, settings.label)
    with contextlib.ExitStack() as closing:
        display = closing.enter_context(contextlib.closing(Display(stream)))
        closing.enter_context(outages.starting_afresh())
        closing.enter_context(outages.announcing(display.say))
        closing.enter_context(interruptible())
        try:
            plan = _agreed_plan(steps, settings, store, origin, display)
            if settings.dry_run:
                return Outcome(store, plan.nodes)
            backend = _lazy_backend(plan, settings, display, closing)
            _require_room(plan, backend)
            _require_sources(plan)
            journal = Journal(plan, origin)
        except outages.Refused:
            raise
        except OSError as error:
            raise MarinError(f"Cannot use the store {store.prefix}: {error}") from error
        return _run(plan, journal, display, backend)


def _agreed_plan(steps: list[ExecutorStep], settings: Settings, store: Store, origin: Origin, display: Display) -> Plan:
    choices = None
    while True:
        with _without_collecting_garbage():
            nodes = build_graph(steps)
            only = matching(nodes, "run_only", settings.run_only)
            choices = choices or _choices(nodes, settings)
            plan = Plan(store, select(nodes, only), choices, origin.series)
        explain(plan)
        display.say(plan_text(plan.nodes, in_full=settings.dry_run))
        for notice in notices(plan):
            display.say(notice)
        questions = {node: question for node in plan.nodes if (question := consent.question_for(plan, node))}
        if not questions:
            return plan
        refusal = "\n".join(f"{question}\n{consent.remedy(node)}" for node, question in questions.items())
        if settings.dry_run:
            display.say(refusal)
            return plan
        if not consent.can_ask():
            raise MarinError(refusal)
        # Ask one question and plan again, because keeping a run may leave the steps after it cached.
        if not consent.ask(plan, *next(iter(questions.items()))):
            raise MarinError("Nothing was run.")


@contextlib.contextmanager
def _without_collecting_garbage() -> Iterator[None]:
    """Nearly all that planning makes stays alive, so looking for cycles in it only slows a launch down."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()  # which leaves it all in the oldest generation, so that the next collections pass it by
        if was_collecting:
            gc.enable()


def _choices(nodes: list[Node], settings: Settings) -> Choices:
    choices = Choices(*(matching(nodes, flag, getattr(settings, flag)) for flag in ("rerun", "restart", "keep")))
    if both := choices.keep & (choices.rerun | choices.restart):
        raise MarinError(f"--keep and --restart or --rerun both match {min(both)}. Choose one.")
    return choices


def _lazy_backend(
    plan: Plan, settings: Settings, display: Display, closing: contextlib.ExitStack
) -> Callable[[], Backend]:
    """A function that starts the back end when a step first needs it. The user's code is copied now, before edits."""

    @functools.cache
    def snapshot() -> Snapshot:
        identities = [option.identity for node in plan.nodes for option in node.outcomes]
        fingerprints = {id(identity.code): identity.code for identity in identities}.values()
        hashed = {piece.definition[0] for code in fingerprints for piece in code.examined if piece.definition}
        taken = Snapshot([*loaded_user_modules(), *hashed])
        for check in {identity.code_check for identity in identities}:
            check.verify()
        return taken

    @functools.cache
    def backend() -> Backend:
        if settings.backend == "inline":
            closing.enter_context(snapshot().serving_new_imports())
            reader = plan.nodes[0].identity.reader
            closing.callback(reader.excuse_changes)
            return InlineBackend(after_step=reader.rewind_generators)
        embedded = closing.enter_context(connected(settings.ray_address or os.environ.get("RAY_ADDRESS")))
        from marin.executor.backends.ray_backend import RayBackend

        return RayBackend(plan.store.prefix, snapshot(), display.say, embedded=embedded)

    if any(node.state != "cached" for node in plan.nodes):
        snapshot()
    return backend


def _require_room(plan: Plan, backend: Callable[[], Backend]) -> None:
    """Refuse now, and not days later, if the cluster is too small for a step that is certain to run."""
    if not any(node.state == "run" for node in plan.nodes):
        return
    lacking: dict[str, list[str]] = {}
    for node in plan.nodes:
        if node.state not in ("run", "waits") or not (shortfall := backend().shortfall(node.step.resources)):
            continue
        if node.undecided:  # refuse only if none of its options fits
            too_large = all(backend().shortfall(option.identity.step.resources) for option in node.options)
            certain = too_large and not plan.store.entries(node.name)
        else:
            certain = node.state == "run" or consent.certain_to_run(plan, node)
        if certain:
            lacking.setdefault(shortfall, []).append(node.name)
    if lacking:
        lines = [
            f"{names[0]}{f' (and {len(names) - 1} more)' * (len(names) > 1)} {lack}" for lack, names in lacking.items()
        ]
        raise MarinError("\n".join(lines))


def _require_sources(plan: Plan) -> None:
    """Check now that the pinned sources can be read, and not days later at their step's turn. Planning does not."""
    for node in plan.nodes:
        if node.state not in ("run", "waits") or node.undecided:
            continue
        pinned = [found for found in node.identity.inputs.values() if found.url and found.pin is not None]
        # A run on GPUs that resumes from its checkpoints may well not need its sources any more.
        if not pinned or (node.step.resources.gpu and node.resumes):
            continue
        if node.state == "run" or consent.certain_to_run(plan, node):
            for found in pinned:
                plan.sources.reach(plan.sources.resolve(found))


def _run(plan: Plan, journal: Journal, display: Display, backend: Callable[[], Backend]) -> Outcome:
    outcome = Outcome(plan.store, plan.nodes)
    planned = outcome.states
    plan.forget_prefetched()
    status = "failed"
    try:
        Scheduler(plan, journal, display, backend).run()
        status = ("done", "failed", "refused")[outcome.exit_status]
    except KeyboardInterrupt:
        status = "interrupted"
        for name, state in outcome.states.items():
            if state == "detached":
                display.say(f"{name} goes on. The same command attaches to it again, and `marin cancel` stops it.")
        raise
    finally:
        with contextlib.suppress(OSError, outages.Outage):  # such as a full disk, which a step has already reported
            journal.flush(status)
    if outcome.states != planned:
        display.say(tally(plan.nodes))
    return outcome
