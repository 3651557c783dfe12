"""The data steps of an experiment, declared from a `DataSpec`."""

from collections.abc import Mapping
from dataclasses import dataclass

from marin import Input, source
from marin.data.curation.duplicates import find_duplicates
from marin.data.curation.held_out import Trained, hold_out, index_evaluation
from marin.data.curation.overlap import find_overlap
from marin.data.curation.step import curate, screen
from marin.data.reading.step import read
from marin.data.spec import DataSpec, Source, Task, holds_out, sources_of
from marin.data.tasks.eval_sets import EvalSet, eval_set
from marin.data.tasks.step import prompts, read_task
from marin.data.tokens.step import tokenize, tokenize_evaluation
from marin.data.tokens.tokenizer import existing_tokenizer, is_folder, train_tokenizer
from marin.data.topics.cells import TopicsConfig, fit_topics, sort_into_cells
from marin.errors import MarinError


@dataclass(frozen=True)
class Corpus:
    """What `prepare` declared. `read`, `curated`, `tokens` and `cells` are each source's stages, by its name.

    `eval` is the held-out text that training scores. `extra_eval` is what only `evaluate` does, all tasks among it.
    """

    spec: DataSpec
    tokenizer: Input
    vocab_size: int
    topics: Input
    topic_count: int
    read: Mapping[str, Input]
    curated: Mapping[str, Input]
    tokens: Mapping[str, Input]
    cells: Mapping[str, Input]
    eval: Mapping[str, Input]
    extra_eval: Mapping[str, EvalSet]
    _overlap: Mapping[str, Input]

    @property
    def all_eval(self) -> dict[str, EvalSet]:
        """Every text and task, for `evaluate`."""
        texts = {name: eval_set(name, tokens).data for name, tokens in self.eval.items()}
        held_out = {name: EvalSet(text, overlap=self._overlap.get(name)) for name, text in texts.items()}
        return held_out | dict(self.extra_eval)

    @property
    def removals(self) -> dict[str, Input]:
        """For each source, the result whose `read_stats` has what curation `removed`."""
        return {name: result.step.config.removals for name, result in self.curated.items() if result.step}


def prepare(spec: DataSpec, *, vocab_size: int = 1024, topics: int = 8, tokenizer: Input | None = None) -> Corpus:
    """Declare the steps from raw text to tokens in cells. The spec's own `vocab_size` and `topics` come first.

    `tokenizer` is an open model's, and takes the place of the spec's.
    Nothing that pretraining uses depends on a `midtrain_only` source or on `extra_eval`.
    """

    def read_all(folder: str, origins: Mapping) -> dict[str, Input]:
        size = spec.shard_megabytes
        texts = {name: origin for name, origin in origins.items() if not isinstance(origin, Task)}
        return {name: read(f"{folder}/{name}/read", o, shard_megabytes=size).output for name, o in texts.items()}

    documents = read_all("data", spec.sources)
    early = {name: documents[name] for name in sources_of(spec, "pretrain")}
    late = {name: result for name, result in documents.items() if name not in early}

    evaluation, extra = read_all("data/eval", spec.eval), read_all("data/extra_eval", spec.extra_eval)
    tasks, extra_tasks = _read_tasks("data/eval", spec.eval), _read_tasks("data/extra_eval", spec.extra_eval)
    evaluation = evaluation or hold_out("data/corpus/held_out", early, megabytes=spec.held_out_megabytes)
    index = index_evaluation("data/corpus/eval_index", evaluation, tasks).output
    duplicates = _find_duplicates("data/corpus/duplicates", spec, early, None)
    curated = _curate_all(spec, early, duplicates, index)

    late_evaluation = {}
    if late and holds_out(spec):
        trained = tuple(Trained(curated[name], spec.sources[name].curate) for name in sorted(early))
        size = spec.held_out_megabytes
        late_evaluation = hold_out("data/corpus/midtrain_held_out", late, megabytes=size, trained=trained)
        index = index_evaluation("data/corpus/midtrain_eval_index", evaluation | late_evaluation, tasks).output
    curated |= _curate_all(
        spec, late, _find_duplicates("data/corpus/midtrain_duplicates", spec, late, duplicates), index
    )

    fitted_on = tuple(curated[name] for name in sorted(early))
    if tokenizer is None and spec.tokenizer:
        tokenizer = existing_tokenizer(
            "data/corpus/tokenizer", spec.tokenizer, spec.vocab_size, spec.bos_token, spec.eos_token
        ).output
    elif tokenizer is None:
        tokenizer = train_tokenizer("data/corpus/tokenizer", fitted_on, spec.vocab_size or vocab_size).output
    if not isinstance(tokenizer, Input) or not tokenizer.step or not hasattr(tokenizer.step.config, "vocab_size"):
        raise MarinError("`tokenizer` must be an open model's or another corpus's. Name any other in the data file.")
    topics = spec.topics or topics
    # A folder counts by its content, and a hub's model by its name.
    embedding = (
        source(spec.embedding) if isinstance(spec.embedding, str) and is_folder(spec.embedding) else spec.embedding
    )
    labels = fit_topics("data/corpus/topics", TopicsConfig(fitted_on, topics, embedding, spec.classifier))

    tokens, cells = {}, {}
    for name, origin in spec.sources.items():
        has_scores = isinstance(origin, Source) and origin.score_field is not None
        tokens[name] = tokenize(f"data/{name}/tokenize", curated[name], tokenizer).output
        cells[name] = sort_into_cells(f"data/{name}/sort", curated[name], tokens[name], labels, has_scores).output

    overlap = find_overlap("data/corpus/overlap", extra, extra_tasks, tuple(curated[name] for name in sorted(curated)))
    # These sources keep their passages of the `eval` sets, and the scores must say so.
    if uncurated := tuple(curated[name] for name in sorted(curated) if not spec.sources[name].curate):
        overlap |= find_overlap("data/corpus/eval_overlap", evaluation | late_evaluation, tasks, uncurated)
    extra_eval = {name: EvalSet(text, overlap=overlap.get(name)) for name, text in (late_evaluation | extra).items()}
    for group, origins, items in (("eval", spec.eval, tasks), ("extra_eval", spec.extra_eval, extra_tasks)):
        for name, task in origins.items():
            if isinstance(task, Task):
                worded = prompts(f"data/{group}/{name}", task, items[name])
                extra_eval[name] = EvalSet(worded.output, is_task=True, overlap=overlap.get(name))
    return Corpus(
        spec=spec,
        tokenizer=tokenizer,
        vocab_size=tokenizer.step.config.vocab_size,
        topics=labels.output,
        topic_count=topics,
        read=documents,
        curated=curated,
        tokens=tokens,
        cells=cells,
        eval=tokenize_evaluation("data/corpus/eval_tokens", evaluation, tokenizer),
        extra_eval=extra_eval,
        _overlap=overlap,
    )


def _read_tasks(folder: str, origins: Mapping[str, Source | Task]) -> dict[str, Input]:
    return {name: read_task(f"{folder}/{name}/read", o).output for name, o in origins.items() if isinstance(o, Task)}


def _find_duplicates(name: str, spec: DataSpec, group: Mapping[str, Input], earlier: Input | None) -> Input | None:
    sources = {key: documents for key, documents in group.items() if spec.sources[key].curate}
    return find_duplicates(name, sources, earlier=earlier).output if sources else None


def _curate_all(spec: DataSpec, group: Mapping[str, Input], duplicates: Input | None, index: Input) -> dict[str, Input]:
    curated = {}
    for name, documents in group.items():
        wanted = spec.sources[name].curate
        removals = screen(
            f"data/{name}/screen",
            name,
            documents,
            duplicates=duplicates if wanted else None,
            evaluation=index,
            decontaminate=wanted,
        )
        curated[name] = curate(f"data/{name}/curate", removals).output
    return curated
