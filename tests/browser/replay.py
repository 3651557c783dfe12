"""A real driver whose training step replays a finished run, as fast as the test lets it.

Usage: replay.py SMOKE_STORE GATE --prefix ... The step goes as far as the share of the run that GATE holds, and is
preempted once on the way.
"""

import dataclasses
import json
import sys
import time
from pathlib import Path

from marin import ExecutorStep, Preempted, executor_main
from marin.scaling.steps import FORECAST_FILE
from marin.train import read_run
from marin.train.records.history import write_history
from marin.train.records.run_records import checkpoint_name
from marin.train.records.runs import WANDB_FILE, write_live

RESTART_STEP = 20
WANDB_URL = "https://wandb.example/team/marin/runs/abc"


@dataclasses.dataclass(frozen=True)
class Replay:
    store: str
    gate: str
    stop_step: int


def forecast(config, ctx):
    (ctx.output / FORECAST_FILE).write_text(json.dumps(read_run("smoke/hero", prefix=config.store).forecast))


def train(config, ctx):
    whole = read_run("smoke/hero", prefix=config.store)

    def until(step):
        rows = {name: getattr(whole, name) for name in ("metrics", "evaluations", "joins")}
        return dataclasses.replace(whole, **{name: [r for r in all if r.step <= step] for name, all in rows.items()})

    if not ctx.parts:
        with ctx.part(checkpoint_name(RESTART_STEP)) as folder:
            write_history(until(RESTART_STEP), folder)
        raise Preempted
    (ctx.logs / WANDB_FILE).write_text(WANDB_URL)
    step = 0
    while step < config.stop_step:
        if (allowed := round(float(Path(config.gate).read_text() or 0) * config.stop_step)) > step:
            step = allowed
            write_live(until(step), RESTART_STEP, ctx.logs)
            ctx.progress(step, config.stop_step, tokens_per_second=100.0)
            print(f"reached step {step}", flush=True)
        time.sleep(0.05)
    write_history(whole, ctx.output)


if __name__ == "__main__":
    run = read_run("smoke/hero", prefix=sys.argv[1])
    replay = Replay(sys.argv[1], sys.argv[2], run.total_steps)
    facts = {"active_params": run.params, "tokens": run.total_tokens}
    outlook = ExecutorStep("live/forecast", forecast, replay)
    hero = ExecutorStep("live/hero/pretrain", train, replay, after=[outlook], facts=facts)
    last = ExecutorStep("live/last", forecast, replay, after=[hero])
    executor_main([last], argv=sys.argv[3:])
