"""Carrying out a plan. After any event a node's entry is read again, since other drivers may share the store."""

from __future__ import annotations

import contextlib
import heapq
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable

from marin.basics import outages
from marin.errors import MarinError
from marin.executor.backends.backend import Backend, Report
from marin.executor.driver.dispatch import Dispatcher
from marin.executor.driver.display import Display
from marin.executor.driver.journal import Journal
from marin.executor.planning import consent
from marin.executor.planning.node import Node, Trust
from marin.executor.planning.plan import Plan
from marin.executor.planning.reasons import rebuild_cause
from marin.executor.step import Resources
from marin.executor.store.entry import Attempt, Entry, LeaseWatch
from marin.executor.store.storage import is_local
from marin.executor.worker.job import Job
from marin.executor.worker.retries import MAX_FRUITLESS, why_not_retry
from marin.executor.worker.worker import close_interrupted


def _turns(nodes: list[Node]) -> dict[Node, tuple[float, int]]:
    """Which of the ready steps goes first: mostly that which is first in the plan, whose position each turn ends with.

    On CPUs, though, the steps that state the most FLOPs go first, and those that continue them, so that no long step is
    left to run alone at the end. On GPUs the plan's order stands, in which a small run finds a fault most cheaply.
    """
    flops: dict[Node, float] = {}
    for node in nodes:
        stated = node.step.facts.get("flops")
        if isinstance(stated, int | float) and not node.step.resources.gpu:
            flops[node] = max([stated, *(flops.get(earlier, 0) for earlier in node.producers.values())])
    return {node: (-flops.get(node, 0), position) for position, node in enumerate(nodes)}


class Scheduler:
    """Starts each step when its inputs are ready, retries it, and watches the steps that another driver runs."""

    def __init__(self, plan: Plan, journal: Journal, display: Display, backend: Callable[[], Backend]) -> None:
        self._plan = plan
        self._journal = journal
        self._display = display
        self._backend = backend  # starts it on the first call
        self._dispatcher = Dispatcher(plan, journal.launch)
        self._poll_seconds = 0.2 if is_local(plan.store.prefix) else 1.0
        self._to_review = deque(node for node in plan.nodes if node.state != "cached")
        self._blockers: dict[Node, set[Node]] = {}
        self._ready: dict[Resources, list[tuple[float, int]]] = {}  # heaps of turns
        self._turns = _turns(plan.nodes)
        self._queued: set[Node] = set()
        self._active: dict[tuple[str, str], Node] = {}  # by the name and key of each job
        self._jobs: dict[Node, Job] = {}
        self._watched: dict[Node, LeaseWatch] = {}
        self._false_starts: Counter[Node] = Counter()
        self._unasked: list[Node] = []

    def run(self) -> None:
        targets = [node for node in self._plan.nodes if node.target]
        try:
            while True:
                self._work()
                if not (self._confirm(targets, Trust.PROTECTED) or self._ask()):
                    break
        except KeyboardInterrupt:
            self._interrupt()
            raise
        for node in self._plan.nodes:
            if node.state in ("waits", "run"):
                causes = sorted(blocker.name for blocker in self._blockers.get(node, ()))
                node.state, node.reason = "blocked", f"needs {', '.join(causes[:3])}"

    def _work(self) -> None:
        next_poll = time.monotonic() + self._poll_seconds
        while True:
            while self._to_review:
                self._guarded(self._review, self._to_review.popleft())
            self._submit_ready()
            if self._to_review:
                continue
            if not (self._jobs or self._watched):
                return
            if self._jobs:
                for report in self._backend().wait(self._poll_seconds):
                    self._on_report(report)
            else:
                time.sleep(self._poll_seconds)
            if time.monotonic() >= next_poll:
                self._poll()
                next_poll = time.monotonic() + self._poll_seconds

    def _guarded(self, action: Callable[[Node], None], node: Node) -> None:
        """Turn a fault in the block into a failure of this one step, so that the other branches can finish."""
        try:
            action(node)
        except (MarinError, OSError) as error:
            self._fail(node, str(error))

    def _review(self, node: Node) -> None:
        """Find the node's key, and queue it to run, as far as the steps that it depends on allow."""
        if node in self._jobs or node in self._watched or node in self._queued:
            return
        if node.state == "waits":
            self._plan.decide(node)
            if node.entry is None:
                self._blockers[node] = set(node.unknowns)
                return
            self._journal.note(node)
            if node.state == "cached":
                self._display.cached(node)
            self._wake_dependents(node)
        if node.state == "running":
            self._watch(node)
        elif node.state == "run":
            self._blockers[node] = self._unmet_needs(node)
            if not self._blockers[node] and self._has_consent(node):
                self._queued.add(node)
                heapq.heappush(self._ready.setdefault(node.step.resources, []), self._turns[node])

    def _unmet_needs(self, node: Node) -> set[Node]:
        if node.lookup.kept:
            return set()
        needs = dict.fromkeys([*node.producers.values(), *node.awaited])
        self._confirm(needs, Trust.INSPECTED)
        unmet = {earlier for earlier in node.awaited if not earlier.finished}
        for path, need in node.producers.items():
            part = node.identity.inputs[path].part
            if need.finished:
                self._plan.content(node, path)  # raises if it finished without what we need
            elif part not in need.lookup.parts or need.lookup.damage:
                unmet.add(need)
        return unmet

    def _confirm(self, nodes: Iterable[Node], trust: Trust) -> bool:
        """Check cached results, after recording their keys so that `gc` spares them. True if any must be rebuilt."""
        nodes = [node for node in nodes if node.state == "cached" and node.lookup.trust < trust]
        if not nodes:
            return False
        self._journal.flush_if_missing(nodes)
        self._plan.store.storage.map(lambda node: node.check_data(trust), nodes)
        missing = [node for node in nodes if node.state != "cached"]
        for node in missing:
            node.reason = rebuild_cause(node)
        self._to_review += missing
        return bool(missing)

    def _has_consent(self, node: Node) -> bool:
        question = consent.question_for(self._plan, node)
        if question:
            node.state, node.reason = "refused", f"{question}\n{consent.remedy(node)}"
            self._display.refused(node)
            self._unasked.append(node)
        return question is None

    def _ask(self) -> bool:
        """Ask for the consent that steps turned out to need, once nothing else can run. True if the user gave any."""
        while self._unasked and consent.can_ask():
            node = self._unasked.pop(0)
            node.state = "run"
            with self._display.paused():
                agreed = consent.ask(self._plan, node, consent.question_for(self._plan, node) or "")
            node.state = ("waits" if node.name in self._plan.choices.keep else "run") if agreed else "refused"
            if agreed:
                self._to_review.append(node)
                return True
        return False

    def _submit_ready(self) -> None:
        """Start the steps that are ready, each in its turn, while the back end has room."""
        while self._ready:
            heads = [(heap[0], needs) for needs, heap in self._ready.items() if self._backend().has_room(needs)]
            if not heads:
                return
            (_, index), needs = min(heads, key=lambda head: head[0])
            heapq.heappop(self._ready[needs])
            if not self._ready[needs]:
                del self._ready[needs]
            self._queued.remove(self._plan.nodes[index])
            self._guarded(self._submit, self._plan.nodes[index])

    def _submit(self, node: Node) -> None:
        assert node.entry is not None
        if shortfall := self._backend().shortfall(node.step.resources):
            raise MarinError(f"It {shortfall}")
        last = node.entry.last
        if last and last.end is None:
            last.close("lost", "its process or its driver died")
            self._settle(node, node.reread())
            return
        job, config = self._dispatcher.prepare(node)
        self._backend().submit(job, node.step.fn, config)
        self._jobs[node] = job
        self._active[job.name, job.key] = node
        self._display.started(node)

    def _on_report(self, report: Report) -> None:
        node = self._active.pop((report.job.name, report.job.key))
        del self._jobs[node]
        self._guarded(lambda node: self._settle_report(node, report), node)

    def _settle_report(self, node: Node, report: Report) -> None:
        entry = node.reread()
        last = entry.last
        if last is None or last.number < report.job.number:  # it never claimed its attempt
            self._false_starts[node] += 1
            if report.error or self._false_starts[node] >= MAX_FRUITLESS["lost"]:
                raise MarinError(f"It could not start: {report.error or report.crash or 'its entry changed'}")
            self._to_review.append(node)
            return
        if last.end is None and last.start.launch == report.job.launch:
            if report.error:
                self._fail(node, report.error, last)
                with contextlib.suppress(OSError, outages.Outage):
                    last.close("failed", report.error)
                return
            last.close("lost", report.crash or "its worker did not end it")
            entry = node.reread()
        self._settle(node, entry)

    def _settle(self, node: Node, entry: Entry) -> None:
        """Finish, retry or fail a node whose attempt has ended, or watch it if another driver has taken it over."""
        result, last = entry.result, entry.attempts[-1]
        if result and result.number >= node.lookup.floor:
            self._finish(node, result)
        elif last.end is None:
            node.state = "running"
            self._watch(node)
        else:
            if node.resumes:
                node.find_parts(last)
            ours = last.start.launch == self._journal.launch.id
            # Another driver's lost workers do not use up our retries. Its errors do, since we would meet them too.
            final = node.resumes and (ours or last.status in ("failed", "cancelled"))
            if final and (problem := why_not_retry(entry, node.step.retries)):
                self._fail(node, problem, last)
                return
            node.state = "run"
            self._display.retrying(node, last)
            self._to_review.append(node)

    def _finish(self, node: Node, result: Attempt) -> None:
        if node.result and node.result.content.digest != result.content.digest:
            raise MarinError(
                "Another launch replaced its result while this one was rebuilding it. Run the command again."
            )
        node.finish(result)
        self._display.finished(node)
        self._wake_dependents(node)

    def _fail(self, node: Node, problem: str, attempt: Attempt | None = None) -> None:
        self._watched.pop(node, None)
        node.state, node.reason = "failed", problem
        if attempt is None:
            self._journal.note_error(node, problem)
        self._display.failed(node, attempt)
        self._wake_dependents(node)

    def _wake_dependents(self, node: Node) -> None:
        """Review each dependent once its last blocker has gone.

        Reviewing it after every one would take quadratic time.
        """
        if not (node.finished or node.lookup.parts):
            return
        for dependent in node.dependents:
            blockers = self._blockers.get(dependent)
            if blockers and node in blockers:
                blockers.remove(node)
                if not blockers:
                    self._to_review.append(dependent)

    def _watch(self, node: Node) -> None:
        self._watched[node] = LeaseWatch()
        self._display.started(node, elsewhere=True)

    def _poll(self) -> None:
        for node in [*self._watched, *(node for node in self._jobs if node.missing_parts)]:
            self._guarded(self._poll_node, node)
        self._journal.flush_now_and_then()

    def _poll_node(self, node: Node) -> None:
        entry = node.reread()
        if node.resumes and node.missing_parts:
            node.find_parts(node.resumes)
            self._wake_dependents(node)
        if node not in self._watched:
            return
        last = entry.attempts[-1]
        if last.end is None and node.has_given_enough:
            del self._watched[node]
            node.state = "cached"
            self._display.cached(node)
        elif last.end:
            del self._watched[node]
            self._settle(node, entry)
        elif cause := self._watched[node].why_lost(last):
            last.close("lost", cause)  # the next poll reads whose end record won

    def _interrupt(self) -> None:
        detached = {(job.name, job.key) for job in self._backend().interrupt()} if self._jobs else set()
        for node, job in self._jobs.items():
            node.state = "detached" if (job.name, job.key) in detached else "interrupted"
            if node.state == "interrupted":
                close_interrupted(job)
