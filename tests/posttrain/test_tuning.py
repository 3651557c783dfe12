"""A tiny open model goes through `sft` and `dpo`, and their figures are checked against NumPy, a chat at a time."""

import dataclasses
import json
import math
import random

import numpy as np
import pytest
from safetensors.numpy import load_file

from marin import Context, MarinError, run_steps
from marin.cli import main
from marin.data import Source
from marin.evaluate import evaluate, export, read_scores
from marin.executor import Store
from marin.model import AdamW
from marin.posttrain import Chats, Preferences, dpo, sft
from marin.posttrain.examples import read_examples
from marin.train import Checkpoints, average, checkpoint, cooldown, fork, open_model, preflight, read_run
from marin.train.monitoring.monitor import Monitor
from tests.data.tokens.chat_tokenizers import turns, write_tokenizer
from tests.model.open_folders import cross_entropy, packed_logits, random_tensors, write_model
from tests.train.tiny import UNTRACKED

slow = pytest.mark.slow
OPERATION = dataclasses.replace(UNTRACKED, microbatch_tokens=128, checkpoints=Checkpoints(keep_every=2))


class Home:
    def __init__(self, folder):
        rng = random.Random(0)
        self.folder, self.prefix = folder, folder / "store"
        write_tokenizer(write_model(folder / "llama", "llama"))
        chats = [{"messages": turns(str(number), "y" * rng.randint(1, 14))} for number in range(60)]
        pairs = [
            {"prompt": f"{number}?", "chosen": "yes", "rejected": "no" * rng.randint(1, 5)} for number in range(40)
        ]
        for name, records in (("chats", [*chats, {"messages": turns("long", "y" * 99)}]), ("pairs", pairs)):
            (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        self.base = open_model("open", folder / "llama")
        self.tuned = self.sft("chat/sft")
        self.liked = self.dpo()

    def sft(self, name, **changes):
        settings = dict(steps=6, batch=4, context=64, lr=0.01, operation=OPERATION) | changes
        return sft(name, self.base, Chats(self.folder / "chats.jsonl", held_out=8), **settings)

    def dpo(self, **changes):
        settings = dict(steps=4, batch=4, lr=0.003, beta=0.2, operation=OPERATION) | changes
        return dpo("chat/dpo", self.tuned, Preferences(self.folder / "pairs.jsonl", held_out=6), **settings)

    def run(self, *steps):
        return run_steps(steps, prefix=self.prefix, backend="inline")

    def result(self, step):
        return self.run(step)[step]

    def exported(self, name, model):
        return self.result(export(f"exports/{name}", model)).path

    def tensors(self, name, model):
        (file,) = self.exported(name, model).glob("*.safetensors")
        return load_file(file)

    def command(self, capfd, *words):
        capfd.readouterr()
        assert main([*map(str, words), "--prefix", str(self.prefix)]) == 0
        return capfd.readouterr().out

    def batch(self, capfd, run, step):
        """The ids and the marks of each sequence that `marin batch` shows."""
        rows = json.loads(self.command(capfd, "batch", run, step, "--json"))["sequences"]
        marked = [
            [(token, piece["trained"]) for piece in chat["pieces"] for token in piece["ids"]]
            for row in rows
            for chat in row["conversations"]
        ]
        return [tuple(map(np.array, zip(*each, strict=True))) for each in marked]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return Home(tmp_path_factory.mktemp("tuning"))


def nats(tensors, ids, trained):
    """Of each trained token of one sequence, which has a row to itself."""
    return cross_entropy(packed_logits("llama", tensors, [ids[:-1]], [0 * ids[:-1]])[0], ids[1:])[trained[1:]]


def margins(policy, reference, sequences, beta=0.2):
    gains = np.array([nats(reference, *each).sum() - nats(policy, *each).sum() for each in sequences])
    return beta * (gains[::2] - gains[1::2])


def held_out(home, step):
    split = read_examples(home.result(step.config.lessons.examples.step)).held_out
    return [
        each for example in split.take(range(len(split))) for each in zip(example.ids, example.trained, strict=True)
    ]


@slow
def test_sft_weighs_the_answers_tokens_alike_and_keeps_packed_chats_apart(home, capfd):
    run, chats = read_run(home.result(home.tuned)), home.batch(capfd, "chat/sft", 1)
    each = np.concatenate([nats(random_tensors("llama"), *chat) for chat in chats])
    assert len(chats) > 4
    assert run.metrics[0].loss == pytest.approx(each.mean(), abs=1e-4)
    counts = {
        "conversations": len(chats),
        "chat_tokens": sum(len(ids) for ids, _ in chats),
        "trained_tokens": len(each),
    }
    assert run.metrics[0].figures == counts
    assert run.metrics[0].lr == pytest.approx(0.01)

    tuned = home.tensors("sft", home.tuned)
    unseen = np.concatenate([nats(tuned, *chat) for chat in held_out(home, home.tuned)])
    assert run.final_loss == pytest.approx(unseen.mean(), abs=1e-4)
    assert run.final_loss < run.initial.loss - 1


@slow
def test_marin_batch_shows_what_was_trained_on_and_what_was_masked(home, capfd):
    home.run(home.liked)
    lines = home.command(capfd, "batch", "chat/sft", 3, "--limit", 1).splitlines()
    trained = [line.partition("| ")[2] for line in lines if line.startswith("  trained")]
    assert "chats.jsonl" in lines[0]
    assert "   masked | <|start|>assistant" in lines
    assert {answer.lstrip("y") for answer in trained} == {"<|stop|>"}
    pair = home.command(capfd, "batch", "chat/dpo", 1, "--limit", 1)
    assert pair.index("chosen") < pair.index("trained | yes<|stop|>") < pair.index("rejected")


@slow
def test_dpo_records_the_loss_and_margins_that_its_formula_gives(home, capfd):
    run, reference = read_run(home.result(home.liked)), home.tensors("sft", home.tuned)
    assert run.metrics[0].loss == pytest.approx(math.log(2), abs=1e-5)
    assert run.initial.figures["accuracy"] == 0.5

    third = margins(home.tensors("early", checkpoint(home.liked, 2)), reference, home.batch(capfd, "chat/dpo", 3))
    assert run.metrics[2].loss == pytest.approx(np.logaddexp(0, -third).mean(), abs=1e-4)
    assert run.metrics[2].figures["margin"] == pytest.approx(third.mean(), abs=1e-4)

    unseen = margins(home.tensors("dpo", home.liked), reference, held_out(home, home.liked))
    assert run.evaluations[-1].figures["margin"] == pytest.approx(unseen.mean(), abs=1e-4)
    assert run.evaluations[-1].figures["accuracy"] == (unseen > 0).mean() == 1
    rows = json.loads(home.command(capfd, "table", "chat/", "--json"))
    assert [(row["method.kind"], row["final_accuracy"]) for row in rows] == [("dpo", 1), ("sft", None)]


@slow
def test_the_reference_is_scored_once_whatever_the_training(home):
    home.run(home.liked)
    states = home.run(home.dpo(beta=0.5, lr=0.001, seed=1, steps=1)).states
    assert (states["chat/dpo/reference"], states["chat/dpo"]) == ("cached", "done")


@slow
def test_the_reference_counts_its_progress_in_pairs(home, monkeypatch):
    home.run(home.tuned)
    pairs, reports = Preferences(home.folder / "pairs.jsonl", held_out=5), []
    counted = dpo("counted", home.tuned, pairs, steps=1, batch=4, lr=0.003, operation=OPERATION)
    monkeypatch.setattr("marin.posttrain.reference.PAIRS_IN_A_PART", 16)
    monkeypatch.setattr(Context, "progress", lambda self, *report: reports.append(report))
    run_steps([counted], prefix=home.prefix, backend="inline", run_only="counted/reference")
    assert reports[-4:] == [(0, 40), (16, 40), (32, 40), (35, 40)]


@slow
def test_a_run_that_dies_resumes_to_the_same_result(home, monkeypatch):
    again, stepped = home.sft("again"), Monitor.stepped
    with monkeypatch.context() as patch:
        patch.setattr(Monitor, "stepped", lambda self: 1 / 0 if self._run.step == 5 else stepped(self))
        with pytest.raises(MarinError, match="ZeroDivisionError"):
            home.run(again)
    assert read_run(home.result(again)) == read_run(home.result(home.tuned))
    assert "step-4" in Store(home.prefix).current("again").result.start.adopted


@slow
def test_the_card_tells_every_stage_and_no_place(home):
    card = (home.exported("dpo", home.liked) / "README.md").read_text()
    assert "post-training by Marin: supervised fine-tuning, then preference tuning." in card
    assert "| Supervised fine-tuning | chat/sft | 6 |" in card
    assert "beta 0.2" in card
    assert "| Accuracy | 0.5000 | 1.0000 |" in card
    assert str(home.folder) not in card
    tuned = home.exported("sft", home.tuned)
    assert "| chats | 100% | 52 | 8 | 1 | Not checked |" in (tuned / "README.md").read_text()
    assert json.loads((tuned / "generation_config.json").read_text()) == {"eos_token_id": [259, 256]}, "a turn ends"
    soup = home.exported("soup", average("soup", [home.tuned, checkpoint(home.tuned, 4)]))
    assert "base model" not in (soup / "README.md").read_text()


@slow
def test_a_tuned_model_is_preflighted_and_scored_like_any(home):
    assert "chat/dpo" in preflight([home.liked])
    (text := home.folder / "text.jsonl").write_text('{"text": "yyyyyyyy"}\n')
    scores = read_scores(home.result(evaluate("scores", {"dpo": home.liked}, {"text": Source(str(text))})))
    assert scores["dpo"].context == 64
    assert math.isfinite(scores["dpo"].sets["text"].loss)


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda home: home.sft("x", lr=None), "give either lr"),
        (lambda home: home.sft("x", optimizer=AdamW(lr=0.1)), "give either lr"),
        (lambda home: home.sft("x", lr="1e-4"), "lr is '1e-4'"),
        (lambda home: home.sft("x", steps=0), "steps is 0"),
        (lambda home: home.sft("x", batch=1.5), "batch is 1.5"),
        (lambda home: home.sft("x", context=0), "context is 0"),
        (lambda home: home.sft("x", operation="gpu"), "operation is 'gpu'"),
        (lambda home: home.dpo(beta=0), "beta is 0"),
        (lambda home: home.dpo(batch=None), "batch is None"),
        (lambda home: sft("x", home.base, "chats.jsonl", steps=1, batch=1, lr=0.1), "Give the files as Chats"),
        (lambda home: fork("x", home.tuned, 2), "has no forks"),
        (lambda home: cooldown("x", home.liked, 2, 2), "has no forks"),
    ],
)
def test_a_wrong_setting_is_refused_as_it_is_declared(home, declare, message):
    with pytest.raises(MarinError, match=message):
        declare(home)
