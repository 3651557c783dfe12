"""The user's modules as they were when the plan was made.

Workers import them from this snapshot. So they need no shared disk, and an edit during a launch cannot put other code
behind a key. The script itself travels inside each pickled step.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib.machinery
import importlib.util
import linecache
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType

from marin.executor.fingerprint.loaded import Loaded, record_loaded
from marin.executor.fingerprint.modules import (
    Location,
    is_user_file,
    is_user_source,
    loaded_user_modules,
    locate,
    read_source,
    source_from,
)


@dataclass(frozen=True)
class _Module:
    path: str | None  # None for a package without an `__init__.py`
    source: bytes
    locations: tuple[str, ...] | None  # of a package's modules


class Snapshot:
    """A copy of the user's modules, and the `importlib` finder and loader that serve it."""

    def __init__(self, roots: Iterable[str]) -> None:
        """Takes the user's modules among `roots`, and all that they import, inside functions too."""
        self.id = os.urandom(8).hex()
        self._search_path = [path for path in map(os.path.abspath, sys.path) if is_user_file(path)]
        self._modules: dict[str, _Module] = {}
        pending, seen = list(roots), set()
        while pending:
            name = pending.pop()
            if name not in seen:
                seen.add(name)
                pending += self._take(name)

    def _take(self, name: str) -> Iterator[str]:
        """Add one module if it is the user's. Yields the names that it may import."""
        path, folders = _locate(name)
        if path is None or not is_user_source(path):
            return
        with open(path, "rb") as file:
            source = file.read()
        if name != "__main__":
            self._modules[name] = _Module(path, source, folders or None)
        package = name
        while package := package.rpartition(".")[0]:
            parent = _locate(package)
            if parent.file is None:
                self._modules[package] = _Module(None, b"", parent.folders)
            yield package
        own_package = name if folders else getattr(sys.modules.get(name), "__package__", None)
        yield from _imports(source, own_package or name.rpartition(".")[0])

    def install(self) -> None:
        """In a worker: import the user's modules from this snapshot, and not an earlier launch's."""
        for earlier in [finder for finder in sys.meta_path if isinstance(finder, Snapshot)]:
            sys.meta_path.remove(earlier)
            for name in earlier._modules:
                sys.modules.pop(name, None)
        sys.meta_path.insert(0, self)
        # For modules that are imported by a computed name, where there is a shared disk.
        sys.path += [path for path in self._search_path if path not in sys.path]

    @contextlib.contextmanager
    def serving_new_imports(self) -> Iterator[None]:
        """In the driver: serve the modules that inline steps import inside their functions from this snapshot."""
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        module = self._modules.get(name)
        if module is None:
            return None
        spec = importlib.machinery.ModuleSpec(name, self, origin=module.path)  # type: ignore[arg-type]
        spec.has_location = module.path is not None
        spec.submodule_search_locations = None if module.locations is None else list(module.locations)
        return spec

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> None:
        return None

    def exec_module(self, target: ModuleType) -> None:
        module = self._modules[target.__name__]
        if module.path:
            # Tracebacks then show these lines, whatever the disk holds.
            lines = importlib.util.decode_source(module.source).splitlines(keepends=True)
            linecache.cache[module.path] = (len(module.source), None, lines, module.path)
            exec(compile(module.source, module.path, "exec", dont_inherit=True), target.__dict__)


def current_snapshot() -> Snapshot | None:
    return next((finder for finder in sys.meta_path if isinstance(finder, Snapshot)), None)


def installed_snapshot() -> str | None:
    return snapshot.id if (snapshot := current_snapshot()) else None


def loaded_code() -> Loaded:
    """For an attempt's record: the user's modules in this process, as the snapshot or the disk has them."""
    return _loaded_code(current_snapshot(), tuple(sys.modules))


@functools.lru_cache(maxsize=1)  # most steps load nothing new
def _loaded_code(snapshot: Snapshot | None, names: tuple[str, ...]) -> Loaded:
    shipped = snapshot._modules if snapshot else {}
    sources = {name: read_source(str(sys.modules[name].__file__)) for name in set(loaded_user_modules()) - set(shipped)}
    for name, module in shipped.items():
        if module.path and name in names:
            sources[name] = source_from(module.path, module.source)
    return record_loaded({name: source for name, source in sources.items() if source})


def _locate(name: str) -> Location:
    return locate(name) or Location(None, ())


@functools.lru_cache(maxsize=1024)  # a notebook launches many times
def _imports(source: bytes, package: str) -> tuple[str, ...]:
    return tuple(_parse_imports(source, package))


def _parse_imports(source: bytes, package: str) -> Iterator[str]:
    with contextlib.suppress(SyntaxError, ValueError):  # the step that imports it will say so
        for statement in ast.walk(ast.parse(source)):
            if isinstance(statement, ast.Import):
                yield from (alias.name for alias in statement.names)
            elif isinstance(statement, ast.ImportFrom):
                with contextlib.suppress(ImportError):
                    base = importlib.util.resolve_name("." * statement.level + (statement.module or ""), package)
                    yield base
                    yield from (f"{base}.{alias.name}" for alias in statement.names)
