"""Times one run's update on this machine's GPU, beside the roofline's estimate and the compiler's peak.

python benchmarks/gpu_update.py gpu                  # the hero of that scale
python benchmarks/gpu_update.py node --run 2 --top 20  # a rung, with its 20 dearest kernels

A run for several GPUs is moved onto one, with one device's share of its batch. That card then holds the whole state and
exchanges nothing. The tokens are random, and each sequence is one document.
"""

import argparse
import dataclasses
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from gpu_roofline import TARGETS, Roofline, run_of
from scales import h100s

from marin import MarinError
from marin.basics.formatting import byte_size, table
from marin.model.sharding import BATCH, build_mesh
from marin.train import RunSpec
from marin.train.checkpoints.state import new_state
from marin.train.core.devices import gpu_environment
from marin.train.core.update import NEXT_TOKEN, update_settings
from marin.train.monitoring.speed import utilisation_of
from marin.train.sizing.compiler import peak_bytes
from marin.train.sizing.formula import fitted, footprint
from marin.train.sizing.programs import lower

FEWEST_UPDATES, ENOUGH_SECONDS = 3, 3.0


def measure(run: RunSpec, dearest_kernels: int) -> None:
    mesh = build_mesh(run.model)
    with jax.set_mesh(mesh):
        compiled, state = lower("update", run, mesh).compile(), new_state(run)
        tokens = np.random.default_rng(0).integers(run.model.vocab_size, size=(run.batch, run.model.context + 1))
        batch = jax.device_put({"tokens": tokens, "segments": np.zeros_like(tokens)}, jax.P(BATCH))
        optimizer = update_settings(run, mesh.size)["optimizer"]

        def step() -> float:
            nonlocal state
            began = time.perf_counter()
            state, _ = jax.block_until_ready(compiled(state, batch, NEXT_TOKEN, optimizer=optimizer))
            return time.perf_counter() - began

        step()
        times: list[float] = []
        while len(times) < FEWEST_UPDATES or sum(times) < ENOUGH_SECONDS:
            times.append(step())
        roofline, speed = Roofline(run, compiled.as_text()), run.batch * run.model.context / statistics.median(times)
        device = jax.devices()[0]
        print(
            f"{device.device_kind}: {statistics.median(times):.4g} s an update, {speed:,.0f} tokens/s, a utilisation "
            f"of {utilisation_of(run, speed):.1%}. The roofline estimates {roofline.utilisation:.1%} for an H100.\n"
            f"The card held {byte_size(device.memory_stats()['peak_bytes_in_use'])}. The compiler's peak is "
            f"{byte_size(peak_bytes(compiled))}, and the formula's {byte_size(footprint(run).peak(run))}.",
            flush=True,
        )
        if dearest_kernels:
            print(beside_estimates(kernel_seconds(step), roofline, dearest_kernels))


def kernel_seconds(step: Callable[[], object]) -> Counter[str]:
    """The card's time in each instruction of the compiled program, during one update."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            step()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    seconds: Counter[str] = Counter()
    for line in (line for plane in profile.planes if "GPU" in plane.name for line in plane.lines):
        for event in line.events:
            seconds[dict(event.stats).get("hlo_op")] += event.duration_ns / 1e9
    return seconds


def beside_estimates(measured: Counter[str], roofline: Roofline, count: int) -> str:
    rows = [["scope", "kernel", "calls", "ms", "estimated ms"]]
    for cost in sorted(roofline.costs, key=lambda cost: -measured[cost.kernel.name])[:count]:
        milliseconds = (f"{1e3 * seconds:,.1f}" for seconds in (measured[cost.kernel.name], cost.seconds))
        rows.append([cost.scope, cost.kernel.name, str(cost.calls), *milliseconds])
    return table(rows, right_aligned=range(2, 5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scale", choices=list(TARGETS))
    parser.add_argument("--run", default="hero", choices=["hero", "1", "2", "3", "4"], help="the hero, or a rung")
    parser.add_argument("--top", type=int, default=0, metavar="N", help="also profile the N dearest kernels")
    arguments = parser.parse_args()

    run = run_of(arguments.scale, arguments.run)
    run = dataclasses.replace(run, batch=run.batch // run.operation.devices, operation=h100s(1))
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    os.environ.update(gpu_environment(run.operation))
    if arguments.top:  # the profiler cannot name the kernels inside a CUDA graph
        os.environ["XLA_FLAGS"] += " --xla_gpu_enable_command_buffer="
    if jax.default_backend() != "gpu":
        raise MarinError("JAX finds no GPU here. gpu_roofline.py estimates these figures without one.")
    measure(fitted(run), arguments.top)


if __name__ == "__main__":
    try:
        main()
    except MarinError as error:
        sys.exit(str(error))
