"""Saving from many ranks, and saving behind the training loop."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from levanter.checkpoint import load_checkpoint
from levanter.checkpoint_manifest import CheckpointArray

from marin import Lost, MarinError, run_steps
from marin.executor import Store
from marin.executor.store.storage import to_path
from marin.model.sharding import build_mesh
from marin.train import Checkpoints, pretrain, read_run
from marin.train.checkpoints import arrays as checkpoint_arrays
from marin.train.checkpoints import state as checkpoints
from marin.train.checkpoints.arrays import Share, copy_to_host, write_arrays
from marin.train.monitoring.monitor import Monitor

pytestmark = pytest.mark.slow

VALUES = np.arange(24, dtype=np.float32).reshape(3, 8)
ARRAYS = [CheckpointArray(path="rows", shape=VALUES.shape, dtype="float32", chunk_shape=(1, 8))]


def write_rank(folder, rank, given_up):
    """Three ranks have a row each, and a fourth has nothing to write."""
    row = (slice(rank, rank + 1),)
    write_arrays(Share(ARRAYS, {"rows": [(row, VALUES[row])] if rank < 3 else []}), folder, rank, 4, given_up)


def test_the_ranks_shares_become_one_checkpoint_that_levanter_reads(gcs_prefix):
    folder = to_path(gcs_prefix)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda rank: write_rank(folder, rank, threading.Event()), range(4)))
    checkpoints.write_metadata(folder, 0)
    assert (load_checkpoint({"rows": jax.numpy.zeros_like(VALUES)}, gcs_prefix)["rows"] == VALUES).all()


def test_a_rank_writes_only_in_its_own_folder_and_nothing_is_whole_without_it(tmp_path):
    folder, given_up = to_path(str(tmp_path)), threading.Event()
    given_up.set()
    for rank in (1, 3):
        write_rank(folder, rank, given_up)
    with pytest.raises(Lost, match="rank 2 did not write"):
        write_rank(folder, 0, given_up)
    assert sorted(os.listdir(tmp_path)) == ["rank-0", "rank-1", "rank-3"]


def test_what_a_state_keeps_in_host_memory_returns_there(tiny, tmp_path, monkeypatch):
    def fresh_state(run, model, key):
        values = jax.random.normal(key, (4, 8))
        return {"model": values, "opt_state": jax.device_put(-values, jax.memory.Space.Host)}

    monkeypatch.setattr(checkpoints, "fresh_state", fresh_state)
    folder = to_path(str(tmp_path))
    with jax.set_mesh(mesh := build_mesh(tiny.spec.model)):
        state = checkpoints.new_state(tiny.spec)
        write_arrays(copy_to_host(state), folder, 0, 1, threading.Event())
        loaded = checkpoints.load_state(tiny.spec, folder, mesh)
    assert [loaded[name].sharding.memory_kind for name in ("model", "opt_state")] == ["device", "pinned_host"]
    assert all((np.asarray(loaded[name]) == np.asarray(state[name])).all() for name in state)


def trained(tiny, name, policy):
    step = pretrain(name, tiny.operated(checkpoints=policy), tiny.even, tiny.corpus.eval)
    return run_steps([step], prefix=tiny.prefix)[step]


def test_training_goes_on_while_the_store_holds_its_checkpoints_up(tiny, monkeypatch):
    store_is_back, seen = threading.Event(), {}
    write, stepped = checkpoint_arrays._write_share, Monitor.stepped

    def slow_write(*arguments):
        assert store_is_back.wait(60), "training waited for the store"
        write(*arguments)

    def watch(monitor):
        stepped(monitor)
        if monitor._run.step == 32:
            seen["parts"] = dict(Store(tiny.prefix).current("held_up").last.parts)
            store_is_back.set()

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint_arrays, "_write_share", slow_write)
        patch.setattr(Monitor, "stepped", watch)
        result = trained(tiny, "held_up", Checkpoints(every_seconds=0, keep_every=10))
    assert seen == {"parts": {}}
    assert sorted(result.parts) == ["step-10", "step-20", "step-30", "step-32"]

    # Each holds the state and the history of its own update, although later ones had reused that memory.
    with jax.set_mesh(mesh := build_mesh(tiny.spec.model)):
        for step in (10, 20):
            folder = result.parts[f"step-{step}"]
            assert checkpoints.load_state(tiny.spec, folder, mesh).step == step
            assert len((folder / "metrics.jsonl").read_text().splitlines()) == step


def test_a_save_that_fails_stops_the_run_and_loses_no_earlier_checkpoint(tiny, monkeypatch):
    write = checkpoint_arrays._write_share

    def fill_the_disk(share, folder, rank):
        write(share, folder, rank)
        if folder.name == "step-4":
            raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(MarinError, match="No space left"):
        patch.setattr(checkpoint_arrays, "_write_share", fill_the_disk)
        trained(tiny, "full_disk", Checkpoints(every_seconds=0))
    assert list(Store(tiny.prefix).current("full_disk").last.parts) == ["step-3"]
    assert read_run(trained(tiny, "full_disk", Checkpoints())) == read_run(trained(tiny, "roomy", Checkpoints()))


@pytest.mark.optional
@pytest.mark.timeout(600)
def test_real_processes_write_each_object_once_under_the_limit_of_gcs():
    benchmark = Path(__file__).parents[3] / "benchmarks" / "checkpoints.py"
    printed = subprocess.run(
        [sys.executable, benchmark, "--processes", "3"], capture_output=True, text=True, check=True
    )
    (row,) = (line.split() for line in printed.stdout.splitlines() if line.startswith("Marin"))
    assert row[-1] == "1"


THROUGH_AN_OUTAGE = """
import os, sys, time
from pathlib import Path
from tests.faulty_proxy import FaultyProxy, serving

with serving(FaultyProxy(os.environ["STORAGE_EMULATOR_HOST"])) as proxy:
    os.environ["STORAGE_EMULATOR_HOST"] = os.environ["TENSORSTORE_GCS_HTTP_URL"] = proxy.url
    from marin import run_steps
    from marin.train import Checkpoints, pretrain
    from marin.train.monitoring.monitor import Monitor
    from tests.train.tiny import Tiny

    def watch(monitor, stepped=Monitor.stepped):
        stepped(monitor)
        if monitor._run.step == 5:
            proxy.outage = 503
        if monitor._run.step == 31:
            proxy.down_for(8, 503)

    Monitor.stepped, tiny = watch, Tiny(Path(sys.argv[1]))
    run = tiny.operated(checkpoints=Checkpoints(every_seconds=0, keep_every=10))
    run_steps([pretrain("outage", run, tiny.even, tiny.corpus.eval)], prefix=sys.argv[2])
"""


@pytest.mark.optional
@pytest.mark.timeout(900)
def test_a_run_trains_on_while_its_bucket_is_down_and_then_commits_what_waited(tiny, gcs_prefix):
    command = [sys.executable, "-c", THROUGH_AN_OUTAGE, tiny.folder, gcs_prefix]
    printed = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert printed.returncode == 0, printed.stdout
    assert "Waiting for gs://marin-tests (HTTP 503)" in printed.stdout
    (attempt,) = Store(gcs_prefix).current("outage").attempts
    assert sorted(attempt.parts) == ["step-10", "step-20", "step-30", "step-32"]
    assert attempt.damage() == []
    with jax.set_mesh(mesh := build_mesh(tiny.spec.model)):
        assert checkpoints.load_state(tiny.spec, attempt.content.part_folders["step-20"], mesh).step == 20
