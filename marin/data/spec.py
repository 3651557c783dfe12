"""What a corpus is made of: the Python form of a data file."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from marin import Input
from marin.basics.text import checked_encoding
from marin.data.reading.names import FORMATS, TASK_FORMATS
from marin.data.selection import EVERYTHING, check_weights, parse_selector
from marin.data.settings import (
    BOOLEANS,
    as_mapping,
    convert_fields,
    converted,
    converted_settings,
    is_path,
    refuse_step,
    require_range,
)
from marin.data.tasks.answers import GSM8K
from marin.data.tasks.generation import Generation
from marin.data.tasks.shapes import AUTO, HARNESS, check_shape
from marin.data.tasks.template import INCOMPLETE, Template
from marin.errors import MarinError
from marin.markers import added

GROUPS = ("sources", "eval", "extra_eval")
PHASES = ("pretrain", "midtrain")
PHASE_TITLES = {"pretrain": "Pretraining", "midtrain": "Midtraining"}
MEGABYTE = 1_000_000
MAX_TOPICS = 1000
# A name becomes a folder in the store and a word in a mixture key.
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")
_SHARED_FOLDERS = ("corpus", "eval", "extra_eval")  # in data/, beside the sources and the named corpora
_TRAINING_SETTINGS = ("midtrain_only", "curate", "score_field")
_TASK_SETTINGS = ("task", "template", "shots", "examples", "letters", "seed", "generate")
_FILE_SETTINGS = ("url", "format", "encoding")

type Classifier = Callable[[list[str]], Sequence[float]]
type Transform = Callable[[Any], str | Mapping[str, Any] | None]
type Weights = Mapping[str, float] | Input
type Embedder = Callable[[list[str]], Any]


def check_set_name(name: str) -> None:
    if not _NAME.fullmatch(name) or name == EVERYTHING:
        raise MarinError(
            f"{name!r} cannot name a source or an evaluation set. Use up to 100 letters, digits, `_`, `-` "
            f"and `.`, starting with a letter or a digit, and not the word `{EVERYTHING}`."
        )


def check_corpus_name(name: str) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name) or name in _SHARED_FOLDERS:
        raise MarinError(
            f"{name!r} cannot name a corpus. Use up to 100 letters, digits, `_`, `-` and `.`, starting with a letter "
            f"or a digit, and none of: {', '.join(_SHARED_FOLDERS)}."
        )


@dataclass(frozen=True)
class Source:
    """Files of documents, and how to read them. They are at a URL, or are a step's output."""

    url: str | os.PathLike[str] | Input
    _: KW_ONLY
    text_field: str = "text"
    score_field: str | None = None
    format: str | None = None
    pin: str | None = None
    midtrain_only: bool = False
    curate: bool = True
    max_bad_records: int = 0
    max_document_megabytes: float = 16.0
    tokens: float | None = None  # the publisher's figure, for the plan
    special_tokens: bool = added(False)  # a special token's spelling becomes that token, as rendered chat needs
    encoding: str | None = added(None)  # left out, the files' first bytes decide among the forms of Unicode
    delimiter: str | None = added(None)  # of CSV
    quoted: bool | None = added(None)  # whether quotation marks in CSV enclose cells, or are plain text
    transform: Transform | None = added(None)  # from a record to its document, or to None to leave it out

    def __post_init__(self) -> None:
        _check_files(self, FORMATS, "`format`")
        if self.transform is not None and not callable(self.transform):
            raise MarinError(
                f"`transform` is {repr(self.transform)[:60]}, and must be a function from a record to its text. "
                "Give it in Python, as Source(url, transform=to_text)."
            )
        if self.delimiter in ("tab", "\\t"):
            object.__setattr__(self, "delimiter", "\t")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '" \r\n'):
            raise MarinError(
                f"`delimiter` is {self.delimiter[:40]!r}, and must be `tab`, or one character such as ';'."
            )
        require_range("max_bad_records", self.max_bad_records, 0)
        require_range("max_document_megabytes", self.max_document_megabytes, 0.001, 256)
        require_range("tokens", self.tokens, 1, 1e18)


@dataclass(frozen=True)
class ReadConfig:
    """The config of the step that reads a `Source`: only those of its settings that can change the documents."""

    files: Input
    text_field: str
    score_field: str | None
    format: str | None
    max_bad_records: int
    max_document_megabytes: float
    shard_megabytes: float
    encoding: str | None = added(None)
    delimiter: str | None = added(None)
    quoted: bool | None = added(None)
    transform: Transform | None = added(None)
    pattern: str | None = added(None)  # chooses among the files that a step wrote


@dataclass(frozen=True)
class Task:
    """Files of multiple-choice, cloze or generative items, and how to ask them. They may be a step's output."""

    url: str | os.PathLike[str] | Input
    _: KW_ONLY
    shape: str = AUTO  # `task` in a data file
    template: Template | Mapping[str, Any] | None = added(None)  # the wording of a set that has no named shape
    shots: int = 0  # solved examples before each item
    examples: str | os.PathLike[str] | Input | None = None  # the files of those; left out, the task's other items
    letters: bool = False  # list the choices, and score their letters
    seed: int = 0  # of the draw of examples
    format: str | None = None
    pin: str | None = None
    encoding: str | None = added(None)
    generate: Generation | Mapping[str, Any] | bool | None = added(None)  # has the model write its answers

    def __post_init__(self) -> None:
        _check_files(self, TASK_FORMATS, "a task's `format`")
        shape = self.shape.lower()
        object.__setattr__(self, "shape", AUTO if BOOLEANS.get(shape) or not shape else shape)
        check_shape(self.shape)
        if self.template is not None:
            object.__setattr__(self, "template", Template.of(self.template))
            if self.shape != AUTO:
                raise MarinError(f"a `template` takes the place of the shape {self.shape}. Remove one of them.")
        if self.letters and self.shape.startswith(HARNESS):
            raise MarinError(f"`letters` would change the wording of {self.shape}. Remove it, or set `task: {AUTO}`.")
        require_range("shots", self.shots, 0, 1000)
        if self.examples and not self.shots:
            raise MarinError("`examples` are given, but none would be shown. Say how many with `shots`.")
        generate: Any = self.generate
        if isinstance(generate, str | bool):  # `generate: true` takes every default
            generate = {} if converted(generate, bool, "generate") else None
        is_generative = generate is not None or self.shape == GSM8K
        object.__setattr__(self, "generate", Generation.of(generate) if is_generative else None)
        if isinstance(self.template, Template):
            self._check_template(self.template)

    def _check_template(self, template: Template) -> None:
        has_own_metric = isinstance(self.generate, Generation) and callable(self.generate.metric)
        if template.answer is None and not has_own_metric:
            raise MarinError(INCOMPLETE)
        if template.answer is None and template.solution is None and self.shots:
            raise MarinError("solved examples need the template's `answer` or `solution`. Give one, or remove `shots`.")
        if template.solution is not None and self.generate is None:
            raise MarinError("a template's `solution` is for a generative task. Set `generate`, or remove it.")


def _check_files(origin: Source | Task, formats: tuple[str, ...], format_setting: str) -> None:
    convert_fields(origin)
    if isinstance(origin.url, Input) and origin.pin is not None:
        raise MarinError(f"{origin.url.label} counts by its content, as any step's input does. Remove `pin`.")
    if not str(origin.url).strip():
        raise MarinError("`url` is empty. Give a file, a folder or a pattern such as web/*.jsonl.gz.")
    if origin.format not in (None, *formats):
        raise MarinError(f"{format_setting} is {origin.format!r}, and must be one of: {', '.join(formats)}.")
    if origin.encoding is not None:
        object.__setattr__(origin, "encoding", checked_encoding(origin.encoding))


@dataclass(frozen=True)
class InstalledText:
    """One domain of the text that the installed Python packages hold."""

    domain: str
    megabytes: float
    midtrain_only: bool = False
    curate: bool = True


@dataclass(frozen=True)
class DataSpec:
    """Sources, evaluation sets and mixtures. Of two duplicates, the one in the earlier source is kept.

    In the place of a `Source` or a `Task`, it takes what a data file does: a path, or a mapping of settings.
    """

    sources: Mapping[str, Source | InstalledText]
    _: KW_ONLY
    eval: Mapping[str, Source | Task] = field(default_factory=dict)
    extra_eval: Mapping[str, Source | Task] = field(default_factory=dict)
    mixture: Mapping[str, Weights] = field(default_factory=dict)
    max_epochs: float | None = None
    tokenizer: str | None = None
    vocab_size: int | None = None
    bos_token: str | None = None
    eos_token: str | None = None
    topics: int | None = None
    embedding: str | Embedder | None = None
    classifier: Classifier | None = None
    held_out_megabytes: float = 1.0
    shard_megabytes: float = 32.0
    deduplicate: bool = True  # without it, curation still keeps the evaluation sets out

    def __post_init__(self) -> None:
        self._convert()
        if not self.sources:
            raise MarinError("`sources` is missing. List the corpus's files, as `sources: {web: {url: web/*.jsonl}}`.")
        if not sources_of(self, "pretrain"):
            raise MarinError("`sources` needs at least one source that is not `midtrain_only`.")
        held_out = self.sources if holds_out(self) else {}
        for group, names, taken in (
            ("eval", self.eval, held_out),
            ("extra_eval", self.extra_eval, {*held_out, *self.eval}),
        ):
            if twice := sorted(names.keys() & taken):
                raise MarinError(f"`{group}` has {twice[0]!r}, but an evaluation set has that name already. Rename it.")
        if (self.bos_token or self.eos_token) and not self.tokenizer:
            raise MarinError("`bos_token` and `eos_token` name tokens of a `tokenizer`. Give one, or remove them.")
        require_range("vocab_size", self.vocab_size, 1 if self.tokenizer else 258, 2**24)
        require_range("topics", self.topics, 1, MAX_TOPICS)
        require_range("max_epochs", self.max_epochs, 0.001, 1e9)
        require_range("held_out_megabytes", self.held_out_megabytes, 0.001, 64)
        require_range("shard_megabytes", self.shard_megabytes, 0.001, 256)
        for phase, weights in self.mixture.items():
            check_mixture(self, phase, weights, self.topics)

    def _convert(self) -> None:
        for model in ("tokenizer", "embedding"):  # a folder must not pass for a name on the hub
            if isinstance(place := getattr(self, model), os.PathLike) or (isinstance(place, str) and place[:1] == "~"):
                object.__setattr__(self, model, os.path.abspath(os.path.expanduser(place)))
        convert_fields(self)
        for group in GROUPS:
            entries = as_mapping(getattr(self, group), f"`{group}`")
            object.__setattr__(self, group, {name: origin_of(entry, group, name) for name, entry in entries.items()})
        mixture = {
            phase: _converted_weights(weights, f"mixture.{phase}")
            for phase, weights in as_mapping(self.mixture, "`mixture`", PHASES).items()
            if weights is not None
        }
        object.__setattr__(self, "mixture", mixture)

    def with_mixture(self, *, pretrain: Weights | None = None, midtrain: Weights | None = None) -> "DataSpec":
        """This spec with other weights for one phase or both."""
        changed = {phase: weights for phase, weights in zip(PHASES, (pretrain, midtrain), strict=True) if weights}
        return dataclasses.replace(self, mixture={**self.mixture, **changed})


def _converted_weights(weights: Any, where: str) -> Weights:
    refuse_step(weights, where)
    if isinstance(weights, Input):
        return weights
    return {
        key: converted(weight, float, f"{where}.{key}") for key, weight in as_mapping(weights, f"`{where}`").items()
    }


def origin_of(entry: Any, group: str, name: str) -> Source | Task | InstalledText:
    """What the entry `name` of `sources`, `eval` or `extra_eval` stands for."""
    check_set_name(name)
    where, is_training = f"{group}.{name}", group == "sources"
    if isinstance(entry, Task) and is_training:
        raise MarinError(f"`{where}` is a task, which is scored and never trained on. Move it to `eval`.")
    if isinstance(entry, Source | Task | InstalledText):
        return entry
    refuse_step(entry, where)
    known = [each.name for each in dataclasses.fields(Source) if is_training or each.name not in _TRAINING_SETTINGS]
    known += () if is_training else _TASK_SETTINGS
    given = (
        {"url": entry} if isinstance(entry, str | Input) or is_path(entry) else as_mapping(entry, f"`{where}`", known)
    )
    kind: type[Source | Task] = Task if given.keys() & _TASK_SETTINGS else Source
    if kind is Task:
        as_mapping(given, f"`{where}` is a task, and", (*_FILE_SETTINGS, *_TASK_SETTINGS, "pin"))
        given["shape"] = converted(given.pop("task", None) or AUTO, str, f"{where}.task")
    settings = converted_settings(kind, given, where)
    if not str(settings.get("url", "")).strip():
        raise MarinError(f"`{where}` has no `url`. Give a file, a folder or a pattern such as web/*.jsonl.gz.")
    try:
        origin = kind(**settings)
        # Which steps there are depends on this, so it cannot wait for the step that reads the files.
        may_be_task = kind is Source and isinstance(origin.url, str) and settings.keys() <= set(_FILE_SETTINGS)
        if may_be_task and not is_training:
            from marin.data.tasks.files import holds_task

            return Task(**settings) if holds_task(settings["url"], origin.format, origin.encoding) else origin
        return origin
    except MarinError as error:
        raise MarinError(f"in `{where}`, {error}") from None


def default_data(megabytes: float = 32) -> DataSpec:
    """A corpus that needs no download: up to `megabytes` of the text in the installed packages."""
    require_range("megabytes", megabytes, 0.1, 1000)
    shares = {"manuals": 0.12, "docstrings": 0.38, "code": 0.36, "headers": 0.14}
    return DataSpec(
        sources={domain: InstalledText(domain, round(megabytes * share, 6)) for domain, share in shares.items()},
        # Each level is a fifth of pretraining. Midtraining leans towards the best, as the real run did.
        mixture={"midtrain": {"quality=1": 0.13, "quality=2-4": 0.59, "quality=5": 0.28}},
        max_epochs=8,
        held_out_megabytes=round(min(megabytes / 100, 1), 6),
    )


def holds_out(spec: DataSpec) -> bool:
    """Whether a part of each source is held out. Training needs text to score, and a task is none."""
    return all(isinstance(origin, Task) for origin in spec.eval.values())


def sources_of(spec: DataSpec, phase: str) -> list[str]:
    return [name for name, source in spec.sources.items() if phase == "midtrain" or not source.midtrain_only]


def check_mixture(spec: DataSpec, phase: str, weights: Weights, topics: int | None) -> None:
    if phase not in PHASES:
        raise MarinError(f"A mixture is for `pretrain` or `midtrain`, not for {phase!r}.")
    refuse_step(weights, "weights")
    if isinstance(weights, Input):  # the mix step checks them
        return
    sources = dict.fromkeys(sources_of(spec, phase))
    for name in (parse_selector(key).source for key in weights):
        if name in spec.sources and name not in sources:
            raise MarinError(f"The pretraining mixture names {name!r}, which is `midtrain_only`. Remove one of them.")
    check_weights(weights, sources, topics)
