import os
import re
import signal
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from tests.emulator import gcs_emulator, gcs_prefix  # noqa: F401
from tests.experiments.voyage import Voyage

LONGEST_FILES = ("experiments/test_hero_535b.py", "train/test_cluster.py", "train/test_training.py", "test_phases.py")


def pytest_configure():
    # A shell starts a background job with Ctrl-C ignored, and the drivers that tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # XLA reads these once, perhaps as a test's module is imported, and must round here as it does in subprocesses.
    os.environ["JAX_PLATFORMS"] = "cpu"
    # Tests compile far more than they compute.
    quickly = ["backend_optimization_level=0", "llvm_disable_expensive_passes=true"]
    quickly += ["cpu_parallel_codegen_split_count=1", "backend_extra_options=xla_cpu_disable_new_fusion_emitters=1"]
    os.environ.setdefault("XLA_FLAGS", " ".join(f"--xla_{flag}" for flag in quickly))


def pytest_make_parametrize_id(val, argname):
    """Bytes stay out of a test's name: a gzip stream holds the time, and every worker must see the same names."""
    return argname if isinstance(val, bytes) else None


def pytest_collection_modifyitems(items):
    """The longest files start first, so that the workers end together and neither waits for the smoke run."""
    items.sort(key=lambda item: not item.path.as_posix().endswith(LONGEST_FILES))


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """The same folder in every worker of one test run."""
    root = tmp_path_factory.getbasetemp()
    return root.parent if "PYTEST_XDIST_WORKER" in os.environ else root


@pytest.fixture(scope="session", autouse=True)
def _private_environment(shared_folder):
    """No test sees the developer's store, cluster or W&B account, and all share one cache of compiled code."""
    for name in [name for name in os.environ if name.startswith(("MARIN_PREFIX", "RAY_ADDRESS", "WANDB_"))]:
        del os.environ[name]
    os.environ["NETRC"] = str(shared_folder / "no-netrc")
    os.environ["MARIN_PREFLIGHT"] = "formula"  # the same with or without the CUDA packages
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(shared_folder / "jax"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


@pytest.fixture(scope="module", autouse=True)
def _without_other_test_modules(request):
    """Marin takes every loaded test module for the user's code, and would read and record them all in each plan."""
    others = [name for name in sys.modules if re.fullmatch(r"tests\..*\btest_\w+", name)]
    hidden = {name: sys.modules.pop(name) for name in others if name != request.module.__name__}
    yield
    sys.modules.update(hidden)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A small corpus and run. Tests share its store, so each gives its steps names of their own."""
    from tests.train.tiny import Tiny, write_data

    folder = tmp_path_factory.mktemp("tiny")
    write_data(folder)
    return Tiny(folder)


@pytest.fixture(scope="session")
def smoke(shared_folder):
    """The hero experiment at `smoke`, run once. Copy its store before adding to it. MARIN_TEST_SMOKE reuses a store."""
    voyage = Voyage(Path(os.environ.get("MARIN_TEST_SMOKE") or shared_folder / "smoke"), shared_folder)
    with FileLock(shared_folder / "smoke.lock"):
        if not (printed := shared_folder / "smoke.txt").exists():
            printed.write_text(voyage.run("--scale", "smoke").stdout)
    return voyage
