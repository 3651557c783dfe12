import dataclasses

import draccus
import pytest

from marin import MarinError, Resources
from marin.model import AdamW, levanter_model
from marin.train import (
    WSD,
    BatchRamp,
    Checkpoints,
    Cosine,
    Operation,
    RunSpec,
    Tracking,
    checkpoint,
    fork,
    midtrain,
    pretrain,
)
from marin.train.config import count_microbatches, sequences_of


@pytest.fixture
def phases(tiny):
    first = pretrain("run/pretrain", tiny.spec, tiny.even, tiny.corpus.eval)
    return first, midtrain("run/midtrain", first, tiny.mostly_code)


def test_each_phase_states_its_own_tokens_and_flops(tiny, phases):
    assert [step.facts["tokens"] for step in phases] == [32 * 128, 8 * 128]
    assert sum(step.facts["flops"] for step in phases) == pytest.approx(tiny.spec.total_flops)


def test_midtraining_reads_on_where_pretraining_stopped(phases):
    legs = phases[1].config.legs
    assert [sequences_of(legs, step) for step in (1, 32, 33)] == [range(8), range(248, 256), range(256, 264)]


def test_a_fork_needs_only_one_checkpoint_of_the_phase_that_holds_it(tiny, phases):
    first, second = phases
    forked = fork("fork", second, at=10).config
    assert forked.start == first.part("step-10")
    assert [(leg.kind, leg.step, leg.mixture) for leg in forked.legs] == [
        ("pretrain", 0, tiny.even),
        ("fork", 10, tiny.even),
        ("midtrain", 32, tiny.mostly_code),
    ]
    assert fork("fork", second, at=35).config.start == second.part("step-35")
    assert fork("fork", first, at=10).config.stop_step == 32
    assert forked.kept_steps == {32, 40}


def test_a_fork_skips_batches_and_changes_context_and_budget(phases):
    forked = fork("fork", phases[1], at=10, skip_batches=3, context=32, batch=4, steps=80).config
    assert sequences_of(forked.legs, 10) == range(72, 80)
    assert sequences_of(forked.legs, 11) == range(104, 108)
    assert forked.legs[-1].step == 64
    assert forked.total_tokens == 10 * 8 * 16 + 70 * 4 * 32


def test_a_fork_at_the_boundary_can_replace_the_midtraining_mixture(tiny, phases):
    forked = fork("fork", phases[1], at=32, mixture=tiny.even).config
    assert forked.start == phases[0].part("step-32")
    assert [leg.mixture for leg in forked.legs] == [tiny.even] * 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"at": 0}, "from 1 to 40"),
        ({"at": 41}, "from 1 to 40"),
        ({"at": 40}, "nothing follows 40"),
        ({"at": 5, "optimizer": {"rate": 1}}, "no field rate"),
        ({"at": 5, "skip_batches": -1}, "0 or more"),
    ],
)
def test_a_fork_that_cannot_run_is_refused(phases, changes, message):
    with pytest.raises(MarinError, match=message):
        fork("fork", phases[1], **changes)


def test_a_fork_has_no_checkpoints_from_before_it_began(phases):
    with pytest.raises(MarinError, match="name the run that it came from, run/pretrain"):
        checkpoint(fork("fork", phases[0], at=10), 5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"steps": 19}, "steps is 19"),
        ({"batch": 0}, "batch is 0"),
        ({"seed": -1}, "seed is -1"),
        ({"data_share": 0}, "data_share is 0"),
        ({"operation": Operation(resources=Resources(gpu=3))}, "multiple of its 3 devices"),
    ],
)
def test_a_run_is_validated_when_it_is_declared(tiny, changes, message):
    with pytest.raises(MarinError, match=message):
        tiny.changed(**changes)


def test_a_run_goes_through_draccus_unchanged(tiny):
    spec = tiny.operated(checkpoints=Checkpoints(keep_every=5), tracking=Tracking(project="mine"))
    llama = levanter_model("llama", vocab_size=300, context=16, hidden_dim=64, num_layers=2)
    scheduled = [tiny.changed(schedule=each, batch_ramp=BatchRamp(start=4)) for each in (WSD(), Cosine())]
    for run in (spec, dataclasses.replace(spec, model=llama, optimizer=AdamW(lr=1e-3)), *scheduled):
        assert draccus.decode(RunSpec, draccus.encode(run)) == run


@pytest.mark.parametrize(("limit", "pieces"), [(None, 1), (128, 1), (127, 2), (48, 4), (1, 8)])
def test_microbatches_are_the_fewest_equal_pieces_that_fit(tiny, limit, pieces):
    assert count_microbatches(tiny.operated(microbatch_tokens=limit), devices=1) == pieces


@pytest.mark.parametrize(("batch", "gpus"), [(11_264, 704), (1024, 512), (32, 32), (2, 2)])
def test_a_small_batch_uses_fewer_machines(batch, gpus):
    racks = Operation(resources=Resources(gpu=4, nodes=176, nodes_per_domain=16))
    fitted = racks.fitted_to(batch)
    assert fitted.devices == gpus
    assert dataclasses.replace(fitted, resources=racks.resources) == racks
