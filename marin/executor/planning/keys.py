"""A step's key: a hash of its name, its config, the content of its inputs, and its code. See docs/keys.md."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from marin.errors import MarinError
from marin.executor.config.annotations import is_record
from marin.executor.config.differences import config_differences
from marin.executor.config.encoding import EncodedConfig, encode_config
from marin.executor.config.hashing import hash_json
from marin.executor.fingerprint.accounting import watched_state
from marin.executor.fingerprint.check import CodeCheck
from marin.executor.fingerprint.completion import Completion
from marin.executor.fingerprint.graph import CodePiece, CodeReader, Fingerprint
from marin.executor.fingerprint.live import Members, Value, value_reader
from marin.executor.fingerprint.marin_code import MarinCode
from marin.executor.fingerprint.members import members_of
from marin.executor.fingerprint.modules import is_user_class
from marin.executor.fingerprint.state import beyond_encoding, is_only_derived
from marin.executor.fingerprint.static import is_marin, is_marin_stage
from marin.executor.fingerprint.syntax import Import
from marin.executor.planning.file_names import name_rule
from marin.executor.step import ExecutorStep, Input
from marin.executor.store.redaction import redact

KEY_FORMAT = 1

_SECRET_FIELD = re.compile(
    r"(^|[._-])(token|secret|password|passwd|credentials?|(api|access|secret)_?key)$", re.IGNORECASE
)

Record = Mapping[str, Any]


class Identifier:
    """Works out steps' identities. Use one for a whole plan: it reads each file and function once."""

    def __init__(self) -> None:
        self.reader = CodeReader()
        self.marin = MarinCode(self.reader)
        self._class_pieces: Callable[[type], list[CodePiece]] = functools.cache(self._pieces_of_class)
        self._checks: dict[tuple[int, int], CodeCheck] = {}

    def identify(self, step: ExecutorStep) -> "Identity":
        try:
            config = encode_config(step.config)
            hashed: list[CodePiece] = []
            watched: list[CodePiece] = []
            versions = {}

            def include(label: str, version: str | None, pieces: list[CodePiece]) -> None:
                if version is not None:
                    versions[label] = version
                (hashed if version is None else watched).extend(pieces)

            include("fn", step.version, [Value(step.fn, "fn"), *self._class_pieces(type(step.config))])
            for path, code in config.code.items():
                version = _version_of(code)
                include(f"config.{path}", version and f"{code.__name__} {version}", [Value(code, f"config.{path}")])
            for kind in config.classes:
                include(kind.__name__, _version_of(kind), self._class_pieces(kind))
            derived = {}
            for path, value in config.objects.items():
                own: type = type(value)
                if is_marin(own.__module__):
                    continue
                label = f"config.{path}".rstrip(".")
                if not is_record(value) and value is not step.config:
                    include(own.__name__, _version_of(own), self._class_pieces(own))
                extra, derived[label] = beyond_encoding(value)
                for name, held in derived[label].items():
                    if not is_only_derived(own, name) and watched_state(value_reader(self.reader), held):
                        extra[name] = held
                hashed += [Value(extra, label)] if extra else []
            code = self.reader.shared(Completion).fingerprint(hashed, config.tree)
        except MarinError as error:
            raise MarinError(f"Step {step.name}: {error}") from None
        return Identity(step, config, versions, code, watched, derived, self)

    def check_for(self, code: Fingerprint, watched: Fingerprint) -> CodeCheck:
        if (id(code), id(watched)) not in self._checks:
            self._checks[id(code), id(watched)] = CodeCheck(code, code.has_user_code or watched.has_user_code)
        return self._checks[id(code), id(watched)]

    def _pieces_of_class(self, kind: type) -> list[CodePiece]:
        return [Members(base) for base in kind.__mro__ if is_user_class(base) and members_of(self.reader, base)]


@dataclass(eq=False)
class Identity:
    """All that goes into a step's key, but for the content of its inputs.

    `digests` and `labels` below are keyed like `hashed_inputs`, by field path.
    """

    step: ExecutorStep
    config: EncodedConfig
    versions: dict[str, str]
    code: Fingerprint
    _watched: list[CodePiece]  # code that a version stands in for
    _derived: dict[str, dict[str, Any]]  # by dataclass in the config, the attributes that its own code has set
    _identifier: Identifier

    @property
    def inputs(self) -> dict[str, Input]:
        return self.config.inputs

    @property
    def hashed_inputs(self) -> dict[str, Input]:
        return self.config.hashed_inputs

    @property
    def code_check(self) -> CodeCheck:
        return self._identifier.check_for(self.code, self._watched_code())

    @property
    def reader(self) -> CodeReader:
        return self._identifier.reader

    def key(self, digests: Mapping[str, str]) -> str:
        return hash_json([self.step.name, self.nameless_key(digests)])

    def nameless_key(self, digests: Mapping[str, str]) -> str:
        """The key without the step's name, by which a renamed step finds its earlier runs."""
        return hash_json([self._recipe, {path: digests[path] for path in self.hashed_inputs}])

    def same_as(self, other: "Identity") -> bool:
        return self._recipe == other._recipe and self._watched_code().hash == other._watched_code().hash

    def record(self, digests: Mapping[str, str], labels: Mapping[str, str]) -> dict[str, Any]:
        """What an attempt stores, so that later plans can say what has changed since."""
        return {
            **self._summary(digests, labels),
            "unhashed": {path: without_secrets(tree, path) for path, tree in self.config.unhashed.items()},
            "watched": self.watched() | ({"labels": dict(labels)} if name_rule(self.step) else {}),
        }

    def watched(self) -> dict[str, Any]:
        """Hashes of the code that is outside the key: the user's under a version, and Marin's."""
        watched = self._watched_code()
        return {
            "user": watched.names,
            "state": self.unkeyed_state,
            **self._identifier.marin.record(self._marin_roots(watched)),
        }

    def explain(self, old: Record, digests: Mapping[str, str], labels: Mapping[str, str]) -> list[str]:
        """Why the key differs from that of a recorded attempt. Inputs that have no digest yet are passed over."""
        reasons = explain(old, self._summary(digests, labels))
        if reasons or not name_rule(self.step):
            return reasons
        names = ((found["label"], labels[path]) for path, found in old["inputs"].items())
        return [f"{was} was renamed to {now}" for was, now in names if was != now]

    def drift(self, recorded: Record) -> list[str]:
        """Changes in the user's code under a version, since an attempt recorded what `watched` gave."""
        if not self.versions:
            return []
        before, now = recorded["user"], self._watched_code().names
        if is_marin(getattr(self.step.fn, "__module__", None) or ""):  # its name may change with an upgrade
            before, now = ({name: names[name] for name in names if name != "fn"} for names in (before, now))
        return code_differences(before, now)

    @functools.cached_property
    def unkeyed_state(self) -> dict[str, str]:
        """Hashes of the objects that count by the code that made them. A plan says so if one differs all the same."""
        derived = {
            f"{label}.{name}": watched_state(value_reader(self.reader), value)
            for label, attributes in self._derived.items()
            for name, value in attributes.items()
        }
        # To a key a `Counter` is a `dict`.
        kinds = {path: type(value).__name__ for path, value in self.config.objects.items() if isinstance(value, dict)}
        derived["the types of the config's mappings"] = hash_json(kinds)[:8]
        return self.code.unkeyed | {name: state for name, state in derived.items() if state}

    def marin_has_changed(self, recorded: Record) -> bool:
        return any(self._identifier.marin.changes(recorded))

    @functools.cached_property
    def _recipe(self) -> str:
        return hash_json([KEY_FORMAT, self.config.tree, self.versions, self.code.hash])

    def _summary(self, digests: Mapping[str, str], labels: Mapping[str, str]) -> dict[str, Any]:
        return {
            "name": self.step.name,
            "config": self.config.tree,
            "inputs": {path: {"digest": digests.get(path), "label": labels.get(path)} for path in self.hashed_inputs},
            "version": self.step.version,
            "versions": self.versions,
            "code": {"hash": self.code.hash, "names": self.code.names},
        }

    def _watched_code(self) -> Fingerprint:
        return self.reader.shared(Completion).fingerprint(self._watched, self.config.tree, strict=False)

    def _marin_roots(self, watched: Fingerprint) -> list[Import]:
        if not self.versions:
            return []
        classes = [Import(kind.__module__, (kind.__name__,)) for kind in (type(self.step.config), *self.config.classes)]
        return [root for root in (*watched.libraries, *classes) if is_marin_stage(root.module)]


def explain(old: Record, new: Record) -> list[str]:
    """What differs between two attempts' records, of all that a key covers."""
    reasons = [f"name: {old['name']} -> {new['name']}"] if old["name"] != new["name"] else []
    reasons += config_differences(old["config"], new["config"])
    reasons += dict.fromkeys(_input_differences(old["inputs"], new["inputs"]))
    for label in {**new["versions"], **old["versions"]}:
        before, after = (record["versions"].get(label, "(none)") for record in (old, new))
        if before != after:
            reasons.append(f"{'version' if label == 'fn' else f'version of {label}'}: {before} -> {after}")
    if old["code"]["hash"] != new["code"]["hash"] and old["versions"].keys() == new["versions"].keys():
        reasons += code_differences(old["code"]["names"], new["code"]["names"]) or ["code: what it imports changed"]
    return reasons


def watched_differences(old: Record, new: Record) -> list[str]:
    """What differs between two attempts' records outside their keys: unhashed fields, and code under a version."""
    reasons: list[str] = []
    for path in old["unhashed"].keys() & new["unhashed"].keys():
        reasons += config_differences(old["unhashed"][path], new["unhashed"][path], path)
    return sorted(reasons + watched_code_differences(old["watched"], new["watched"]))


def watched_code_differences(old: Record, new: Record) -> list[str]:
    """How the code outside the key differed between two attempts."""
    marin = code_differences(MarinCode.comparable(old), MarinCode.comparable(new))
    return code_differences(old["user"], new["user"]) + marin


def _input_differences(old: Record, new: Record) -> Iterator[str]:
    """The inputs whose content differs. One that was added or removed shows among the config's differences instead."""
    for path, now in new.items():
        if path in old and now["digest"] not in (None, old[path]["digest"]):
            was = old[path]["label"]
            yield f"input {now['label']} changed" if was == now["label"] else f"{path}: {was} -> {now['label']}"


def code_differences(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """What differs between two tables of names and hashes. A name that has only moved to another module is the same."""
    gone: dict[str, list[str]] = {}
    for name in old.keys() - new.keys():
        gone.setdefault(name.rpartition(".")[2], []).append(name)
    earlier = {name: [name] if name in old else gone.get(name.rpartition(".")[2], []) for name in new}
    changed = [name for name, names in earlier.items() if names and new[name] not in map(old.get, names)]
    if changed:  # whatever else is newly reached, or no longer, follows from these
        return [f"code: {name} changed" for name in changed]
    found = {name for names in earlier.values() for name in names}
    added = [f"code: {name} added" for name, names in earlier.items() if not names]
    return added + [f"code: {name} removed" for name in old if name not in found]


def without_secrets(tree: Any, name: str) -> Any:
    """An encoded config with its credentials hidden, since records get shared.

    It goes by the fields' names, and by URLs.
    """
    if isinstance(tree, dict):
        return {key: without_secrets(value, name if key.startswith("$") else key) for key, value in tree.items()}
    if isinstance(tree, list):
        return [without_secrets(item, name) for item in tree]
    if not isinstance(tree, str):
        return tree
    return "<hidden>" if _SECRET_FIELD.search(name) else redact(tree)


def _version_of(code: Any) -> str | None:
    """A function's or class's own `version`. An inherited one does not cover a subclass, and a field is not one."""
    version = getattr(code, "__dict__", {}).get("version")
    is_field = "version" in getattr(code, "__dataclass_fields__", ()) and "ClassVar" not in str(
        code.__dataclass_fields__["version"].type
    )
    return version if isinstance(version, str) and not is_field and hasattr(code, "__name__") else None
