"""Checking training steps without the hardware: each is lowered on its real mesh, and its needs are added up."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from marin import ExecutorStep, MarinError
from marin.basics.formatting import byte_size, table
from marin.executor import Findings, Selection
from marin.executor.driver.driver import Settings
from marin.executor.planning.node import Node
from marin.model import ModelConfig
from marin.train.cards import card_named
from marin.train.config import RunSpec, TrainConfig

if TYPE_CHECKING:
    from marin.train.lowering import Footprint

_ROLLING_CHECKPOINTS = 2  # the old one is deleted only when the new one is complete


def preflight(steps: Iterable[ExecutorStep]) -> str:
    """A table of what each training step among `steps` and their inputs needs. Raises if one of them cannot run."""
    findings = check_fit(Selection(steps, Settings()))
    if findings.status:
        raise MarinError(findings.text)
    return findings.text


def check_fit(selection: Selection) -> Findings:
    """The action behind `--preflight`: the same for the training steps that the command line selects."""
    from marin.train.lowering import lower

    nodes = selection.with_config(TrainConfig)
    everything = [node.step for node in selection.nodes]
    trainings = [node.step for node in nodes]
    data = {"steps": [{"name": step.name} for step in trainings]}
    if not trainings:
        return Findings("There is no training step to check.", data)
    rows = [["step", "mesh", "state", "peak", "card", "checkpoint", "storage", "days", "utilisation"]]
    footprints: dict[tuple[Any, ...], Footprint] = {}
    problems, kept, scoring = [], 0, 0
    for step in trainings:
        config, operation = step.config, step.config.operation
        program = (config.model, config.optimizer, config.batch, config.steps, operation)
        if program not in footprints:  # the phases of a run share one
            footprints[program] = lower(config)
        footprint = footprints[program]
        scoring = max(scoring, footprint.scoring_peak(config))
        permanent = _permanent_checkpoints(step, [each for each in everything if isinstance(each.config, TrainConfig)])
        kept += permanent * footprint.checkpoint
        rows.append(_row(step, footprint, permanent))
        if operation.resources.gpu and not _fits(config, footprint):
            problems.append(f"{step.name} {_misfit(config, footprint)}")
    problems += _problems_of_other_options(nodes)

    report = (
        f"{table(rows, right_aligned=range(1, len(rows[0])))}\n\n"
        "The mesh is domains x devices in each. State (exact) and peak (estimated) are for one device.\n"
        f"Storage is the most that a step's checkpoints take. {byte_size(kept)} of checkpoints remain at the end.\n"
        f"Scoring or sampling a checkpoint takes up to about {byte_size(scoring)} a device. "
        "Those steps are not lowered."
    )
    for step in everything:
        if size := step.facts.get("export_bytes"):
            report += f"\n{step.name} writes {byte_size(size)}, which a bucket holds twice for a while."
    if problems:
        return Findings("\n".join([report, "", *problems]), data, status=2)
    return Findings(f"{report}\nEvery training step lowers, and none is too large for its card.", data)


def _problems_of_other_options(nodes: list[Node]) -> list[str]:
    """The table has a sweep's dearest outcome, but a cheaper one, such as a larger batch, may need more memory."""
    from marin.train.lowering import lower

    def layout(config: TrainConfig) -> tuple[Any, ...]:
        return config.model, type(config.optimizer), config.batch, config.operation

    nodes = [node for node in nodes if isinstance(node.step.config, TrainConfig)]
    checked, problems = {layout(node.step.config) for node in nodes}, []
    for option in (option for node in nodes for option in node.options):
        step = option.identity.step
        if isinstance(step.config, TrainConfig) and layout(step.config) not in checked:
            checked.add(layout(step.config))
            footprint = lower(step.config)
            if step.config.operation.resources.gpu and not _fits(step.config, footprint):
                choices = " and ".join(f"{chooser.name} chooses {label}" for chooser, label in option.labels.items())
                problems.append(f"If {choices}, {step.name} {_misfit(step.config, footprint)}")
    return problems


def _permanent_checkpoints(step: ExecutorStep, trainings: list[ExecutorStep]) -> int:
    forks = {other.config.start_step for other in trainings if other.config.start and other.config.start.step is step}
    return len(forks | step.config.kept_steps)


def _row(step: ExecutorStep, footprint: Footprint, permanent: int) -> list[str]:
    operation = step.config.operation
    card, days, utilisation = "CPU", "-", "-"
    if operation.resources.gpu:
        card = f"{operation.card} {byte_size(card_named(operation.card).memory_bytes)}"
        days, utilisation = f"{step.facts['days']:.3g}", f"{operation.utilisation:.1%}"
    mesh = f"{operation.domains} x {operation.devices // operation.domains}"
    # The last checkpoint takes the place of a rolling one.
    storage = (permanent - 1 + _ROLLING_CHECKPOINTS) * footprint.checkpoint
    memory = [byte_size(footprint.state), byte_size(footprint.peak(step.config))]
    return [step.name, mesh, *memory, card, byte_size(footprint.checkpoint), byte_size(storage), days, utilisation]


def _usable_bytes(run: RunSpec) -> float:
    card = card_named(run.operation.card)
    return card.usable * card.memory_bytes


def _fits(run: RunSpec, footprint: Footprint) -> bool:
    return footprint.peak(run) <= _usable_bytes(run)


def _misfit(run: RunSpec, footprint: Footprint) -> str:
    """What is wrong, and the least change that helps."""
    operation = run.operation
    need = (
        f"needs about {byte_size(footprint.peak(run))} on each {operation.card}, "
        f"which has {byte_size(_usable_bytes(run))} to give."
    )
    for sequences in range(run.batch // operation.devices, 0, -1):
        tokens = sequences * run.model.context
        if _fits(
            dataclasses.replace(run, operation=dataclasses.replace(operation, microbatch_tokens=tokens)), footprint
        ):
            return f"{need} Set the operation's microbatch_tokens to {tokens}."
    per_domain = operation.devices // operation.domains
    if footprint.state > 1.5 * footprint.checkpoint / per_domain:
        experts = (
            f"experts ({run.model.experts}) and " if isinstance(run.model, ModelConfig) and run.model.routed else ""
        )
        return (
            f"{need} The model does not divide over the {per_domain} GPUs of a domain, so each holds whole matrices. "
            f"Use a number that divides {experts}width ({run.model.width})."
        )
    recompute = "" if operation.kernels.recompute else " use Kernels.for_gpu(),"
    return (
        f"{need} No microbatch is small enough, with {byte_size(footprint.state)} of state. Each domain holds the "
        f"whole model:{recompute} put more than {per_domain} GPUs in one (nodes_per_domain), take a larger card, or "
        "shrink the model."
    )
