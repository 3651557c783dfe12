"""The GPUs for which Marin can estimate time and memory, and compile without having one.

The figures are from NVIDIA's data sheets, for the SXM form where a card has several.
"""

import dataclasses
import re
from dataclasses import dataclass

from marin.errors import MarinError


@dataclass(frozen=True)
class Card:
    name: str  # `card_named` gives this card for it
    memory_bytes: float
    peak_flops: float  # dense bfloat16 with float32 sums, a second
    usable: float  # the share of the memory that JAX may take. CUDA and NCCL need the rest, which is 4 GB or more
    compute_capability: tuple[int, int]
    multiprocessors: int
    shared_memory_bytes: int  # the most that one block of a kernel may ask for
    memory_bandwidth: float  # bytes a second
    nvlink: bool

    @property
    def usable_bytes(self) -> float:
        return self.usable * self.memory_bytes


CARDS = {
    card.name: card
    for card in (
        Card("A100", 80e9, 312e12, 0.92, (8, 0), 108, 166_912, 2039e9, nvlink=True),
        Card("A100 40GB", 40e9, 312e12, 0.88, (8, 0), 108, 166_912, 1555e9, nvlink=True),
        Card("H100", 80e9, 989e12, 0.92, (9, 0), 132, 232_448, 3352e9, nvlink=True),
        Card("H200", 141e9, 989e12, 0.92, (9, 0), 132, 232_448, 4800e9, nvlink=True),
        Card("B200", 180e9, 2250e12, 0.90, (10, 0), 148, 232_448, 7700e9, nvlink=True),
        # A rack's collectives take far more memory than a node's: at 0.83 the Marin team had under 3 GiB to spare.
        Card("GB200", 197e9, 2500e12, 0.75, (10, 0), 152, 232_448, 7928e9, nvlink=True),
        Card("L40S", 48e9, 362e12, 0.88, (8, 9), 142, 101_376, 864e9, nvlink=False),
        Card("RTX 4090", 24e9, 165e12, 0.83, (8, 9), 128, 101_376, 1008e9, nvlink=False),
        Card("RTX 5090", 32e9, 209e12, 0.86, (12, 0), 170, 101_376, 1792e9, nvlink=False),
    )
}

_RESERVED_BYTES = 4e9  # what CUDA and NCCL keep on a card that is not in the table
_MEMORY_AND_PEAK = re.compile(r"(\d+\.?\d*)(?:gb?[,:;/@x+]?|[,:;/@x])(\d+\.?\d*)(?:t|tf|tflops?|tflop/s)?")
# Words of the driver's and the shops' names for a card that do not tell one card of the table from another.
_FILLER = re.compile(r"nvidia|geforce|rtx|sxm[45]?|hbm[23]e?|[-_]")


def card_named(text: str) -> Card:
    """The card of a name, as "h100" or "A100 40GB", or of a memory and a peak, as "48GB,362TFLOPS".

    Case and spaces do not matter. A card of the second kind is compiled for as an H100 with that memory.
    """
    typed = "".join(str(text).lower().split())
    if figures := _MEMORY_AND_PEAK.fullmatch(typed):
        return _described(gigabytes=float(figures[1]), teraflops=float(figures[2]))
    for card in CARDS.values():
        if _FILLER.sub("", typed) in _spellings(card):
            return card
    raise MarinError(
        f"There is no card {text!r}. Choose from {', '.join(CARDS)}, "
        "or give a card's memory and its dense bfloat16 peak, as '48GB,362TFLOPS'."
    )


def _spellings(card: Card) -> set[str]:
    """A card's model with its memory, as a100, a10080, a10080g and a10080gb. Only one A100 goes without it."""
    name = _FILLER.sub("", card.name.lower().replace(" ", ""))
    gigabytes = f"{card.memory_bytes / 1e9:.0f}"
    model = name.removesuffix(f"{gigabytes}gb")
    return {name, *(f"{model}{gigabytes}{unit}" for unit in ("", "g", "gb"))}


def _described(gigabytes: float, teraflops: float) -> Card:
    name, like = f"{gigabytes:g}GB,{teraflops:g}TFLOPS", CARDS["H100"]
    if not (6 <= gigabytes <= 10_000 and 1 <= teraflops <= 100_000):
        raise MarinError(
            f"The card {name} is not one to train on. Give its memory in GB, from 6 to 10,000, "
            "then its dense bfloat16 peak in TFLOP/s, from 1 to 100,000."
        )
    memory = gigabytes * 1e9
    usable = min(like.usable, round(1 - _RESERVED_BYTES / memory, 2))
    return dataclasses.replace(like, name=name, memory_bytes=memory, peak_flops=teraflops * 1e12, usable=usable)
