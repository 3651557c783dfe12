"""Checking training steps without their hardware: whether each fits its cards, and what it will take."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from marin import ExecutorStep, MarinError
from marin.basics.formatting import byte_size, table
from marin.executor import Findings, Selection
from marin.executor.driver.driver import Settings
from marin.executor.planning.node import Node
from marin.train.config import TrainConfig, count_microbatches
from marin.train.records.run_records import checkpoint_steps
from marin.train.tuning.spec import method_of

if TYPE_CHECKING:
    from marin.train.sizing.needs import Needs

_ROLLING_CHECKPOINTS = 2  # the old one is deleted only when the new one is complete
_COLUMNS = (
    *("step", "mesh", "card", "usable", "state", "peak", "from", "init", "eval", "host"),
    *("microbatch", "recompute", "checkpoint", "storage", "utilisation", "days"),
)
_LEGEND = """\
The mesh is domains x devices in each. Usable memory, state and peak are for one device. The peak is the largest of the
update, the initialisation (init) and an evaluation (eval). Host is the memory of one node for its copy of a checkpoint.
Storage is the most that a step's checkpoints take. Utilisation and days are estimates: --rehearse measures them."""
_BY_FORMULA = """\
The peaks are from a formula, which errs on the high side, since the CUDA packages are not installed or
MARIN_PREFLIGHT is "formula". To ask XLA's GPU compiler, which needs no card, run `make setup GPU=1`."""


def preflight(steps: Iterable[ExecutorStep]) -> str:
    """A table of what each training step among `steps` and their inputs needs. Raises if one of them cannot run."""
    findings = _findings(Selection(steps, Settings()))
    if findings.status:
        raise MarinError(findings.text)
    return findings.text


def check_fit(selection: Selection) -> Findings:
    """The action behind `--preflight`: like `preflight`, for the training steps that the command line selects."""
    if "jax" not in sys.modules:  # the script ends after this, and must not take the memory of a card that is in use
        os.environ["JAX_PLATFORMS"] = "cpu"
    return _findings(selection)


def _findings(selection: Selection) -> Findings:
    nodes = selection.with_config(TrainConfig)
    if not nodes:
        return Findings("There is no training step to check.", {"steps": []})
    from marin.train.sizing.needs import needs_of

    steps, everything = [node.step for node in nodes], [node.step for node in selection.nodes]
    needs = needs_of({step.name: step.config for step in steps} | _other_options(nodes) | _ramps(steps))
    kept = {step.name: _permanent_checkpoints(step, selection.nodes) for step in steps}
    rows = [_row(step, needs[step.name], kept[step.name]) for step in steps]
    remaining = sum(count * needs[name].footprint.checkpoint for name, count in kept.items())
    scoring = max(needs[name].footprint.scoring_peak(needs[name].run) for name in kept)
    lines = [
        table([_COLUMNS, *rows], right_aligned=range(1, len(_COLUMNS))),
        "",
        _LEGEND,
        f"{byte_size(remaining)} of checkpoints remain at the end. Scoring or sampling one takes up to about "
        f"{byte_size(scoring)} a device, by the formula.",
    ]
    for step in everything:
        if size := step.facts.get("export_bytes"):
            lines.append(f"{step.name} writes {byte_size(size)}, which a bucket holds twice for a while.")
    if any(each.usable_bytes and not each.answers for each in needs.values()):
        lines.append(_BY_FORMULA)
    problems = [f"{name} {problem}" for name, each in needs.items() if (problem := each.problem())]
    verb = "compiles" if all(each.answers for each in needs.values()) else "lowers"
    lines += ["", *problems] if problems else [f"Every training step {verb}, and none is too large for its card."]
    data = {"steps": [_as_json(step, needs[step.name]) for step in steps]}
    return Findings("\n".join(lines), data, status=2 if problems else 0)


def _other_options(nodes: list[Node]) -> dict[str, TrainConfig]:
    """The configs of a sweep's other outcomes. The table has the dearest, but a cheaper one may need more memory."""

    def layout(config: TrainConfig) -> tuple[Any, ...]:
        return config.model, type(config.optimizer), config.objective, method_of(config), config.batch, config.operation

    seen, others = {layout(node.step.config) for node in nodes}, {}
    for option in (option for node in nodes for option in node.options):
        step = option.identity.step
        if isinstance(step.config, TrainConfig) and layout(step.config) not in seen:
            seen.add(layout(step.config))
            choices = " and ".join(f"{chooser.name} chooses {label}" for chooser, label in option.labels.items())
            others[f"If {choices}, {step.name}"] = step.config
    return others


def _ramps(steps: list[ExecutorStep]) -> dict[str, TrainConfig]:
    """The configs of a ramp's smaller batches. Each is compiled apart, and may be cut into larger microbatches."""
    return {
        f"At its batch of {batch:,}, {step.name}": step.config.at_batch(batch)
        for step in steps
        for _, batch in step.config.stages(step.config.start_step)
        if batch != step.config.batch
    }


def _permanent_checkpoints(step: ExecutorStep, nodes: Iterable[Node]) -> int:
    named = (found.part for node in nodes for found in node.identity.inputs.values() if found.step is step)
    return len({*checkpoint_steps(filter(None, named)), *step.config.kept_steps})


def _as_json(step: ExecutorStep, needs: Needs) -> dict[str, Any]:
    """A step's figures for `--json`. One on CPUs has no usable memory, and only whole GPUs have a speed."""
    days = step.facts.get("days")
    return {
        "name": step.name,
        "peak_bytes": needs.peak_bytes,
        "usable_bytes": needs.usable_bytes,
        "peak_from": needs.peak_from,
        "utilisation": step.config.operation.utilisation if days is not None else None,
        "days": days,
        "formula_bytes": needs.formula_bytes,
        "compiled_bytes": needs.compiled_bytes,
        "host_bytes": needs.host_bytes,
        "problem": needs.problem(),
    }


def _row(step: ExecutorStep, needs: Needs, permanent: int) -> list[str]:
    run, sizes, figures = needs.run, needs.footprint, _as_json(step, needs)
    operation = run.operation

    def size(count: float | None) -> str:
        return "-" if count is None else byte_size(count)

    return [
        step.name,
        f"{operation.domains} x {operation.devices // operation.domains}",
        operation.card if needs.usable_bytes else "CPU",
        *map(size, (needs.usable_bytes, sizes.state, needs.peak_bytes)),
        needs.peak_from,
        *(size(needs.compiled_bytes.get(program)) for program in ("initialisation", "evaluation")),
        size(needs.host_bytes),
        f"{run.batch * run.row_tokens // operation.devices // count_microbatches(run, operation.devices):,}",
        {False: "nothing", True: "blocks"}.get(operation.kernels.recompute, "no matmul"),  # type: ignore[arg-type]
        size(sizes.checkpoint),
        size((permanent - 1 + _ROLLING_CHECKPOINTS) * sizes.checkpoint),  # the last takes the place of a rolling one
        *(["-", "-"] if figures["days"] is None else [f"{figures['utilisation']:.1%}", f"{figures['days']:.3g}"]),
    ]
