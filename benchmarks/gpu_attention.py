"""Times the Triton attention on this machine's GPU, beside cuDNN's, and looks for its best tiles.

python benchmarks/gpu_attention.py full          # at the heads, context and window of that scale's hero
python benchmarks/gpu_attention.py gpu --tiles   # also try other tiles for each of the three kernels

Each sequence is one document, since JAX's public call to cuDNN cannot keep packed documents apart.
"""

import argparse
import dataclasses
import itertools
import sys
import timeit
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from gpu_roofline import TARGETS, run_of

from marin.basics.formatting import table
from marin.model.kernels.attention import tiles_for
from marin.model.kernels.card import triton_target

from levanter.grug.attention import _amd_pallas_triton_flash as flash  # isort: skip

TOKENS, CALLS = 16_384, 10
# The fields of each kernel's held tile, walked tile, warps and stages.
FIELDS = {
    "forward": ("block_q", "block_k", "num_warps", "num_stages"),
    "queries' gradient": ("block_q_dq", "block_k_dq", "num_warps_dq", "num_stages_dq"),
    "keys' and values' gradients": ("block_k_dkv", "block_q_dkv", "num_warps_dkv", "num_stages_dkv"),
}
CANDIDATES = [tiles for tiles in itertools.product((64, 128), (32, 64, 128), (4, 8), (2, 3)) if tiles[::2] != (64, 8)]


def milliseconds(function: Callable[..., Any], *arrays: jax.Array) -> float:
    compiled = jax.jit(function)
    rounds = timeit.repeat(lambda: jax.block_until_ready([compiled(*arrays) for _ in range(CALLS)]), number=1)
    return 1e3 * min(rounds) / CALLS


def with_gradients(attend: Callable[..., jax.Array]) -> Callable[..., Any]:
    def both(*heads: jax.Array) -> Any:
        output, pull_back = jax.vjp(attend, *heads)
        return output, pull_back(heads[0])

    return both


def try_tiles(tiles: Any, *inputs: jax.Array) -> None:
    """Print the five quickest candidates for each kernel. The compiler drops the kernel whose result is not used."""
    kept = flash._forward(*inputs, block_sizes=tiles, interpret=False)

    def alone(kernel: str, block_sizes: Any) -> Callable[..., Any]:
        if kernel == "forward":
            return lambda *given: flash._forward(*given[:4], block_sizes=block_sizes, interpret=False)
        wanted = slice(0, 1) if kernel == "queries' gradient" else slice(1, 3)
        return lambda *given: flash._backward(*given, given[0], block_sizes=block_sizes, interpret=False)[wanted]

    for kernel, fields in FIELDS.items():
        timed = {}
        for candidate in CANDIDATES:
            tried = dataclasses.replace(tiles, **dict(zip(fields, candidate, strict=True)))
            try:
                timed[candidate] = milliseconds(alone(kernel, tried), *inputs, *kept)
            except jax.errors.JaxRuntimeError as error:
                print(f"{kernel}, {candidate}: {str(error)[:100]}")
        rows = [[*map(str, each), f"{timed[each]:.3f}"] for each in sorted(timed, key=timed.__getitem__)[:5]]
        print(f"\n{kernel}, now {[getattr(tiles, field) for field in fields]}\n{table([[*fields, 'ms'], *rows])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scale", choices=list(TARGETS))
    parser.add_argument("--tiles", action="store_true", help="try other tiles too, which takes a few minutes")
    arguments = parser.parse_args()
    if (target := triton_target()) is None:
        sys.exit("JAX finds no GPU here. Run `make setup GPU=1` on a machine that has one.")

    model = run_of(arguments.scale).model
    rows, tiles = (TOKENS // model.context, model.context), tiles_for(target, model.context, 2 * model.head_size)
    heads = [
        jax.random.normal(jax.random.key(seed), (*rows, count, model.head_size), jnp.bfloat16)
        for seed, count in enumerate((model.heads, model.local_kv_heads, model.local_kv_heads))
    ]
    first_key = jnp.broadcast_to(jnp.maximum(0, jnp.arange(model.context) - model.window + 1), rows)

    def by_triton(*heads: jax.Array) -> jax.Array:
        return flash._flash(*heads, first_key, tiles, False)

    def by_cudnn(*heads: jax.Array) -> jax.Array:
        window = model.window - 1, 0
        return jax.nn.dot_product_attention(*heads, is_causal=True, local_window_size=window, implementation="cudnn")

    ours, peers = (milliseconds(with_gradients(attend), *heads) for attend in (by_triton, by_cudnn))
    print(
        f"{jax.devices()[0].device_kind}, heads of {model.head_size}, forward and backward over {TOKENS:,} tokens: "
        f"Triton {ours:.3f} ms, cuDNN {peers:.3f} ms, a ratio of {ours / peers:.2f}."
    )
    if arguments.tiles:
        try_tiles(tiles, *heads, first_key)


if __name__ == "__main__":
    main()
