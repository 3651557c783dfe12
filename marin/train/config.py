"""The configs of training: a whole run, the stretch of it that one step trains, and the machines that it runs on."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from marin import Input, Resources, added, unhashed
from marin.basics.numeric import is_count, is_number
from marin.data import Mixture
from marin.errors import MarinError
from marin.model import AdamW, Kernels, LevanterModel, ModelConfig, Objective, Optimizer, OptimizerConfig
from marin.model.optimizers.schedules import Cooling, Linear, Schedule, check_schedule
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
    def memory_share(self) -> float:
        """The share of each card that JAX is given. A step with part of a GPU leaves the rest to its neighbours."""
        return card_named(self.card).usable * min(1, self.resources.gpu or 1)

    @property
    def usable_bytes(self) -> float:
        return self.memory_share * card_named(self.card).memory_bytes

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
class BatchRamp:
    """The batch begins at `start` sequences, and doubles at even intervals over the first `share` of the updates."""

    start: int
    share: float = 0.1

    def __post_init__(self) -> None:
        _require(is_count(self.start), "batch_ramp.start", self.start, "a whole number above 0")
        _require(is_number(self.share) and 0 < self.share < 1, "batch_ramp.share", self.share, "above 0 and below 1")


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
    schedule: Schedule = added(Linear())  # of the learning rate
    batch_ramp: BatchRamp | None = added(None)  # smaller batches at first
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
        check_schedule(self.schedule)
        self._check_steps()
        _require(is_count(self.seed, 0) and self.seed < 2**32, "seed", self.seed, "a whole number from 0 to 2^32 - 1")
        _require(0 < self.data_share <= 1, "data_share", self.data_share, "above 0 and at most 1")
        is_share = is_number(self.pretrain_share) and 0.05 <= self.pretrain_share <= 1
        _require(is_share, "pretrain_share", self.pretrain_share, "from 0.05 to 1")
        _require(isinstance(self.operation, Operation), "operation", self.operation, "an Operation(resources=...)")
        devices = self.operation.devices
        _require(self.batch % devices == 0, "batch", self.batch, f"a multiple of its {devices} devices, or use fewer")
        if self.batch_ramp is not None:
            self._check_ramp(self.batch_ramp)

    def _check_steps(self) -> None:
        is_long = is_count(self.steps, EVALUATIONS) or isinstance(self.schedule, Cooling)
        _require(is_long, "steps", self.steps, f"{EVALUATIONS} or more, one for each 5%")

    def _check_ramp(self, ramp: BatchRamp) -> None:
        _require(isinstance(ramp, BatchRamp), "batch_ramp", ramp, "a BatchRamp(start=, share=), or None")
        devices = self.operation.devices
        fits = ramp.start < self.batch and ramp.start % devices == 0
        _require(fits, "batch_ramp.start", ramp.start, f"a multiple of its {devices} devices, below {self.batch}")
        begins = [*(step for step, _ in self.batches), self.pretrain_steps]
        wanted = f"long enough to give each of its {len(begins) - 2} batch sizes an update, and below pretrain_share"
        _require(begins == sorted(set(begins)), "batch_ramp.share", ramp.share, wanted)

    @property
    def batches(self) -> list[tuple[int, int]]:
        """Each size of batch, in order: after how many updates it begins, and its sequences."""
        if (ramp := self.batch_ramp) is None:
            return [(0, self.batch)]
        doublings = math.ceil(math.log2(self.batch / ramp.start))
        return [
            (round(ramp.share * self.steps * count / doublings), min(self.batch, ramp.start * 2**count))
            for count in range(doublings + 1)
        ]

    @property
    def row_sequences(self) -> int:
        """The sequences in one row of a batch, which stay on one device and in one microbatch."""
        return 1

    @property
    def row_tokens(self) -> int:
        return self.row_sequences * self.model.context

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
        ends = [*(min(begin, step) for begin, _ in self.batches[1:]), step]
        sequences = (max(0, end - begin) * batch for (begin, batch), end in zip(self.batches, ends, strict=True))
        return sum(sequences) * self.model.context

    def without_data(self) -> RunSpec:
        """The run alone, without a step's inputs, to be compiled or rehearsed elsewhere."""
        return RunSpec(**{field.name: getattr(self, field.name) for field in dataclasses.fields(RunSpec)})


def shuffle_seed(seed: int, phase: int) -> int:
    """The seed of the data's order.

    It differs by phase, so that a run does not repeat the batches of the one before it.
    """
    return seed + 2**32 * phase


@dataclass(frozen=True)
class Leg:
    """A stretch of a run that has one mixture, batch size and context.

    It begins after `step` updates, and reads its batches in order from the sequence with index `sequence`.
    """

    kind: str  # "pretrain", "midtrain", "train", "fork", "cooldown", or "ramp" where only the batch grows
    step: int
    sequence: int
    batch: int
    context: int
    mixture: Mixture
    extends: bool = unhashed(False)  # a fork that makes its run longer, to which `max_epochs` does not apply

    def sequence_at(self, step: int) -> int:
        return self.sequence + (step - self.step) * self.batch


BRANCHES = ("fork", "cooldown")  # the kinds of leg with which a run leaves its parent


def trained_legs[L: Any](legs: Sequence[L], step: int) -> list[tuple[L, int]]:
    """Each leg that has some of the first `step` updates, with the last of them. A fork can leave a leg without any."""
    ends = [*(min(leg.step, step) for leg in legs[1:]), step]
    return [(leg, end) for leg, end in zip(legs, ends, strict=True) if leg.step < end]


def sequences_of(legs: tuple[Leg, ...], step: int) -> range:
    """The indices of the sequences of the `step`-th update. Updates count from 1."""
    leg, _ = trained_legs(legs, step)[-1]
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
    own_weights: Input | None = added(None)  # the same for a model that Marin made
    open_origin: Input | None = unhashed(None)  # names the open model that those descend from, for the model card
    phase: int = added(0)  # how many runs of Marin's, one after another, made the model that this run started from

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_stretch()

    def _check_stretch(self) -> None:
        _require(bool(self.eval_sets), "eval_sets", self.eval_sets, "at least one held-out set, such as corpus.eval")
        ordered = self.start_step < self.stop_step <= self.steps
        _require(ordered, "stop_step", self.stop_step, f"above {self.start_step} and at most steps ({self.steps})")
        _require((self.start is None) == (self.start_step == 0), "start", self.start, "the checkpoint of start_step")
        devices = self.operation.devices
        for _, batch in self.stages(self.start_step):
            _require(batch % devices == 0, "batch", batch, f"a multiple of its {devices} devices, or use fewer")

    @property
    def first_weights(self) -> Input | None:
        """What the step starts from, if that is a model without the state of a run."""
        return self.open_weights or self.own_weights

    def stages(self, after: int) -> list[tuple[range, int]]:
        """The updates that remain after `after`, as ranges that each have one batch size."""
        stages: list[tuple[range, int]] = []
        for leg, end in trained_legs(self.legs, self.stop_step):
            if updates := range(max(leg.step, after) + 1, end + 1):
                first = stages.pop()[0].start if stages and stages[-1][1] == leg.batch else updates.start
                stages.append((range(first, updates.stop), leg.batch))
        return stages

    def at_batch(self, batch: int) -> TrainConfig:
        """The config by which one of the `stages` is compiled and sized."""
        return dataclasses.replace(self, batch=batch, batch_ramp=None)

    @property
    def tokenizer(self) -> Input:
        """The tokenizer of all the run's data. It is known only while the experiment is declared."""
        if tokenizer := tokenizer_of(self.legs[0].mixture.plan):
            return tokenizer
        raise MarinError("The run's mixture does not say which tokenizer it has. Make the mixture with `mix`.")

    @property
    def kept_steps(self) -> set[int]:
        """The updates after which a checkpoint is kept for good: the end of each phase, and every `keep_every`.

        Checkpoints that forks need are kept too, but a config does not know of them.
        """
        every, phases = self.operation.checkpoints.keep_every, (leg.step for leg in self.legs if leg.kind != "ramp")
        steps = {self.stop_step, *phases, *(range(0, self.stop_step, every) if every else ())}
        return {step for step in steps if step > self.start_step}

    def tokens_at(self, step: int) -> int:
        return sum((end - leg.step) * leg.batch * leg.context for leg, end in trained_legs(self.legs, step))


def training_flops(model: ModelConfig | LevanterModel, objective: Objective | None) -> int:
    """The FLOPs of training on one token, forward and backward, with the objective's."""
    return model.flops_per_token + (0 if objective is None else round(3 * objective.forward_flops(model)))


def count_microbatches(run: RunSpec, devices: int) -> int:
    """Into how few equal pieces a device's batch can be cut within `microbatch_tokens`. A sequence is never cut."""
    rows, limit = run.batch // devices, run.operation.microbatch_tokens or math.inf
    fitting = (count for count in range(1, rows) if rows % count == 0 and rows // count * run.row_tokens <= limit)
    return next(fitting, rows)


def tokenizer_of(tokens: Input) -> Input | None:
    """The tokenizer that a mixture's plan or an evaluation set is declared with. A user's own step may not say."""
    tokenizer = getattr(getattr(getattr(tokens, "step", None), "config", None), "tokenizer", None)
    return tokenizer if isinstance(tokenizer, Input) else None
