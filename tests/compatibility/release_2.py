"""The experiment behind release_2.tar.xz, written against the second release's public API.

Neither file may change: every later release must run this script, and find its results in that store. The store's
format is still 1, and it has what that release added to it. make_release_2.py shows how it was made.
"""

from dataclasses import dataclass, replace

from marin import Context, ExecutorStep, Input, Resources, source, unhashed
from marin.data import DataSpec, Generation, Source, Task, Template, composition, mix, prepare
from marin.evaluate import evaluate, export
from marin.executor import corrected
from marin.model import AdamW, Objective, Output, Router, Weight, recipe_shape
from marin.posttrain import Chats, Preferences, Prompts, chat_ready, dpo, rl, sft
from marin.report import mixture_report, stage_report
from marin.scaling import Design, Size, Target, compare, fit, forecast, forecast_tasks, search_mixture
from marin.train import (
    WSD,
    BatchRamp,
    Checkpoints,
    Cosine,
    Operation,
    RunSpec,
    Tracking,
    average,
    cooldown,
    fork,
    train,
)

HERE = Operation(tracking=Tracking(mode="disabled"))
TWO_RANKS = replace(HERE, resources=Resources(gpu=1, nodes=2), checkpoints=Checkpoints(keep_every=10))
SHAPE = dict(layers=1, head_size=8, experts=4, experts_per_token=2, shared_experts=1, context=16, gate_rank=4)


@dataclass(frozen=True)
class Softmax(Router):
    def __call__(self, weights, x, scores, layer):
        import jax

        chosen = layer.best_experts(scores)
        gates = jax.numpy.take_along_axis(jax.nn.softmax(scores), chosen, axis=-1)
        return Output((chosen, gates), loss=1e-3 * (scores**2).mean(axis=-1), figures={"gate": gates[..., 0]})


@dataclass(frozen=True)
class SecondToken(Objective):
    def weights(self, shape):
        return {"ahead": Weight((shape.width, shape.width))}

    def forward_flops(self, shape):
        return 2 * shape.width * (shape.width + shape.vocab_size)

    def __call__(self, weights, states, head):
        targets, counts = head.ahead(2)
        second = counts * head.loss(states @ weights["ahead"], targets)
        return Output(head.next_token_loss + 0.3 * second, figures={"second": second})


def body(record):
    return record["body"]


def length(record, answer):
    return len(answer)


def voyage(folder):
    """One step of each kind that is new, or that stores something new, by name."""
    asking = Template("{{ word }}", answer="next")
    spec = DataSpec(
        {"prose": Source(folder / "prose.jsonl"), "code": Source(folder / "code.csv", delimiter=";", transform=body)},
        extra_eval={
            "quiz": Task(folder / "quiz.jsonl", template=Template("{{ word }}", choices="options", answer="next")),
        },
        max_epochs=100,
    )
    corpus = prepare(spec, vocab_size=300, topics=2)

    def run(steps, width=8, **changes):
        model = recipe_shape(width, vocab_size=corpus.vocab_size, **SHAPE)
        usual = RunSpec(model=model, optimizer=AdamW(lr=0.03), batch=8, steps=steps, eval_tokens=256, operation=HERE)
        return replace(usual, **changes)

    text = mix("toy/mix", corpus, tokens=8192, context=16)
    contents = composition("toy/composition", corpus)

    # Phases.
    base = train("toy/base", run(20, schedule=WSD(), operation=TWO_RANKS), text, corpus.eval)
    cooled = cooldown("toy/cooled", base, 10, 4, operation=HERE)
    stopped = fork("toy/stopped", base, 10, operation=replace(HERE, checkpoints=Checkpoints(keep_every=15)))
    mean = average("toy/mean", [base, cooled], weights=[3, 1])
    again = run(20, schedule=Cosine(), batch_ramp=BatchRamp(start=4, share=0.2))
    phase = train("toy/phase", again, text, corpus.eval, start=mean)
    routed = replace(again.model, router=Softmax())
    own = train("toy/own", run(20, model=routed, objective=SecondToken()), text, corpus.eval)

    # Post-training.
    lessons, settings = folder / "lessons.jsonl", dict(steps=2, batch=4, lr=0.01, operation=HERE)
    ready = chat_ready("toy/ready", mean)
    tuned = sft("toy/sft", ready, Chats(lessons, held_out=4), **settings)
    liked = dpo("toy/dpo", tuned, Preferences(lessons, held_out=4), **settings)
    rewarded = rl("toy/rl", liked, Prompts(lessons, held_out=4), reward=length, group=2, max_tokens=3, **settings)
    greedy = Task(folder / "quiz.jsonl", template=asking, generate=Generation(chat=True, max_tokens=3))
    sampled = replace(greedy, generate=Generation(chat=True, max_tokens=3, temperature=1.0, samples=2, pass_at=[1, 2]))
    sets = {"prose": corpus.eval["prose"], "greedy": greedy, "sampled": sampled}
    scores = evaluate("toy/evaluate", {"base": ready, "rl": rewarded}, sets, by_position=True, operation=HERE)
    stages = stage_report("toy/report", evaluation=scores, runs={"sft": tuned, "dpo": liked, "rl": rewarded})
    exported = export("toy/export", rewarded, evaluation=scores, shard_megabytes=0.015)

    # Forecasts of sets and tasks, and a search for a mixture.
    def rungs(name, mixture, *sizes):
        return {f"rung{n}": train(f"{name}/rung{n}", size, mixture, corpus.eval) for n, size in enumerate(sizes, 1)}

    hero, small = run(80, width=16), (run(20), run(40))
    target = Target(hero.model.active_params, hero.total_tokens, flops=hero.total_flops)
    ladder = rungs("toy/ladder", text, *small, run(60, width=16))
    outlook = forecast("toy/forecast", fit("toy/fit", ladder), target)
    tasks = forecast_tasks("toy/tasks", outlook, evaluate("toy/ladder/scores", ladder, corpus.extra_eval))
    design = Design(
        rungs=(Size(8, batch=8, tokens=2560),),
        hero=Size(16, batch=8, tokens=8192),
        shape=SHAPE | {"vocab_size": corpus.vocab_size},
        pretrain_share=1.0,
    )
    search = search_mixture("toy/search", corpus, design, runs=8, proxy=run(20), objective={"code": 3, "prose": 1})
    chosen = mix("toy/search/mix", corpus, tokens=8192, context=16, weights=search.weights)
    both = {"usual": ladder, "chosen": rungs("toy/search/ladder", chosen, *small)}
    verdict = compare("toy/search/compare", both, target, sets=search.unseen, objective={"code": 3, "prose": 1})
    page = mixture_report("toy/search/report", search=search, comparison=verdict)

    ends = base, cooled, stopped, mean, phase, own, ready, tuned, liked, rewarded, scores, stages, exported, outlook
    return {step.name: step for step in (*ends, tasks, search.step, verdict, page, contents)}


@dataclass(frozen=True)
class JoinConfig:
    notes: Input
    trouble: type | None = unhashed(None)


@corrected("order", "the notes were joined in any order")
def join(config: JoinConfig, ctx: Context) -> None:
    files = sorted(config.notes.files)
    if "first" not in ctx.parts:
        with ctx.part("first") as folder:
            (folder / "text").write_text(files[0].read_text())
    if config.trouble:
        raise config.trouble("it was told to")
    rest = "".join(file.read_text() for file in files[1:])
    (ctx.output / "text").write_text((ctx.parts["first"] / "text").read_text() + rest)


def joining(name, notes=None, trouble=None):
    """A user's own step. A pinned source counts by its address, so this one's is relative to the current folder."""
    return ExecutorStep(f"own/{name}", join, JoinConfig(notes or source("notes", pin="1"), trouble), version="1")
