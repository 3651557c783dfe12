"""Real text without a download: the manuals, docstrings and source code of the installed packages."""

import hashlib
import inspect
import itertools
import os
import re
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from marin.errors import MarinError

DOCUMENT_CHARACTERS = 2000
SHORTEST_DOCUMENT = 300
LARGEST_FILE = 1_000_000
_SKIPPED_FOLDERS = {"__pycache__", "site-packages", "test", "tests", "_vendor", "encodings", "licenses", "marin"}
_SKIPPED_NAMES = re.compile(r"licen[cs]e|notice|copying|authors|credits|_pb2|-info/.*txt", re.IGNORECASE)
_GENERATED = re.compile(r"(auto-?|automatically |code )generated|generated (by|from)|do not edit", re.IGNORECASE)
_DOCSTRING = re.compile(r'(?:\A|(?<=:\n))[ \t]*r?"""(.*?)"""[ \t]*\n', re.DOTALL)
_LEADING_COMMENTS = re.compile(r"\A(?:[ \t]*(?:#(?![a-z])|//).*\n|[ \t]*\n|/\*(?s:.*?)\*/)+")
_PACKAGE_HEADER = re.compile(r"\AMetadata-Version:.*?(?:\n\n|\Z)", re.DOTALL)
_MARKUP_LINE = re.compile(r"^[ \t]*(?:<|\[?!\[|\[[^\]]*\]: |\.\. (?:_|\||image::)|:(?:target|alt):).*\n", re.MULTILINE)
_LINK_TARGET = re.compile(r"(?<=\])\(http[^)\s]*\)| ?<http[^>\s]*>")


def _manual(text: str) -> str:
    return _LINK_TARGET.sub("", _MARKUP_LINE.sub("", _PACKAGE_HEADER.sub("", text)))


def _docstrings(text: str) -> str:
    found = (inspect.cleandoc(docstring) for docstring in _DOCSTRING.findall(_LEADING_COMMENTS.sub("", text)))
    return "\n\n".join(dict.fromkeys(docstring for docstring in found if len(docstring) > 80))


def _code(text: str) -> str:
    return _DOCSTRING.sub("", _LEADING_COMMENTS.sub("", text))


@dataclass(frozen=True)
class _Domain:
    endings: tuple[str, ...]
    extract: Callable[[str], str]
    documents_per_file: int  # so that a few long files do not stand for the domain


_MANUALS = ("METADATA", ".md", ".rst", ".txt", "ChangeLog", "pydoc_data/topics.py")
_DOMAINS = {
    "manuals": _Domain(_MANUALS, _manual, 400),
    "docstrings": _Domain((".py", ".pyi"), _docstrings, 60),
    "code": _Domain((".py",), _code, 8),
    "headers": _Domain((".h", ".hpp", ".c", ".cc", ".cpp", ".pyx", ".pxd", ".pxi"), _code, 40),
}


def installed_documents(domain: str, total_bytes: float) -> Iterator[bytes]:
    """Up to `total_bytes` of one domain. The same packages give the same documents wherever they are installed."""
    if domain not in _DOMAINS:
        raise MarinError(f"The installed text has no domain {domain!r}. It has: {', '.join(_DOMAINS)}.")
    kind = _DOMAINS[domain]
    # A small corpus takes less of each file, and stays varied.
    per_file = min(kind.documents_per_file, max(2, int(total_bytes / 30_000)))
    for file in _files_in_turn(kind.endings):
        if file.stat().st_size > LARGEST_FILE:
            continue
        text = file.read_text("utf-8", "replace")
        if domain != "manuals" and _GENERATED.search(text, 0, 1500):
            continue
        for document in itertools.islice(filter(_is_written, _cut(kind.extract(text))), per_file):
            encoded = document.encode()
            yield encoded
            total_bytes -= len(encoded)
            if total_bytes <= 0:
                return


def _files_in_turn(endings: tuple[str, ...]) -> Iterator[Path]:
    """One file of each package in turn, so that the largest packages do not crowd out the rest."""
    packages = defaultdict(list)
    for kind, root in {"stdlib": sysconfig.get_path("stdlib"), "packages": sysconfig.get_path("purelib")}.items():
        for folder, subfolders, names in os.walk(root):
            subfolders[:] = [name for name in subfolders if name not in _SKIPPED_FOLDERS and name[:6] != "marin-"]
            for relative in (os.path.join(folder, name)[len(root) + 1 :] for name in names):
                if relative.endswith(endings) and not _SKIPPED_NAMES.search(relative):
                    order = hashlib.sha256(os.fsencode(relative)).digest()
                    packages[kind, os.path.dirname(relative).partition("/")[0]].append((order, root, relative))
    for turn in itertools.zip_longest(*map(sorted, packages.values())):
        yield from (Path(root, relative) for _, root, relative in sorted(filter(None, turn)))


def _cut(text: str) -> Iterator[str]:
    """Documents of a few kilobytes, cut at blank lines where there are any."""
    while text := text.lstrip("\n"):
        window = (DOCUMENT_CHARACTERS, 2 * DOCUMENT_CHARACTERS)
        ends = (text.find("\n\n", *window), text.find("\n", *window), window[1])
        end = next(end for end in ends if end > 0)
        yield text[:end].rstrip()
        text = text[end:]


def _is_written(document: str) -> bool:
    """Tell what a person wrote from tables of numbers, minified code and stubs."""
    data = document.encode()
    digits = len(data) - len(data.translate(None, b"0123456789"))
    return len(data) >= SHORTEST_DOCUMENT and digits < 0.08 * len(data) and data.count(b" ") > 0.05 * len(data)
