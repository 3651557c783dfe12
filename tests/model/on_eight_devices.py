"""Runs the model on one device and on two domains of four, and prints what test_sharding.py compares.

JAX's number of devices is fixed when it starts, so this is a process of its own.
"""

import dataclasses
import json

import jax
import numpy as np
import optax
from toys import Mixing, Pooling, SecondToken, Tilted, by_name, jit, loss_and_gradients, scrambled, toy_batch, toy_shape

from marin.model import Kernels, Optimizer, OptimizerConfig, parameters
from marin.model.optimizers.run_optimizer import RunOptimizer, parameter_groups
from marin.model.sharding import build_mesh, parameter_specs

CONFIG = toy_shape()  # with 6 experts, a domain of four is 2 x 2
BATCH = toy_batch(CONFIG, rows=16)
OPTIMIZER = RunOptimizer.of(OptimizerConfig(lr=0.02, adam_lr=0.01, eps=1e-4), 10)
GPU_KERNELS = dataclasses.replace(Kernels.for_gpu(), recompute=True, piece_tokens=CONFIG.context)


OWN = toy_shape(layers=1, attention=Pooling(), feed_forward=Mixing())


def squared(slopes, groups):
    """Multiplies along the sides that are split over devices, as Muon and Shampoo do."""
    return {name: g + g @ (g.mT @ g) if groups[name] == "muonh" else g for name, g in slopes.items()}


class Gram(Optimizer):
    def build(self, schedule, groups):
        return optax.chain(optax.stateless(lambda slopes, _: squared(slopes, groups)), optax.sgd(schedule, 0.9))


def placed(kernels=None, config=CONFIG, objective=None):
    model = scrambled(config, kernels, objective=objective)
    return jax.device_put(model, parameter_specs(model))


def train(model, optimizer=OPTIMIZER):
    loss, totals, gradients = loss_and_gradients(model, BATCH)
    changes, state = optimizer.update(gradients, optimizer.init(model), model)
    return loss, totals, gradients, optax.apply_updates(model, changes).rebalanced(totals), state


def own_errors(kernels):
    """One device's update is worked out by hand, which saves compiling it."""
    loss, _, gradients = jit(loss_and_gradients)(scrambled(OWN), BATCH)
    with jax.set_mesh(build_mesh(OWN, domains=2)):
        spread = jit(train)(placed(kernels, OWN), RunOptimizer.of(Gram(lr=0.5, max_grad_norm=None), 10))
    before, after = by_name(scrambled(OWN)), by_name(spread[3])
    directions = squared(by_name(gradients), parameter_groups(gradients))
    errors = {
        "loss": abs(float(spread[0]) - float(loss)),
        "gradients": largest_error(spread[2], gradients),
        "updated": max(abs(before[name] - 0.5 * directions[name] - after[name]).max() for name in before),
    }
    held = {"own": spread[3].blocks.feed_forward.weights["experts"], "own momentum": spread[4][1][0].trace["head"]}
    return errors, {name: share_on_one_device(array) for name, array in held.items()}


def own_loss_errors(kernels):
    """A router and an objective of the user's, with the experts behind an all-to-all and each block run in pieces."""
    config, kernels = toy_shape(layers=1, router=Tilted()), dataclasses.replace(kernels, attention="plain")
    loss, totals, gradients = jit(loss_and_gradients)(scrambled(config, objective=SecondToken()), BATCH)
    with jax.set_mesh(build_mesh(config, domains=2)):
        spread = jit(loss_and_gradients)(placed(kernels, config, SecondToken()), BATCH)
    errors = {name: abs(float(spread[1].own_figures[name]) - float(one)) for name, one in totals.own_figures.items()}
    errors |= {"loss": abs(float(spread[0]) - float(loss)), "gradients": largest_error(spread[2], gradients)}
    held = {"routed by own": spread[2].blocks.feed_forward.routed.gate, "objective": spread[2].objective}
    return errors, {name: share_on_one_device(array) for name, array in held.items()}


def largest_error(got, expected):
    """Over the parameters, relative to each one's largest entry."""
    got, expected = by_name(got), by_name(expected)
    return max(abs(got[name] - array).max() / max(abs(array).max(), 1e-9) for name, array in expected.items())


def agreement(got, expected):
    """1 for equal arrays, and less for any difference in direction or in size."""
    got, expected = np.ravel(got), np.ravel(expected)
    return 2 * got @ expected / (got @ got + expected @ expected)


def share_on_one_device(tree):
    leaves = jax.tree.leaves(tree)
    return sum(leaf.addressable_shards[0].data.size for leaf in leaves) / sum(leaf.size for leaf in leaves)


def draw_each_matrix():
    """As a large model is drawn."""
    parameters._MOST_IN_ONE_DRAW = 0
    key = jax.random.key(0)
    module = dataclasses.replace(scrambled(CONFIG), head=parameters.random(CONFIG.width, CONFIG.vocab_size))
    return jit(lambda: parameters.draw_weights(module, parameter_specs(module), CONFIG, key).head)()


def measure():
    with jax.set_mesh(build_mesh(CONFIG, devices=jax.devices()[:1])):
        loss, totals, gradients, model, _ = jax.device_get(jit(train)(placed()))
        drawn = np.asarray(draw_each_matrix())

    mesh = build_mesh(CONFIG, domains=2)
    with jax.set_mesh(mesh):
        spread = jit(train)(placed())
        roomy = dataclasses.replace(GPU_KERNELS, compute_dtype="float32", capacity_factor=3.0)
        fast = jit(loss_and_gradients)(placed(roomy), BATCH)
        # In bfloat16, with the kernels that compile quickest.
        narrow = Kernels(compute_dtype="bfloat16", recompute="elementwise", exchange="fixed", loss="whole")
        *_, narrow_gradients = jit(loss_and_gradients)(placed(dataclasses.replace(narrow, capacity_factor=3.0)), BATCH)
        tight = placed(dataclasses.replace(narrow, capacity_factor=1.0))
        (_, tight_totals), evaluated = jit(lambda model: (model.loss(*BATCH), model.token_losses(*BATCH[:3])))(tight)
        spread_drawn = draw_each_matrix()

    own, own_held = own_errors(roomy)
    own_loss, own_loss_held = own_loss_errors(roomy)

    def compare(other_loss, other_totals, other_gradients):
        return {
            "loss": abs(float(other_loss) - loss),
            "cross_entropy": abs(float(other_totals.cross_entropy) - totals.cross_entropy),
            "gradients": largest_error(other_gradients, gradients),
            "load": abs(np.asarray(other_totals.routing.load) - totals.routing.load).max(),
            "dropped": other_totals.dropped_share,
        }

    return {
        "mesh": dict(mesh.shape),
        "plain": compare(*spread[:3]) | {"updated": largest_error(spread[3], model)},
        "gpu_kernels": compare(*fast),
        "own": own,
        "own_loss": own_loss,
        "bfloat16": min(map(agreement, *(jax.tree.leaves(each.blocks) for each in (narrow_gradients, gradients)))),
        "tight": {
            "dropped": tight_totals.dropped_share,
            "training": abs(float(tight_totals.cross_entropy) - totals.cross_entropy),
            "evaluation": abs(np.average(np.asarray(evaluated), weights=BATCH[3]) - totals.cross_entropy),
        },
        "held": {
            "experts": share_on_one_device(spread[3].blocks.feed_forward.routed.gate),
            "dense": share_on_one_device(spread[3].blocks.attention.query),
            "momentum": share_on_one_device(spread[4].muon),
            **own_held,
            **own_loss_held,
            "drawn": share_on_one_device(spread_drawn),
        },
        "drawn": abs(np.asarray(spread_drawn) - drawn).max(),
    }


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    print(json.dumps(measure(), default=float))
