import dataclasses
import shutil

import pytest

from marin.evaluate import read_scores
from marin.scaling import read_comparison
from tests.browser.serving import serving

pytestmark = pytest.mark.slow

ABLATION = {"script": "data_ablation.py"}


def test_it_compares_corpora_in_bits_per_byte_of_one_text_and_the_browser_shows_each(smoke, tmp_path, capsys):
    voyage = dataclasses.replace(smoke, prefix=tmp_path / "store")
    shutil.copytree(smoke.prefix, voyage.prefix)
    flags = ("--scale", "smoke", "--rungs", "2", "--seeds", "1", "--variants", "filtered,vocabulary")
    outcome = voyage.run_here(*flags, **ABLATION)
    assert all(name.startswith(("smoke/data_ablation/", "data/filtered/", "data/vocabulary/")) for name in outcome.ran)
    assert "data/vocabulary/code/curate" not in outcome.states

    comparison = read_comparison(outcome["smoke/data_ablation/compare"])
    assert comparison.table() in capsys.readouterr().out
    assert (comparison.unit, comparison.notes) == ("bits per byte", [])
    scores = read_scores(outcome["smoke/data_ablation/compare/scores2"])
    rung = comparison.variants["vocabulary"].rungs["rung2"]
    old, new = scores["baseline, seed 0"], scores["vocabulary, seed 0"]
    assert [rung.baseline.loss, rung.variant.loss] == pytest.approx([old.bits_per_byte, new.bits_per_byte])
    assert old.sets["code"].bytes == new.sets["code"].bytes
    assert old.sets["code"].tokens < new.sets["code"].tokens

    with serving(voyage.prefix) as site:
        count = site.store.current("smoke/data_ablation/filtered/composition")
        assert "This is smoke/composition" in site.text("composition")
        page = site.text("composition", name=count.name)
        assert "Pretraining against midtraining" in page
        assert "smoke/mix/pretrain" in page.partition("Mixtures of other corpora")[2]
        page = site.text("slice", name=count.name, key=count.key, source="code")
        assert "data/filtered/code/read" in page
        assert "transform left out" in page
        assert "bits per byte" in site.text("comparison", name="smoke/data_ablation/compare")


@pytest.mark.parametrize("scale", ["local", "gpu", "node", "full"])
def test_it_plans_at_every_scale_and_fetches_nothing_twice(smoke, scale):
    names = list(smoke.run_here("--scale", scale, "--dry_run", "--seeds", "1", **ABLATION).states)
    assert names[-1] == f"{scale}/data_ablation/compare"
    assert sum(name.endswith("/pretrain") and "/rung" in name for name in names) == 5 * 4
    assert {name.split("/")[1] for name in names if name.endswith("/read") and name.count("/") == 3} == {"filtered"}
    assert not any("/hero" in name for name in names)
