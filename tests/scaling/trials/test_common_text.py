"""Comparisons of ladders on different corpora."""

import dataclasses

import pytest

from marin import MarinError, run_steps
from marin.data import DataSpec, Source, mix, prepare
from marin.data.curation.overlap import read_overlap
from marin.data.stored.shards import read_stats
from marin.evaluate import Scores, SetScore
from marin.scaling import Design, Size, compare, ladder
from marin.scaling.trials.common_text import bits_per_byte, caveats
from marin.train import midtrain
from tests.data.corpora import prose, texts_of, write_source
from tests.scaling.rehearsed import TARGET

SHAPE = dict(head_size=4, experts=4, experts_per_token=2, context=32, gate_rank=4, vocab_size=300)
DESIGN = Design(rungs=(Size(8, batch=8), Size(16, batch=8), Size(20, batch=8)), hero=Size(32, batch=16), shape=SHAPE)
SIZE = dict(vocab_size=300, topics=2)


def ladder_on(name, corpus, eval_sets=None):
    mixtures = (mix(f"{name}/mix/{phase}", corpus, phase, **DESIGN.demand(phase)) for phase in ("pretrain", "midtrain"))
    return ladder(name, DESIGN.rung_runs, *mixtures, eval_sets or corpus.eval)


def scored_sets(first, other, eval_sets=None):
    """What the runs are scored on, or None if their own losses are compared."""
    step = compare("compare", {"old": ladder_on("old", first), "new": ladder_on("new", other, eval_sets)}, TARGET)
    return step.config.scores["rung1"].step.config.sets if step.config.scores else None


@pytest.fixture
def spec(tmp_path):
    return DataSpec({"web": write_source(tmp_path, "web", prose("web", 100))})


def test_runs_keep_their_own_losses_only_with_one_tokenizer_and_a_text_that_both_keep_out(spec, capsys):
    first = prepare(spec, **SIZE)
    assert scored_sets(first, prepare(spec, name="same", vocab_size=300, topics=3)) is None
    raw = dataclasses.replace(spec, deduplicate=False)
    assert scored_sets(first, prepare(raw, name="raw", tokenizer=first.tokenizer)) is None
    assert scored_sets(first, prepare(raw, name="raw", **SIZE))["web"].overlap is None  # it trains its own tokenizer
    uncurated = DataSpec({"web": dataclasses.replace(spec.sources["web"], curate=False)})
    assert scored_sets(first, prepare(uncurated, name="raw", tokenizer=first.tokenizer))["web"].overlap
    assert capsys.readouterr().err == ""


def test_what_another_corpus_trains_on_is_found_in_the_baselines_held_out_text(spec, tmp_path, capsys):
    first = prepare(spec, **SIZE)
    half = Source(first.read["web"], transform=lambda record: record["text"].upper() if record["hash"] % 2 else None)
    other = prepare(DataSpec({"web": half}), name="half", tokenizer=first.tokenizer)
    (web,) = scored_sets(first, other, first.eval).values()
    assert "the corpus in data/half/ does not keep out the text of data/corpus/eval_tokens" in capsys.readouterr().err
    outcome = run_steps([web.overlap.step], prefix=tmp_path / "store")
    trained = {text.lower() for text in texts_of(outcome[other.curated["web"].step])}
    seen = [text in trained for text in texts_of(outcome[web.data.step] / "web")]
    assert read_overlap(outcome[web.overlap.step] / "web").tolist() == seen
    assert 0 < sum(seen) < read_stats(outcome[web.data.step] / "web")["documents"]


def test_a_second_corpus_can_midtrain_if_its_tokenizer_is_the_same(spec):
    pretrained = ladder_on("old", prepare(spec, **SIZE))["rung1"].config.start.step
    same, other = (prepare(spec, name="late", vocab_size=size, topics=3) for size in (300, 299))
    assert midtrain("new", pretrained, mix("late", same, **DESIGN.demand("midtrain"))).config.legs[1].kind == "midtrain"
    with pytest.raises(MarinError, match="tokenizer=corpus"):
        midtrain("new", pretrained, mix("late", other, **DESIGN.demand("midtrain")))


def test_only_unseen_documents_count_and_the_rest_are_reported():
    def score(bits, **more):
        figures = dict(loss=1, loss_se=0, bits_per_byte_se=0, loss_with_ends=1, tokens=9, bytes=9, documents=4)
        return SetScore(bits_per_byte=bits, **figures, **more)

    def scores(**sets):
        return Scores(context=32, open_model=False, sets=sets, tasks={}, macro=None, micro=None)

    mixed = scores(a=score(2), b=score(1, overlapping=1, unseen=score(4), lossy=True), c=score(1, overlapping=4))
    assert bits_per_byte(mixed) == 3
    left_out, lossy = caveats({"new, seed 0": mixed})
    assert left_out.startswith("5 of the baseline's 12 held-out documents are left out, and with them all of c,")
    assert lossy.startswith("The tokenizer of new loses")
    with pytest.raises(MarinError, match="eval_from"):
        bits_per_byte(scores(c=mixed.sets["c"]))
