"""The static site: every page that can be reached from the front page, as files in one folder."""

import hashlib
import json
import os
import re
import sys
from collections import deque

from starlette.datastructures import QueryParams

from data_browser.pages import MEDIA_TYPES, media_type_of, read_asset, render, suffix_of_view
from data_browser.states import LaunchState
from data_browser.store import ConfinedStore
from data_browser.visit import Audience, Visit
from marin import MarinError
from marin.executor import Store
from marin.executor.store.storage import is_local, to_path

INDEX = "index.html"
RECORD = "marin-site.json"  # the files of the last publication, and so the only ones that the next may delete
_UNPUBLISHED_VIEWS = ("files", "raw")
_OWN_FILE = re.compile(r"[\w-]+\.(html|js)")


def publish_site(store: ConfinedStore, out: str, audience: Audience) -> tuple[str, int]:
    """Write the site to `out`. Returns the front page's location, and the number of pages."""
    if os.path.isfile(out):
        raise MarinError(f"Cannot publish to {out}, which is a file. Give a folder, or a bucket's URL.")
    target = Store(out)
    if f"{target.prefix}/".startswith(f"{store.prefix}/") or store.prefix.startswith(f"{target.prefix}/"):
        raise MarinError(f"{target.prefix} overlaps the store {store.prefix}. Publish somewhere else.")
    try:
        earlier = _earlier_pages(target)
        pages = _crawl(store, audience)
        # The list of pages is written first, so that the next publication can clean up if this one is cut short.
        _write(target, RECORD, json.dumps(sorted({*earlier, *pages})).encode(), "application/json")
        for name, media_type in MEDIA_TYPES.items():
            _write(target, f"static/{name}", read_asset(name), media_type)
        for names in ([name for name in pages if name != INDEX], [INDEX]):
            target.storage.map(
                lambda name: _write(target, name, pages[name], media_type_of(name.rpartition(".")[2])), names
            )
        target.storage.map(lambda name: target.storage.delete(f"{target.prefix}/{name}"), set(earlier) - set(pages))
    except OSError as error:
        raise MarinError(f"Cannot publish to {target.prefix}: {error}") from error
    return f"{target.prefix}/{INDEX}", sum(name.endswith(".html") for name in pages)


def _earlier_pages(target: Store) -> list[str]:
    names = [name for name in target.storage.names(target.prefix) if not name.startswith(".")]
    if RECORD not in names:
        if names:
            raise MarinError(f"{target.prefix} holds files that `marin publish` did not write. Choose an empty folder.")
        return []
    try:
        listed = json.loads(target.storage.read(f"{target.prefix}/{RECORD}") or b"")
        return [name for name in listed if _OWN_FILE.fullmatch(name) and name in names]
    except (ValueError, TypeError):
        raise MarinError(f"{target.prefix}/{RECORD} is damaged. Empty the folder, and publish again.") from None


def _crawl(store: ConfinedStore, audience: Audience) -> dict[str, bytes]:
    """Render the front page and all that it leads to, by file name. Following the links means that none is dead."""
    pending: deque[tuple[str, str, QueryParams]] = deque()
    known: set[str] = set()

    def locate(view: str, query: QueryParams) -> str | None:
        if view in _UNPUBLISHED_VIEWS:
            return None
        name = _file_name(view, query)
        if name not in known:
            known.add(name)
            pending.append((name, view, query))
        return name

    pages: dict[str, bytes] = {}
    states: dict[str, LaunchState] = {}
    locate("index", QueryParams())
    while pending:
        name, view, query = pending.popleft()
        status, pages[name] = render(view, Visit(store, query, audience, locate, states))
        if status != 200:
            print(f"marin: {name} holds only a message, because what it is about cannot be read.", file=sys.stderr)
    return pages


def _file_name(view: str, query: QueryParams) -> str:
    """A page's file name. It is the same in every publication, so that shared links last."""
    if not query:
        return f"{view}.html"
    words = re.findall(r"[a-z0-9]+", (query.get("name") or query.get("run") or "").lower())
    digest = hashlib.sha256(repr(sorted(query.multi_items())).encode()).hexdigest()[:12]
    return f"{'-'.join([view, *words])[:80]}-{digest}.{suffix_of_view(view)}"


def _write(target: Store, name: str, data: bytes, media_type: str) -> None:
    url = f"{target.prefix}/{name}"
    if is_local(url):
        target.storage.write(url, data)
        return
    # A bucket serves an object with the type that it was given.
    path = to_path(url)
    typed = {"gs": {"content_type": media_type}, "s3": {"ContentType": media_type}}.get(path.protocol, {})
    path.fs.pipe_file(path.path, data, **typed)
