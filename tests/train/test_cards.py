import pytest

from marin import MarinError
from marin.train import Operation
from marin.train.cards import CARDS, card_named


@pytest.mark.parametrize(
    ("typed", "name", "gigabytes"),
    [
        ("A100", "A100", 80),
        ("a100-80gb", "A100", 80),
        ("A100 40 GB", "A100 40GB", 40),
        ("A100-40G", "A100 40GB", 40),
        ("NVIDIA A100-SXM4-40GB", "A100 40GB", 40),
        ("NVIDIA H100 80GB HBM3", "H100", 80),
        (" h 200 ", "H200", 141),
        ("b200", "B200", 180),
        ("gb200", "GB200", 197),
        ("l40s", "L40S", 48),
        ("rtx4090", "RTX 4090", 24),
        ("4090", "RTX 4090", 24),
        ("NVIDIA GeForce RTX 5090", "RTX 5090", 32),
        ("48GB,362TFLOPS", "48GB,362TFLOPS", 48),
        ("48 gb 362.5 TFLOP/s", "48GB,362.5TFLOPS", 48),
        ("16,90", "16GB,90TFLOPS", 16),
    ],
)
def test_a_card_is_known_however_it_is_spelt(typed, name, gigabytes):
    card = card_named(typed)
    assert (card.name, card.memory_bytes) == (name, gigabytes * 1e9)
    assert card_named(card.name) == card
    assert Operation(card=typed).card == name


@pytest.mark.parametrize("typed", ["", "V100", "H100 PCIe", "H100 40GB", "48GB", "48", "0GB,100TFLOPS", "48GB,0", None])
def test_another_card_is_refused_with_the_way_to_give_one(typed):
    with pytest.raises(MarinError, match="dense bfloat16 peak"):
        Operation(card=typed)


def test_every_card_leaves_cuda_its_memory():
    for card in [*CARDS.values(), card_named("8GB,50TFLOPS"), card_named("288GB,2500TFLOPS")]:
        assert card.memory_bytes - card.usable_bytes >= 4e9
    assert round(CARDS["GB200"].usable_bytes / 1e9) == 148
