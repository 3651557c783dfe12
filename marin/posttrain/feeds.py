"""The batches and the held-out evaluations of `sft` and `dpo`."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np

from marin import Context, Input
from marin.data.mixing.dataset import Arrays, EndlessRows
from marin.model.network import Network
from marin.posttrain.examples import HELD_OUT, NOTHING_HELD_OUT, TRAIN, Span, Split, read_examples
from marin.posttrain.objectives import answer_log_probs, pair_figures
from marin.posttrain.packing import laid_out, rows_of
from marin.posttrain.reference import read_reference
from marin.train.config import TrainConfig, shuffle_seed
from marin.train.core.trainer import BatchSource, Feed, Figures, batches_of
from marin.train.tuning.spec import DATA_FILE, NOT_HELD_OUT, TuneConfig


class _ExampleFeed(Feed):
    def __init__(self, examples: Input, config: TuneConfig, ctx: Context) -> None:
        read = read_examples(examples)
        self._train, self._stats, self._context = read.train, read.stats, config.model.context
        self._rows = rows_of(config.method.kind, read.train, self._context, shuffle_seed(config.seed, config.phase))
        self._is_held_out = len(read.held_out) > 0
        split, spans = read.held_out, read.held_out.sources
        if not self._is_held_out:
            ctx.warn(NOTHING_HELD_OUT)
            split, spans = read.train, [Span(NOT_HELD_OUT, 0, len(read.train), 1.0)]
        self._chosen = {span.name: _spread_over(span, split, config.eval_tokens) for span in spans}
        self._evaluated = split.take(np.concatenate([*self._chosen.values()]))

    def arrays(self, rows: Sequence[int]) -> Arrays:
        """The rows with these numbers, which count through the whole run."""
        raise NotImplementedError

    def batches(self, stage: TrainConfig, first_step: int) -> AbstractContextManager[BatchSource]:
        return batches_of(EndlessRows(self.arrays), stage.batch, (first_step - 1) * stage.batch)

    def files(self) -> dict[str, bytes]:
        return {DATA_FILE: json.dumps({name: self._stats[name] for name in ("format", "sources")}).encode()}

    def _by_source(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """A value for each evaluated example, split by its source."""
        ends = list(itertools.accumulate(map(len, self._chosen.values())))
        return dict(zip(self._chosen, np.split(values, ends[:-1]), strict=True))


class ChatFeed(_ExampleFeed):
    def arrays(self, rows: Sequence[int]) -> Arrays:
        held = self._rows.examples_in(rows)
        chats = ((chat.ids[0], chat.trained[0]) for chat in self._train.take([*itertools.chain(*held)]))
        return laid_out([[*itertools.islice(chats, len(row))] for row in held], self._context)

    def evaluate(self, model: Network) -> tuple[Figures, Figures]:
        nats = self._by_source(-answer_log_probs(model, self._evaluated))
        counts = self._by_source(np.array([chat.trained[0][1:].sum() for chat in self._evaluated]))
        return {name: float(nats[name].sum() / counts[name].sum()) for name in nats}, {}


class PreferenceFeed(_ExampleFeed):
    def __init__(self, examples: Input, reference: Input, config: TuneConfig, ctx: Context) -> None:
        super().__init__(examples, config, ctx)
        self._beta = config.method.beta  # type: ignore[attr-defined]
        self._reference = read_reference(reference, TRAIN)
        evaluated = read_reference(reference, HELD_OUT) if self._is_held_out else self._reference
        self._evaluated_reference = evaluated[np.concatenate([*self._chosen.values()])]

    def arrays(self, rows: Sequence[int]) -> Arrays:
        indices = [index for (index,) in self._rows.examples_in(rows)]
        sides = [[side] for pair in self._train.take(indices) for side in zip(pair.ids, pair.trained, strict=True)]
        batch = {name: each.reshape(len(rows), 2, -1) for name, each in laid_out(sides, self._context).items()}
        batch["reference"] = np.zeros_like(batch["trained"])
        batch["reference"][:, :, 0] = self._reference[indices]
        return batch

    def evaluate(self, model: Network) -> tuple[Figures, Figures]:
        each = pair_figures(answer_log_probs(model, self._evaluated) - self._evaluated_reference, self._beta)
        losses = {name: float(values.mean()) for name, values in self._by_source(each.pop("loss")).items()}
        return losses, {name: float(values.mean()) for name, values in each.items()}


def _spread_over(span: Span, split: Split, tokens: int) -> np.ndarray:
    """The indices of as many of a source's examples as have about `tokens` tokens, evenly spread over it."""
    all_tokens = int(split.lengths[span.first : span.first + span.examples].sum())
    wanted = min(span.examples, math.ceil(span.examples * tokens / all_tokens))
    return span.first + np.arange(wanted) * span.examples // wanted
