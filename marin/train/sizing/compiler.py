"""Compiles one of a run's programs with XLA's GPU compiler, which needs the CUDA packages but no card or driver.

This is a program of its own, since XLA reads its flags only once and JAX must be told that it runs on the card. It
reads a pickled request from standard input, and prints the compiler's figures as JSON. `answers.py` starts it.
"""

from __future__ import annotations

import json
import os
import pickle
import sys
from pathlib import Path
from typing import Any

from jax.errors import JaxRuntimeError
from jax.experimental import topologies

from marin.errors import MarinError
from marin.model.sharding import build_mesh
from marin.overrides.jax import pretend_to_run_on
from marin.train.cards import Card, card_named
from marin.train.config import Operation, RunSpec
from marin.train.core.devices import gpu_environment
from marin.train.sizing.programs import lower

# These skip the optimisation of each kernel's machine code, which takes half of the time and moves no buffer.
_QUICKER = "--xla_gpu_disable_gpuasm_optimizations=true --xla_backend_optimization_level=0"


def compile_program(program: str, run: RunSpec, text_file: Path | None) -> dict[str, int]:
    """The bytes that the program needs on one device and, for that device, on its host."""
    operation, card = run.operation, card_named(run.operation.card)
    os.environ["XLA_FLAGS"] = f"{_QUICKER} {gpu_environment(operation)['XLA_FLAGS']}"
    devices = _absent_devices(operation, card)
    mesh = build_mesh(run.model, operation.domains, devices)
    pretend_to_run_on(devices[0].device_kind, "{}.{}".format(*card.compute_capability))
    compiled = lower(program, run, mesh).compile()
    if text_file:
        text_file.write_text(compiled.as_text() or "")
    return {"device": peak_bytes(compiled), "host": peak_bytes(compiled, "host_")}


def peak_bytes(compiled: Any, place: str = "") -> int:
    """The most that a compiled program holds on one device or, with `place` "host_", in its host's memory."""
    sizes = compiled.memory_analysis()
    given, working, returned, reused = (
        getattr(sizes, f"{place}{kind}_size_in_bytes") for kind in ("argument", "temp", "output", "alias")
    )
    return given + working + returned - reused


def _absent_devices(operation: Operation, card: Card) -> list[Any]:
    """The operation's GPUs, as devices that can be compiled for but not run on."""
    major, minor = card.compute_capability
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    name = f"NVIDIA {card.name}"
    # The limits that are written out are the same on every card since the A100. The clock only guides fusion.
    description = f"""
        platform_name: "CUDA"
        device_description_str: "{name}"
        dnn_version_info {{ major: 9 minor: 29 }}
        gpu_device_info {{
          name: "{name}"
          cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
          device_memory_size: {card.memory_bytes:.0f}
          memory_bandwidth: {card.memory_bandwidth:.0f}
          core_count: {card.multiprocessors}
          shared_memory_per_block_optin: {card.shared_memory_bytes}
          shared_memory_per_core: {card.shared_memory_bytes + 1024}
          device_interconnect_info {{ active_links: {18 if card.nvlink else 0} }}
          shared_memory_per_block: 49152 l2_cache_size: 52428800 clock_rate_ghz: 1.98 fpus_per_core: 128
          threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
          thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
          registers_per_core_limit: 65536 registers_per_block_limit: 65536 collective_memory_granularity: 2097152
          driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
          dnn_version: "9.29.0" cub_version: "3.1.2"
        }}"""
    nodes = operation.resources.nodes
    layout = f"{operation.domains}x{nodes // operation.domains}x{operation.devices // nodes}"
    return topologies.get_topology_desc("", "cuda", target_config=description, topology=layout).devices


def main() -> None:
    with os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)  # whatever a library prints is no reply
        try:
            reply: dict[str, Any] = compile_program(*pickle.load(sys.stdin.buffer))
        except MarinError as error:
            reply = {"refusal": str(error)}
        except JaxRuntimeError as error:  # such as a tile that is too large for the card
            reply = {"refusal": str(error).partition("\n")[0]}
        json.dump(reply, replies)


if __name__ == "__main__":
    main()
