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

from marin.basics.numeric import is_count
from marin.errors import MarinError
from marin.generate.cached import Cache, Span, Weights, room_for
from marin.generate.choosing import Dice, Rated, draw, rate
from marin.generate.drafts import Draft
from marin.generate.full_passes import all_logits, logits_at, on_devices, padded, row_width, rows_at_once
from marin.generate.requests import Alternatives, Completion, Request, Score
from marin.model.config import ModelConfig
from marin.model.network import Network
from marin.model.part_checks import check_decoding
from marin.model.stages import stages_of

_SLOTS_PER_DEVICE = 8

type Item = tuple[Sequence[int], Sequence[Sequence[int]]]  # a prefix, and the continuations to score after it


class Sampler:
    """Writes up to `slots` sequences at once, of up to `length` tokens with their prompts.

    One thread may call it. In a gang every rank makes the same calls, and gets all the results. A request always meets
    programs of the same shapes, so it gets the same bits whatever else is being written.
    """

    def __init__(
        self,
        network: Network | Weights,
        mesh: Mesh,
        tokenizer: Tokenizer,
        end_ids: Collection[int],
        allowed: NDArray[np.bool_],
        slots: int | None = None,
        length: int | None = None,
        cached: bool = True,
    ) -> None:
        if slots is not None and not is_count(slots):
            raise MarinError(f"slots is {slots!r}. Make it a whole number above 0.")
        weights = network if isinstance(network, Weights) else Weights(network)
        shape = weights.network.shape
        self.context: int = shape.context
        self._room = room_for(shape, math.ceil(slots / mesh.size) if slots else _SLOTS_PER_DEVICE, length)
        self.slots = self._room.slots * mesh.size
        self._weights: Weights | None = weights
        self._mesh, self._tokenizer, self._end_ids, self._allowed = mesh, tokenizer, end_ids, allowed
        stages = stages_of(shape, weights.network.kernels) if cached else None
        self._cache = stages and Cache(stages, self._room, mesh.size)
        if self._cache and isinstance(shape, ModelConfig) and shape.own_parts:
            with jax.set_mesh(None):
                check_decoding(shape, self._room)
        self._queue = deque[Draft]()
        self._seated: dict[int, Draft] = {}  # by slot

    @property
    def has_cache(self) -> bool:
        """False without `cached`, or if an own part has no `decode`. Each token then takes a full pass."""
        return self._cache is not None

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
        self._require_room(len(prompt) + request.max_tokens - 1)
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
            cached = {slot: draft for slot, draft in self._seated.items() if self._is_cached(len(draft.ids))}
            self._write_by_full_passes([draft for slot, draft in self._seated.items() if slot not in cached])
            if self._cache and cached:
                self._draw(self._cache.next_logits(self._given, {slot: d.ids for slot, d in cached.items()}), cached)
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
        self._weights = Weights(network)

    def release(self) -> None:
        """Free the devices of the cache and of the sampler's weights, until `use` gives it others."""
        self._require_idle()
        self._weights = None
        if self._cache:
            self._cache.free()

    def score(self, items: Iterable[Item]) -> Iterator[list[Score]]:
        """For each prefix, how likely each of its continuations is. A prefix that is too long loses its start."""
        scores, counts = deque[Score](), deque[int]()
        for seated in self._rounds(items, counts):
            self._require_idle()
            with jax.set_mesh(self._mesh):
                if self._cache:
                    self._cache.read(self._given, {slot: each.ids[: each.start] for slot, each in seated.items()})
                ratings = self._rate(seated, 0)
            scores += (Score(float(each.logprob.sum(dtype=float)), bool(each.is_likeliest.all())) for each in ratings)
            while counts and counts[0] <= len(scores):
                yield [scores.popleft() for _ in range(counts.popleft())]

    def _rounds(self, items: Iterable[Item], counts: deque[int]) -> Iterator[dict[int, Span]]:
        """The continuations by slot, a cacheful at a time. Each item adds its number of them to `counts`."""
        seated, slot, on_a_device = dict[int, Span](), 0, self._room.slots
        for prefix, continuations in items:
            counts.append(len(continuations))
            if slot % on_a_device + len(continuations) > on_a_device:  # only slots of one device can share a prefix
                slot += -slot % on_a_device
            for continuation in continuations:
                if slot == self.slots:
                    yield seated
                    seated, slot = {}, 0
                seated[slot] = self._span(prefix, continuation)
                slot += 1
        yield seated

    def _span(self, prefix: Sequence[int], continuation: Sequence[int]) -> Span:
        if not (len(prefix) and 0 < len(continuation) <= self.context):
            raise MarinError(
                f"{len(continuation):,} tokens cannot be scored after {len(prefix):,}. "
                f"Give 1 to {self.context:,} after at least one."
            )
        ids = checked_ids([*prefix, *continuation], len(self._allowed))[-self.context - 1 :]
        self._require_room(len(ids) - 1)
        return Span(ids, len(ids) - len(continuation) - 1)

    @property
    def _given(self) -> Weights:
        if self._weights is None:
            raise MarinError("The sampler has released its weights. Call `use` first.")
        return self._weights

    def _is_cached(self, length: int) -> bool:
        """Beyond the context a sequence's window slides, which changes all that the cache holds of it."""
        return self.has_cache and length <= self.context

    def _require_idle(self) -> None:
        if self.busy:
            raise MarinError("The sampler is still writing. Finish or cancel its requests first.")

    def _require_room(self, length: int) -> None:
        if min(length, self.context) > self._room.length:
            raise MarinError(
                f"A sequence may reach {length:,} tokens, and the cache holds {self._room.length:,}. Shorten it."
            )

    def _seat(self) -> None:
        """Give free slots to waiting requests, and read their prompts up to the last token, which the step reads."""
        free = (slot for slot in range(self.slots) if self._queue and slot not in self._seated)
        new = {slot: self._queue.popleft() for slot in free}
        self._seated |= new
        rated = {slot: draft for slot, draft in new.items() if draft.request.prompt_logprobs and len(draft.ids) > 1}
        alternatives = max((draft.request.top_logprobs for draft in rated.values()), default=0)
        ratings = self._rate({slot: Span(draft.ids, 0) for slot, draft in rated.items()}, alternatives)
        for draft, rating in zip(rated.values(), ratings, strict=True):
            draft.completion.prompt_logprobs = rating.logprob.tolist()
            draft.completion.prompt_top = [_listed(rating, row, draft.request) for row in range(len(rating.token))]
        unread = {}
        for slot, draft in new.items():
            if not draft.request.max_tokens:
                draft.completion.finish = "length"
            elif slot not in rated and self._is_cached(len(draft.ids)):
                unread[slot] = draft.ids[:-1]
        if self._cache and unread:
            self._cache.read(self._given, unread)

    def _free_slots(self) -> None:
        self._seated = {slot: draft for slot, draft in self._seated.items() if not draft.completion.finish}

    def _rate(self, spans: dict[int, Span], alternatives: int) -> list[Rated]:
        if not spans:
            return []
        if self._cache:
            ratings = self._cache.rate(self._given, spans, alternatives)
        else:
            ratings = [self._rate_by_a_full_pass(span, alternatives) for span in spans.values()]
        for rating in ratings:
            _require_finite(rating.logprob)
        return ratings

    def _rate_by_a_full_pass(self, span: Span, alternatives: int) -> Rated:
        ids, shape = span.ids, (self._mesh.size, row_width(len(span.ids) - 1, self.context))
        tokens, targets = on_devices((padded([ids[:-1]], *shape), padded([ids[1:]], *shape)))
        rated = jax.device_get(rate(all_logits(self._given.network, tokens), targets, np.int32(alternatives)))
        return Rated(*(each[0, span.start : len(ids) - 1] for each in rated))

    def _write_by_full_passes(self, drafts: list[Draft]) -> None:
        by_width = defaultdict(list)
        for draft in drafts:
            by_width[row_width(draft.final_length, self.context)].append(draft)
        for width, alike in by_width.items():
            rows = rows_at_once(width, self.slots)
            for group in itertools.batched(alike, rows):
                windows = [draft.ids[-width:] for draft in group]
                last = padded([[len(window) - 1] for window in windows], rows, 1)[:, 0]
                logits = logits_at(self._given.network, *on_devices((padded(windows, rows, width), last)))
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
        _require_finite(rated.logprob[list(drafts)])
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


def _require_finite(logprobs: NDArray[np.float32]) -> None:
    if not np.isfinite(logprobs).all():
        raise MarinError("The model's logits are not finite, so its weights are damaged or its run diverged.")


def _listed(rated: Rated, row: int, request: Request) -> Alternatives:
    if not (count := request.top_logprobs):
        return []
    return list(zip(rated.top_ids[row, :count].tolist(), rated.top_logprobs[row, :count].tolist(), strict=True))
