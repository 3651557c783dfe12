"""A store: every result, attempt and launch under one prefix. `docs/store.md` describes the layout."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping

from marin.errors import MarinError
from marin.executor.step import KEY, Input
from marin.executor.store import records
from marin.executor.store.entry import Entry
from marin.executor.store.launches import Launch, LaunchedKeys, list_launches, read_launch
from marin.executor.store.records import Binding, Pointer
from marin.executor.store.storage import absolute, is_local, storage_for


class Store:
    """A folder or a bucket of results. Opening and reading it writes nothing and takes no lock."""

    def __init__(self, prefix: str | os.PathLike[str] | None = None) -> None:
        location = absolute(prefix or os.environ.get("MARIN_PREFIX") or "store")
        self.prefix = os.path.realpath(location) if is_local(location) else location
        if is_local(location) and os.path.isfile(self.prefix):
            raise MarinError(f"The store {self.prefix} is a file. Give --prefix a folder, or a bucket's URL.")
        self.storage = storage_for(self.prefix)
        self.launched_keys = LaunchedKeys(self.prefix)

    def entry(self, name: str, key: str, *, with_files: bool = False) -> Entry:
        return Entry(self.prefix, name, key, with_files=with_files)

    def keys(self, name: str) -> list[str]:
        return sorted(key for key in self.storage.names(f"{self.prefix}/{name}") if KEY.fullmatch(key))

    def entries(self, name: str) -> list[Entry]:
        """Every key of one step that was ever attempted, the most recently started last."""
        entries = self.storage.map(lambda key: self.entry(name, key), self.keys(name))
        return sorted((entry for entry in entries if entry.attempts), key=lambda entry: entry.attempts[-1].start.time)

    def names(self) -> list[str]:
        """Every step name that has a key."""
        found = []
        level = [name for name in self.storage.names(self.prefix) if not name.startswith(("_", "."))]
        while level:
            listings = self.storage.map(lambda name: self.storage.names(f"{self.prefix}/{name}"), level)
            children = dict(zip(level, listings, strict=True))
            found += [name for name in level if any(map(KEY.fullmatch, children[name]))]
            level = [f"{name}/{child}" for name in level for child in children[name] if not KEY.fullmatch(child)]
        return sorted(found)

    def current(self, name: str) -> Entry | None:
        """The step's entry under the key that its latest launch gave it, or else its most recently started one."""
        keys = self.keys(name)
        key = self.launched_keys([name]).get(name) if len(keys) > 1 else None
        if key and (entry := self.entry(name, key)).attempts:
            return entry
        return next(reversed(self.entries(name)), None)

    def launches(self) -> list[Launch]:
        """Every launch, oldest first. This reads them all; `last_launch` and `current` do not."""
        listed = list_launches(self.prefix).items()
        return [launch for launch in self.storage.map(lambda item: read_launch(self.prefix, *item), listed) if launch]

    def last_launch(self, series: str | None = None) -> Launch | None:
        """The latest launch of that series if there is one, or else the latest of all."""
        listed = list_launches(self.prefix)
        candidates = [launch_id for launch_id in listed if f"-{series}-" in launch_id] or list(listed)
        return read_launch(self.prefix, candidates[-1], listed[candidates[-1]]) if candidates else None

    def resolve(self, ref: Mapping) -> Input:
        """The `Input` for an item of a start record's `inputs` or `after` that names a step."""
        return self.entry(ref["step"], ref["key"]).resolve(ref)

    def bindings(self) -> dict[str, Binding]:
        """Step name -> the run that `--keep` bound it to."""
        folder = f"{self.prefix}/_kept"
        urls = [f"{folder}/{file}" for file in self.storage.names(folder) if file.endswith(".json")]
        loaded = self.storage.map(lambda url: records.load(Binding, url), urls)
        return {binding.step: binding for binding in loaded if binding}

    def bind(self, binding: Binding) -> None:
        records.write(f"{self.prefix}/_kept/{_flat(binding.step)}.json", binding)

    def unbind(self, step: str) -> None:
        self.storage.delete(f"{self.prefix}/_kept/{_flat(step)}.json")

    def index_gpu_run(self, name: str, key: str, nameless_key: str) -> None:
        """Note a run that uses GPUs in `_gpu/`, where a plan finds it with one listing, even if its step is renamed."""
        records.create(f"{self.prefix}/_gpu/{_flat(name)}.{nameless_key}.{key}.json", Pointer(name, key))


class GpuIndex:
    """One listing of `_gpu/`. Its files are named `<hash of the name>.<key without the name>.<key>.json`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._files: dict[str, list[str]] = {}
        for file in store.storage.names(f"{store.prefix}/_gpu"):
            for term in file.split(".")[:2]:
                self._files.setdefault(term, []).append(file)

    def entries(self, name: str, nameless_key: str | None) -> list[Entry]:
        """The entries that have used GPUs under this name, and those of the same step under other names."""
        files = {*self._files.get(_flat(name), ()), *self._files.get(nameless_key or "", ())}
        pointers = [records.load(Pointer, f"{self._store.prefix}/_gpu/{file}") for file in sorted(files)]
        entries = [self._store.entry(pointer.name, pointer.key) for pointer in pointers if pointer]
        return [entry for entry in entries if entry.attempts]


def _flat(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:16]
