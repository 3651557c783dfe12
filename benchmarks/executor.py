"""The executor's own overhead, on steps that do next to nothing. docs/benchmarks.md gives the method.

    python benchmarks/executor.py [peers] [scaling] [bucket]

Luigi and Snakemake run in an environment of their own, which uv makes unless --peer_python names one.
"""

import argparse
import compileall
import json
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from urllib.parse import unquote

from support.slow_bucket import BUCKET, slow_bucket

import marin
from marin.basics.formatting import table

DAGS = Path(__file__).resolve().parent / "executor_dags"
PEER_PACKAGES = ["luigi==3.8.1", "snakemake==9.27.2"]
MARIN = [sys.executable, str(DAGS / "with_marin.py")]
INLINE = [*MARIN, "--backend", "inline"]
CHANGED_SHARE = 0.256
LATENCY_SECONDS = 0.05


@dataclass(frozen=True)
class Graph:
    inputs: list[list[int]]
    values: list[int]
    targets: list[int]

    @staticmethod
    def of(inputs: list[list[int]]) -> "Graph":
        """Every tool is asked for the steps that nothing reads."""
        read = {index for each in inputs for index in each}
        return Graph(inputs, [*range(len(inputs))], [index for index in range(len(inputs)) if index not in read])

    def save(self, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "graph.json").write_text(json.dumps(asdict(self)))
        return folder

    def with_value(self, step: int, value: int) -> "Graph":
        return replace(self, values=[*self.values[:step], value, *self.values[step + 1 :]])

    def affected_by(self, step: int) -> int:
        affected = {step}
        for index in range(step + 1, len(self.inputs)):
            if affected.intersection(self.inputs[index]):
                affected.add(index)
        return len(affected)


def random_graph(size: int) -> Graph:
    rng = random.Random(0)
    return Graph.of([sorted(rng.sample(range(max(0, i - 100), i), min(i, 2))) for i in range(size)])


def chain(size: int) -> Graph:
    return Graph.of([[index - 1] if index else [] for index in range(size)])


def diamonds(size: int) -> Graph:
    """Layers of two steps that each read both of the layer before, so the number of paths doubles with each."""
    return Graph.of([[i - i % 2 - 2, i - i % 2 - 1] if i > 1 else [] for i in range(size)])


@dataclass(frozen=True)
class Measurement:
    seconds: float
    cpu_seconds: float
    megabytes: float


def measure(command: list[str], folder: Path, **environment: str) -> Measurement:
    """One whole command, from the start of the interpreter."""
    inherited = {name: value for name, value in os.environ.items() if name not in ("MARIN_PREFIX", "RAY_ADDRESS")}
    timed = [sys.executable, "-S", str(DAGS / "timer.py"), *command]
    finished = subprocess.run(timed, cwd=folder, env=inherited | environment, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{finished.stderr[-2000:]}")
    return Measurement(*map(float, finished.stdout.split()))


def measure_checked(command: list[str], folder: Path, steps: int) -> tuple[Measurement, set[str]]:
    """Also returns what the steps wrote, having checked that exactly `steps` of them ran."""

    def outputs() -> set[tuple[Path, int]]:
        return {(path, path.stat().st_mtime_ns) for path in folder.glob("store/**/out.txt")}

    before = outputs()
    measurement = measure(command, folder)
    written = {path.read_text() for path, _ in outputs() - before}
    if len(written) != steps:
        sys.exit(f"{' '.join(command)} ran {len(written)} steps, not {steps}.")
    return measurement, written


def beside_peers(size: int, repeats: int, peer_python: Path, work: Path, cpu_time: bool) -> None:
    graph = random_graph(size)
    changed = min(range(size), key=lambda step: abs(graph.affected_by(step) - CHANGED_SHARE * size))
    luigi = [str(peer_python), str(DAGS / "with_luigi.py")]
    tools = {
        "Marin, Ray": MARIN,
        "Marin, inline": INLINE,
        "Luigi, 1 worker": [*luigi, "1"],
        "Luigi, 2 workers": [*luigi, "2"],
        "Snakemake, 2 cores": [str(peer_python), "-m", "snakemake", "-s", str(DAGS / "Snakefile"), "-c2", "--quiet"],
    }
    if cpu_time:  # the time of Ray's own processes cannot be counted, so only single processes are compared
        tools = {tool: tools[tool] for tool in ("Marin, inline", "Luigi, 1 worker")}
    cases = {
        "cold": size,
        "nothing to do": 0,
        f"one change, {graph.affected_by(changed)} rerun": graph.affected_by(changed),
    }
    runs: dict[tuple[str, str], list[Measurement]] = {}
    for _ in range(repeats):  # the tools take turns, so that a busy minute is shared between them
        for case, steps in cases.items():
            results = []
            for tool, command in tools.items():
                if case == "cold":
                    shutil.rmtree(work / tool, ignore_errors=True)
                folder = (graph.with_value(changed, -1) if case.startswith("one") else graph).save(work / tool)
                for _ in range(1 if steps else 3):
                    measurement, written = measure_checked(command, folder, steps)
                    runs.setdefault((tool, case), []).append(measurement)
                results.append(written)
            if any(written != results[0] for written in results):
                sys.exit(f"The tools' results differ in the case '{case}'.")

    seconds = {
        cell: statistics.median(run.cpu_seconds if cpu_time else run.seconds for run in measured)
        for cell, measured in runs.items()
    }
    rows = [[tool, *(f"{seconds[tool, case]:.2f}" for case in cases)] for tool in tools]
    report(f"{size:,} steps, {'CPU ' if cpu_time else ''}seconds", [["", *cases], *rows])
    peers = [tool for tool in tools if tool.startswith("Luigi")]
    ratios = [["", "target", *(f"of {peer}" for peer in peers)]]
    judged = ["Marin, inline"] * 3 if cpu_time else ["Marin, Ray", "Marin, Ray", "Marin, inline"]
    for tool, case, target in zip(judged, cases, (1, 1.5, 1), strict=True):
        shares = (seconds[tool, case] / seconds[peer, case] for peer in peers)
        ratios.append([f"{tool}: {case}", f"{target:.2f}", *(f"{share:.2f}" for share in shares)])
    report("Marin's time as a share of Luigi's", ratios)


def scaling(size: int, work: Path) -> None:
    """Cost for each step, less that of a graph of one step. If it is the same at both sizes, growth is linear."""

    def cold_and_cached(graph: Graph) -> list[Measurement]:
        shutil.rmtree(work / "scaling", ignore_errors=True)
        return [measure(INLINE, graph.save(work / "scaling")) for _ in range(2)]

    fixed = cold_and_cached(chain(1))
    rows = [["", "steps", "seconds", "peak MB", "CPU ms a step", "kB a step"]]
    for shape in (random_graph, chain, diamonds):
        measured = {steps: cold_and_cached(shape(steps)) for steps in (size // 4, size)}
        for index, case in enumerate(("cold", "nothing to do")):
            for steps, pair in measured.items():
                run, base = pair[index], fixed[index]
                each = [
                    1000 * (run.cpu_seconds - base.cpu_seconds) / steps,
                    1000 * (run.megabytes - base.megabytes) / steps,
                ]
                figures = [
                    f"{steps:,}",
                    f"{run.seconds:.2f}",
                    f"{run.megabytes:.0f}",
                    f"{each[0]:.3f}",
                    f"{each[1]:.1f}",
                ]
                rows.append([f"{shape.__name__}, {case}", *figures])
    report("Growth, inline", rows)


def on_a_bucket(size: int, work: Path) -> None:
    rows = [["", "requests a step", "other requests", "seconds", "seconds without the delay"]]
    with slow_bucket() as proxy:
        for shape in (chain, random_graph):
            folder = shape(size).save(work / "bucket")
            command = [*INLINE, "--prefix", f"gs://{BUCKET}/{shape.__name__}"]
            seconds = []
            for latency in (0.0, LATENCY_SECONDS, 0.0):  # the first builds the results
                proxy.latency, proxy.requests = latency, []
                seconds.append(measure(command, folder, STORAGE_EMULATOR_HOST=proxy.url).seconds)
                if latency:
                    requests = proxy.requests
            for_steps = sum(bool(re.search(r"/s\d+/", unquote(request))) for request in requests)
            counts = [f"{for_steps / size:.2f}", str(len(requests) - for_steps)]
            rows.append([shape.__name__, *counts, f"{seconds[1]:.2f}", f"{seconds[2]:.2f}"])
    report(f"{size} cached steps on a bucket, with {LATENCY_SECONDS * 1000:.0f} ms added to each request", rows)


def report(title: str, rows: list[list[str]]) -> None:
    print(f"{title}\n{table(rows, right_aligned=range(1, len(rows[0])))}\n", flush=True)


def install_peers(folder: Path) -> Path:
    python = folder / "bin" / "python"
    subprocess.run(["uv", "venv", "-q", "--python", sys.executable, str(folder)], check=True)
    subprocess.run(["uv", "pip", "install", "-q", "--compile-bytecode", "-p", str(python), *PEER_PACKAGES], check=True)
    return python


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help="any of peers, scaling and bucket (default: all)")
    parser.add_argument("--steps", type=int, default=1000, help="beside the peers; scaling uses 10x, the bucket 0.2x")
    parser.add_argument("--repeats", type=int, default=1, help="of the comparison with the peers; medians are shown")
    parser.add_argument("--peer_python", type=Path, help="an interpreter that has Luigi and Snakemake")
    parser.add_argument("--cpu_time", action="store_true", help="compare with Luigi by CPU time, for a busy machine")
    arguments = parser.parse_args()
    parts = set(arguments.parts or ["peers", "scaling", "bucket"])
    if unknown := parts - {"peers", "scaling", "bucket"}:
        parser.error(f"there is no part {min(unknown)}")
    compileall.compile_dir(marin.__path__[0], quiet=1)  # as installing it would, and as the peers are
    with tempfile.TemporaryDirectory(prefix="marin-benchmark-") as temporary:
        work = Path(temporary)
        if "peers" in parts:
            peer_python = arguments.peer_python or install_peers(work / "peers")
            beside_peers(arguments.steps, arguments.repeats, peer_python.absolute(), work, arguments.cpu_time)
        if "scaling" in parts:
            scaling(10 * arguments.steps, work)
        if "bucket" in parts:
            on_a_bucket(max(2, arguments.steps // 5), work)


if __name__ == "__main__":
    main()
