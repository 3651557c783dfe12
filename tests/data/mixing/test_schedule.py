import numpy as np
import pytest

from marin.data.mixing.schedule import Interleaving, permute, shuffled_windows

HERO_SEQUENCES = 18_750_000_000_000 // 4096


def random_groups(seed, groups):
    rng = np.random.default_rng(seed)
    return [rng.lognormal(0, 2, rng.integers(1, 9)).tolist() for _ in range(groups)]


@pytest.mark.parametrize("start", [0, HERO_SEQUENCES - 1000, 2**47])
@pytest.mark.parametrize("seed", range(3))
def test_every_pool_gives_each_of_its_turns_once_and_in_order(seed, start):
    interleaving = Interleaving(random_groups(seed, 6))
    pools, ordinals = interleaving.locate(start + np.arange(5000))
    before, after = interleaving.counts(0, start), interleaving.counts(0, start + 5000)
    for pool in range(interleaving.pools):
        assert ordinals[pools == pool].tolist() == list(range(before[pool], after[pool]))


def test_two_hundred_cells_and_a_weight_of_a_millionth_are_exact_over_the_hero_run():
    groups = random_groups(0, 200)
    total = sum(map(sum, groups))
    groups = [[1e-6]] + [[weight / total * (1 - 1e-6) for weight in group] for group in groups]
    counts = Interleaving(groups).counts(0, HERO_SEQUENCES)
    assert counts.sum() == HERO_SEQUENCES
    assert np.abs(counts - np.concatenate(groups) * HERO_SEQUENCES).max() < 2
    assert counts[0] in (4577, 4578)


def test_even_one_batch_has_the_mixture():
    interleaving = Interleaving([[0.3, 0.2], [0.25], [0.125, 0.125]])
    for start in range(0, 640, 64):
        assert np.abs(interleaving.counts(start, start + 64) - [19.2, 12.8, 16, 8, 8]).max() < 2


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000, 4097])
def test_a_shuffle_is_a_permutation(size):
    shuffled = permute(np.arange(size), np.full(size, size), np.full(size, 7, np.uint64))
    assert sorted(shuffled.tolist()) == list(range(size))


def test_neighbours_land_all_over_a_pool_of_billions():
    shuffled = permute(np.arange(4000), np.full(4000, HERO_SEQUENCES), np.full(4000, 7, np.uint64)) / HERO_SEQUENCES
    assert np.histogram(shuffled, 10, (0, 1))[0].min() > 320
    assert abs(np.corrcoef(shuffled[:-1], shuffled[1:])[0, 1]) < 0.05


def test_a_share_repeats_the_same_windows_in_a_new_order_each_epoch():
    turns = shuffled_windows(np.arange(300), np.full(300, 1000), np.full(300, 7, np.uint64), share=0.1)
    first, second, third = turns.reshape(3, 100).tolist()
    assert len(set(first)) == 100
    assert set(first) == set(second) == set(third)
    assert first != second != third
    assert max(first) > 900
