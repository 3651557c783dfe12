"""The recipe's export in transformers. The optional tests need MARIN_TEST_TORCH_PYTHON, and `-s` shows the figures."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from marin.evaluate import export, load_export
from marin.model import recipe_shape
from marin.train import pretrain

pytestmark = pytest.mark.slow

# Five layers give a global one on the period and another off it. The window is far shorter than the text.
SHAPE = dict(layers=5, head_size=8, heads=4, local_kv_heads=2, global_kv_heads=1, context=16, window=5, gate_rank=4)
KINDS = {
    "experts": dict(experts=6, experts_per_token=2, shared_experts=2, rope_theta=500),
    "no_shared_experts": dict(experts=4, experts_per_token=1, shared_experts=0, window=1, global_kv_heads=2),
    "dense": dict(experts=4, experts_per_token=2, dense=True),
}


def test_the_export_names_its_definition_and_its_card_says_how_to_trust_it(home):
    config = json.loads((home.folder / "config.json").read_text())
    for reference in config["auto_map"].values():
        module, name = reference.split(".")
        assert f"class {name}(" in (home.folder / f"{module}.py").read_text()
    assert config["layer_types"][-1] == "full_attention"
    assert 'model=".", trust_remote_code=True' in (home.folder / "README.md").read_text()


@pytest.mark.optional
@pytest.mark.parametrize("kind", KINDS)
def test_transformers_computes_and_writes_what_marin_does(home, tiny, tmp_path, kind):
    python = os.environ.get("MARIN_TEST_TORCH_PYTHON") or pytest.skip("MARIN_TEST_TORCH_PYTHON is not set")
    shape = recipe_shape(32, vocab_size=tiny.corpus.vocab_size, **SHAPE | KINDS[kind])
    run = pretrain(f"pytorch/{kind}", tiny.changed(model=shape), tiny.even, tiny.corpus.eval)
    folder = home.result(export(f"pytorch/{kind}/export", run, shard_megabytes=0.1)).path
    half = home.result(export(f"pytorch/{kind}/half", run, dtype="bfloat16")).path
    model = load_export(folder)
    ids = model.encode("the ladder forecasts a hero and every rung is trained on text that was read once")[:16]
    script, environment = Path(__file__).with_name("with_pytorch.py"), os.environ | {"HF_HOME": str(tmp_path)}
    command = [python, script, folder.path, half.path, tmp_path / "saved", json.dumps(ids)]
    theirs = json.loads(subprocess.check_output(command, env=environment))

    ours = model.logits(ids)
    for way, logits in theirs["logits"].items():
        print(f"{kind}, {way}: {np.abs(ours - logits).max():.1e}")
        np.testing.assert_allclose(logits, ours, atol=1e-4, err_msg=way)
    assert np.median(np.abs(ours - theirs["bfloat16"])) < 0.05
    for length, written in zip((2, 7), theirs["greedy"], strict=True):
        assert written == model.logits(ids[:length] + written)[length - 1 : -1].argmax(-1).tolist()
    assert theirs["widths"] == [7] + [1] * 7
    assert theirs["beams"]["cached"] == theirs["beams"]["plain"]
    np.testing.assert_array_equal(load_export(tmp_path / "saved").logits(ids), ours)
