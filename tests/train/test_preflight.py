import re
from dataclasses import replace

import pytest

from marin import ExecutorStep, MarinError, Resources
from marin.evaluate import export
from marin.executor.planning.choices import choose
from marin.model import Kernels, recipe_shape
from marin.train import Checkpoints, Operation, fork, midtrain, pretrain
from marin.train.lowering import lower
from marin.train.preflight import preflight

pytestmark = pytest.mark.slow


def on_gpus(tiny, model, batch, gpu, nodes=1, nodes_per_domain=None, **settings):
    resources = Resources(gpu=gpu, nodes=nodes, nodes_per_domain=nodes_per_domain)
    return tiny.changed(
        model=model, batch=batch, operation=Operation(resources=resources, kernels=Kernels.for_gpu(), **settings)
    )


def check(tiny, run):
    return preflight([pretrain("checked", run, tiny.even, tiny.corpus.eval)])


def test_the_535b_step_lowers_for_eleven_racks(tiny):
    model = recipe_shape(6144)
    run = on_gpus(tiny, model, 11_264, gpu=4, nodes=176, nodes_per_domain=16, card="GB200")
    footprint = lower(run)

    # Weights and momentum, and a second moment for the few parameters that Adam moves.
    assert footprint.checkpoint == pytest.approx(8 * model.total_params, rel=0.003)
    assert footprint.state == pytest.approx(footprint.checkpoint / 64, rel=0.01)
    assert footprint.expert_shards == 64


def test_storage_counts_permanent_checkpoints_and_fork_points(tiny):
    run = tiny.operated(checkpoints=Checkpoints(keep_every=10))
    first = pretrain("first", run, tiny.even, tiny.corpus.eval)
    report = preflight([midtrain("second", first, tiny.even), fork("forked", first, at=25), export("home", first)])
    assert f"home writes {4 * run.model.total_params / 1000:.3g} kB" in report

    rows = {line.split()[0]: re.findall(r"([\d.]+) kB", line) for line in report.splitlines() if line}
    in_checkpoints = {name: float(rows[name][-1]) / float(rows[name][-2]) for name in ("first", "second", "forked")}
    # 10, 20, 25, 30 and 32; 40; 30 and 32. Each step also has a rolling one when it writes its last.
    assert in_checkpoints == pytest.approx({"first": 6, "second": 2, "forked": 3}, rel=0.02)


def test_every_outcome_of_a_choice_must_fit(tiny, monkeypatch):
    sizes = lower(tiny.spec)  # once is enough: it is the activations that do not fit
    monkeypatch.setattr("marin.train.lowering.lower", lambda run: sizes)
    small, large = (on_gpus(tiny, recipe_shape(768), batch, gpu=1) for batch in (1, 1024))
    runs = {"small": replace(small, steps=10**6), "large": large}
    options = {label: [pretrain("run", run, tiny.even, tiny.corpus.eval)] for label, run in runs.items()}
    with pytest.raises(MarinError, match="If best chooses large, run needs about"):
        preflight(choose(ExecutorStep("best", print, version="1"), options))


def test_a_batch_that_does_not_fit_names_a_microbatch_that_does(tiny):
    model = recipe_shape(768)
    with pytest.raises(MarinError, match=r"checked needs about .* on each H100") as refusal:
        check(tiny, on_gpus(tiny, model, 1024, gpu=1))
    tokens = int(re.search(r"microbatch_tokens to (\d+)", str(refusal.value))[1])
    assert "none is too large" in check(tiny, on_gpus(tiny, model, 1024, gpu=1, microbatch_tokens=tokens))


@pytest.mark.parametrize(
    ("width", "gpu", "remedy"),
    [(6144, 8, "put more than 8 GPUs in one"), (2048, 7, r"does not divide over the 7 GPUs.*experts \(384\)")],
)
def test_a_model_that_does_not_fit_or_divide_fails_with_the_remedy(tiny, width, gpu, remedy):
    with pytest.raises(MarinError, match=remedy):
        check(tiny, on_gpus(tiny, recipe_shape(width), 56, gpu=gpu))
