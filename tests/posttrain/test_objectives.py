import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from marin.model import Kernels
from marin.model.kernels.loss import head_losses, where_trained


@pytest.fixture(scope="module")
def measured():
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, Path(__file__).with_name("on_four_devices.py")]
    return json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_a_row_at_a_time_on_one_device_gives_what_four_devices_give_at_once(measured, kind):
    in_microbatches, on_four = measured[kind]
    assert in_microbatches["grad_norm"] > 0
    assert in_microbatches == pytest.approx(on_four, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_the_router_learns_while_its_bias_stays_and_nothing_is_dropped(measured, kind):
    assert all(
        (each["router_moved"], each["bias_moved"], each["dropped"]) == (True, False, 0) for each in measured[kind]
    )


@pytest.mark.slow
def test_padding_counts_neither_in_the_loss_nor_in_the_experts_load(measured):
    assert measured["other_padding"] == pytest.approx(measured["sft"][1], rel=1e-6)


def test_skipping_the_masked_tokens_changes_neither_losses_nor_gradients():
    rng = np.random.default_rng(0)
    hidden, head = rng.normal(size=(3, 100, 8)).astype(np.float32), rng.normal(size=(8, 20)).astype(np.float32)
    targets, factors = rng.integers(20, size=(3, 100)), rng.normal(size=(3, 100)).astype(np.float32)

    def score(states, head, targets):
        return head_losses(states, head, targets, 0.0, Kernels())[0]

    @jax.jit
    def both(trained):
        skipping = jax.vjp(lambda *arrays: where_trained(score, *arrays, targets, trained), hidden, head)
        plain = jax.vjp(lambda *arrays: jnp.where(trained, score(*arrays, targets), 0), hidden, head)
        return [(losses, *pull_back(factors)) for losses, pull_back in (skipping, plain)]

    for count in (0, 1, 128, 129, 300):  # a chunk has 128
        for ours, expected in zip(*both(rng.permutation(300).reshape(3, 100) < count), strict=True):
            np.testing.assert_allclose(ours, expected, atol=1e-4)
