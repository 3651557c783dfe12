"""A run's training sequences, as a function of their index."""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from upath import UPath

from marin.data.mixing.apportion import Pool
from marin.data.mixing.mixture import Mixture
from marin.data.mixing.pools import PoolReader
from marin.data.mixing.schedule import MAX_SEQUENCES, Interleaving, shuffled_windows
from marin.data.stored.shards import read_json
from marin.errors import MarinError

_BLOCK = 8192  # sequences located at once: NumPy's cost for each call would outweigh a small batch's work

type Phase = tuple[int, Mixture, int]  # first sequence, mixture and context


@dataclass(frozen=True)
class _Phase:
    first: int
    context: int
    mixture: Mixture
    pools: list[Pool]
    interleaving: Interleaving
    shifts: np.ndarray  # from a pool's count in the interleaving to its count over the whole run
    keys: np.ndarray

    @functools.cached_property
    def reader(self) -> PoolReader:
        return PoolReader(self.mixture.sources, self.pools)


class Sequences:
    """The sequences of a run, over all its phases.

    Each phase lasts until the next one's first sequence, and the last one has no end. Every pool goes on from the token
    position that earlier phases left it at. With `share`, a run keeps only that part of each pool, and so repeats it as
    often as a run 1 / `share` times as long would repeat the whole.
    """

    def __init__(self, phases: Sequence[Phase], *, seed: int, share: float = 1.0) -> None:
        self._firsts = [phase[0] for phase in phases]
        if self._firsts[:1] != [0] or self._firsts != sorted(self._firsts):
            raise MarinError(f"Phases must start at sequence 0 and be in order, but they start at {self._firsts}.")
        if not share > 0:
            raise MarinError(f"A run's share of the data must be above 0, not {share}.")
        self._share = min(share, 1.0)
        self._phases: list[_Phase] = []
        used: dict[tuple[str, int], int] = {}
        for (first, mixture, length), end in zip(phases, [*self._firsts[1:], self._firsts[-1]], strict=True):
            plan = read_json(mixture.plan.path)
            pools = [(source, cell) for group in plan["groups"] for source, cell, _ in group]
            interleaving = Interleaving([[weight for *_, weight in group] for group in plan["groups"]])
            places = list(map(mixture.place_of, pools))
            shifts = np.array([-(-used.get(place, 0) // length) for place in places]) - interleaving.counts(0, first)
            keys = np.array([_key(seed, pool) for pool in pools], np.uint64)
            self._phases.append(_Phase(first, length, mixture, pools, interleaving, shifts, keys))
            for place, count in zip(places, interleaving.counts(first, end).tolist(), strict=True):
                used[place] = used.get(place, 0) + count * length
        self._bos_id, self._eos_id = plan["bos_id"], plan["eos_id"]
        self._block = functools.lru_cache(16)(self._locate_block)

    def read(self, indices: Sequence[int] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Tokens and document numbers (from 0 in each row), both int32[len(indices), context + 1]."""
        wanted = np.asarray(indices, np.int64)
        numbers = self._phase_numbers(wanted)
        contexts = {self._phases[number].context for number in set(numbers.tolist())}
        if len(contexts) != 1:
            raise MarinError("A batch needs at least one sequence, and all of one context length.")
        tokens = np.empty((len(wanted), contexts.pop() + 1), np.int32)
        for number in set(numbers.tolist()):
            rows = numbers == number
            tokens[rows] = self._phases[number].reader.read(*self._locate(number, wanted[rows]), tokens.shape[1])
        # EOS then BOS, since some tokenizers use one token for both.
        segments = np.zeros_like(tokens)
        np.cumsum((tokens[:, :-1] == self._eos_id) & (tokens[:, 1:] == self._bos_id), axis=1, out=segments[:, 1:])
        return tokens, segments

    def origin(self, index: int) -> tuple[Pool, list[tuple[UPath, int, int]]]:
        """A sequence's pool, and the token caches and ranges in them that it is made of."""
        (number,) = self._phase_numbers(np.array([index])).tolist()
        phase = self._phases[number]
        pool, start = self._locate(number, np.array([index]))[:, 0].tolist()
        return phase.pools[pool], phase.reader.ranges(pool, start, phase.context + 1)

    def _phase_numbers(self, indices: np.ndarray) -> np.ndarray:
        if len(indices) and not 0 <= indices.min() <= indices.max() < MAX_SEQUENCES:
            raise IndexError(f"Sequences are numbered from 0 to {MAX_SEQUENCES - 1}.")
        return np.searchsorted(self._firsts, indices, "right") - 1

    def _locate(self, number: int, indices: np.ndarray) -> np.ndarray:
        """Pools and token positions, as int64[2, len(indices)]."""
        blocks, places = np.divmod(indices - self._phases[number].first, _BLOCK)
        located = np.empty((2, len(indices)), np.int64)
        for block in set(blocks.tolist()):
            located[:, blocks == block] = self._block(number, block)[:, places[blocks == block]]
        return located

    def _locate_block(self, number: int, block: int) -> np.ndarray:
        phase = self._phases[number]
        pools, ordinals = phase.interleaving.locate(phase.first + block * _BLOCK + np.arange(_BLOCK))
        windows = -(-phase.reader.sizes[pools] // phase.context)
        chosen = shuffled_windows(ordinals + phase.shifts[pools], windows, phase.keys[pools], self._share)
        return np.stack([pools, chosen * phase.context])


def _key(seed: int, pool: Pool) -> int:
    """The seed of a pool's shuffle.

    It goes by the source's name, so adding or removing another source changes nothing.
    """
    return int.from_bytes(hashlib.sha256(f"{seed}/{pool[0]}/{pool[1]}".encode()).digest()[:8])
