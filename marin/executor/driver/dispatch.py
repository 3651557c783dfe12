"""Turning a node that is ready into the job and the config that a worker gets."""

from __future__ import annotations

import os
from functools import cached_property
from typing import Any, NamedTuple

from marin.errors import MarinError
from marin.executor.config.encoding import deliver
from marin.executor.config.restoring import restore
from marin.executor.planning.node import Node
from marin.executor.planning.notices import code_of_attempt
from marin.executor.planning.plan import Plan
from marin.executor.planning.reasons import differences
from marin.executor.step import Input, source
from marin.executor.store.content import Content
from marin.executor.store.launches import Launch
from marin.executor.store.records import Start
from marin.executor.store.redaction import redact_url
from marin.executor.store.storage import storage_for
from marin.executor.worker.job import Job
from marin.executor.worker.lease import lease_seconds


class _Wiring(NamedTuple):
    """A step's config with its inputs resolved, and how its start record will describe both."""

    config: Any
    identity: dict
    inputs: dict[str, Input]
    refs: dict[str, dict]


class Dispatcher:
    """Resolves a ready step's inputs, and gathers all that its attempt will record."""

    def __init__(self, plan: Plan, launch: Launch) -> None:
        self._plan = plan
        self._launch = launch
        self._lease = lease_seconds()

    def prepare(self, node: Node) -> tuple[Job, Any]:
        entry, resumed = node.entry, node.resumes
        assert entry is not None
        recorded = entry.attempts[-1].start if node.lookup.kept else None
        wiring = self._as_recorded(node, recorded) if recorded else self._as_declared(node)
        # A resumed or rebuilt run keeps the `after` results that its first attempt recorded.
        earlier = resumed or node.result
        watched = code_of_attempt(node, wiring.identity)
        indexed = node.step.resources.gpu and not node.lookup.kept  # so that a renamed copy can find this run
        job = Job(
            prefix=entry.prefix,
            name=entry.name,
            key=entry.key,
            number=entry.next_number,
            run=resumed.run if resumed else entry.next_number,
            rerun=node.lookup.rerun,
            launch=self._launch.id,
            launched_at=self._launch.time,
            experiment=self._launch.experiment,
            identity=wiring.identity | {"watched": watched, "other_code": _other_code(node)},
            nameless_key=node.identity.nameless_key(node.digests) if indexed else entry.key,
            code_check=node.identity.code_check,
            inputs=wiring.refs,
            after=earlier.after if earlier else {step.name: _result_ref(step) for step in node.after},
            contents=[found.content for found in dict.fromkeys(wiring.inputs.values()) if found.content],
            expected=node.result.end if node.result else None,
            resources=node.step.resources,
            retries=node.step.retries,
            watchdog=node.step.watchdog,
            facts=dict(node.step.facts),
            lease=self._lease,
            driver=self._launch.driver,
            git=self._git,
        )
        return job, wiring.config

    def _as_declared(self, node: Node) -> _Wiring:
        inputs, refs = {}, {}
        for path, declared in node.identity.inputs.items():
            content = self._plan.content(node, path)
            if content is None or node.digests.setdefault(path, content.digest) != content.digest:
                raise MarinError(f"Its input {declared.label} was replaced during this launch. Run the command again.")
            content = self._plan.sources.for_attempt(content, _entry_url(node), _first_commit(node, path, content))
            inputs[path] = declared.resolved(content)
            if producer := node.producers.get(path):
                _require_as_published(declared, content, producer)
                ref = _result_ref(producer, declared.part) | {"part": declared.part}
            else:
                ref = {"url": redact_url(getattr(content, "pattern", content.url)), "pin": declared.pin}
                ref |= {"commit": commit} if (commit := getattr(content, "commit", None)) else {}
            refs[path] = ref | {"subpath": declared.subpath, "digest": content.digest}
        resolved = {declared: inputs[path] for path, declared in node.identity.inputs.items()}
        config = deliver(node.step.config, resolved.__getitem__)
        return _Wiring(config, node.identity.record(node.digests, node.labels), inputs, refs)

    def _as_recorded(self, node: Node, start: Start) -> _Wiring:
        """The config and inputs that a `--keep` run began with, with which it goes on."""
        inputs = {path: self._recorded_input(node, ref) for path, ref in start.inputs.items()}
        return _Wiring(restore(node.step.config, start.identity, inputs), start.identity, inputs, start.inputs)

    def _recorded_input(self, node: Node, ref: dict) -> Input:
        if "url" in ref:
            declared = source(ref["url"], ref["pin"])
            content = self._plan.sources.resolve(declared)
            found = declared.resolved(self._plan.sources.for_attempt(content, _entry_url(node), ref.get("commit")))
            problems = ["it has changed"] if ref["pin"] is None and found.digest != ref["digest"] else []
        else:
            found = self._plan.store.resolve(ref)
            attempt = self._plan.store.entry(ref["step"], ref["key"]).attempt(ref["attempt"])
            part = attempt.part(ref["part"]) if ref["part"] else None
            problems = attempt.entry.part_damage([part]).get(part.name, []) if part else attempt.damage()
        if problems:
            raise MarinError(
                f"The kept run needs its recorded input {found.label}, but {problems[0]}. Restore it, or use --restart."
            )
        return found

    @cached_property
    def _git(self) -> dict | None:
        import subprocess

        command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
        try:
            folder = os.path.dirname(self._launch.script) or "."
            lines = subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=10).stdout.splitlines()
        except (OSError, subprocess.SubprocessError):
            return None
        commit = next((line.split()[-1].decode() for line in lines if line.startswith(b"# branch.oid")), None)
        return {"commit": commit, "dirty": any(not line.startswith(b"#") for line in lines)}


def _entry_url(node: Node) -> str:
    assert node.entry is not None
    return node.entry.url


def _first_commit(node: Node, path: str, content: Content) -> str | None:
    """The hub's commit that a source was read at, by the parts that this attempt resumes or the result it rebuilds."""
    if not content.url.startswith("hf://"):
        return None
    earlier = node.result or (node.resumes if node.resumes and node.resumes.part_records() else None)
    return earlier.start.inputs.get(path, {}).get("commit") if earlier else None


def _other_code(node: Node) -> list[str]:
    """The code changes under which a `--keep` run goes on. They are recorded, since its old key does not show them."""
    earlier = node.resumes.start.identity.get("other_code", []) if node.resumes else []
    drift = differences(node, node.entry) if node.lookup.kept and node.entry else []
    return list(dict.fromkeys([*earlier, *(cause for cause in drift if cause.startswith(("code:", "version")))]))


def _require_as_published(declared: Input, content: Content, producer: Node) -> None:
    """Make sure that a step which lists its input finds the recorded files and no others, and a folder if none."""
    folder = f"{declared.subpath}/" if declared.subpath else ""
    if declared.part is None and (strays := [name for name in producer.lookup.strays if name.startswith(folder)]):
        raise MarinError(f"{strays[0]} was added to its input {content.url} after it was published. Move it out.")
    for each in (content, *content.parts.values()):
        if not each.manifest:
            storage_for(each.url).make_folder(each.url)


def _result_ref(node: Node, part: str | None = None) -> dict:
    attempt = node.lookup.parts[part][0] if part else node.result
    assert attempt is not None
    ref = {"step": attempt.entry.name, "key": attempt.entry.key, "attempt": attempt.number}
    return ref if part else ref | {"digest": attempt.content.digest}
