"""Sharing a small model's work between a CPU's cores."""

import dataclasses

import jax
import numpy as np
import psutil
import pytest

from marin import Resources
from marin.model import OptimizerConfig
from marin.model.sharding import BATCH, build_mesh
from marin.overrides.jax import new_cpu_device
from marin.train import Operation, RunSpec
from marin.train.checkpoints.state import new_state
from marin.train.core import lanes
from marin.train.core.devices import model_mesh
from marin.train.core.scoring import Windows, total_nats
from marin.train.core.trainer import updates
from tests.model.toys import SecondToken, Tilted, toy_shape

RUN = RunSpec(
    model=toy_shape(layers=1),
    optimizer=OptimizerConfig(lr=0.03, adam_lr=0.01),
    batch=172,
    steps=20,
    operation=Operation(resources=Resources(cpu=2)),
)


@pytest.mark.parametrize(
    ("cores", "changes", "training", "scoring"),
    [
        (1, {}, 0, 0),
        (3, {}, 2, 3),
        (8, {}, 4, 8),
        (8, {"batch": 40}, 1, 8),
        (8, {"operation": Operation()}, 0, 0),
        (8, {"objective": SecondToken()}, 0, 8),
        (8, {"model": toy_shape(router=Tilted())}, 0, 8),
        (8, {"model": toy_shape(vocab_size=300_000)}, 0, 0),
    ],
)
def test_the_lanes_follow_the_machines_cores_where_that_changes_only_rounding(
    cores, changes, training, scoring, monkeypatch
):
    monkeypatch.setattr(lanes, "usable_cores", lambda: cores)
    run = dataclasses.replace(RUN, **changes)
    with jax.set_mesh(build_mesh(run.model, devices=lanes.devices_for(run.model, run.operation))):
        assert (len(lanes.training_lanes(run)), len(lanes.scoring_lanes(run.model))) == (training, scoring)


@pytest.mark.slow
def test_four_lanes_train_and_score_as_one_core_does(monkeypatch):
    random = np.random.default_rng(0)
    tokens = random.integers(RUN.model.vocab_size, size=(RUN.batch, RUN.model.context + 1), dtype=np.int32)
    # The first lane has no target at all, and the others have unequal numbers of them.
    begins = random.random(tokens.shape) < np.linspace(1.5, 0, RUN.batch)[:, None]
    rows = {"tokens": tokens, "segments": np.cumsum(begins, axis=1, dtype=np.int32)}
    held_out = Windows(*(np.concatenate([np.roll(each, by, axis=0) for by in range(10)]) for each in rows.values()))

    def trained(cores):
        monkeypatch.setattr(lanes, "usable_cores", lambda: cores)
        with model_mesh(RUN.model, RUN.operation):
            batch = jax.device_put(rows, jax.P(BATCH))
            results = updates(RUN, new_state(RUN), lambda state: batch)
            (_, first), (state, second) = next(results), next(results)
            return first, second, total_nats(state.model, held_out), lanes.on_host(state.model.bias)

    *spread, spread_bias = trained(4)
    *alone, bias = trained(1)
    assert spread == [pytest.approx(each, rel=1e-4) for each in alone]
    np.testing.assert_allclose(spread_bias, bias, atol=1e-5)


def test_a_device_has_its_own_threads_and_options(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")

    def started(threads):
        before = {thread.id for thread in psutil.Process().threads()}
        device = new_cpu_device(threads, {"xla_backend_extra_options": ("xla_cpu_disable_loop_unrolling",)})
        return device, len({thread.id for thread in psutil.Process().threads()} - before)

    (device, few), (_, many) = started(1), started(9)
    assert many >= few + 8

    def options_on(device):
        options = jax._src.compiler.get_compile_options(1, 1, backend=device.client)
        return type(options).ParseFromString(options.SerializeAsString()).SerializeAsString()

    assert b"xla_cpu_disable_loop_unrolling" in options_on(device)
    assert b"xla_cpu_disable_loop_unrolling" not in options_on(jax.devices()[0])
