"""Estimates a GPU's utilisation by adding up the kernels of the compiled update. It needs `make setup GPU=1`, no card.

python benchmarks/gpu_roofline.py                        # the heroes of gpu, node and full
python benchmarks/gpu_roofline.py node --run 2 --top 20  # a rung, with its 20 dearest kernels

A kernel takes the longest of its FLOPs, its memory traffic and a launch, at the assumed rates below, and nothing
overlaps. Expect the result to be within about 30% of a measurement.
"""

import argparse
import json
import math
import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from support.hlo import Instruction, bytes_moved, parse

from marin import MarinError
from marin.basics.formatting import byte_size, table
from marin.train import RunSpec
from marin.train.cards import card_named

sys.path.insert(0, str(Path(__file__).parent.parent / "experiments"))
from scales import SCALES

TARGETS = {"gpu": 0.22, "node": 0.20, "full": 0.22}

# FLOPs a second for each kind of matmul, and bytes a second for each kind of transfer.
RATES = {
    "H100": dict(bfloat16=700e12, tf32=350e12, float32=50e12, grouped=550e12, flash=350e12)
    | dict(memory=2800e9, nvlink=350e9, network=45e9, host=50e9),
    "GB200": dict(bfloat16=1600e12, tf32=800e12, float32=60e12, grouped=1100e12, flash=500e12)
    | dict(memory=6500e9, nvlink=600e9, network=45e9, host=150e9),
}
KERNEL_LAUNCH, COLLECTIVE_LAUNCH = 3e-6, 15e-6
ATOMIC_ADDS = 100e9  # a second, for the balancing histogram

# The model's named scopes. A kernel is charged to the innermost one.
SCOPES = (
    *("embedding", "norm", "filter", "attention", "attention_kernel", "part", "router", "histogram", "latent"),
    *("exchange", "experts", "shared_experts", "loss", "weights", "optimizer", "newton_schulz"),
)
FLASH_MATMULS = {"grug_triton_flash_fwd": 2, "grug_triton_flash_dq": 3, "grug_triton_flash_dkv": 4}
FLASH_TILE = 128
NO_KERNEL = re.compile(
    r"parameter|constant|tuple|get-tuple-element|bitcast|partition-id|replica-id|after-all|opt-barrier|.*-done"
)
COLLECTIVE = re.compile(r"(all-gather|all-reduce|all-to-all|reduce-scatter|ragged-all-to-all|collective-permute)")


@dataclass(frozen=True)
class Cost:
    """One kernel, over all the times that an update runs it."""

    scope: str
    kernel: Instruction
    kind: str  # a key of the rates
    calls: int
    seconds: float
    flops: float


class Roofline:
    def __init__(self, run: RunSpec, text: str) -> None:
        self.run, self.rates = run, RATES[run.operation.card]
        self.costs = list(self._walk(parse(text), 1, "other"))
        self.seconds = sum(cost.seconds for cost in self.costs)
        self.model_flops = run.total_flops / run.steps / run.operation.devices
        self.utilisation = self.model_flops / self.seconds / card_named(run.operation.card).peak_flops

    def _walk(self, computation: list[Instruction], calls: int, outer_scope: str) -> Iterator[Cost]:
        for step in computation:
            scope = _scope_of(step) or outer_scope
            if step.opcode == "while":
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', step.attributes)
                if not trips:
                    raise MarinError(f"The loop {step.name} has no known length, so its time cannot be estimated.")
                yield from self._walk(step.called["body"], calls * int(trips[1]), scope)
            elif step.opcode in ("call", "async-start"):
                yield from self._walk(step.called.get("calls") or step.called["to_apply"], calls, scope)
            elif matmuls := [part for part in step.called.get("calls", []) if part.opcode == "custom-call"]:
                yield from self._walk(matmuls, calls, scope)  # cuBLAS, working in place on slices of larger arrays
            elif step.opcode == "conditional":
                raise MarinError(f"{step.name} branches as it runs, so its time cannot be estimated.")
            elif collective := COLLECTIVE.fullmatch(step.opcode.removesuffix("-start")):
                link, seconds = self._collective(step, collective[1])
                yield Cost(f"{collective[1]} by {link}", step, link, calls, calls * seconds, 0)
            elif not NO_KERNEL.fullmatch(step.opcode):
                kind, flops = self._matmul(step)
                seconds = max(flops / self.rates[kind], self._transfer_seconds(step), KERNEL_LAUNCH)
                yield Cost(scope, step, kind, calls, calls * seconds, calls * flops)

    def _matmul(self, kernel: Instruction) -> tuple[str, float]:
        """The kind of matmul and its FLOPs, or "memory" and none."""
        inside = kernel.called.get("calls", [])
        if any(step.opcode == "dot" for step in [kernel, *inside]):
            raise MarinError(f"{kernel.name} holds a matmul outside cuBLAS and Triton, whose rate is not known.")
        if kernel.opcode != "custom-call" or not kernel.operands:
            return "memory", 0
        left, result = kernel.operands[0].results[0], kernel.results[0]
        if "__cublas" in kernel.attributes[:50]:
            summed = re.findall(r"\d+", re.search(r'"lhs_contracting_dimensions":\[(.*?)\]', kernel.attributes)[1])
            kind = "bfloat16" if left.dtype == "bf16" else "float32" if "HIGHEST" in kernel.attributes else "tf32"
            return kind, 2 * result.size * math.prod(left.shape[int(side)] for side in summed)
        if "xla.gpu.triton" not in kernel.attributes[:60]:
            return "memory", 0
        if matmuls := next((FLASH_MATMULS[word] for word in kernel.scopes if word in FLASH_MATMULS), None):
            return "flash", matmuls * 2 * left.size * self._keys_visited()
        # The kernel skips the rows of padding. They are counted all the same, to stand for its partly filled tiles.
        return "grouped", 2 * left.size * result.shape[-1]

    def _keys_visited(self) -> float:
        """For a query, on average over the layers, in whole tiles, when each sequence is one document."""
        model = self.run.model
        ends = range(FLASH_TILE, model.context + 1, FLASH_TILE)
        reaches = [model.context if model.is_global(layer) else model.window for layer in range(model.layers)]
        return sum(min(end, reach + FLASH_TILE) for end in ends for reach in reaches) / len(ends) / len(reaches)

    def _transfer_seconds(self, kernel: Instruction) -> float:
        inside = kernel.called.get("calls", [])
        crosses_to_host = any(step.on_host for step in (kernel, *kernel.operands))
        seconds = bytes_moved(kernel) / (2 * self.rates["host"] if crosses_to_host else self.rates["memory"])
        added = sum(step.operands[-1].results[0].size for step in inside if step.opcode == "scatter")
        return max(seconds, added / ATOMIC_ADDS)

    def _collective(self, kernel: Instruction, name: str) -> tuple[str, float]:
        """A ring's time on the slowest link that it uses."""
        operation, devices = self.run.operation, _group_size(kernel)
        per_domain = operation.devices // operation.domains
        # Marin's collectives run over part of a domain, over one device of each domain, or over all devices.
        leaves_domain = devices > per_domain or (name == "all-reduce" and 1 < devices == operation.domains)
        link = "network" if leaves_domain else "nvlink"
        rounds = {"all-gather": devices, "all-reduce": 2}.get(name, 1)
        sent = rounds * sum(operand.bytes for operand in kernel.operands) * (devices - 1) / devices
        return link, sent / self.rates[link] + COLLECTIVE_LAUNCH

    def report(self, dearest_kernels: int) -> str:
        seconds: Counter[tuple[str, bool]] = Counter()
        totals: Counter[str] = Counter()
        for cost in self.costs:
            seconds[cost.scope, cost.flops > 0] += cost.seconds
            totals[cost.scope] += cost.seconds
        rows = [["scope", "ms", "share", "in matmuls, ms"]]
        for scope, total in totals.most_common():
            rows.append(
                [scope, f"{total * 1e3:,.1f}", f"{total / self.seconds:.1%}", f"{seconds[scope, True] * 1e3:,.1f}"]
            )
        lines = [
            f"Estimated utilisation {self.utilisation:.1%}, at {self.seconds:.3g} s an update. Matmuls do "
            f"{self.flops_of():.2f} times the model's FLOPs, {self.flops_of('float32'):.3f} off the tensor cores.",
            table(rows, right_aligned=range(1, 4)),
        ]
        for cost in sorted(self.costs, key=lambda cost: -cost.seconds)[:dearest_kernels]:
            shapes = " ".join(f"{array.dtype}{list(array.shape)}" for array in cost.kernel.results)
            lines.append(
                f"{cost.seconds * 1e3:9.1f} ms {cost.calls:6} x {cost.scope}: {cost.kernel.name} {shapes[:80]}"
            )
        return "\n".join(lines)

    def flops_of(self, *kinds: str) -> float:
        """As a multiple of the model's FLOPs."""
        return sum(cost.flops for cost in self.costs if not kinds or cost.kind in kinds) / self.model_flops


def _scope_of(step: Instruction) -> str | None:
    """A fusion may have lost its own scope, and then goes by the commonest among its parts."""
    parts = [step] if set(step.scopes) & set(SCOPES) else step.called.get("calls", [])
    votes = Counter(next((word for word in reversed(part.scopes) if word in SCOPES), None) for part in parts)
    return next((scope for scope, _ in votes.most_common() if scope), None)


def _group_size(collective: Instruction) -> int:
    """XLA writes the groups of devices in one of three ways: as lists, as a table's shape, or as axes of a mesh."""
    text = collective.attributes
    if listed := re.search(r"replica_groups=\{\{(.*?)\}", text):
        return listed[1].count(",") + 1
    if shape := re.search(r"replica_groups=\[\d+,(\d+)\]", text):
        return int(shape[1])
    if mesh := re.search(r"replica_groups=mesh\[(.*?)\].*?\{('.*?)\}", text):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", mesh[1]))
        return math.prod(int(sizes[axis]) for axis in re.findall(r"'(\w+)'", mesh[2]))
    return 2  # a permutation, between pairs


def run_of(scale: str, which: str = "hero") -> RunSpec:
    design = SCALES[scale].design.changed(vocab_size=SCALES[scale].vocab_size)
    return design.hero_run if which == "hero" else design.rung_runs[int(which) - 1]


def estimate(run: RunSpec) -> tuple[Roofline, int]:
    """The roofline of the run's update, and the compiler's peak for it. A second call compiles nothing."""
    from marin.train.sizing.answers import compiled_update
    from marin.train.sizing.formula import fitted

    text, peak = compiled_update(fitted(run))
    return Roofline(run, text), peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scales", nargs="*", choices=list(TARGETS), help="default: all three")
    parser.add_argument("--run", default="hero", choices=["hero", "1", "2", "3", "4"], help="the hero, or a rung")
    parser.add_argument("--top", type=int, default=0, metavar="N", help="also list the N dearest kernels")
    parser.add_argument("--json", action="store_true", help="print only the figures")
    arguments, figures = parser.parse_args(), []
    for scale in arguments.scales or TARGETS:
        roofline, peak = estimate(run_of(scale, arguments.run))
        figures.append({"scale": scale, "utilisation": roofline.utilisation, "seconds": roofline.seconds})
        figures[-1] |= {"peak_bytes": peak, "flops_off_tensor_cores": roofline.flops_of("float32")}
        if not arguments.json:
            title = f"{scale}'s hero (target {TARGETS[scale]:.0%})" if arguments.run == "hero" else f"{scale}'s rung"
            print(f"{title}, at a peak of {byte_size(peak)}\n{roofline.report(arguments.top)}\n", flush=True)
    if arguments.json:
        print(json.dumps(figures))


if __name__ == "__main__":
    try:
        main()
    except MarinError as error:
        sys.exit(str(error))
