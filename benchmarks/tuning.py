"""Time `sft` beside TRL's SFTTrainer, on the same model, chats and cores.

    python benchmarks/tuning.py --peer torch-env/bin/python [SETUP ...] [--model NAME] [--updates 4]

The peer's interpreter needs trl. docs/benchmarks.md gives the method.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import pydoc_data.topics
import random
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

from marin import run_steps
from marin.cli.common import print_table
from marin.executor.backends.ray_setup import _EMBEDDED_ENVIRONMENT
from marin.model import Kernels
from marin.posttrain import Chats, sft
from marin.train import Operation, Tracking, open_model

CONTEXT, ROWS = 512, 2
UNPACKED = 5  # conversations in one of TRL's batches that hold about as many tokens as the packed rows
_PLAIN = {"bf16": False, "activation_checkpointing": False}
_PADDED = {"per_device_train_batch_size": UNPACKED}
# With a row at a time, TRL's attention is over one row and not over the whole flattened batch.
_PACKED = {"packing": True, "per_device_train_batch_size": 1, "gradient_accumulation_steps": ROWS}
MARIN = {"marin": "float32", "marin-bf16": "bfloat16"}
TRL = {
    "trl-defaults": _PADDED,
    "trl-padded": _PLAIN | _PADDED,
    "trl-packed": _PLAIN | _PACKED,
    "trl-packed-bf16": _PLAIN | _PACKED | {"bf16": True},
}

type Updates = list[dict[str, float]]  # each one's tokens without padding, its trained tokens, and when it ended


def write_chats(file: Path) -> None:
    """Passages of Python's manual as questions and answers. Lengths are log-normal, and answers twice as long."""
    words, rng = " ".join(pydoc_data.topics.topics.values()).split(), random.Random(0)

    def passage(median: int) -> str:
        start = rng.randrange(len(words) - 200)
        return " ".join(words[start : start + min(max(round(median * rng.lognormvariate(0, 0.6)), 3), 3 * median)])

    turns = [
        ({"role": "user", "content": passage(30)}, {"role": "assistant", "content": passage(60)}) for _ in range(400)
    ]
    file.write_text("".join(json.dumps({"prompt": [asked], "completion": [answer]}) + "\n" for asked, answer in turns))


def time_marin(setup: str, model: str, chats: Path, updates: int) -> Updates:
    """The real step, with its loader and its records. Evaluations are left out, since the peer makes none."""
    from marin.train.monitoring.monitor import Monitor
    from marin.train.tuning.spec import TuneSpec

    kernels = Kernels(compute_dtype=MARIN[setup], recompute="auto")  # in float32, the default for an open model
    operation = Operation(kernels=kernels, tracking=Tracking(mode="disabled"))
    settings: dict[str, Any] = dict(steps=updates, batch=ROWS, context=CONTEXT, lr=1e-5, eval_tokens=1)
    step = sft(setup, open_model("base", model), Chats(chats, held_out=1), operation=operation, **settings)
    timed, stepped = [], Monitor.stepped

    def clocked(monitor: Monitor) -> None:
        figures = monitor._run.metrics[-1].figures
        counts = {"tokens": figures["chat_tokens"], "trained": figures["trained_tokens"]}
        timed.append(counts | {"at": time.perf_counter(), "cpu": time.process_time()})
        stepped(monitor)

    with mock.patch.object(Monitor, "stepped", clocked), mock.patch.object(TuneSpec, "evaluation_steps", []):
        run_steps([step], prefix=chats.parent / "store", backend="inline")
    return timed


def time_trl(setup: str, model: str, chats: Path, updates: int, python: str) -> Updates:
    settings = TRL[setup] | {"max_steps": updates, "max_length": CONTEXT, "learning_rate": 1e-5}
    request = json.dumps({"model": model, "chats": str(chats), "settings": settings})
    printed = subprocess.check_output([python, Path(__file__).parent / "peers/with_trl.py", request])
    return json.loads(printed.splitlines()[-1])


def rates(updates: Updates) -> tuple[float, float, float]:
    """Useful and trained tokens a second, and useful tokens a second of CPU. The first update only warms up."""
    tokens, trained = (sum(each[name] for each in updates[1:]) for name in ("tokens", "trained"))
    seconds, cpu = (updates[-1][clock] - updates[0][clock] for clock in ("at", "cpu"))
    return tokens / seconds, trained / seconds, tokens / cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("setups", nargs="*", metavar="SETUP", help=f"by default all of {', '.join([*MARIN, *TRL])}")
    parser.add_argument("--peer", required=True, help="a Python that has trl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--updates", type=int, default=3, help="how many to time, after one that warms up")
    arguments, measured = parser.parse_args(), {}
    # Marin's workers have these settings of the allocator. They help PyTorch too, so both get them.
    os.environ.update({name: value for name, value in _EMBEDDED_ENVIRONMENT.items() if name.startswith("MALLOC")})
    with tempfile.TemporaryDirectory() as folder:
        write_chats(chats := Path(folder) / "chats.jsonl")
        for setup in arguments.setups or [*MARIN, *TRL]:
            given = setup, arguments.model, chats, arguments.updates + 1
            if setup in TRL:
                measured[setup] = rates(time_trl(*given, arguments.peer))
            else:  # in a process of its own, which gives its memory back
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    measured[setup] = rates(process.submit(time_marin, *given).result())
            print(f"{setup}: {measured[setup][0]:.0f} useful tokens/s", flush=True)
    rows = [[setup, *(f"{rate:.0f}" for rate in each)] for setup, each in measured.items()]
    print_table(["setup", "useful tokens/s", "trained tokens/s", "useful tokens/CPU s"], rows)
    for ours in MARIN.keys() & measured.keys():
        for theirs in (setup for setup in TRL if setup in measured):
            print(f"{ours} over {theirs}: {measured[ours][0] / measured[theirs][0]:.2f}")


if __name__ == "__main__":
    main()
