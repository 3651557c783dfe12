"""Keeps the paths of the machine that ran or published a store off its published pages.

An absolute path becomes `…/` and its last name, which still says what was read.
"""

import functools
import os
import re
from typing import Any

from markupsafe import escape

from data_browser.store import ConfinedStore
from marin.executor import Launch
from marin.executor.planning.keys import without_secrets
from marin.executor.store.storage import is_local

# A path starts a word, or follows a quotation mark, a bracket, a tag, an entity, an escaped line break or a flag.
_OPENS = r"""(?:(?<![^\s"'`(\[{=,:;|>])|(?<=\\[nt])|(?<=\s-\w))"""
_NAME = r"""(?:[^\s"'`<>()\[\],:;|&/\\]|&amp;)+"""
_VERBATIM = r'<pre class="sample".*?</pre>|data:[\w/+.-]+;base64,[\w+/=]+'  # documents, and images
_WHOLE_PATH = re.compile(r"(?:(?:file|local)://|~[\w.-]*)?/[^\n]*/[^\n]+|~[\w.-]*/[^\n]+")
_HOME = re.compile(r"(?:\w+://)?(?:/[^/]+)*/(?:home|Users|users)/[^/]+")


def publishable(tree: Any, store: ConfinedStore) -> Any:
    """An encoded config without credentials and paths.

    Call it before values are cut or compared: in a page, half of a path can no longer be recognised.
    """

    def cleaned(value: Any) -> Any:
        if isinstance(value, dict):
            keys = [cleaned(key) for key in value]
            if len(set(keys)) < len(keys):  # paths that differ only in their folders
                keys = [f"{key} ({number})" for number, key in enumerate(keys, 1)]
            return dict(zip(keys, map(cleaned, value.values()), strict=True))
        if isinstance(value, list):
            return [cleaned(item) for item in value]
        if not isinstance(value, str) or "/" not in value:
            return value
        is_one_path = _WHOLE_PATH.fullmatch(value) and not re.search(r"[\s,:][/~]", value.partition("://")[2] or value)
        return _shortened(value) if is_one_path else without_machine_paths(value, store)

    return cleaned(without_secrets(tree, ""))


def without_machine_paths(text: str, store: ConfinedStore) -> str:
    """A page, or any other text, with its absolute paths shortened. Sample documents stay as they are."""
    return _paths(store).sub(lambda found: _shortened(found["path"]) if found["path"] else found[0], text)


def _shortened(path: str) -> str:
    path = path.rstrip("/")
    is_home = _HOME.fullmatch(path) or path == os.path.expanduser("~")  # whose last name is a person's
    return "~" if is_home else f"\u2026/{path.rpartition('/')[2]}"


@functools.lru_cache(maxsize=1)
def _paths(store: ConfinedStore) -> re.Pattern[str]:
    """Finds paths in running text. One with spaces or brackets is only known by its quotes, or by the records."""
    folders = {os.path.expanduser("~"), store.prefix}
    for launch in store.newest_launches():
        if isinstance(launch, Launch):
            sources = (source for step in launch.steps.values() for source in step["sources"])
            folders.update(os.path.dirname(path) for path in (launch.script, *sources))
    odd = set()
    for folder in folders:
        while is_local(folder) and folder.startswith("/") and not re.fullmatch(f"(?:/{_NAME})*/*", folder):
            odd |= {folder, str(escape(folder))}
            folder = os.path.dirname(folder)
    known = "".join(rf"{re.escape(folder)}(?![\w-])|" for folder in sorted(odd, key=len, reverse=True))
    quoted = "|".join(rf"(?<={mark})/{_NAME}(?:[/ ]{_NAME})+(?={mark})" for mark in ("'", '"', "&#39;", "&#34;"))
    start = rf"(?:file://|local://)?(?:{known}(?:~[\w.-]*|/{_NAME})(?=/{_NAME}))"
    return re.compile(rf"{_VERBATIM}|(?P<path>{quoted}|{_OPENS}{start}(?:/{_NAME})*)", re.DOTALL)
