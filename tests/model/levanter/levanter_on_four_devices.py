"""Runs one of Levanter's families on one device, and on two domains of two with a GPU's kernels in float32."""

import dataclasses
import json
import sys

import jax
import numpy as np

jax.config.update("jax_num_cpu_devices", 4)

from marin.model import Kernels, levanter_model  # noqa: E402
from marin.model.levanter.network import LevanterNetwork, skeleton_of, weight_specs  # noqa: E402
from marin.model.sharding import build_mesh  # noqa: E402

from marin.model.levanter.families import weights_of  # noqa: E402  # isort: skip

# A router's own loss is a mean over each device's tokens, so it depends on the mesh.
UNBALANCED = {"mixtral": {"lbl_coef": None}, "qwen3_moe": {"router_aux_loss_coef": None}}


def gradients(model, weights, kernels, mesh, tokens, segments):
    def run(network, tokens):
        def loss(network):
            value, totals = network.loss(tokens, segments, tokens[:, ::-1], (segments == 1).astype(np.float32))
            return value, totals.cross_entropy

        return jax.grad(loss, has_aux=True)(network)

    with jax.set_mesh(mesh):
        network = LevanterNetwork(jax.device_put(weights, weight_specs(model)), model, kernels)
        compiled = jax.jit(run)
        slopes, loss = compiled(network, tokens)
        # Only the second of three documents is scored.
        _, other = compiled(network, np.where(segments == 1, tokens, 0))
        return jax.device_get(slopes.weights), abs(float(loss) - float(other))


def measure(family, fields):
    model = levanter_model(family, vocab_size=320, context=18, **fields, **UNBALANCED.get(family, {}))
    rng = np.random.default_rng(0)
    shapes = weights_of(skeleton_of(model))
    weights = {name: rng.normal(0, 0.3, array.shape).astype(np.float32) for name, array in shapes.items()}
    batch = rng.integers(320, size=(4, 18), dtype=np.int32), np.tile(np.arange(18, dtype=np.int32) // 6, (4, 1))
    expected, leak = gradients(model, weights, Kernels(), build_mesh(model, devices=jax.devices()[:1]), *batch)
    kernels = dataclasses.replace(Kernels.for_gpu(), compute_dtype="float32")
    got, sharded_leak = gradients(model, weights, kernels, build_mesh(model, domains=2), *batch)
    largest = max(abs(array).max() for array in expected.values())
    error = max(abs(got[name] - array).max() for name, array in expected.items()) / largest
    return {"gradients": float(error), "leak": max(leak, sharded_leak)}


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], json.loads(sys.argv[2]))))
