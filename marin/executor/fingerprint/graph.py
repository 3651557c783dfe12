"""Code as a graph of pieces, and the walk that turns what a step reaches into one fingerprint."""

import functools
import importlib.util
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from marin.errors import MarinError
from marin.executor.config.hashing import hash_json
from marin.executor.fingerprint.modules import Location, Source, locate, read_source
from marin.executor.fingerprint.syntax import Import


@dataclass
class Examined:
    """One piece, examined."""

    content: Any  # JSON; never a module's name, so that a script and its import agree
    names: dict[str, Any] = field(default_factory=dict)  # the same content, split by the names that plans show
    reaches: list["CodePiece"] = field(default_factory=list)
    definition: tuple[str, Source, str] | None = None  # module, source and top-level name, for a worker to check
    constant: str | None = None  # the hash of that name's value, if every process should agree on it

    @functools.cached_property
    def hash(self) -> str:
        return hash_json(self.content)


class CodePiece:
    """A function, class, variable or name that code can reach. Equal identities are one piece."""

    identity: Hashable

    def examine(self, reader: "CodeReader") -> Examined:
        raise NotImplementedError


class Library(CodePiece):
    """Something installed, which counts by its name alone."""

    def __init__(self, imported: Import) -> None:
        self.imported = imported
        # Libraries move things between private modules: `pathlib.Path` is `pathlib._local.Path` in Python 3.13.
        first, *others = imported.module.split(".")
        public = [first.lstrip("_"), *(name for name in others if not name.startswith("_"))]
        self.identity = ".".join([*public, *imported.attributes])
        # Below its packages Marin's modules are private, and moving a class between them must restart nobody's run.
        self._name = ".".join([*public[:2], *imported.attributes]) if first == "marin" else self.identity

    def examine(self, reader: "CodeReader") -> Examined:
        return Examined(["library", self._name])


@dataclass
class Fingerprint:
    hash: str
    examined: list[Examined]
    libraries: list[Import]

    @functools.cached_property
    def has_user_code(self) -> bool:
        """The user's functions, classes and variables are named after their module, unlike a step's `fn`."""
        return any("." in name and not name.startswith("config.") for name in self.names)

    @functools.cached_property
    def names(self) -> dict[str, str]:
        """A short hash for each function, class and constant, so that a plan can say which one changed."""
        return name_hashes(found.names for found in self.examined)


def name_hashes(groups: Iterable[dict[str, Any]]) -> dict[str, str]:
    contents: dict[str, set[str]] = {}
    for group in groups:
        for name, content in group.items():
            contents.setdefault(name, set()).add(hash_json(content))
    return {name: hash_json(sorted(hashes))[:12] for name, hashes in sorted(contents.items())}


class CodeReader:
    """Examines each file and piece once. Make one for each plan: it does not see later edits."""

    def __init__(self) -> None:
        self.locate = functools.cache(locate)
        self.read = functools.cache(read_source)
        # The piece is kept so that the object whose id is in its identity stays alive.
        self._examined: dict[Hashable, tuple[CodePiece, Examined | MarinError]] = {}
        self._fingerprints: dict[Hashable, Fingerprint] = {}

    def source_at(self, location: Location | None) -> Source | None:
        return self.read(location.file) if location and location.file else None

    def fingerprint(self, roots: Iterable[CodePiece], *, strict: bool = True) -> Fingerprint:
        """Unless `strict`, a piece that cannot be examined is passed over."""
        queue = list({root.identity: root for root in roots}.values())
        key = (strict, *(root.identity for root in queue))
        if key not in self._fingerprints:
            self._fingerprints[key] = self._walk(queue, strict)
        return self._fingerprints[key]

    def _walk(self, queue: list[CodePiece], strict: bool) -> Fingerprint:
        # Pieces are numbered as they are found, so the hash covers what refers to what, cycles included.
        numbers = {piece.identity: number for number, piece in enumerate(queue)}
        examined, shape = [], []
        for piece in queue:
            found = self._examine(piece)
            if isinstance(found, MarinError):
                if strict:
                    raise found
                continue
            for other in found.reaches:
                if other.identity not in numbers:
                    numbers[other.identity] = len(queue)
                    queue.append(other)
            examined.append(found)
            shape.append([found.hash, [numbers[other.identity] for other in found.reaches]])
        return Fingerprint(
            hash_json(shape), examined, [piece.imported for piece in queue if isinstance(piece, Library)]
        )

    def _examine(self, piece: CodePiece) -> Examined | MarinError:
        if piece.identity not in self._examined:
            result: Examined | MarinError
            try:
                result = piece.examine(self)
            except MarinError as error:
                result = error
            except RecursionError:
                result = MarinError("Its code holds an expression that is nested too deeply to read. Split it.")
            self._examined[piece.identity] = (piece, result)
        return self._examined[piece.identity][1]


def absolute(imported: Import, package: str | None) -> Import:
    try:
        return Import(importlib.util.resolve_name(imported.module, package), imported.attributes)
    except ImportError:  # the import itself will fail, and say why
        return Import(imported.module.lstrip("."), imported.attributes)
