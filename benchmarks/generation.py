"""The sampler's tokens a second: beside transformers on an open model, and beside full passes on the recipe's.

python benchmarks/generation.py open --peer torch-env/bin/python   # an environment with torch and transformers
python benchmarks/generation.py recipe

Times include reading the prompts, and leave out loading and compiling. The rivals take turns, and the median counts.
"""

import argparse
import json
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from tokenizers import Tokenizer, models

from marin.evaluate.exports.loading import hub_folder, load_export
from marin.generate.full_passes import logits_at
from marin.generate.requests import Request
from marin.generate.text_model import TextModel
from marin.model import recipe_shape
from marin.model.network import create_network
from marin.model.sharding import build_mesh

PROMPT, NEW = 32, 64
SETTINGS = {"greedy": {"temperature": 0}, "top_p": {"temperature": 0.8, "top_p": 0.95}}
CONTEXT = 1024
# By width. The first is the hero of the `local` scale.
SHAPES = {
    88: dict(head_size=8, experts=16, experts_per_token=2, shared_experts=1, gate_rank=8, vocab_size=512),
    256: dict(head_size=64, experts=32, experts_per_token=4, gate_rank=32, vocab_size=8192),
}

type Clock = Callable[[], float]


def timed(clock: Clock, work: Callable[..., object], *arguments: object) -> float:
    started = clock()
    work(*arguments)
    return clock() - started


def beside_transformers(name: str, peer: str, rounds: int, clock: Clock) -> None:
    folder = hub_folder(name) or hub_folder(f"hf://{name}") or name
    model = load_export(folder)
    text = model.encode(Path(__file__).parents[1].joinpath("LICENSE").read_text())
    command = [peer, str(Path(__file__).parent / "peers/with_transformers.py"), folder, clock.__name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def theirs(prompts: list[list[int]], settings: dict) -> dict:
            print(json.dumps({"prompts": prompts, "new": NEW, **settings}), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        for batch in (1, 16):
            prompts = [text[100 * row + 50 :][:PROMPT] for row in range(batch)]
            sampler = model.sampler(slots=batch, length=PROMPT + NEW)
            for label, settings in SETTINGS.items():
                requests = [Request(ids, max_tokens=NEW, end_ids=(), **settings) for ids in prompts]
                if label == "greedy":
                    written = zip(sampler.run(requests), theirs(prompts, settings)["ids"], strict=True)
                    print(f"batch {batch}: {sum(own.ids == other for own, other in written)} greedy texts are the same")
                turns = [
                    (timed(clock, sampler.run, requests), theirs(prompts, settings)["seconds"]) for _ in range(rounds)
                ]
                ours, peers = (batch * NEW / statistics.median(seconds) for seconds in zip(*turns, strict=True))
                print(
                    f"batch {batch}, {label}: {ours:.1f} tokens/s, transformers {peers:.1f}: {ours / peers:.2f} times"
                )


def beside_full_passes(width: int, rounds: int, clock: Clock) -> None:
    """The rival is a full pass for each token, as own parts without a `decode` get. It does not even draw a token."""
    shape = recipe_shape(width, context=CONTEXT, **SHAPES[width])
    mesh, words = build_mesh(shape), {f"{number} ": number for number in range(shape.vocab_size)}
    with jax.set_mesh(mesh):
        network = jax.jit(create_network, static_argnums=0)(shape, jax.random.key(0))
    sampler = TextModel(network, mesh, Tokenizer(models.WordLevel(words)), 0, 1).sampler(slots=1)
    tokens = np.random.default_rng(0).integers(shape.vocab_size, size=(1, CONTEXT), dtype=np.int32)

    def full_pass() -> None:
        with jax.set_mesh(mesh):
            logits_at(network, tokens, np.int32([CONTEXT - 1])).block_until_ready()

    for prompt in (CONTEXT // 2, CONTEXT - NEW):
        requests = [Request(tokens[0, :prompt], max_tokens=CONTEXT - prompt, end_ids=(), **SETTINGS["top_p"])]
        turns = [
            (timed(clock, sampler.run, requests) / (CONTEXT - prompt), timed(clock, full_pass))
            for _ in range(rounds + 1)
        ]
        ours, passes = (1 / statistics.median(seconds) for seconds in zip(*turns[1:], strict=True))
        print(
            f"width {width}, {shape.layers} layers, a prompt of {prompt}: {ours:.0f} tokens/s, "
            f"full passes {passes:.1f}: {ours / passes:.0f} times"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("which", choices=["open", "recipe"])
    parser.add_argument("--peer", help="a Python with torch and transformers")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--cpu_time", action="store_true", help="for a busy machine. Run it under `taskset -c 0`")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    if arguments.which == "recipe":
        for width in SHAPES:
            beside_full_passes(width, arguments.rounds, clock)
    elif arguments.peer:
        beside_transformers(arguments.model, arguments.peer, arguments.rounds, clock)
    else:
        parser.error("open needs --peer")


if __name__ == "__main__":
    main()
