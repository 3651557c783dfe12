"""What an experiment declares: steps, the inputs that join them, and the resources they need."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

from marin.errors import MarinError

if TYPE_CHECKING:
    from upath import UPath

MAX_NAME_BYTES = 200
KEY = re.compile(r"[0-9a-f]{32}")

_SEGMENT = re.compile(r"\w[\w.+=@,-]*")
_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?([KMGT]?)(i?)B?", re.IGNORECASE)


def check_name(name: str, what: str) -> None:
    """Refuse a name that could not be a folder below the prefix on every file system."""
    if not isinstance(name, str) or not all(_SEGMENT.fullmatch(segment) for segment in name.split("/")):
        raise MarinError(
            f"{name!r} cannot be the name of a {what}. Use words of letters, digits and _ . + = @ , - that start with "
            "a letter or digit, joined by '/', so that it stays inside the prefix."
        )
    if any(KEY.fullmatch(segment) for segment in name.split("/")):
        raise MarinError(f"The {what} name {name!r} would be taken for a key. Add a word to its 32 hex digits.")
    if len(name.encode()) > MAX_NAME_BYTES:
        raise MarinError(f"The {what} name {name[:40]!r}... is longer than {MAX_NAME_BYTES} bytes. Shorten it.")


def check_part_name(name: str) -> None:
    check_name(name, "part")
    if "/" in name or name.endswith(".part.json"):
        raise MarinError(f"{name!r} cannot be the name of a part: it may not contain '/' or end in '.part.json'.")


@dataclass(frozen=True)
class Resources:
    """What a step needs on each of its nodes. Never part of a key."""

    cpu: float = 1
    memory: int | str | None = None  # bytes, or a size such as "16GB" or "16GiB"
    gpu: float = 0
    accelerator: str | None = None  # Ray's name for the card, such as "H100"
    nodes: int = 1
    nodes_per_domain: int | None = None  # nodes that must share an NVLink domain

    def __post_init__(self) -> None:
        if not (self.cpu >= 0 and self.gpu >= 0 and self.memory_bytes >= 0 and self.nodes >= 1):
            raise MarinError(f"{self}: cpu, memory and gpu cannot be negative, and nodes must be at least 1.")
        if self.gpu > 1 and self.gpu % 1:
            raise MarinError(f"{self}: more than one GPU must be a whole number of them.")
        if self.nodes_per_domain is not None and (self.nodes_per_domain < 1 or self.nodes % self.nodes_per_domain):
            raise MarinError(f"{self}: nodes must be a multiple of nodes_per_domain.")

    @property
    def memory_bytes(self) -> int:
        if not isinstance(self.memory, str):
            return int(self.memory or 0)
        match = _SIZE.fullmatch(self.memory.strip())
        if not match:
            raise MarinError(f"memory={self.memory!r} is not a size. Give bytes, or a size such as '16GB'.")
        number, unit, binary = match.groups()
        return int(float(number) * (1024 if binary else 1000) ** ("KMGT".index(unit.upper()) + 1 if unit else 0))

    @property
    def total_gpus(self) -> float:
        return self.gpu * self.nodes


@dataclass(frozen=True, eq=False, repr=False)
class ExecutorStep:
    """One unit of work, `fn(config, ctx)`. It depends on the `Input`s found anywhere in `config`."""

    name: str
    fn: Callable[[Any, Any], object]  # takes the config and a `Context`
    config: Any = None
    _: KW_ONLY
    resources: Resources = field(default_factory=Resources)
    version: str | None = None  # stands in the key for the code of `fn`
    after: Iterable[ExecutorStep] = ()
    retries: int = 0  # for errors that `fn` raises; lost workers have a budget of their own
    facts: Mapping[str, Any] = field(default_factory=dict)
    watchdog: float | None = None  # seconds without `ctx.progress` advancing, after which the step is restarted

    def __post_init__(self) -> None:
        check_name(self.name, "step")
        if self.name.startswith("_"):
            raise MarinError(f"Step {self.name}: names that start with '_' are the store's own. Choose another.")
        if not callable(self.fn):
            raise MarinError(f"Step {self.name}: fn must be a function of (config, ctx), not {self.fn!r}.")
        if not isinstance(self.resources, Resources):
            raise MarinError(f"Step {self.name}: resources must be a Resources(...), not {self.resources!r}.")
        if self.version is not None and not isinstance(self.version, str):
            raise MarinError(f'Step {self.name}: version must be a string, such as version="{self.version}".')
        if self.retries < 0:
            raise MarinError(f"Step {self.name}: retries cannot be negative.")
        after = tuple(self.after) if isinstance(self.after, Iterable) else (None,)
        if not all(isinstance(step, ExecutorStep) for step in after):
            raise MarinError(f"Step {self.name}: after must be a list of steps.")
        object.__setattr__(self, "after", after)

    @property
    def output(self) -> Input:
        """The step's whole result: its output folder and the parts that remain."""
        return Input(step=self)

    def part(self, name: str) -> Input:
        """One part, which is ready as soon as it is committed, even if the step still runs or has failed."""
        check_part_name(name)
        return Input(step=self, part=name)

    def __repr__(self) -> str:
        return f"ExecutorStep({self.name!r})"

    def __deepcopy__(self, memo: dict) -> ExecutorStep:
        return self


class Input:
    """Data that a step reads: a result, a part, something inside either, or a source.

    While an experiment is declared it is only a reference. The copy that a running step finds in its config also has
    `content`, the store's `Content`, and does not hold the producing step, so that a config travels without its graph.
    It is not a dataclass, so that code which walks configs treats it as a leaf.
    """

    __slots__ = ("content", "part", "pin", "producer", "step", "subpath", "url")

    def __init__(
        self,
        *,
        step: ExecutorStep | None = None,
        producer: str | None = None,
        part: str | None = None,
        url: str | None = None,
        pin: str | None = None,
        subpath: str = "",
        content: Any = None,
    ) -> None:
        self.step = step
        self.producer = step.name if step else producer
        self.part = part
        self.url = url
        self.pin = pin
        self.subpath = subpath
        self.content = content

    def __truediv__(self, relative: str | os.PathLike[str]) -> Input:
        segments = [segment for segment in os.fspath(relative).split("/") if segment not in ("", ".")]
        if ".." in segments or os.fspath(relative).startswith("/"):
            raise MarinError(f"{relative!r} leaves {self.label}. Give a path inside it.")
        inside = "/".join(segments)
        subpath = "/".join(filter(None, (self.subpath, inside)))
        return self._with(self.step, subpath, self.content.below(inside) if self.content else None)

    def resolved(self, content: Any) -> Input:
        """The copy that a running step gets."""
        return self._with(None, self.subpath, content)

    def _with(self, step: ExecutorStep | None, subpath: str, content: Any) -> Input:
        origin: dict[str, Any] = dict(producer=self.producer, part=self.part, url=self.url, pin=self.pin)
        return Input(step=step, subpath=subpath, content=content, **origin)

    @property
    def label(self) -> str:
        """How messages name this input."""
        label = self.url or self.producer or ""
        if self.part:
            label += f" part {self.part}"
        return f"{label}/{self.subpath}" if self.subpath else label

    @property
    def path(self) -> UPath:
        """The file or folder. For a glob, the folder above its first wildcard."""
        return self._require_content().path

    @property
    def files(self) -> list[UPath]:
        """Every file, sorted by name. For a whole result, the output's files and then those of its parts."""
        return self._require_content().files

    def files_and_repairs(self) -> tuple[list[UPath], dict[UPath, Any]]:
        """`files`, which refuses a pinned source whose files have changed since the run listed them, and those files.

        This is for a step that makes again whatever such a file went into. Each has its `first_size`, `size` and `crc`.
        """
        return self._require_content().files_and_repairs()

    @property
    def parts(self) -> Mapping[str, UPath]:
        """The folder of each part of a result, sorted by name."""
        return self._require_content().part_folders

    @property
    def digest(self) -> str:
        return self._require_content().digest

    @property
    def after(self) -> Mapping[str, Input]:
        """The results, by step name, that the run which produced this input started `after`."""
        return self._require_content().find_after()

    def _require_content(self) -> Any:
        if self.content is None:
            raise MarinError(
                f"The input {self.label} has no location while the experiment is being declared. "
                "Put it in a step's config, and read it inside that step."
            )
        return self.content

    def _identity(self) -> tuple:
        return (self.step, self.producer, self.part, self.url, self.pin, self.subpath)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Input) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        return f"Input({self.label!r})"

    def __deepcopy__(self, memo: dict) -> Input:
        return self


def source(url_or_glob: str | os.PathLike[str], pin: str | None = None) -> Input:
    """A file, folder or glob from outside the store.

    It counts by content. With `pin` it counts by its URL and that string instead, and planning does not list it.
    """
    # A UPath that is not local has no `__fspath__`, but its string is its URL.
    url = os.fspath(url_or_glob) if isinstance(url_or_glob, os.PathLike) else str(url_or_glob)
    if not url:
        raise MarinError("source() needs a path, URL or glob, but got an empty one.")
    return Input(url=url, pin=None if pin is None else str(pin))
