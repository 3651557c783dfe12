"""Deciding, for each step, whether its result is in the store. Nothing here writes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from marin.basics.formatting import first_few
from marin.errors import MarinError
from marin.executor.planning.file_names import entry_by_names, name_rule
from marin.executor.planning.node import Lookup, Node
from marin.executor.step import Input
from marin.executor.store.content import Content
from marin.executor.store.entry import Entry
from marin.executor.store.launches import Launch
from marin.executor.store.records import Binding
from marin.executor.store.sources import Sources
from marin.executor.store.storage import is_local
from marin.executor.store.store import GpuIndex, Store


@dataclass
class Choices:
    """The step names that the user's flags and answers have picked."""

    rerun: set[str] = field(default_factory=set)
    restart: set[str] = field(default_factory=set)
    keep: set[str] = field(default_factory=set)


class Plan:
    """Finds the key and the state of every step whose inputs exist. The scheduler asks again as others are built."""

    def __init__(self, store: Store, nodes: list[Node], choices: Choices, series: str) -> None:
        self.store = store
        self.nodes = nodes
        self.choices = choices
        self.sources = Sources(store.prefix)
        self.stored_bindings = store.bindings()
        self.bindings = dict(self.stored_bindings)  # as this launch will leave them
        self.last_launch: Launch | None = store.last_launch(series)
        self._prefetched = self._prefetch()
        for node in nodes:
            # A missing source is refused now, whichever option names it.
            for path, found in (item for option in node.options for item in option.identity.inputs.items()):
                if found.url:
                    self._source(node, path, found)
            self.decide(node)
        for node in reversed(nodes):
            if node.target:
                node.check_data()
            if node.state == "run" and not node.lookup.kept:
                for need in (*node.producers.values(), *node.awaited):
                    need.check_data()

    def last_key(self, node: Node) -> str | None:
        return self.last_launch.steps.get(node.name, {}).get("key") if self.last_launch else None

    def _prefetch(self) -> dict[tuple[str, str], Entry]:
        """Read the last launch's keys from a bucket all at once. Most are unchanged, which saves a round trip each."""

        def fetch(node: Node) -> Entry:
            entry = self.store.entry(node.name, self.last_key(node) or "", with_files=node.target)
            _ = entry.result  # read in this thread, and cached
            return entry

        if is_local(self.store.prefix):
            return {}
        entries = self.store.storage.map(fetch, [node for node in self.nodes if self.last_key(node)])
        return {entry.place: entry for entry in entries}

    def forget_prefetched(self) -> None:
        self._prefetched = {}

    def _entry(self, name: str, key: str) -> Entry:
        return self._prefetched.pop((name, key), None) or self.store.entry(name, key)

    def decide(self, node: Node) -> None:
        """Find the node's key and state, if its inputs' digests are known by now."""
        if node.options:
            self._follow_choices(node)
        for path in () if node.undecided else node.identity.inputs:
            if path not in node.digests and (digest := self._digest(node, path)):
                node.digests[path] = digest
        known = not node.undecided and all(path in node.digests for path in node.identity.hashed_inputs)
        own = self._own_entry(node) if known else None
        node.lookup = Lookup(own)  # so that `--keep` can tell whether the step has a run of its own
        kept = self._kept_run(node)
        if entry := kept or own:
            node.look_up(entry, kept=kept is not None, rerun=node.name in self.choices.rerun)

    def _own_entry(self, node: Node) -> Entry:
        def entry_for(digests: Mapping[str, str]) -> Entry:
            return self._entry(node.name, node.identity.key(digests))

        if name_rule(node.step) is None:
            return entry_for(node.digests)
        contents = {path: content for path in node.identity.hashed_inputs if (content := self.content(node, path))}
        return entry_by_names(node.step, contents, node.labels, entry_for)

    def _follow_choices(self, node: Node) -> None:
        for each in (node, *node.dependents):
            each.follow_choices()
        node.wanted_parts = {part for dependent in node.dependents for part in dependent.parts_of(node)}

    def _digest(self, node: Node, path: str) -> str | None:
        """The digest of one of a node's inputs. A whole result has it on record, so its parts need not be read."""
        found, producer = node.identity.inputs[path], node.producers.get(path)
        if producer and producer.result and producer.result.end and not (found.part or found.subpath):
            return producer.result.end.digest or producer.result.content.digest
        content = self.content(node, path)
        return content.digest if content else None

    def content(self, node: Node, path: str) -> Content | None:
        """The files behind one of a node's inputs, or None until its producer has written them."""
        found = node.identity.inputs[path]
        producer = node.producers.get(path)
        if producer is None:
            return self._source(node, path, found)
        if found.part is None:
            if producer.result is None:
                return None
            whole = producer.result.output if found.subpath else producer.result.content
        elif found.part in producer.lookup.parts:
            attempt, part = producer.lookup.parts[found.part]
            whole = attempt.entry.part_content(part, attempt.after)
        elif producer.result and producer.finished:
            raise MarinError(
                f"Step {node.name} needs the part {found.part} of {producer.name}, which finished without it, or "
                f"pruned it. Its parts are: {first_few(list(producer.result.parts), 20) or 'none'}. "
                f"Choose one of those, or run all of it again with --rerun {producer.name}."
            )
        else:
            return None
        content = whole.below(found.subpath)
        if found.subpath and not content.manifest:
            raise MarinError(
                f"Step {node.name} needs {found.label}, which that step did not write. "
                f"It wrote: {first_few(list(whole.manifest), 20) or 'none'}."
            )
        return content

    def _source(self, node: Node, path: str, found: Input) -> Content:
        try:
            return self.sources.resolve(found)
        except MarinError as error:
            raise MarinError(f"Step {node.name}, {path}: {error}") from error

    @cached_property
    def gpu_index(self) -> GpuIndex:
        return GpuIndex(self.store)

    def costly_runs(self, node: Node) -> list[Entry]:
        """Costly runs that this step would replace: those with its name, and renamed copies of it.

        The closest match is last: the run under its own key, or else the one under the last launch's key.
        """
        nameless = node.identity.nameless_key(node.digests) if node.entry and not node.lookup.kept else None
        own = node.entry.place if node.entry else None
        entries = [
            entry
            for entry in self.gpu_index.entries(node.name, nameless)
            if entry.costly and (not entry.attempts[-1].gone or entry.place == own)
        ]
        last_key = self.last_key(node)
        return sorted(entries, key=lambda run: (run.place == own, run.key == last_key, run.attempts[-1].start.time))

    def previous(self, node: Node) -> Entry | None:
        """This step's entry in the last launch, or else its most recently started one."""
        key = self.last_key(node)
        if key and (entry := self.store.entry(node.name, key)).attempts:
            return entry
        return next(reversed(self.store.entries(node.name)), None)

    def _kept_run(self, node: Node) -> Entry | None:
        """The run that `--keep` binds the node to, in this launch or an earlier one. None if it uses its own key."""
        if node.name in self.choices.rerun or node.name in self.choices.restart:
            self.bindings.pop(node.name, None)
            return None
        if node.name not in self.bindings and node.name in self.choices.keep:
            entry = node.entry
            if entry and (entry.result or (entry.unfinished and not self.replaced_run(node))):
                return None
            run = next(reversed(self.costly_runs(node)), None) or self.previous(node)
            if run:
                self.bindings[node.name] = Binding(node.name, run.name, run.key)
        binding = self.bindings.get(node.name)
        if binding is None or (node.entry and node.entry.place == (binding.name, binding.key)):
            return None
        run = self._entry(binding.name, binding.key)
        if not run.attempts:
            raise MarinError(f"Step {node.name} was kept at {run.url}, which is gone. Use --restart '^{node.name}$'.")
        return run

    def replaced_run(self, node: Node) -> Entry | None:
        """The costly run in whose place this node would start afresh."""
        runs = self.costly_runs(node)
        if not runs or node.entry is None or node.resumes is None:
            return next(reversed(runs), None)
        # Resuming needs no consent, unless the run is a cheap false start that a costly run has since overtaken.
        began = node.resumes.start.time
        later = [run for run in runs if run.name == node.name and run.attempts[-1].start.time > began]
        return None if node.entry.costly else next(reversed(later), None)
