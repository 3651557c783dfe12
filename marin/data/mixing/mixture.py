"""The step that turns a phase's weights into a plan, and says what each source will give."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from marin import Context, ExecutorStep, Input, added
from marin.basics.numeric import six_digits
from marin.data.corpus import Corpus
from marin.data.selection import EVERYTHING, QUALITY_LEVELS, check_weights, parse_selector, read_weights
from marin.data.settings import require_range
from marin.data.spec import check_mixture, sources_of
from marin.data.stored.shards import Json, fetch_all, read_json, read_stats, write_json
from marin.data.tokens.tokenizer import read_tokenizer
from marin.errors import MarinError
from marin.executor.planning.copies import same_data
from marin.executor.upkeep.named import Prefix, Result, result_file

if TYPE_CHECKING:
    from marin.data.mixing.apportion import Stock

PLAN, ACCOUNT, _DRAWN = "plan.json", "mixture.json", "drawn.json"
EPOCHS = "epochs.json"  # in a training step's result
HARMLESS_EPOCHS = 4  # Muennighoff et al. 2023, "Scaling Data-Constrained Language Models"


@dataclass(frozen=True)
class Mixture:
    """A planned mixture, as a training config holds it.

    The plan has weights and no number of tokens, so another budget retrains nothing unless it changes the weights.
    """

    plan: Input
    sources: Mapping[str, Input]

    @property
    def step(self) -> ExecutorStep:
        if self.plan.step is None:
            raise MarinError("A mixture knows its step only while the experiment is being declared.")
        return self.plan.step

    def place_of(self, pool: tuple[str, int]) -> tuple[str, int]:
        """A pool's identity within a run: its source's name and digest, and its cell.

        The name is not enough, since two phases may draw on different corpora that use the same name.
        """
        return f"{pool[0]} {self.sources[pool[0]].digest}", pool[1]


@dataclass(frozen=True)
class MixConfig:
    """What a mix step plans.

    `portion` is the share of the run that is done when this phase ends. The phase may use that share of `max_epochs`.
    """

    phase: str
    sources: Mapping[str, Input]
    tokenizer: Input
    weights: Mapping[str, float] | Input
    tokens: int
    context: int
    max_epochs: float | None
    portion: float
    previous: Input | None
    # For a source whose name an earlier phase gave to other data: the name under which its draws are added up.
    counted_as: Mapping[str, str] = added({})
    fewest_sequences: int | None = added(None)  # in any run's phase, to check weights that a step has written

    def __post_init__(self) -> None:
        require_range("context", self.context, 1)
        require_range("tokens", self.tokens, self.context, 2**62)

    @property
    def epochs(self) -> float:
        """How often a pool may have been read by the end of this phase."""
        return self.max_epochs * self.portion if self.max_epochs else math.inf

    def counted_under(self, pool: tuple[str, int]) -> tuple[str, int]:
        return self.counted_as.get(pool[0], pool[0]), pool[1]


def read_mixture(result: Result, *, prefix: Prefix = None) -> Json:
    """A mix step's account: `phase`, `tokens`, `max_epochs`, `warnings`, and rows of tokens, shares and epochs.

    The rows are by `sources`, `topics`, `quality`, and by `weights`, which also have `requested` and `realised`.
    """
    return read_json(result_file(result, ACCOUNT, prefix))


def read_epochs(run: Result, *, prefix: Prefix = None) -> list[Json]:
    """What a finished training step's run has really read: an account like `read_mixture`'s for each of its mixtures.

    It is empty for a run that the first release trained.
    """
    file = result_file(run, "run.json", prefix).with_name(EPOCHS)
    return read_json(file)["phases"] if file.exists() else []


def pool_sizes(sources: Mapping[str, Input]) -> dict[tuple[str, int], int]:
    """The tokens in each cell of each source, without the empty cells."""
    sizes = fetch_all(lambda result: read_stats(result)["cell_tokens"], list(sources.values()))
    return {
        (name, cell): tokens
        for name, cells in zip(sources, sizes, strict=True)
        for cell, tokens in enumerate(cells)
        if tokens
    }


def stock_of(config: MixConfig) -> "Stock":
    """What a phase can draw on."""
    from marin.data.mixing.apportion import Stock

    sizes, used = pool_sizes(config.sources), _drawn_before(config)[1]
    return Stock(sizes, {pool: used.get(config.counted_under(pool), 0) for pool in sizes})


def _drawn_before(config: MixConfig) -> tuple[int, dict[tuple[str, int], int]]:
    """The sequences of the earlier phases, and the tokens that those took from each pool."""
    earlier: Json = read_json(config.previous.path / _DRAWN) if config.previous else {"sequences": 0, "pools": []}
    return earlier["sequences"], {(name, cell): tokens for name, cell, tokens in earlier["pools"]}


def plan_mixture(config: MixConfig, ctx: Context) -> None:
    from marin.data.mixing.apportion import account, draw, weigh_pools

    (first, used), stock, weights = _drawn_before(config), stock_of(config), _weights_of(config)
    groups = weigh_pools(weights, stock, config.tokens, config.epochs)

    sequences = config.tokens // config.context
    drawn = draw(list(groups.values()), first, sequences, config.context)
    figures = account(weights, stock, drawn, {key: sum(group.values()) for key, group in groups.items()})
    for row in figures["weights"]:
        if not row["tokens"]:
            remedy = "Raise `max_epochs`" if row["capped"] else "Raise it"
            raise MarinError(f"The weight of {row['name']!r} would get no sequence. {remedy}, or remove the weight.")

    info = read_tokenizer(config.tokenizer)
    pools = [[[*pool, weight] for pool, weight in group.items()] for group in groups.values()]
    write_json(ctx.output / PLAN, {"bos_id": info.bos_id, "eos_id": info.eos_id, "groups": pools})
    warnings = _warnings(config, figures)
    for warning in warnings:
        ctx.warn(warning)
    summary = {"phase": config.phase, "max_epochs": config.max_epochs, "warnings": warnings}
    write_json(ctx.output / ACCOUNT, summary | figures)
    used |= {config.counted_under(pool): stock.used[pool] + tokens for pool, tokens in drawn.items()}
    totals = [[*place, used[place]] for place in sorted(used)]
    write_json(ctx.output / _DRAWN, {"sequences": first + sequences, "pools": totals})


def _weights_of(config: MixConfig) -> Mapping[str, float]:
    """The mixture's weights.

    Those that a step has written are checked here, since they did not exist at declaration.
    """
    if not isinstance(config.weights, Input):
        return config.weights
    topics = len(read_stats(next(iter(config.sources.values())))["cell_tokens"]) // QUALITY_LEVELS
    written = read_weights(config.weights)
    try:
        check_weights(written, config.sources, topics)
        weights = {key: float(written[key]) for key in sorted(written) if written[key]}
        _check_smallest_weight(weights, config.phase, config.fewest_sequences or 0)
    except MarinError as error:
        raise MarinError(f"In the weights of {config.weights.label}: {error}") from None
    return weights


def _warnings(config: MixConfig, figures: Json) -> list[str]:
    """Warn of weights that `max_epochs` has lowered, or of many repeats where there is no `max_epochs`."""
    capped = [
        f"{row['name']!r} gets {row['realised']:.3g} of {config.phase}ing and not {row['requested']:.3g}, to stay "
        f"within `max_epochs` ({config.max_epochs:g})."
        for row in figures["weights"]
        if row["capped"]
    ]
    return capped if config.max_epochs else repetition_warnings(figures, config.phase)


def repetition_warnings(figures: Json, phase: str) -> list[str]:
    row = max(figures["weights"], key=lambda row: row["total_epochs"])
    if row["total_epochs"] <= HARMLESS_EPOCHS:
        return []
    data = "The corpus" if row["name"] == EVERYTHING else repr(row["name"])
    return [
        f"{data} has {row['available']:,} tokens, and is repeated {row['total_epochs']:,.1f} times by the end of "
        f"{phase}ing. Beyond about {HARMLESS_EPOCHS}, a model starts to memorize, and losses and forecast "
        "suffer. Add data, train on fewer tokens, or state the most that you accept as `max_epochs`."
    ]


def mix(
    name: str,
    corpus: Corpus,
    phase: str = "pretrain",
    *,
    tokens: int,
    context: int,
    run_tokens: int | None = None,
    previous: Mixture | None = None,
    weights: Mapping[str, float] | Input | None = None,
    shortest: int | None = None,
) -> Mixture:
    """Plan `tokens` of a run of `run_tokens`, after those of `previous`, with the spec's weights or with `weights`.

    `shortest` is this phase's length in the smallest run that will use the mixture, such as a rung. The weights may
    be a JSON file that a step writes.
    """
    spec = corpus.spec
    weights = weights or spec.mixture.get(phase) or {EVERYTHING: 1.0}
    check_mixture(spec, phase, weights, corpus.topic_count)
    sequences = min(tokens, shortest or tokens) // context
    named: set[str | None] = {None}  # any source
    if not isinstance(weights, Input):
        weights = {key: float(weight) for key, weight in weights.items() if weight}
        _check_smallest_weight(weights, phase, sequences)
        named = {parse_selector(key).source for key in weights}

    sources = {source: corpus.cells[source] for source in sources_of(spec, phase) if named & {source, None}}
    earlier = list(_phases_up_to(previous))
    done = tokens + sum(each.tokens for each in earlier)
    config = MixConfig(
        phase,
        sources,
        corpus.tokenizer,
        weights,
        tokens,
        context,
        spec.max_epochs,
        portion=six_digits(min(1.0, done / run_tokens)) if run_tokens else 1.0,
        previous=previous.step.output if previous else None,
        counted_as={
            source: own for source, cells in sources.items() if (own := _counted_as(source, cells, earlier)) != source
        },
        fewest_sequences=sequences if isinstance(weights, Input) else None,
    )

    facts: Json = {"tokens_needed": tokens}
    stated = [getattr(spec.sources[source], "tokens", None) for source in sources]
    if all(stated):
        held = sum(filter(None, stated))
        facts |= {"tokens_held": int(held), "epochs": six_digits(tokens / held)}
    return Mixture(ExecutorStep(name, plan_mixture, config, version="1", facts=facts).output / PLAN, sources)


def _phases_up_to(mixture: Mixture | None) -> Iterator[MixConfig]:
    step = mixture.step if mixture else None
    while step:
        yield step.config
        step = step.config.previous.step if step.config.previous else None


def _counted_as(source: str, cells: Input, earlier: list[MixConfig]) -> str:
    """The name under which a source's epochs are counted.

    It continues an earlier phase's count only if that phase drew on the same data, and not just on the same name.
    """
    namesakes = [phase for phase in earlier if source in phase.sources]
    for phase in namesakes:
        if same_data(phase.sources[source], cells):
            return phase.counted_as.get(source, source)
    return f"{source} of phase {len(earlier) + 1}" if namesakes else source


def _check_smallest_weight(weights: Mapping[str, float], phase: str, sequences: int) -> None:
    """Refuse a weight that comes to under two sequences. Rounding at both ends of a phase could leave it none."""
    key = min(weights, key=weights.__getitem__)
    share = weights[key] / sum(weights.values())
    if len(weights) > 1 and share * sequences < 2:
        raise MarinError(
            f"{key!r} has {share:.3g} of the {phase} mixture, which is {share * sequences:.2g} of a run's "
            f"{sequences:,} sequences. Raise it to {2 / max(sequences, 2):.3g} or more, or remove it."
        )
