"""One step of a launch: its place in the graph, what the store holds for it, and the state that follows from that."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal, NamedTuple

from marin.executor.planning.choices import chosen_label
from marin.executor.planning.keys import Identity
from marin.executor.step import ExecutorStep
from marin.executor.store.content import additions
from marin.executor.store.entry import Attempt, Entry
from marin.executor.store.records import PartRecord
from marin.executor.store.redaction import redact_url

# A plan has the first four. The others are how a launch leaves a step.
type State = Literal[
    "cached", "run", "running", "waits", "done", "failed", "refused", "blocked", "interrupted", "detached"
]


class Trust(IntEnum):
    """How closely a cached result's files have been checked. Each level includes those before it."""

    UNSEEN = 0  # only its record has been read
    PRESENT = 1  # a listing showed its files
    PROTECTED = 2  # it did so after a launch had recorded its key, so `gc` will leave them alone
    INSPECTED = 3  # none was edited or added, so a step may read them


class Option(NamedTuple):
    """What a node becomes if its choosers choose these labels."""

    labels: dict[Node, str]
    identity: Identity
    producers: dict[str, Node]


@dataclass
class Lookup:
    """What the store holds under a step's key. `Plan` makes it, and only the methods of `Node` change it."""

    entry: Entry | None = None  # None until the key is known
    kept: bool = False  # the entry is a run that `--keep` chose, and has another key than the step's own
    rerun: bool = False
    floor: int = 0  # the results of attempts before this one do not count
    result: Attempt | None = None  # the record that later keys are built on, even if its data is gone
    parts: dict[str, tuple[Attempt, PartRecord]] = field(default_factory=dict)  # the wanted parts that exist
    trust: Trust = Trust.UNSEEN
    damage: list[str] = field(default_factory=list)  # why the result must be rebuilt
    strays: list[str] = field(default_factory=list)  # files that someone has added to the result


@dataclass(eq=False, repr=False)
class Node:
    """One step within a launch.

    `graph.py` links the nodes, `Plan` gives them their keys, and the scheduler sets `state`.
    """

    identity: Identity
    producers: dict[str, Node]  # by the field path of each input that is not a source
    after: list[Node]
    options: list[Option] = field(default_factory=list)  # those still open, if its settings depend on a choice
    dependents: list[Node] = field(default_factory=list)
    target: bool = False
    needed_whole: bool = False  # False if other steps only consume its parts
    wanted_parts: set[str] = field(default_factory=set)

    digests: dict[str, str] = field(default_factory=dict)  # of its inputs, by field path, as they become known
    lookup: Lookup = field(default_factory=Lookup)
    state: State = "waits"
    reason: str = ""

    @property
    def step(self) -> ExecutorStep:
        return self.identity.step

    @property
    def name(self) -> str:
        return self.identity.step.name

    @property
    def entry(self) -> Entry | None:
        return self.lookup.entry

    @property
    def result(self) -> Attempt | None:
        return self.lookup.result

    @property
    def finished(self) -> bool:
        return self.state in ("cached", "done")

    @property
    def labels(self) -> dict[str, str]:
        return {path: redact_url(found.label) for path, found in self.identity.inputs.items()}

    @property
    def outcomes(self) -> list[Option]:
        """What it may yet become: its open options, or else just what it is."""
        return self.options or [Option({}, self.identity, self.producers)]

    @property
    def choosers(self) -> list[Node]:
        return list(self.options[0].labels) if self.options else []

    @property
    def undecided(self) -> list[Node]:
        """The choosers that have yet to choose. Until they have, `step` and `identity` are only for show."""
        return [chooser for chooser in self.choosers if chooser.result is None]

    @property
    def unknowns(self) -> list[Node]:
        """The steps that its key waits for."""
        unbuilt = (producer for path, producer in self.producers.items() if path not in self.digests)
        return self.undecided or list(dict.fromkeys(unbuilt))

    @property
    def awaited(self) -> list[Node]:
        """The `after` steps that it must wait for. They hold back a run's first attempt, but no resume or rebuild."""
        return [] if self.resumes or self.result else self.after

    @property
    def resumes(self) -> Attempt | None:
        """The last attempt of the unfinished run that this node would continue."""
        unfinished = self.entry.unfinished if self.entry else None
        return unfinished if unfinished and unfinished.run >= self.lookup.floor else None

    @property
    def missing_parts(self) -> set[str]:
        return self.wanted_parts - self.lookup.parts.keys()

    @property
    def has_given_enough(self) -> bool:
        """Whether an unfinished step is in the launch only for parts that it has already committed."""
        return not (self.needed_whole or self.lookup.damage or self.lookup.rerun or self.missing_parts)

    def follow_choices(self) -> None:
        """Drop the options that were not chosen, and become the one that was."""
        for chooser in self.choosers:
            if chooser.result:
                offered = [option.labels[chooser] for option in self.options]
                label = chosen_label(chooser.name, chooser.result.content.manifest, offered)
                self.options = [option for option in self.options if option.labels[chooser] == label]
        if self.options and not self.undecided:
            _, self.identity, self.producers = self.options[0]

    def parts_of(self, producer: Node) -> set[str]:
        """The parts of `producer` that this node reads, or may read once a choice is made."""
        return {
            part
            for option in self.outcomes
            for path, source in option.producers.items()
            if source is producer and (part := option.identity.inputs[path].part)
        }

    def look_up(self, entry: Entry, *, kept: bool, rerun: bool) -> None:
        """Take the state that the key's entry implies. A `--rerun` starts anew, unless it resumes an earlier one."""
        self.lookup = Lookup(entry, kept, rerun)
        if rerun:
            unfinished = entry.unfinished
            self.lookup.floor = unfinished.run if unfinished and unfinished.start.rerun else entry.next_number
        self._read_state(entry)

    def reread(self, *, with_files: bool = False) -> Entry:
        assert self.entry is not None
        self.lookup.entry = self.entry.reread(with_files=with_files)
        return self.lookup.entry

    def finish(self, result: Attempt) -> None:
        self.state, self.lookup.result, self.lookup.damage = "done", result, []
        self.find_parts(result)

    def find_parts(self, attempt: Attempt) -> None:
        """Note which of the wanted parts an attempt holds."""
        done = attempt.status == "done"
        for name in self.wanted_parts if done else self.missing_parts:
            part = attempt.part(name)
            if part and part.unchecked and part.attempt == attempt.number and not done:
                continue  # it may have been made from a changed input, which only the end or a successor can tell
            # An unfinished run will make a damaged part again, perhaps with other bytes, so no key may rest on it.
            if part and (done or not (attempt.entry.part_damage([part]) or attempt.entry.part_content(part).edits())):
                self.lookup.parts[name] = attempt, part

    def check_data(self, trust: Trust = Trust.PRESENT) -> None:
        """Check a cached result's files as closely as `trust` asks, and plan to rebuild it if they fall short."""
        lookup, entry = self.lookup, self.entry
        if self.state != "cached" or entry is None or lookup.trust >= trust:
            return
        if trust > Trust.PRESENT:  # a new listing, in which a mark by `gc` would show
            entry = self.reread(with_files=True)
            if lookup.result:
                end, lookup.result = lookup.result.end, entry.attempt(lookup.result.number)
                lookup.result.end = end
        lookup.trust, result = trust, lookup.result
        problems = result.damage() if result and self.needed_whole else []
        for name, found in entry.part_damage([part for _, part in lookup.parts.values()]).items():
            problems += [f"part {name}: {problem}" for problem in found]
        if result and not problems and trust is Trust.INSPECTED:
            lookup.strays = additions(result.content.manifest, entry.files_in(str(result.number)))
            problems = result.content.edits()
        if problems:
            self._rebuild(entry, ["it was deleted"] if result and result.gone else list(dict.fromkeys(problems)))

    def note_protection(self, protected: bool) -> None:
        """Note whether `gc` was already bound to keep this result when the plan checked it.

        If not, it is checked again.
        """
        if self.lookup.trust:
            self.lookup.trust = Trust.PROTECTED if protected else Trust.PRESENT

    def _rebuild(self, entry: Entry, problems: list[str]) -> None:
        self.lookup.damage, self.lookup.strays = problems, []
        if self.result:
            self.lookup.floor = self.result.number + 1
        self._read_state(entry)

    def _read_state(self, entry: Entry) -> None:
        result, last = entry.result, entry.last
        if result and result.number >= self.lookup.floor:
            self.state, self.lookup.result = "cached", result
            self.find_parts(result)
            if result.gone and self.missing_parts:
                self._rebuild(entry, ["it was deleted"])
            return
        self.state = "running" if last and last.end is None and not last.known_dead else "run"
        if self.resumes:
            self.find_parts(self.resumes)
        if self.has_given_enough:
            self.state = "cached"
