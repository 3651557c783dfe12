"""What the user sees: the plan's table, then live progress on a terminal or plain lines in a pipe."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, TextIO

from marin.basics.formatting import column, duration, plural, printable, quantity, table
from marin.executor.planning.node import Node
from marin.executor.store.entry import Attempt
from marin.executor.store.records import Beat
from marin.executor.worker.logs import debugging

if TYPE_CHECKING:
    from rich.live import Live

_MOST_PLAIN_ROWS = 60  # beyond this, a launch leaves out the steps that are simply cached
_FEWEST_FOLDED = 8
_MOST_INLINE_FACTS = 3
_REFRESH_SECONDS = 0.5
_PIPE_SECONDS = 15.0
_BAR_WIDTH = 10
_TRACEBACK_FRAMES = 3


def plan_text(nodes: list[Node], *, in_full: bool) -> str:
    """A table of states and reasons. Steps with many facts get a second table, and a few facts go in the first."""
    folded = _folded_rows(nodes, in_full)
    brief = not in_full and len(nodes) - len(folded) > _MOST_PLAIN_ROWS
    shown = [node for node in nodes if node in folded or not brief or node.state != "cached" or node.reason]
    rows = [("step", "state", "reason")]
    groups: dict[tuple[str, ...], list[Node]] = {}
    for node in shown:
        facts, note = node.step.facts if in_full or node not in folded else {}, ""
        if len(facts) > _MOST_INLINE_FACTS:
            groups.setdefault(tuple(facts), []).append(node)
        elif facts:
            note = f" ({', '.join(f'{name} {quantity(value)}' for name, value in facts.items())})"
        rows.append(folded.get(node) or (node.name, node.state, (node.reason + note).strip()))
    tables = [table(list(dict.fromkeys(rows))), *map(_facts_table, groups.values())] if shown else []
    return "\n\n".join([*tables, tally(nodes)])


def _folded_rows(nodes: list[Node], in_full: bool) -> dict[Node, tuple[str, str, str]]:
    """Fold a folder's many cached or new steps into one row, so that the steps with a reason to run stand out."""
    alike: dict[tuple[str, str], list[Node]] = {}
    for node in nodes:
        folder, slash, _ = node.name.partition("/")
        cached = node.state == "cached" and (not node.reason or (not in_full and node.reason.startswith("version ")))
        new = not in_full and re.fullmatch(r"new(; waits for [^;]*)?", node.reason)  # a step with a price keeps its row
        if slash and (cached or new):
            alike.setdefault((folder, "cached" if cached else "run"), []).append(node)
    rows: dict[Node, tuple[str, str, str]] = {}
    for (folder, state), group in alike.items():
        if len(group) < _FEWEST_FOLDED:
            continue
        reason = f"{len(group):,} steps"
        if state == "run":
            reason = f"{len(group):,} new steps (see --dry_run)"
        elif drifted := sum(bool(node.reason) for node in group):
            reason += f", {drifted:,} made by earlier code (see --dry_run)"
        rows |= dict.fromkeys(group, (f"{folder}/*", state, reason))
    return rows


def _facts_table(nodes: list[Node]) -> str:
    values = {name: [node.step.facts[name] for node in nodes] for name in nodes[0].step.facts}
    columns = [[str(name), *column(figures)] for name, figures in values.items() if any(figures)]
    names = ["step", *(node.name for node in nodes)]
    return table(list(zip(names, *columns, strict=True)), right_aligned=range(1, len(columns) + 1))


def tally(nodes: list[Node]) -> str:
    words = {"run": "to run", "running": "running elsewhere", "waits": "waiting"}
    counts = Counter(node.state for node in nodes)
    states = ", ".join(f"{count} {words.get(state, state)}" for state, count in counts.items())
    return f"{plural(len(nodes), 'step')}: {states or 'nothing to do'}."


def progress_text(beat: Beat | None, *, bar: bool = False) -> str:
    if beat is None:
        return "starting"
    if beat.waiting_for:
        return f"queued: waits for {beat.waiting_for}"
    words = [duration(beat.seconds)]
    if beat.outage:
        words.append(f"waiting for {beat.outage}")
    if beat.done is not None and beat.total:
        filled = round(_BAR_WIDTH * min(max(beat.done / beat.total, 0), 1))
        words += ["━" * filled + "·" * (_BAR_WIDTH - filled)] * bar + [f"{quantity(beat.done)}/{quantity(beat.total)}"]
    elif beat.done is not None:
        words.append(quantity(beat.done))
    if beat.seconds_left is not None:  # before the figures, which a narrow terminal cuts off
        words.append(f"{duration(beat.seconds_left)} left")
    for name, value in beat.figures.items():
        rate = name.removesuffix("_per_second")
        words.append(f"{quantity(value)} {rate}/s" if rate != name else f"{name} {quantity(value)}")
    return "  ".join(words)


@dataclass
class _Row:
    elsewhere: bool
    beat: Beat | None = None
    attempt: int | None = None
    printed_at: float = float("-inf")
    printed_stage: tuple | None = None


class Display:
    """Prints events and progress. Progress is read from the store's heartbeats, so other drivers' steps show too."""

    def __init__(self, stream: TextIO) -> None:
        self._closing = contextlib.ExitStack()
        self._out = self._closing.enter_context(_unredirected(stream))
        self._errors = self._closing.enter_context(_unredirected(sys.stderr))
        self._rows: dict[Node, _Row] = {}
        self._lock = threading.RLock()
        self._over = threading.Event()
        self._follower: threading.Thread | None = None
        self._live: Live | None = None

    def close(self) -> None:
        self._over.set()
        if self._follower:
            self._follower.join()
        if self._live:
            self._live.stop()
        with contextlib.suppress(OSError):
            self._closing.close()

    def say(self, text: str, *, error: bool = False) -> None:
        with self._lock, contextlib.suppress(OSError):  # a closed pipe must not end a launch
            if self._live and self._live.is_started and (not error or self._errors.isatty()):
                self._live.console.out(printable(text), style="red" if error else None, highlight=False)
            else:
                print(printable(text), file=self._errors if error else self._out, flush=True)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        with self._lock:
            if self._live:
                self._live.stop()
            yield

    def started(self, node: Node, *, elsewhere: bool = False) -> None:
        with self._lock:
            self._rows[node] = _Row(elsewhere)
        if self._follower is None:
            self._follower = threading.Thread(target=self._follow, name="marin-display", daemon=True)
            self._follower.start()

    def _event(self, node: Node, word: str, detail: str = "", *, error: bool = False) -> None:
        with self._lock:
            self._rows.pop(node, None)
            self.say(f"{word:<8} {node.name}{detail}", error=error)

    def cached(self, node: Node) -> None:
        self._event(node, "cached")

    def finished(self, node: Node) -> None:
        elsewhere = ", by another launch" if node in self._rows and self._rows[node].elsewhere else ""
        end = node.result.end if node.result else None
        assert end is not None
        warnings = "".join(f"\n  warning: {text}" for text in end.warnings)
        self._event(node, "done", f"  {duration(end.seconds)}{elsewhere}{warnings}")

    def retrying(self, node: Node, attempt: Attempt) -> None:
        self._event(node, "retry", f"  attempt {attempt.number} {attempt.status}: {attempt.end and attempt.end.error}")

    def refused(self, node: Node) -> None:
        self.say(node.reason, error=True)

    def failed(self, node: Node, attempt: Attempt | None) -> None:
        lines = [f": {node.reason}"]
        if attempt:
            lines += _last_frames(attempt)
            lines.append(f"  log: {_log_of(attempt)}")
        self._event(node, "failed", "\n".join(lines), error=True)

    def _follow(self) -> None:
        while not self._over.wait(_REFRESH_SECONDS):
            with self._lock:
                rows = dict(self._rows)
            for node, row in rows.items():
                with contextlib.suppress(Exception):  # the scheduler reports what is wrong with the store
                    self._refresh(node, row)
            with self._lock, contextlib.suppress(OSError):
                if self._out.isatty() and os.environ.get("TERM") != "dumb":
                    self._draw()
                else:
                    self._print_progress()

    def _refresh(self, node: Node, row: _Row) -> None:
        entry = node.entry.reread() if node.entry else None
        last = entry.last if entry else None
        if entry and last and last.end is None:
            if row.attempt and row.attempt < last.number and (end := entry.attempt(last.number - 1).end):
                self.say(f"{'retry':<8} {node.name}  attempt {last.number - 1} {end.status}: {end.error}")
            row.attempt, row.beat = last.number, last.beat

    def _print_progress(self) -> None:
        now = time.monotonic()
        for node, row in self._rows.items():
            stage = (row.beat.waiting_for, row.beat.outage, row.beat.done is None) if row.beat else None
            if row.beat and (stage != row.printed_stage or now - row.printed_at >= _PIPE_SECONDS):
                row.printed_at, row.printed_stage = now, stage
                self.say(f"{'running':<8} {node.name}  {progress_text(row.beat)}{'  (elsewhere)' * row.elsewhere}")

    def _draw(self) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        if self._live is None:
            console = Console(file=self._out)
            self._live = Live(
                console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
            )
        if debugging.is_set():
            self._live.stop()
            return
        rows = [
            (
                f"{'running' if row.beat else 'queued':<8} {node.name}",
                progress_text(row.beat, bar=True) + "  (elsewhere)" * row.elsewhere,
            )
            for node, row in self._rows.items()
        ]
        self._live.start()
        self._live.update(Text(printable(table(rows)) if rows else "", no_wrap=True, overflow="ellipsis"), refresh=True)


def _log_of(attempt: Attempt) -> str:
    """The log to look at: the last file of the rank that failed, or else of the step."""
    blamed = re.match(r"rank ([1-9]\d*):", (attempt.end and attempt.end.error) or "")
    return attempt.log_streams().get(f"rank-{blamed[1]}" if blamed else "step", [attempt.logs_url])[-1]


def _last_frames(attempt: Attempt) -> list[str]:
    """The last frames of a failure's traceback. A `MarinError` explains itself, so it gets none."""
    end = attempt.end
    if not (end and end.traceback and end.error) or f"Error: {end.error}" in end.traceback:
        return []
    frames = re.findall(r'^  File ".*\n(?:    .*\n)*', end.traceback, re.MULTILINE)
    return [frame.rstrip() for frame in frames if "/marin/executor/" not in frame][-_TRACEBACK_FRAMES:]


@contextlib.contextmanager
def _unredirected(stream: TextIO) -> Iterator[TextIO]:
    """A stream that still reaches the user while an inline step's log has taken over descriptors 1 and 2."""
    try:
        descriptor = stream.fileno()
    except (OSError, ValueError):
        descriptor = -1
    if descriptor not in (1, 2):
        yield stream
        return
    stream.flush()
    with open(os.dup(descriptor), "w", encoding=stream.encoding, errors="backslashreplace") as copy:
        yield copy
