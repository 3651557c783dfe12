"""What was trained, in the few lines that a reader needs to repeat it. All of it comes from the run's records."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from marin.data.tokens.tokenizer import TrainTokenizerConfig
from marin.errors import MarinError
from marin.executor.upkeep.catalog import label_of
from marin.model import OptimizerConfig
from marin.model.optimizers.schedules import WSD, Cooling, Cosine, Linear
from marin.train import Run
from marin.train.records.run_records import Reference, RunRecord, checkpoint_in_words, settings_of

_SHAPE = ("family", "width", "layers", "heads", "head_size", "context", "window", "rope_theta")
_PARTS = ("attention", "feed_forward", "router")
_EXPERTS = ("experts", "experts_per_token", "expert_width", "shared_experts")


def describe_setup(run: Run, record: RunRecord) -> dict[str, str]:
    """The report's lines on what was trained, by label. `record` is that of the run's last training step."""
    settings = run.config
    dense = settings.get("model.dense")
    routed = not (dense or settings.get("model.feed_forward"))
    shape = [f"model.{name}" for name in (*_SHAPE, *_PARTS, *(_EXPERTS if routed else ()))]
    shape += [name for name in settings if name.startswith("model.fields.")]  # of one of Levanter's models
    objective = _listed(settings, _below("objective", settings))
    start = record.first_weights
    return {
        "Seed": str(settings["seed"]),
        "Shape": _listed(settings, shape) + (", dense" if dense else ""),
        **({"Started from": _model_in_words(start)} if start else {}),
        **({"Loss": objective} if objective else {}),
        "Batch": _batches(run, record),
        "Learning rates": _rates(record),
        "Tokenizer": f"{settings['model.vocab_size']:,} tokens, {_tokenizer(record)}",
        "Commit": _commits(record),
    }


def _listed(settings: Mapping[str, Any], names: list[str]) -> str:
    given = [name for name in names if settings.get(name) is not None]
    return ", ".join(f"{name.rpartition('.')[2]} {settings[name]}" for name in given)


def _below(field: str, settings: Mapping[str, Any]) -> list[str]:
    return [name for name in settings if name.partition(".")[0] == field]


def _model_in_words(model: Reference) -> str:
    name = checkpoint_in_words(label_of(model["step"], model["key"]), model.get("part"))
    return f"{name}, whose own training is not counted here"


def _rates(record: RunRecord) -> str:
    """The rates as the run began, and as each fork or cooldown changed them."""
    stretches: list[tuple[str, int]] = []
    for phase in reversed(record.ancestry()):
        rates = _rates_in(settings_of(phase.attempt.start))
        if not stretches or stretches[-1][0] != rates:
            stretches.append((rates, phase.config["start_step"]))
    return "; then ".join(f"from update {step + 1:,}, {rates}" if step else rates for rates, step in stretches)


def _rates_in(settings: Mapping[str, Any]) -> str:
    """One training step's peak rates and schedule, without the settings that its schedule ignores."""
    schedule, optimizer = settings["schedule"], settings["optimizer"]
    cools, decays = schedule == Cooling.__name__, schedule in (Linear.__name__, WSD.__name__, Cosine.__name__)
    endings = ("lr",) if cools else ("lr", "warmup", "ratio") if decays else ("lr", "warmup")
    rates = _listed(settings, [name for name in settings if name.startswith("optimizer.") and name.endswith(endings)])
    if cools:
        course = f"a cooldown from {settings['schedule.share']:.3g} of that to nothing"
    else:
        course = _listed(settings, _below("schedule", settings))
    optimizer = "the recipe's optimizer" if optimizer == OptimizerConfig.__name__ else optimizer
    return f"{rates}, {course} ({optimizer})"


def _batches(run: Run, record: RunRecord) -> str:
    """The batch as the run began, and each change to it."""
    sizes: list[tuple[str, int]] = []
    for leg in record.legs:
        size = f"{leg.batch:,} sequences of {leg.context:,} tokens"
        if not sizes or sizes[-1][0] != size:
            sizes.append((size, leg.step))
    if record.method:
        sizes.append((f"{record.config['batch']:,} rows of {record.shape['context']:,} tokens", 0))
    stretches = ", then ".join(f"{size} from update {step + 1:,}" if step else size for size, step in sizes)
    return f"{stretches}; {run.total_steps:,} updates in all"


def _tokenizer(record: RunRecord) -> str:
    try:
        reference = record.tokenizer
        config = record.producer(reference).start.identity["config"]
    except (MarinError, KeyError):  # the run was copied here without its data, or its mixture is the user's own
        return "of which the store has no record"
    config = config if isinstance(config, dict) else {}  # a user's own step may have any config
    kind = "BPE trained on the corpus" if config.get("$class") == TrainTokenizerConfig.__name__ else config.get("name")
    return f"{kind or 'from files'} ({label_of(reference['step'], reference['key'])})"


def _commits(record: RunRecord) -> str:
    """The state of the script's repository in each attempt that trained, since a long run may span several."""
    states = []
    for phase in reversed(record.ancestry()):
        for attempt in phase.attempt.entry.run_attempts(phase.attempt.run):
            if git := attempt.start.environment.get("git"):
                states.append(f"{git['commit']}{' with uncommitted changes' if git['dirty'] else ''}")
            else:
                states.append("none on record, as git knew of no repository around the script")
    return "; then ".join(dict.fromkeys(states))
