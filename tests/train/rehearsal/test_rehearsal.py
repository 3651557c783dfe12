"""`--rehearse`, on the inline back end. test_cluster.py rehearses a gang."""

import json
from types import SimpleNamespace

import pytest

from marin import Resources, executor_main
from marin.executor import Action
from marin.train import BatchRamp, card_named, midtrain, pretrain, rehearse
from marin.train.rehearsal import action, buckets

slow = pytest.mark.slow


@pytest.fixture
def rehearsal(tiny, capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("marin.train.rehearsal.stages._MOST_UPDATES", 3)

    def perform(prefix, run=tiny.spec):
        steps = [midtrain("run/midtrain", pretrain("run/pretrain", run, tiny.even, tiny.corpus.eval), tiny.even)]
        with pytest.raises(SystemExit) as exited:
            executor_main(Action(steps, rehearse), argv=["--prefix", str(prefix), "--backend", "inline", "--json"])
        out, text = capsys.readouterr()
        return SimpleNamespace(status=exited.value.code, text=text, **json.loads(out))

    return perform


@slow
def test_it_measures_both_phases_at_once_and_leaves_only_what_was_there(rehearsal, tmp_path, monkeypatch):
    for module in ("monitoring.speed", "rehearsal.stages"):
        monkeypatch.setattr(f"marin.train.{module}.card_in_use", lambda operation: card_named("RTX 4090"))
    for name in ("mine/result", "_rehearsal-1700000000-killed"):
        (tmp_path / "store" / name).mkdir(parents=True)

    found = rehearsal(tmp_path / "store")
    assert found.status == 0, found.text
    first, second = found.steps
    assert list(first) == ["name", "tokens_per_second", "peak_bytes", "checkpoint_seconds", "days"]
    assert first["days"] == pytest.approx(32 * 128 / first["tokens_per_second"] / 86_400)
    assert second == first | {"name": "run/midtrain", "days": pytest.approx(first["days"] / 4)}
    assert first["peak_bytes"] > 1e8 and first["checkpoint_seconds"] > 0
    stages = ["gang", "storage clients", "kernels", "updates", "evaluation", "checkpoint", "memory"]
    assert [check["name"] for check in found.checks] == [f"run/pretrain: {stage}" for stage in stages]
    assert "the plan assumes H100" in found.text
    assert "--card 'RTX 4090' --utilisation " in found.text
    assert [path.name for path in (tmp_path / "store").iterdir()] == ["mine"]


@slow
def test_a_failure_names_its_stage_and_keeps_what_was_measured_before(rehearsal, tiny, tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError("No space left on device")

    wrong = SimpleNamespace(name="attention", ok=False, detail="off by 1")
    monkeypatch.setattr("marin.train.rehearsal.stages.checked_once", lambda *arguments: [wrong])
    monkeypatch.setattr("marin.train.checkpoints.arrays._write_share", refuse)
    monkeypatch.setattr("marin.train.rehearsal.stages.timed", lambda results: ((each, 0.5) for each in results))
    found = rehearsal(tmp_path / "store", tiny.changed(batch_ramp=BatchRamp(start=2, share=0.5)))
    assert found.status == 1
    assert {check["name"]: check["detail"] for check in found.checks if not check["ok"]} == {
        "run/pretrain: kernel attention": "off by 1",
        "run/pretrain: checkpoint": "OSError: No space left on device",
    }
    assert found.steps[0]["tokens_per_second"] == 8 * 16 / 0.5, "a ramp is timed at its full batch"
    assert found.steps[0]["checkpoint_seconds"] is None
    assert not (tmp_path / "store").exists()
    assert "No space left" in next((tmp_path / "cache").rglob("step.*.log")).read_text()


def test_an_unknown_card_that_beats_its_assumed_peak_gets_flags_that_a_plan_takes():
    assert action._flags("79GB,100TFLOPS", 1.74) == "--card 79GB,174TFLOPS --utilisation 1"


@slow
def test_a_run_for_gpus_that_computes_on_the_cpu_is_told_why(tiny):
    import jax

    from marin.train.rehearsal.stages import Rehearsal

    run = tiny.operated(resources=Resources(gpu=jax.device_count()))
    trial = Rehearsal(run, SimpleNamespace(world_size=1))
    trial._count_devices()
    (check,) = trial._record.checks
    assert check.detail.startswith("Warning:") and "Unset JAX_PLATFORMS" in check.detail


def details(monkeypatch, settings, sources=()):
    monkeypatch.setattr(buckets, "_settings_of", settings.get)
    checks = buckets.bucket_checks("gs://store/marin", sources, saved_bytes_per_second=4.3e12 / 3600)
    assert all(check.ok for check in checks)
    return [check.detail for check in checks]


def test_it_warns_of_soft_delete_and_of_sources_elsewhere(monkeypatch):
    settings = {
        "gs://store": {"location": "US-EAST5", "softDeletePolicy": {"retentionDurationSeconds": "604800"}},
        "gs://near": {"location": "us-east5"},
        "gs://far": {"location": "EUROPE-WEST4"},
    }
    sources = ["gs://near/a", "gcs://far/*.jsonl", "gs://store/text", "gs://shy/a", "s3://aws/a", "hf://datasets/a/b"]
    deleted, region = details(monkeypatch, settings, sources)
    assert deleted.startswith("Warning: soft delete") and "7 days, which is about 722 TB" in deleted
    assert "but gs://far is in EUROPE-WEST4 and s3://aws is in another cloud." in region
    assert region.endswith("The region of gs://shy cannot be read.")


def test_a_sound_bucket_gets_no_warning_and_an_unreadable_one_no_blessing(monkeypatch):
    sound = {"gs://store": {"location": "US", "softDeletePolicy": {"retentionDurationSeconds": "0"}}}
    assert not any("Warning" in detail for detail in details(monkeypatch, sound, ["gs://store/text"]))
    assert all("storage.buckets.get" in detail for detail in details(monkeypatch, {}))


@slow
def test_the_settings_come_from_the_real_client(gcs_prefix):
    soft_delete, region = buckets.bucket_checks(gcs_prefix, ["gs://no-such-bucket/a"], 0)
    assert soft_delete.detail == "gs://marin-tests keeps no deleted objects."
    assert "gs://no-such-bucket cannot be read" in region.detail
