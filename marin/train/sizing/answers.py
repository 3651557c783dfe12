"""Asking XLA's GPU compiler about runs: several at once, with progress, and never the same question twice."""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

import cloudpickle

import marin
from marin.basics.formatting import byte_size, duration
from marin.basics.machine import free_memory, usable_cores
from marin.basics.user_cache import cache_folder, remember
from marin.errors import MarinError
from marin.model import ModelConfig
from marin.train.config import RunSpec, count_microbatches
from marin.train.core.devices import gpu_environment
from marin.train.sizing.formula import mesh_of
from marin.train.sizing.programs import lower
from marin.train.tuning.spec import method_of

PROGRAMS = ("update", "initialisation", "evaluation")
_BYTES_FOR_A_COMPILER = 3e9
_PACKAGES = ("model", "train", "posttrain", "overrides")  # whose code the programs are made of
_PLUGINS = ("jax-cuda13-plugin", "jax-cuda12-plugin")
_LIBRARIES = ("jax", "jaxlib", "equinox", "optax", "marin-haliax", "marin-levanter", *_PLUGINS)


@dataclass(frozen=True)
class Answer:
    """What one program needs for each device, or why it does not compile."""

    device: int = 0  # bytes on the device at the program's peak, its arguments included
    host: int = 0
    refusal: str | None = None


def has_compiler() -> bool:
    return os.environ.get("MARIN_PREFLIGHT") != "formula" and any(map(_version, _PLUGINS))


def ask(runs: dict[str, RunSpec]) -> dict[str, dict[str, Answer]]:
    """The answers for each program of each named run. Runs that compile to the same programs share them."""
    files = {(name, program): _file_for(program, run) for name, run in runs.items() for program in PROGRAMS}
    missing = {file: question for question, file in reversed(files.items()) if not file.exists()}
    fresh: dict[Path, Answer] = {}
    if missing:
        at_once = int(max(1, min(usable_cores(), free_memory() // _BYTES_FOR_A_COMPILER)))
        _say(f"Compiling {len(missing)} programs for their GPUs. An update takes a minute or two, and is remembered.")
        started, pool = time.monotonic(), ThreadPoolExecutor(at_once)
        try:
            longest_first = sorted(missing.items(), key=lambda item: PROGRAMS.index(item[1][1]))
            asked = {pool.submit(_compile, program, runs[name], file): file for file, (name, program) in longest_first}
            for count, future in enumerate(as_completed(asked), 1):
                answer = fresh[asked[future]] = future.result()
                name, program = missing[asked[future]]
                result = "does not compile" if answer.refusal else byte_size(answer.device)
                _say(f"  {count}/{len(missing)}  {name}, {program}: {result}  ({duration(time.monotonic() - started)})")
        finally:
            pool.shutdown(cancel_futures=True)
    answers = {question: fresh.get(file) or _remembered(file) for question, file in files.items()}
    return {name: {program: answers[name, program] for program in PROGRAMS} for name in runs}


def compiled_update(run: RunSpec) -> tuple[str, int]:
    """The text of the optimised update, and its peak on a device."""
    if not has_compiler():
        raise MarinError("Compiling for a GPU needs the CUDA packages, though no card. Run `make setup GPU=1`.")
    file = _file_for("update", run)
    is_known = file.exists() and file.with_suffix(".hlo").exists()
    answer = _remembered(file) if is_known else _compile("update", run, file)
    if answer.refusal:
        raise MarinError(f"The update does not compile: {answer.refusal}")
    return file.with_suffix(".hlo").read_text(), answer.device


def _compile(program: str, run: RunSpec, file: Path) -> Answer:
    """Compile one program in a process of its own. Only a success is cached, since a failure may be the machine's."""
    file.parent.mkdir(parents=True, exist_ok=True)
    request = cloudpickle.dumps(
        (program, run.without_data(), file.with_suffix(".hlo") if program == "update" else None)
    )
    # On the CPU platform, the CUDA plugin loads without looking for a driver, and takes no card's memory.
    settings = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    settings["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))  # where the user's own parts are
    command = [sys.executable, "-P", "-m", "marin.train.sizing.compiler"]
    ended = subprocess.run(command, input=request, env=os.environ | settings, capture_output=True)
    if ended.returncode:
        return Answer(refusal=f"the compiler ended with status {ended.returncode}. {_last_line(ended.stderr)}")
    answer = Answer(**json.loads(ended.stdout))
    if not answer.refusal:
        remember(file, ended.stdout)
    return answer


def _remembered(file: Path) -> Answer:
    return Answer(**json.loads(file.read_text()))


def _file_for(program: str, run: RunSpec) -> Path:
    """The cache file of a program's answer. Its name covers the run's shape and machines, XLA's flags, and the code."""
    operation, resources = run.operation, run.operation.resources
    machines = (
        operation.card,
        resources.gpu,
        resources.nodes,
        operation.domains,
        gpu_environment(operation)["XLA_FLAGS"],
    )
    shape = run.model, run.optimizer, run.batch, count_microbatches(run, operation.devices), operation.kernels
    question = [program, repr(machines), repr(shape), repr(method_of(run)), _installed_code()]
    parts = run.model.own_parts.values() if isinstance(run.model, ModelConfig) else ()
    if any(each and not type(each).__module__.startswith("marin.") for each in (run.optimizer, run.objective, *parts)):
        # The user's own code may have been edited anywhere, and only tracing it tells.
        question.append(lower(program, run, mesh_of(run)).as_text())
    return cache_folder("preflight") / f"{hashlib.sha256(json.dumps(question).encode()).hexdigest()}.json"


@functools.cache
def _installed_code() -> str:
    root = Path(marin.__file__).parent
    sources = sorted(file for package in _PACKAGES for file in (root / package).rglob("*.py"))
    return repr([hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest(), *map(_version, _LIBRARIES)])


def _version(package: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)


def _last_line(output: bytes) -> str:
    return output.decode(errors="replace").strip().rpartition("\n")[2][:500]


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
