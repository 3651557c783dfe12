"""A model without a chat template gets one, and rows for its markers."""

import numpy as np
import pytest

from marin import run_steps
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


@pytest.mark.parametrize(("kind", "tables"), [("recipe", 2), ("llama", 2), ("gpt2", 1)])
def test_growing_keeps_every_weight_and_adds_rows_for_the_markers(tiny, tmp_path, kind, tables):
    if kind == "recipe":
        given = pretrain("ready/base", tiny.spec, tiny.even, tiny.corpus.eval)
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
