"""The five sizes of the hero experiment. They share one graph and one code path, and differ only in what is here.

The shapes of `full` are the Marin team's. The smaller scales shrink their constants and keep their structure.
"""

import contextlib
import dataclasses
import math
import sys
from dataclasses import dataclass
from pathlib import Path

from marin import MarinError, Resources
from marin.data import DataSpec, default_data, load_data_file
from marin.model import Kernels
from marin.scaling import Design, Size
from marin.train import Checkpoints, Operation

DATA_FILES = Path(__file__).parent / "data"

# The share of its cards' peak that each scale's hero is expected to reach, and that a plan's days assume.
# These are estimates from the compiled program (benchmarks/gpu_roofline.py), and not measurements.
UTILISATION = {"gpu": 0.23, "node": 0.21, "full": 0.22}


@dataclass(frozen=True)
class Scale:
    about: str
    design: Design
    vocab_size: int  # of the tokenizer that is trained, unless the data file names one
    topics: int
    data_file: str | None = None  # in experiments/data; without one, the text of the installed packages
    megabytes: int = 0  # of that text

    def data(self) -> DataSpec:
        return load_data_file(DATA_FILES / self.data_file) if self.data_file else default_data(self.megabytes)


def cpus(count: int) -> Operation:
    return Operation(resources=Resources(cpu=count), checkpoints=Checkpoints(every_seconds=60))


def h100s(count: int) -> Operation:
    """The machines and the settings for `count` H100s, in nodes of up to eight."""
    nodes = math.ceil(count / 8)
    if count % nodes:
        raise MarinError(f"{count} GPUs do not fill {nodes} nodes evenly. Use up to 8, or a multiple of 8.")
    gpus = count // nodes
    return Operation(
        resources=Resources(cpu=2 * gpus, gpu=gpus, nodes=nodes, nodes_per_domain=1),
        kernels=Kernels.for_gpu(),
        microbatch_tokens=32_768,
        checkpoints=Checkpoints(every_seconds=900, keep_every=2000),
        watchdog_seconds=900,
    )


def gb200s(count: int) -> Operation:
    """The machines and the settings for `count` GB200s. An NVL72 rack trains on 16 of its 18 nodes of 4 GPUs."""
    if count % 64:
        raise MarinError(f"{count} GB200s are not whole racks. Use a multiple of 64.")
    return Operation(
        resources=Resources(cpu=64, gpu=4, accelerator="GB200", nodes=count // 4, nodes_per_domain=16),
        kernels=dataclasses.replace(Kernels.for_gpu(), capacity_factor=1.15),  # the Marin team's capacity
        microbatch_tokens=65_536,
        checkpoints=Checkpoints(every_seconds=3600, keep_every=6000),
        watchdog_seconds=900,
        card="GB200",
    )


SCALES = {
    "smoke": Scale(
        "the smallest run that uses every part, for tests",
        Design(
            rungs=(Size(8, batch=8), Size(12, batch=8), Size(16, batch=8), Size(20, batch=8)),
            hero=Size(32, batch=16, operation=cpus(2)),
            shape=dict(head_size=4, experts=4, experts_per_token=2, shared_experts=1, context=32, gate_rank=4),
            tokens_per_param=10,
            eval_tokens=2048,
            operation=cpus(1),
        ),
        vocab_size=512,
        topics=4,
        megabytes=1,
    ),
    "local": Scale(
        "a miniature for a laptop's CPU, not the 535B model. `--scale full --dry_run` shows the real plan",
        # Models this small keep to a law only once they are past the first stage of learning, in which each size gains
        # more than the one before. A short context, a small vocabulary and about 1,600 steps for each get them there.
        Design(
            rungs=(Size(24, batch=17), Size(32, batch=28), Size(40, batch=42), Size(48, batch=58)),
            hero=Size(88, batch=172, operation=cpus(2)),
            shape=dict(head_size=8, experts=16, experts_per_token=2, shared_experts=1, context=16, gate_rank=8),
            tokens_per_param=50,
            eval_tokens=16_384,
            operation=cpus(1),
        ),
        vocab_size=512,
        topics=8,
        megabytes=32,
    ),
    "gpu": Scale(
        "for one GPU",
        Design(
            rungs=(Size(128), Size(192), Size(256), Size(384)),
            hero=Size(1024),
            shape=dict(head_size=64, experts=32, experts_per_token=4, context=1024, gate_rank=32),
            tokens_per_param=100,
            operation=h100s(1),
        ),
        vocab_size=32_768,
        topics=16,
        data_file="gpu.yaml",
    ),
    "node": Scale(
        "for one node of eight GPUs",
        Design(
            rungs=(Size(256), Size(384), Size(512), Size(640)),
            hero=Size(1536),
            shape=dict(experts=64, context=2048),
            tokens_per_param=200,
            operation=h100s(8),
        ),
        vocab_size=65_536,
        topics=24,
        data_file="node.yaml",
    ),
    "full": Scale(
        "535B-A23B on 704 GPUs",
        Design(
            rungs=(
                Size(768, batch=1024, operation=gb200s(64)),
                Size(1024, batch=2048, operation=gb200s(128)),
                Size(1536, batch=6144, operation=gb200s(384)),
                Size(2048, batch=11_264),
            ),
            hero=Size(6144, batch=11_264, tokens=18.75e12),
            operation=gb200s(704),
        ),
        vocab_size=128_256,
        topics=40,
        data_file="full.yaml",
    ),
}


def scale_for(flops: float | None, gpus: int | None, days: float | None, operation: Operation | None = None) -> str:
    """The scale whose hero is nearest to a budget. Without a budget, the one that suits the GPUs.

    `operation` gives the card and the utilisation at which days become FLOPs: by default an H100 at 24.1%.
    """
    if gpus and days:
        flops = min(gpus * days * 24 * (operation or Operation()).flops_per_gpu_hour, sys.float_info.max)
    if flops is None:
        return "local" if gpus is None else "gpu" if gpus < 8 else "node"
    designs = {name: scale.design.changed(vocab_size=scale.vocab_size) for name, scale in SCALES.items()}
    nearest = sorted(designs, key=lambda name: abs(math.log(designs[name].hero_run.total_flops) - math.log(flops)))
    for name in nearest:
        # This scale's heads may be too wide to fit four narrower rungs under so small a hero.
        with contextlib.suppress(MarinError):
            designs[name].for_budget(flops)
            return name
    return nearest[0]


def on_machines(design: Design, machines: Operation) -> Design:
    """The design with every run on `machines`. A run whose batch is too small for all the GPUs uses fewer."""
    rungs = tuple(dataclasses.replace(size, operation=None) for size in design.rungs)
    return design.changed(rungs=rungs, hero=dataclasses.replace(design.hero, operation=None), operation=machines)
