"""The configs of training: a whole run, the stretch of it that one step trains, and the machines that it runs on."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field

from marin import Input, Resources, added, unhashed
from marin.basics.number_checks import is_count
from marin.data import Mixture
from marin.errors import MarinError
from marin.model import AdamW, Kernels, LevanterModel, ModelConfig, Objective, Optimizer, OptimizerConfig
from marin.model.parts import check_statements
from marin.train.cards import card_named

EVALUATIONS = 20
# Starting, evaluating and saving compile code or move terabytes, so the watchdog allows each this much extra time.
SLOW_SECONDS = 3600


def _require(holds: bool, name: str, value: object, wanted: str) -> None:
    if not holds:
        raise MarinError(f"The run's {name} is {value!r}. Make it {wanted}.")


@dataclass(frozen=True, kw_only=True)
class Checkpoints:
    """When to save, and what to keep. The last checkpoint of a phase is always kept, and so is any that a fork uses."""

    every_seconds: float = 600  # between rolling checkpoints, each of which replaces the one before
    keep_every: int | None = None  # steps between permanent checkpoints

    def __post_init__(self) -> None:
        _require(self.every_seconds >= 0, "checkpoints.every_seconds", self.every_seconds, "0 or more")
        keeps = self.keep_every is None or is_count(self.keep_every)
        _require(keeps, "checkpoints.keep_every", self.keep_every, "a whole number above 0, or None")


@dataclass(frozen=True, kw_only=True)
class Tracking:
    """Weights & Biases. "auto" is online if the worker is logged in, and offline if not."""

    mode: str = "auto"
    project: str = "marin"
    entity: str | None = None

    def __post_init__(self) -> None:
        modes = ("auto", "online", "offline", "disabled")
        _require(self.mode in modes, "tracking.mode", self.mode, f"one of {', '.join(modes)}")


@dataclass(frozen=True, kw_only=True)
class Operation:
    """Where and how a run is computed. It may change between attempts, and is in no key."""

    resources: Resources = field(default_factory=Resources)
    kernels: Kernels = field(default_factory=Kernels)
    microbatch_tokens: int | None = None  # a device takes its share of a batch in pieces of at most this many tokens
    checkpoints: Checkpoints = field(default_factory=Checkpoints)
    tracking: Tracking = field(default_factory=Tracking)
    watchdog_seconds: float | None = None  # restart after this long without progress
    card: str = "H100"  # as `card_named` takes it, for estimates. To require a card, set `resources.accelerator`
    utilisation: float = 0.241  # the share of the card's peak that estimates assume; the Marin team's run reached it
    profile: bool = False  # each attempt traces a few of its first updates into its logs

    def __post_init__(self) -> None:
        splits = self.microbatch_tokens is None or is_count(self.microbatch_tokens)
        _require(splits, "microbatch_tokens", self.microbatch_tokens, "a whole number above 0, or None")
        object.__setattr__(self, "card", card_named(self.card).name)
        _require(0 < self.utilisation <= 1, "utilisation", self.utilisation, "above 0 and at most 1, as 0.3 for 30%")

    @property
    def flops_per_gpu_hour(self) -> float:
        return card_named(self.card).peak_flops * self.utilisation * 3600

    @property
    def devices(self) -> int:
        return self.resources.nodes * max(1, int(self.resources.gpu))

    @property
    def domains(self) -> int:
        """How many NVLink domains the run spans. Each holds one whole copy of the model."""
        return self.resources.nodes // (self.resources.nodes_per_domain or self.resources.nodes)

    def fitted_to(self, batch: int) -> Operation:
        """This operation on as many of its GPUs as can share a batch of `batch` sequences evenly."""
        if batch % self.devices == 0:
            return self
        resources = self.resources
        gpus, per_domain = self.devices // resources.nodes, resources.nodes // self.domains
        whole = [*range(resources.nodes, 0, -per_domain), *range(per_domain, 0, -1)]
        if nodes := next((count for count in whole if batch % (count * gpus) == 0), None):
            resources = dataclasses.replace(resources, nodes=nodes, nodes_per_domain=min(nodes, per_domain))
        else:
            resources = dataclasses.replace(resources, nodes=1, nodes_per_domain=None, gpu=math.gcd(batch, gpus))
        return dataclasses.replace(self, resources=resources)


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    """A whole run: one schedule that spans pretraining and midtraining."""

    model: ModelConfig | LevanterModel
    optimizer: OptimizerConfig | AdamW | Optimizer  # the subclasses are listed, as draccus decodes no others
    batch: int  # sequences in a step, over all devices
    steps: int
    pretrain_share: float = 0.8
    seed: int = 0
    data_share: float = 1.0  # a rung reads only this share of each source, so that it repeats data like its hero
    eval_tokens: int = 2**20  # tokens of each held-out set that are scored, at every 5% of the run
    may_diverge: bool = added(False)  # if so, a loss that is not finite ends the run without failing the step
    objective: Objective | None = added(None)  # in place of the next-token loss
    operation: Operation = unhashed(Operation())

    def __post_init__(self) -> None:
        is_model = isinstance(self.model, ModelConfig | LevanterModel)
        _require(is_model, "model", self.model, "what recipe_shape, levanter_model or an open model's at_context gives")
        _require(
            isinstance(self.optimizer, Optimizer), "optimizer", self.optimizer, "an Optimizer, such as AdamW(lr=3e-4)"
        )
        if isinstance(self.model, LevanterModel) and isinstance(self.optimizer, OptimizerConfig):
            raise MarinError(
                f"The recipe's optimizer fits only the recipe's model. Give the {self.model.family} AdamW(lr=...)."
            )
        if self.objective is not None:
            check_statements("objective", self.objective, self.model)
        for name in ("batch", "eval_tokens"):
            _require(is_count(getattr(self, name)), name, getattr(self, name), "a whole number above 0")
        _require(is_count(self.steps, EVALUATIONS), "steps", self.steps, f"{EVALUATIONS} or more, one for each 5%")
        _require(is_count(self.seed, 0) and self.seed < 2**32, "seed", self.seed, "a whole number from 0 to 2^32 - 1")
        _require(0 < self.data_share <= 1, "data_share", self.data_share, "above 0 and at most 1")
        _require(0.05 <= self.pretrain_share <= 1, "pretrain_share", self.pretrain_share, "from 0.05 to 1")
        devices = self.operation.devices
        _require(self.batch % devices == 0, "batch", self.batch, f"a multiple of its {devices} devices, or use fewer")

    @property
    def pretrain_steps(self) -> int:
        return round(self.pretrain_share * self.steps)

    @property
    def total_tokens(self) -> int:
        return self.tokens_at(self.steps)

    @property
    def flops_per_token(self) -> int:
        return training_flops(self.model, self.objective)

    @property
    def total_flops(self) -> int:
        return self.total_tokens * self.flops_per_token

    @property
    def days(self) -> float:
        """An estimate of the whole run's time on its operation's GPUs."""
        return self.total_flops / self.operation.flops_per_gpu_hour / self.operation.devices / 24

    @property
    def evaluation_steps(self) -> list[int]:
        return [round(self.steps * index / EVALUATIONS) for index in range(1, EVALUATIONS + 1)]

    def tokens_at(self, step: int) -> int:
        """Tokens trained on in the first `step` updates."""
        return step * self.batch * self.model.context


@dataclass(frozen=True)
class Leg:
    """A stretch of a run that has one mixture, batch size and context.

    It begins after `step` updates, and reads its batches in order from the sequence with index `sequence`.
    """

    kind: str  # "pretrain", "midtrain" or "fork"
    step: int
    sequence: int
    batch: int
    context: int
    mixture: Mixture
    extends: bool = unhashed(False)  # a fork that makes its run longer, to which `max_epochs` does not apply

    def sequence_at(self, step: int) -> int:
        return self.sequence + (step - self.step) * self.batch


def leg_of(legs: tuple[Leg, ...], step: int) -> Leg:
    """The leg that the `step`-th update belongs to. Updates count from 1."""
    return next(leg for leg in reversed(legs) if leg.step < step)


def sequences_of(legs: tuple[Leg, ...], step: int) -> range:
    """The indices of the sequences of the `step`-th update."""
    leg = leg_of(legs, step)
    return range(leg.sequence_at(step - 1), leg.sequence_at(step))


@dataclass(frozen=True, kw_only=True)
class TrainConfig(RunSpec):
    """The part of a run that one training step computes.

    It goes from the checkpoint `start`, which holds `start_step` updates, until it has made `stop_step`.
    """

    # All legs since the run's first update, because how far each source has been read depends on all of them.
    legs: tuple[Leg, ...]
    eval_sets: dict[str, Input]
    stop_step: int
    start_step: int = 0
    start: Input | None = None
    open_weights: Input | None = added(None)  # an open model's weights, if this step starts the run from them
    open_origin: Input | None = unhashed(None)  # names that open model, for the model card

    def __post_init__(self) -> None:
        super().__post_init__()
        _require(bool(self.eval_sets), "eval_sets", self.eval_sets, "at least one held-out set, such as corpus.eval")
        ordered = self.start_step < self.stop_step <= self.steps
        _require(ordered, "stop_step", self.stop_step, f"above {self.start_step} and at most steps ({self.steps})")
        _require((self.start is None) == (self.start_step == 0), "start", self.start, "the checkpoint of start_step")

    @property
    def tokenizer(self) -> Input:
        """The one that all of the run's data has. It is known only while the experiment is declared."""
        if tokenizer := tokenizer_of(self.legs[0].mixture.plan):
            return tokenizer
        raise MarinError("The run's mixture does not say which tokenizer it has. Make the mixture with `mix`.")

    @property
    def kept_steps(self) -> set[int]:
        """The updates after which a checkpoint is kept for good: the end of each phase, and every `keep_every`.

        Checkpoints that forks need are kept too, but a config does not know of them.
        """
        every = self.operation.checkpoints.keep_every
        steps = {self.stop_step, *(leg.step for leg in self.legs), *(range(0, self.stop_step, every) if every else ())}
        return {step for step in steps if step > self.start_step}

    def tokens_at(self, step: int) -> int:
        ends = [*(leg.step for leg in self.legs[1:]), math.inf]
        return sum(
            int(min(step, end) - leg.step) * leg.batch * leg.context
            for leg, end in zip(self.legs, ends, strict=True)
            if leg.step < step
        )


def training_flops(model: ModelConfig | LevanterModel, objective: Objective | None) -> int:
    """For one token, forward and backward."""
    return model.flops_per_token + (0 if objective is None else round(3 * objective.forward_flops(model)))


def count_microbatches(run: RunSpec, devices: int) -> int:
    """Into how few equal pieces a device's batch can be cut within `microbatch_tokens`. A sequence is never cut."""
    rows, limit = run.batch // devices, run.operation.microbatch_tokens or math.inf
    fitting = (count for count in range(1, rows) if rows % count == 0 and rows // count * run.model.context <= limit)
    return next(fitting, rows)


def tokenizer_of(tokens: Input) -> Input | None:
    """The tokenizer that a mixture's plan or an evaluation set is declared with. A user's own step may not say."""
    tokenizer = getattr(getattr(getattr(tokens, "step", None), "config", None), "tokenizer", None)
    return tokenizer if isinstance(tokenizer, Input) else None
