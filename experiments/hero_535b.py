"""The whole experiment: raw text, a ladder of small models, a forecast, the hero, its scores, report and export.

python experiments/hero_535b.py                          # a miniature, on a laptop
python experiments/hero_535b.py --scale full --dry_run   # the plan for 535B-A23B on 704 GPUs
"""

import dataclasses
import functools
import math
import re
import shlex
import sys
from dataclasses import dataclass, field
from typing import Any

from machines import Machines, card_here
from scales import SCALES, scale_for

from marin import ExecutorStep, MarinError, Outcome, executor_main
from marin.data import Corpus, DataSpec, Mixture, composition, load_data_file, mix, prepare
from marin.evaluate import evaluate, export, sample
from marin.executor import Action
from marin.model import Kernels
from marin.report import closing_table, report
from marin.scaling import Design, Method, Target, costs_text, fit, forecast, forecast_tasks, hero_days_within, ladder
from marin.train import OpenModel, Operation, card_named, check_fit, midtrain, open_model, pretrain, rehearse

MOST_GPUS = 2**20
MOST_SEEDS = 100
KERNELS = {"gpu": Kernels.for_gpu(), "plain": Kernels()}


@dataclass(frozen=True)
class Options:
    scale: str | None = None  # smoke, local, gpu, node or full. Left out: local, or the nearest to the budget
    seed: int = 0  # of the weights and of the order of the data
    data: str | None = None  # a data file that lists your own sources
    midtrain_mixture: dict[str, float] | None = None  # weights in place of the data's own, as '{code: 1, manuals: 3}'
    lr_scale: float = 1.0  # on the recipe's learning rates, in every run
    tokens_per_param: float | None = None  # for each active parameter. Lower it if you have less data
    hero_flops: float | None = None  # design the ladder and the hero for this budget
    gpus: int | None = None  # train on this many GPUs: H100s, or GB200s with `--scale full`, unless --card says
    days: float | None = None  # with --gpus, the budget of the hero alone
    fit: Method = field(default_factory=Method)  # how the ladder is fitted
    max_backtest_error: float | None = None  # hold the hero back if the ladder's backtest is worse, as 0.03 for 3%
    forecast_tasks: bool = True  # if the data has tasks, score the rungs on them and forecast the hero's scores
    beside: str | None = None  # open models to score beside the hero: hub names or folders, with commas between
    eval_context: int | None = None  # score every model at this context, and not each at its own
    preflight: bool = False  # run nothing: compile each training step for its GPUs, and report memory and days
    card: str | None = None  # your GPU, as A100, 'RTX 4090' or '48GB,362TFLOPS'. Left out: this machine's
    utilisation: float | None = None  # the share of the card's peak that you measured, as 0.3 for 30%
    deadline: float | None = None  # days in which the data, the ladder and the hero must all end
    kernels: str | None = None  # gpu or plain, in place of the scale's own. On a CPU the GPU's run in an interpreter
    rehearse: bool = False  # fetch and keep nothing: try each training step on these machines, and measure its days
    profile: bool = False  # trace a few updates of each run into its logs
    label: str | None = None  # a word by which to find these results later, as local/hero:LABEL. It reruns nothing

    def __post_init__(self) -> None:
        if self.kernels is not None and self.kernels not in KERNELS:
            raise MarinError(f"--kernels is {self.kernels!r}. Choose from {', '.join(KERNELS)}.")
        if self.scale is not None and self.scale not in SCALES:
            raise MarinError(f"There is no scale {self.scale!r}. Choose from {', '.join(SCALES)}.")
        for name in ("hero_flops", "gpus", "days", "deadline"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise MarinError(f"--{name} is {value}. Make it a finite number above 0.")
        if self.gpus and self.gpus > MOST_GPUS:
            raise MarinError(f"--gpus is beyond any cluster. The most is {MOST_GPUS:,}.")
        if sum(map(bool, (self.hero_flops, self.days, self.deadline))) > 1 or (self.days and not self.gpus):
            raise MarinError("Give one budget: --hero_flops, or --gpus with --days, or --gpus with --deadline.")
        if self.label is not None and not re.fullmatch(r"\w[\w.+=@,-]{0,63}", self.label):
            raise MarinError(f"--label is {self.label!r}. Make it one word of up to 64 letters, digits and _.+=@,-")
        if self.card is not None:
            card_named(self.card)
        if self.utilisation is not None and not 0.001 <= self.utilisation <= 1:
            raise MarinError(f"--utilisation is {self.utilisation}. Give a share from 0.001 to 1, as 0.3 for 30%.")
        if self.preflight and self.rehearse:
            raise MarinError("Give --preflight, which needs no hardware, or --rehearse, which uses it, but not both.")

    @property
    def budget_rate(self) -> Operation:
        """The card and the utilisation by which --days is turned into FLOPs.

        Only the user's flags count, and not this machine's card, so that the same command gives the same keys anywhere.
        """
        card = self.card or ("GB200" if self.scale == "full" else "H100")
        return Operation(card=card, utilisation=self.utilisation or Operation.utilisation)

    @property
    def scale_name(self) -> str:
        gpus = self.gpus or (1 if self.card else None)
        return self.scale or scale_for(self.hero_flops, gpus, self.days or self.deadline, self.budget_rate)


@dataclass(frozen=True)
class Voyage:
    """The declared steps of this experiment, for others such as mixture_swap.py to build on."""

    scale: str
    corpus: Corpus
    design: Design
    pretraining: Mixture
    midtraining: Mixture
    rungs: dict[str, ExecutorStep]
    target: Target
    fit: ExecutorStep
    forecast: ExecutorStep
    hero: ExecutorStep
    report: ExecutorStep
    export: ExecutorStep

    def ladders(self, seeds: int, name: str | None = None, **changes: Any) -> list[dict[str, ExecutorStep]]:
        """One ladder for each seed, on the same data, with `changes` to the design.

        Without a `name`, the first of them is the experiment's own `rungs`, so it is not trained twice.
        """
        if not 1 <= seeds <= MOST_SEEDS:
            raise MarinError(f"--seeds is {seeds}. Make it from 1 to {MOST_SEEDS}.")

        def seeded(seed: int) -> dict[str, ExecutorStep]:
            folder = self.scale if name is None and seed == self.design.seed else f"{name or self.scale}/seed{seed}"
            runs = self.design.changed(seed=seed, **changes).rung_runs
            return ladder(folder, runs, self.pretraining, self.midtraining, self.corpus.eval)

        return [seeded(self.design.seed + offset) for offset in range(seeds)]


def declare(options: Options, /, **changes: Any) -> Voyage:
    """Declare the whole experiment.

    `changes` alter the design, as `Design.changed` does. They are applied before a budget is, so the hero still keeps
    to it.
    """
    name = options.scale_name
    scale = SCALES[name]

    # Read, curate and tokenize.
    sources = sources_of(options)
    corpus = prepare(sources, vocab_size=scale.vocab_size, topics=scale.topics)

    # Size the runs.
    design = sized(scale.design.changed(vocab_size=corpus.vocab_size), options, changes)

    # Mix: one mixture for the first 80% of every run, and one for the rest.
    pretraining, midtraining = mixtures(name, corpus, design)

    # Train the ladder, and then the hero.
    rungs = ladder(name, design.rung_runs, pretraining, midtraining, corpus.eval)
    return declare_hero(name, options, corpus, design, pretraining, midtraining, rungs)


def declare_hero(
    name: str,
    options: Options,
    corpus: Corpus,
    design: Design,
    pretraining: Mixture,
    midtraining: Mixture,
    rungs: dict[str, ExecutorStep],
    sharing: Voyage | None = None,
) -> Voyage:
    """Declare all that follows the ladder, in the folder `name`.

    A voyage that differs from `sharing` only in midtraining uses that one's pretrained hero, which keeps its forecast.
    """
    # Put the forecast on record.
    hero = design.hero_run
    fitted = fit(f"{name}/fit", rungs, method=options.fit)
    target = Target(params=hero.model.active_params, tokens=hero.total_tokens, flops=hero.total_flops)
    outlook = forecast(f"{name}/forecast", fitted, target, max_backtest_error=options.max_backtest_error)
    if options.forecast_tasks and any(each.is_task for each in corpus.extra_eval.values()):
        rung_scores = evaluate(f"{name}/ladder_scores", rungs, corpus.extra_eval, context=options.eval_context)
        outlook = forecast_tasks(f"{name}/task_forecast", outlook, rung_scores)

    # Train the hero. `after` is in no key, so a new fit retrains nothing.
    folder, promised = (sharing.scale, sharing.forecast) if sharing else (name, outlook)
    pretrained = pretrain(f"{folder}/hero/pretrain", hero, pretraining, corpus.eval, after=[promised])
    has_midtraining = hero.pretrain_steps < hero.steps
    midtrained = pretrained
    if has_midtraining:
        midtrained = midtrain(f"{name}/hero/midtrain", pretrained, midtraining, after=[outlook] if sharing else [])

    # Evaluate it before and after midtraining, hear what it writes, and export it.
    models: dict[str, ExecutorStep | OpenModel] = {"pretrain": pretrained}
    models |= {"midtrain": midtrained} if has_midtraining else {}
    models |= open_models(options.beside)
    scores = evaluate(f"{name}/evaluate", models, corpus.all_eval, context=options.eval_context)
    written = sample(f"{name}/samples", midtrained)
    exported = export(f"{name}/export", midtrained, evaluation=scores)

    # Report.
    page = report(
        f"{name}/report",
        hero=midtrained,
        forecast=outlook,
        evaluation=scores,
        samples=written,
        mixtures=[pretraining, midtraining] if has_midtraining else [pretraining],
        composition=composition(f"{name}/composition", corpus),
    )
    return Voyage(
        name, corpus, design, pretraining, midtraining, rungs, target, fitted, outlook, midtrained, page, exported
    )


def build(options: Options) -> list[ExecutorStep] | Action:
    voyage = declare(options)
    announce(voyage)
    return unless_preflight([voyage.report, voyage.export], options)


def announce(voyage: Voyage) -> None:
    print(f"Scale {voyage.scale}: {SCALES[voyage.scale].about}.\n\n{voyage.design.table()}\n", file=sys.stderr)


def unless_preflight(steps: list[ExecutorStep], options: Options) -> list[ExecutorStep] | Action:
    """Print what the steps will take on GPUs, and return them to be run, unless the user asked only for a check."""
    if machines_of(options).operation(SCALES[options.scale_name].design.operation).resources.gpu:
        print(costs_text(steps, sources_of(options), options.deadline), end="\n\n", file=sys.stderr)
    if options.preflight or options.rehearse:
        return Action(steps, check_fit if options.preflight else rehearse)
    return steps


def mixtures(name: str, corpus: Corpus, design: Design) -> tuple[Mixture, Mixture]:
    first = mix(f"{name}/mix/pretrain", corpus, "pretrain", **design.demand("pretrain"))
    return first, mix(f"{name}/mix/midtrain", corpus, "midtrain", **design.demand("midtrain"), previous=first)


def sized(design: Design, options: Options, changes: dict[str, Any]) -> Design:
    """The scale's design with the user's settings, on their machines, and resized to their budget if they gave one."""
    design = design.changed(seed=options.seed, lr_scale=options.lr_scale)
    typed = {} if options.tokens_per_param is None else {"tokens_per_param": options.tokens_per_param}
    design = design.changed(**typed | changes)
    machines = machines_of(options)
    design = machines.place(design)
    if options.hero_flops:
        return design.for_budget(options.hero_flops)
    if options.days:
        budgeted = dataclasses.replace(
            design.operation, card=options.budget_rate.card, utilisation=options.budget_rate.utilisation
        )
        note(f"--days sizes the hero alone, at {budgeted.utilisation:.1%}. To fit the whole graph, give --deadline.")
        return design.changed(operation=budgeted).for_days(options.days).changed(operation=design.operation)
    if options.deadline:
        operation = design.operation
        if not operation.resources.gpu:
            raise MarinError("--deadline estimates the time on GPUs, and this scale has none. Add --gpus or --card.")
        days = hero_days_within(options.deadline, design, sources_of(options))
        note(
            f"These flags give the same runs, even if a later release estimates otherwise: --scale {machines.scale} "
            f"--gpus {operation.devices} --card {shlex.quote(operation.card)} --days {days:g} "
            f"--utilisation {operation.utilisation}"
        )
        return design.for_days(days)
    return design


def sources_of(options: Options) -> DataSpec:
    sources = load_data_file(options.data) if options.data else SCALES[options.scale_name].data()
    return sources.with_mixture(midtrain=options.midtrain_mixture)


def machines_of(options: Options) -> Machines:
    """The user's flags, and without --card the card of this machine, if one node is all that the runs need."""
    scale, card = options.scale_name, options.card
    gpus = options.gpus or int(SCALES[scale].design.operation.resources.total_gpus)
    if card is None and options.scale != "full" and 0 < gpus <= 8 and (found := card_here(gpus)):
        card = found[0]
        note(found[1])
    if options.utilisation and not (gpus or card):
        note("--utilisation changes nothing here: this scale trains on the CPU.")
    racks = scale == "full" and (options.scale == "full" or not options.gpus)
    kernels = KERNELS.get(options.kernels or "")
    return Machines(scale, options.gpus, card, options.utilisation, racks, kernels, options.profile)


@functools.cache
def note(text: str) -> None:
    """Print a note only once, even if a script declares several voyages."""
    print(text, file=sys.stderr)


def label_of(location: str) -> str:
    """The label of an open model: the last word of its name or folder. A whole path would make keys depend on it."""
    return "-".join(re.findall(r"[A-Za-z0-9][\w.]*", location.rstrip("/").rpartition("/")[2])) or "model"


def open_models(locations: str | None) -> dict[str, OpenModel]:
    models: dict[str, OpenModel] = {}
    for location in filter(None, map(str.strip, (locations or "").split(","))):
        label = label_of(location)
        if label in (*models, "pretrain", "midtrain"):
            raise MarinError(
                f"--beside: two of the models would be called {label}. Put one in a folder of another name."
            )
        models[label] = open_model(f"open/{label}", location)
    return models


def summarise(outcome: Outcome) -> None:
    for step in outcome.steps:
        if step.name.endswith("/report"):
            print(closing_table(outcome[step]))
    for step in outcome.steps:
        if step.name.endswith("/export"):
            print(f"{'Model':<10}{outcome[step].path}")


if __name__ == "__main__":
    executor_main(build, summary=summarise)
