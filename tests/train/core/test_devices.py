from types import SimpleNamespace

import pytest

from marin import Lost, Resources
from marin.model import Kernels
from marin.train import Operation

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("message", "gpus", "restarts"),
    [
        ("UNKNOWN: Gloo AllGather failed: Connection closed by peer", 1, True),
        ("INTERNAL: NCCL operation failed: unhandled system error", 1, True),
        ("RESOURCE_EXHAUSTED: Out of memory", 1, False),
        ("shapes do not match", 1, False),
        ("INTERNAL: a bug on a laptop", 0, False),
    ],
)
def test_only_a_fault_of_the_machines_restarts_a_run(message, gpus, restarts):
    from marin.train.core.devices import join_ranks

    joined = join_ranks(Operation(resources=Resources(gpu=gpus)), SimpleNamespace(world_size=1))
    with pytest.raises(Lost if restarts else ValueError, match=message), joined:
        raise ValueError(message)


def test_a_hung_save_and_an_outage_may_pass_but_a_refusal_does_not():
    from gcsfs.retry import HttpError
    from jax.experimental.array_serialization.serialization import BarrierTimeoutError

    from marin.train.core.devices import is_passing_fault

    errors = [BarrierTimeoutError(), HttpError({"code": 503}), HttpError({"code": 403})]
    assert [is_passing_fault(error) for error in errors] == [True, True, False]


def test_a_rack_gets_the_marin_teams_allocator_and_share_and_the_users_flags_come_last(monkeypatch):
    from marin.train.core.devices import gpu_environment

    monkeypatch.setenv("XLA_FLAGS", "--mine")
    for name in ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_ALLOCATOR"):
        monkeypatch.delenv(name, raising=False)
    rack = gpu_environment(Operation(resources=Resources(gpu=4, nodes=16), kernels=Kernels.for_gpu(), card="GB200"))
    assert (rack["XLA_PYTHON_CLIENT_MEM_FRACTION"], rack["XLA_PYTHON_CLIENT_ALLOCATOR"]) == ("0.75", "cuda_async")
    assert rack["XLA_FLAGS"].endswith(" --mine") and "ragged" not in rack["XLA_FLAGS"]
    node = gpu_environment(Operation(resources=Resources(gpu=8), kernels=Kernels(exchange="ragged")))
    assert "ragged_all_to_all" in node["XLA_FLAGS"] and "XLA_PYTHON_CLIENT_ALLOCATOR" not in node


def test_jax_accepts_the_settings_beside_the_users_share_under_its_newer_name(monkeypatch):
    from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

    from marin.train.core.devices import gpu_environment

    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.6")
    monkeypatch.delenv("XLA_PYTHON_CLIENT_MEM_FRACTION", raising=False)
    for name, value in gpu_environment(Operation(resources=Resources(gpu=1))).items():
        monkeypatch.setenv(name, value)
    assert generate_pjrt_gpu_plugin_options()["memory_fraction"] == 0.6


def test_a_step_on_gpus_keeps_the_cpu_back_end_for_its_batches_and_checkpoints(monkeypatch):
    import jax

    from marin.train.core.devices import join_ranks

    monkeypatch.setattr("marin.train.core.devices.gpu_environment", lambda operation: {})
    jax.devices()  # JAX has then started, and does not look for the card
    before = jax.config.jax_platforms
    jax.config.update("jax_platforms", "cuda")
    try:
        with join_ranks(Operation(resources=Resources(gpu=1)), SimpleNamespace(world_size=1)):
            assert jax.config.jax_platforms == "cuda,cpu"
    finally:
        jax.config.update("jax_platforms", before)


def test_a_step_warns_once_if_jax_opened_the_card_before_it_was_configured(monkeypatch):
    import jax

    from marin.train.core.devices import join_ranks

    jax.devices()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setenv("XLA_FLAGS", "")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")
    warnings = []
    for _ in range(2):
        with join_ranks(Operation(resources=Resources(gpu=1)), SimpleNamespace(world_size=1, warn=warnings.append)):
            assert ["JAX started before" in text for text in warnings] == [True]
