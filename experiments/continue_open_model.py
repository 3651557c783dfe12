"""Continue an open model on our data, with its own tokenizer and AdamW.

python experiments/continue_open_model.py --scale smoke
python experiments/continue_open_model.py --scale gpu --model Qwen/Qwen3-0.6B-Base   # a hub's name, or a folder
python experiments/continue_open_model.py --scale gpu --from_scratch                 # that Llama, from fresh weights
"""

from dataclasses import dataclass
from typing import Any

import hero_535b
from scales import SCALES

from marin import ExecutorStep, MarinError, Outcome, executor_main
from marin.data import mix, prepare
from marin.executor import Action
from marin.model import AdamW, levanter_model
from marin.train import RunSpec, midtrain, open_model, pretrain, read_run

# scale: model, context, batch, steps, learning rate
PLANS = {
    "smoke": ("distilbert/distilgpt2", 64, 4, 20, 1e-4),
    "local": ("distilbert/distilgpt2", 128, 4, 60, 1e-4),
    "gpu": ("HuggingFaceTB/SmolLM2-360M", 2048, 128, 4000, 2e-4),
    "node": ("HuggingFaceTB/SmolLM2-1.7B", 4096, 256, 10_000, 1e-4),
    "full": ("Qwen/Qwen3-8B-Base", 4096, 1408, 50_000, 5e-5),
}

# The shapes of those models, so that a plan needs no hub. The fetch checks each against its config.json.
SMOL = dict(vocab_size=49_152, max_seq_len=8192, tie_word_embeddings=True)
QWEN = dict(vocab_size=151_936, max_seq_len=32_768, head_dim=128, layer_norm_epsilon=1e-6, rope={"theta": 1e6})
SIZES = ("hidden_dim", "intermediate_dim", "num_layers", "num_heads", "num_kv_heads")
SHAPES: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "distilbert/distilgpt2": ("gpt2", (), dict(vocab_size=50_257, max_seq_len=1024, num_layers=6)),
    "HuggingFaceTB/SmolLM2-360M": ("llama", (960, 2560, 32, 15, 5), SMOL | dict(rope={"theta": 100_000})),
    "HuggingFaceTB/SmolLM2-1.7B": ("llama", (2048, 8192, 24, 32, 32), SMOL | dict(rope={"theta": 130_000})),
    "Qwen/Qwen3-8B-Base": ("qwen3", (4096, 12_288, 36, 32, 8), QWEN),
}


@dataclass(frozen=True)
class Options(hero_535b.Options):
    model: str | None = None  # a hub's name, name@revision, or a folder. Left out: one that suits the scale
    steps: int | None = None  # updates, in place of the scale's
    from_scratch: bool = False  # take only the model's shape and tokenizer


def build(options: Options) -> list[ExecutorStep] | Action:
    if options.hero_flops or options.days or options.deadline or options.tokens_per_param or options.max_backtest_error:
        raise MarinError("This experiment has no ladder to size. Give its length as --steps.")
    scale_name = options.scale_name
    scale, (default, context, batch, steps, lr) = SCALES[scale_name], PLANS[scale_name]

    location, stated = options.model or default, None
    if location in SHAPES:
        family, sizes, fields = SHAPES[location]
        stated = levanter_model(family, context=context, **dict(zip(SIZES, sizes, strict=False)), **fields)
    label = hero_535b.label_of(location)
    base = open_model(f"open/{label}", location, model=stated)

    corpus = prepare(hero_535b.sources_of(options), topics=scale.topics, tokenizer=base.tokenizer)

    machines = hero_535b.machines_of(options).operation(scale.design.hero.operation or scale.design.operation)
    context = min(context, base.model.context)
    run = RunSpec(
        model=base.at_context(context),
        optimizer=AdamW(lr=lr * options.lr_scale, warmup=0.05),
        batch=batch,
        steps=steps if options.steps is None else options.steps,
        seed=options.seed,
        eval_tokens=min(batch * context, RunSpec.eval_tokens),
        operation=machines.fitted_to(batch),
    )

    name = f"{scale_name}/{'fresh' if options.from_scratch else 'continued'}/{label}"
    early, total = run.tokens_at(run.pretrain_steps), run.total_tokens
    pretraining = mix(f"{name}/mix/pretrain", corpus, "pretrain", tokens=early, run_tokens=total, context=context)
    midtraining = mix(
        f"{name}/mix/midtrain", corpus, "midtrain", tokens=total - early, context=context, previous=pretraining
    )
    first = pretrain(f"{name}/pretrain", run, pretraining, corpus.eval, start=None if options.from_scratch else base)
    return hero_535b.unless_preflight([midtrain(f"{name}/midtrain", first, midtraining)], options)


def summarise(outcome: Outcome) -> None:
    for step in (step for step in outcome.steps if "active_params" in step.facts):  # the steps that train
        run = read_run(outcome[step])
        print(f"Held-out loss of {run.name}:")
        for row in filter(None, [run.initial, *run.evaluations[3::4]]):
            print(f"{row.loss:10.4f}  {f'after {row.step:,} updates' if row.step else 'as published'}")


if __name__ == "__main__":
    executor_main(build, summary=summarise)
