"""What XLA's GPU compiler says of the heroes. `make test-gpu` installs it and runs these, without a card."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.compiler, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def python(cache):
    """Runs a script of the project with the compiler allowed, and with nothing remembered at first."""
    settings = {"XDG_CACHE_HOME": str(cache), "MARIN_PREFLIGHT": ""}

    def run(*words):
        return subprocess.run(
            [sys.executable, *words], cwd=ROOT, env=os.environ | settings, capture_output=True, text=True
        )

    return run


def preflight(python, scale):
    return python("experiments/hero_535b.py", f"--scale={scale}", "--preflight", "--json", "--run_only=hero/pretrain")


@pytest.mark.parametrize(("scale", "most_bytes"), [("gpu", 73.6e9), ("full", 148e9)])
def test_the_hero_fits_by_the_compiler_and_by_the_formula_and_keeps_its_estimate(python, scale, most_bytes):
    first = preflight(python, scale)
    assert first.returncode == 0, first.stderr
    (step,) = json.loads(first.stdout)["steps"]
    assert step["peak_from"] == "compiler" and set(step["compiled_bytes"]) == {"update", "initialisation", "evaluation"}
    assert step["peak_bytes"] <= step["formula_bytes"] <= step["usable_bytes"] <= most_bytes

    again = preflight(python, scale)
    assert "Compiling 3 programs" in first.stderr and "Compiling" not in again.stderr and again.stdout == first.stdout

    (estimate,) = json.loads(python("benchmarks/gpu_roofline.py", scale, "--json").stdout)
    assert estimate["utilisation"] >= step["utilisation"] >= 0.22, (
        "a plan's days must not assume more than the estimate"
    )
    assert estimate["flops_off_tensor_cores"] == 0


def test_no_kernel_that_gathers_the_experts_rows_also_counts_their_queues(python, cache):
    """The roofline cannot see this. On an H200, one such kernel took twelve times its estimate."""
    assert python("benchmarks/gpu_roofline.py", "gpu", "--json").returncode == 0
    programs = "".join(file.read_text() for file in cache.rglob("*.hlo"))
    kernels = re.findall(r"^%fused.*?^}", programs, re.MULTILINE | re.DOTALL)
    gathering = [kernel for kernel in kernels if re.search(r"bf16\[\d{5,},1,\d+\]\S* gather", kernel)]
    assert gathering and not any("reduce-window" in kernel for kernel in gathering)
