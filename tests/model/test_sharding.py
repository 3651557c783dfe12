import json
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from marin.errors import MarinError
from marin.model import recipe_shape
from marin.model.sharding import abstract_mesh, build_mesh
from tests.model.toys import scrambled, toy_batch, toy_shape

pytestmark = pytest.mark.slow


def test_eight_devices_give_one_devices_results():
    script = Path(__file__).with_name("on_eight_devices.py")
    done = subprocess.run([sys.executable, script], stdout=subprocess.PIPE, text=True, check=True)
    measured = json.loads(done.stdout.splitlines()[-1])

    assert measured["mesh"] == {"replica_dcn": 2, "data": 2, "expert": 2, "replica": 1, "model": 1}
    assert set(measured["held"].values()) == {1 / 4}, "a domain of four holds one copy"
    assert measured["drawn"] == 0

    for kernels in ("plain", "gpu_kernels", "own", "own_loss"):
        assert max(measured[kernels].values()) < 1e-4, measured[kernels]

    assert measured["bfloat16"] > 0.97, "every gradient arrives, though it travels in bfloat16"

    tight = measured["tight"]
    assert tight["dropped"] > 0.05 and tight["training"] > 0.005, "with little room, training drops and says so"
    assert 0 < tight["evaluation"] < 0.005, "evaluation drops nothing, and differs only by bfloat16's rounding"


def test_a_rack_holds_six_of_the_heros_experts_on_each_gpu():
    mesh = abstract_mesh(recipe_shape(6144), domains=11, devices_per_domain=64)
    assert (mesh.shape["replica_dcn"], mesh.shape["data"], mesh.shape["expert"]) == (11, 1, 64)
    assert abstract_mesh(recipe_shape(6144, dense=True), domains=11, devices_per_domain=64).shape["expert"] == 1


def test_a_batch_that_does_not_divide_is_refused():
    config = toy_shape()
    model = scrambled(config)
    with jax.sharding.use_abstract_mesh(abstract_mesh(config, 1, 4)), pytest.raises(MarinError, match="multiple of 4"):
        model.loss(*toy_batch(config, rows=6))


def test_devices_must_make_equal_domains():
    with pytest.raises(MarinError, match="do not make 2 equal domains"):
        build_mesh(toy_shape(), domains=2, devices=jax.devices()[:1])
