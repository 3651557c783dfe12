"""Code as a graph of pieces, and the walk that turns what a step reaches into one fingerprint."""

import ast
import functools
import importlib.util
import sys
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from marin.errors import MarinError
from marin.executor.config.hashing import hash_json
from marin.executor.fingerprint.modules import Location, OutdatedError, SourceFile, locate, read_source
from marin.executor.fingerprint.syntax import Chain, Import


class Counted(NamedTuple):
    """Syntax that a piece has counted, with the module whose names it uses."""

    module: str
    node: ast.AST
    namespace: dict[str, Any] | None = None  # that module's globals, unless it is read from source


@dataclass
class Examined:
    """What one piece adds to a fingerprint."""

    content: Any  # JSON; never a module's name, so that a script and its import agree
    names: dict[str, Any] = field(default_factory=dict)  # the same content, split by the names that plans show
    reaches: list["CodePiece"] = field(default_factory=list)
    definition: tuple[str, SourceFile, str] | None = None  # module, source and top-level name, for a worker to check
    constant: str | None = None  # the hash of that name's value, if every process should agree on it
    syntax: list[Counted] = field(default_factory=list)
    unkeyed: dict[str, str] = field(default_factory=dict)  # by name, a hash of state that only the backstop watches

    @functools.cached_property
    def hash(self) -> str:
        return hash_json(self.content)


class CodePiece:
    """A function, class, variable or name that code can reach. Equal identities are one piece."""

    identity: Hashable
    is_live = False  # whether it is an object in this process, which a running step could change

    def examine(self, reader: "CodeReader") -> Examined:
        raise NotImplementedError


class Library(CodePiece):
    """Something installed, which counts by its name alone."""

    identity: str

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


class NameLookup(CodePiece):
    """Marks that a top-level name was looked for in a source file. It adds nothing to the hash."""

    def __init__(self, module: str, source: SourceFile, chain: Chain) -> None:
        self.module, self.source, self.name, self.rest = module, source, chain[0], chain[1:]
        self.identity = ("lookup", module, self.name)


@dataclass
class Fingerprint:
    hash: str
    pieces: list[CodePiece]
    examined: list[Examined]  # of each piece
    lookups: list[NameLookup]

    @property
    def libraries(self) -> list[Import]:
        return [piece.imported for piece in self.pieces if isinstance(piece, Library)]

    @functools.cached_property
    def unkeyed(self) -> dict[str, str]:
        return name_hashes(found.unkeyed for found in self.examined)

    @functools.cached_property
    def has_user_code(self) -> bool:
        """Whether any of the code is the user's. Their definitions have dotted names, unlike a step's `fn`."""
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


# For each piece that an inline step has changed: the piece, its signature since, and how it was examined before.
_excused: dict[Hashable, tuple[CodePiece, Any, Examined]] = {}


class CodeReader:
    """Examines each file and piece once. Make one for each plan: it does not see later edits."""

    def __init__(self) -> None:
        self.read = functools.cache(read_source)
        self.unlisted_modules: dict[str, Location] = {}  # the user's files that were run without being imported
        self.rewinders: dict[int, Callable[[], None]] = {}  # for the random generators that the steps hold
        self._locate = functools.cache(locate)
        # The piece is kept so that the object whose id is in its identity stays alive.
        self._examined: dict[Hashable, tuple[CodePiece, Examined | MarinError]] = {}
        self._fingerprints: dict[Hashable, Fingerprint] = {}
        self._shared: dict[Callable, Any] = {}

    def shared[T](self, make: Callable[["CodeReader"], T]) -> T:
        """This plan's one instance of a class that works with the reader."""
        if make not in self._shared:
            self._shared[make] = make(self)
        return self._shared[make]

    def locate(self, module: str) -> Location | None:
        return self.unlisted_modules.get(module) or self._locate(module)

    def source_at(self, location: Location | None) -> SourceFile | None:
        return self.read(location.file) if location and location.file else None

    def module_of(self, namespace: dict[str, Any]) -> str:
        """A name under which `locate` finds the file that has these globals."""
        name, file = namespace.get("__name__") or "", namespace.get("__file__")
        if not file or (name in sys.modules and getattr(sys.modules[name], "__file__", None) == file):
            return name
        name = f"<{hash_json(file)}>"
        self.unlisted_modules[name] = Location(file, ())
        return name

    def fingerprint(self, roots: Iterable[CodePiece], *, strict: bool = True) -> Fingerprint:
        """The fingerprint of all that the roots reach by name.

        Unless `strict`, a piece that cannot be examined is skipped.
        """
        unique = list({root.identity: root for root in roots}.values())
        key = (strict, *(root.identity for root in unique))
        if key not in self._fingerprints:
            self._fingerprints[key] = self._walk(unique, strict)
        return self._fingerprints[key]

    def _walk(self, roots: list[CodePiece], strict: bool) -> Fingerprint:
        queue: list[CodePiece] = []
        numbers: dict[Hashable, int] = {}
        lookups: dict[Hashable, NameLookup] = {}

        def number(pieces: list[CodePiece]) -> list[int]:
            """A piece's number in the order of discovery.

            The hash refers to pieces by these, which also covers cycles.
            """
            for piece in pieces:
                if isinstance(piece, NameLookup):
                    lookups[piece.identity] = piece
                elif piece.identity not in numbers:
                    numbers[piece.identity] = len(queue)
                    queue.append(piece)
            return [numbers[piece.identity] for piece in pieces if not isinstance(piece, NameLookup)]

        number(roots)
        pieces, examined, shape = [], [], []
        for piece in queue:
            found = self.examine(piece)
            if isinstance(found, Examined):
                pieces.append(piece)
                examined.append(found)
                shape.append([found.hash, number(found.reaches)])
            elif strict:
                raise found
        return Fingerprint(hash_json(shape), pieces, examined, list(lookups.values()))

    def examine(self, piece: CodePiece) -> Examined | MarinError:
        if piece.identity not in self._examined:
            found = self._examine_as_it_is(piece)
            if piece.identity in _excused and _excused[piece.identity][1] == _signature(found):
                found = _excused[piece.identity][2]
            self._examined[piece.identity] = (piece, found)
        return self._examined[piece.identity][1]

    def _examine_as_it_is(self, piece: CodePiece) -> Examined | MarinError:
        try:
            return piece.examine(self)
        except MarinError as error:
            return error
        except RecursionError:
            return MarinError("Its code holds an expression that is nested too deeply to read. Split it.")

    def rewind_generators(self) -> None:
        """Call this after a step has run in this process, so that the next one draws what its key describes."""
        for rewind in self.rewinders.values():
            rewind()

    def excuse_changes(self) -> None:
        """Call this after steps have run in this process, so that filling a cache does not change a step's own key.

        Later plans take whatever the steps changed as it was before, for as long as nothing else changes it.
        """
        again = CodeReader()
        for piece, before in self._examined.values():
            if piece.is_live and isinstance(before, Examined):
                after = again._examine_as_it_is(piece)
                if not isinstance(after, OutdatedError) and _signature(after) != _signature(before):
                    _excused[piece.identity] = piece, _signature(after), before


def _signature(found: Examined | MarinError) -> Any:
    if isinstance(found, MarinError):
        return str(found)
    file = found.definition and found.definition[1].content_hash
    return found.hash, [piece.identity for piece in found.reaches], found.unkeyed, file


def absolute(imported: Import, package: str | None) -> Import:
    try:
        return Import(importlib.util.resolve_name(imported.module, package), imported.attributes)
    except ImportError:  # the import itself will fail, and say why
        return Import(imported.module.lstrip("."), imported.attributes)
