"""Time the training step beside Levanter's Mixtral, the trainer beside the bare step, and both beside the machine.

    python benchmarks/training.py [mixtral] [trainer] [--width 192] [--steps 100]

It runs on one GPU if JAX finds one, and on the CPU if not. docs/benchmarks.md gives the method.
"""

from __future__ import annotations

import argparse
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import marin.overrides.levanter  # noqa: F401
from marin import run_steps
from marin.cli.common import print_table
from marin.data import default_data, mix, prepare
from marin.model import Kernels, recipe_optimizer, recipe_shape
from marin.model.sharding import BATCH
from marin.train import Operation, RunSpec, Tracking, pretrain
from marin.train.cards import CARDS
from marin.train.checkpoints.state import new_state
from marin.train.core.devices import model_mesh
from marin.train.core.trainer import updates
from marin.train.monitoring.monitor import Monitor

# isort: split
import haliax as hax
from levanter.layers.attention import AttentionBackend, AttentionMask
from levanter.models.lm_model import LmExample
from levanter.models.mixtral import MixtralConfig
from levanter.trainer import TrainerConfig

HEADS = 12
CPU_SIZES = {"width": 192, "layers": 3, "context": 64, "batch": 32, "vocab_size": 1024}
GPU_SIZES = {"width": 1536, "layers": 8, "context": 2048, "batch": 8, "vocab_size": 32_768}
PUBLISHED_UTILISATION = 0.306
ROUNDS = 5

type Step = Callable[[], object]


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def run_spec(sizes: argparse.Namespace, experts: int) -> RunSpec:
    """The recipe, with a shared expert of the one width at which a Mixtral can have the same two sizes."""
    model = recipe_shape(
        sizes.width,
        layers=sizes.layers,
        head_size=sizes.width // HEADS,
        experts=experts,
        experts_per_token=2,
        shared_experts=1,
        shared_width=sizes.width // 6,
        vocab_size=sizes.vocab_size,
        context=sizes.context,
        gate_rank=sizes.width // 24,
    )
    batch_tokens = sizes.batch * sizes.context
    return RunSpec(
        model=model,
        optimizer=recipe_optimizer(sizes.steps * batch_tokens, batch_tokens, sizes.width),
        batch=sizes.batch,
        steps=sizes.steps,
        pretrain_share=1.0,
        eval_tokens=sizes.context,
        operation=Operation(kernels=Kernels.for_gpu() if on_gpu() else Kernels(), tracking=Tracking(mode="offline")),
    )


def random_tokens(run: RunSpec, length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(run.model.vocab_size, size=(run.batch, length), dtype=np.int32)


def marin_step(run: RunSpec) -> Step:
    with model_mesh(run.model, run.operation) as mesh:
        tokens = random_tokens(run, run.model.context + 1)
        batch = jax.device_put({"tokens": tokens, "segments": np.zeros_like(tokens)}, jax.P(BATCH, None))
        results = updates(run, new_state(run), lambda state: batch)

    def step() -> object:
        with jax.set_mesh(mesh):
            return next(results)[1]

    return step


def mixtral_step(run: RunSpec) -> tuple[Step, int, int]:
    """The step, and the active and total parameters. Full KV heads make up for the latent and shared matrices."""
    shape = run.model
    config = MixtralConfig(
        max_seq_len=shape.context,
        hidden_dim=shape.width,
        intermediate_dim=shape.latent_width * shape.expert_width // shape.width,
        num_layers=shape.layers,
        num_heads=HEADS,
        num_kv_heads=HEADS,
        n_routed_experts=shape.experts,
        num_experts_per_tok=shape.experts_per_token,
        gradient_checkpointing=run.operation.kernels.recompute,
        attn_backend=None if on_gpu() else AttentionBackend.VANILLA,
    )
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
    tokens = hax.named(jnp.asarray(random_tokens(run, shape.context)), ("batch", "position"))
    example = LmExample(tokens, hax.ones(tokens.axes), AttentionMask.causal())
    trainer = TrainerConfig()

    def loss(model: eqx.Module) -> jax.Array:
        cast = jax.tree.map(lambda leaf: leaf.astype(run.operation.kernels.compute_dtype), model)
        return eqx.combine(cast, settings).compute_next_token_loss(example).scalar()

    @jax.jit(donate_argnums=(0, 1))
    def train(model: eqx.Module, state: optax.OptState) -> tuple[eqx.Module, optax.OptState]:
        changes, state = optimizer.update(jax.grad(loss)(model), state, model)
        return optax.apply_updates(model, changes), state

    with trainer.use_device_mesh():
        built = eqx.filter_jit(config.build)(hax.Axis("vocab", shape.vocab_size), key=jax.random.key(0))
        model, settings = eqx.partition(built, eqx.is_inexact_array)
        state = jax.jit(optimizer.init)(model)

    def step() -> object:
        nonlocal model, state
        with trainer.use_device_mesh(), hax.axis_mapping(trainer.compute_axis_mapping):
            model, state = train(model, state)
        return model

    total = sum(leaf.size for leaf in jax.tree.leaves(model))
    idle = shape.layers * (shape.experts - shape.experts_per_token) * 3 * shape.width * config.intermediate_dim
    return step, total - idle - shape.width * (2 * shape.vocab_size + 2 * shape.layers + 1), total


def seconds_each(steps: list[Step], calls: int) -> list[float]:
    """The median time of a call. The steps take turns, so that a change of load meets them all."""
    times: list[list[float]] = [[] for _ in steps]
    for step in steps:
        jax.block_until_ready([step(), step()][-1])  # compile
    for _ in range(ROUNDS):
        for step, record in zip(steps, times, strict=True):
            started = time.perf_counter()
            for _ in range(calls):
                result = step()
            jax.block_until_ready(result)
            record.append((time.perf_counter() - started) / calls)
    return [statistics.median(record) for record in times]


def matmul_peak() -> float:
    """FLOP/s of the fastest of twenty large square matmuls, in the compute type."""
    size, dtype = (8192, jnp.bfloat16) if on_gpu() else (2048, jnp.float32)
    matrix, square = jax.random.normal(jax.random.key(0), (size, size), dtype), jax.jit(lambda x: x @ x)
    fastest = math.inf
    for _ in range(20):
        started = time.perf_counter()
        square(matrix).block_until_ready()
        fastest = min(fastest, time.perf_counter() - started)
    return 2 * size**3 / fastest


def against_mixtral(sizes: argparse.Namespace) -> None:
    peak = matmul_peak()
    kind = jax.devices()[0].device_kind
    card = max((name for name in CARDS if name in kind), key=len, default=None)
    print(f"{kind}: a large matmul reaches {peak / 1e9:,.0f} GFLOP/s")
    rows = []
    for experts in (16, 64):
        run = run_spec(sizes, experts)
        peer, active, total = mixtral_step(run)
        ours, theirs = seconds_each([marin_step(run), peer], calls=max(1, sizes.steps // 25))
        tokens = run.tokens_at(1)
        flops = run.model.flops_per_token * tokens / ours
        utilisation = f"{flops / CARDS[card].peak_flops:.1%}" if card else "-"
        own = [f"{run.model.active_params:,}", f"{run.model.total_params:,}", f"{tokens / ours:,.0f}"]
        rows.append([experts, "Marin", *own, f"{theirs / ours:.2f}", f"{flops / peak:.1%}", utilisation])
        rows.append([experts, "Mixtral", f"{active:,}", f"{total:,}", f"{tokens / theirs:,.0f}", "1.00", "", ""])
    print_table(["experts", "model", "active", "total", "tokens/s", "ratio", "of matmul peak", "utilisation"], rows)
    if card:
        print(f"The Marin team's run reached a utilisation of {PUBLISHED_UTILISATION:.1%}.")


def trainer_seconds(run: RunSpec) -> float:
    """The mean time of an update in a real pretraining step, once all is compiled. Evaluations do not count."""
    text = default_data(megabytes=max(1, 4 * run.total_tokens / 1e6))
    corpus = prepare(text, vocab_size=run.model.vocab_size, topics=2)
    demand = {"tokens": run.total_tokens, "run_tokens": run.total_tokens, "context": run.model.context}
    step = pretrain("train", run, mix("mix", corpus, "pretrain", **demand), corpus.eval)
    stamps, stepped = [], Monitor.stepped

    def stamp(monitor: Monitor) -> None:
        stepped(monitor)
        stamps.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as prefix, mock.patch.object(Monitor, "stepped", stamp):
        run_steps([step], prefix=prefix, backend="inline")
    durations = enumerate(np.diff(stamps), start=2)
    evaluated = run.evaluation_steps
    return statistics.fmean(seconds for count, seconds in durations if count > evaluated[0] and count not in evaluated)


def against_bare_step(sizes: argparse.Namespace) -> None:
    run = run_spec(sizes, experts=16)
    bare, calls = marin_step(run), max(1, sizes.steps // 10)
    (before,), trainer, (after,) = seconds_each([bare], calls), trainer_seconds(run), seconds_each([bare], calls)
    typical = (before + after) / 2
    times = {"bare step, before": before, "trainer": trainer, "bare step, after": after}
    rows = [[name, f"{run.tokens_at(1) / time:,.0f}", f"{typical / time:.1%}"] for name, time in times.items()]
    print_table(["", "tokens/s", "of the bare step"], rows)


def main() -> None:
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    benchmarks = {"mixtral": against_mixtral, "trainer": against_bare_step}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="benchmark", help=f"{' or '.join(benchmarks)}; by default both")
    for name, default in (GPU_SIZES if on_gpu() else CPU_SIZES).items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default {default}")
    parser.add_argument("--steps", type=int, default=100, help="of the trainer, and in proportion of each timing")
    sizes = parser.parse_args()
    if unknown := set(sizes.names) - set(benchmarks):
        parser.error(f"There is no benchmark {', '.join(unknown)}. Choose from {', '.join(benchmarks)}.")
    if sizes.width % (4 * HEADS):
        parser.error(f"Make --width a multiple of {4 * HEADS}.")
    if sizes.steps < 40:
        parser.error("Make --steps 40 or more, so that some updates lie between the twenty evaluations.")
    for name in sizes.names or benchmarks:
        benchmarks[name](sizes)


if __name__ == "__main__":
    main()
