import dataclasses
import json
import shutil

import numpy as np
import pytest

from marin import run_steps
from marin.data.stored.token_cache import read_token_documents
from marin.train import checkpoint, fork, read_run
from marin.train.core.scoring import Windows
from tests.experiments.voyage import EXPERIMENTS, Voyage
from tests.model.open_folders import cross_entropy, packed_logits, random_tensors, write_model

pytestmark = pytest.mark.slow


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(EXPERIMENTS)
    import continue_open_model

    return continue_open_model


def test_the_first_loss_is_the_models_own_and_then_it_falls(script, tiny, tmp_path, capsys):
    folder = write_model(tmp_path / "tiny-llama", "llama")
    options = script.Options("smoke", data=str(tiny.folder / "data.yaml"), model=str(folder), lr_scale=300)
    (last,) = script.build(options)
    first, sets = checkpoint(last, 16).step, last.config.eval_sets
    again = fork("again", last, at=7)
    outcome = run_steps([last, again, sets["code"].step], prefix=tmp_path / "store", backend="inline")
    run = read_run(outcome[last])

    for name, cache in sets.items():
        rows = Windows.of(read_token_documents(outcome[cache.step] / cache.subpath), 64).sample(256)
        logits = packed_logits("llama", random_tensors("llama"), rows.tokens[:, :-1], rows.segments[:, :-1])
        own = cross_entropy(logits, rows.tokens[:, 1:])[np.diff(rows.segments) == 0].mean()
        assert run.initial.losses[name] == pytest.approx(own, rel=1e-5)
    assert run.metrics[0].loss == pytest.approx(run.initial.loss, rel=0.05)
    assert run.final_loss < run.initial.loss - 2
    assert run.metrics[0].expert_imbalance is None
    assert first.facts["total_params"] == sum(array.size for array in random_tensors("llama").values())

    resumed = read_run(outcome[again])
    assert (resumed.metrics, resumed.initial) == (run.metrics, run.initial)

    script.summarise(outcome)
    assert f"{run.initial.loss:.4f}  as published" in capsys.readouterr().out

    (fresh,) = script.build(dataclasses.replace(options, from_scratch=True))
    scratch = read_run(run_steps([fresh], prefix=tmp_path / "store", backend="inline")[fresh])
    assert scratch.initial is None
    assert scratch.final_loss < scratch.metrics[0].loss - 2


@pytest.mark.parametrize("scale", ["smoke", "local", "gpu", "node", "full"])
def test_every_scale_is_declared_without_the_hub(script, scale, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    (last,) = script.build(script.Options(scale))
    published = {"smoke": 82e6, "local": 82e6, "gpu": 362e6, "node": 1.71e9, "full": 8.19e9}
    assert last.facts["total_params"] == pytest.approx(published[scale], rel=0.005)


def test_planning_imports_no_levanter_even_the_first_time(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    voyage, flags = Voyage(tmp_path / "store", tmp_path), ("--scale", "full", "--dry_run", "--json")
    done = voyage.run(*flags, script="continue_open_model.py", python=("-X", "importtime"))
    imported = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert not imported & {"jax", "levanter", "transformers", "ray"}
    assert json.loads(done.stdout)["steps"][-1]["name"] == "full/continued/Qwen3-8B-Base/midtrain"
    assert not voyage.outside_calls
    assert list((tmp_path / "cache/marin/models").iterdir())


@pytest.mark.optional
def test_distilgpt2_improves_on_the_smoke_corpus(script, tmp_path):
    (last,) = script.build(script.Options("smoke"))
    run = read_run(run_steps([last], prefix=tmp_path / "store", backend="inline")[last])
    shutil.rmtree(tmp_path / "store")  # two checkpoints of a gigabyte
    assert 2 < run.final_loss < run.initial.loss - 0.2 < 6
