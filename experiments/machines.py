"""Moving a scale's runs onto the user's own GPUs: how many, which card, and the share of its peak to expect."""

import dataclasses
import os
import shutil
import subprocess
from dataclasses import dataclass

from scales import SCALES, UTILISATION, gb200s, h100s, on_machines

from marin import MarinError
from marin.model import Kernels
from marin.scaling import Design
from marin.train import Card, Operation, card_named

_WITHOUT_NVLINK = 0.5  # an assumption: the experts' all-to-all and the gradients then travel over PCIe
_UNKNOWN_TERAFLOPS = 100


@dataclass(frozen=True)
class Machines:
    """What the user has said of their hardware. A field that is None takes the scale's value."""

    scale: str
    gpus: int | None = None
    card: str | None = None
    utilisation: float | None = None
    racks: bool = False  # GB200 racks, unless `card` names another
    kernels: Kernels | None = None
    profile: bool = False

    def place(self, design: Design) -> Design:
        """The design with every run on these machines. A run whose batch is too small for all the GPUs uses fewer."""
        if self.gpus:
            return on_machines(design, self.operation(design.operation))
        *rungs, hero = (
            dataclasses.replace(size, operation=size.operation and self.operation(size.operation))
            for size in (*design.rungs, design.hero)
        )
        return design.changed(rungs=tuple(rungs), hero=hero, operation=self.operation(design.operation))

    def operation(self, usual: Operation) -> Operation:
        """What a run gets in place of the scale's own operation."""
        placed = self._on_cards(usual)
        return dataclasses.replace(placed, kernels=self.kernels or placed.kernels, profile=self.profile)

    def _on_cards(self, usual: Operation) -> Operation:
        if not (self.gpus or self.card or usual.resources.gpu):
            return usual
        count = self.gpus or usual.devices
        racks = card_named(self.card).name == "GB200" and count % 64 == 0 if self.card else self.racks
        as_it_is = count == usual.resources.total_gpus and racks == (usual.card == "GB200")
        tuned = usual if as_it_is else gb200s(count) if racks else h100s(count)
        card = card_named(self.card or tuned.card)
        resources = tuned.resources
        if card.name == "GB200" and not racks and count > 4:
            if count % 4 or count > 64:
                raise MarinError(f"{count} GB200s are neither whole nodes nor whole racks. Use a multiple of 4 or 64.")
            resources = dataclasses.replace(resources, gpu=4, nodes=count // 4, nodes_per_domain=count // 4)
        return dataclasses.replace(
            tuned,
            resources=resources,
            card=card.name,
            utilisation=self.utilisation or self._estimated_utilisation(card, count),
        )

    def _estimated_utilisation(self, card: Card, count: int) -> float:
        """The scale's estimate, lowered for a card that feeds its tensor cores more slowly. It is never raised."""
        scale = self.scale if self.scale in UTILISATION else "gpu"
        usual = card_named(SCALES[scale].design.operation.card)
        feeding = (card.memory_bandwidth / card.peak_flops) / (usual.memory_bandwidth / usual.peak_flops)
        linked = 1 if card.nvlink or count == 1 else _WITHOUT_NVLINK
        return round(UTILISATION[scale] * min(1, feeding) * linked, 3)


def card_here(gpus: int) -> tuple[str, str] | None:
    """The card to plan for and a sentence that says so, if this machine is to train and has that many GPUs."""
    if os.environ.get("RAY_ADDRESS") or not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout.splitlines()
        found = sorted((float(memory) * 2**20, name) for name, _, memory in (line.rpartition(",") for line in lines))
    except (subprocess.SubprocessError, OSError, ValueError):  # a driver that is broken, or that reports no memory
        return None
    if len(found) < gpus:
        return None
    memory, name = found[-gpus]  # the smallest of those that the run needs
    try:
        return card_named(name).name, f"Planning for this machine's {name}. To plan for another, give --card."
    except MarinError:
        card = f"{memory // 2**30:.0f}GB,{_UNKNOWN_TERAFLOPS}TFLOPS"
        return card, f"Marin does not know this machine's {name}, and plans for {card}. Give --card with its real peak."
