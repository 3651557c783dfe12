"""What Marin overrides in gcsfs: timeouts, waiting out outages, refusals in one sentence, and compressed objects."""

from __future__ import annotations

import functools
import inspect
import logging
import math
import os
import tempfile
from collections.abc import Iterator
from typing import IO, Any

import aiohttp
import gcsfs
import gcsfs.credentials
from gcsfs.core import GCSFile
from gcsfs.retry import HttpError, NonRetryableError
from google.auth.compute_engine import detect_gce_residency_linux
from google.auth.transport.requests import Request

from marin.basics import outages
from marin.basics.outages import Refused, Unavailable

_SLOWEST_UPLOAD = 50_000  # bytes a second. aiohttp has no timeout for an upload that stalls
_MULTIPART_BOUNDARY = b"--==0=="
_LISTED_FIELDS = "nextPageToken,prefixes,items(name,size,crc32c,generation)"
_LOG_IN = "run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS"

# Off Google's machines, its search for credentials warns of each try to reach the metadata service.
logging.getLogger("google.auth").setLevel(logging.ERROR)


class _TokenRequest(Request):
    """The request for a new token, with a short timeout.

    It runs on the event loop, which Google's two minutes would block.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **{"timeout": outages.CONNECT_SECONDS} | kwargs)


gcsfs.credentials.Request = _TokenRequest


class PatientGcs(gcsfs.GCSFileSystem):
    """Every request goes through `outages`, in place of gcsfs's own six tries."""

    def __init__(self, *args: Any, **options: Any) -> None:
        timeout = aiohttp.ClientTimeout(sock_connect=outages.CONNECT_SECONDS, sock_read=outages.SILENCE_SECONDS)
        super().__init__(*args, **{"requests_timeout": timeout} | options)
        self.session_kwargs: dict[str, Any] = {**options.get("session_kwargs", {}), "raise_for_status": self._judge}

    @property
    def on_google(self) -> bool:
        # If Google's own search finds no credentials, gcsfs would ask the metadata service again for half a minute.
        return super().on_google and (hasattr(self, "credentials") or detect_gce_residency_linux())

    async def _request(self, method: str, path: str, *args: Any, data: Any = None, **kwargs: Any) -> Any:
        send = functools.partial(inspect.unwrap(gcsfs.GCSFileSystem._request), self, method, path, *args)
        size = data.getbuffer().nbytes if hasattr(data, "getbuffer") else len(data or b"")
        timeout = outages.SILENCE_SECONDS + size / _SLOWEST_UPLOAD if size else math.inf
        url = _bucket_in(self._format_path(path, args))
        return await self._patiently(url, lambda: send(data=data, **kwargs), quick=size < 1 << 20, timeout=timeout)

    async def _get_file_request(self, url: str, *args: Any, **kwargs: Any) -> Any:
        send = inspect.unwrap(gcsfs.GCSFileSystem._get_file_request)
        return await self._patiently(_bucket_in(url), lambda: send(self, url, *args, **kwargs))

    async def _patiently(self, bucket: str, request: Any, **settings: Any) -> Any:
        async def with_credentials() -> Any:
            try:
                return await request()
            except (HttpError, NonRetryableError) as error:
                if error.__cause__ is None:  # else the token could not be renewed
                    raise
                if getattr(error.__cause__, "retryable", False):
                    raise Unavailable(503) from error
                if outages.passing_fault(error):
                    raise
                raise Refused(f"Google no longer accepts this machine's credentials: {_LOG_IN}.") from None

        return await outages.patiently_async(bucket, with_credentials, **settings)

    async def _judge(self, response: aiohttp.ClientResponse) -> None:
        """Raise for a refusal or a passing fault, by the reply's status.

        This comes before gcsfs's own check, which loses the status.
        """
        status, bucket = response.status, _bucket_in(str(response.url))
        anonymous = self.credentials.credentials is None
        # A token may also be refused in the moment in which it expires.
        if status in outages.PASSING_STATUSES or (status == 401 and not anonymous and bucket in _served):
            raise Unavailable(503 if status == 401 else status, response.headers.get("Retry-After"))
        if status < 400:
            _served.add(bucket)
            outages.rely_on([bucket])
        elif status == 400 and b"requester pays" in (await response.read()).lower():
            raise Refused(
                f"The bucket {bucket} bills its reader (requester pays): "
                "set FSSPEC_GS_REQUESTER_PAYS to the Google Cloud project that is to pay."
            )
        elif status == 401 or (status == 403 and anonymous):
            raise Refused(f"The bucket {bucket} needs credentials, and this machine has none that it takes: {_LOG_IN}.")
        elif status == 403:
            role = "Viewer" if response.method == "GET" else "User"
            raise Refused(
                f"The bucket {bucket} refuses this machine's credentials ({await _reason(response)}): "
                f"give their account the role Storage Object {role}, or {_LOG_IN}."
            )

    def each_listed(self, folder: str, *, recursive: bool) -> Iterator[dict]:
        """A listing page by page. gcsfs's own holds every field of every object, and stops at ten million."""
        bucket, _, prefix = self._strip_protocol(folder).partition("/")
        query = {"prefix": prefix and prefix.rstrip("/") + "/", "delimiter": None if recursive else "/"}
        token = None
        while True:
            try:
                page = self.call(
                    "GET", "b/{}/o", bucket, json_out=True, fields=_LISTED_FIELDS, pageToken=token, **query
                )
            except FileNotFoundError:  # a folder that does not exist is simply empty
                raise Refused(
                    f"The bucket gs://{bucket} does not exist: check its name, "
                    f"or create it with `gcloud storage buckets create gs://{bucket}`."
                ) from None
            yield from (item | {"name": f"{bucket}/{item['name']}", "type": "file"} for item in page.get("items", ()))
            yield from ({"name": f"{bucket}/{name}", "type": "directory"} for name in page.get("prefixes", ()))
            if not (token := page.get("nextPageToken")):
                return

    def _open(self, path: str, mode: str = "rb", **options: Any) -> IO[bytes]:
        file = super()._open(path, mode, **options)
        if mode != "rb" and type(file) is GCSFile:
            file.__class__ = _Upload
        elif mode == "rb" and file.details.get("contentEncoding") == "gzip":
            return self._unpacked(path)
        return file

    def _unpacked(self, path: str) -> IO[bytes]:
        """Open an object with `Content-Encoding: gzip`, through a local copy.

        GCS unpacks it as it serves it, only whole, and states only the packed size.
        """
        descriptor, copy = tempfile.mkstemp(prefix="marin-unpacked-")
        try:
            self.get_file(path, copy)
            return open(copy, "rb")
        finally:
            os.close(descriptor)
            os.unlink(copy)


class _Upload(GCSFile):
    """A file that fits one block is sent in one request. That halves its writes, and leaves no session to lose."""

    def _initiate_upload(self) -> None:
        if not (self.forced and self.autocommit) or _MULTIPART_BOUNDARY in self.buffer.getvalue():
            super()._initiate_upload()

    def _upload_chunk(self, final: bool = False) -> bool:
        if self.location is not None:
            return super()._upload_chunk(final)
        self._simple_upload()
        return True


_served: set[str] = set()  # the buckets that have taken this process's credentials


def _bucket_in(url: str) -> str:
    return "gs://" + url.partition("/v1/b/")[2].partition("/")[0].partition("?")[0]


async def _reason(response: aiohttp.ClientResponse) -> str:
    try:
        return str((await response.json(content_type=None))["error"]["message"]).split(". ")[0].rstrip(".")[:200]
    except (ValueError, KeyError, TypeError):
        return f"HTTP {response.status}"
