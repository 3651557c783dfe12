"""Generative tasks, on a tiny random Llama whose tokens are bytes. Its greedy text is worked out in NumPy too."""

import itertools
import json
import math

import numpy as np
import pytest
from tokenizers import Tokenizer

from marin import MarinError, run_steps
from marin.data import Generation, Template
from marin.data.tasks.generation import settled
from marin.data.tasks.step import Prompt
from marin.evaluate import evaluate, export, read_answers, read_scores
from marin.evaluate.answers import writing
from marin.evaluate.answers.judging import judge
from marin.evaluate.estimates import pass_at
from marin.train import open_model
from tests.data.tasks.test_tasks import write_task
from tests.model.open_folders import cross_entropy, packed_logits, random_tensors, write_model

ASK, END, CONTEXT = Template("Q: {{ q }}\nA:", answer="a"), 256, 32
CHAT = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|endoftext|>{% endfor %}{{ 'a:' if add_generation_prompt }}"
)


class Bench:
    """A model that writes only letters and digits, once plain and once with a chat template."""

    def __init__(self, folder):
        self.folder, self.tensors = folder, random_tensors("llama")
        self.tokenizer = Tokenizer.from_file(str(write_model(folder / "base", "llama") / "tokenizer.json"))
        others = [n for n in range(320) if not (text := self.tokenizer.decode([n])).isascii() or not text.isalnum()]
        self.tensors["lm_head.weight"][others] = 0
        for name in ("base", "chat"):
            write_model(folder / name, "llama", self.tensors, max_position_embeddings=CONTEXT)
        (folder / "chat" / "tokenizer_config.json").write_text(json.dumps({"chat_template": CHAT}))
        self.base, self.chat = (open_model(name, folder / name) for name in ("base", "chat"))

    def encode(self, text):
        return [END, *self.tokenizer.encode(text).ids]

    def logits(self, ids):
        return packed_logits("llama", self.tensors, [np.array(ids)], [np.zeros(len(ids))])[0]

    def greedy(self, ids, count):
        ids = list(ids)
        for _ in range(count):
            ids.append(int(self.logits(ids)[-1].argmax()))
        return self.tokenizer.decode(ids[-count:])

    def task(self, name, records, template=ASK, shots=0, **settings):
        return write_task(self.folder, name, records, template=template, shots=shots, generate=Generation(**settings))

    def run(self, step):
        return run_steps([step], prefix=self.folder / "store", backend="inline")[step]


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("answers"))


def has_a_digit(record, answer):
    return record["weight"] * any(map(str.isdigit, answer))


def test_greedy_answers_are_scored_kept_and_shown(bench):
    questions = ["bees", "a hero", "rungs", "a question that is too long for the context"]
    prompts = [bench.encode(f"Q: {question}\nA:") for question in questions]
    texts = [bench.greedy(ids[-(CONTEXT - 6) :], 6) for ids in prompts]
    stop = next(text[3:5] for text in texts if text[3:5] not in text[:4])
    expected = [text.partition(stop)[0] for text in texts]
    rights = [expected[0], ["other", expected[1]], f"{expected[2]}!", expected[3]]
    task = bench.task(
        "words", [{"q": q, "a": a} for q, a in zip(questions, rights, strict=True)], max_tokens=6, stop=stop
    )
    step = evaluate("words", {"base": bench.base}, {"words": task})
    result = bench.run(step)

    answers, score = read_answers(result, "base", "words"), read_scores(result)["base"].tasks["words"]
    assert [(each.text, each.score) for each in answers] == list(zip(expected, [1, 1, 0, 1], strict=True))
    assert [each.finish for each in answers] == ["stop" if stop in text else "length" for text in texts]
    assert (answers[1].prompt, answers[1].references) == ("Q: a hero\nA:", ["other", expected[1]])
    assert (score.accuracy, score.accuracy_se, score.items, score.truncated) == (0.75, 0.25, 4, 1)
    assert score.written.cut_off == sum(stop not in text for text in texts)

    solutions = [f" {right if isinstance(right, str) else right[0]}" for right in rights]
    wholes = [
        np.array(bench.encode(f"Q: {q}\nA:{text}"))[-CONTEXT - 1 :]
        for q, text in zip(questions, solutions, strict=True)
    ]
    nats = [
        cross_entropy(bench.logits(ids[:-1]), ids[1:])[-len(text) :]
        for ids, text in zip(wholes, solutions, strict=True)
    ]
    assert score.bits_per_byte == pytest.approx(np.concatenate(nats).mean() / math.log(2), rel=1e-5)

    card = (bench.run(export("home", bench.base, evaluation=step)).path / "README.md").read_text()
    assert "| words | 75.0% ± 25.0% |" in card and "wrote 1 answer to each item, greedily" in card
    with pytest.raises(MarinError, match=r"No generative task is named 'sums'. There are: words"):
        read_answers(result, "base", "sums")


def test_samples_give_pass_at_k_and_a_new_metric_writes_nothing_again(bench, monkeypatch):
    records = [{"q": question, "weight": 1} for question in ("bees", "a hero", "rungs", "bees")]
    template = Template("Q: {{ q }}\nA:")

    def step(records=records, metric=has_a_digit, **settings):
        task = bench.task(
            "drawn", records, template, max_tokens=3, pass_at=[1, 2], samples=6, metric=metric, **settings
        )
        return evaluate("drawn", {"base": bench.base}, {"drawn": task})

    def texts(result):
        return np.array([each.text for each in read_answers(result, "base", "drawn")]).reshape(-1, 6)

    result = bench.run(step())
    score, first = read_scores(result)["base"].tasks["drawn"], texts(result)
    right = np.array([[any(map(str.isdigit, text)) for text in row] for row in first])
    either = [np.mean([any(pair) for pair in itertools.combinations(row, 2)]) for row in right]
    assert 0 < score.accuracy == pytest.approx(score.metrics["pass@1"].value) == right.mean() < np.mean(either)
    assert score.accuracy_se == pytest.approx(right.mean(axis=1).std(ddof=1) / 2)
    assert vars(score.metrics["pass@2"]) == pytest.approx({"value": np.mean(either), "se": np.std(either, ddof=1) / 2})
    assert (score.bits_per_byte, score.written.metric, score.written.temperature) == (None, "has_a_digit", 1)
    assert len({tuple(row) for row in first}) == 4  # a repeated item has samples of its own
    assert (texts(bench.run(step(records[1:3][::-1]))) == first[1:3][::-1]).all()
    assert (texts(bench.run(step(seed=1))) != first).any()

    monkeypatch.setattr(writing, "write_all", lambda *_: pytest.fail("The answers were written again."))
    with pytest.raises(MarinError, match=r"metric <lambda> raised KeyError\('tests'\). That was on item 1 of drawn"):
        bench.run(step(metric=lambda record, answer: record["tests"]))
    score = read_scores(bench.run(step(metric=lambda record, answer: len(answer))))["base"].tasks["drawn"]
    assert (score.accuracy, score.written.is_share) == (pytest.approx(np.char.str_len(first).mean()), False)


def test_a_chat_is_asked_in_each_models_own_template_and_a_retry_writes_only_what_is_missing(bench, monkeypatch):
    records = [{"q": "up", "a": "x"}, {"q": "on", "a": "y"}]
    task = bench.task("chat", records, Template("{{ q }}", answer="a"), shots=1, max_tokens=4, chat=True, system="Hi")
    step = evaluate("chat/scores", {"chat": bench.chat, "base": bench.base}, {"chat": task})
    stored, store = [], writing.write_lines

    def failing_once(file, rows):
        stored.append(file)
        if len(stored) == 2:
            raise RuntimeError("lost")
        store(file, rows)

    monkeypatch.setattr(writing, "ANSWERS_PER_PART", 1)
    monkeypatch.setattr(writing, "write_lines", failing_once)
    with pytest.raises(MarinError, match="lost"):
        bench.run(step)
    result = bench.run(step)
    assert len(stored) == 5

    (chat, _), (plain, _) = (read_answers(result, label, "chat") for label in ("chat", "base"))
    assert chat.prompt == "s:Hi|u:on|a:y|u:up|a:".replace("|", "<|endoftext|>")
    assert chat.text == bench.greedy(bench.tokenizer.encode(chat.prompt).ids, 4)
    assert plain.prompt == "<|endoftext|>Hi\nUser: on\nAssistant: y\nUser: up\nAssistant:"
    assert plain.text == bench.greedy(bench.tokenizer.encode(plain.prompt).ids[-(CONTEXT - 4) :], 4)
    assert [scores.tasks["chat"].written.chat for scores in read_scores(result).values()] == [True, False]


@pytest.mark.parametrize(
    ("settings", "text", "reference", "expected"),
    [
        ({}, " Paris\n", "Paris", (" Paris\n", 1)),
        ({}, "paris.", "Paris", ("paris.", 0)),
        ({"metric": "loose", "extract": "line"}, "\n paris.\nNext", "Paris", ("paris.", 1)),
        ({"metric": "number"}, "So she pays $1,040.00.", "20*52\n#### 1040", ("1040.00", 1)),
        ({"metric": "number"}, "__import__('os').abort()", "4", (None, 0)),
        ({"metric": "number"}, "2+2", "4", ("2", 0)),
        ({"extract": "boxed"}, "It is \\boxed{x^{2}}.", "Square it: \\boxed{x^{2}}", ("x^{2}", 1)),
        ({"extract": r"regex:is \((\w)\)"}, "It is (B), or is (C)", "B", ("B", 1)),
        ({"extract": len, "metric": "number"}, "four", "4", ("4", 1)),
        ({"extract": len, "metric": lambda record, answer: np.float32(answer / record["n"])}, "ab", "", ("2", 0.5)),
        ({"extract": lambda text: None, "metric": lambda record, answer: 1}, "ab", "", (None, 0)),
    ],
)
def test_extractors_and_metrics(settings, text, reference, expected):
    prompt = Prompt("", [""], [""], 0, references=[reference], record='{"n": 4}')
    assert judge(text, prompt, settled(Generation(**settings), "template")[1]) == expected


@pytest.mark.parametrize("value", [None, math.nan, "1", [1]])
def test_a_metric_must_give_a_finite_number(value):
    _, judging = settled(Generation(metric=lambda record, answer: value), "template")
    with pytest.raises(MarinError, match="must give a finite number"):
        judge("", Prompt("", [""], [""], 0, record="{}"), judging)


def test_pass_at_k_is_unbiased():
    chance, samples, right = 0.2, 10, np.arange(11)
    odds = np.array([math.comb(samples, n) * chance**n * (1 - chance) ** (samples - n) for n in right])
    for k in (1, 4, 10):
        assert odds @ pass_at(k, samples, right) == pytest.approx(1 - (1 - chance) ** k)
    assert pass_at(512, 1024, np.array([0, 1, 1024])).tolist() == [0, 0.5, 1]
