"""Schedules, and the rate that is recorded for an optimizer of the user's."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from marin import MarinError
from marin.model import AdamW, Optimizer
from marin.model.optimizers.run_optimizer import RunOptimizer
from marin.model.optimizers.schedules import WSD, Cooling, Cosine, Course, Linear, check_schedule

OPTIMIZER = AdamW(lr=2.0, warmup=0.1, final_ratio=0.2)


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [
        (Linear(), {1: 0.1, 10: 1, 55: 0.6, 100: 0.2}),
        (WSD(decay=0.2), {5: 0.5, 10: 1, 80: 1, 81: 0.96, 90: 0.6, 100: 0.2}),
        (WSD(decay=0), {5: 0.5, 100: 1}),
        (WSD(decay=1), {10: 1, 55: 0.6, 100: 0.2}),
        (Cosine(), {5: 0.5, 10: 1, 40: 0.8, 55: 0.6, 70: 0.4, 100: 0.2}),
        (Cosine(hold=0.4), {40: 1, 60: 0.8, 100: 0.2}),
        (lambda progress: 1 if progress <= 0.5 else math.sqrt(1 - progress), {5: 0.5, 50: 1, 75: 0.5, 100: 0}),
        (Cooling(at=60, share=0.5), {60: 0.5, 61: 0.4875, 80: 0.25, 100: 0}),
    ],
)
def test_each_update_gets_its_share_of_the_peak_rate(schedule, shares):
    rates = np.asarray(RunOptimizer.of(OPTIMIZER, 100, schedule).rate(np.arange(100)))
    assert {update: rates[update - 1] / 2 for update in shares} == pytest.approx(shares, abs=1e-6)
    course = Course.of(schedule, OPTIMIZER, 100)
    assert rates == pytest.approx([2 * course.share(update) for update in range(1, 101)], abs=1e-6)


def test_the_named_schedules_share_a_compiled_step():
    optimizers = [RunOptimizer.of(OPTIMIZER, 100, each) for each in (Linear(), WSD(), Cosine(), Cooling(5, 1))]
    assert len({jax.tree.structure(optimizer) for optimizer in optimizers}) == 1


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: "cosine", r"Make it Linear\(\)"),
        (lambda: Cosine, r"Make it Linear\(\)"),
        (lambda: WSD(decay=20), "from 0 to 1"),
        (lambda: Cosine(hold=math.nan), "from 0 to 1"),
        (lambda: lambda progress: 0.5 - progress, r"gives -0\.05.* at 0\.55"),
        (lambda: lambda progress: 1 / (1 - progress), "fails at 1 with ZeroDivisionError"),
        (lambda: lambda step, steps: 1, "takes the run's progress"),
    ],
)
def test_what_is_no_schedule_is_refused(declare, message):
    with pytest.raises(MarinError, match=message):
        check_schedule(declare())


@dataclass(frozen=True)
class Given(Optimizer):
    make: Any

    def build(self, schedule, groups):
        return self.make(schedule, groups)


def by_hand(schedule, _):
    def update(slopes, count, weights):
        changes = {name: -schedule(count) * jnp.sign(slope) - 0.01 * weights[name] for name, slope in slopes.items()}
        return changes, count + 1

    return optax.GradientTransformation(lambda _: jnp.zeros((), jnp.int32), update)


OWN = optax.cosine_decay_schedule(0.3, 10)
WEIGHTS = {"layers.up": jnp.ones((3, 2)), "layers.down": jnp.ones((2, 3)), "norm": jnp.ones(2)}


@pytest.mark.parametrize(
    ("make", "rate"),
    [
        (lambda schedule, _: optax.sgd(schedule, momentum=0.9), 0.2),
        (lambda schedule, _: optax.lion(schedule), 0.2),
        (lambda schedule, _: optax.inject_hyperparams(optax.adamw)(schedule), 0.2),
        (lambda schedule, groups: optax.partition({"muonh": optax.adam(schedule), "adam": optax.sgd(1)}, groups), 0.2),
        (lambda schedule, _: optax.sgd(lambda count: schedule(count + 3)), 0.5),
        (by_hand, 0.2),
        (lambda schedule, _: optax.adam(OWN), None),
        (lambda schedule, _: optax.adam(0.1), None),
        (lambda schedule, _: optax.adam(lambda count: schedule(count) * OWN(count)), None),
        (lambda schedule, _: optax.adam(lambda count: jnp.minimum(schedule(count), 0.1)), None),
        (lambda schedule, _: optax.chain(optax.adam(schedule), optax.scale(0.5)), None),
        (lambda schedule, _: optax.chain(optax.adam(schedule), optax.scale_by_schedule(OWN)), None),
        (lambda schedule, _: optax.chain(optax.scale_by_schedule(OWN), optax.sgd(schedule)), None),
        (lambda schedule, _: optax.chain(optax.sgd(schedule), optax.scale_by_adam()), None),
        (lambda schedule, _: optax.chain(optax.add_decayed_weights(schedule), optax.sgd(0.1)), None),
        (lambda schedule, _: optax.MultiSteps(optax.sgd(schedule), 2).gradient_transformation(), None),
        (
            lambda schedule, groups: optax.partition({"muonh": optax.adam(OWN), "adam": optax.sgd(schedule)}, groups),
            None,
        ),
    ],
)
def test_the_recorded_rate_is_the_applied_one_or_none(make, rate):
    optimizer = RunOptimizer.of(Given(make, lr=1.0, warmup=0.1), 100)

    @jax.jit
    def second_rate(optimizer):
        _, state = optimizer.update(WEIGHTS, optimizer.init(WEIGHTS), WEIGHTS)
        return optimizer.applied_rate(1, WEIGHTS, state, WEIGHTS)

    assert float(second_rate(optimizer)) == pytest.approx(rate or math.nan, nan_ok=True)
