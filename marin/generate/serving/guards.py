"""Who may ask: the Host and Origin headers, and the key."""

import hmac
import re
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from marin.basics.listening import host_names
from marin.generate.serving.protocol import ApiError

_ADVICE = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def error_response(error: ApiError) -> JSONResponse:
    return JSONResponse(error.body, error.status, _ADVICE.get(error.status))


def guards(hosts: Sequence[str], key: str | None) -> list[Middleware]:
    """A page whose origin has passed the first may use the server. A browser asks that without the key."""
    cors = Middleware(CORSMiddleware, allow_origins=["*"], allow_methods=["GET", "POST"], allow_headers=["*"])
    return [Middleware(_KnownHosts, hosts), cors, *([Middleware(_Key, key)] if key else [])]


class _KnownHosts:
    """Refuses other names for this machine, and requests that another site's page has made a browser send."""

    def __init__(self, app: ASGIApp, hosts: Sequence[str]) -> None:
        self._app, self._hosts = app, [*map(_bare, hosts)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, known = Headers(scope=scope), host_names([*self._hosts, scope["server"][0]])
        for header, status in (("Host", 400), ("Origin", 403)):
            given = headers.get(header, "" if header == "Host" else "localhost")
            if re.sub(r"^[a-z-]+://|:\d+$", "", given.lower()) not in known:
                message = f"The {header} header is {given[:200]!r}. To answer to that name, give it as --allow_host."
                return await error_response(ApiError(message, status, code="unknown_host"))(scope, receive, send)
        await self._app(scope, receive, send)


def _bare(host: str) -> str:
    """A name or an address, from one that may be pasted as a header or a browser's address bar has it."""
    return re.sub(r"^\[|[\]/].*", "", host.rpartition("://")[2])


class _Key:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = Headers(scope=scope).get("Authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), self._key):
            return await self._app(scope, receive, send)
        message = "The API key is missing or wrong. Send the server's key as `Authorization: Bearer KEY`."
        await error_response(ApiError(message, 401, code="invalid_api_key"))(scope, receive, send)
