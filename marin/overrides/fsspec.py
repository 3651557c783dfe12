"""What Marin overrides in fsspec: each remote protocol gets a subclass of its file system that waits out outages.

The subclasses are registered for the whole process, so they also serve a path that was pickled, and Levanter.
"""

from __future__ import annotations

import functools
import io
from collections.abc import Callable
from typing import Any

import fsspec
from fsspec.asyn import sync
from fsspec.spec import AbstractBufferedFile

from marin.basics import outages
from marin.basics.outages import Refused, patiently, patiently_async
from marin.errors import MarinError

_IN_THIS_PROCESS = ("memory", "file", "local")
_LOOKUPS = ("info", "ls", "lsdir")
_TRANSFERS = ("find", "cat_file", "pipe_file", "get_file", "put_file", "rm_file", "call_s3")


@functools.cache
def make_patient(protocol: str) -> None:
    if protocol in _IN_THIS_PROCESS:
        return
    try:
        usual = fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        raise MarinError(f"Cannot open {protocol}:// locations: {error}") from error
    library = usual.__module__.partition(".")[0]
    if usual.__module__.startswith("marin."):
        return
    if library == "gcsfs":
        from marin.overrides.gcsfs import PatientGcs as patient
    elif library == "huggingface_hub":
        from marin.overrides.huggingface_hub import PatientHub as patient
    else:
        patient = _patient_subclass(usual, protocol)  # type: ignore[misc, assignment]
    for name in {protocol, *(("gs", "gcs") if library == "gcsfs" else ())}:
        fsspec.register_implementation(name, patient, clobber=True)


def _patient_subclass(usual: type, protocol: str) -> type:
    """For S3, HTTP and any other protocol: whole operations are repeated, and not single requests."""

    def place(path: Any) -> str:
        text = str(path)
        if protocol == "s3" or "://" in text:
            return text if "://" in text else f"s3://{text}"
        return f"{protocol}://"

    def repeating(name: str) -> Callable[..., Any]:
        def url(args: tuple, kwargs: dict) -> str:
            if name == "_call_s3":
                return place(kwargs.get("Bucket", ""))
            return place(next(iter(args[name.endswith("put_file") :]), kwargs.get("path", "")))

        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            return patiently(url(args, kwargs), getattr(usual, name), self, *args, **kwargs)

        async def call_async(self: Any, *args: Any, **kwargs: Any) -> Any:
            where, request = url(args, kwargs), functools.partial(getattr(usual, name), self, *args, **kwargs)
            try:
                return await patiently_async(where, request, quick=name[1:] in _LOOKUPS)
            except Exception as error:
                raise _explained(error, outages.place_of(where), listing=name == "_lsdir") from error.__cause__

        return call_async if name.startswith("_") else call

    def _open(self: Any, path: str, mode: str = "rb", **options: Any) -> Any:
        reopen = functools.partial(usual._open, self, path, mode, **options)  # type: ignore[attr-defined]
        file = patiently(place(path), reopen)
        if mode == "rb" and isinstance(file, AbstractBufferedFile):
            read = _resuming(file, reopen) if type(file).__name__ == "HTTPStreamFile" else file.read
            file.read = functools.partial(patiently, place(path), read)
        return file

    def __init__(self: Any, *args: Any, **options: Any) -> None:
        usual.__init__(self, *args, **options)  # type: ignore[misc]
        if protocol in ("http", "https"):
            self.client_kwargs = _http_settings() | self.client_kwargs

    names = [f"_{name}" if usual.async_impl else name for name in _LOOKUPS + _TRANSFERS]  # type: ignore[attr-defined]
    methods = {name: repeating(name) for name in names if hasattr(usual, name)}
    methods |= {
        "_open": _open,
        "__init__": __init__,
        "__reduce__": lambda self: (_rebuild, (protocol, self.storage_args, self.storage_options)),
    }
    return type(usual)(usual.__name__, (usual,), {"__module__": __name__, **methods})


def _rebuild(protocol: str, args: tuple, options: dict[str, Any]) -> Any:
    make_patient(protocol)
    return fsspec.get_filesystem_class(protocol)(*args, **options)


def _http_settings() -> dict[str, Any]:
    import aiohttp

    async def judge(response: aiohttp.ClientResponse) -> None:
        outages.rely_on([response.url, *(earlier.url for earlier in response.history)])
        if response.status in outages.PASSING_STATUSES:
            raise outages.Unavailable(response.status, response.headers.get("Retry-After"))

    # aiohttp's default is five minutes for a whole request, which a large file needs more than, and a dead server less.
    timeout = aiohttp.ClientTimeout(sock_connect=outages.CONNECT_SECONDS, sock_read=outages.SILENCE_SECONDS)
    return {"timeout": timeout, "raise_for_status": judge}


def _resuming(stream: Any, reopen: Callable[[], Any]) -> Callable[..., bytes]:
    """`read` for a server that serves no ranges: after a fault, it starts again and skips what was read."""
    read_on, broken = stream.read, False

    def read(length: int = -1) -> bytes:
        nonlocal broken
        if broken:
            fresh = reopen()
            while fresh.loc < stream.loc:
                if not fresh.read(min(stream.loc - fresh.loc, io.DEFAULT_BUFFER_SIZE << 7)):
                    raise MarinError(f"A file on {outages.place_of(stream.url)} has shrunk while it was being read.")
            stream.r, fresh.r = fresh.r, stream.r
            sync(fresh.loop, fresh._close)
        broken = True
        data = read_on(length)
        broken = False
        return data

    return read


def _explained(error: Exception, place: str, *, listing: bool) -> Exception:
    """The refusals of S3 and of web servers, in one sentence with the remedy."""
    cause = error.__cause__ or error
    status, response = outages.http_status(cause), getattr(cause, "response", None)
    if isinstance(error, MarinError):
        return error
    if type(cause).__name__ in ("NoCredentialsError", "PartialCredentialsError"):
        return Refused(
            f"The bucket {place} needs credentials, and this machine has none: "
            "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or FSSPEC_S3_ANON=1 if it is public."
        )
    if listing and isinstance(response, dict) and response.get("Error", {}).get("Code") == "NoSuchBucket":
        return Refused(f"The bucket {place} does not exist: check its name, or create it.")
    if status in (401, 403) and place.startswith("s3:"):
        return Refused(
            f"The bucket {place} refuses this machine's credentials: give them access, "
            "or set FSSPEC_S3_REQUESTER_PAYS=1 if it bills its reader (requester pays)."
        )
    if status in (401, 403):
        return Refused(f"{place} refuses the request (HTTP {status}): check the login or the signature in the URL.")
    return error
