"""What a file's name says: whether the file is read at all, and the format and compression to expect.

A plan asks these questions too, so this module imports no reader.
"""

import itertools
import os
import re
from typing import TYPE_CHECKING, Any

from marin.errors import MarinError
from marin.executor.planning.file_names import NameRule

if TYPE_CHECKING:
    from upath import UPath

FORMATS = ("json", "parquet", "csv", "text")
TASK_FORMATS = ("json", "parquet")
_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".json"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
}
_COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bzip2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
_LITTER = re.compile(r"(^|/)(\.|__MACOSX|_SUCCESS|_metadata|_common_metadata)")
# What a published data set has beside its data: the card, the licence, the hub's metadata, a loading script, figures.
_PAPERWORK = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog|contributing|datasheet|data(set)?_?card|(md5|sha\d+)sums)"
    r"(([._-][\w.-]{1,12})?\.(md|rst|txt))?|(dataset_infos?|dataset_dict|croissant)\.json"
    r"|.*\.(py|cff|bib|md5|sha256|png|jpe?g|gif|svg)",
    re.IGNORECASE,
)
_CARD = re.compile(
    rb"(\xef\xbb\xbf)?---\s*\n(?!---)((?!---).*\n)*?"
    rb"(license|language|tags|configs|dataset_info|pretty_name|\w+_categories|annotations_creators|viewer):"
)


def compression_of(name: str) -> str | None:
    return _COMPRESSIONS.get(os.path.splitext(name.lower())[1])


def ending_of(name: str) -> str:
    """In lower case, and without that of a compression: `.tsv` for `a.TSV.gz`."""
    stem, ending = os.path.splitext(name.lower())
    return os.path.splitext(stem)[1] if ending in _COMPRESSIONS else ending


def format_of(name: str) -> str | None:
    return _FORMATS.get(ending_of(name))


def unknown_format(name: str) -> MarinError:
    return MarinError(
        f"Cannot tell the format of {name}: it holds neither JSON nor Parquet, and the known endings are "
        f"{', '.join(_FORMATS)}. Set the source's `format` to json, parquet, csv or text, or leave the file out with "
        "a pattern such as *.jsonl."
    )


def data_files(files: list["UPath"], file_format: str | None) -> tuple[list["UPath"], list["UPath"]]:
    """The files of a source that hold its data, and the paperwork that is left out. Litter is in neither."""
    by_name = {"/".join(file.parts): file for file in files}
    names = _without_litter(list(by_name))
    paperwork = paperwork_in(names, file_format)
    # Beside text files, only its front matter tells the hub's card from a document.
    top = min(name.count("/") for name in names) if names else 0
    for name in (name for name in names if name.endswith("/README.md") and name.count("/") == top):
        if not paperwork and _is_card(by_name[name]):
            beside = {other for other in names if other.count("/") == top and _is_paperwork(other)}
            paperwork = beside if len(beside) < len(names) else {name} if len(names) > 1 else set()
    return [by_name[name] for name in names if name not in paperwork], [by_name[name] for name in sorted(paperwork)]


def _is_card(file: "UPath") -> bool:
    with file.open("rb") as stream:
        return _CARD.match(stream.read(1 << 16)) is not None


def _without_litter(names: list[str]) -> list[str]:
    """Leaves out what git, Jupyter, Spark, the hub's client and file managers put in a folder.

    The folders that hold all of the files are not judged, so a source may lie in `.cache/`.
    """
    if not any(map(_LITTER.search, names)):
        return names
    levels = zip(*(name.split("/")[:-1] for name in names), strict=False)
    shared = len(list(itertools.takewhile(lambda folders: len(set(folders)) == 1, levels)))
    return [name for name in names if not _LITTER.search(name.split("/", shared)[-1])] or names


def _is_paperwork(name: str) -> bool:
    return _PAPERWORK.fullmatch(name.rpartition("/")[2]) is not None


def paperwork_in(names: list[str], file_format: str | None) -> set[str]:
    """The names that are no data, beside files of records. Among text files, a README may well be a document."""
    found = set(filter(_is_paperwork, names))
    others = (file_format or format_of(name) or compression_of(name) for name in names if name not in found)
    return found if found and any(kind not in (None, "text") for kind in others) else set()


def _wanted(config: Any, names: list[str]) -> list[str]:
    names = _without_litter(names)
    paperwork = paperwork_in(names, config.format)
    return [name for name in names if name not in paperwork]


def _decoding(config: Any, name: str) -> str:
    file_format = config.format or format_of(name)
    return f"{file_format} {compression_of(name)}{' with tabs' * (file_format == 'csv' and ending_of(name) == '.tsv')}"


# For a step function that reads its inputs' files by these rules, and whose config has a `format`.
reads_by_name = NameRule(_wanted, _decoding)
