"""A step that writes the history of a run of any length at once, with made-up figures and one spike."""

from dataclasses import dataclass

import numpy as np

from marin import ExecutorStep
from marin.train.records.history import Evaluation, Metric, Run, Speed, write_history

BATCH_TOKENS, PARAMS = 4096, 10**6
TOKENS_PER_SECOND = 2 * BATCH_TOKENS
SPIKE_LOSS = 14.0  # above any other


@dataclass(frozen=True)
class MadeUp:
    stop_step: int
    spike: int
    lr: float


def write(config, ctx):
    total, steps = config.stop_step, np.arange(1, config.stop_step + 1)
    noise = np.random.default_rng(total).normal(1, 0.01, (3, total))
    trend = 2 + config.lr + 8 * steps**-0.3
    losses = np.where(steps == config.spike, SPIKE_LOSS, trend * noise[0])
    rates = config.lr * np.minimum(20 * steps / total, 1.05 - steps / total)
    columns = (
        each.tolist() for each in (steps, steps * BATCH_TOKENS, losses, noise[1], 1.2 * noise[2], 0 * steps, rates)
    )
    evaluated = [total * part // 20 for part in range(1, 21)]
    run = Run(PARAMS, PARAMS, 6 * PARAMS, total, total * BATCH_TOKENS)
    run.metrics = [Metric(*row, {"router/loss": row[3] / 100}) for row in zip(*columns, strict=True)]
    for step in evaluated:
        loss = float(trend[step - 1])
        run.evaluations.append(Evaluation(step, step * BATCH_TOKENS, step / total, loss, {"web": loss}))
        run.speeds.append(Speed(step, TOKENS_PER_SECOND, 0.4))
    write_history(run, ctx.output)


def made_up(name, updates, spike=0, lr=0.1):
    facts = {"active_params": PARAMS, "tokens": updates * BATCH_TOKENS, "flops": 6.0 * PARAMS * updates * BATCH_TOKENS}
    return ExecutorStep(name, write, MadeUp(updates, spike, lr), facts=facts)
