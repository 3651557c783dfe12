"""A folder or file of the store, or two of them side by side."""

import contextlib
import re
from pathlib import PurePosixPath
from typing import Any

from data_browser.store import UNREADABLE, ConfinedStore, NotFound, addressable, why_unreadable
from data_browser.viewers.cells import cell_of
from data_browser.viewers.checkpoints import MANIFEST, view_checkpoint
from data_browser.viewers.paging import PageWindow, take_page
from data_browser.viewers.rows import view_file
from data_browser.views.corpus.links import documents_link
from data_browser.views.corpus.source import documents_table
from data_browser.visit import Shown, Visit
from marin import MarinError
from marin.executor import Attempt
from marin.executor.store.storage import FileInfo, to_path

IMAGES = {
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".gif": "image/gif",
    ".webp": "image/webp",
    ".svg": "image/svg+xml",
}
PAGES = {".html": "text/html; charset=utf-8", ".htm": "text/html; charset=utf-8"}
NAMES = 200
_IN_ENTRY = re.compile(
    r"(?P<name>.+?)/(?P<key>[0-9a-f]{32})(?:/(?:(?P<number>\d{1,9})(?:\.parts|\.logs)?(?=/|$))?.*)?", re.S
)
_SIDES = ("", "right_")


def suffix_of(path: str) -> str:
    return PurePosixPath(path).suffix.lower()


def stored_file(store: ConfinedStore, path: str) -> tuple[str, FileInfo] | None:
    """A file's URL and size, or None unless it lies in a step's folder.

    So if the store is somebody's home folder, their other files are not served.
    """
    url = store.url_of(path)
    info = store.storage.info(url) if _IN_ENTRY.fullmatch(path) else None
    return (url, info) if info else None


def files(visit: Visit) -> Shown:
    sides = _SIDES if visit.text("right_path") or visit.text("split") else _SIDES[:1]
    panes = [_pane(visit, side, alone=len(sides) == 1) for side in sides]
    # A search on a folder of documents is a search of them, in all their shards.
    is_search = len(panes) == 1 and panes[0]["kind"] == "folder" and visit.text("q").strip()
    table = documents_table(visit, panes[0]["result"]) if is_search and panes[0]["result"] else None
    return {"panes": panes, "table": table, "live": bool(table and table["live"])}


def _pane(visit: Visit, side: str, *, alone: bool) -> Shown:
    """One side of the page. In the address, both use `q`, and each has the other parameters for itself."""
    path = visit.text(f"{side}path")
    whole, encoding = bool(visit.text(f"{side}whole")), visit.text(f"{side}encoding")
    window = PageWindow(visit.number(f"{side}start"), visit.text("q"), whole, encoding)

    def link(**changes: Any) -> str | None:
        fresh = {"start": 0, "whole": 0} | ({"plain": 0, "encoding": ""} if "path" in changes else {})
        query = dict(visit.query) | {f"{side}{name}": value for name, value in (fresh | changes).items()}
        return visit.link("files", **query | {"split": int(not alone)} | ({"q": ""} if "path" in changes else {}))

    segments = path.split("/") if path else []
    located = _IN_ENTRY.fullmatch(path)
    pane: Shown = {
        "path": path,
        "side": side,
        "window": window,
        "link": link,
        "crumbs": [(name, "/".join(segments[: index + 1])) for index, name in enumerate(segments)],
        "plain": bool(visit.text(f"{side}plain")),
        "step": located and {"name": located["name"], "key": located["key"]},
    }
    pane["result"] = result = _result_around(visit.store, path)
    pane["documents"] = result and documents_link(visit, result, window.wanted)
    try:
        return pane | _contents(visit.store, path, window, plain=pane["plain"])
    except UNREADABLE as error:
        if alone and isinstance(error, NotFound):
            raise
        return pane | {"kind": "problem", "problem": why_unreadable(error)}


def _contents(store: ConfinedStore, path: str, window: PageWindow, *, plain: bool) -> Shown:
    """What a pane shows. `plain` asks for a file's own text, or the files behind a token cache or a checkpoint."""
    url, attempt = store.url_of(path), _attempt_of(store, path)
    if attempt and attempt.gone:
        raise MarinError("This output was collected, and only its records remain. Run its experiment to rebuild it.")
    if found := stored_file(store, path):
        suffix = suffix_of(path)
        kind = "image" if suffix in IMAGES else "page" if suffix in PAGES and not plain else None
        return ({"kind": kind} if kind else view_file(to_path(url), window, plain=plain)) | {"size": found[1].size}
    children = _children(store, path)
    if attempt and not plain and "shard_ledger.json" in children:
        from data_browser.viewers.tokens import view_tokens  # tensorstore is large, and most visits do without it

        return view_tokens(store, attempt, url, window)
    if not plain and {MANIFEST, "manifest.ocdbt"} <= children.keys():
        return view_checkpoint(store.storage.read(store.url_of(f"{path}/{MANIFEST}")) or b"", window)
    is_output = attempt is not None and attempt.url == url and attempt in attempt.entry.attempts
    if path and not children and not is_output:  # on a bucket, an empty folder is no folder
        raise NotFound(f"There is no output at {path}.")
    ordered = sorted(children.items(), key=lambda child: (child[1] is not None, child[0]))
    page = take_page(
        enumerate(ordered), window, NAMES, lambda child: child[0], lambda child: (*child, cell_of(child[0], window))
    )
    return {"kind": "folder", "page": page, "total": len(ordered)}


def _attempt_of(store: ConfinedStore, path: str) -> Attempt | None:
    located = _IN_ENTRY.fullmatch(path)
    if not (located and located["number"]):
        return None
    return store.entry(located["name"], located["key"]).attempt(int(located["number"]))


def _result_around(store: ConfinedStore, path: str) -> Attempt | None:
    """The result that a path lies in, or that its folder stands for. A source's folder stands for its `read` step."""
    with contextlib.suppress(*UNREADABLE):  # the pane itself says what is wrong
        if located := _IN_ENTRY.fullmatch(path):
            return _attempt_of(store, path) or store.entry(located["name"], located["key"]).result
        if path and (entry := store.current(path) or store.current(f"{path}/read")):
            return entry.result
    return None


def _children(store: ConfinedStore, path: str) -> dict[str, int | None]:
    """Name -> size, or None for a folder. Above the steps' own folders, only folders are listed."""
    folder, inside = to_path(store.url_of(path)), _IN_ENTRY.fullmatch(path)
    children: dict[str, int | None] = {}
    if not inside and any(segment.startswith((".", "_")) for segment in path.split("/")):
        return children
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        for child in folder.fs.ls(folder.path, detail=True):
            name = child["name"].rstrip("/").removeprefix(folder.path.rstrip("/") + "/")
            if "/" in name or (child.get("islink") and not store.holds(child["name"])):
                continue
            if child["type"] == "directory" and (inside or not name.startswith((".", "_"))):
                children[addressable(name)] = None
            elif inside:
                children[addressable(name)] = child["size"]
    return children
