"""What code uses as it runs that is neither code nor a value: a seed, a data file, a docstring, an annotation."""

import ast
import functools
import itertools
import os
import re
import sys
from collections.abc import Iterator

from marin.executor.fingerprint.effects import LIBRARY, Effects, running_lines
from marin.executor.fingerprint.graph import CodePiece, CodeReader, Counted, Examined, Fingerprint, Library
from marin.executor.fingerprint.live import Class, Members, examine_statements
from marin.executor.fingerprint.modules import SourceFile
from marin.executor.fingerprint.syntax import Definition, called_name, syntax_hash
from marin.executor.fingerprint.touches import words
from marin.executor.store.storage import checksum

_SHARED_GENERATOR = re.compile(r"((?:numpy\.)?random)\.(?!default_rng$)([a-z_]+)")
_READ_FILES = frozenset({"from_file", "load", "loadtxt", "open", "read_bytes", "read_csv", "read_json", "read_text"})
_MAX_FILE_BYTES = 64 * 2**20  # a larger file counts by its size, so that it does not slow every plan


def surroundings(reader: CodeReader, code: Fingerprint, counted: list[Counted]) -> Iterator[CodePiece]:
    yield from _seeds(reader, code)
    for each in counted:
        if each.namespace is None and not isinstance(each.node, Definition):
            yield from _data_files(reader, each)
    for kind in sorted({kind for each in counted for kind in _remarks_read_by(each.node)}):
        classes = (piece.kind for piece in code.pieces if isinstance(piece, Class | Members))
        nodes = [*(each.node for each in counted), *(node for each in classes for node in _statements_of(reader, each))]
        yield from (Remarks(node, kind) for node in nodes if isinstance(node, Definition))


def _seeds(reader: CodeReader, code: Fingerprint) -> Iterator[CodePiece]:
    """For a step that draws from Python's or NumPy's shared generator, and does not seed it: the lines that did."""
    used = [found.groups() for each in code.libraries if (found := _SHARED_GENERATOR.fullmatch(Library(each).identity))]
    generators = {(LIBRARY, owner) for owner, _ in used if (owner, "seed") not in used}
    for _, source, statement, effect in reader.shared(Effects).so_far if generators else ():
        # The statement that launches the steps does much else, so only its calls with "seed" in their name count.
        is_launch = running_lines().get(source.path, 0) in range(statement.lineno, (statement.end_lineno or 0) + 1)
        for module, ran in effect.runs if effect.changes & generators else ():
            for line in (node for node in ast.walk(ran) if isinstance(node, ast.Expr) and module in sys.modules):
                is_seed = isinstance(line.value, ast.Call) and "seed" in called_name(line.value)
                if is_seed or (line is statement and not is_launch):
                    yield Seed(module, line)


class Seed(CodePiece):
    """A line that has seeded a shared generator."""

    def __init__(self, module: str, line: ast.stmt) -> None:
        self.module, self.line = module, line
        self.identity = ("seed", line)

    def examine(self, reader: CodeReader) -> Examined:
        return examine_statements(reader, vars(sys.modules[self.module]), "<seed>", [self.line])


def _data_files(reader: CodeReader, counted: Counted) -> Iterator[CodePiece]:
    """The files that a top-level statement reads, in a module that is not imported until the step runs."""
    effects = reader.shared(Effects).of_importing(counted.module)
    runs = (run for each in effects if each.statement is counted.node for run in each.effect.runs)
    readers = [(module, code) for module, code in runs if any(map(_reads_a_file, ast.walk(code)))]
    for module, code in [(counted.module, counted.node), *readers] if readers else ():
        if source := reader.source_at(reader.locate(module)):
            strings, folders = _strings_behind(source, code, ()), (os.path.dirname(source.path), "")
            for start, depth in itertools.product(range(len(strings)), range(1, 5)):
                paths = (os.path.join(folder, *strings[start : start + depth]) for folder in folders)
                yield from map(DataFile, itertools.islice(filter(os.path.isfile, paths), 1))


def _reads_a_file(node: ast.AST) -> bool:
    if not (isinstance(node, ast.Call) and called_name(node) in _READ_FILES):
        return False
    return not any(isinstance(each, ast.Constant) and each.value in ("w", "wb", "a", "ab") for each in ast.walk(node))


def _strings_behind(source: SourceFile, node: ast.AST, above: tuple[ast.AST, ...]) -> list[str]:
    """The strings that may make up a path, in the order in which they are written, with those behind each name."""
    if isinstance(node, ast.Constant):
        return [node.value] if isinstance(node.value, str) and re.fullmatch(r"[\w.][\w./ -]*", node.value) else []
    parts = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
        parts = [
            each
            for each in source.on_import.statements.get(node.id, ())
            if isinstance(each, ast.Assign | ast.AnnAssign)
        ]
    return [text for each in parts if each not in above for text in _strings_behind(source, each, (*above, node))][:64]


class DataFile(CodePiece):
    def __init__(self, path: str) -> None:
        self.path = os.path.realpath(path)
        self.identity = ("data file", self.path)

    def examine(self, reader: CodeReader) -> Examined:
        size = os.path.getsize(self.path)
        content = [size, checksum(self.path) if size <= _MAX_FILE_BYTES and os.access(self.path, os.R_OK) else None]
        return Examined(content, {os.path.basename(self.path): content})


@functools.lru_cache(maxsize=4096)
def _remarks_read_by(code: ast.AST) -> list[str]:
    nodes = list(ast.walk(code))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    # A decorator that copies `__doc__` to its wrapper does nothing with it.
    read = {node.attr for node in attributes} - {node.attr for node in attributes if type(node.ctx) is not ast.Load}
    used = words(nodes)
    annotations = "__annotations__" in read or not used.isdisjoint({"get_annotations", "get_type_hints"})
    annotations = annotations or ("fields" in used and "type" in read) or ("signature" in used and "annotation" in read)
    return ["docstrings"] * ("__doc__" in read or "getdoc" in used) + ["annotations"] * annotations


def _statements_of(reader: CodeReader, kind: type) -> list[ast.ClassDef]:
    source = reader.read(getattr(sys.modules.get(kind.__module__), "__file__", None) or "")
    return source.classes.get(kind.__name__, []) if source else []


class Remarks(CodePiece):
    """The docstrings or the annotations in a function or class, for a step whose code reads such things."""

    def __init__(self, definition: Definition, kind: str) -> None:
        self.definition, self.kind = definition, kind
        self.identity = (kind, definition)

    def examine(self, reader: CodeReader) -> Examined:
        nodes = list(ast.walk(self.definition))
        if self.kind == "docstrings":
            content = [ast.get_docstring(node) for node in nodes if isinstance(node, Definition)]
        else:
            annotations = (getattr(node, "annotation", None) or getattr(node, "returns", None) for node in nodes)
            content = [syntax_hash(each) for each in annotations if each]
        return Examined(content, {f"the {self.kind} of {self.definition.name}": content})
