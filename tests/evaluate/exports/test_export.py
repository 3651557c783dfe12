"""Exports of real runs: what they load as, and what their cards say."""

import dataclasses
import json
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import yaml
from upath import UPath

from marin import ExecutorStep, MarinError
from marin.data import load_data_file, mix, prepare
from marin.evaluate import Scores, evaluate, export, load_export, read_scores
from marin.evaluate.estimates import CHOICE, DOCUMENT, set_score, task_score
from marin.evaluate.exports.model_card import score_blocks
from marin.executor.config.encoding import encode_config
from marin.executor.upkeep.catalog import find
from marin.model import AdamW, Part, Weight, recipe_shape
from marin.train import checkpoint, fork, midtrain, open_model, pretrain, read_run
from marin.train.records.run_records import model_from
from marin.train.weights.layout import own_tensors
from marin.train.weights.shards import write_shard
from marin.train.weights.stored import StoredWeights, model_arrays
from tests.model.open_folders import write_model

pytestmark = pytest.mark.slow


def checkpoint_logits(home, run, ids):
    import jax

    from marin.train.checkpoints.state import load_model
    from marin.train.core.devices import model_mesh

    config, tokens = run.config, np.array([ids], np.int32)
    with model_mesh(config.model, config.operation) as mesh:
        network = load_model(config.model, config.operation.kernels, home.result(run).parts[checkpoint(run).part], mesh)
        return np.asarray(jax.jit(type(network).logits)(network, tokens, np.zeros_like(tokens)))[0]


def card_of(result):
    _, front_matter, text = (result.path / "README.md").read_text().split("---\n", 2)
    return yaml.safe_load(front_matter), text


def test_a_copy_of_the_export_gives_the_checkpoints_logits(home, tmp_path):
    model = load_export(shutil.copytree(home.folder, tmp_path / "copy"))
    ids = model.encode("the ladder forecasts a hero and every rung is trained on text that was read once")[:16]
    assert len(list(home.folder.glob("model-0000?-of-0000?.safetensors"))) > 2
    np.testing.assert_array_equal(model.logits(ids), checkpoint_logits(home, home.last, ids))
    np.testing.assert_allclose(model.logits(ids[:5]), model.logits(ids)[:5], atol=1e-5)


def test_bfloat16_is_close(home, model):
    rounded = load_export(home.result(export("home/half", home.last, dtype="bfloat16")))
    ids = model.encode("def return")
    assert 0 < np.abs(rounded.logits(ids) - model.logits(ids)).max() < 0.05


def continued(tiny, folder, kind):
    """A run that starts from a tiny open model."""
    base = open_model(f"home/{kind}/open", write_model(folder, kind))
    corpus = prepare(load_data_file(tiny.folder / "data.yaml"), tokenizer=base.tokenizer, topics=2)
    spec = tiny.changed(model=base.at_context(16), optimizer=AdamW(lr=0.01), steps=20)
    mixture = mix(f"home/{kind}/mix", corpus, tokens=spec.total_tokens, context=16)
    return midtrain(f"home/{kind}/run", base, mixture, run=spec, eval_sets=corpus.eval)


def test_a_levanter_model_is_a_hugging_face_folder_with_the_same_logits(home, tiny, tmp_path):
    from transformers import AutoConfig, AutoTokenizer

    run = continued(tiny, tmp_path, "gpt2")
    result = home.result(export("home/gpt2/export", run))
    model = load_export(result)
    ids = model.encode("the ladder forecasts a hero")[:16]
    np.testing.assert_array_equal(model.logits(ids), checkpoint_logits(home, run, ids))

    assert AutoConfig.from_pretrained(result.path.path).architectures == ["GPT2LMHeadModel"]
    assert AutoTokenizer.from_pretrained(result.path.path)("a héro")["input_ids"] == model.encode("a héro")
    front_matter, text = card_of(result)
    assert front_matter["library_name"] == "transformers"
    assert "| Started from | An open model, from a folder. Its own training is not counted" in text
    for file in result.files:
        assert str(tmp_path.parent).encode() not in file.read_bytes()


WITH_TRANSFORMERS = """
import json, sys
from transformers import AutoModelForCausalLM, AutoTokenizer
model, report = AutoModelForCausalLM.from_pretrained(sys.argv[1], output_loading_info=True)
assert not any(report.values()), report
ids = AutoTokenizer.from_pretrained(sys.argv[1])(sys.argv[2], return_tensors="pt")["input_ids"]
print(json.dumps(model(ids).logits[0].tolist()))
"""


@pytest.mark.optional
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_transformers_computes_the_same_logits_from_the_export(home, tiny, tmp_path, kind):
    python = os.environ.get("MARIN_TEST_TORCH_PYTHON") or pytest.skip("MARIN_TEST_TORCH_PYTHON is not set")
    folder = home.result(export(f"home/{kind}/shards", continued(tiny, tmp_path, kind), shard_megabytes=0.02)).path
    theirs = json.loads(subprocess.check_output([python, "-c", WITH_TRANSFORMERS, folder.path, "the ladder"]))
    model = load_export(folder)
    np.testing.assert_allclose(model.logits(model.encode("the ladder")), theirs, atol=1e-4)


def test_the_card_tells_the_lineage_and_no_place(home, tiny):
    forked = fork("home/fork", home.last, at=32, optimizer={"lr": 0.01}, skip_batches=2, mixture=tiny.even)
    scores = evaluate("home/scores", {"other": home.first, "this": forked}, tiny.corpus.eval)
    title = "<b>Ours</b> | *v1*\n# two"
    result = home.result(export("home/fork_export", forked, evaluation=scores, title=title, license="apache-2.0"))
    front_matter, text = card_of(result)
    assert front_matter["license"] == "apache-2.0"
    assert text.startswith("\n# \\<b\\>Ours\\</b\\> \\| \\*v1\\* \\# two\n")
    assert f"5,120 tokens in 40 updates, which is about {5120 * tiny.spec.model.flops_per_token:.3g} FLOPs" in text
    assert "| Pretraining | 1 to 32 | 8 x 16 | 4,096 |\n| Fork | 33 to 40 | 8 x 16 | 1,024 |" in text
    assert "after update 32: optimizer.lr 0.03 became 0.01; 16 sequences skipped." in text
    assert "| Source | From | Tokens | Pretraining | Fork |" in text
    assert "No forecast is on record" in text
    assert f"| Final loss | {read_run(home.result(forked)).final_loss:.4f} |" in text
    assert f"| code | {read_scores(home.result(scores))['this'].sets['code'].loss:.4f} ± " in text
    for file in result.files:
        assert str(tiny.folder.parent).encode() not in file.read_bytes()


def test_the_card_carries_the_caveats_of_its_scores():
    documents = np.array([(1, 0, 1, 1), (5, 0, 1, 1)], DOCUMENT)
    choices = np.array([(n // 2, n % 3, 1, 1, n % 2 == 0, False, n < 2) for n in range(4)], CHOICE)
    seen = np.array([True, False])
    sets = {"news": dataclasses.replace(set_score(documents, seen), lossy=True)}
    asked = {"shape": "harness:piqa", "first_prompt": "```\r<b>Why?\nAnswer:", "first_answer": " so"}
    tasks = {"quiz": dataclasses.replace(task_score(choices, 5, seen), **asked)}
    scores = Scores(context=8, open_model=False, sets=sets, tasks=tasks, macro=None, micro=None)
    text = "\n".join(score_blocks(scores, "float32", from_open_model=True))
    assert "| news, without the overlap | 5.0000 |" in text
    assert "| quiz, without the overlap | 0.0% |" in text
    assert "piqa, to be continued with ' so':\n    ```\n    <b>Why?\n    Answer:" in text.replace("\\", "")
    for caveat in ("loses some of the text of news", "1 of 2 in quiz", "may have been trained on any"):
        assert caveat in text


def test_an_unknown_scheme_is_refused():
    with pytest.raises(MarinError, match="Cannot open nowhere://"):
        load_export("nowhere://models/toy")


def edit_record(url, change):
    record = json.loads(Path(url).read_text())
    change(record)
    Path(url).write_text(json.dumps(record))


def test_the_card_tells_what_was_trained_and_not_what_the_script_now_says(home, tiny, tmp_path):
    store = home.copy_to(tmp_path)
    costly = find(store, "home/midtrain").last
    edit_record(f"{costly.url}.start.json", lambda record: record.update(gpus=8))
    edit_record(f"{costly.url}.end.json", lambda record: record.update(seconds=3600))
    store.index_gpu_run(costly.entry.name, costly.entry.key, "0")
    places = {"prose": "hf://datasets/lab/prose/data/*.parquet", "code": "https://me:secret@intranet/code.jsonl"}
    for name, url in places.items():
        for entry in store.entries(f"data/{name}/read"):
            edit_record(
                f"{entry.last.url}.start.json", lambda record, url=url: record["inputs"]["files"].update(url=url)
            )

    drifted = export("export", midtrain("home/midtrain", home.first, tiny.even))
    front_matter, text = card_of(home.result(drifted, tmp_path, keep="midtrain"))
    assert front_matter["datasets"] == ["lab/prose"]
    assert re.search(r"\| code \| Files from outside the hub \| \S+ \| 50% \| 90% \|", text)
    assert "intranet" not in text


def test_a_bucket_gives_the_same_export_as_a_disk(home, model, gcs_prefix):
    home.copy_to(gcs_prefix)
    step = export("home/export", home.last, shard_megabytes=0.02)
    result = home.result(step, gcs_prefix)
    assert result.digest == home.result(step).digest
    np.testing.assert_array_equal(load_export(str(result.path)).logits([0, 5, 9]), model.logits([0, 5, 9]))


def write_forecast(loss, ctx):
    final = {"loss": loss, "low": loss - 0.1, "high": loss + 0.1}
    (ctx.output / "forecast.json").write_text(json.dumps({"final": final, "curve": [], "extrapolation": 12.0}))


def test_the_card_sets_the_forecast_on_record_against_the_outcome(home, tiny):
    promise = ExecutorStep("home/promise", write_forecast, 2.0)
    first = pretrain("home/promised/pretrain", tiny.spec, tiny.even, tiny.corpus.eval, after=[promise])
    last = midtrain("home/promised/midtrain", first, tiny.even)
    outcome = read_run(home.result(last)).final_loss
    _, text = card_of(home.result(export("home/promised/export", last)))
    assert "on record before the run started" in text
    assert "2.0000 (90% interval 1.9000 to 2.1000)" in text
    assert f"{2 / outcome - 1:+.2%}, outside its interval" in text

    _, text = card_of(home.result(export("home/promised/early", last, step=32)))
    assert "from update 32 of 40, so it is not the run's outcome" in text
    assert "Error of the forecast" not in text
    assert "Midtraining" not in text

    late = fork("home/late", home.last, at=32, after=[promise])
    assert "on record only from update 33 on" in card_of(home.result(export("home/late_export", late)))[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "float16"}, "Choose 'float32' or 'bfloat16'"),
        ({"shard_megabytes": "5GB"}, "Make it a number"),
        ({"shard_megabytes": float("nan")}, "Make it a number"),
        ({"license": "MIT\nwidget: x"}, "the hub's name"),
        ({"step": 41}, "no checkpoint 41"),
        ({"evaluation": "scores"}, "what `evaluate` returned"),
    ],
)
def test_bad_options_are_refused_when_declared(home, options, message):
    with pytest.raises(MarinError, match=message):
        export("refused", home.last, **options)


def test_another_checkpoints_scores_are_refused(home, tiny):
    with pytest.raises(MarinError, match="does not score home/midtrain part step-40"):
        export("refused", home.last, evaluation=evaluate("scores", {"first": home.first}, tiny.corpus.eval))


def replaced(old, new):
    return lambda content: content.replace(old, new)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", replaced(b'"format": 1', b'"format": 2'), "format 2.*Upgrade"),
        ("config.json", replaced(b'"marin": {', b'"other": {'), "config.json of .* is damaged"),
        ("config.json", lambda content: content[:100], "config.json is damaged"),
        ("config.json", replaced(b'"layers": 2', b'"layers": 3'), r"the tensor blocks\.2\..* is missing"),
        ("config.json", replaced(b'"shared_experts": 1', b'"shared_experts": 0'), "its model has no place"),
        ("config.json", replaced(b'"experts": 4', b'"experts": 4000000000'), "GB of memory.*`sample` step"),
        ("tokenizer.json", lambda content: b"{}", "tokenizer.json cannot be read"),
        ("model.safetensors.index.json", lambda content: content[:100], "index.json"),
        ("model-00002-*", lambda content: content[:-4], "model-00002.* cut short"),
    ],
)
def test_a_damaged_export_is_refused(home, tmp_path, file, change, message):
    (path,) = shutil.copytree(home.folder, tmp_path / "copy").glob(file)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(MarinError, match=message):
        load_export(tmp_path / "copy")


@dataclass(frozen=True)
class Gains(Part):
    taps: tuple[int, ...] = (1,)

    def weights(self, shape):
        return {"gain": Weight((shape.width,), group="adam", fill=1)}

    def forward_flops(self, shape, index):
        return shape.width

    def __call__(self, weights, x, layer):
        return x * weights["gain"]


def test_a_users_part_is_taken_only_from_the_classes_that_the_user_gives():
    shape = recipe_shape(128, feed_forward=Gains((2, 3)))
    tree = json.loads(json.dumps(encode_config(shape).tree))
    assert model_from(tree, [Gains]) == model_from(tree, [Gains((2, 3))]) == shape
    for parts in ([], [Gains((4,))]):
        with pytest.raises(MarinError, match=r"own class 'Gains'.*parts=\["):
            model_from(tree, parts)
    with pytest.raises(MarinError, match="Gains has no field 'taps'"):
        model_from(tree, [dataclasses.make_dataclass("Gains", [])])


def test_a_model_with_the_users_parts_loads_once_they_are_given(home, tiny, tmp_path, generate):
    """The home run's export with other weights, which saves compiling a training step."""
    import jax
    from levanter.checkpoint import save_checkpoint

    from marin.model.network import create_network

    shape = dataclasses.replace(tiny.spec.model, attention=Gains(), feed_forward=Gains((2,)))
    blanks, rng = jax.eval_shape(lambda: create_network(shape, jax.random.PRNGKey(0))), np.random.default_rng(0)
    network = jax.tree.map(lambda blank: jax.device_put(rng.standard_normal(blank.shape, np.float32)), blanks)
    save_checkpoint({"model": network}, 0, str(saved := UPath(tmp_path / "checkpoint")))
    folder = UPath(shutil.copytree(home.folder, tmp_path / "copy", ignore=shutil.ignore_patterns("model*")))
    write_shard(([StoredWeights(saved)], "model.safetensors", own_tensors(model_arrays(saved), "float32")), folder)
    edit_record(folder / "config.json", lambda config: config["marin"].update(model=encode_config(shape).tree))

    model = load_export(folder, parts=[Gains])
    assert jax.tree.all(jax.tree.map(np.array_equal, model.network, network))
    assert "--parts FILE.py" in generate(folder, status=2).err
    printed = generate(folder, "def", "--parts", __file__, "--json").out
    assert json.loads(printed)["completion"] == model.generate("def")
