"""One update of the recipe's MoE under `sft` and `dpo`, on several meshes and microbatches. It prints JSON."""

import dataclasses
import json

import jax
import numpy as np

jax.config.update("jax_num_cpu_devices", 4)

from marin.model import AdamW, recipe_shape  # noqa: E402
from marin.model.network import create_network  # noqa: E402
from marin.model.sharding import build_mesh  # noqa: E402
from marin.posttrain.dpo import DirectPreference  # noqa: E402
from marin.posttrain.packing import laid_out  # noqa: E402
from marin.posttrain.sft import Supervised  # noqa: E402
from marin.train import Operation  # noqa: E402
from marin.train.core.trainer import updates  # noqa: E402
from marin.train.core.update import fresh_state  # noqa: E402
from marin.train.tuning.objective import on_devices  # noqa: E402
from marin.train.tuning.spec import TuneSpec  # noqa: E402

SHAPE = recipe_shape(16, vocab_size=50, layers=1, head_size=8, experts=4, experts_per_token=2, context=16, gate_rank=4)
RNG = np.random.default_rng(0)


def chats(*lengths):
    return [(RNG.integers(50, size=length), np.arange(length) >= RNG.integers(1, length)) for length in lengths]


# The rows have very different numbers of trained tokens, and one has none.
CHATS = laid_out([chats(16), chats(2), chats(5, 6, 4), [], chats(3), chats(9, 7), chats(4), chats(12)], 16)
PAIRS = {name: rows.reshape(4, 2, -1) for name, rows in laid_out([chats(n) for n in range(3, 11)], 16).items()}
PAIRS["reference"] = RNG.normal(-8, 3, PAIRS["tokens"].shape).astype(np.float32)


def first_update(method, batch, devices, microbatch_tokens=None):
    operation = Operation(microbatch_tokens=microbatch_tokens)
    settings = dict(batch=len(batch["tokens"]), steps=1, operation=operation, method=method)
    run = TuneSpec(model=SHAPE, optimizer=AdamW(lr=0.01), **settings)

    def start():
        model = create_network(SHAPE, jax.random.PRNGKey(0))
        return fresh_state(run, dataclasses.replace(model, bias=model.bias + np.float32([0.1, 0, -0.1, 0])))

    with jax.set_mesh(build_mesh(SHAPE, devices=jax.devices()[:devices])):
        state = jax.jit(start)()
        bias, router = np.array(state.model.bias), np.array(state.model.blocks.feed_forward.routed.router)
        state, figures = next(updates(run, state, lambda state: on_devices(batch), method.objective(None)))
    moved = {"bias": state.model.bias, "router": state.model.blocks.feed_forward.routed.router}
    return figures | {
        f"{name}_moved": float(np.abs(np.array(moved[name]) - before).max()) > 0
        for name, before in (("bias", bias), ("router", router))
    }


if __name__ == "__main__":
    sft, dpo = Supervised(), DirectPreference(beta=0.1)
    other_padding = CHATS | {"tokens": np.where(CHATS["segments"] < 0, 7, CHATS["tokens"]).astype(np.int32)}
    measured = {
        "sft": [first_update(sft, CHATS, 1, 16), first_update(sft, CHATS, 4)],
        "other_padding": first_update(sft, other_padding, 4),
        "dpo": [first_update(dpo, PAIRS, 1, 32), first_update(dpo, PAIRS, 4)],
    }
    print(json.dumps(measured))
