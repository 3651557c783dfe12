"""The step against plain logits, one window to a row. The tasks' items are model-written."""

import dataclasses
import math
import re

import numpy as np
import pytest
from tokenizers import Tokenizer, normalizers

from marin import MarinError, run_steps, source
from marin.data import Source, prepare
from marin.data.stored.arrays import read_array
from marin.data.tokens.step import tokenize_evaluation
from marin.evaluate import evaluate, read_scores
from marin.train import checkpoint, open_model, pretrain, read_run
from tests.data.corpora import texts_of, write_source
from tests.data.tasks.test_tasks import write_task
from tests.model.open_folders import cross_entropy, packed_logits, random_tensors, write_model

CONTEXT, BOS, EOS = 16, 0, 1


def run(tiny, *steps):
    return run_steps(list(steps), prefix=tiny.prefix, backend="inline")


def trained(tiny):
    return pretrain("evaluated", tiny.spec, tiny.even, tiny.corpus.eval)


class Direct:
    def __init__(self, tiny):
        import jax

        from marin.model import Kernels
        from marin.model.sharding import build_mesh
        from marin.train.checkpoints.state import load_model

        outcome = run(tiny, step := trained(tiny))
        self.history, self.mesh = read_run(outcome[step]), build_mesh(tiny.spec.model)
        self.tokenizer = Tokenizer.from_file(str(outcome[tiny.corpus.tokenizer.step].path / "tokenizer.json"))
        with jax.set_mesh(self.mesh):
            self.model = load_model(tiny.spec.model, Kernels(), outcome[step].parts["step-32"], self.mesh)
        self.forward = jax.jit(lambda model, row: model.logits(row, 0 * row))

    def encode(self, text):
        return [BOS, *self.tokenizer.encode(text).ids]

    def log_p(self, inputs):
        import jax

        with jax.set_mesh(self.mesh):
            logits = self.forward(self.model, np.array([inputs + [0] * (CONTEXT - len(inputs))]))
        logits = np.asarray(logits, np.float64)[0, : len(inputs)]
        return logits - np.log(np.exp(logits).sum(-1, keepdims=True))

    def nats(self, window):
        return -self.log_p(window[:-1])[np.arange(len(window) - 1), window[1:]]

    def document(self, text, context=CONTEXT):
        ids = [*self.encode(text), EOS]
        return np.concatenate([self.nats(ids[at : at + context + 1]) for at in range(0, len(ids) - 1, context)])


@pytest.fixture(scope="module")
def direct(tiny):
    return Direct(tiny)


def rows_of(result, name):
    return read_array(result.parts[f"model1-{name}"] / "rows.npy")


@pytest.mark.slow
def test_each_document_is_scored_alone_and_whole(tiny, direct, tmp_path):
    texts = ["the", "naïve 漢字 <|eos|>", *(" ".join(["rung"] * n) for n in (14, 15, 16, 17, 32, 40)), "x = y"]
    sets = {"odd": write_source(tmp_path, "odd", texts), "turned": write_source(tmp_path, "turned", texts[::-1])}
    step = evaluate("scores", {"run": trained(tiny)}, sets | tiny.corpus.eval)
    outcome = run(tiny, step)
    scores = read_scores(outcome[step])["run"]
    direct.tokenizer.encode_special_tokens = True

    nats = [direct.document(text) for text in texts]
    for rows in (rows_of(outcome[step], "odd"), rows_of(outcome[step], "turned")[::-1]):
        assert rows["nats"] == pytest.approx([each[:-1].sum() for each in nats], rel=1e-5)
    score, total = scores.sets["odd"], sum(each[:-1].sum() for each in nats)
    assert (score.documents, score.bytes) == (len(texts), len("".join(texts).encode()))
    assert score.tokens == sum(len(direct.encode(text)) - 1 for text in texts)
    assert score.loss == pytest.approx(total / score.tokens, rel=1e-5)
    assert score.bits_per_byte == pytest.approx(total / math.log(2) / score.bytes, rel=1e-5)
    assert score.loss_with_ends == pytest.approx(np.concatenate(nats).mean(), rel=1e-5)
    assert (scores.context, scores.open_model) == (CONTEXT, False)
    assert scores.loss == pytest.approx(np.mean([score.loss for score in scores.sets.values()]))

    # Training scores the same targets, in windows that are cut elsewhere.
    for name, loss in direct.history.evaluations[-1].losses.items():
        assert scores.sets[name].loss_with_ends == pytest.approx(loss, rel=0.02)


@pytest.mark.slow
def test_a_set_of_one_document_gets_the_loss_that_training_logged(tiny, direct, tmp_path):
    """Then the windows are the same. The checkpoint is one from the middle of a run."""
    spec = dataclasses.replace(tiny.corpus.spec, eval={"one": write_source(tmp_path, "one", ["the hero and " * 30])})
    held_out = prepare(spec).all_eval["one"].data

    sets = tokenize_evaluation("one/tokens", {"one": held_out}, tiny.corpus.tokenizer)
    parent = pretrain("evaluated-on-one", tiny.spec, tiny.even, sets)
    step = evaluate("one/scores", {"early": checkpoint(parent, 10), "last": parent}, sets)
    outcome = run(tiny, step, parent)
    logged = {row.step: row.loss for row in read_run(outcome[parent]).evaluations}
    scores = {label: row.sets["one"] for label, row in read_scores(outcome[step]).items()}
    assert [score.loss_with_ends for score in scores.values()] == pytest.approx([logged[10], logged[32]], rel=1e-5)
    assert scores["last"].loss_se is None


@pytest.mark.slow
def test_choices_and_cloze_match_a_direct_computation(tiny, direct, tmp_path, monkeypatch):
    from marin.generate.sampler import Sampler

    prefixes, score = [], Sampler.score

    def watched(self, items):
        return score(self, (prefixes.append(item[0]) or item for item in items))

    monkeypatch.setattr(Sampler, "score", watched)
    long = "the ladder forecasts a hero and every rung is trained on text " * 3
    items = [
        {"ctx": "the ladder", "endings": ["is", "def return", "zzqq zzqq"], "label": 0},
        {"ctx": long.strip(), "endings": ["that was", "( )"], "label": 1},
        {"ctx": "a hero", "endings": ["and", "and"], "label": 0},
    ]
    starts = [direct.encode(word)[:end] for word in long.split() for end in (2, 3, 4)]
    guesses = ([*ids, int(direct.log_p(ids)[-1].argmax())] for ids in starts)
    decode = direct.tokenizer.decode
    guess = next(ids for ids in guesses if direct.encode(decode(ids)) == ids and decode(ids[-1:]).strip())
    word = next(text for text in (decode([token]) for token in range(258, 300)) if re.fullmatch(r" \w\w+", text))
    cloze = [
        {
            "sentence": decode(guess[:-1]) + " " * decode(guess[-1:]).startswith(" ") + "___",
            "answer": decode(guess[-1:]),
        },
        {"context": "def x", "target": "zzqq"},
        {"sentence": f"x{word[:-1]}___", "answer": word[-1]},  # one token spans the boundary
    ]
    sets = {"choose": write_task(tmp_path, "choose", items), "fill": write_task(tmp_path, "fill", cloze[:2])}
    sets["join"] = write_task(tmp_path, "join", cloze[2:])
    either = {"sentence": "x _ is", "option1": "a", "option2": "def", "answer": 1}
    sets["either"] = write_task(tmp_path, "either", [either])
    step = evaluate("tasks", {"run": trained(tiny)}, sets)
    result = run(tiny, step)[step]
    scores = read_scores(result)["run"]

    def cost(context, ending):
        whole = direct.encode(f"{context} {ending}")
        return direct.nats(whole[-CONTEXT - 1 :])[len(direct.encode(context)) - len(whole) :].sum()

    costs = [[cost(item["ctx"], ending) for ending in item["endings"]] for item in items]
    assert rows_of(result, "choose")["nats"] == pytest.approx(np.concatenate(costs), rel=1e-5)
    choose, fill = scores.tasks["choose"], scores.tasks["fill"]
    assert choose.accuracy == pytest.approx(((np.argmin(costs[0]) == 0) + (np.argmin(costs[1]) == 1) + 0.5) / 3)
    assert (choose.items, choose.truncated, choose.chance) == (3, 1, pytest.approx(4 / 9))
    assert (fill.accuracy, fill.chance, rows_of(result, "fill")["likeliest"].tolist()) == (0.5, 0, [True, False])
    assert rows_of(result, "fill")["nats"][1] == pytest.approx(cost("def x", "zzqq"), rel=1e-5)
    assert len(joined := direct.encode(f"x{word}")) == 3
    assert rows_of(result, "join")["nats"] == pytest.approx([direct.nats(joined)[-1]], rel=1e-5)
    assert rows_of(result, "either")["nats"] == pytest.approx([cost("x a", "is"), cost("x def", "is")], rel=1e-5)
    # Each item that fits is read once, up to where its choices part.
    assert sorted(direct.tokenizer.decode(ids).strip() for ids in prefixes) == ["a hero", "the ladder", "x"]
    monkeypatch.setattr("marin.evaluate.likelihood.free_memory", lambda: 0)
    cramped = evaluate("cramped", {"run": trained(tiny)}, {"choose": sets["choose"]})
    assert rows_of(run(tiny, cramped)[cramped], "choose")["nats"] == pytest.approx(np.concatenate(costs), rel=1e-5)
    assert len(prefixes) == 3
    assert scores.macro is None
    assert (choose.shape, choose.first_prompt) == ("hellaswag", items[0]["ctx"])


@pytest.mark.slow
def test_overlap_reaches_the_scores_and_a_retry_scores_only_what_is_missing(tiny, direct, tmp_path, monkeypatch):
    from marin.evaluate.likelihood import Scorer

    copied = texts_of(run(tiny, (curated := tiny.corpus.curated["prose"]).step)[curated.step])[0]
    news = write_source(tmp_path, "news", ["a hero was read", copied, "every ladder"])
    corpus = prepare(dataclasses.replace(tiny.corpus.spec, extra_eval={"news": news}), vocab_size=300, topics=2)
    sets = corpus.all_eval
    scored, score_documents = [], Scorer.documents

    def failing_once(self, text):
        scored.append(text.label)
        if len(scored) == 2:
            raise RuntimeError("lost")
        return score_documents(self, text)

    monkeypatch.setattr(Scorer, "documents", failing_once)
    step = evaluate("resumed", {"run": trained(tiny)}, {"code": sets["code"], "news": sets["news"]})
    with pytest.raises(MarinError, match="lost"):
        run(tiny, step)
    scores = read_scores(run(tiny, step)[step])["run"].sets

    assert scored == [sets[name].data.label for name in ("code", "news", "news")]
    assert (scores["code"].overlapping, scores["news"].overlapping) == (None, 1)
    unseen = np.concatenate([direct.document(text)[:-1] for text in ("a hero was read", "every ladder")])
    assert scores["news"].unseen.loss == pytest.approx(unseen.mean(), rel=1e-5)


@pytest.mark.slow
def test_an_open_model_reads_the_same_text_through_its_own_tokenizer(tiny, tmp_path, capsys):
    folder = write_model(tmp_path / "model", "gpt2")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.save(str(folder / "tokenizer.json"))
    texts = ["a hero", "x", "the ladder forecasts a hero, and every rung is trained"]
    sets = {"plain": write_source(tmp_path, "plain", texts), "loud": write_source(tmp_path, "loud", ["A HERO"])}
    models = {"run": trained(tiny), "open": open_model("open/evaluated", folder)}
    assert [subject.context for subject in evaluate("own", models, sets).config.subjects] == [CONTEXT, 64]

    step = evaluate("beside", models, sets, context=CONTEXT)
    ours, theirs = read_scores(run(tiny, step)[step]).values()

    nats = 0
    for ids in (np.array([256, *tokenizer.encode(text).ids]) for text in texts):
        logits = packed_logits("gpt2", random_tensors("gpt2"), [ids[:-1]], [np.arange(len(ids) - 1) // CONTEXT])
        nats += cross_entropy(logits[0], ids[1:]).sum()
    size = len("".join(texts))
    assert theirs.sets["plain"].bits_per_byte == pytest.approx(nats / math.log(2) / size, rel=1e-5)
    assert ours.sets["plain"].tokens < theirs.sets["plain"].tokens == ours.sets["plain"].bytes == size
    assert [[name for name in sets if model.sets[name].lossy] for model in (ours, theirs)] == [[], ["loud"]]
    assert (theirs.context, theirs.open_model) == (CONTEXT, True)
    assert set(re.findall(r"tokenizer of (\w+) loses some of (\w+)", "".join(capsys.readouterr()))) == {
        ("open", "loud")
    }


def test_an_empty_set_is_an_error(tiny, tmp_path):
    step = evaluate("empty", {"run": trained(tiny)}, {"blank": write_source(tmp_path, "blank", ["", " "])})
    with pytest.raises(MarinError, match=r"blank\.jsonl: the source is empty"):
        run(tiny, step.config.sets["blank"].data.step)


def test_mistakes_are_refused_while_declaring(tiny):
    good = {"models": {"run": trained(tiny)}, "sets": tiny.corpus.all_eval}
    for change, message in [
        ({"models": {}}, "`models` must name at least one"),
        ({"models": trained(tiny)}, "`models` must name at least one"),
        ({"models": {"gpt2": "openai-community/gpt2"}}, "open_model"),
        ({"sets": {}}, "`sets` must name at least one"),
        ({"sets": {"wiki": source("wiki.jsonl")}}, r"Source\(url\) or Task\(url\)"),
        ({"sets": {"a/b": Source("wiki.jsonl")}}, "cannot name"),
        ({"context": 17}, "run reads at most 16 tokens"),
        ({"context": 0}, "above 0"),
    ]:
        with pytest.raises(MarinError, match=message):
            evaluate("refused", **good | change)
