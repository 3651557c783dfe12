"""The feed of pretraining and midtraining: packed text from a run's mixtures, and its held-out sets."""

from __future__ import annotations

from contextlib import AbstractContextManager

from upath import UPath

from marin import Context
from marin.data.mixing.dataset import open_training_data
from marin.data.stored.token_cache import read_token_documents
from marin.model.network import Network
from marin.train.config import TrainConfig, sequences_of, shuffle_seed
from marin.train.core.lanes import meanwhile, on_host, scoring_lanes
from marin.train.core.scoring import TOKENS_PER_DEVICE, Windows, total_nats
from marin.train.core.trainer import BatchSource, Feed, Figures, batches_of


class TextFeed(Feed):
    def __init__(self, config: TrainConfig, ctx: Context, saved: UPath | None) -> None:
        self._config = config
        self._held_out = {
            name: Windows.of(read_token_documents(documents), config.model.context).sample(config.eval_tokens)
            for name, documents in config.eval_sets.items()
        }
        phases = [(leg.sequence, leg.mixture, leg.context) for leg in config.legs]
        seed = shuffle_seed(config.seed, config.phase)
        self._dataset = open_training_data(phases=phases, seed=seed, share=config.data_share)

    def batches(self, stage: TrainConfig, first_step: int) -> AbstractContextManager[BatchSource]:
        return batches_of(self._dataset, stage.batch, sequences_of(self._config.legs, first_step).start)

    def compile_ahead(self, model: Network) -> None:
        if scoring_lanes(model.shape):
            windows = next(iter(self._held_out.values())).sample(TOKENS_PER_DEVICE * 2)
            meanwhile(total_nats, on_host(model), windows, self._config.eval_tokens)

    def evaluate(self, model: Network) -> tuple[Figures, Figures]:
        tokens = self._config.eval_tokens
        return {name: total_nats(model, each, tokens) / each.targets for name, each in self._held_out.items()}, {}
