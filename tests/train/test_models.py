"""The handle of a model as it is declared, and runs as the store's records join them."""

import pytest

from marin import MarinError, run_steps
from marin.data import Mixture
from marin.evaluate import export, sample
from marin.train import checkpoint, fork, midtrain, pretrain, read_run, read_runs
from marin.train.models import model_of
from tests.scaling.rehearsed import DESIGN, EVAL_SETS, MIXTURE, first_phase, rehearsed

RUN = DESIGN.rung_runs[0]


def test_a_run_and_its_checkpoints_have_weights_a_shape_and_a_tokenizer(tiny):
    first = pretrain("first", tiny.spec, tiny.even, tiny.corpus.eval)
    second = midtrain("second", first, tiny.even)
    model = model_of(second)
    assert (model.weights, model.shape, model.tokenizer) == (checkpoint(second), tiny.spec.model, tiny.corpus.tokenizer)
    assert model_of(first) == model_of(checkpoint(first))
    assert model.origin is None
    assert model_of(second, 5) == model_of(first, 5)
    for builder in (sample, export):
        assert builder("used", checkpoint(second)).config == builder("used", second).config
        with pytest.raises(MarinError, match="is not a model"):
            builder("used", first.output)


def test_steps_join_into_a_run_by_their_checkpoints_whatever_they_are_called(tmp_path):
    first = rehearsed(pretrain("mine/early", RUN, MIXTURE, EVAL_SETS))
    shared = first_phase("two", RUN)
    steps = [
        rehearsed(midtrain("mine/late", first, MIXTURE)),
        *(rehearsed(midtrain(f"two/{name}", shared, MIXTURE)) for name in ("midtrain", "other")),
        rehearsed(fork("two/forked", rehearsed(midtrain("two/midtrain", shared, MIXTURE)), RUN.pretrain_steps)),
        first_phase("apart", RUN),
        rehearsed(pretrain("apart/midtrain", RUN, Mixture(MIXTURE.plan, {}), EVAL_SETS)),
    ]
    run_steps(steps, prefix=tmp_path)
    assert {run.name: run.state for run in read_runs(prefix=tmp_path)} == {
        "apart": "unfinished",
        "apart/midtrain": "unfinished",
        "mine/late": "finished",
        "two": "finished",
        "two/forked": "finished",
        "two/other": "finished",
    }
    assert read_run("mine", prefix=tmp_path).finished
    assert read_run("mine/early", prefix=tmp_path).step == RUN.pretrain_steps
