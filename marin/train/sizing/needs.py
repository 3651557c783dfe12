"""What a run needs of each device, from the compiler where it is installed, and what to change if that is too much."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from marin.basics.formatting import byte_size
from marin.model import ModelConfig
from marin.train.config import RunSpec
from marin.train.sizing.answers import Answer, ask, has_compiler
from marin.train.sizing.formula import Footprint, changed, fitted, footprint, mesh_of, microbatch_sizes
from marin.train.sizing.programs import lower
from marin.train.tuning.spec import method_of


@dataclass
class Needs:
    run: RunSpec  # with the settings that it would choose on its card
    footprint: Footprint
    answers: dict[str, Answer] = field(default_factory=dict)  # the compiler's, by program

    @property
    def usable_bytes(self) -> int | None:
        operation = self.run.operation
        return round(operation.usable_bytes) if operation.resources.gpu else None

    @property
    def compiled_bytes(self) -> dict[str, int]:
        """Each program's peak on a device.

        An evaluation's includes the optimizer's state, which stays there meanwhile.
        """
        sizes = self.footprint
        resting = {"update": sizes.held, "evaluation": sizes.state - sizes.weights + sizes.reference + sizes.held}
        if any(answer.refusal for answer in self.answers.values()):
            return {}
        return {program: answer.device + resting.get(program, 0) for program, answer in self.answers.items()}

    @property
    def formula_bytes(self) -> int:
        return self.footprint.peak(self.run)

    @property
    def peak_bytes(self) -> int:
        return max(self.compiled_bytes.values()) if self.compiled_bytes else self.formula_bytes

    @property
    def peak_from(self) -> str:
        return "compiler" if self.compiled_bytes else "formula"

    @property
    def host_bytes(self) -> int:
        """On one node: a checkpoint's copy of its devices' state, and whatever the programs keep on the host."""
        operation = self.run.operation
        offloaded = max((answer.host for answer in self.answers.values()), default=0)
        return operation.devices // operation.resources.nodes * (self.footprint.state + offloaded)

    def problem(self) -> str | None:
        """Why the run cannot start, and the least change that helps."""
        operation = self.run.operation
        for program, answer in self.answers.items():
            if answer.refusal:
                return f"has an {program} that does not compile for the {operation.card}: {answer.refusal}"
        if self.usable_bytes is None or self.peak_bytes <= self.usable_bytes:
            return None
        return (
            f"needs about {byte_size(self.peak_bytes)} on each {operation.card}, "
            f"which has {byte_size(self.usable_bytes)} to give. {self._remedy(self.usable_bytes)}"
        )

    def _remedy(self, usable_bytes: int) -> str:
        run, sizes, operation = self.run, self.footprint, self.run.operation
        underestimate = max(0, self.peak_bytes - self.formula_bytes)
        for tokens in microbatch_sizes(run)[1:]:
            if sizes.peak(changed(run, tokens)) + underestimate <= usable_bytes:
                return f"Set the operation's microbatch_tokens to {tokens}."
        per_domain = operation.devices // operation.domains
        if sizes.state > 1.5 * sizes.checkpoint / per_domain:
            routed = isinstance(run.model, ModelConfig) and run.model.routed
            experts = f"experts ({run.model.experts}) and " if routed else ""  # type: ignore[union-attr]
            return (
                f"The model does not divide over the {per_domain} GPUs of a domain, so each holds whole matrices. "
                f"Use a number that divides {experts}width ({run.model.width})."
            )
        recompute = "" if operation.kernels.recompute is True else " set recompute=True in its kernels,"
        return (
            f"No microbatch is small enough, with {byte_size(sizes.state)} of state. Each domain holds the whole "
            f"model:{recompute} put more than {per_domain} GPUs in one (nodes_per_domain), take a larger card, or "
            "shrink the model."
        )


def needs_of(runs: Mapping[str, RunSpec]) -> dict[str, Needs]:
    """What each run needs.

    Runs that differ only in their data or their stretch, as a run's phases do, share one result.
    """
    shared: dict[object, Needs] = {}
    first_names, needs = {}, {}
    for name, run in runs.items():
        program = run.model, run.optimizer, run.objective, method_of(run), run.batch, run.operation
        if program not in shared:
            sizes = footprint(run)
            shared[program] = first_names[name] = Needs(fitted(run, sizes=sizes), sizes)
        needs[name] = shared[program]

    to_compile = {name: each.run for name, each in first_names.items() if each.usable_bytes and has_compiler()}
    for name, answers in ask(to_compile).items():
        needs[name].answers = answers
    for name, each in first_names.items():
        if name not in to_compile:  # lowering still finds a part or an optimizer that cannot be traced on the mesh
            needs_its_gpu = each.run.operation.kernels.attention == "gpu_fa4_cute"
            lower("update", changed(each.run, attention="xla_flash") if needs_its_gpu else each.run, mesh_of(each.run))
    return needs
