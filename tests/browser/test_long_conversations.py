"""What real post-training and evaluation store, read as conversations."""

import json
import re

import pytest

from marin import run_steps
from marin.data import Task
from marin.evaluate import evaluate, read_answers, read_samples, sample
from marin.posttrain import Preferences, Prompts, chat_ready, read_rollouts, rl
from marin.posttrain.tokenizing import tokenized
from marin.train import open_model
from marin.train.models import model_of
from tests.browser.serving import serving, words
from tests.browser.shelves import count_in, every_number, rows_in, settled
from tests.data.tokens.chat_tokenizers import write_tokenizer
from tests.model.open_folders import write_model
from tests.train.tiny import UNTRACKED

pytestmark = pytest.mark.slow


def length_of(record, answer):
    return len(answer) + len(record["prompt"])


def is_even(record, answer):
    return int(record["answer"]) % 2 == 0


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")

    def written(name, records):
        (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))
        return str(folder / name)

    write_tokenizer(write_model(folder / "llama", "llama"), None)
    model = chat_ready("ready", open_model("open", folder / "llama"))
    prompts = Prompts(written("prompts.jsonl", [{"prompt": f"{7**n}?"} for n in range(8)]), held_out=2)
    solver = rl(
        "rl", model, prompts, reward=length_of, steps=2, batch=2, group=4, max_tokens=3, lr=0.01, operation=UNTRACKED
    )
    sums = written("sums.jsonl", [{"question": f"{n}+1?", "answer": str(n + 1)} for n in range(6)])
    task = Task(sums, generate={"max_tokens": 3, "chat": True, "metric": is_even, "extract": None})
    pairs = Preferences(written("pairs.jsonl", [{"prompt": "Way?", "chosen": "up", "rejected": "down"}]), held_out=0)
    steps = [
        solver,
        evaluate("scores", {"solver": solver}, {"sums": task}),
        sample("samples", model, prompts=["Once"], max_tokens=3),
    ]
    run_steps([*steps, tokenized("pairs", pairs, model_of(model), 64).step], prefix=folder / "store", backend="inline")
    with serving(folder / "store") as site:
        yield site


def test_rollouts_are_sorted_by_their_reward(tuned):
    rollouts = read_rollouts("rl", prefix=tuned.store.prefix)
    ranked = sorted(range(len(rollouts)), key=lambda number: -rollouts[number].reward)
    assert ranked != sorted(ranked) and every_number(tuned, name="rl", sort="-reward") == ranked
    asked = re.search(r"\d+\?", rollouts[0].prompt)[0]
    assert f"user {asked} assistant" in tuned.text("document", name="rl", row=1)


def test_answers_are_filtered_by_whether_they_were_right(tuned):
    answers = read_answers("scores", "solver", "sums", prefix=tuned.store.prefix)
    assert every_number(tuned, name="scores", fate="right") == [a.item for a in answers if a.score] == [1, 3, 5]
    page = tuned.text("document", name="scores", source="solver on sums", row=3)
    assert re.search(r"user .*2\+1\?.* assistant .*reference 3", page)
    assert count_in(settled(tuned, name="scores/answers", q="2+1?")).startswith("1 of 6 items")
    assert "right answer 3" in words(rows_in(settled(tuned, name="scores/sums/prompts"))[2])


def test_a_tokenized_pair_shows_which_tokens_are_trained_on(tuned):
    page = tuned.html("document", name="pairs/tokenize", source="train", row=1)
    assert "user Way? Chosen assistant up Rejected assistant down" in words(page)
    assert "".join(re.findall("data-trained>(.*?)</span>", page)) == "up&lt;|end|&gt;down&lt;|end|&gt;"


def test_samples_follow_their_prompts(tuned):
    assert len(read_samples("samples", prefix=tuned.store.prefix)) == 1
    assert "prompt Once assistant" in tuned.text("source", name="samples")
