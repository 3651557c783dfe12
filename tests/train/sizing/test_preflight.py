import re
from dataclasses import replace

import pytest

from marin import ExecutorStep, MarinError, Resources
from marin.evaluate import export
from marin.executor.planning.choices import choose
from marin.model import Kernels, recipe_shape
from marin.train import Checkpoints, Operation, fork, midtrain, pretrain
from marin.train.preflight import preflight
from marin.train.sizing.formula import fitted, footprint

pytestmark = pytest.mark.slow


@pytest.fixture
def without_lowering(monkeypatch):
    """These tests are about sizes, and lowering interpreted kernels takes seconds."""
    monkeypatch.setattr("marin.train.sizing.needs.lower", lambda *_: None)


def on_gpus(tiny, model, batch, gpu, nodes=1, nodes_per_domain=None, **settings):
    resources = Resources(gpu=gpu, nodes=nodes, nodes_per_domain=nodes_per_domain)
    return tiny.changed(
        model=model, batch=batch, operation=Operation(resources=resources, kernels=Kernels.for_gpu(), **settings)
    )


def check(tiny, run):
    return preflight([pretrain("checked", run, tiny.even, tiny.corpus.eval)])


def test_the_535b_state_is_spread_over_a_rack_and_leaves_room_only_for_recomputing(tiny):
    model = recipe_shape(6144)
    run = on_gpus(tiny, model, 11_264, gpu=4, nodes=176, nodes_per_domain=16, card="GB200")
    sizes = footprint(run)

    # Weights and momentum, and a second moment for the few parameters that Adam moves.
    assert sizes.checkpoint == pytest.approx(8 * model.total_params, rel=0.003)
    assert sizes.state == pytest.approx(sizes.checkpoint / 64, rel=0.01)
    assert sizes.expert_shards == 64
    assert fitted(run).operation.kernels.recompute is True


def test_the_ragged_all_to_all_is_refused_only_across_processes(tiny):
    def declare(nodes_per_domain):
        resources = Resources(gpu=4, nodes=2, nodes_per_domain=nodes_per_domain)
        run = tiny.changed(batch=8, operation=Operation(resources=resources, kernels=Kernels(exchange="ragged")))
        return pretrain("ragged", run, tiny.even, tiny.corpus.eval)

    assert declare(nodes_per_domain=1).config.operation.kernels.exchange == "ragged"
    with pytest.raises(MarinError, match=r"reported to fail across processes.*Use exchange='fixed'"):
        declare(nodes_per_domain=2)


def test_storage_counts_permanent_checkpoints_and_fork_points(tiny):
    run = tiny.operated(checkpoints=Checkpoints(keep_every=10))
    first = pretrain("first", run, tiny.even, tiny.corpus.eval)
    report = preflight([midtrain("second", first, tiny.even), fork("forked", first, at=25), export("home", first)])
    assert f"home writes {4 * run.model.total_params / 1000:.3g} kB" in report

    rows = {line.split()[0]: re.findall(r"([\d.]+) kB", line) for line in report.splitlines() if line}
    in_checkpoints = {name: float(rows[name][-1]) / float(rows[name][-2]) for name in ("first", "second", "forked")}
    # 10, 20, 25, 30 and 32; 40; 30 and 32. Each step also has a rolling one when it writes its last.
    assert in_checkpoints == pytest.approx({"first": 6, "second": 2, "forked": 3}, rel=0.02)


def test_every_outcome_of_a_choice_must_fit(tiny, without_lowering):
    small, large = (on_gpus(tiny, recipe_shape(768), batch, gpu=1) for batch in (1, 1024))
    runs = {"small": replace(small, steps=10**6), "large": large}
    options = {label: [pretrain("run", run, tiny.even, tiny.corpus.eval)] for label, run in runs.items()}
    with pytest.raises(MarinError, match="If best chooses large, run needs about"):
        preflight(choose(ExecutorStep("best", print, version="1"), options))


def test_a_batch_that_does_not_fit_names_a_microbatch_that_does(tiny, without_lowering):
    model = recipe_shape(768)
    with pytest.raises(MarinError, match=r"checked needs about .* on each H100") as refusal:
        check(tiny, on_gpus(tiny, model, 1024, gpu=1))
    tokens = int(re.search(r"microbatch_tokens to (\d+)", str(refusal.value))[1])
    assert "none is too large" in check(tiny, on_gpus(tiny, model, 1024, gpu=1, microbatch_tokens=tokens))


@pytest.mark.parametrize(
    ("width", "gpu", "remedy"),
    [(6144, 8, "put more than 8 GPUs in one"), (2048, 7, r"does not divide over the 7 GPUs.*experts \(384\)")],
)
def test_a_model_that_does_not_fit_or_divide_fails_with_the_remedy(tiny, without_lowering, width, gpu, remedy):
    with pytest.raises(MarinError, match=remedy):
        check(tiny, on_gpus(tiny, recipe_shape(width), 56, gpu=gpu))


def test_a_run_with_part_of_a_gpu_gets_that_part_of_its_memory(tiny, without_lowering, monkeypatch):
    from marin.train.core.devices import gpu_environment

    monkeypatch.delenv("XLA_PYTHON_CLIENT_MEM_FRACTION", raising=False)
    run = on_gpus(tiny, tiny.spec.model, 8, gpu=0.5)
    assert gpu_environment(run.operation)["XLA_PYTHON_CLIENT_MEM_FRACTION"] == "0.46"
    assert re.search(r"H100 +36.8 GB", check(tiny, run))
