from types import SimpleNamespace

import pytest

from marin import MarinError, Resources
from marin.model import Kernels, recipe_optimizer, recipe_shape
from marin.model.kernels.checks import KernelCheck
from marin.train import Operation, RunSpec
from marin.train.sizing import start
from marin.train.sizing.formula import fitted

pytestmark = pytest.mark.slow


def run_on(card, context=1024, microbatch_tokens=32_768):
    model = recipe_shape(1024, head_size=64, experts=32, experts_per_token=4, context=context, vocab_size=32_768)
    operation = Operation(
        resources=Resources(gpu=1), kernels=Kernels.for_gpu(), microbatch_tokens=microbatch_tokens, card=card
    )
    return RunSpec(model=model, optimizer=recipe_optimizer(1e9, 1e6, 1024), batch=256, steps=100, operation=operation)


def settings(run):
    return run.operation.kernels.recompute, run.operation.kernels.loss, run.operation.microbatch_tokens


def test_a_run_recomputes_blocks_only_when_no_useful_microbatch_fits():
    assert settings(fitted(run_on("H100"))) == ("elementwise", "whole", 32_768)
    assert settings(fitted(run_on("RTX 4090"))) == ("elementwise", "whole", 16_384)
    assert settings(fitted(run_on("H100"), usable_bytes=10e9))[:2] == (True, "fused")
    assert settings(fitted(run_on("H100", microbatch_tokens=None))) == (True, "fused", None)


@pytest.fixture
def wrong_attention(monkeypatch):
    found = [KernelCheck("attention", False, "triton differs from plain by 0.5"), KernelCheck("loss", True, "")]
    monkeypatch.setattr(start, "checked_once", lambda *_: found)
    warnings = []
    return SimpleNamespace(warn=warnings.append, warnings=warnings)


def test_a_wrong_kernel_gives_way_to_the_plain_one_with_a_warning(wrong_attention):
    kernels = start.ready_to_train(run_on("H100"), wrong_attention).operation.kernels
    assert (kernels.attention, kernels.experts) == ("plain", "grouped")
    assert start.sound_kernels(run_on("H100").model, Kernels.for_gpu(), wrong_attention).attention == "plain"
    assert ["WRONG ON THIS MACHINE (attention: triton differs" in text for text in wrong_attention.warnings] == [
        True
    ] * 2


def test_a_run_stops_if_the_plain_kernel_does_not_fit(wrong_attention):
    with pytest.raises(MarinError, match=r"WRONG ON THIS MACHINE.*The plain kernel needs about .* stops here"):
        start.ready_to_train(run_on("H100", context=32_768), wrong_attention)


@pytest.mark.parametrize(("limit", "recompute"), [(10e9, True), (0, "elementwise")])
def test_a_run_fits_its_real_card_unless_the_allocator_states_no_limit(monkeypatch, limit, recompute):
    card = SimpleNamespace(memory_stats=lambda: {"bytes_limit": limit})
    monkeypatch.setattr(start.jax, "local_devices", lambda: [card])
    assert settings(fitted(run_on("H100"), start.real_usable_bytes()))[0] == recompute
