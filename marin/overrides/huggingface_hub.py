"""What Marin overrides in the hub's client: timeouts, waiting out outages, large blocks, and clear refusals."""

from __future__ import annotations

import contextlib
import re
from typing import Any

import httpx
import huggingface_hub as hub
from fsspec.spec import AbstractBufferedFile
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.hf_file_system import HfFileSystemFile
from huggingface_hub.utils import _http, build_hf_headers, parse_hf_uri, parse_ratelimit_headers

from marin.basics import outages
from marin.basics.outages import Refused, Unavailable
from marin.errors import MarinError

_HUB = "hf://"
_COMMIT = re.compile(r"[0-9a-f]{40}")
_SILENCE_SECONDS = 20.0
# The hub allows 3,000 to 5,000 file requests in five minutes, so the size of a block bounds the speed of a download.
_HEAD_BYTES = 1 << 20  # at the start of a large file, which may be read only to learn its format
_SMALLEST_BLOCK, _LARGEST_BLOCK = 40 << 20, 128 << 20  # the smallest holds one task's range of a file


class _PatientClient(httpx.Client):
    """An HTTP client that waits out outages.

    The hub's own has no timeout on listings, and gives up after 23 seconds.
    """

    def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        return outages.patiently(_HUB, self._send_once, request, options)

    def _send_once(self, request: httpx.Request, options: dict[str, Any]) -> httpx.Response:
        seconds = _SILENCE_SECONDS if _HUB in outages.known_places() else outages.FIRST_CONTACT_SECONDS
        asked = request.extensions.get("timeout", {}).get("read") or 0
        request.extensions["timeout"] = httpx.Timeout(max(seconds, asked), connect=outages.CONNECT_SECONDS).as_dict()
        response = super().send(request, **options)
        if response.status_code in outages.PASSING_STATUSES:
            response.close()
            limit = parse_ratelimit_headers(response.headers)
            spent = limit and limit.remaining == 0 and str(limit.reset_in_seconds)
            raise Unavailable(response.status_code, spent or response.headers.get("Retry-After"))
        return response


hub.set_client_factory(
    lambda: _PatientClient(event_hooks={"request": [_http.hf_request_event_hook]}, follow_redirects=True)
)


class PatientHub(hub.HfFileSystem):
    def _repo_and_revision_exist(self, repo_type: str, repo_id: str, revision: str | None) -> Any:
        # The plan has asked for the commit. Each thread of each worker would ask again, and list the whole repository.
        if revision and _COMMIT.fullmatch(revision):
            return True, None
        return super()._repo_and_revision_exist(repo_type, repo_id, revision)

    def _open(self, path: str, mode: str = "rb", block_size: int | None = None, *args: Any, **options: Any) -> Any:
        file = super()._open(path, mode, block_size, *args, **options)
        if mode == "rb" and block_size is None and type(file) is HfFileSystemFile:
            file.__class__ = _Download
        return file


class _Download(HfFileSystemFile):
    """Read in blocks that grow as it goes on. Never as one stream, which could not be resumed after an outage."""

    def read(self, length: int = -1) -> bytes:
        fetched = self.cache.total_requested_bytes
        glance = self.loc == 0 and not fetched and self.size > 8 * _HEAD_BYTES
        self.cache.blocksize = _HEAD_BYTES if glance else min(max(fetched, _SMALLEST_BLOCK), _LARGEST_BLOCK)
        return AbstractBufferedFile.read(self, length)

    def _fetch_range(self, start: int, end: int) -> bytes:
        try:
            return super()._fetch_range(start, end)
        except HfHubHTTPError as error:
            raise _refusal(self.path, error.response) or MarinError(
                f"The hub did not give hf://{self.path} (HTTP {error.response.status_code}). Check that it is there."
            ) from None


def commit_of(url: str) -> str | None:
    """The commit that the URL's branch or tag stands at, once it is clear that we may read it. A bucket has none."""
    try:
        place = parse_hf_uri(url)
        if place.is_bucket:
            return None
        only_sha: Any = ["sha"]  # and not the name of every file
        commit = hub.HfApi().repo_info(place.id, repo_type=place.type, revision=place.revision, expand=only_sha).sha
        # Anyone may list a gated repository. Only asking for a file shows the gate, and they all have this one.
        file = hub.hf_hub_url(place.id, ".gitattributes", repo_type=place.type, revision=commit)
        if refusal := _refusal(url, hub.get_session().get(file, headers=build_hf_headers())):
            raise refusal
        return commit
    except RevisionNotFoundError:
        raise Refused(f"The hub has no such branch, tag or commit as {url} names: correct it.") from None
    except HfHubHTTPError as error:
        missing = isinstance(error, RepositoryNotFoundError) and not isinstance(error, hub.errors.GatedRepoError)
        raise (not missing and _refusal(url, error.response)) or Refused(
            f"The hub shows no repository for {url} (HTTP {error.response.status_code}): "
            "check its name, and if it is private, set HF_TOKEN."
        ) from None
    except hub.errors.OfflineModeIsEnabled:
        raise Refused(f"{url} needs the hub, and HF_HUB_OFFLINE is set: unset it.") from None


def repository_of(url: str) -> str:
    """The URL without its files, and with its branch, tag or commit."""
    try:
        inside = parse_hf_uri(url).path_in_repo
    except ValueError as error:
        raise MarinError(f"{url} is not of the form hf://datasets/OWNER/NAME/FILES: correct it.") from error
    return url.removesuffix(inside).rstrip("/")


def at_commit(url: str, commit: str) -> str:
    """The same files at one commit."""
    place = parse_hf_uri(url)
    kind = hub.constants.REPO_TYPES_URL_PREFIXES.get(place.type, "")
    return f"{_HUB}{kind}{place.id}@{commit}/{place.path_in_repo}".rstrip("/")


def _refusal(url: str, response: httpx.Response) -> Refused | None:
    if response.status_code not in (401, 403):
        return None
    name = url
    with contextlib.suppress(ValueError):
        name = parse_hf_uri(_HUB + url.removeprefix(_HUB)).id
    return Refused(
        f"{name} is gated or private on the Hugging Face hub: accept its terms on its page there, "
        "and set HF_TOKEN to a token of that account on every machine."
    )
