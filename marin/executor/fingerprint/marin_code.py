"""Marin's own code behind a versioned step. It is in no key, but a plan says when it has changed.

An attempt records a hash of each function that the step reaches. These hashes leave out which of Marin's modules
anything lives in, so moving a function, or what it uses, is no change.
"""

import functools
import glob
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from marin.executor.fingerprint.graph import CodeReader, name_hashes
from marin.executor.fingerprint.modules import MARIN_FOLDER, SourceFile
from marin.executor.fingerprint.static import SourceResolver, contents_by_name
from marin.executor.fingerprint.syntax import Import

_UNINDENTED_CODE = re.compile(rb"^(?!from |import )\w.*", re.MULTILINE)


class MarinCode:
    """Records Marin's code for an attempt, and compares such a record with the installed code."""

    def __init__(self, reader: CodeReader) -> None:
        self._reader = reader

    def record(self, roots: Iterable[Import]) -> dict[str, Any]:
        """A hash of each function that the roots reach, and of each file that holds one."""
        resolver = SourceResolver(self._reader, in_marin=True)
        code = self._reader.fingerprint([piece for root in roots for piece in resolver.resolve(root)], strict=False)
        files = {each.definition[0]: each.definition[1].content_hash for each in code.examined if each.definition}
        return {"marin": code.names, "files": files, "pathless": True}

    def changes(self, recorded: Mapping[str, Any]) -> Iterator[str]:
        """The recorded functions that have changed or gone. It parses only edited files, and only as far as asked."""
        edited = {module for module, hashed in recorded["files"].items() if self._file_hash(module) != hashed}
        if not edited:
            return
        for label, hashed in self.comparable(recorded).items():
            module, name = _split(label, recorded["files"])
            if module in edited:
                top = name.partition(".")[0]
                today = [_hashes(source, top).get(f"{source.name}.{name}") for source in self._homes(module, top)]
                if hashed not in today:
                    yield f"code: {label} {'changed' if any(today) else 'removed'}"

    @staticmethod
    def comparable(recorded: Mapping[str, Any]) -> dict[str, str]:
        """A record's hashes in today's form, whichever release made it."""
        pathless = {} if recorded.get("pathless") else _first_release()
        return {label: pathless.get(hashed, hashed) for label, hashed in recorded["marin"].items()}

    def _file_hash(self, module: str) -> str | None:
        source = self._reader.source_at(self._reader.locate(module))
        return source.content_hash if source else None

    def _homes(self, module: str, name: str) -> list[SourceFile]:
        """The module that held a top-level name if it still does, or else every module that defines such a name."""
        source = self._reader.source_at(self._reader.locate(module))
        if source and name in source.on_import.statements:
            return [source]
        return [each for each, words in self._words if name.encode() in words and name in each.on_import.statements]

    @functools.cached_property
    def _words(self) -> list[tuple[SourceFile, set[bytes]]]:
        """Each of Marin's files with the words on its unindented lines, which spares a search from parsing them all."""
        sources = map(self._reader.read, glob.glob(f"{glob.escape(MARIN_FOLDER)}**/*.py", recursive=True))
        return [
            (source, set(re.findall(rb"\w+", b" ".join(_UNINDENTED_CODE.findall(source.text)))))
            for source in sources
            if source and isinstance(source.text, bytes)
        ]


@functools.cache
def _first_release() -> dict[str, str]:
    """The first release hashed module paths too. For each of its functions: that hash, and the one without paths."""
    return json.loads(Path(__file__).with_name("first_release.json").read_text())


@functools.lru_cache(maxsize=4096)
def _hashes(source: SourceFile, name: str) -> dict[str, str]:
    return name_hashes([contents_by_name(source, name, pathless=True)])


def _split(label: str, modules: Mapping[str, str]) -> tuple[str, str]:
    """A recorded name's module, and the rest: `clean`, or `Cleaner.run` for a method."""
    module = label.rpartition(".")[0]
    module = module if module in modules else module.rpartition(".")[0]
    return module, label.removeprefix(module + ".")
