"""The sampler on several devices, and at the hero's size."""

import json
import math
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from marin.generate import cached
from marin.generate.choosing import Dice, draw
from marin.model import Kernels, recipe_shape
from marin.model.cache import Room
from marin.model.network import create_network
from marin.model.sharding import BATCH, abstract_mesh, rows_over
from marin.model.stages import stages_of

pytestmark = pytest.mark.slow


def test_four_devices_give_a_full_passs_logits_and_drop_nothing():
    command, root = [sys.executable, "-m", "tests.generate.on_four_devices"], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, stdout=subprocess.PIPE, text=True, check=True)
    measured = json.loads(done.stdout.splitlines()[-1])
    assert measured["gap"] < 1e-4
    assert measured["as_alone"]


def test_the_hero_lowers_for_its_704_gpus_and_each_holds_only_its_share():
    hero, kernels, room = recipe_shape(6144), Kernels.for_gpu(), Room(8, 4096, 512, 4, 64)
    mesh, stages = abstract_mesh(hero, domains=11, devices_per_domain=64), stages_of(hero, kernels)

    def lowered(program, *arguments):
        traced = program.trace(*arguments)
        traced.lower(lowering_platforms=("cuda",))
        return traced.out_info

    def rows(*shape, dtype=np.int32):
        return jax.ShapeDtypeStruct(
            (704 * shape[0], *shape[1:]), dtype, sharding=NamedSharding(mesh, rows_over(*BATCH))
        )

    def gigabytes_on_a_gpu(arrays):
        def size(array):
            shape = array.sharding.shard_shape(array.shape) if array.sharding else array.shape
            return math.prod(shape) * array.dtype.itemsize

        return sum(map(size, jax.tree.leaves(arrays))) / 1e9

    with jax.sharding.use_abstract_mesh(mesh):
        network = jax.eval_shape(lambda: create_network(hero, jax.random.key(0), kernels))
        ends, layer = stages.ends_of(network), jax.eval_shape(lambda each: stages.layer_of(each, 0), network)
        entries = {kind: cached.empty_entries.eval_shape(stages, kind, layer, room) for kind in (False, True)}
        for is_global, (count, width) in {False: (room.pieces, room.piece_length), True: (room.slots, 1)}.items():
            x, places = lowered(cached.embed, stages, room, ends, rows(count, 4 + width))
            x, _ = lowered(cached.run_layer, stages, is_global, room, layer, x, places, entries[is_global])
        logits = lowered(cached.head, stages, ends, x, True)
        allowed = jax.ShapeDtypeStruct((hero.vocab_size,), bool, sharding=NamedSharding(mesh, PartitionSpec()))
        lowered(draw, logits, allowed, Dice(*[rows(room.slots, dtype=np.float32)] * 4), np.int32(0))

    assert hero.layers * gigabytes_on_a_gpu(layer) == pytest.approx(2 * hero.total_params / 64e9, rel=0.02)
    keys_and_values = 2 * 2 * room.slots * hero.head_size / 1e9
    assert gigabytes_on_a_gpu(entries[False]) == pytest.approx(keys_and_values * 2560 * hero.local_kv_heads, rel=0.01)
    assert gigabytes_on_a_gpu(entries[True]) == pytest.approx(keys_and_values * 4096 * hero.global_kv_heads, rel=0.01)
