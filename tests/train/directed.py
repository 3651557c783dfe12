"""Real training steps for a cluster, which stop at given updates until a test has done its harm."""

import dataclasses
import json
import math
import os
import time
from pathlib import Path

from marin import Resources, executor_main
from marin.data import Task, load_data_file, mix, prepare
from marin.evaluate import evaluate
from marin.executor import Action
from marin.model import AdamW
from marin.posttrain import Chats, Preferences, Prompts, dpo, rl, sft
from marin.train import Checkpoints, Tracking, fork, midtrain, open_model, pretrain, rehearse
from marin.train.config import SLOW_SECONDS
from marin.train.steps import run_training
from tests.executor.stories import Stage
from tests.train.tiny import UNTRACKED, Tiny

STOPS = {1: 12, 2: 23, 3: 27}  # attempt -> the update after which it stops
DIVERGES_AT = 33


def on_two_nodes(nodes_per_domain, **changes):
    resources = Resources(gpu=1, nodes=2, nodes_per_domain=nodes_per_domain)
    checkpoints = Checkpoints(every_seconds=86_400, keep_every=5)
    return dataclasses.replace(UNTRACKED, resources=resources, checkpoints=checkpoints, **changes)


def alone(tiny):
    return pretrain("alone", tiny.changed(pretrain_share=1.0), tiny.even, tiny.corpus.eval)


def sharded(tiny):
    """Experts and weights are split between two ranks."""
    run = tiny.changed(pretrain_share=1.0, operation=on_two_nodes(2, watchdog_seconds=30))
    return pretrain("sharded", run, tiny.even, tiny.corpus.eval)


def replicated(tiny):
    """Two domains of one rank each take over from the sharded run."""
    return fork("replicated", sharded(tiny), at=20, operation=on_two_nodes(1, tracking=Tracking(mode="offline")))


def continued(tiny, name, operation):
    """An open Llama's pretraining and midtraining, so that its checkpoint is written and read too."""
    base = open_model("open", tiny.folder / "llama")
    corpus = prepare(load_data_file(tiny.folder / "data.yaml"), topics=2, tokenizer=base.tokenizer)
    text = mix("open/mix", corpus, tokens=4096, context=16)
    run = tiny.changed(model=base.at_context(16), optimizer=AdamW(lr=0.01), steps=20, operation=operation)
    return midtrain(f"{name}/midtrain", pretrain(f"{name}/pretrain", run, text, corpus.eval, start=base), text)


def post_trained(tiny, name, operation):
    """The steps of `sft`, `dpo` and `rl`, which go on from the mixture of experts. One file serves all three."""
    if not (file := tiny.folder / "answers.jsonl").exists():
        records = [{"prompt": f"{n}?", "completion": "yes", "chosen": "yes", "rejected": "no"} for n in range(60)]
        file.write_text("".join(json.dumps(record) + "\n" for record in records))
    settings = dict(steps=4, batch=4, context=32, lr=0.001, operation=operation)
    tuned = sft(f"{name}/sft", alone(tiny), Chats(file, held_out=8), **settings)
    liked = dpo(f"{name}/dpo", tuned, Preferences(file, held_out=8), **settings)
    prompts = Prompts(file, held_out=8)
    return [tuned, liked, rl(f"{name}/rl", liked, prompts, reward=letters, group=4, max_tokens=4, **settings)]


def letters(record, answer):
    return len(answer)


def scored(tiny, run, name="scored", **options):
    """The cloze task takes the logits, where the texts take the fused loss."""
    if not (cloze := tiny.folder / "cloze.jsonl").exists():
        cloze.write_text('{"context": "the ladder", "target": "is"}\n{"context": "def", "target": "x"}\n')
    return evaluate(name, {"run": run}, tiny.corpus.all_eval | {"cloze": Task(str(cloze))}, **options)


def train_with_stops(config, ctx):
    import ray

    stage, report = Stage(os.environ["STAGE"]), ctx.progress

    def progress(done, total, **figures):
        report(done, total, **figures)
        if ctx.rank == 1 and "loss" in figures:
            stage.note("update", attempt=ctx.attempt, step=done, loss=figures["loss"])
        if ctx.rank == 1 and done == STOPS.get(ctx.attempt):
            ctx.allow(SLOW_SECONDS)
            while f"step-{done // 5 * 5}" not in ctx.store.current(ctx.name).last.parts:  # saved in the background
                time.sleep(0.1)
            stage.note(f"stop {ctx.attempt}", node=ray.get_runtime_context().get_node_id())
            while not ctx.preempted:
                time.sleep(0.1)

    ctx.progress = progress
    run_training(config, ctx)


def train_until_it_diverges(config, ctx):
    from marin.train.core import loop

    updates = loop.updates

    def spoiled(*arguments):
        for step, (state, figures) in enumerate(updates(*arguments), start=config.start_step + 1):
            yield state, figures | ({"loss": math.nan} if step == DIVERGES_AT else {})

    loop.updates = spoiled
    run_training(config, ctx)


def launch(folder, story):
    """The steps have a version, so with these functions they keep the keys of the plain ones."""
    tiny = Tiny(Path(folder))
    if story == "rough":
        executor_main([scored(tiny, dataclasses.replace(sharded(tiny), fn=train_with_stops))])
    elif story == "rehearsal":
        executor_main(Action([sharded(tiny), replicated(tiny)], rehearse))
    elif story == "post":
        executor_main(post_trained(tiny, "post-sharded", on_two_nodes(2, tracking=Tracking(mode="offline"))))
    elif story == "post_rehearsal":
        steps = post_trained(tiny, "post-sharded", on_two_nodes(2))
        executor_main(Action(steps, rehearse))
    elif story == "open":
        executor_main([continued(tiny, "open-sharded", on_two_nodes(2))])
    else:
        executor_main([dataclasses.replace(replicated(tiny), fn=train_until_it_diverges)])
