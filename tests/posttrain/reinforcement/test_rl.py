"""A tiny open model learns from a reward, and its run is checked against NumPy."""

import dataclasses
import json
import math

import numpy as np
import pytest
from safetensors.numpy import load_file

from marin import MarinError, Resources, run_steps
from marin.evaluate import export
from marin.posttrain import Prompts, read_rollouts, rl
from marin.posttrain.reinforcement import feed
from marin.train import Checkpoints, Operation, checkpoint, open_model, preflight, read_run
from marin.train.monitoring.monitor import Monitor
from tests.data.tokens.chat_tokenizers import BRACKETED, write_tokenizer
from tests.model.open_folders import cross_entropy, packed_logits, random_tensors, write_model
from tests.train.tiny import UNTRACKED

slow = pytest.mark.slow
OPERATION = dataclasses.replace(UNTRACKED, microbatch_tokens=256, checkpoints=Checkpoints(keep_every=5))


class Home:
    def __init__(self, folder):
        self.folder, self.prefix = folder, folder / "store"
        tokenizer = write_tokenizer(write_model(folder / "llama", "llama"), BRACKETED)
        tokenizer.add_tokens([f"~{number}" for number in range(320 - tokenizer.get_vocab_size())])  # no row is spare
        tokenizer.save(str(folder / "llama" / "tokenizer.json"))
        records = [{"prompt": f"{number}?", "below": "a"} for number in range(60)]
        (folder / "problems.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        self.base = open_model("open", folder / "llama")

    def rl(self, name="chat/rl", **changes):
        def early_letters(record, answer):
            return sum(letter < record["below"] for letter in answer)

        settings = dict(reward=early_letters, steps=20, batch=4, group=8, max_tokens=4, lr=0.02, beta=0.01)
        prompts = Prompts(self.folder / "problems.jsonl", held_out=20)
        return rl(name, self.base, prompts, **settings | {"operation": OPERATION} | changes)

    def result(self, step):
        return run_steps([step], prefix=self.prefix, backend="inline")[step]

    def tensors(self, name, model):
        (file,) = self.result(export(f"exports/{name}", model)).path.glob("*.safetensors")
        return load_file(file)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return Home(tmp_path_factory.mktemp("rl"))


@pytest.fixture(scope="module")
def trained(home):
    """The result of the run, and the answers and advantages of each of its updates."""
    batches, laid_out = [], feed._laid_out
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(feed, "_laid_out", lambda *given: batches.append(given[:2]) or laid_out(*given))
        return home.result(home.rl()), batches


def logits_of(tensors, answer):
    """At each token of an answer."""
    ids = np.array([*answer.request.prompt, *answer.ids][:-1])
    return packed_logits("llama", tensors, [ids], [0 * ids])[0][-len(answer.ids) :]


def log_probs(tensors, answers):
    return np.concatenate([-cross_entropy(logits_of(tensors, each), np.array(each.ids)) for each in answers])


@slow
def test_the_reward_rises_on_prompts_that_were_held_out(trained):
    run = read_run(trained[0])
    assert run.evaluations[-1].figures["reward"] > run.initial.figures["reward"] + 1.5
    assert run.metrics[0].figures["kl"] == pytest.approx(0, abs=1e-6)
    # The sampler has each update's weights, or the gap would grow as the model moves.
    assert max(row.figures["logprob_gap"] for row in run.metrics) < 1e-4 < 0.1 < run.metrics[-1].figures["kl"]


@slow
def test_an_updates_figures_are_those_of_its_rollouts(home, trained):
    (answers, gains), row = trained[1][5], read_run(trained[0]).metrics[5]
    weights = home.tensors("early", checkpoint(home.rl(), 5))
    own, start = log_probs(weights, answers), log_probs(random_tensors("llama"), answers)
    logits = np.concatenate([logits_of(weights, answer) for answer in answers])
    shares = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    rewards = np.array([sum(letter < "a" for letter in answer.text) for answer in answers]).reshape(4, 8)
    expected = {
        "reward": rewards.mean(),
        "length": len(own) / 32,
        "cut_off": np.mean([answer.finish == "length" for answer in answers]),
        "entropy": -np.sum(shares * np.log(shares)) / len(own),
        "kl": np.mean(np.exp(start - own) - (start - own) - 1),
        "no_signal": np.mean(rewards.std(axis=1) == 0),
        "logprob_gap": 0,
    }
    assert row.figures == pytest.approx(expected, abs=1e-4)
    assert row.loss == pytest.approx(-own.mean(), abs=1e-4)

    kept = [rollout for rollout in read_rollouts("chat/rl", prefix=home.prefix) if rollout.step == 6]
    assert [(each.answer, each.advantage) for each in kept] == [
        (a.text, g) for a, g in zip(answers, gains, strict=True)
    ][:16]
    assert [each.reward for each in kept] == rewards.ravel()[:16].tolist()
    assert kept[0].prompt.startswith("<s>[Q] ")


@slow
def test_the_first_update_follows_the_policy_gradient(home, trained):
    """The gradient of the output head has a closed form, and Adam's first step goes against its sign."""
    (answers, gains), start = trained[1][0], random_tensors("llama")
    reveals_states = start | {"lm_head.weight": np.eye(320, 16, dtype=np.float32)}
    ascent = np.zeros((320, 16))
    for answer, gain in zip(answers, gains, strict=True):
        shares = np.exp(logits_of(start, answer))
        errors = np.eye(320)[answer.ids] - shares / shares.sum(axis=1, keepdims=True)
        ascent += gain * errors.T @ logits_of(reveals_states, answer)[:, :16]
    moved = home.tensors("first", home.rl("first", steps=1))["lm_head.weight"] - start["lm_head.weight"]
    clear = np.abs(ascent) > 1e-3
    assert clear.mean() > 0.5
    assert (np.sign(moved) == np.sign(ascent))[clear].all()


@slow
def test_a_run_that_is_stopped_resumes_to_the_same_result(home, trained, monkeypatch):
    stepped = Monitor.stepped

    def failing(monitor):
        if monitor._run.step == 13:
            raise MarinError("The power failed.")
        stepped(monitor)

    with monkeypatch.context() as patch, pytest.raises(MarinError, match="again"):
        patch.setattr(Monitor, "stepped", failing)
        home.result(home.rl("again"))
    resumed = home.result(home.rl("again"))
    assert resumed.path.name == "2"
    for file in ("metrics.jsonl", "run.json", "feed/rollouts.jsonl"):
        assert (resumed.path / file).read_bytes() == (trained[0].path / file).read_bytes()
    weights = home.tensors("whole", home.rl())
    assert all((array == weights[name]).all() for name, array in home.tensors("again", home.rl("again")).items())


@slow
def test_a_reward_that_fails_is_reported_with_its_rollout(home):
    with pytest.raises(MarinError) as caught:
        home.result(home.rl("fussy", reward=lambda record, answer: math.nan if record["prompt"] == "7?" else 0))
    (file,) = (home.prefix / "fussy").rglob("failed_rollout.json")
    for shown in (
        "the reward returned nan",
        "problems.jsonl, line 8",
        "[Q] 7? [/Q]",
        json.loads(file.read_text())["where"],
    ):
        assert shown in str(caught.value)


@slow
def test_a_record_without_an_answer_is_found_before_the_first_update(home):
    records = [{"prompt": f"{number}?", "answer": "" if number == 2001 else "yes"} for number in range(2004)]
    (file := home.folder / "many.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    settings = dict(reward="exact", steps=501, batch=4, max_tokens=4, lr=0.02, operation=OPERATION)
    with pytest.raises(MarinError, match=r"many.jsonl, line 2,?002: The record's 'answer' is empty"):
        home.result(rl("many", home.base, Prompts(file, held_out=0), **settings))


@slow
def test_the_reward_is_in_the_key_and_its_time_limit_is_not(home, trained, capfd):
    assert home.result(home.rl(reward_timeout=5)).path == trained[0].path
    run_steps([home.rl(reward=lambda record, answer: len(answer))], prefix=home.prefix, dry_run=True)
    assert "config.lessons.reward changed" in capfd.readouterr().out


@slow
def test_preflight_traces_the_update_for_several_cards(home):
    printed = preflight([home.rl(operation=Operation(resources=Resources(gpu=4)))])
    assert "1 x 4" in printed
    assert "Every training step lowers" in printed


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"group": 1}, "group is 1"),
        ({"batch": 0}, "batch is 0"),
        ({"operation": Operation(resources=Resources(gpu=3))}, "batch times group is 32"),
        ({"beta": math.nan}, "beta is nan"),
        ({"max_tokens": 64}, "below the context of 64"),
        ({"reward": "fuzzy"}, "no reward 'fuzzy'"),
        ({"reward": lambda answer: 1}, r"reward\(record, answer\)"),
        ({"reward": None}, r"reward\(record, answer\)"),
    ],
)
def test_settings_that_cannot_work_are_refused_as_they_are_declared(home, changes, complaint):
    with pytest.raises(MarinError, match=complaint):
        home.rl(**changes)
