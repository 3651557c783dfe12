"""The sampler: it continues many sequences at once, and takes new ones as others end."""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh
from numpy.typing import NDArray
from tokenizers import Tokenizer

from marin.errors import MarinError
from marin.generate.choosing import Dice, Rated, draw, rate
from marin.generate.drafts import Draft
from marin.generate.full_passes import all_logits, logits_at, on_devices, padded, row_width, rows_at_once
from marin.generate.requests import Alternatives, Completion, Request, Score
from marin.model.network import Network

_SLOTS_PER_DEVICE = 8

type Item = tuple[Sequence[int], Sequence[Sequence[int]]]  # a prefix, and the continuations to score after it


class Sampler:
    """Writes up to `slots` sequences at once, of up to `length` tokens with their prompts.

    One thread may call it. In a gang every rank makes the same calls, and gets all the results. A request always meets
    programs of the same shapes, so it gets the same bits whatever else is being written.
    """

    def __init__(
        self,
        network: Network,
        mesh: Mesh,
        tokenizer: Tokenizer,
        end_ids: Collection[int],
        allowed: NDArray[np.bool_],
        slots: int | None = None,
        length: int | None = None,
    ) -> None:
        self.slots = math.ceil(slots / mesh.size) * mesh.size if slots else _SLOTS_PER_DEVICE * mesh.size
        self.context: int = network.shape.context
        self._network, self._mesh, self._tokenizer = network, mesh, tokenizer
        self._end_ids, self._allowed = end_ids, allowed
        self._queue = deque[Draft]()
        self._seated: dict[int, Draft] = {}  # by slot

    @property
    def busy(self) -> bool:
        return bool(self._queue or self._seated)

    @property
    def waiting(self) -> int:
        """How many requests have no slot yet."""
        return len(self._queue)

    def submit(self, request: Request) -> Completion:
        """Queue a request. Later steps fill in the completion."""
        prompt = checked_ids(request.prompt, len(self._allowed))
        if request.prompt_logprobs and len(prompt) > self.context + 1:
            raise MarinError(
                f"The prompt has {len(prompt):,} tokens, and the model can score {self.context + 1:,}. Shorten it."
            )
        end_ids = self._end_ids if request.end_ids is None else request.end_ids
        self._queue.append(draft := Draft(Completion(request), prompt, self._tokenizer, end_ids))
        return draft.completion

    def cancel(self, completion: Completion) -> None:
        """Drop the rest of a request's work."""
        completion.finish = completion.finish or "cancelled"
        self._queue = deque(draft for draft in self._queue if not draft.completion.finish)
        self._free_slots()

    def step(self) -> list[Completion]:
        """Seat the requests that there is room for, and write a token of each. Gives the completions that moved."""
        with jax.set_mesh(self._mesh):
            self._seat()
            moved = [draft.completion for draft in self._seated.values()]
            self._free_slots()
            self._write_by_full_passes(list(self._seated.values()))
        self._free_slots()
        return moved

    def run(self, requests: Iterable[Request], progress: Callable[[int], None] | None = None) -> list[Completion]:
        """Complete all the requests. After each step, `progress` is told how many have finished."""
        completions, finished = [self.submit(request) for request in requests], 0
        while self.busy:
            finished += sum(completion.finish is not None for completion in self.step())
            if progress:
                progress(finished)
        return completions

    def use(self, network: Network) -> None:
        """Go on with other weights of the same shape. Nothing is compiled again."""
        self._require_idle()
        self._network = network

    def score(self, items: Iterable[Item]) -> Iterator[list[Score]]:
        """For each prefix, how likely each of its continuations is. A prefix that is too long loses its start."""
        self._require_idle()
        for prefix, continuations in items:
            wholes = [checked_ids([*prefix, *rest], len(self._allowed))[-self.context - 1 :] for rest in continuations]
            with jax.set_mesh(self._mesh):
                ratings = [self._rate_by_a_full_pass(whole, 0) for whole in wholes]
            yield [
                Score(float(rated.logprob[-len(rest) :].sum()), bool(rated.is_likeliest[-len(rest) :].all()))
                for rated, rest in zip(ratings, continuations, strict=True)
            ]

    def _require_idle(self) -> None:
        if self.busy:
            raise MarinError("The sampler is still writing. Finish or cancel its requests first.")

    def _seat(self) -> None:
        for slot in (slot for slot in range(self.slots) if self._queue and slot not in self._seated):
            draft = self._seated[slot] = self._queue.popleft()
            request, completion = draft.request, draft.completion
            if request.prompt_logprobs and len(draft.ids) > 1:
                rated = self._rate_by_a_full_pass(draft.ids, request.top_logprobs)
                completion.prompt_logprobs = rated.logprob.tolist()
                completion.prompt_top = [_listed(rated, row, request) for row in range(len(rated.token))]
            if not request.max_tokens:
                completion.finish = "length"

    def _free_slots(self) -> None:
        self._seated = {slot: draft for slot, draft in self._seated.items() if not draft.completion.finish}

    def _rate_by_a_full_pass(self, ids: list[int], alternatives: int) -> Rated:
        shape = self._mesh.size, row_width(len(ids) - 1, self.context)
        tokens, targets = on_devices((padded([ids[:-1]], *shape), padded([ids[1:]], *shape)))
        rated = jax.device_get(rate(all_logits(self._network, tokens), targets, np.int32(alternatives)))
        return Rated(*(each[0, : len(ids) - 1] for each in rated))

    def _write_by_full_passes(self, drafts: list[Draft]) -> None:
        by_width = defaultdict(list)
        for draft in drafts:
            by_width[row_width(draft.final_length, self.context)].append(draft)
        for width, alike in by_width.items():
            rows = rows_at_once(width, self.slots)
            for group in itertools.batched(alike, rows):
                windows = [draft.ids[-width:] for draft in group]
                last = padded([[len(window) - 1] for window in windows], rows, 1)[:, 0]
                logits = logits_at(self._network, *on_devices((padded(windows, rows, width), last)))
                self._draw(logits, dict(enumerate(group)))

    def _draw(self, logits: Array, drafts: dict[int, Draft]) -> None:
        """Add a token to each draft, from its row of the logits."""
        rows = len(logits)
        dice = Dice(*(np.full(rows, idle, np.float32) for idle in (0, 1, 0, 0)))
        for row, draft in drafts.items():
            if (request := draft.request).temperature:
                dice.temperature[row], dice.top_p[row] = request.temperature, request.top_p
                dice.top_k[row], dice.uniform[row] = min(request.top_k or 0, len(self._allowed)), draft.rng.random()
        alternatives = np.int32(max(draft.request.top_logprobs for draft in drafts.values()))
        rated, tempered, entropy = jax.device_get(draw(logits, self._allowed, on_devices(dice), alternatives))
        require_finite(rated.logprob[list(drafts)])
        for row, draft in drafts.items():
            completion = draft.completion
            completion.logprobs.append(float(rated.logprob[row]))
            completion.top.append(_listed(rated, row, draft.request))
            completion.tempered_logprobs.append(float(tempered[row]))
            completion.entropies.append(float(entropy[row]))
            draft.add(int(rated.token[row]))


def checked_ids(ids: Any, vocab_size: int) -> list[int]:
    given = np.asarray(ids)
    if given.ndim != 1 or not len(given):
        raise MarinError(f"The ids have shape {given.shape}. Give one sequence of at least one.")
    if given.dtype.kind not in "iu" or given.min() < 0 or given.max() >= vocab_size:
        raise MarinError(f"Ids are whole numbers from 0 to {vocab_size - 1}. `encode` makes them from text.")
    return given.tolist()


def require_finite(logprobs: NDArray[np.float32]) -> None:
    if not np.isfinite(logprobs).all():
        raise MarinError("The model's logits are not finite, so its weights are damaged or its run diverged.")


def _listed(rated: Rated, row: int, request: Request) -> Alternatives:
    if not (count := request.top_logprobs):
        return []
    return list(zip(rated.top_ids[row, :count].tolist(), rated.top_logprobs[row, :count].tolist(), strict=True))
