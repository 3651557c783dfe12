"""The share of assignments that the default all-to-all drops, on CPU devices with a router that was trained here.

python benchmarks/dropped.py node
python benchmarks/dropped.py full

A narrow model with the scale's experts trains on the text of the installed packages. It then reads new text on as many
devices as one domain has. As in training, each stretch of the scale's context comes from one source, which is what
makes a device's load uneven.
"""

import argparse
import dataclasses
import os
import sys
from pathlib import Path

import jax
import numpy as np
from tokenizers import ByteLevelBPETokenizer

from marin.data.reading.installed_text import installed_documents
from marin.model import recipe_optimizer, recipe_shape
from marin.model.balancing import Totals
from marin.model.kernels.exchange import capacity
from marin.model.sharding import build_mesh, parameter_specs
from marin.model.transformer import Transformer
from marin.train import RunSpec
from marin.train.core.update import NEXT_TOKEN, fresh_state, update, update_settings

sys.path.insert(0, str(Path(__file__).parent.parent / "experiments"))
from scales import SCALES

SOURCES, BYTES_OF_EACH = ("manuals", "docstrings", "code", "headers"), 3e6
WIDTH, VOCAB_SIZE, CONTEXT, BATCH = 32, 2048, 32, 128
TOKENS_OF_A_GPU = {"node": 32_768, "full": 16_384}  # a microbatch, and a recomputed piece
MOST_TOKENS_AT_ONCE = 2**18  # over all CPU devices, which then take 7 GB


def tokenized_sources() -> list[np.ndarray]:
    """For each source, its tokens and their documents' numbers, as [2, token]."""
    texts = [[text.decode() for text in installed_documents(source, BYTES_OF_EACH)] for source in SOURCES]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator((text for source in texts for text in source[::4]), VOCAB_SIZE, show_progress=False)
    sources = []
    for source in texts:
        documents = [encoding.ids for encoding in tokenizer.encode_batch(source)]
        numbers = np.repeat(np.arange(len(documents)), [len(document) for document in documents])
        sources.append(np.stack([np.concatenate(documents), numbers]).astype(np.int32))
    return sources


def draw(sources: list[np.ndarray], rng: np.random.Generator, tokens: int, stretch: int) -> dict[str, np.ndarray]:
    """A batch of stretches of consecutive text, cut into the narrow model's short rows."""
    offsets = np.arange(0, stretch, CONTEXT)[:, None] + np.arange(CONTEXT + 1)
    chosen = (sources[index] for index in rng.integers(len(sources), size=tokens // stretch))
    rows = np.concatenate([source[:, rng.integers(source.shape[1] - stretch - 1) + offsets] for source in chosen], 1)
    return {"tokens": rows[0], "segments": rows[1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scale", choices=list(TOKENS_OF_A_GPU))
    parser.add_argument("--steps", type=int, default=300)
    arguments = parser.parse_args()
    hero = SCALES[arguments.scale].design.hero_run
    devices, factor = hero.operation.devices // hero.operation.domains, hero.operation.kernels.capacity_factor
    jax.config.update("jax_num_cpu_devices", devices)
    os.environ["XLA_FLAGS"] = "--xla_cpu_collective_call_terminate_timeout_seconds=3600"  # they share a few cores

    sources, rng = tokenized_sources(), np.random.default_rng(0)
    seen, unseen = zip(*(np.array_split(source, 2, axis=1) for source in sources), strict=True)
    experts = {"experts": hero.model.experts, "experts_per_token": hero.model.experts_per_token}
    shape = recipe_shape(WIDTH, head_size=16, vocab_size=VOCAB_SIZE, context=CONTEXT, gate_rank=8, **experts)
    optimizer = recipe_optimizer(arguments.steps * BATCH * CONTEXT, BATCH * CONTEXT, WIDTH)
    run = RunSpec(model=shape, optimizer=optimizer, batch=BATCH, steps=arguments.steps)

    @jax.jit
    def totals_of(model: Transformer, batch: dict[str, np.ndarray]) -> Totals:
        """Without the loss, whose logits would take more memory than all the rest."""
        return dataclasses.replace(NEXT_TOKEN.loss(model, batch)[1], cross_entropy_sum=0.0)

    one_device = build_mesh(shape, devices=jax.devices()[:1])
    with jax.set_mesh(one_device):
        state = jax.jit(lambda: fresh_state(run))()
        for _ in range(run.steps):
            state, figures = update(state, draw(seen, rng, BATCH * CONTEXT, CONTEXT), **update_settings(run, 1))
        # A real run sets its balancing bias from millions of tokens, and not from a few thousand.
        model = state.model
        for _ in range(3):
            totals = [totals_of(model, draw(unseen, rng, 2**14, CONTEXT)) for _ in range(4)]
            model = model.rebalanced(sum(totals[1:], totals[0]))
    print(f"The loss fell from {np.log(VOCAB_SIZE):.2f} to {figures['loss']:.2f} in {run.steps} updates.")

    kernels = dataclasses.replace(model.kernels, exchange="fixed", capacity_factor=factor)

    def counted(pieces: list[dict[str, np.ndarray]]) -> float:
        """A device drops what its own tokens put beyond a buffer, so each device's piece can be routed alone."""
        with jax.set_mesh(one_device):
            loads = np.stack([totals_of(model, piece).routing.load for piece in pieces])  # [piece, layer, expert]
        wanted = loads.reshape(-1, devices, shape.experts // devices).sum(axis=-1)
        return np.maximum(wanted - capacity(int(wanted[0].sum()), devices, kernels), 0).sum() / wanted.sum()

    real_tokens = TOKENS_OF_A_GPU[arguments.scale]
    tokens = min(real_tokens, MOST_TOKENS_AT_ONCE // devices)
    pieces = [draw(unseen, rng, tokens, hero.model.context) for _ in range(devices)]
    with jax.set_mesh(build_mesh(shape)):
        spread = dataclasses.replace(jax.device_get(model), kernels=kernels)
        batch = jax.tree.map(lambda *each: np.concatenate(each), *pieces)
        dropped = float(totals_of(jax.device_put(spread, parameter_specs(spread)), batch).dropped_share)
    print(f"{devices} devices, a capacity of {factor}, {tokens:,} tokens on each: the exchange dropped {dropped:.2%}.")
    if tokens < real_tokens:
        larger = [draw(unseen, rng, real_tokens, hero.model.context) for _ in range(devices)]
        print(f"Counted one device at a time: {counted(pieces):.2%}, and {counted(larger):.2%} at {real_tokens:,}.")


if __name__ == "__main__":
    main()
