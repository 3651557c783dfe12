"""The answers step's work: each model writes on after the prompts of each generative task."""

from __future__ import annotations

import collections
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from marin import Context, MarinError
from marin.basics.stored import read_stored
from marin.data.stored.arrays import write_array
from marin.data.stored.shards import STATS
from marin.data.tasks.step import Prompt, read_prompts
from marin.evaluate.answers.stored import SOLUTIONS, TEXTS_FILE, Texts, pair_name, write_lines
from marin.evaluate.config import AnswersConfig, Questions, Subject
from marin.evaluate.estimates import CHOICE, ROWS_FILE
from marin.evaluate.likelihood import Scorer
from marin.evaluate.subjects import encoder_of, loaded
from marin.generate.conversations import NO_TEMPLATE, Conversations
from marin.generate.requests import Completion, Request
from marin.generate.sampler import Sampler
from marin.generate.text_model import TextModel
from marin.train.config import SLOW_SECONDS
from marin.train.core.devices import join_ranks

ANSWERS_PER_PART = 4096  # the most that a retry writes again
# A prompt loses its start if it leaves the answer less than `max_tokens`, and less than this share of the context.
RESERVED_SHARE = 0.25
_FEWEST_SLOTS, _MOST_SLOTS, _CACHED_TOKENS = 8, 128, 4096  # on each device


@dataclass(frozen=True)
class _Question:
    """An item's prompt, as text and as the tokens that fit the context."""

    prompt: str
    ids: np.ndarray
    truncated: bool
    seed: tuple[int, ...]


def write_all(config: AnswersConfig, ctx: Context) -> None:
    counts = {
        name: read_stored(task.prompts.path / STATS)["items"] * task.writing.samples
        for name, task in config.tasks.items()
    }
    pairs = {pair_name(number, name): counts[name] for number in range(1, len(config.subjects) + 1) for name in counts}

    def is_done(pair: str) -> bool:
        return f"{pair}.{SOLUTIONS}" in ctx.parts

    with join_ranks(config.operation, ctx):
        for number, subject in enumerate(config.subjects, 1):
            if not (missing := [name for name in config.tasks if not is_done(pair_name(number, name))]):
                continue
            with loaded(subject, config.operation, ctx) as model:
                for name in missing:
                    done = sum(count for pair, count in pairs.items() if is_done(pair))
                    writer = _Writer(model, subject, config.tasks[name], pair_name(number, name), ctx)
                    writer.run(done, sum(pairs.values()))


def _slots(answers: int, length: int) -> int:
    """How many answers to write at once. Short ones leave room for more, in powers of two since each is compiled."""
    devices = jax.sharding.get_mesh().size
    fitting = max(_FEWEST_SLOTS, min(_MOST_SLOTS, _CACHED_TOKENS // length, answers // devices))
    return devices << (fitting.bit_length() - 1)


class _Writer:
    """Has one model answer one task. Every rank makes the same requests, and gets all the texts."""

    def __init__(self, model: TextModel, subject: Subject, task: Questions, pair: str, ctx: Context) -> None:
        self._model, self._subject, self._pair, self._ctx = model, subject, pair, ctx
        self._prompts, self._writing = task.prompts, task.writing
        self._chat = Conversations(model) if task.writing.chat else None
        self._template = self._chat.template if self._chat else None
        if self._chat and not self._template:
            ctx.warn(f"{subject.label}, on {task.prompts.label}: {NO_TEMPLATE}")

    def run(self, done: int, total: int) -> None:
        """`done` of the step's `total` answers were written before."""
        ctx, samples = self._ctx, self._writing.samples
        ctx.allow(SLOW_SECONDS)
        questions = list(self._questions())
        longest = max(len(question.ids) for question in questions) + self._writing.max_tokens
        length = min(self._subject.context, longest)
        sampler = self._model.sampler(_slots(len(questions) * samples, length), length)
        for part, some in enumerate(itertools.batched(questions, max(1, ANSWERS_PER_PART // samples))):
            if f"{self._pair}.{part}" not in ctx.parts:
                ctx.allow(SLOW_SECONDS)
                completions = [sampler.submit(self._request(each, n)) for each in some for n in range(samples)]
                self._finish(sampler, done, total)
                self._store(part, some, completions)
            done += len(some) * samples
        del sampler  # frees its cache
        self._score_solutions(lambda share: ctx.progress(done - 1 + share, total))

    def _finish(self, sampler: Sampler, done: float, total: int) -> None:
        """Progress counts tokens, or a long answer would look like a step that hangs."""
        share = 1 / self._writing.max_tokens
        while sampler.busy:
            for moved in sampler.step():
                done += 1 - share * (len(moved.ids) - 1) if moved.finish else share
            self._ctx.progress(round(done, 6), total)

    def _request(self, question: _Question, sample: int) -> Request:
        request = Request(
            question.ids.tolist(),
            max_tokens=min(self._writing.max_tokens, max(1, self._subject.context - len(question.ids))),
            temperature=self._writing.temperature,
            top_p=self._writing.top_p,
            top_k=self._writing.top_k,
            seed=(*question.seed, sample),
            stop=self._writing.stop,
        )
        return self._chat.for_one_turn(request) if self._chat else request

    def _store(self, part: int, questions: Sequence[_Question], completions: list[Completion]) -> None:
        rows = (
            Texts(
                prompt=question.prompt,
                chat=self._template is not None,
                truncated=question.truncated,
                texts=[each.text for each in own],
                finishes=[str(each.finish) for each in own],
            )
            for question, own in zip(questions, itertools.batched(completions, self._writing.samples), strict=True)
        )
        with self._ctx.part(f"{self._pair}.{part}") as folder:
            if self._ctx.rank == 0:
                write_lines(folder / TEXTS_FILE, rows)

    def _score_solutions(self, progress: Callable[[float], None]) -> None:
        """The likelihood of the right answers, which improves long before a small model writes one."""
        rows = np.zeros(0, CHOICE)
        if not self._writing.chat and all(prompt.continuations[0].strip() for prompt in read_prompts(self._prompts)):
            self._ctx.allow(SLOW_SECONDS)
            scorer = Scorer(self._model, encoder_of(self._subject), self._subject.context, progress)
            rows = scorer.choices(self._prompts)
        with self._ctx.part(f"{self._pair}.{SOLUTIONS}") as folder:
            if self._ctx.rank == 0:
                write_array(folder / ROWS_FILE, rows)

    def _questions(self) -> Iterator[_Question]:
        """An item's seed comes from its prompt and not from its place, so the files' order changes no answer."""
        context, system = self._subject.context, self._writing.system
        room = max(1, context - min(self._writing.max_tokens, max(1, int(RESERVED_SHARE * context))))
        repeats = collections.Counter[bytes]()
        for item, prompt in enumerate(read_prompts(self._prompts)):
            if self._chat:
                try:  # asked directly, a template writes a fixed date where a server's has today's
                    ids = (self._template or self._chat).prompt(_messages(prompt, system))
                except MarinError as error:
                    raise MarinError(f"{self._prompts.label}, item {item + 1}: {error}") from None
                text = self._model.tokenizer.decode(ids, skip_special_tokens=False)
            else:
                text, ids = prompt.shared, self._model.encode(prompt.shared)
            digest = hashlib.sha256(prompt.shared.encode()).digest()[:8]
            seed = self._writing.seed, int.from_bytes(digest[:4]), int.from_bytes(digest[4:]), repeats[digest]
            repeats[digest] += 1
            yield _Question(text, np.array(ids[-room:], np.int32), len(ids) > room, seed)


def _messages(prompt: Prompt, system: str | None) -> list[dict[str, str]]:
    turns = zip(itertools.cycle(("user", "assistant")), prompt.turns)
    return [{"role": role, "content": text} for role, text in ([("system", system)] if system else []) + list(turns)]
