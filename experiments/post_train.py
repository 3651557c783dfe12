"""From the hero to a model that follows instructions: a longer context, SFT, DPO and RL, with a score after each.

python experiments/post_train.py                           # the miniature learns to sort letters, and downloads nothing
python experiments/post_train.py --post_seed 1             # again, on the same hero
python experiments/post_train.py --scale gpu --preflight   # public chats, preferences and arithmetic problems
python experiments/post_train.py --scale gpu --model HuggingFaceTB/SmolLM2-360M

Give it the flags that hero_535b.py was given. It then starts from that script's hero.
"""

import dataclasses
import functools
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import hero_535b
from long_context import lengthen
from puzzles import Puzzles, write_puzzles
from scales import SCALES

from marin import ExecutorStep, MarinError, Outcome, executor_main
from marin.data import Corpus, Generation, Source, Task, Template, prepare
from marin.evaluate import evaluate, export
from marin.executor import Action
from marin.model import Optimizer
from marin.posttrain import Chats, Preferences, Prompts, chat_ready, dpo, rl, sft
from marin.report import stage_report, stage_table
from marin.train import open_model

GROUP = 8  # answers to each of RL's prompts
PASSAGES = 0.2  # with generated problems, the share of SFT's chats that are text of the corpus


@dataclass(frozen=True, kw_only=True)
class Adafactor(Optimizer):
    """Shazeer and Stern (2018). It keeps next to no state, where AdamW's moments take twice the weights' memory."""

    def build(self, schedule: Any, groups: dict[str, str]) -> Any:
        import optax

        return optax.adafactor(schedule, multiply_by_parameter_scale=False)  # so that a rate means what AdamW's does


class Stage(NamedTuple):
    steps: int
    batch: int  # SFT's rows, DPO's pairs or RL's prompts
    lr: float


@dataclass(frozen=True)
class Plan:
    context: int  # the hero's grows to this, and an open model is read at it
    long_steps: int  # of the hero's phase at that context
    sft: Stage
    dpo: Stage
    rl: Stage
    max_tokens: int  # of an answer
    puzzles: Puzzles | None = None  # without them, the public data
    characters: int = 400  # with puzzles, the language loss is on this much of each held-out document
    adafactor: bool = False  # in place of AdamW, whose moments do not fit in a rack beside the 535B's weights


FEW = Puzzles(chats=64, pairs=16, prompts=32, spare=16, held_out=16)
SOME = Puzzles(chats=256, pairs=40, prompts=80, spare=16, held_out=100)
MANY = Puzzles(chats=256, pairs=320, prompts=2880, spare=128, held_out=1000)
# The rates from `gpu` up are usual ones for models of those sizes, and have not been tuned here.
PLANS = {
    "smoke": Plan(64, 20, Stage(10, 8, 5e-3), Stage(4, 8, 1e-4), Stage(4, 2, 5e-4), 8, FEW, 100),
    "local": Plan(32, 40, Stage(300, 24, 5e-3), Stage(20, 16, 3e-5), Stage(180, 16, 5e-4), 8, MANY, 300),
    "gpu": Plan(2048, 2000, Stage(3000, 64, 1e-4), Stage(1000, 64, 2e-6), Stage(400, 32, 1e-6), 512),
    "node": Plan(4096, 2000, Stage(2000, 128, 3e-5), Stage(500, 128, 1e-6), Stage(400, 64, 1e-6), 512),
    "full": Plan(8192, 1000, Stage(1000, 128, 5e-6), Stage(500, 128, 5e-7), Stage(200, 64, 5e-7), 1024, adafactor=True),
}
# An open model is thousands of times the miniature's size, so on a CPU it gets far fewer updates, at lower rates.
OPEN_PLANS = PLANS | {
    "smoke": Plan(96, 0, Stage(2, 2, 1e-4), Stage(2, 2, 1e-6), Stage(2, 1, 1e-6), 8, FEW, 20),
    "local": Plan(96, 0, Stage(60, 4, 1e-4), Stage(10, 4, 1e-6), Stage(20, 4, 3e-6), 8, SOME, 60),
}

# Each data set's card gives its authors and its licence.
HUB = "hf://datasets"
SMOLTALK = f"{HUB}/HuggingFaceTB/smol-smoltalk/data/train-*.parquet"  # made for models of under 1B parameters
TULU = f"{HUB}/allenai/tulu-3-sft-mixture/data/train-*.parquet"
ULTRAFEEDBACK = f"{HUB}/HuggingFaceH4/ultrafeedback_binarized/data/train_prefs-*.parquet"
GSM8K = f"{HUB}/openai/gsm8k/main"
WIKITEXT = f"{HUB}/Salesforce/wikitext/wikitext-2-raw-v1/test-*.parquet"


@dataclass(frozen=True)
class Options(hero_535b.Options):
    model: str | None = None  # start from this open model, and train no hero: a hub's name, name@revision, or a folder
    post_seed: int | None = None  # of everything after the hero, the generated problems included. Left out: --seed


@dataclass(frozen=True)
class Course:
    """What each stage learns from, and the problems that no stage may see."""

    chats: Chats
    pairs: Preferences
    prompts: Prompts
    reward: str
    test: Task
    about: str


def passage(record: dict[str, Any]) -> dict[str, str] | None:
    """A chat that goes on with a few words from the middle of a document. It fits the miniature's context."""
    found = re.search(r"\b(\w{2,6})( \S[ -~\n]{19})", record["text"][len(record["text"]) // 2 :], re.ASCII)
    return found and {"prompt": found[1], "completion": found[2]}


def generated(name: str, puzzles: Puzzles, max_tokens: int, corpus: Corpus) -> Course:
    """SFT also sees passages of the corpus. On the problems alone, the miniature would forget its language."""
    files = ExecutorStep(f"{name}/puzzles", write_puzzles, puzzles).output
    passages = {source: Source(text, transform=passage) for source, text in corpus.curated.items()}
    weights = {"solved": 1 - PASSAGES} | dict.fromkeys(passages, PASSAGES / len(passages))
    asking = Generation(chat=True, max_tokens=max_tokens)
    return Course(
        Chats({"solved": files / "chats.jsonl", **passages}, weights=weights, held_out=puzzles.spare),
        Preferences(files / "pairs.jsonl", held_out=puzzles.spare),
        Prompts(files / "prompts.jsonl", held_out=puzzles.spare),
        "exact",
        Task(files / "held_out.jsonl", template=Template("{{ prompt }}", answer="answer"), generate=asking),
        f"The problems are to sort three to seven letters. SFT has {puzzles.chats:,} solved ones, DPO "
        f"{puzzles.pairs:,} others with a wrong answer too, and RL {puzzles.prompts:,} more with only a check of its "
        "own answers. So RL's gain is what a checker adds where demonstrations are few, and not a win over SFT on "
        "equal data.",
    )


def public(scale: str, max_tokens: int) -> Course:
    """`pin` lets the plan be made offline: the files are fetched once, and again only when the pin changes."""
    asking = Generation(chat=True, max_tokens=max_tokens, metric="number")
    test = Task(
        f"{GSM8K}/test-*.parquet", template=Template("{{ question }}", answer="answer"), generate=asking, pin="1"
    )
    kept_out: dict[str, Any] = {"decontaminate": test, "pin": "1"}
    return Course(
        Chats(SMOLTALK if scale == "gpu" else TULU, max_bad_records=1000, **kept_out),
        Preferences(ULTRAFEEDBACK, max_bad_records=1000, **kept_out),
        Prompts(f"{GSM8K}/train-*.parquet", **kept_out),
        "numeric",
        test,
        "The problems are GSM8K's test set, which was searched for and kept out of SFT's, DPO's and RL's data. "
        "It was not searched for in what the base was trained on.",
    )


def opening(record: dict[str, Any], characters: int) -> str:
    return record["text"][:characters]


def openings(corpus: Corpus, characters: int) -> dict[str, Source]:
    """The start of each held-out document. Scoring all of them with four models would take a CPU too long."""
    transform = functools.partial(opening, characters=characters)
    return {name: Source(corpus.all_eval[name].data, transform=transform) for name in corpus.eval}


def build(options: Options) -> list[ExecutorStep] | Action:
    scale, seed = options.scale_name, options.seed if options.post_seed is None else options.post_seed
    if not 0 <= seed < 2**32:
        raise MarinError(f"The seed is {seed}. Make it from 0 to 2^32 - 1.")
    name, plan, design = f"{scale}/post", (OPEN_PLANS if options.model else PLANS)[scale], SCALES[scale].design

    # The model to start from, and held-out text on which to see what each stage costs it.
    runs: dict[str, ExecutorStep] = {}
    texts: dict[str, Any]
    if options.model:
        if options.hero_flops or options.days or options.deadline or options.tokens_per_param:
            raise MarinError("With --model there is no hero to size. Leave out the budget.")
        start: Any = open_model(f"open/{hero_535b.label_of(options.model)}", options.model)
        machines = hero_535b.machines_of(options).operation(design.hero.operation or design.operation)
        context, texts = min(plan.context, start.model.context), {"wikitext": Source(WIKITEXT, pin="1")}
        corpus = prepare(
            hero_535b.sources_of(options), vocab_size=SCALES[scale].vocab_size, topics=SCALES[scale].topics
        )
    else:
        voyage = hero_535b.declare(options)
        hero, corpus = dataclasses.replace(voyage.design.hero_run, seed=seed), voyage.corpus
        if plan.puzzles:  # or the short phase would spend longer on its twenty evaluations than on its updates
            hero = dataclasses.replace(hero, eval_tokens=2048)
        factor = max(2, plan.context // hero.model.context)
        start = runs["longer context"] = lengthen(
            f"{name}/long_context", voyage.hero, hero, corpus, factor, plan.long_steps
        )
        machines, context, texts = hero.operation, factor * hero.model.context, dict(corpus.eval)
    if plan.puzzles:
        course = generated(name, dataclasses.replace(plan.puzzles, seed=seed), plan.max_tokens, corpus)
        texts = openings(corpus, plan.characters)
    else:
        course = public(scale, plan.max_tokens)

    def settings(stage: Stage, rows_each: int = 1) -> dict[str, Any]:
        operation = machines.fitted_to(stage.batch * rows_each)
        rate = {"lr": None, "optimizer": Adafactor(lr=stage.lr, warmup=0.03)} if plan.adafactor else {}
        return stage._asdict() | rate | {"context": context, "seed": seed, "operation": operation}

    # The base gets its chat markers first, so that it is asked and scored just as the stages are.
    base = chat_ready(f"{name}/base", start)
    runs["sft"] = sft(f"{name}/sft", base, course.chats, **settings(plan.sft))
    runs["dpo"] = dpo(f"{name}/dpo", runs["sft"], course.pairs, **settings(plan.dpo))
    rollouts: dict[str, Any] = {"reward": course.reward, "group": GROUP, "max_tokens": plan.max_tokens}
    runs["rl"] = rl(f"{name}/rl", runs["dpo"], course.prompts, **rollouts, **settings(plan.rl, GROUP))

    # Ask every stage the held-out problems, greedily and at temperature 1.
    assert isinstance(course.test.generate, Generation)
    sampling = dataclasses.replace(course.test.generate, temperature=1.0, seed=seed)
    tasks = {"greedy": course.test, "sampled": dataclasses.replace(course.test, generate=sampling)}
    models = {"base": base} | {stage: runs[stage] for stage in ("sft", "dpo", "rl")}
    operation = runs["rl"].config.operation
    scores = evaluate(f"{name}/evaluate", models, texts | tasks, context=context, operation=operation)

    page = stage_report(f"{name}/report", evaluation=scores, runs=runs, notes=[course.about])
    return hero_535b.unless_preflight([page, export(f"{name}/export", runs["rl"], evaluation=scores)], options)


def summarise(outcome: Outcome) -> None:
    for step in outcome.steps:
        if step.name.endswith("/post/report"):
            print(stage_table(outcome[step]))
    for step in outcome.steps:
        if step.name.endswith("/post/export"):
            print(f"{'Model':<10}{outcome[step].path}")


if __name__ == "__main__":
    executor_main(build, summary=summarise)
