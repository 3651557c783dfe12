"""The batches of `rl`: the model answers prompts, the reward judges the answers, and they are laid out as rows.

The prompts and the random numbers of an update follow from the seed and the update's number. So a run that resumes
writes the very answers that it would have written.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax.experimental import multihost_utils
from tokenizers import Tokenizer, models
from upath import UPath

from marin import Context, Input, MarinError
from marin.data.tokens.chat import load_chat_template
from marin.data.tokens.tokenizer import load_tokenizer, read_tokenizer
from marin.generate.requests import Completion, Request
from marin.generate.sampler import Sampler
from marin.generate.text_model import TextModel
from marin.model.network import Network
from marin.posttrain.examples import HELD_OUT, NOTHING_HELD_OUT, Example, read_examples
from marin.posttrain.reinforcement.judges import Judges, RewardError
from marin.posttrain.reinforcement.policy import advantages
from marin.posttrain.reinforcement.rewards import Match, Reward
from marin.posttrain.reinforcement.rollouts import ROLLOUTS_FILE, Rollout, rollout_lines
from marin.train.config import SLOW_SECONDS, TrainConfig, shuffle_seed
from marin.train.core.trainer import BatchSource, Feed, Figures
from marin.train.core.update import Batch, TrainState
from marin.train.tuning.objective import PADDING, on_devices
from marin.train.tuning.spec import DATA_FILE, NOT_HELD_OUT, TuneConfig, TuneSpec

FAILED_FILE = "failed_rollout.json"  # in the attempt's logs. Ranks after the first put their number before it
_KEEPING_UPDATES = 20  # about so many keep rollouts, at even intervals, and the first and the last always do
_KEPT_GROUPS, _KEPT_ANSWERS = 2, 8
_MOST_JUDGES = 16  # on each rank
_CHECKED_AT_ONCE = 4096  # records whose known answer is looked for
_MOST_QUOTED = 1000  # characters of a prompt, an answer or a record in an error
_NARROWEST = 64  # a batch's rows are this long, doubled as often as its longest rollout needs


@dataclass(frozen=True, kw_only=True)
class RolloutSettings:
    """What the feed needs to know of its step's method and lessons."""

    examples: Input
    reward: Reward
    reward_timeout: float
    group: int
    max_tokens: int
    longest: int  # the tokens of the longest prompt and its answer
    slots: Callable[[int], int]  # given the number of devices, how many rollouts each writes at once


class RolloutFeed(Feed):
    """Every rank writes all the rollouts together, on all devices. Each then judges its own share of them."""

    def __init__(self, config: TuneConfig, ctx: Context, saved: UPath | None, settings: RolloutSettings) -> None:
        self._config, self._ctx, self._settings = config, ctx, settings
        self._examples = read_examples(settings.examples)
        self._seed = shuffle_seed(config.seed, config.phase)
        self._length = min(settings.longest, config.model.context)
        self._tokenizer = load_tokenizer(config.tokenizer)
        self._sampler: Sampler | None = None
        self._kept = (saved / ROLLOUTS_FILE).read_bytes() if saved else b""
        self._figures: Figures = {}
        self._has_learned = saved is not None

        if not len(self._examples.held_out):
            ctx.warn(NOTHING_HELD_OUT)
        if isinstance(settings.reward, Match) and saved is None:
            self._require_known_answers(settings.reward)
        judges = min(max(1, int(config.operation.resources.cpu)), _MOST_JUDGES)
        self._judges = Judges(settings.reward, settings.reward_timeout, judges)

    def close(self) -> None:
        self._judges.close()

    @contextlib.contextmanager
    def batches(self, stage: TrainConfig, first_step: int) -> Iterator[BatchSource]:
        yield self._next_batch

    def figures(self) -> Figures:
        return self._figures

    def evaluate(self, model: Network) -> tuple[Figures, Figures]:
        """One answer to each of a batch's worth of held-out prompts, with the same random numbers every time."""
        is_held_out = len(self._examples.held_out) > 0
        split = self._examples.held_out if is_held_out else self._examples.train
        prompts = split.take(split.order(0, 0, min(len(split), self._config.batch)))
        answers = self._write(model, prompts, 0)
        rewards = self._judge(prompts, answers, "In an evaluation")
        loss = -statistics.fmean(logprob for answer in answers for logprob in answer.logprobs)
        return {HELD_OUT if is_held_out else NOT_HELD_OUT: loss}, _summary(answers, rewards)

    def files(self) -> dict[str, bytes]:
        data = {name: self._examples.stats[name] for name in ("format", "sources")}
        return {ROLLOUTS_FILE: self._kept, DATA_FILE: json.dumps(data).encode()}

    def _require_known_answers(self, reward: Match) -> None:
        """Look at every record that the run will draw. Mending one later would change the key, and lose the run."""
        train, drawn = self._examples.train, self._config.steps * self._config.batch // self._settings.group
        for indices in itertools.batched(np.unique(train.order(self._seed, 0, drawn)), _CHECKED_AT_ONCE):
            self._ctx.allow(SLOW_SECONDS)
            for prompt in train.take(indices):
                try:
                    reward.known_answers(prompt.record)
                except MarinError as error:
                    raise MarinError(f"{prompt.where}: {error}") from None

    def _next_batch(self, state: TrainState) -> Batch:
        step, group, train = int(state.step) + 1, self._settings.group, self._examples.train
        groups = self._config.batch // group
        asked = train.take(train.order(self._seed, (step - 1) * groups, step * groups))
        prompts = [prompt for prompt in asked for _ in range(group)]
        answers = self._write(state.model, prompts, step)
        rewards = self._judge(prompts, answers, f"For update {step:,}")
        gains = advantages(rewards.reshape(groups, group))
        self._figures = _summary(answers, rewards) | {"no_signal": float((~gains.any(axis=1)).mean())}
        self._keep(step, prompts, answers, rewards, gains.ravel())

        self._has_learned |= bool(gains.any())
        if step == self._config.steps and not self._has_learned:
            self._ctx.warn(
                "In every group, all answers had the same reward, so the reward taught the model nothing. "
                "Read the kept rollouts, and try easier prompts, a larger group or a reward with partial credit."
            )
        # Shapes are few, since each is compiled. A GPU's kernels take only whole blocks, as the run's context has.
        widest = self._config.model.context if self._config.operation.resources.gpu else self._length - 1
        return _laid_out(answers, gains.ravel(), widest)

    def _write(self, model: Network, prompts: Sequence[Example], step: int) -> list[Completion]:
        self._ctx.allow(SLOW_SECONDS)  # long answers take their time
        if self._sampler is None:
            mesh, markers = jax.sharding.get_mesh(), read_tokenizer(self._config.tokenizer)
            template = load_chat_template(self._config.tokenizer.path)
            assert template is not None  # `rl` has made the model ready to chat
            text = TextModel(model, mesh, self._tokenizer, markers.bos_id, markers.eos_id, end_ids=template.stop_ids)
            self._sampler = text.sampler(self._settings.slots(mesh.size) * mesh.size, self._length)
        requests = (
            Request(
                ids, max_tokens=min(self._settings.max_tokens, self._length - len(ids)), seed=(self._seed, step, row)
            )
            for row, ids in enumerate(prompt.ids[0].tolist() for prompt in prompts)
        )
        return _written(self._sampler, model, requests)

    def _judge(self, prompts: Sequence[Example], answers: Sequence[Completion], when: str) -> np.ndarray:
        rank, ranks = self._ctx.rank, self._ctx.world_size
        rows = range(rank, len(answers), ranks)
        rewards = np.zeros(math.ceil(len(answers) / ranks))
        # The reward's own limit comes first. The watchdog would only restart the step, and name no rollout.
        self._ctx.allow(SLOW_SECONDS + len(rewards) * self._settings.reward_timeout)
        try:
            rewards[: len(rows)] = self._judges.score([(prompts[row].record, answers[row].text) for row in rows])
        except RewardError as error:
            row = rows[error.index]
            raise MarinError(self._report(f"{when}, the reward {error}", prompts[row], answers[row])) from None
        if ranks > 1:
            # As integers, since JAX would round them to 32 bits.
            gathered = np.ascontiguousarray(multihost_utils.process_allgather(rewards.view(np.uint32)))
            rewards = gathered.view(np.float64).T.ravel()[: len(answers)]
        self._ctx.allow(SLOW_SECONDS)  # the update may compile
        return rewards

    def _report(self, problem: str, prompt: Example, answer: Completion) -> str:
        """Save the rollout for which the reward failed, and describe it."""
        shown = {"record": prompt.record, "prompt": self._spelled(prompt), "answer": answer.text}
        file = self._ctx.logs / (f"rank-{self._ctx.rank}-{FAILED_FILE}" if self._ctx.rank else FAILED_FILE)
        file.write_text(json.dumps({"problem": problem, "where": prompt.where, **shown}, indent=1))
        first, _, trace = problem.partition("\n")
        quoted = [f"  {name}: {_shortened(repr(value))}" for name, value in shown.items()]
        closing = f"The run's checkpoints stand, and the whole rollout is in {file}."
        return "\n".join([first, f"The rollout is of {prompt.where}:", *quoted, *trace.splitlines(), closing])

    def _keep(self, step: int, prompts: Sequence[Example], answers: Sequence[Completion], *scores: np.ndarray) -> None:
        steps, group = self._config.steps, self._settings.group
        if step in (1, steps) or step % math.ceil(steps / _KEEPING_UPDATES) == 0:
            self._kept += rollout_lines(
                Rollout(
                    step,
                    prompts[row].where,
                    self._spelled(prompts[row]),
                    answer.text,
                    len(answer.ids),
                    answer.finish == "end",
                    *(float(each[row]) for each in scores),
                )
                for row, answer in enumerate(answers[: _KEPT_GROUPS * group])
                if row % group < _KEPT_ANSWERS
            )

    def _spelled(self, prompt: Example) -> str:
        return self._tokenizer.decode(prompt.ids[0].tolist(), skip_special_tokens=False)


def _written(sampler: Sampler, model: Network, requests: Iterable[Request]) -> list[Completion]:
    sampler.use(model)
    answers = sampler.run(requests)
    sampler.release()  # the update needs the memory
    return answers


def _shortened(text: str) -> str:
    half = _MOST_QUOTED // 2
    return text if len(text) <= _MOST_QUOTED else f"{text[:half]} ... {text[-half:]}"


def _summary(answers: Sequence[Completion], rewards: np.ndarray) -> Figures:
    return {
        "reward": float(np.sum(rewards / len(rewards))),
        "length": statistics.fmean(len(answer.ids) for answer in answers),
        "cut_off": statistics.fmean(answer.finish != "end" for answer in answers),
        "entropy": statistics.fmean(entropy for answer in answers for entropy in answer.entropies),
    }


def _laid_out(answers: Sequence[Completion], gains: np.ndarray, widest: int) -> Batch:
    """A row for each rollout, on the devices."""
    longest = max(len(answer.request.prompt) + len(answer.ids) - 1 for answer in answers)
    shape = len(answers), 1 + min(widest, max(_NARROWEST, 1 << (longest - 1).bit_length()))
    tokens, segments = np.zeros(shape, np.int32), np.full(shape, PADDING, np.int32)
    trained, sampled = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
    for row, answer in enumerate(answers):
        start = len(answer.request.prompt)
        end = start + len(answer.ids)
        tokens[row, :start], tokens[row, start:end], segments[row, :end] = answer.request.prompt, answer.ids, 0
        trained[row, start:end], sampled[row, start:end] = 1, answer.tempered_logprobs
    advantage = trained * gains[:, None].astype(np.float32)
    return on_devices(dict(tokens=tokens, segments=segments, trained=trained, advantage=advantage, sampled=sampled))


def trial_batches(run: TuneSpec, slots_per_device: int, max_tokens: int) -> BatchSource:
    """For a rehearsal: the slowest batches that the run can have, in which every answer fills its row."""
    mesh, context, vocab_size = jax.sharding.get_mesh(), run.model.context, run.model.vocab_size
    dice, samplers = np.random.default_rng(0), list[Sampler]()

    def next_batch(state: TrainState) -> Batch:
        if not samplers:
            without_text, allowed = Tokenizer(models.BPE()), np.ones(vocab_size, bool)
            samplers.append(
                Sampler(state.model, mesh, without_text, (), allowed, slots_per_device * mesh.size, context)
            )
        prompts = dice.integers(vocab_size, size=(run.batch, context - max_tokens)).tolist()
        requests = (Request(ids, max_tokens=max_tokens, seed=row) for row, ids in enumerate(prompts))
        return _laid_out(_written(samplers[0], state.model, requests), dice.normal(size=run.batch), context)

    return next_batch
