"""The web server. It answers GET and HEAD only, and only to the host names that it was given."""

import socket
import sys
from collections.abc import Iterator, Sequence
from urllib.parse import quote

import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import QueryParams
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route

from data_browser.pages import MEDIA_TYPES, POLICY, compile_templates, media_type_of, read_asset, render, suffix_of_view
from data_browser.store import ConfinedStore, NotFound
from data_browser.views.files import IMAGES, PAGES, stored_file, suffix_of
from data_browser.visit import Audience, Visit
from marin.basics.listening import host_names, is_loopback, server_config, url_of

_HEADERS = {
    "Content-Security-Policy": f"{POLICY}; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
# A stored page gets an origin of its own, runs nothing and loads nothing, also when it is opened outside its frame.
_STORED_POLICY = "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'self'"


def create_app(store: ConfinedStore, hosts: Sequence[str] = ()) -> Starlette:
    def page(request: Request) -> Response:
        view = request.path_params.get("view", "index")
        status, body = render(view, Visit(store, request.query_params, Audience(), _locate))
        policy = {"Content-Security-Policy": _STORED_POLICY} if view == "report" and status == 200 else {}
        return Response(
            body, status, _HEADERS | policy, media_type_of(suffix_of_view(view) if status == 200 else "html")
        )

    def asset(request: Request) -> Response:
        name = request.path_params["name"]
        if name not in MEDIA_TYPES:
            return PlainTextResponse("Not found", 404, _HEADERS)
        headers = _HEADERS | {"Cache-Control": "max-age=3600"}
        return Response(read_asset(name), headers=headers, media_type=MEDIA_TYPES[name])

    def raw(request: Request) -> Response:
        try:
            return _stored(store, request.query_params.get("path", ""))
        except (NotFound, OSError) as error:
            return PlainTextResponse(str(error), 404, _HEADERS)

    routes = [Route("/", page), Route("/static/{name}", asset), Route("/raw", raw), Route("/{view}", page)]
    guard = Middleware(TrustedHostMiddleware, allowed_hosts=host_names(hosts), www_redirect=False)
    return Starlette(routes=routes, middleware=[guard])


def _locate(view: str, query: QueryParams) -> str:
    """A page's URL. It is relative, so that the server also works below a proxy's path."""
    page = "./" if view == "index" else view
    return f"{page}?{str(query).replace('%2F', '/')}" if query else page


def _stored(store: ConfinedStore, path: str) -> Response:
    found = stored_file(store, path)
    if found is None:
        raise NotFound(f"There is no file at {path}.")
    file = store.storage.open(found[0])

    def chunks() -> Iterator[bytes]:
        with file:
            yield from iter(lambda: file.read(1 << 20), b"")

    media_type = (IMAGES | PAGES).get(suffix_of(path))
    disposition = f"{'inline' if media_type else 'attachment'}; filename*=UTF-8''{quote(path.rpartition('/')[2])}"
    headers = _HEADERS | {"Content-Security-Policy": _STORED_POLICY, "Content-Disposition": disposition}
    return StreamingResponse(chunks(), headers=headers, media_type=media_type or "application/octet-stream")


def serve(store: ConfinedStore, listener: socket.socket, hosts: Sequence[str]) -> None:
    if not is_loopback(listener):
        print(
            "There is no login: whoever can reach this port can read the store. "
            "Name this machine as they know it with --allow_host.",
            file=sys.stderr,
        )
    config = server_config(create_app(store, [*hosts, listener.getsockname()[0]]))
    compile_templates()
    print(f"Serving {store.prefix} at {url_of(listener)}/  (Ctrl-C stops it)", flush=True)
    uvicorn.Server(config).run([listener])
