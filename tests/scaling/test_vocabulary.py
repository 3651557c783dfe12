from marin import run_steps
from marin.scaling import fit, read_fit
from tests.experiments.voyage import imported
from tests.scaling.rehearsed import DESIGN, ladder

WARNING = "The vocabulary swamps the ladder"


def test_no_scale_is_swamped_by_its_own_vocabulary():
    for scale in imported("scales").SCALES.values():
        assert WARNING not in scale.design.changed(vocab_size=scale.vocab_size).table()


def test_the_design_names_the_rungs_that_are_swamped():
    design = DESIGN.changed(vocab_size=2_000_000)
    smallest = design.rung_runs[0].model
    share = 1 - smallest.flops_per_token_without_head / smallest.flops_per_token
    warning = design.table().splitlines()[-1]
    assert WARNING in warning and f"{share:.1%} in rung1" in warning and "rung4" not in warning


def test_the_fit_hands_the_warning_on_as_a_caveat(tmp_path):
    fitted = fit("fit", ladder("wordy", vocab_size=2_000_000))
    assert any(WARNING in caveat for caveat in read_fit(run_steps([fitted], prefix=tmp_path)[fitted]).caveats)
