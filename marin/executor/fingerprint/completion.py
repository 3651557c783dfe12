"""The code that a step depends on without naming it.

Following names finds most of a step's code. This adds the rest: whatever a computed name could find, and the set-up
that fills or alters what the step reads from a module that it imports as it runs. Most steps have none of either.
"""

import ast
import glob
import os
import re
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from marin.executor.config.hashing import canonical_json
from marin.executor.fingerprint.accounting import changed_in_this_process, read_state, watched_state
from marin.executor.fingerprint.effects import LIBRARY, Effects, Place, TopLevel
from marin.executor.fingerprint.graph import CodePiece, CodeReader, Counted, Examined, Fingerprint, Library, NameLookup
from marin.executor.fingerprint.live import Class, Members, Module, all_globals, value_reader
from marin.executor.fingerprint.lookups import (
    ANY_TEXT,
    imports_in,
    is_importer,
    lookups_in,
    modules_named,
    modules_spelled_with,
)
from marin.executor.fingerprint.modules import SourceFile, is_user_class, is_user_file
from marin.executor.fingerprint.static import SourceResolver, Statement, Written
from marin.executor.fingerprint.surroundings import surroundings
from marin.executor.fingerprint.syntax import ANY_NAME, Definition, Import, syntax_hash
from marin.executor.fingerprint.validation import checks_that_are_caught, set_up_that_seems_to_validate

_QUOTED_NAME = re.compile(r"""['"]([\w./:-]{1,200})(?=['"])""")


class Completion:
    """Makes complete fingerprints. Get it with `reader.shared(Completion)`."""

    def __init__(self, reader: CodeReader) -> None:
        self._reader = reader
        # Finished fingerprints that did not depend on the config, by the id of the one that they began as.
        self._settled: dict[int, Fingerprint] = {}

    def fingerprint(self, roots: list[CodePiece], config: Any, *, strict: bool = True) -> Fingerprint:
        """The complete fingerprint of the roots.

        `config` is the encoded config, whose strings the code may use as names.
        """
        plain = code = self._reader.fingerprint(roots, strict=strict)
        if id(plain) in self._settled:
            return self._settled[id(plain)]
        while True:
            search = _Search(self._reader, code, config)
            reached = {piece.identity for piece in (*code.pieces, *code.lookups)}
            if not (more := [piece for piece in search.missing() if piece.identity not in reached]):
                break
            roots = [*roots, *more]
            code = self._reader.fingerprint(roots, strict=strict)
        if search.words is None:
            self._settled[id(plain)] = code
        return code


class _Search:
    """One round of looking for what a fingerprint lacks."""

    def __init__(self, reader: CodeReader, code: Fingerprint, config: Any) -> None:
        self._reader, self._code, self._config = reader, code, config
        self._effects = reader.shared(Effects)
        self._counted = [each for found in code.examined for each in found.syntax]
        self._wants_subclasses = any(lookups_in(each.node).subclasses for each in self._counted)
        self.words: list[str] | None = None

    def missing(self) -> Iterator[CodePiece]:
        """The pieces that the step depends on without naming them. Some may be in the fingerprint already."""
        for counted in self._counted:
            yield from self._by_computed_name(counted)
            yield from set_up_that_seems_to_validate(self._effects, counted)
            yield from checks_that_are_caught(self._effects, counted)
        has_seen_importer = any(lookups_in(each.node).modules for each in self._counted)
        if not has_seen_importer and any(map(is_importer, self._code.libraries)):  # it goes under another name
            for module in modules_spelled_with(self._reader, self._words()):
                yield from SourceResolver(self._reader).resolve(Import(module))
        for piece in self._code.pieces:
            if isinstance(piece, Module):
                yield from self._unlisted_globals(piece.namespace)
            elif isinstance(piece, Class | Members) and self._wants_subclasses:
                yield from map(Class, filter(is_user_class, type.__subclasses__(piece.kind)))
        yield from self._behind_imports()
        yield from surroundings(self._reader, self._code, self._counted)

    def _words(self) -> list[str]:
        """The strings in the step's config, constants and code that could be the name of a module, global or file."""
        if self.words is None:
            texts = [canonical_json([self._config, [found.content for found in self._code.examined]])]
            nodes = (node for each in self._counted for node in ast.walk(each.node))
            texts += [repr(node.value) for node in nodes if isinstance(node, ast.Constant) and type(node.value) is str]
            self.words = sorted(set(_QUOTED_NAME.findall(" ".join(texts))))
        return self.words

    def _by_computed_name(self, counted: Counted) -> Iterator[CodePiece]:
        lookups, resolver = lookups_in(counted.node), SourceResolver(self._reader)
        is_script = counted.module == "__main__" and "__main__" in lookups.modules
        if (lookups.own_globals or is_script) and counted.namespace is not None:
            yield from all_globals(self._reader, counted.namespace)
            yield from self._unlisted_globals(counted.namespace)
        elif lookups.own_globals:
            yield from resolver.everything(counted.module)
        for pattern in () if is_script else lookups.modules:
            for module in self._modules_for(counted.module, pattern):
                yield from resolver.resolve(Import(module))
        for found in self._code.examined if lookups.homes else ():
            if found.definition and not found.constant:
                yield from resolver.resolve(Import(found.definition[0]))
        if lookups.files:
            sources = map(self._reader.read, self._files_named(counted.module))
            yield from (WholeFile(source) for source in sources if source and is_user_file(source.path))

    def _files_named(self, module: str) -> Iterator[str]:
        """The Python files that the step's strings name: in full, without their ending, or by their folder."""
        location = self._reader.locate(module)
        folders = [os.getcwd(), os.path.dirname(location.file or "") if location else ""]
        for path in (os.path.join(folder, word) for word in self._words() if word.strip("./") for folder in folders):
            yield from (path, f"{path}.py", *sorted(glob.glob(os.path.join(glob.escape(path), "*.py"))))

    def _modules_for(self, user: str, pattern: str) -> list[str]:
        """The user's modules that an import by a computed name could load.

        They are those that its pattern matches or, if that names no package, those that the step's strings can spell.
        """
        if ANY_TEXT not in pattern:
            return modules_named(self._reader, user, pattern)[pattern.lstrip(".").count(".") :][-1:]
        if pattern.partition(".")[0].strip(ANY_TEXT) or pattern.startswith("."):
            return modules_named(self._reader, user, pattern)
        return modules_spelled_with(self._reader, self._words())

    def _unlisted_globals(self, namespace: dict[str, Any]) -> Iterator[CodePiece]:
        """Of a module that counts whole: the globals that come from a star import, a function or another module."""
        source = self._reader.read(namespace.get("__file__") or "")
        if source is None:
            return
        stars = [sys.modules.get(star.module) for star in source.as_script.imports.get("*", ())]
        libraries = [vars(each) for each in stars if each and not SourceResolver(self._reader).follows(each.__name__)]
        for name in sorted(namespace):
            if not name.isidentifier() or name.startswith("__") or source.on_import.binds(name):
                continue
            # What a script makes while it launches, such as a start time, counts only if the step could ask for it.
            from_main_block = source.as_script.binds(name) and name not in self._words()
            if not from_main_block and not any(library.get(name) is namespace[name] for library in libraries):
                yield Current(namespace, name, source)

    def _behind_imports(self) -> Iterator[CodePiece]:
        """For the modules that the step imports as it runs: what importing them does, and what was done to them."""
        effects, lookups = self._effects, self._code.lookups
        asked = [(each.module, name) for each in self._counted for name in imports_in(ast.walk(each.node))]
        direct = [module for user, name in asked for module in modules_named(self._reader, user, name)]
        if not (direct or lookups):
            return
        for package in (
            lookup.module for lookup in lookups if lookup.name == ANY_NAME
        ):  # as in `getattr(package, name)`
            for module in (module for module in direct if module.startswith(package + ".")):
                yield from SourceResolver(self._reader).everything(module)
        wanted = (*direct, *(lookup.module for lookup in lookups))
        imported = effects.imported_with(module for module in wanted if module != "__main__")
        on_import = [each for module in imported for each in effects.of_importing(module)]
        yield from self._set_up(on_import)
        loaded = [lookup for lookup in lookups if lookup.module in sys.modules]
        from_outside = [each for each in effects.so_far if each.module not in imported] if loaded else []
        changed_on_import = {place for each in on_import for place in each.effect.changes}
        for lookup in loaded:
            places = {(lookup.source.path, lookup.name), (lookup.source.path, ANY_NAME)}
            changers = [each for each in from_outside if places & each.effect.changes]
            piece = AsLoaded(lookup, changers, bool(places & changed_on_import))
            if isinstance(found := self._reader.examine(piece), Examined) and found.content is not None:
                yield piece

    def _set_up(self, on_import: list[TopLevel]) -> Iterator[CodePiece]:
        """The statements that may change what the step reads, and those that decide whether these are run."""
        read = {(lookup.source.path, lookup.name) for lookup in self._code.lookups}
        for library in self._code.libraries:
            names = Library(library).identity.split(".")
            read |= {(LIBRARY, ".".join(names[: depth + 1])) for depth in range(len(names))}
        live = [found for piece, found in zip(self._code.pieces, self._code.examined, strict=True) if piece.is_live]
        held = {(found.definition[1].path, found.definition[2]) for found in live if found.definition}
        # What the modules that are certainly loaded have done is already in the values that were counted.
        certain = self._effects.imported_with(each.module for found in live for each in found.syntax)
        relevant = [each for each in on_import if self._affects(each, read if each.module in certain else read | held)]
        choosers = [each for each in on_import if not isinstance(each.statement, ast.Import | ast.ImportFrom)]
        if sources := {each.module for each in relevant}:
            imports = self._effects.imported_with
            relevant += [each for each in choosers if (sources - {each.module}) & {*imports(each.effect.imports)}]
        counted = {each.node for each in self._counted}
        for module, source, statement, _ in relevant:
            if statement not in counted and isinstance(statement, Definition):
                yield Written(module, source, statement.name, in_marin=False)
            elif statement not in counted:
                yield Statement(module, source, statement)

    def _affects(self, top_level: TopLevel, read: set[Place]) -> bool:
        effect, is_subclass = top_level.effect, isinstance(top_level.statement, ast.ClassDef)
        changes = effect.touches if is_subclass and self._wants_subclasses else effect.changes
        return any(
            (path, name) in read
            or (path, ANY_NAME) in read
            or (name == ANY_NAME and any(path == file for file, _ in read))
            for path, name in changes
        )


class WholeFile(CodePiece):
    """A file that a step may run by its path."""

    def __init__(self, source: SourceFile) -> None:
        self.source = source
        self.identity = ("file", os.path.realpath(source.path))

    def examine(self, reader: CodeReader) -> Examined:
        content = syntax_hash(self.source.tree)
        module = reader.module_of({"__file__": self.source.path})
        reaches = list(SourceResolver(reader).everything(module))  # for what it imports
        names = {f"{self.source.name}.py": content}
        return Examined(content, names, reaches, syntax=[Counted(module, self.source.tree)])


class Current(CodePiece):
    """A global that no statement of its module accounts for, by as much of its state as can be read."""

    is_live = True

    def __init__(self, namespace: dict[str, Any], name: str, source: SourceFile) -> None:
        self.namespace, self.name, self.source = namespace, name, source
        self.identity = ("current", id(namespace), name)

    def examine(self, reader: CodeReader) -> Examined:
        state = read_state(value_reader(reader), self.namespace.get(self.name))
        content = [self.name, state.hash]
        return Examined(content, {f"{self.source.name}.{self.name}": content}, state.reaches)


class AsLoaded(CodePiece):
    """A name that is read from source, in case its module is loaded and holds something else. If not, it is empty."""

    is_live = True

    def __init__(self, lookup: NameLookup, changers: list[TopLevel], changed_on_import: bool) -> None:
        """`changers` are the statements that may have changed it, outside the modules that the step imports."""
        self.lookup, self.changers, self.changed_on_import = lookup, changers, changed_on_import
        self.identity = ("as loaded", lookup.source.path, lookup.name, bool(changers), changed_on_import)

    def examine(self, reader: CodeReader) -> Examined:
        name, source = self.lookup.name, self.lookup.source
        namespace = getattr(sys.modules.get(self.lookup.module), "__dict__", {})
        if name not in namespace or name.startswith("__") or isinstance(value := namespace[name], ModuleType):
            return Examined(None)
        state = watched_state(value_reader(reader), value)
        if self.changers and state is None:
            return Examined(
                name, reaches=[Statement(each.module, each.source, each.statement) for each in self.changers]
            )
        differs = (
            self.changers
            or changed_in_this_process(namespace, name, source, state)
            or (self.lookup.module == "__main__" and not source.on_import.binds(name))
            or (not self.changed_on_import and _differs_from_literal(source, name, value))
        )
        return Current(namespace, name, source).examine(reader) if differs else Examined(None)


def _differs_from_literal(source: SourceFile, name: str, value: Any) -> bool:
    match source.on_import.statements.get(name):
        case [ast.Assign(targets=[ast.Name()], value=literal)] | [ast.AnnAssign(value=ast.expr() as literal)]:
            try:
                return bool(ast.literal_eval(literal) != value) and name not in source.on_import.imports
            except (ValueError, TypeError):
                return False
    return False
