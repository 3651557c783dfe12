"""An export's README.md, from the records of its run. It is made to be published, so it names no private place."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import yaml

from marin import Input
from marin.basics.formatting import markdown_escaped, printable, quantity
from marin.basics.stored import read_stored
from marin.data import read_mixture
from marin.data.curation.step import CurateConfig
from marin.data.reading.step import SnapshotConfig
from marin.data.spec import PHASE_TITLES, ReadConfig
from marin.data.topics.cells import SortConfig
from marin.errors import MarinError
from marin.evaluate.exports.config import ExportConfig
from marin.evaluate.exports.pytorch import MODEL_FILE
from marin.evaluate.scores import Scores, TaskScore
from marin.executor.config.differences import config_differences
from marin.model import LevanterModel
from marin.posttrain.reading import ReadSamplesConfig
from marin.scaling.results import Forecast, error_text, forecast_error
from marin.scaling.verdict import judge_run
from marin.train import Run
from marin.train.config import trained_legs
from marin.train.records.run_records import RecordedLeg, Reference, RunRecord, checkpoint_in_words, own_parts
from marin.train.tuning.lineage import Stage, stages_before
from marin.train.tuning.spec import TITLES

type Loader = Literal["transformers", "remote code", "marin"]  # the least that it takes to load an export

_HUB_DATA_SET = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:[/@]|$)", re.ASCII)
_PHASES = PHASE_TITLES | {"train": "Training", "fork": "Fork", "cooldown": "Cooldown", "ramp": "Larger batch"}


@dataclass(frozen=True)
class _Phase:
    leg: RecordedLeg
    title: str
    stop: int
    mixture: dict[str, Any]
    sources: dict[str, dict[str, Any]]  # the mixture's rows that have a share, each with a reference to its `result`


def model_card(config: ExportConfig, record: RunRecord, run: Run, scores: Scores | None, *, loader: Loader) -> str:
    phases = list(_phases(record, run.step, config.mixtures))
    origins = {name: source_origin(record, row["result"]) for phase in phases for name, row in phase.sources.items()}
    started_from = record.open_model(config.origin)
    data_sets = sorted({data_set for data_set, _ in origins.values() if data_set})
    start = start_in_words(started_from, record.first_weights)
    stages = stages_before(record.store, record.attempt)
    blocks = [
        *heading_blocks(config, loader, started_from, data_sets),
        *model_blocks(record.shape, (run.total_params, run.params), config.dtype, ("Started from", start), stages),
        *use_blocks(record.shape, loader),
        *_training(record, run, phases),
        *_data([phase for phase in phases if phase.leg.kind != "ramp"], origins),
        *outcome_blocks(run, record.forecast_step()),
        *score_blocks(scores, config.dtype, from_open_model=started_from is not None),
    ]
    return "\n\n".join(blocks) + "\n"


def card_without_run(
    config: ExportConfig, shape: dict[str, Any], stages: Sequence[Stage], scores: Scores | None, *, loader: Loader
) -> str:
    """The card of an average, of an open model or of another export. No one run's records describe it."""
    assert config.model is not None
    started_from = read_stored(config.origin.path) if config.origin else None
    params = config.model.total_params, config.model.active_params
    blocks = [
        *heading_blocks(config, loader, started_from, []),
        *model_blocks(shape, params, config.dtype, ("Made from", config.about or ""), stages),
        *([_text(f"It descends from this model: {start_in_words(started_from, None)}.")] if started_from else []),
        *use_blocks(shape, loader, chats=bool(stages)),
        *score_blocks(scores, config.dtype, from_open_model=started_from is not None),
    ]
    return "\n\n".join(blocks) + "\n"


def heading_blocks(
    config: ExportConfig, loader: Loader, started_from: dict[str, Any] | None, data_sets: list[str]
) -> Iterator[str]:
    front_matter = {
        "library_name": "marin" if loader == "marin" else "transformers",
        "pipeline_tag": "text-generation",
        "license": config.license,
        "base_model": started_from and started_from["name"],
        "datasets": data_sets,
        "tags": ["marin"],
    }
    yield f"---\n{yaml.safe_dump({name: value for name, value in front_matter.items() if value}, sort_keys=False)}---"
    yield f"# {_text(config.title)}"


def start_in_words(open_model: dict[str, Any] | None, first_weights: Reference | None) -> str:
    """What a run started from. A model of Marin's may itself descend from an open one."""
    is_as_fetched = first_weights and first_weights.get("subpath")  # an average or an export is a whole output
    own_model = None if is_as_fetched else first_weights
    names = [checkpoint_in_words(own_model["step"], own_model.get("part"))] if own_model else []
    if open_model:
        commit = f" at commit {open_model['commit']}" if open_model["commit"] else ""
        names.append(f"{open_model['name'] or 'An open model, from a folder'}{commit}")
    if not names:
        return "Random weights"
    licence = ", and its licence applies" if open_model else ""
    return f"{'. Before that: '.join(names)}. Its own training is not counted here{licence}"


def _phases(record: RunRecord, step: int, at_hand: Sequence[Input]) -> Iterator[_Phase]:
    """The phases that the checkpoint of `step` has trained in. A leg that a fork left without updates is skipped."""
    versions: dict[str, list[str]] = {}  # two corpora may give one name to different data
    for leg, stop in trained_legs(record.legs, step):
        mixture, sources = read_mixture(record.resolve(leg.plan, at_hand)), {}
        for row in (row for row in mixture["sources"] if row["share"]):
            name, result = row["name"], leg.sources[row["name"]]
            versions[name] = list(dict.fromkeys([*versions.get(name, ()), result["digest"]]))
            number = versions[name].index(result["digest"]) + 1
            sources[name if number == 1 else f"{name} ({number})"] = row | {"result": result}
        yield _Phase(leg, _PHASES[leg.kind], stop, mixture, sources)


def model_blocks(
    model: dict[str, Any], params: tuple[int, int], dtype: str, origin: tuple[str, str], stages: Sequence[Stage]
) -> Iterator[str]:
    """`params` are the total and the active ones, `origin` is the table's last row, and `stages` its post-training."""
    if stages:
        kinds = ", then ".join(TITLES[kind].lower() for kind, _ in itertools.groupby(stage.kind for stage in stages))
        yield f"A model with post-training by Marin: {kinds}. It is only as helpful and safe as its data has made it."
    else:
        yield "A base model, trained with Marin. It continues text; Marin has not tuned it to be helpful or safe."
    if model["$class"] == LevanterModel.__name__:
        kind = f"Levanter's {model['family']}"
    else:
        kind = f"{model['layers']} layers of width {model['width']:,}"
        if model.get("dense"):
            kind += ", dense"
        elif "feed_forward" not in model:
            kind += f", {model['experts_per_token']} of {model['experts']} experts a token"
        kind += "".join(f", its own {role} ({name})" for role, name in own_parts(model).items())
    rows = [
        ("Architecture", kind),
        ("Parameters", f"{quantity(params[0])}, with {quantity(params[1])} active in the layers for a token"),
        ("Context", f"{model['context']:,} tokens"),
        ("Vocabulary", f"{model['vocab_size']:,} tokens"),
        ("Weights", dtype),
        origin,
    ]
    yield card_table(("Model", ""), rows)


def use_blocks(model: dict[str, Any], loader: Loader, chats: bool = False) -> Iterator[str]:
    yield "## Use"
    yield "In this folder:"
    if chats:
        yield f"```sh\nmarin chat .{' --parts FILE.py' if own_parts(model) else ''}\n```"
    if loader != "marin":
        prompt = '[{"role": "user", "content": "Hello!"}]' if chats else '"The"'
        trust = ", trust_remote_code=True" if loader == "remote code" else ""
        call = f'print(pipeline("text-generation", model="."{trust})({prompt}))'
        yield f"```python\nfrom transformers import pipeline\n\n{call}\n```"
    if loader == "remote code":
        yield f"That runs `{MODEL_FILE}`, which is here to be read. Marin itself runs no code from this folder:"
    if loader != "transformers":
        classes = ", ".join(sorted(set(own_parts(model).values())))
        parts = f", parts=[{classes}]" if classes else ""
        call = f'print(load_export("."{parts}).generate("The"))'
        yield f"```python\nfrom marin.evaluate import load_export\n\n{call}\n```"
    if own_parts(model):
        yield "The classes in `parts` are the author's own, and their code is not in this folder."


def _training(record: RunRecord, run: Run, phases: Sequence[_Phase]) -> Iterator[str]:
    yield "## Training"
    flops = float(run.tokens * run.flops_per_token)
    yield (
        f"{run.tokens:,} tokens in {run.step:,} updates, which is about {flops:.3g} FLOPs. "
        "That counts the forward and backward passes of this run alone, without recomputation or repeated work."
    )
    if objective := record.config.get("objective"):
        yield _text(f"It minimised the author's own objective ({objective['$class']}), and not the usual loss alone.")
    rows = [
        (
            phase.title,
            f"{phase.leg.step + 1:,} to {phase.stop:,}",
            f"{phase.leg.batch:,} x {phase.leg.context:,}",
            f"{(phase.stop - phase.leg.step) * phase.leg.batch * phase.leg.context:,}",
        )
        for phase in phases
    ]
    yield card_table(("Phase", "Updates", "Batch x context", "Tokens"), rows)
    for parent, child in itertools.pairwise(reversed(record.ancestry())):
        if changes := _fork_changes(parent, child):
            yield _text(f"It was forked after update {child.config['start_step']:,}: {changes}.")


def _fork_changes(parent: RunRecord, child: RunRecord) -> str | None:
    """In words, what a fork changed about its parent. None if the child is a midtraining step and no fork."""
    at = child.config["start_step"]
    before, fork = ([leg for leg in record.legs if leg.step <= at][-1] for record in (parent, child))
    if fork.kind != "fork":
        return None
    changes = [
        change
        for field in ("optimizer", "steps")
        for change in config_differences(parent.config[field], child.config[field], field)
    ]
    changes += config_differences(before.batch, fork.batch, "batch")
    if before.batch == fork.batch == child.config["batch"] != parent.config["batch"]:
        changes.append("the batch grew no further")
    changes += config_differences(parent.shape["context"], child.shape["context"], "context")
    if skipped := fork.sequence - before.sequence - (at - before.step) * before.batch:
        changes.append(f"{skipped:,} sequences skipped")
    if fork.plan["digest"] != before.plan["digest"]:
        changes.append("a new mixture")
    return "; ".join(change.replace(" -> ", " became ").replace(": ", " ") for change in changes) or "nothing changed"


def _data(phases: Sequence[_Phase], origins: dict[str, tuple[str | None, str]]) -> Iterator[str]:
    yield "## Data"
    sizes = {name: row["available"] for phase in phases for name, row in phase.sources.items()}
    rows = [
        (
            name,
            origin,
            quantity(sizes[name]),
            *(percent(phase.sources[name]["share"] if name in phase.sources else 0) for phase in phases),
        )
        for name, (_, origin) in sorted(origins.items())
    ]
    yield "Each source's size after curation, and its share of each phase's tokens."
    yield card_table(("Source", "From", "Tokens", *(phase.title for phase in phases)), rows)
    for phase in phases:
        if any("=" in row["name"] for row in phase.mixture["weights"]):
            weights = "; ".join(f"{row['name']} has {percent(row['realised'])}" for row in phase.mixture["weights"])
            yield _text(f"{phase.title} weighs documents by topic or quality: {weights}.")


def source_origin(record: RunRecord, reference: Reference) -> tuple[str | None, str]:
    """The hub's data set that a source was read from, if any, and the card's words for it. No path or URL is given."""
    each: Reference | None = reference
    changed = ""
    while each and "step" in each and (entry := record.store.entry(each["step"], each["key"])).attempts:
        start = entry.attempt(each["attempt"]).start
        config = start.identity["config"]
        kind = config.get("$class") if isinstance(config, dict) else None
        if kind == SnapshotConfig.__name__:
            return None, f"Text of installed Python packages{changed}"
        if kind in (ReadConfig.__name__, ReadSamplesConfig.__name__):
            changed = ", transformed" if "transform" in config else changed
            if (each := start.inputs["files"]).get("url"):
                match = _HUB_DATA_SET.match(each["url"])
                return (match[1], match[1] + changed) if match else (None, f"Files from outside the hub{changed}")
        elif kind in (SortConfig.__name__, CurateConfig.__name__):
            each = start.inputs["documents"]
        else:
            return None, "Written by a step of the experiment"
    return None, "Not recorded"


def outcome_blocks(run: Run, since: int) -> Iterator[str]:
    """The card's section on the forecast, which was put on record after `since` updates."""
    yield "## Forecast and outcome"
    rows = []
    if forecast := run.forecast and run.forecast["final"]:
        interval = f"90% interval {forecast['low']:.4f} to {forecast['high']:.4f}"
        rows.append(("Forecast of the final loss", f"{forecast['loss']:.4f} ({interval})"))
        assert run.forecast is not None
        beyond = f"It reaches {run.forecast['extrapolation']:.3g} times beyond its ladder's largest run, in compute."
        when = f"only from update {since + 1:,} on" if since else "before the run started"
        yield f"The forecast was on record {when}. {beyond}"
    else:
        yield "No forecast is on record for this run."
    if run.finished:
        rows.append(("Final loss", f"{run.final_loss:.4f}"))
        if forecast:
            where = "inside" if forecast["low"] <= run.final_loss <= forecast["high"] else "outside"
            error = error_text(forecast_error(forecast["loss"], run.final_loss))
            rows.append(("Error of the forecast", f"{error}, {where} its interval"))
    else:
        yield f"This checkpoint is from update {run.step:,} of {run.total_steps:,}, so it is not the run's outcome."
        rows += [(f"Loss after update {latest.step:,}", f"{latest.loss:.4f}") for latest in run.evaluations[-1:]]
    if rows:
        yield card_table(("Held-out loss", "Nats a token"), rows)
    if run.forecast:
        yield from _verdict(run, run.forecast)


def _verdict(run: Run, on_record: dict[str, Any]) -> Iterator[str]:
    try:
        verdict = judge_run(run, Forecast.from_json(on_record))
    except (MarinError, KeyError, TypeError):  # a fork with another budget, or a forecast from the user's own step
        yield "There is no verdict: the forecast is for a run of another size, or has no ladder on record."
        return
    yield f"**Verdict.** {_text(verdict.summary)}"
    if verdict.caveats:
        yield "\n".join(f"- {_text(caveat)}" for caveat in verdict.caveats)


def score_blocks(scores: Scores | None, dtype: str, *, from_open_model: bool) -> Iterator[str]:
    """The card's section of scores. The card is shared without the report, so it states every caveat itself."""
    yield "## Scores"
    if scores is None:
        yield "No evaluation was attached to this export."
        return
    rounded = "" if dtype == "float32" else f", before its weights were rounded to {dtype}"
    yield f"Of this checkpoint at a context of {scores.context:,} tokens{rounded}, with standard errors."
    sets = [
        (
            name,
            _estimate(each.loss, each.loss_se),
            _estimate(each.bits_per_byte, each.bits_per_byte_se),
            _seen(each.overlapping, each.documents),
        )
        for name, each in _with_unseen(scores.sets)
    ]
    if sets:
        yield card_table(("Text", "Loss", "Bits per byte", "Documents"), sets)
    if lossy := [name for name, each in scores.sets.items() if each.lossy]:
        yield _text(f"The tokenizer loses some of the text of {', '.join(lossy)}, which flatters the bits per byte.")
    if tasks := [row for name, each in _with_unseen(scores.tasks) for row in _task_rows(name, each)]:
        yield card_table(("Task", "Accuracy", "Normalised", "Chance", "Bits per byte", "Shots", "Items"), tasks)
    for name, each in scores.tasks.items():
        if each.written:
            yield _text(f"In {name} the model {each.written.summary}")
        if each.first_prompt is not None:
            shape = f", whose shape is {each.shape}" if each.shape else ""
            answer = f", to be continued with {each.first_answer!r}" if each.first_answer else ""
            yield _text(f"The first prompt of {name}{shape}{answer}:")
            # Indented text is a block of code that nothing inside it can end.
            yield "\n".join(f"    {printable(line)}" for line in each.first_prompt.splitlines())
    if cut := [
        f"{each.truncated:,} of {each.items:,} in {name}" for name, each in scores.tasks.items() if each.truncated
    ]:
        yield _text(f"Some items did not fit the context, and lost their start, examples first: {', '.join(cut)}.")
    if from_open_model:
        yield "The open model that this run started from may have been trained on any of these sets."


def _task_rows(name: str, score: TaskScore) -> Iterator[tuple[str, ...]]:
    style = ".4g" if score.written and not score.written.is_share else ".1%"
    normalised = "" if score.written else _estimate(score.normalised_accuracy, score.normalised_accuracy_se, style)
    chance, bits = "" if score.written else f"{score.chance:.1%}", _estimate(score.bits_per_byte, None)
    accuracy, items = _estimate(score.accuracy, score.accuracy_se, style), _seen(score.overlapping, score.items)
    yield name, accuracy, normalised, chance, bits, str(score.shots), items
    for metric, estimate in score.metrics.items():
        yield f"{name}, {metric}", _estimate(estimate.value, estimate.se, ".1%"), *[""] * 5


def _with_unseen(scores: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, score in scores.items():
        yield name, score
        if score.overlapping and score.unseen:
            yield f"{name}, without the overlap", score.unseen


def _estimate(value: float | None, error: float | None, style: str = ".4f") -> str:
    return "" if value is None else f"{value:{style}}" + ("" if error is None else f" ± {error:{style}}")


def _seen(overlapping: int | None, total: int) -> str:
    return f"{total:,}" + ("" if overlapping is None else f", of which {overlapping:,} overlap the training data")


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _text(text: str) -> str:
    return markdown_escaped(printable(text).replace("\n", " "))


def card_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(map(_text, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])
