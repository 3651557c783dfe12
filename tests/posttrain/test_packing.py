import collections

import numpy as np
import pytest

from marin.posttrain import packing
from marin.posttrain.examples import Span, Split
from marin.posttrain.packing import PackedChats, laid_out, pack


def split_of(lengths, *spans):
    table = np.zeros((len(lengths), 4), np.int64)
    table[:, 3] = lengths
    return Split(table, list(spans) or [Span("chats", 0, len(lengths), 1.0)], [], in_memory=True)


@pytest.mark.parametrize("seed", range(5))
def test_every_conversation_is_packed_once_and_whole_with_little_padding(seed):
    lengths = np.random.default_rng(seed).lognormal(4.5, 0.8, 2000).clip(5, 512).astype(int)
    rows = pack(lengths.tolist(), 512)
    assert sorted(index for row in rows for index in row) == list(range(2000))
    assert max(lengths[row].sum() for row in rows) <= 512
    assert lengths.sum() / (512 * len(rows)) > 0.99


def test_a_first_token_and_padding_are_never_targets():
    batch = laid_out([[(np.array([5, 6]), np.ones(2, bool)), (np.array([7, 8]), np.ones(2, bool))]], 5)
    assert batch["tokens"].tolist() == [[5, 6, 7, 8, 0, 0]]
    assert batch["segments"].tolist() == [[0, 0, 1, 1, -1, -1]]
    assert batch["trained"].tolist() == [[0, 1, 0, 1, 0, 0]]


def test_rows_go_through_all_chats_before_any_comes_again_and_can_be_read_from_anywhere():
    split = split_of(np.random.default_rng(0).integers(5, 40, 100))
    rows = PackedChats(split, 64, seed=0).examples_in(range(200))
    drawn = [index for row in rows for index in row]
    assert sorted(drawn[:100]) == sorted(drawn[100:200]) == list(range(100))
    assert drawn[:100] != drawn[100:200]
    assert PackedChats(split, 64, seed=0).examples_in([150, 7]) == [rows[150], rows[7]]
    assert PackedChats(split, 64, seed=1).examples_in(range(200)) != rows


def test_weights_are_shares_of_conversations_whatever_their_lengths(monkeypatch):
    monkeypatch.setattr(packing, "BLOCK", 50)
    split = split_of([60] * 100 + [8] * 10, Span("long", 0, 100, 0.25), Span("short", 100, 10, 0.75))
    drawn = collections.Counter(i >= 100 for row in PackedChats(split, 64, 0).examples_in(range(1000)) for i in row)
    assert drawn[True] / drawn.total() == pytest.approx(0.75, abs=0.01)
