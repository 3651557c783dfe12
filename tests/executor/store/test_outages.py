"""A bucket that goes away, or refuses us: the real client and the emulator, with a faulty proxy between them."""

import gzip
import json
import threading
import time

import pytest

from marin import MarinError, run_steps, source
from marin.basics import outages
from marin.data import Source, read, read_stats
from marin.executor import Store
from marin.executor.store.storage import storage_for, to_path
from tests.executor.stories import commit, gated, text_of, wait_until, write

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("fault", ["hang up", 503])
def test_a_step_waits_out_an_outage_and_says_so(gcs_prefix, proxy, stage, capsys, fault):
    def save(config, ctx):
        proxy.down_for(3, fault)
        commit(ctx, "checkpoint")

    step = stage.step("save", save, version="1")
    assert list(run_steps([step], prefix=gcs_prefix)[step].parts) == ["checkpoint"]
    (attempt,) = Store(gcs_prefix).current("save").attempts
    log = to_path(attempt.log_streams()["step"][0]).read_text()
    for text in (capsys.readouterr().out, log):
        assert "Waiting for gs://marin-tests (" in text and "for up to 2h00m" in text


def test_a_request_that_hangs_is_sent_again(gcs_prefix, proxy, stage, monkeypatch):
    monkeypatch.setattr(outages, "SILENCE_SECONDS", 1.5)
    proxy.faults |= {r"POST .*out\.txt": "hang", r"GET .*end\.json": "hang", r"GET /download.*in\.txt": "cut the reply"}
    to_path(f"{gcs_prefix}-in/in.txt").write_text("whole")
    step = stage.step("step", write, source(f"{gcs_prefix}-in/in.txt"))
    assert text_of(run_steps([step], prefix=gcs_prefix)[step]) == "whole"
    assert proxy.faults == {}


def test_an_outage_beyond_the_bound_fails_once_with_the_remedy(gcs_prefix, proxy, stage, monkeypatch):
    def save(config, ctx):
        proxy.outage = 503
        commit(ctx, "checkpoint")

    monkeypatch.setenv("MARIN_OUTAGE_SECONDS", "1")
    with pytest.raises(MarinError, match=r"Gave up waiting for gs://marin-tests \(HTTP 503\): run the same command"):
        run_steps([stage.step("save", save, version="1")], prefix=gcs_prefix)


def test_a_lease_outlasts_an_outage_that_its_watcher_sees_too(gcs_prefix, proxy, stage, drivers):
    script, lease = drivers.script("[stage.step('step', gated)]"), {"MARIN_LEASE_SECONDS": "4"}
    owner = drivers.start(script, "--prefix", gcs_prefix, "--backend", "inline", environment=lease)
    stage.wait_for("step waiting")

    def fail_and_recover():
        wait_until(lambda: proxy.count(r"GET /download.*1\.beat") > reads + 8)
        proxy.outage = "hang up"
        time.sleep(6)
        proxy.outage, beats = None, proxy.count(r"POST .*1\.beat")
        wait_until(lambda: proxy.count(r"POST .*1\.beat") > beats + 2)
        stage.cue("go")

    reads = proxy.count(r"GET /download.*1\.beat")
    threading.Thread(target=fail_and_recover, daemon=True).start()
    run_steps([stage.step("step", gated)], prefix=gcs_prefix)
    owner.succeeds()
    assert [attempt.status for attempt in Store(gcs_prefix).current("step").attempts] == ["done"]


@pytest.mark.parametrize(("backend", "fault"), [("inline", "hang"), ("ray", "hang up")])
def test_one_ctrl_c_ends_a_driver_in_an_outage(gcs_prefix, proxy, stage, drivers, backend, fault):
    driver = drivers.start(drivers.script("[stage.step('step', gated)]"), "--prefix", gcs_prefix, "--backend", backend)
    stage.wait_for("step waiting")
    proxy.outage, requests = fault, proxy.count("")
    wait_until(lambda: proxy.count("") > requests + 1)
    driver.press_ctrl_c()
    assert driver.wait() == 130
    assert "Traceback" not in driver.output
    proxy.outage = None
    stage.cue("go")
    step = stage.step("step", gated)
    assert text_of(run_steps([step], prefix=gcs_prefix)[step]) == "attempt 2"


@pytest.mark.parametrize(
    ("fault", "sentence"),
    [
        ("hang", r"Cannot reach gs://marin-tests \(no answer\): check the address"),
        ("hang up", r"Cannot reach gs://marin-tests \(no connection\): check the address"),
        (404, "gs://marin-tests does not exist: check its name"),
        ((401, "Anonymous caller does not have access"), "needs credentials.*gcloud auth application-default login"),
        ((400, "Bucket is a requester pays bucket but no user project provided."), "set FSSPEC_GS_REQUESTER_PAYS"),
    ],
)
@pytest.mark.parametrize("role", ["store", "source", "pinned source"])
def test_a_bucket_that_cannot_be_used_is_refused_at_launch(
    gcs_prefix, proxy, stage, tmp_path, monkeypatch, role, fault, sentence
):
    monkeypatch.setattr(outages, "FIRST_CONTACT_SECONDS", 0.5 if isinstance(fault, str) else 10)
    proxy.outage = fault
    inputs = [] if role == "store" else [source(f"{gcs_prefix}/*.txt", pin="1" if "pinned" in role else None)]
    with pytest.raises(MarinError, match=sentence) as refusal:
        run_steps([stage.step("step", write, *inputs)], prefix=gcs_prefix if role == "store" else tmp_path / "store")
    assert "\n" not in str(refusal.value) and ". " not in str(refusal.value)
    assert stage.notes("step") == []


def test_an_object_that_gcs_unpacks_is_read_whole(gcs_prefix, stage, tmp_path):
    text = "".join(f"line {number}\n" for number in range(20_000))
    file = to_path(f"{gcs_prefix}/lines.txt")
    file.fs.pipe_file(file.path, gzip.compress(text.encode()), fixed_key_metadata={"content_encoding": "gzip"})
    assert storage_for(gcs_prefix).info(str(file)).size < len(text) / 2
    step = stage.step("step", write, source(str(file)))
    assert text_of(run_steps([step], prefix=tmp_path / "store")[step]) == text


@pytest.mark.parametrize("name", ["web.jsonl", "web.jsonl.gz", "web.csv"])
def test_such_an_object_is_not_cut_into_shards_by_its_packed_size(gcs_prefix, tmp_path, name):
    texts = [f"document {number}" for number in range(3_000)]
    lines = ["text", *texts] if name.endswith("csv") else [json.dumps({"text": text}) for text in texts]
    file, packed = to_path(f"{gcs_prefix}/{name}"), gzip.compress("\n".join(lines).encode())
    file.fs.pipe_file(file.path, packed, fixed_key_metadata={"content_encoding": "gzip"})
    step = read("read", Source(str(file)), shard_megabytes=len(packed) / 1.2e6)
    assert read_stats(run_steps([step], prefix=tmp_path / "store")[step])["documents"] == len(texts)
