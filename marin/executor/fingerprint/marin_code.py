"""Marin's own code behind a versioned step. It is in no key, but a plan says when it has changed."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from marin.executor.fingerprint.graph import CodeReader, name_hashes
from marin.executor.fingerprint.modules import Source
from marin.executor.fingerprint.static import SourceResolver, contents_by_name
from marin.executor.fingerprint.syntax import Import


class MarinCode:
    def __init__(self, reader: CodeReader) -> None:
        self._reader = reader
        self._hashes_of = functools.cache(lambda source, name: name_hashes([contents_by_name(source, name)]))

    def record(self, roots: Iterable[Import]) -> dict[str, dict[str, str]]:
        """A hash of each function that the roots reach, and of each file that holds one."""
        resolver = SourceResolver(self._reader, in_marin=True)
        code = self._reader.fingerprint([piece for root in roots for piece in resolver.resolve(root)], strict=False)
        files = {found.definition[0]: found.definition[1].content_hash for found in code.examined if found.definition}
        return {"marin": code.names, "files": files}

    def names_now(self, recorded: Mapping[str, Any]) -> dict[str, str]:
        """Today's hashes of the recorded functions. Parsing them all takes a second, so only changed files are."""
        sources = {module: self._reader.source_at(self._reader.locate(module)) for module in recorded["files"]}
        changed = {
            module for module, file in sources.items() if not file or file.content_hash != recorded["files"][module]
        }
        now = dict(recorded["marin"])
        for name in recorded["marin"] if changed else ():
            module = _module_of(name, sources)
            if module in changed:
                del now[name]
                top = name.removeprefix(module + ".").partition(".")[0]
                if sources[module] and name in (hashes := self._hashes_of(sources[module], top)):
                    now[name] = hashes[name]
        return now


def _module_of(name: str, modules: Mapping[str, Source | None]) -> str:
    module = name.rpartition(".")[0]
    return module if module in modules else module.rpartition(".")[0]  # a method
