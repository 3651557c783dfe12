"""Tokenizing samples shard by shard, and then deciding which are trained on, held out or left out."""

import collections
from dataclasses import dataclass

import numpy as np
from upath import UPath

from marin import Context, MarinError
from marin.basics.formatting import plural
from marin.basics.stored import FORMAT
from marin.data.curation.contamination import shared_index
from marin.data.stored.arrays import read_array, write_array
from marin.data.stored.documents import read_batches
from marin.data.stored.shards import STATS, Json, Shard, fetch_all, list_shards, map_shards, read_stats, write_json
from marin.data.tokens.chat import ChatTemplate, load_chat_template
from marin.posttrain.examples import EXAMPLES_FILE, HELD_OUT, LENGTHS, TRAIN, packed
from marin.posttrain.reading import Sample, as_problem
from marin.posttrain.screening import contaminated, question_hashes, text_hash
from marin.posttrain.shapes import question_of
from marin.posttrain.tokenizing_config import SampleSource, TokenizeSamplesConfig

USUAL_SHARE, USUAL_MOST = 0.05, 1000  # of a source's prompts, to hold out
_ROWS_FILE = "rows.npy"
# A shard's rows are those of a table, followed by these columns.
_TRAINED, _FITS, _PROMPT = -3, -2, -1
_REASONS = ("too_long", "contaminated", "malformed", "only_calls", "unwritten_calls")
_NOUNS = {"chats": "conversation", "preferences": "pair", "prompts": "prompt"}


@dataclass(frozen=True)
class _Task:
    number: int
    shard: Shard
    kind: str
    tokenizer: UPath
    context: int | None
    allowed: int  # how many samples the template may refuse
    evaluation: UPath | None
    questions: np.ndarray


@dataclass(frozen=True)
class _Encoded:
    """A shard that has been tokenized."""

    source: SampleSource
    part: str
    summary: Json
    rows: np.ndarray


def write_examples(config: TokenizeSamplesConfig, ctx: Context) -> None:
    shards = _encode_all(config, ctx)
    by_source = {source: [shard for shard in shards if shard.source is source] for source in config.sources}
    rows_of = {source: np.concatenate([shard.rows for shard in own]) for source, own in by_source.items()}
    held = np.concatenate([_held_prompts(each, rows[:, _PROMPT], config.held_out) for each, rows in rows_of.items()])
    has_held_files = any(source.is_held_out for source in config.sources)

    tables: dict[str, list[np.ndarray]] = {TRAIN: [], HELD_OUT: []}
    sources: list[Json] = []
    for source, rows in rows_of.items():
        fits, is_held = rows[:, _FITS] > 0, np.isin(rows[:, _PROMPT], held)
        # Where the user's own files are the held-out part, other examples with their prompts are in neither part.
        is_copy = is_held & (has_held_files and not source.is_held_out)
        train, held_out = rows[fits & ~is_held], rows[fits & is_held & ~is_copy]
        tables[TRAIN].append(train[:, :_TRAINED])
        tables[HELD_OUT].append(held_out[:, :_TRAINED])
        figures = {
            "name": source.name,
            "weight": source.weight or len(train),
            "examples": len(train),
            "tokens": int(train[:, LENGTHS:_TRAINED].sum()),
            "trained_tokens": int(train[:, _TRAINED].sum()),
            "held_out": len(held_out),
            "held_out_copies": int((fits & is_copy).sum()),
            **_left_out(source, rows, [shard.summary for shard in by_source[source]]),
        }
        _report(source, figures, config, ctx)
        sources.append(figures)

    for name, pieces in tables.items():
        write_array(ctx.output / f"{name}.npy", np.concatenate(pieces))
    total = sum(figures["weight"] for figures in sources)
    stats = {
        "format": FORMAT,
        "kind": config.kind,
        "context": config.context,
        "bytes": sum(shard.summary["bytes"] for shard in shards),
        "sources": [figures | {"weight": figures["weight"] / total} for figures in sources],
        "shards": [{"part": shard.part, "source": shard.source.name} for shard in shards],
    }
    write_json(ctx.output / STATS, stats)


def _encode_all(config: TokenizeSamplesConfig, ctx: Context) -> list[_Encoded]:
    _template(config.tokenizer.path, config.tokenizer.label)  # a fault of the template shows once, and with no line
    questions, evaluation = question_hashes(config.tasks), config.evaluation.path if config.evaluation else None
    shards = [(source, shard) for source in config.sources for shard in list_shards(source.samples)]
    tasks = [
        _Task(
            number=number,
            shard=shard,
            kind=config.kind,
            tokenizer=config.tokenizer.path,
            context=config.context,
            allowed=source.max_bad_records,
            evaluation=None if source.is_held_out else evaluation,
            questions=questions,
        )
        for number, (source, shard) in enumerate(shards)
    ]
    index_bytes = sum(file.stat().st_size for file in config.evaluation.files) if config.evaluation else 0
    summaries = dict(map_shards(ctx, _encode_shard, tasks, memory=index_bytes))
    parts = ctx.parts
    tables = fetch_all(read_array, [parts[part] / _ROWS_FILE for part in summaries])
    return [
        _Encoded(source, part, summaries[part], rows)
        for (source, _), part, rows in zip(shards, summaries, tables, strict=True)
    ]


def _template(tokenizer: UPath, label: str = "") -> ChatTemplate:
    if template := load_chat_template(tokenizer):
        return template
    raise MarinError(
        f"{label} has no chat template. If its model has one, an earlier release stored the tokenizer without it. "
        f"Copy it again with --rerun '^{label.removesuffix('/tokenizer')}/(fetch|tokenizer)$'."
    )


def _held_prompts(source: SampleSource, prompts: np.ndarray, wanted: float | None) -> np.ndarray:
    """The source's prompts of lowest hash. The choice depends neither on the file's order nor on the model."""
    distinct = np.unique(prompts)
    if source.is_held_out:
        return distinct
    if wanted is None:
        return distinct[: min(int(USUAL_SHARE * len(distinct) + 0.5), USUAL_MOST)]
    return distinct[: int(wanted) if wanted >= 1 or not wanted else max(1, round(wanted * len(distinct)))]


def _left_out(source: SampleSource, rows: np.ndarray, summaries: list[Json]) -> Json:
    """How many of the source's records are left out for each reason, and where the first of each is."""
    read = read_stats(source.samples)
    counts = {reason: sum(each["counts"].get(reason, 0) for each in summaries) for reason in _REASONS}
    first = {reason: where for each in reversed(summaries) for reason, where in each["first"].items()}
    for skipped in read["skipped_samples"][:1]:
        first["malformed"] = f"{skipped['file']}, {skipped['place']}: {skipped['problem']}"
    counts["malformed"] += read["skipped"]
    longest = int(rows[:, LENGTHS:_TRAINED].max(initial=0))
    return counts | {"empty": read["empty"], "longest": longest, "first": first}


def _report(source: SampleSource, figures: Json, config: TokenizeSamplesConfig, ctx: Context) -> None:
    """Warn of whatever was left out, and fail if that is everything or more than the source allows."""
    noun, first = _NOUNS[config.kind], figures["first"]
    if figures["malformed"] > source.max_bad_records:
        raise MarinError(
            f"{figures['malformed']} records of {source.name} are bad, and `max_bad_records` allows "
            f"{source.max_bad_records}. The first is in {first['malformed']}."
        )
    reasons = {
        "too_long": f"over {config.context} tokens (the longest has {figures['longest']}, so raise `context`)",
        "contaminated": "with text of an evaluation set",
        "held_out_copies": "with a prompt that is held out",
        "empty": "with nothing to learn from",
        "only_calls": "whose answer is a tool call, which the model's chat template does not write",
        "malformed": "malformed",
    }
    listed = "; ".join(
        f"{plural(figures[reason], noun)} {words}" + (f", first in {first[reason]}" if reason in first else "")
        for reason, words in reasons.items()
        if figures[reason]
    )
    if not figures["held_out" if source.is_held_out else "examples"]:
        held = [f"{plural(figures['held_out'], noun)} held out, so lower `held_out`"] * bool(figures["held_out"])
        raise MarinError(f"Nothing is left of {source.name}: {'; '.join(filter(None, [listed, *held]))}.")
    print(f"{source.name}: {plural(figures['examples'], noun)} to train on, and {figures['held_out']:,} held out.")
    if listed:
        ctx.warn(f"Left out of {source.name}: {listed}.")
    if figures["unwritten_calls"]:
        ctx.warn(
            f"The model's chat template does not write tool calls, so they are missing from "
            f"{plural(figures['unwritten_calls'], noun)} of {source.name}, first in {first['unwritten_calls']}. "
            "Their turns are not trained on. Write them into the messages' text with a `transform`."
        )


def _encode_shard(task: _Task, folder: UPath) -> Json:
    template, rows, offset = _template(task.tokenizer), [], 0
    counts, first = collections.Counter[str](), dict[str, str]()

    def note(reason: str, where: str) -> None:
        counts[reason] += 1
        first.setdefault(reason, where)

    with (folder / EXAMPLES_FILE).open("wb") as file, shared_index(task.evaluation, unicode=True) as index:
        for batch in read_batches(task.shard):
            samples = list(map(Sample.of, batch.texts))
            quoting = contaminated(samples, index, task.questions) if task.evaluation else [False] * len(samples)
            for sample, quotes in zip(samples, quoting, strict=True):
                if quotes:
                    note("contaminated", sample.where)
                    continue
                try:
                    sequences = _sequences(sample, task.kind, template)
                except MarinError as error:
                    note("malformed", problem := f"{sample.where}: {as_problem(error)}")
                    if counts["malformed"] > task.allowed:
                        remedy = f"Fix it, or let the source skip more with `max_bad_records` (now {task.allowed})."
                        raise MarinError(f"{problem}. {remedy}") from None
                    continue
                lengths = [len(ids) for ids, _ in sequences]
                if not sequences:
                    note("only_calls", sample.where)
                    continue
                if not (fits := task.context is None or max(lengths) <= task.context):
                    note("too_long", sample.where)
                elif _loses_calls(sample, template):
                    note("unwritten_calls", sample.where)
                data = packed(sequences, sample.where, sample.record) if fits else b""
                file.write(data)
                trained = sum(int(marks.sum()) for _, marks in sequences)
                rows.append([task.number, offset, offset + len(data), *lengths, trained, fits, _prompt_hash(sample)])
                offset += len(data)
    columns = LENGTHS + (2 if task.kind == "preferences" else 1) - _TRAINED
    write_array(folder / _ROWS_FILE, np.array(rows, np.int64).reshape(-1, columns))
    return {"bytes": offset, "counts": counts, "first": first}


def _loses_calls(sample: Sample, template: ChatTemplate) -> bool:
    return any(template.unwritten_calls(messages, sample.tools) for messages in sample.conversations)


def _sequences(sample: Sample, kind: str, template: ChatTemplate) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each sequence's ids and marks. There are none if an answer is nothing but calls that the template passes over."""
    if kind == "prompts":
        ids = np.array(template.prompt(sample.conversations[0], sample.tools), np.int32)
        return [(ids, np.zeros(len(ids), bool))]
    sequences = [template.conversation(messages, sample.tools) for messages in sample.conversations]
    if all(trained.any() for _, trained in sequences):
        return sequences
    if _loses_calls(sample, template):
        return []
    raise MarinError("The chat template writes nothing for its answer.")


def _prompt_hash(sample: Sample) -> int:
    """The same for all answers to one prompt, in chats, pairs and prompts alike, and under any system turn."""
    asked = [turn["content"] for turn in question_of(sample.conversations[0]) if turn["role"] == "user"]
    return text_hash("\0".join(asked or [turn["content"] for turn in sample.conversations[0]])) >> 1
