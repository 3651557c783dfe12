"""The data steps of an experiment, declared from a `DataSpec`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace

from marin import Input, source
from marin.data.curation.duplicates import find_duplicates
from marin.data.curation.held_out import Trained, hold_out, index_evaluation
from marin.data.curation.overlap import find_overlap
from marin.data.curation.step import curate, screen
from marin.data.reading.step import read
from marin.data.spec import PHASES, DataSpec, InstalledText, Source, Task, check_corpus_name, holds_out, sources_of
from marin.data.tasks.eval_sets import EvalSet, eval_set, task_set
from marin.data.tasks.step import prompts, read_task
from marin.data.tokens.step import tokenize, tokenize_evaluation
from marin.data.tokens.tokenizer import existing_tokenizer, is_folder, train_tokenizer
from marin.data.topics.cells import TopicsConfig, fit_topics, sort_into_cells
from marin.errors import MarinError
from marin.executor.planning.copies import copied

type Named = dict[str, Input]


@dataclass(frozen=True)
class _Evaluation:
    """A corpus's evaluation sets, as documents and items. Another corpus can take them over with `eval_from`."""

    texts: Named
    tasks: Named
    extra_texts: Named
    extra_tasks: Named
    held_out: dict[str, Named]  # by phase: the parts held out of the sources that it adds, if there are no `texts`


@dataclass(frozen=True)
class Corpus:
    """The steps that `prepare` declared. `read`, `curated`, `tokens` and `cells` hold each source's stages, by name.

    `eval` is the held-out text that is scored during training. `extra_eval` is scored only by `evaluate`, and includes
    every task.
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
    _evaluation: _Evaluation
    _evaluation_spec: DataSpec  # the one that lists its evaluation sets

    @property
    def all_eval(self) -> dict[str, EvalSet]:
        """Every text and task, for `evaluate`."""
        texts = {name: eval_set(name, tokens) for name, tokens in self.eval.items()}
        held_out = {name: replace(text, overlap=self._overlap.get(name)) for name, text in texts.items()}
        return held_out | dict(self.extra_eval)

    @property
    def removals(self) -> dict[str, Input]:
        """For each source, the result whose `read_stats` has what curation `removed`."""
        return {name: result.step.config.removals for name, result in self.curated.items() if result.step}


def prepare(
    spec: DataSpec,
    *,
    vocab_size: int = 1024,
    topics: int = 8,
    tokenizer: Input | None = None,
    name: str | None = None,
    eval_from: Corpus | None = None,
) -> Corpus:
    """Declare the steps from raw text to tokens in cells. A `vocab_size` or `topics` in the spec overrides these.

    `tokenizer` is an open model's or another corpus's, and takes the place of the spec's.
    Nothing that pretraining uses depends on a `midtrain_only` source or on `extra_eval`.

    A further corpus in one graph needs a `name`. Its steps go under `data/<name>/`, but for those that equal the
    unnamed corpus's, which are shared. With `eval_from` it has that corpus's evaluation sets, and keeps them out too.
    """
    if eval_from is not None:
        _check_lender(spec, eval_from)
    corpus = _declare(spec, vocab_size, topics, tokenizer, eval_from)
    if name is None:
        return corpus
    check_corpus_name(name)
    given = (spec, tokenizer, eval_from)
    declared = {each.name: getattr(corpus, each.name) for each in fields(corpus) if each.type is not DataSpec}
    return replace(corpus, **copied(declared, lambda step: step.replace("data/", f"data/{name}/", 1), given))


def _check_lender(spec: DataSpec, lender: Corpus) -> None:
    if not isinstance(lender, Corpus):
        raise MarinError("`eval_from` must be a corpus, as `prepare` returns it.")
    for group in ("eval", "extra_eval"):
        if getattr(spec, group) not in ({}, getattr(lender._evaluation_spec, group)):
            raise MarinError(f"With `eval_from`, the other corpus gives the sets. Remove `{group}` from this spec.")


def _declare(spec: DataSpec, vocab_size: int, topics: int, tokenizer: Input | None, lender: Corpus | None) -> Corpus:
    """The steps under the names that the unnamed corpus gives them."""
    documents, _ = _read_all("data", spec.sources, spec)
    if lender:
        sets, listed = lender._evaluation, lender._evaluation_spec
    else:
        groups = (*_read_all("data/eval", spec.eval, spec), *_read_all("data/extra_eval", spec.extra_eval, spec))
        sets, listed = _Evaluation(*groups, held_out={}), spec
    curated, sets = _curate_all(spec, documents, sets, holds_own=not lender and holds_out(spec))
    pretraining = sources_of(spec, "pretrain")
    fitted_on = tuple(curated[name] for name in sorted(pretraining))
    if tokenizer is None:
        tokenizer = _own_tokenizer(spec, fitted_on, spec.vocab_size or vocab_size)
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
        special_tokens = isinstance(origin, Source) and origin.special_tokens
        tokens[name] = tokenize(f"data/{name}/tokenize", curated[name], tokenizer, special_tokens=special_tokens).output
        cells[name] = sort_into_cells(f"data/{name}/sort", curated[name], tokens[name], labels, has_scores).output

    early, late = (sets.held_out.get(phase, {}) for phase in PHASES)
    trained_on = tuple(curated[name] for name in sorted(curated))
    # Only its own corpus has made sure that pretraining lacks what is held out of a `midtrain_only` source.
    searched = sets.extra_texts | (late if lender else {})
    overlap = find_overlap("data/corpus/overlap", searched, sets.extra_tasks, trained_on)
    # A source with `curate: false` keeps its passages of the `eval` sets, so their scores must report the overlap too.
    if uncurated := tuple(curated[name] for name in sorted(curated) if not spec.sources[name].curate):
        overlap = find_overlap("data/corpus/eval_overlap", sets.texts | early | late, sets.tasks, uncurated) | overlap

    scored = {**listed.sources, **listed.eval, **listed.extra_eval}  # a part that is held out has its source's name
    special = {name for name, origin in scored.items() if isinstance(origin, Source) and origin.special_tokens}
    extra_eval = {
        name: EvalSet(text, overlap=overlap.get(name), special_tokens=name in special)
        for name, text in (late | sets.extra_texts).items()
    }
    for group, items in (("eval", sets.tasks), ("extra_eval", sets.extra_tasks)):
        for name, task in getattr(listed, group).items():
            if isinstance(task, Task):
                worded = (
                    lender.extra_eval[name].data
                    if lender
                    else prompts(f"data/{group}/{name}", task, items[name]).output
                )
                extra_eval[name] = task_set(task, worded, overlap.get(name))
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
        eval=tokenize_evaluation("data/corpus/eval_tokens", sets.texts or early, tokenizer, special),
        extra_eval=extra_eval,
        _overlap=overlap,
        _evaluation=sets,
        _evaluation_spec=listed,
    )


def _read_all(folder: str, origins: Mapping[str, Source | InstalledText | Task], spec: DataSpec) -> tuple[Named, Named]:
    """The documents of each text, and the items of each task."""
    texts, tasks = {}, {}
    for name, origin in origins.items():
        if isinstance(origin, Task):
            tasks[name] = read_task(f"{folder}/{name}/read", origin).output
        else:
            texts[name] = read(f"{folder}/{name}/read", origin, shard_megabytes=spec.shard_megabytes).output
    return texts, tasks


def _curate_all(spec: DataSpec, documents: Named, sets: _Evaluation, holds_own: bool) -> tuple[Named, _Evaluation]:
    """Each source's curated text, and the sets. With `holds_own`, those gain a part that is held out of each source.

    The same steps run once for pretraining's sources, and then for those that only midtraining adds. The second round
    builds on the first and never the reverse, so editing a `midtrain_only` source leaves pretraining cached.
    """
    curated: Named = {}
    held_out, kept_out = dict(sets.held_out), sets.texts
    duplicates = None
    for phase, prefix in zip(PHASES, ("data/corpus/", "data/corpus/midtrain_"), strict=True):
        added = {name: documents[name] for name in sources_of(spec, phase) if name not in curated}
        if added and holds_own:
            trained = tuple(Trained(curated[name], spec.sources[name].curate) for name in sorted(curated))
            held_out[phase] = hold_out(f"{prefix}held_out", added, megabytes=spec.held_out_megabytes, trained=trained)
        if phase == "pretrain" or phase in held_out:
            kept_out = kept_out | held_out.get(phase, {})
            index = index_evaluation(f"{prefix}eval_index", kept_out, sets.tasks).output
        wanted = {name: result for name, result in added.items() if spec.sources[name].curate}
        if wanted and spec.deduplicate:
            duplicates = find_duplicates(f"{prefix}duplicates", wanted, earlier=duplicates).output
        for name, result in added.items():
            found = duplicates if name in wanted else None
            removals = screen(
                f"data/{name}/screen", name, result, duplicates=found, evaluation=index, decontaminate=name in wanted
            )
            curated[name] = curate(f"data/{name}/curate", removals).output
    return curated, replace(sets, held_out=held_out)


def _own_tokenizer(spec: DataSpec, texts: tuple[Input, ...], vocab_size: int) -> Input:
    """The tokenizer that the spec names, or else one that is trained on `texts`."""
    name = "data/corpus/tokenizer"
    if spec.tokenizer:
        return existing_tokenizer(name, spec.tokenizer, spec.vocab_size, spec.bos_token, spec.eos_token).output
    return train_tokenizer(name, texts, vocab_size).output
