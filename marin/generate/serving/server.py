"""The web server: its routes, and a request's life from its first byte until it is answered or its client leaves."""

from __future__ import annotations

import asyncio
import json
import socket
from collections.abc import AsyncIterator, Sequence
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from marin.basics.listening import server_config
from marin.errors import MarinError
from marin.generate.serving.batching import Batcher, Job
from marin.generate.serving.guards import error_response, guards
from marin.generate.serving.protocol import ApiError
from marin.generate.serving.replies import ChatReply, CompletionReply, Reply, Served

MOST_BODY_MEGABYTES = 4
_ROUTES = "This server has GET /v1/models and /health, and POST /v1/completions and /v1/chat/completions."
_GONE = ApiError("The client has left.", 499)


class Server(uvicorn.Server):
    """`run([socket])` answers until a signal stops it. `hosts` are further names that it answers to."""

    def __init__(self, served: Served, batcher: Batcher, hosts: Sequence[str] = (), key: str | None = None) -> None:
        self._served, self._batcher = served, batcher
        routes = [
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
            Route("/v1/completions", self._completions, methods=["POST"]),
            Route("/v1/chat/completions", self._chat, methods=["POST"]),
            Route("/health", self._health),
        ]
        handlers = dict.fromkeys((MarinError, HTTPException, ClientDisconnect, Exception), _explain)
        super().__init__(server_config(Starlette(False, routes, guards(hosts, key), handlers)))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._batcher.stop()  # so that clients are told, and not cut off
        await super().shutdown(sockets)

    async def _models(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._description()]})

    async def _model(self, request: Request) -> Response:
        self._served.check_name(request.path_params["name"])
        return JSONResponse(self._description())

    def _description(self) -> dict[str, Any]:
        name, created, context = self._served.name, self._served.created, self._served.model.context
        return {"id": name, "object": "model", "created": created, "owned_by": "marin", "max_model_len": context}

    async def _health(self, request: Request) -> Response:
        return JSONResponse({"running": self._batcher.running, "waiting": self._batcher.waiting})

    async def _completions(self, request: Request) -> Response:
        return _Answer(await run_in_threadpool(CompletionReply, self._served, await _body(request)), self._batcher)

    async def _chat(self, request: Request) -> Response:
        return _Answer(await run_in_threadpool(ChatReply, self._served, await _body(request)), self._batcher)


async def _body(request: Request) -> bytes:
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if max(len(content), int(request.headers.get("Content-Length", 0))) > MOST_BODY_MEGABYTES * 10**6:
            message = f"The request is over {MOST_BODY_MEGABYTES} MB. Send fewer or shorter prompts."
            raise ApiError(message, 413, code="request_too_large")
    return bytes(content)


class _Answer(Response):
    """Has the sampler work on a request for as long as its client is there."""

    def __init__(self, reply: Reply, batcher: Batcher) -> None:
        self._reply, self._batcher = reply, batcher

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job = self._batcher.submit(self._reply.requests)
        watch = asyncio.create_task(self._watch(job, receive))
        try:
            if self._reply.body.stream:
                headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # no proxy may hold chunks back
                await StreamingResponse(self._events(job), 200, headers, "text/event-stream").stream_response(send)
            else:
                async for progress in job.updates():
                    self._reply.note(progress)
                response = await run_in_threadpool(lambda: JSONResponse(self._reply.whole()))
                await response(scope, receive, send)
        finally:
            watch.cancel()
            self._batcher.drop(job)

    async def _watch(self, job: Job, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        job.fail(_GONE)

    async def _events(self, job: Job) -> AsyncIterator[str]:
        try:
            async for progress in job.updates():
                for chunk in self._reply.chunks(progress):
                    yield _event(chunk)
            for chunk in self._reply.last_chunks():
                yield _event(chunk)
        except ApiError as error:  # the status has been sent, so clients look for this
            yield _event(error.body)
        yield "data: [DONE]\n\n"


def _event(content: dict[str, Any]) -> str:
    return f"data: {json.dumps(content)}\n\n"  # in ASCII, since some clients also break lines at U+2028


async def _explain(request: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            return error_response(error)
        case MarinError():
            return error_response(ApiError(str(error)))
        case ClientDisconnect():
            return error_response(_GONE)
        case HTTPException():
            asked = f"{request.method} {request.url.path[:200]}"
            return error_response(ApiError(f"{error.detail}: {asked}. {_ROUTES}", error.status_code))
    return error_response(ApiError("The server failed. Its log has the cause.", 500))
