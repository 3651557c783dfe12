"""Today's routes, each with the parameters or the fields that its code takes. Optional ones are in brackets."""

import re
import tarfile
from pathlib import Path
from unittest import mock

from pydantic import BaseModel
from starlette.datastructures import QueryParams

from data_browser.pages import DOCUMENTS, VIEWS, read_asset
from data_browser.server import create_app
from marin.generate.serving import protocol
from tests.browser.serving import serving

SAMPLE = Path(__file__).with_name("release_2.tar.xz")
BODIES = {"/v1/completions": protocol.CompletionBody, "/v1/chat/completions": protocol.ChatBody}


def of_browser(folder):
    """It asks for each page of the sample store, and notes what the server and the page's scripts look up."""
    with tarfile.open(SAMPLE) as archive:
        archive.extractall(folder, filter="tar")
    paths = {route.path for route in create_app(None).routes}
    views = [*VIEWS, *DOCUMENTS] if "/{view}" in paths else []
    paths = paths - {"/{view}"} | {f"/{view}" for view in views if view != "index"}
    with serving(folder / "store") as site:
        queries = _queries(site)
        found = {path: [_read_by(site, path, query) for query in queries.get(path, [{}])] for path in sorted(paths)}
    return {path: [f"[{name}]" for name in sorted(set().union(*names))] for path, names in found.items()}


def _queries(site):
    """Addresses that lead each page as far as all its parameters. A page that is not here is asked for without any."""
    run, text, launch = {"name": "toy/phase"}, {"name": "data/prose/curate"}, {"launch": max(site.store.launch_ids())}
    file, counted = site.path("toy/phase", "/metrics.jsonl"), site.store.current("toy/composition")
    return {
        "/batch": [run | {"step": 1}],
        "/comparison": [{"name": "toy/search/compare"}],
        "/curves": [run],
        "/document": [text],
        "/experiment": [launch],
        "/files": [{"path": file, "right_path": file}, {"path": file}],
        "/raw": [{"path": file}],
        "/report": [{"name": "toy/report"}],
        "/slice": [{"name": counted.name, "key": counted.key, "source": "prose"}],
        "/source": [text],
        "/step": [run],
    }


def _read_by(site, path, query):
    with (
        mock.patch.object(QueryParams, "get", autospec=True, side_effect=QueryParams.get) as get,
        mock.patch.object(QueryParams, "getlist", autospec=True, side_effect=QueryParams.getlist) as getlist,
    ):
        _, _, page = site.request(f"{path}?{QueryParams(query)}")
    scripts = set(re.findall(r'<script src="static/([\w.]+)"', page)) - {"vega.js"}
    code = "\n".join(read_asset(name).decode() for name in scripts)
    lookups = re.findall(r'\b(?:setting|query\.get|query\.getAll)\("\w+"\)|\[[^][]*\]\.map\(.*setting\(name\)', code)
    return {call.args[1] for call in get.mock_calls + getlist.mock_calls} | {*re.findall(r'"(\w+)"', " ".join(lookups))}


def of_model_server():
    """With a body's own fields are those that `marin serve` ignores, and those that it takes at a neutral value."""
    from marin.generate.serving.server import Server

    tolerated = [f"[{name}]" for name in sorted({*protocol._IGNORED, *protocol._NEUTRAL})]
    return {
        f"{method} {route.path}": [*_fields(BODIES[route.path]), *tolerated] if method == "POST" else []
        for route in Server(None, None).config.app.routes
        for method in route.methods - {"HEAD"}
    }


def _fields(body, within=""):
    for name, field in body.model_fields.items():
        yield within + name if field.is_required() else f"[{within}{name}]"
        if isinstance(field.default, BaseModel):
            yield from _fields(type(field.default), f"{within}{name}.")
