"""Real training, on the inline back end."""

import itertools
import math
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from marin import MarinError, run_steps
from marin.executor import Store
from marin.model import OptimizerConfig
from marin.train import Checkpoints, Tracking, fork, midtrain, pretrain, read_run
from marin.train.steps import whole_run
from tests.train.wandb_files import logged

pytestmark = pytest.mark.slow


def run(tiny, *steps, **options):
    return run_steps(list(steps), prefix=tiny.prefix, backend="inline", **options)


def trained(tiny, step):
    return read_run(run(tiny, step)[step])


def both_phases(tiny, name, spec, mixture):
    first = pretrain(f"{name}/pretrain", spec, tiny.even, tiny.corpus.eval)
    return first, midtrain(f"{name}/midtrain", first, mixture)


@pytest.fixture(scope="module")
def unbroken(tiny):
    return trained(tiny, pretrain("unbroken", tiny.changed(pretrain_share=1.0), tiny.even, tiny.corpus.eval))


def test_a_run_learns_and_is_evaluated_at_every_twentieth(tiny, unbroken):
    assert [row.progress for row in unbroken.evaluations] == pytest.approx([index / 20 for index in range(1, 21)])
    assert [row.step for row in unbroken.metrics] == list(range(1, 41))
    assert unbroken.metrics[0].loss == pytest.approx(math.log(tiny.corpus.vocab_size), abs=0.3)
    assert unbroken.final_loss < unbroken.evaluations[0].loss - 0.5
    assert unbroken.metrics[-1].lr == pytest.approx(0.05 * 0.03, rel=0.5)


def test_a_run_split_at_80_percent_equals_an_unbroken_one(tiny, unbroken):
    split = trained(tiny, both_phases(tiny, "split", tiny.spec, tiny.even)[1])
    assert split.metrics == unbroken.metrics
    assert split.evaluations == unbroken.evaluations
    assert [(join.kind, join.step) for join in split.joins] == [("midtrain", 32)]


def test_midtraining_changes_the_mixture_and_nothing_else(tiny, unbroken):
    changed = trained(tiny, both_phases(tiny, "split", tiny.spec, tiny.mostly_code)[1])
    assert changed.metrics[:32] == unbroken.metrics[:32]
    assert [row.lr for row in changed.metrics] == [row.lr for row in unbroken.metrics]
    assert changed.evaluations[-1].losses["code"] < unbroken.evaluations[-1].losses["code"]


KILLED = """
import sys
from pathlib import Path
from marin import run_steps
from marin.train import Checkpoints, Tracking, pretrain
from tests.train.tiny import Tiny

tiny = Tiny(Path(sys.argv[1]))
spec = tiny.operated(checkpoints=Checkpoints(every_seconds=0), tracking=Tracking())
run_steps([pretrain("killed/pretrain", spec, tiny.even, tiny.corpus.eval)], prefix=tiny.prefix, backend="inline")
"""


def test_a_killed_run_resumes_with_the_same_losses(tiny, unbroken):
    with subprocess.Popen([sys.executable, "-c", KILLED, str(tiny.folder)]) as process:
        while not list(tiny.prefix.glob("killed/pretrain/*/1.parts/step-1?.part.json")):
            assert process.poll() is None
            time.sleep(0.01)
        os.kill(process.pid, signal.SIGKILL)
    so_far = read_run("killed", prefix=tiny.prefix)
    assert 10 <= so_far.step < 32
    assert so_far.metrics == unbroken.metrics[: so_far.step]

    first, second = both_phases(tiny, "killed", tiny.operated(tracking=Tracking()), tiny.even)
    outcome = run(tiny, first, second)
    resumed = read_run(outcome[second])
    assert resumed.metrics == unbroken.metrics
    assert resumed.evaluations == unbroken.evaluations
    attempt = Store(tiny.prefix).current(first.name).result
    assert attempt.number == 2
    assert attempt.start.adopted, "the second attempt began from nothing"
    assert list(outcome[first].parts) == ["step-32"]
    assert read_run("killed", prefix=tiny.prefix) == resumed

    tracked = logged(tiny, "killed/*")
    assert len(tracked) == 3
    assert len({wandb_run.run_id for wandb_run, _, _ in tracked}) == 1


def test_retention_keeps_permanent_checkpoints_and_fork_points(tiny, unbroken):
    spec = tiny.operated(checkpoints=Checkpoints(every_seconds=0.05, keep_every=15))
    first, second = both_phases(tiny, "parent", spec, tiny.even)
    same = fork("same", second, at=7)
    skipping = fork("skipping", second, at=7, skip_batches=1)
    outcome = run(tiny, first, same, skipping)

    assert set(outcome[first].parts) == {"step-7", "step-15", "step-30", "step-32"}
    assert read_run(outcome[same]).metrics == unbroken.metrics
    skipped = read_run(outcome[skipping])
    assert skipped.metrics[:7] == unbroken.metrics[:7]
    assert skipped.metrics[7].loss != unbroken.metrics[7].loss

    with pytest.raises(MarinError, match="step-8"):
        run(tiny, fork("too_late", second, at=8))


def test_a_fork_changes_context_budget_and_optimizer_in_microbatches(tiny, unbroken):
    first, _ = both_phases(tiny, "split", tiny.spec, tiny.even)
    changes = dict(at=32, context=32, steps=60, optimizer={"lr": 0.01})
    whole = trained(tiny, fork("longer", first, **changes))
    assert whole.metrics[:32] == unbroken.metrics[:32]
    assert (whole.step, whole.tokens) == (48, 32 * 128 + 16 * 256)
    assert whole.metrics[32].lr < 0.01
    assert whole.evaluations[-1].loss < whole.evaluations[15].loss

    pieces = trained(tiny, fork("pieces", first, **changes, operation=tiny.operated(microbatch_tokens=64).operation))
    assert pieces.metrics[32].grad_norm == pytest.approx(whole.metrics[32].grad_norm, rel=1e-4)
    assert [row.loss for row in pieces.metrics] == pytest.approx([row.loss for row in whole.metrics], rel=5e-3)


def test_a_non_finite_loss_fails_the_step_and_is_never_saved(tiny):
    spec = tiny.changed(optimizer=OptimizerConfig(lr=0.03, adam_lr=1e38))
    with pytest.raises(MarinError, match=r"diverged: .* is (nan|inf) at step"):
        run(tiny, pretrain("diverges", spec, tiny.even, tiny.corpus.eval))
    assert Store(tiny.prefix).current("diverges").last.parts == {}


def test_a_run_that_may_diverge_records_where_it_did(tiny):
    spec = tiny.changed(optimizer=OptimizerConfig(lr=0.03, adam_lr=1e38), may_diverge=True)
    step = whole_run("may_diverge", spec, tiny.even, tiny.mostly_code, tiny.corpus.eval)
    result = run(tiny, step)[step]
    history = read_run(result)
    assert history.diverged_at in (history.step, history.step + 1)
    assert not history.finished
    assert not result.parts


def test_a_whole_run_in_one_step_equals_its_two_phases(tiny):
    whole = trained(tiny, whole_run("whole", tiny.spec, tiny.even, tiny.mostly_code, tiny.corpus.eval))
    assert whole == trained(tiny, both_phases(tiny, "split", tiny.spec, tiny.mostly_code)[1])


def test_evaluation_matches_a_direct_computation(tiny, unbroken):
    import jax

    from marin.data.stored.token_cache import read_token_documents
    from marin.model import Kernels
    from marin.model.sharding import build_mesh
    from marin.train.checkpoints.state import load_model

    _, second = both_phases(tiny, "split", tiny.spec, tiny.even)
    held_out = tiny.corpus.eval["prose"]
    outcome = run(tiny, second, held_out.step)
    documents = read_token_documents(outcome[held_out.step] / held_out.subpath)

    # Each piece of a document between two multiples of the context, alone in its row, through the plain logits.
    pieces = []
    for start, end in zip(documents.offsets[:-1], documents.offsets[1:], strict=True):
        cuts = sorted({start, end - 1, *(cut for cut in range(start, end - 1) if cut % 16 == 0)})
        pieces += [documents.tokens[left : right + 1] for left, right in itertools.pairwise(cuts)]
    rows = np.array([np.pad(piece[:-1], (0, 17 - len(piece))) for piece in pieces])
    with jax.set_mesh(mesh := build_mesh(tiny.spec.model)):
        model = load_model(tiny.spec.model, Kernels(), outcome[second].parts["step-40"], mesh)
        assert np.abs(model.bias).max() > 0, "the balancing bias is part of the checkpoint"
        logits = np.asarray(jax.jit(lambda model, rows: model.logits(rows, 0 * rows))(model, rows), np.float64)
    log_p = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    nats = -sum(log_p[row, np.arange(len(piece) - 1), piece[1:]].sum() for row, piece in enumerate(pieces))

    targets = len(documents.tokens) - len(documents)
    assert unbroken.evaluations[-1].losses["prose"] == pytest.approx(nats / targets, rel=1e-5)
