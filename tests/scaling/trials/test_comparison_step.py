import pytest

from marin import MarinError, run_steps
from marin.scaling import compare, read_comparison
from marin.train import read_run
from tests.scaling.rehearsed import DATA, DESIGN, TARGET, first_phase, ladder, seeds

BASELINE = ladder("old")


def test_the_step_keeps_the_order_given_and_leaves_out_a_ladder_that_diverged(tmp_path):
    ladders = {"moe": seeds("moe"), "wild": ladder("wild", lr=0.9), "dense": seeds("dense", dense=True)[::-1]}
    step = compare("compare", ladders, target=TARGET)
    result = run_steps([step], prefix=tmp_path)[step]
    found = read_comparison(result)
    assert (found.baseline, list(found.variants)) == ("moe", ["dense"])
    assert found.notes[0].startswith("wild is left out. wild/rung1 diverged at step")
    dense = found.variants["dense"]
    assert dense.rungs["rung3"].variant.losses == [
        read_run(f"dense/seed{seed}/rung3", prefix=tmp_path).final_loss for seed in (0, 1)
    ]
    assert dense.ladder.verdict == "worse"
    assert "dense" in (result.path / "worth.svg").read_text()
    assert (result.path / "worth.pdf").read_bytes().startswith(b"%PDF")

    with pytest.raises(MarinError, match="nothing to compare"):
        run_steps([compare("other", {"wild": ladders["wild"], "moe": ladders["moe"]}, target=TARGET)], prefix=tmp_path)


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        (ladder("new", eval_sets={"web": DATA / "other-tokens"}), "differ in their held-out sets, tokenizer"),
        (ladder("new", eval_tokens=999), "or eval_tokens"),
        ([ladder("a"), ladder("b")], "the same seed twice at rung1"),
        ([ladder("a"), ladder("b", seed=1, tokens_per_param=30)], "different sizes at rung1"),
        ({"rung1": BASELINE["rung1"]}, "needs at least 2 of the baseline's rungs"),
        ({"rung1": BASELINE["rung1"], "big": BASELINE["rung2"]}, "It has rung1, big"),
        ({"rung1": first_phase("new", DESIGN.rung_runs[0])}, "the training step that ends that run"),
        (list(BASELINE.values()), "Give training steps by rung"),
    ],
)
def test_ladders_that_cannot_be_compared_are_refused_before_they_train(variant, message):
    with pytest.raises(MarinError, match=message):
        compare("compare", {"old": BASELINE, "new": variant}, target=TARGET)


def test_a_baseline_alone_is_refused_and_another_context_is_warned_of():
    with pytest.raises(MarinError, match="2 or more ladders"):
        compare("compare", {"old": BASELINE}, target=TARGET)
    (warning,) = compare(
        "compare", {"old": BASELINE, "long": ladder("new", context=8192)}, target=TARGET
    ).config.warnings
    assert "long has a context of 8,192, and the baseline of 4,096" in warning
