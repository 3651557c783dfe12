"""The store as the browser may see it: nothing outside the prefix, whatever a URL, a record or a link says."""

import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Mapping

from marin import Input, MarinError
from marin.executor import Attempt, Entry, Launch, Store
from marin.executor.step import KEY
from marin.executor.store.launches import list_launches, read_launch, series_in
from marin.executor.store.storage import is_local
from marin.executor.upkeep.catalog import entries_in_reach, having_key

RECENT_LAUNCHES = 10
_REPLACED = "\ufffd"


class NotFound(MarinError):
    """What a URL names is not in the store, or is not ours to show."""


# What the stages' readers raise when a file is missing, or is not as Marin wrote it.
UNREADABLE = (MarinError, OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError)


def why_unreadable(error: Exception) -> str:
    if isinstance(error, MarinError):
        return str(error)
    problem = str(error) if isinstance(error, OSError) else f"{type(error).__name__}: {error}"
    return f"A file is missing, or not as it should be ({problem}). `marin verify` finds damage."


def addressable(name: str) -> str:
    """A file's name as an address can hold it. On a disk it may have bytes that are not UTF-8, which are replaced."""
    return os.fsencode(name).decode(errors="replace")


def _as_on_disk(path: str) -> str:
    """The inverse of `addressable`, as far as the folders' listings tell."""
    folder, name = os.path.split(path)
    if _REPLACED not in path or os.path.lexists(path):
        return path
    folder = _as_on_disk(folder)
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return os.path.join(folder, next((each for each in names if addressable(each) == name), name))


class ConfinedStore(Store):
    """A store that checks every path before it is read."""

    def url_of(self, path: str) -> str:
        """Where a path below the prefix is."""
        if not path:
            return self.prefix
        if any(segment in ("", ".", "..") for segment in path.split("/")) or "\0" in path:
            raise NotFound(f"{path!r} is not a path inside the store.")
        url = f"{self.prefix}/{path}"
        if _REPLACED in path and is_local(url):
            url = _as_on_disk(url)
        if not self.holds(url):
            raise NotFound(f"{path} is a link that leaves the store, so it is not shown.")
        return url

    def path_of(self, url: str) -> str:
        return url.removeprefix(self.prefix + "/")

    def holds(self, url: str) -> bool:
        return not is_local(url) or (os.path.realpath(url) + "/").startswith(self.prefix.rstrip("/") + "/")

    def check_folder(self, url: str, *, deep: bool = False) -> None:
        """Refuse a folder with a link that leaves the store. Call it before a stage's reader, which follows links."""
        if not is_local(self.url_of(self.path_of(url))) or not os.path.isdir(url):
            return
        with os.scandir(url) as children:
            for child in children:
                if child.is_symlink():
                    self.url_of(self.path_of(child.path))
                if deep and child.is_dir():
                    self.check_folder(child.path, deep=True)

    def entry(self, name: str, key: str, *, with_files: bool = False) -> Entry:
        if not KEY.fullmatch(key):
            raise NotFound(f"{key!r} is not a key: a key has 32 hex digits.")
        self.check_folder(f"{self.prefix}/{name}/{key}")
        return super().entry(name, key, with_files=with_files)

    def named(self, name: str, key: str) -> list[Entry]:
        """What `name:key` can mean on the command line. `key` is the start of one, or a label."""
        self.check_folder(f"{self.prefix}/_runs")
        return having_key(self, entries_in_reach(self, name), key) if name else []

    def keys(self, name: str) -> list[str]:
        self.url_of(name)
        return super().keys(name)

    def resolve(self, ref: Mapping) -> Input:
        resolved = super().resolve(ref)
        self.check_folder(str(resolved.path))
        return resolved

    def output_of(self, attempt: Attempt) -> Input:
        """A finished attempt's result, for its stage's reader."""
        if attempt.gone:
            raise MarinError(f"The output of {attempt.entry.name} was collected. Run its experiment to rebuild it.")
        return self.resolve({"step": attempt.entry.name, "key": attempt.entry.key, "attempt": attempt.number})

    def launch_ids(self) -> dict[str, list[int]]:
        self.check_folder(f"{self.prefix}/_runs")
        return list_launches(self.prefix)

    def newest_launches(self, *, every: bool = True, also: str = "") -> Iterator[Launch | str]:
        """Each launch, newest first, read as it is asked for. A damaged one gives the reason, and hides no other.

        Unless `every`, only the `RECENT_LAUNCHES`, the latest of each series, and the launch with the id `also`.
        """
        listed = self.launch_ids()
        latest = {series_in(launch_id): launch_id for launch_id in listed}
        wanted = listed.keys() if every else {*list(listed)[-RECENT_LAUNCHES:], *latest.values(), also}
        ids = [launch_id for launch_id in reversed(listed) if launch_id in wanted]

        def read(launch_id: str) -> Launch | str | None:
            try:
                return _launch(self.prefix, launch_id, tuple(listed[launch_id]))
            except UNREADABLE as error:
                return why_unreadable(error)

        # The newest is often the only one that is needed. On a bucket, the others share their round trips.
        for batch in (ids[:1], *itertools.batched(ids[1:], RECENT_LAUNCHES)):
            yield from filter(None, self.storage.map(read, batch))

    def latest_launch(self, suits: Callable[[Launch], object]) -> Launch | None:
        return next((each for each in self.newest_launches() if isinstance(each, Launch) and suits(each)), None)

    def launch(self, launch_id: str) -> Launch:
        additions = self.launch_ids().get(launch_id)
        launch = None if additions is None else _launch(self.prefix, launch_id, tuple(additions))
        if launch is None:
            raise NotFound(f"This store has no launch {launch_id!r}.")
        return launch


_last_described: dict[str, dict] = {}  # by step name


@functools.lru_cache(maxsize=2048)
def _launch(prefix: str, launch_id: str, additions: tuple[int, ...]) -> Launch | None:
    """Read a launch. It can be cached, since it changes only by gaining additions.

    Launches describe most steps alike, so equal descriptions are held once.
    """
    launch = read_launch(prefix, launch_id, list(additions))
    if launch:
        steps, launch.steps = launch.steps, {}
        for name, described in steps.items():
            if (shared := _last_described.get(name)) != described:
                shared = _last_described[name] = described
            launch.steps[sys.intern(name)] = shared or described
    return launch
