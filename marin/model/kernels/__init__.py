"""How the model is computed, as opposed to what it computes. None of this belongs in a run's key.

Each module beside this one has one entry point, which chooses between a plain kernel and its fast twins by a field of
`Kernels`. This module imports no JAX, so that declaring a run stays quick.
"""

import math
from dataclasses import dataclass

from marin.errors import MarinError

_CHOICES = {
    "compute_dtype": ("float32", "bfloat16"),
    "recompute": (False, True, "elementwise", "auto"),
    "attention": ("plain", "triton", "xla_flash", "gpu_fa4_cute"),
    "router": ("plain", "tensor_cores"),
    "experts": ("blocks", "grouped"),
    "exchange": ("gather", "fixed", "ragged"),
    "loss": ("plain", "fused", "whole"),
}


@dataclass(frozen=True, kw_only=True)
class Kernels:
    """The defaults suit a CPU, and `Kernels.for_gpu()` a GPU. docs/gpu.md describes each choice."""

    compute_dtype: str = "float32"  # weights, router scores and the loss are float32 regardless
    # What the backward pass computes again, to save memory: nothing (False), the cheap steps between matmuls
    # ("elementwise") or every block (True). "auto" is "elementwise" where the card has room for that, and else True.
    recompute: bool | str = False
    piece_tokens: int = 16_384  # a recomputed block takes whole sequences in pieces of at most this many tokens
    attention: str = "plain"
    router: str = "plain"
    experts: str = "blocks"
    exchange: str = "gather"  # how tokens meet the experts of other devices. The all-to-alls can drop assignments
    capacity_factor: float = 1.25  # an all-to-all's room, as a multiple of an even load
    loss: str = "plain"

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                listed = ", ".join(map(str, choices))
                raise MarinError(f"kernels.{name} is {getattr(self, name)!r}. Choose from {listed}.")
        if self.piece_tokens < 1:
            raise MarinError(f"kernels.piece_tokens is {self.piece_tokens!r}. Make it 1 or more.")
        if not 1 <= self.capacity_factor < math.inf:
            raise MarinError(f"kernels.capacity_factor is {self.capacity_factor!r}. Make it 1 or more.")

    @classmethod
    def for_gpu(cls) -> "Kernels":
        """bfloat16 and every fast kernel. On a CPU they run too, slowly, in an interpreter."""
        return cls(
            compute_dtype="bfloat16",
            recompute="auto",
            attention="triton",
            router="tensor_cores",
            experts="grouped",
            exchange="fixed",
            loss="fused",
        )


def recomputes_blocks(kernels: Kernels) -> bool:
    """Whether the forward pass keeps only each block's input."""
    return bool(kernels.recompute) and not isinstance(kernels.recompute, str)


def block_pieces(kernels: Kernels, sequences: int, context: int) -> int:
    """In how many equal pieces a block takes one device's sequences."""
    if not recomputes_blocks(kernels):
        return 1
    most = max(1, kernels.piece_tokens // context)
    return sequences // max(size for size in range(1, most + 1) if sequences % size == 0)
