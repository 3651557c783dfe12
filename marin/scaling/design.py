"""Designing a ladder and its hero: from widths, or from a budget, to shapes, tokens, batches and learning rates."""

from __future__ import annotations

import dataclasses
import itertools
import math
import numbers
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from marin.basics.formatting import table
from marin.basics.numeric import six_digits
from marin.errors import MarinError
from marin.executor.options import suggestion
from marin.model import LevanterModel, ModelConfig, Objective, Optimizer, OptimizerConfig, recipe_shape
from marin.model.optimizers.optimizer_config import sized_optimizer
from marin.model.optimizers.schedules import Linear, Schedule
from marin.scaling.vocabulary import head_share, vocabulary_warning
from marin.train import Operation, RunSpec
from marin.train.config import EVALUATIONS, training_flops

# The Marin team's rungs had these shares of their hero's width.
_RUNG_WIDTHS = (1 / 8, 1 / 6, 1 / 4, 1 / 3)
# Batch sizes follow a power law through those of the team's smallest and largest rung, up to that of their hero.
_BATCH_TOKENS, _BATCH_AT_TOKENS, _BATCH_EXPONENT, _MOST_BATCH_TOKENS = 2**22, 47.9e9, 0.81, 11 * 2**22
# A hero's depth may differ from the recipe's by this share, so that it can meet a budget between two widths.
_DEPTH_SLACK = 0.15
# A hero must cost this many times its largest rung, or the ladder costs about half as much as the hero itself.
_LEAST_EXTRAPOLATION = 4
_MOST_FLOPS = 1e30
_MOST_WIDTH = 2**16


@dataclass(frozen=True)
class Size:
    """One run of a ladder. What is left out follows from the recipe's rules."""

    width: int
    _: KW_ONLY
    layers: int | None = None
    batch: int | None = None  # sequences in a step
    tokens: float | None = None
    operation: Operation | None = None  # in place of the design's


@dataclass(frozen=True, kw_only=True)
class Design:
    """A ladder and its hero. They differ only in size, which is why the ladder can forecast the hero."""

    rungs: tuple[Size, ...]
    hero: Size
    shape: Mapping[str, Any] = field(default_factory=dict)  # the fields of `recipe_shape` that differ from the recipe
    tokens_per_param: float = 791  # for each active parameter
    lr_scale: float = 1.0  # on the recipe's learning rates
    batch_scale: float = 1.0  # on every run's batch. The recipe's rates follow it
    seed: int = 0
    eval_tokens: int = RunSpec.eval_tokens
    operation: Operation = field(default_factory=Operation)
    # Turns the recipe's shape for each size into one of Levanter's models, which is then trained instead.
    model: Callable[[ModelConfig], LevanterModel] | None = None
    optimizer: Optimizer | None = None  # in place of the recipe's
    objective: Objective | None = None  # in place of the next-token loss
    tuning: Mapping[str, Any] = field(default_factory=dict)  # fields of the optimizer that every run is given
    schedule: Schedule = field(default_factory=Linear)  # of every run's learning rate
    pretrain_share: float = RunSpec.pretrain_share  # of every run. With 1 there is no midtraining

    def __post_init__(self) -> None:
        for name in ("tokens_per_param", "lr_scale", "batch_scale"):
            _require_positive(name, getattr(self, name))
        sizes = isinstance(self.rungs, tuple | list) and all(isinstance(size, Size) for size in self.rungs)
        for name, holds, wanted in (
            ("rungs", sizes, "a tuple with a Size for each"),
            ("hero", isinstance(self.hero, Size), "a Size"),
            ("shape", isinstance(self.shape, Mapping), "a dictionary of the model's fields"),
            ("tuning", isinstance(self.tuning, Mapping), "a dictionary of the optimizer's fields"),
            ("operation", isinstance(self.operation, Operation), "an Operation"),
            ("model", self.model is None or callable(self.model), "a function from the recipe's shape to a model"),
            ("optimizer", isinstance(self.optimizer, Optimizer | None), "an instance of a subclass of Optimizer"),
            ("objective", isinstance(self.objective, Objective | None), "an instance of a subclass of Objective"),
        ):
            if not holds:
                raise MarinError(f"The design's {name} is {getattr(self, name)!r}. Make it {wanted}.")

    def changed(self, /, **changes: Any) -> Design:
        """This design with some fields replaced.

        A name of the model's, such as `vocab_size`, goes into `shape`, and one of the optimizer's into `tuning`.
        """
        own = {name: changes.pop(name) for name in list(changes) if name in self.__dataclass_fields__}
        design = dataclasses.replace(self, **own)
        if "tokens_per_param" in own and "hero" not in own:
            share = design.tokens_per_param / self.tokens_per_param
            hero = _shortened(dataclasses.replace(design.hero, tokens=None), share)
            rungs = own.get("rungs") or tuple(_shortened(size, share) for size in design.rungs)
            design = dataclasses.replace(design, hero=hero, rungs=rungs)
        tunable = [field.name for field in dataclasses.fields(design.optimizer or OptimizerConfig)]
        tuning = {name: changes.pop(name) for name in tunable if name in changes}
        shaping = [field.name for field in dataclasses.fields(ModelConfig) if field.name != "width"]
        for name in changes.keys() - shaping:
            known = [*self.__dataclass_fields__, *shaping, *tunable]
            hint = " Each Size has its own." if name == "width" else suggestion(name, known)
            raise MarinError(f"The design has no field {name}.{hint} Its fields are {', '.join(known)}.")
        return dataclasses.replace(design, shape={**design.shape, **changes}, tuning={**design.tuning, **tuning})

    @property
    def hero_run(self) -> RunSpec:
        return self._run(self.hero)

    @property
    def rung_runs(self) -> list[RunSpec]:
        """The rungs' runs.

        Each draws from a smaller slice of the data, so that it sees each document as many times as the hero will.
        """
        hero_tokens = self.hero_run.total_tokens
        return [
            dataclasses.replace(run, data_share=six_digits(min(1.0, run.total_tokens / hero_tokens)))
            for run in map(self._run, self.rungs)
        ]

    @property
    def ladder_share(self) -> float:
        """The ladder's share of the FLOPs of the ladder and the hero together."""
        ladder = sum(run.total_flops for run in self.rung_runs)
        return ladder / (ladder + self.hero_run.total_flops)

    def demand(self, phase: str) -> dict[str, Any]:
        """How many tokens the runs need from a phase's mixture, as keyword arguments for `mix`.

        A design without midtraining never reads that phase's mixture, and sizes it like the first.
        """

        def tokens(run: RunSpec) -> int:
            first = run.tokens_at(run.pretrain_steps)
            return first if phase == "pretrain" else run.total_tokens - first or first

        hero = self.hero_run
        shortest = min(map(tokens, [hero, *self.rung_runs]))
        return dict(tokens=tokens(hero), run_tokens=hero.total_tokens, context=hero.model.context, shortest=shortest)

    def for_budget(self, flops: float) -> Design:
        """The design whose hero costs `flops`, to the nearest step.

        The hero is the smallest shape that reaches the budget at `tokens_per_param`. The ratio is then lowered to
        meet the budget, for the rungs too, so the hero never needs more data than was asked for.
        """
        _require_positive("hero_flops", flops)
        if flops > _MOST_FLOPS:
            raise MarinError(f"A budget of {flops:.3g} FLOPs is beyond any cluster. The most is {_MOST_FLOPS:.0e}.")
        hero = self._smallest_size_costing(flops)
        unit = self._width_unit
        widths = itertools.accumulate(
            (max(unit, round(hero.width * share / unit) * unit) for share in _RUNG_WIDTHS),
            lambda narrower, width: max(width, narrower + unit),
        )
        ratio = six_digits(self.tokens_per_param * flops / self._cost(hero))
        design = dataclasses.replace(self, rungs=tuple(map(Size, widths)), hero=hero, tokens_per_param=ratio)
        if flops < _LEAST_EXTRAPOLATION * design._cost(design.rungs[-1]):
            raise MarinError(
                f"A hero of {flops:.3g} FLOPs is {hero.width} wide, which leaves no room for four narrower rungs in "
                f"steps of {unit}. Raise the budget, lower tokens_per_param, or choose a smaller scale."
            )
        return design

    def for_days(self, days: float) -> Design:
        """The design whose hero keeps all the GPUs of `operation` busy for `days`.

        Here the machines are the budget, so each batch that is large enough becomes a multiple of their number.
        """
        devices = self.operation.devices
        design = self.for_budget(min(devices * days * 24 * self.operation.flops_per_gpu_hour, sys.float_info.max))

        def spread(size: Size, least: int) -> Size:
            batch = design.changed(batch_scale=1.0)._run(size).batch
            return dataclasses.replace(size, batch=max(least, round(batch / devices)) * devices or None)

        rungs = tuple(spread(size, least=0) for size in design.rungs)
        return dataclasses.replace(design, rungs=rungs, hero=spread(design.hero, least=1))

    def table(self) -> str:
        """The runs, and the ladder's share of the cost, as text."""
        runs = {f"rung{index}": run for index, run in enumerate(self.rung_runs, 1)} | {"hero": self.hero_run}
        rows = [["run", "width", "layers", "active", "tokens", "batch", "steps", "lr", "adam_lr", "FLOPs"]]
        for name, run in runs.items():
            shape, optimizer = run.model, run.optimizer
            counts = (shape.width, shape.layers, shape.active_params, run.total_tokens, run.batch, run.steps)
            figures = (optimizer.lr, getattr(optimizer, "adam_lr", optimizer.lr), run.total_flops)
            rows.append([name, *(f"{count:,}" for count in counts), *(f"{figure:.3g}" for figure in figures)])
        share = (
            f"The ladder is {100 * self.ladder_share:.2g}% of the FLOPs. Batches are sequences of {shape.context:,}."
        )
        return "\n".join([table(rows, right_aligned=range(len(rows[0]))), share, *self._duration(), *self._doubts()])

    def _doubts(self) -> Iterator[str]:
        rungs = {f"rung{index}": run.model for index, run in enumerate(self.rung_runs, 1)}
        shares = {name: head_share(each.vocab_size, each.width, each.flops_per_token) for name, each in rungs.items()}
        if warning := vocabulary_warning(shares):
            yield f"Warning: {warning}"

    def _duration(self) -> Iterator[str]:
        hero, offered = self.hero_run, (self.hero.operation or self.operation).devices
        operation = hero.operation
        if operation.resources.gpu:
            yield (
                f"The hero takes {hero.days:,.1f} days on {operation.devices} x {operation.card}, "
                f"an estimate at {100 * operation.utilisation:.3g}% of their peak."
            )
            if operation.devices < offered:
                yield f"The other {offered - operation.devices} GPUs stay idle: its batch does not divide by {offered}."

    @property
    def _width_unit(self) -> int:
        return self.shape.get("head_size", 128)

    def _model(self, size: Size) -> ModelConfig | LevanterModel:
        depth = {} if size.layers is None else {"layers": size.layers}
        shape = recipe_shape(size.width, **{**self.shape, **depth})
        return self.model(shape) if self.model else shape

    def _tokens(self, size: Size) -> float:
        return size.tokens or self.tokens_per_param * self._model(size).active_params

    def _cost(self, size: Size) -> float:
        return self._tokens(size) * training_flops(self._model(size), self.objective)

    def _smallest_size_costing(self, flops: float) -> Size:
        narrowest = self._width_unit
        while 4 * self._cost(Size(2 * narrowest)) < flops:  # far too cheap at any depth, so not worth a search
            narrowest *= 2
            if narrowest > _MOST_WIDTH:
                raise MarinError(
                    f"A hero of {flops:.3g} FLOPs would be over {_MOST_WIDTH:,} wide. "
                    "Raise tokens_per_param, lower the budget, or choose a larger scale."
                )
        candidates: list[Size] = []
        for width in itertools.count(narrowest, self._width_unit):
            sizes = list(self._depths(width))
            candidates += [size for size in sizes if self._cost(size) >= flops]
            if self._cost(sizes[0]) >= flops:
                break
        # Among the shapes within 5% of the cheapest, take the one whose depth is nearest to the recipe's.
        least = min(map(self._cost, candidates))
        close = [size for size in candidates if self._cost(size) <= 1.05 * least]
        return min(close, key=lambda size: abs(self._model(size).layers - self._model(Size(size.width)).layers))

    def _depths(self, width: int) -> Iterator[Size]:
        layers = self._model(Size(width)).layers
        slack = 0 if "layers" in self.shape else int(_DEPTH_SLACK * layers)
        return (Size(width, layers=layers + change) for change in range(-slack, slack + 1))

    def _run(self, size: Size) -> RunSpec:
        model, tokens, operation = self._model(size), self._tokens(size), size.operation or self.operation
        if size.width < self.hero.width:
            # Narrow matrices keep a card less busy. The square root is an assumption, and is in no key.
            slowed = operation.utilisation * math.sqrt(size.width / self.hero.width)
            operation = dataclasses.replace(operation, utilisation=six_digits(slowed))
        batch = max(1, round(self.batch_scale * (size.batch or _recipe_batch(tokens, model.context))))
        steps = max(EVALUATIONS, round(tokens / (batch * model.context)))
        optimizer = sized_optimizer(
            self.optimizer,
            tokens=steps * batch * model.context,
            batch_tokens=batch * model.context,
            width=model.width,
            lr_scale=self.lr_scale,
            overrides=self.tuning,
        )
        return RunSpec(
            model=model,
            optimizer=optimizer,
            objective=self.objective,
            batch=batch,
            steps=steps,
            schedule=self.schedule,
            pretrain_share=self.pretrain_share,
            seed=self.seed,
            eval_tokens=self.eval_tokens,
            operation=operation.fitted_to(batch),
        )


def _recipe_batch(tokens: float, context: int) -> int:
    """The power of two nearest to the recipe's batch, in sequences. It is in keys, so it must not depend on GPUs."""
    batch_tokens = _BATCH_TOKENS * (tokens / _BATCH_AT_TOKENS) ** _BATCH_EXPONENT
    return min(2 ** max(0, round(math.log2(batch_tokens / context))), max(1, _MOST_BATCH_TOKENS // context))


def _shortened(size: Size, share: float) -> Size:
    """`size` for a run on only a `share` of its tokens.

    A stated batch shrinks by the recipe's rule, or the run would be left with too few updates.
    """
    if size.batch is None or size.tokens is not None or share >= 1:
        return size
    halvings = round(-_BATCH_EXPONENT * math.log2(share))
    return dataclasses.replace(size, batch=size.batch // math.gcd(size.batch, 2**halvings))


def _require_positive(name: str, value: float) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < value < math.inf:
        raise MarinError(f"{name} is {value!r}. Make it a finite number above 0.")
