"""The backstop behind the fingerprint: which of the user's modules an attempt really had loaded, and their state since.

A fingerprint predicts what a step will use. If the prediction is wrong, a key hits although the code has changed, and
this record is how a plan can still say so.
"""

import ast
import functools
from collections.abc import Mapping, Sequence

from marin.errors import MarinError
from marin.executor.config.hashing import hash_json
from marin.executor.fingerprint.graph import CodeReader
from marin.executor.fingerprint.modules import SourceFile, is_user_file
from marin.executor.fingerprint.static import is_marin
from marin.executor.fingerprint.syntax import syntax_hash

type Loaded = Mapping[str, Sequence[str]]  # a module's name -> its path, a hash of its text, and one of its code


def record_loaded(sources: Mapping[str, SourceFile]) -> Loaded:
    return {
        module: [source.path, source.content_hash, _code_hash(source, is_script=module == "__main__")]
        for module, source in sources.items()
    }


def changed_modules(reader: CodeReader, loaded: Loaded) -> list[str]:
    """The recorded modules whose code differs today, comments and layout aside.

    One that cannot be found is left out, since it may just have moved.
    """
    changed = []
    for module, (path, text_hash, code_hash) in loaded.items():
        location = reader.locate(module) if module != "__main__" else None
        source = reader.read(location.file if location and location.file and is_user_file(location.file) else path)
        if source and source.content_hash != text_hash and _code_hash(source, module == "__main__") != code_hash:
            changed.append(source.name)
    return changed


@functools.lru_cache(maxsize=1024)
def _code_hash(source: SourceFile, is_script: bool) -> str:
    try:
        return (hash_json(_settings_of_imports(source)) if is_script else syntax_hash(source.tree))[:16]
    except (MarinError, RecursionError):  # such as a file in the middle of an edit
        return source.content_hash


def _settings_of_imports(source: SourceFile) -> list[str]:
    """What a script does to the modules that it imports, such as `random.seed(0)`.

    The rest of the script is not watched, since it changes with every experiment.
    """
    imports = source.as_script.imports
    foreign = {name for name in imports if not any(is_marin(each.module) for each in imports[name])}
    found = []
    for statement in source.script_body:
        match statement:
            case ast.Expr(value=ast.Call(func=target)) | ast.Assign(targets=[target]) | ast.AugAssign(target=target):
                while isinstance(target, ast.Attribute | ast.Subscript):
                    target = target.value
                if isinstance(target, ast.Name) and target.id in foreign:
                    found.append(syntax_hash(statement))
    return found
