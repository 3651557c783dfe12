"""A model without a chat template gets one, and rows for its markers."""

import dataclasses

import numpy as np
import pytest

from marin import MarinError, run_steps
from marin.data.tokens.chat import load_chat_template
from marin.data.tokens.tokenizer import load_tokenizer
from marin.posttrain import chat_ready
from marin.train import open_model, pretrain
from marin.train.models import model_of
from marin.train.weights.stored import StoredWeights, arrays_of
from tests.data.tokens.chat_tokenizers import HEADED, shown, turns, write_tokenizer
from tests.model.open_folders import write_model

pytestmark = pytest.mark.slow


def arrays(folder, shape):
    array_at = StoredWeights.at(folder, shape).open()
    return {path: array_at(path).read((slice(None),) * len(sides)) for path, (sides, _) in arrays_of(shape).items()}


@pytest.mark.parametrize(("kind", "tables"), [("recipe", 2), ("dense", 2), ("llama", 2), ("gpt2", 1)])
def test_growing_keeps_every_weight_and_adds_rows_for_the_markers(tiny, tmp_path, kind, tables):
    if kind == "recipe":
        given = pretrain("ready/base", tiny.spec, tiny.even, tiny.corpus.eval)
    elif kind == "dense":
        dense = tiny.changed(model=dataclasses.replace(tiny.spec.model, dense=True), steps=20)
        given = pretrain("ready/dense/base", dense, tiny.even, tiny.corpus.eval)
    else:
        given = open_model(f"ready/{kind}/base", write_model(tmp_path, kind))
    step = chat_ready(f"ready/{kind}/grown", given)
    base, ready = model_of(given), model_of(step)
    assert chat_ready("again", step) is step
    assert ready.shape.vocab_size == {300: 320, 320: 384}[base.shape.vocab_size]

    outcome = run_steps([step], prefix=tiny.prefix, backend="inline")
    stored, known = outcome[base.weights.step], load_tokenizer(outcome[base.tokenizer.step]).get_vocab_size()
    before = arrays(stored.parts[base.weights.part] if base.weights.part else stored.path / "weights", base.shape)
    after = arrays(outcome[step].path, ready.shape)
    grown = [path for path in before if before[path].shape != after[path].shape]
    assert len(grown) == tables
    assert all(np.array_equal(before[path], after[path]) for path in before.keys() - grown)
    for path in grown:
        old, new = (each[path] if each[path].shape[0] >= known else each[path].T for each in (before, after))
        assert np.array_equal(new[:known], old[:known])
        assert len(np.unique(new[known : known + 6], axis=0)) == 6, "each marker starts out as a token of its own"
        np.testing.assert_allclose(new[-1], old[:known].mean(axis=0), atol=1e-6)

    tokenizer, template = load_tokenizer(outcome[step]), load_chat_template(outcome[step].path)
    call = {"role": "assistant", "tool_calls": [{"name": "f"}]}
    ids, trained = template.conversation(
        [*turns("a"), call, {"role": "tool", "content": "1"}, *turns("", "b")[1:]], [{}]
    )
    assert shown(tokenizer, ids[1:], trained[1:]) == (
        '<|system|>[{}]<|end|><|user|>a<|end|><|assistant|>«<|call|>{"name": "f", "arguments": {}}<|end|>»'
        "<|tool|>1<|end|><|assistant|>«b<|end|>»"
    )
    assert template.end_id == known + 5
    assert tokenizer.encode(tokenizer.decode(ids, skip_special_tokens=False)).ids == ids.tolist(), "one start token"


def test_a_model_with_a_template_is_left_as_it_is(tmp_path):
    folder = write_model(tmp_path / "run[1]", "llama")
    write_tokenizer(folder)
    assert chat_ready("ready", base := open_model("base", folder)) is base
    write_tokenizer(folder, None)
    assert chat_ready("ready", base) is not base
    (folder / "chat_template.jinja").write_text(HEADED)
    assert chat_ready("ready", base) is base


def test_the_hub_is_asked_once_and_then_its_cache_decides(tmp_path, monkeypatch):
    import huggingface_hub as hub

    folder, cached, asked = write_model(tmp_path / "model", "llama"), {"config.json"}, []
    write_tokenizer(folder, None)

    def download(repository, name, revision):
        asked.append(name)
        if not (folder / name).exists():
            raise hub.errors.LocalEntryNotFoundError(name)
        cached.add(name)
        return folder / name

    def from_cache(repository, name, revision):
        return str(folder / name) if name in cached else None

    monkeypatch.setattr(hub, "hf_hub_download", download)
    monkeypatch.setattr(hub, "try_to_load_from_cache", from_cache)
    base = open_model("base", "lab/model")
    for _ in range(2):
        step = chat_ready("ready", base)
        assert step is not base
        assert asked == ["tokenizer_config.json", "chat_template.jinja"]

    (folder / "chat_template.jinja").write_text(HEADED)  # which the cache lacks, as an earlier release left it
    with pytest.raises(MarinError, match="has a chat template of its own"):
        run_steps([step], prefix=tmp_path / "store", backend="inline")
    assert chat_ready("ready", base) is base
