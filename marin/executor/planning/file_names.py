"""Keys for steps that choose and decode their input files by name, as Marin's readers of documents do.

An input's digest covers every file in a folder, and leaves out a lone file's name. For a reader both are wrong: it
passes over a `.DS_Store`, and it reads `corpus.txt` otherwise than `corpus.jsonl`. Such a step declares what names mean
to it. Its key stays the usual one wherever that is right, so results that were stored without this rule stay cached.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from marin.executor.config.hashing import hash_json
from marin.executor.step import ExecutorStep
from marin.executor.store.content import Content, digest_of
from marin.executor.store.entry import Entry


@dataclass(frozen=True)
class NameRule:
    """A decorator for a step function."""

    wanted: Callable[[Any, list[str]], list[str]]  # given the config and a folder's names, those that the step reads
    meaning: Callable[[Any, str], str]  # given the config and a file's name, how the step will decode that file
    added: tuple[str, str] | None = None  # a correction, and the name of a file that the step has read only since then

    def __call__[F](self, fn: F) -> F:
        vars(fn)["__name_rule__"] = self  # the double underscores keep it out of the function's fingerprint
        return fn


def name_rule(step: ExecutorStep) -> NameRule | None:
    return getattr(step.fn, "__name_rule__", None)


def entry_by_names(
    step: ExecutorStep,
    contents: Mapping[str, Content],
    labels: Mapping[str, str],
    entry_for: Callable[[Mapping[str, str]], Entry],
) -> Entry:
    """The entry of a step that has a rule. `entry_for` opens the one that a digest for each input leads to."""
    rule = name_rule(step)
    assert rule is not None
    whole = {path: content.digest for path, content in contents.items()}
    digests = {path: _digest_of_wanted(rule, step, content) for path, content in contents.items()}
    entry = entry_for(digests)
    if digests != whole and not entry.attempts and (earlier := entry_for(whole)).attempts:
        return earlier  # stored when the ignored files still counted
    if rule.added and not entry.attempts:
        correction, name = rule.added
        without = {path: _digest_of_wanted(rule, step, content, but=name) for path, content in contents.items()}
        result = (earlier := entry_for(without)).result if without != digests else None
        if result and correction not in (result.start.identity.get("watched") or {}).get("corrections", ()):
            return earlier  # stored before that file counted
    lone = [path for path, content in contents.items() if "" in content.manifest]
    if lone and entry.attempts:
        meanings = {path: rule.meaning(step.config, labels[path]) for path in lone}
        recorded = _recorded_labels(entry)
        if any(rule.meaning(step.config, recorded[path]) != meanings[path] for path in lone):
            return entry_for(digests | {path: hash_json([digests[path], meanings[path]]) for path in lone})
    return entry


def _digest_of_wanted(rule: NameRule, step: ExecutorStep, content: Content, but: str | None = None) -> str:
    wanted = [name for name in rule.wanted(step.config, list(content.manifest)) if name != but]
    if len(wanted) == len(content.manifest) or content.parts:
        return content.digest
    return digest_of({name: content.manifest[name] for name in wanted})


def _recorded_labels(entry: Entry) -> Mapping[str, str]:
    """What the inputs were called when the entry was made. A result repeats that, which saves reading its start."""
    attempt = entry.result or entry.attempts[-1]
    repeated = ((attempt.end and attempt.end.watched) or {}).get("labels")
    return repeated or {path: found["label"] for path, found in attempt.start.identity["inputs"].items()}
