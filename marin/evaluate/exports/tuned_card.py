"""The card of a checkpoint of `sft`, `dpo` or `rl`: every stage that it has been through, and on what data."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from marin.basics.stored import read_stored
from marin.evaluate.exports.config import ExportConfig
from marin.evaluate.exports.model_card import (
    Loader,
    card_table,
    heading_blocks,
    model_blocks,
    percent,
    score_blocks,
    source_origin,
    start_in_words,
    use_blocks,
)
from marin.evaluate.scores import Scores
from marin.train import Run
from marin.train.records.run_records import FEED, RunRecord
from marin.train.tuning.lineage import Stage, stages_before
from marin.train.tuning.spec import DATA_FILE, NOT_HELD_OUT, TITLES

type Origins = dict[str, tuple[str | None, str]]  # each source's data set on the hub, and the card's words for it


def tuned_card(config: ExportConfig, record: RunRecord, run: Run, scores: Scores | None, *, loader: Loader) -> str:
    stages = [*stages_before(record.store, record.attempt), Stage(record, run.step)]
    origins = [_origins(stage.record) for stage in stages]
    data_sets = sorted({data_set for each in origins for data_set, _ in each.values() if data_set})
    started_from = record.open_model(config.origin)
    start = start_in_words(started_from, record.first_weights)
    blocks = [
        *heading_blocks(config, loader, started_from, data_sets),
        *model_blocks(record.shape, (run.total_params, run.params), config.dtype, ("Started from", start), stages),
        *use_blocks(record.shape, loader, chats=True),
        *_training(stages, origins),
        *_data(config, record),
        *_outcome(run, stages[-1].kind),
        *score_blocks(scores, config.dtype, from_open_model=started_from is not None),
    ]
    return "\n\n".join(blocks) + "\n"


def _origins(record: RunRecord) -> Origins:
    if (examples := record.inputs.get("lessons.examples")) is None:
        return {}
    start = record.producer(examples).start
    sources = enumerate(start.identity["config"]["sources"])
    return {each["name"]: source_origin(record, start.inputs[f"sources[{index}].samples"]) for index, each in sources}


def _training(stages: Sequence[Stage], origins: Sequence[Origins]) -> Iterator[str]:
    yield "## Post-training"
    rows = []
    for stage, sources in zip(stages, origins, strict=True):
        config, optimizer = stage.record.config, stage.record.config["optimizer"]
        settings = {"batch": config["batch"], "context": config["model"]["context"], "lr": optimizer["lr"]}
        settings |= {name: value for name, value in config["method"].items() if name not in ("$class", "kind")}
        listed = ", ".join([optimizer["$class"], *(f"{name} {value}" for name, value in settings.items())])
        data = "; ".join(f"{name} ({words})" for name, (_, words) in sources.items())
        updates = f"{stage.updates:,}" + (f" of {config['steps']:,}" if stage.updates < config["steps"] else "")
        rows.append((TITLES[stage.kind], stage.record.attempt.entry.name, updates, listed, data))
    yield card_table(("Stage", "Step", "Updates", "Settings", "Data"), rows)


def _data(config: ExportConfig, record: RunRecord) -> Iterator[str]:
    if not (file := config.checkpoint.path / FEED / DATA_FILE).exists():
        return
    yield "## Data"
    yield "The examples that the last stage could draw on, each source's share of its draws, and what was left out."
    is_screened = "evaluation" in record.producer(record.inputs["lessons.examples"]).start.inputs
    rows = [
        (
            each["name"],
            percent(each["weight"]),
            *(f"{each[count]:,}" for count in ("examples", "held_out", "too_long")),
            f"{each['contaminated']:,}" if is_screened else "Not checked",
        )
        for each in read_stored(file)["sources"]
    ]
    yield card_table(("Source", "Share", "Examples", "Held out", "Too long", "Overlap an evaluation set"), rows)


def _outcome(run: Run, kind: str) -> Iterator[str]:
    yield "## Outcome"
    if not run.finished:
        yield f"This checkpoint is from update {run.step:,} of {run.total_steps:,}, so it is not the run's outcome."
    evaluations = [each for each in (run.initial, *run.evaluations[-1:]) if each]
    if NOT_HELD_OUT in evaluations[-1].losses:
        yield "Nothing was held out of the last stage, so these figures are of the data that it trained on."
    else:
        yield "The last stage's own figures, on its held-out examples."
    # The loss that `rl` records is that of its own samples, which says nothing of how good they are.
    columns = [({} if kind == "rl" else {"loss": each.loss}) | each.figures for each in evaluations]
    rows = [(name.replace("_", " ").capitalize(), *(f"{each[name]:.4f}" for each in columns)) for name in columns[-1]]
    yield card_table(("", *(f"After update {each.step:,}" if each.step else "Before" for each in evaluations)), rows)
