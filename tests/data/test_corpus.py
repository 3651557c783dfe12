"""Several corpora in one graph."""

import dataclasses
import itertools
import json

import pytest

from marin import MarinError, run_steps
from marin.data import DataSpec, Mixture, Source, Task, composition, mix, prepare, read_mixture, read_stats
from marin.data.mixing.epochs import Epochs, Reading
from marin.data.mixing.sequences import Sequences
from marin.executor.planning.graph import build_graph
from tests.data.corpora import prose, texts_of, write_source

SIZE = dict(vocab_size=300, topics=2)


def lengths(texts):
    return [len(text) for text in texts]


def shout(record):
    return record["text"].upper()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("corpora")


@pytest.fixture(scope="module")
def spec(folder):
    web = prose("web", 40)
    return DataSpec(
        {"web": write_source(folder, "web", web + web[:9]), "code": write_source(folder, "code", prose(2, 40))}
    )


def steps_of(*corpora):
    results = [
        [*each.cells.values(), *each.eval.values(), *(s.data for s in each.extra_eval.values())] for each in corpora
    ]
    return [result.step for result in itertools.chain(*results)]


def keys_of(steps):
    nodes = build_graph(steps)
    return {node.name: node.identity.key(dict.fromkeys(node.identity.hashed_inputs, "0")) for node in nodes}


def own_steps(name, *corpora):
    return {step.removeprefix(f"data/{name}/") for step in keys_of(steps_of(*corpora)) if f"data/{name}/" in step}


def test_a_named_corpus_runs_only_what_differs_in_any_order_and_renames_nothing(spec):
    changes = {"a": dict(classifier=lengths), "b": dict(classifier=lengths), "raw": dict(deduplicate=False), None: {}}
    graphs = []
    for order in (list(changes), list(changes)[::-1]):
        corpora = {name: prepare(dataclasses.replace(spec, **changes[name]), name=name, **SIZE) for name in order}
        graphs += [keys_of(steps_of(*corpora.values())), keys_of(steps_of(*corpora.values())[::-1])]
    assert all(graph == graphs[0] for graph in graphs)
    for others in ((), ("a",), ("b", "raw")):
        assert keys_of(steps_of(*map(corpora.get, (None, *others)))).items() <= graphs[0].items()
    assert own_steps("b", *corpora.values()) == {"corpus/topics", "web/sort", "code/sort"}
    assert not {"web/read", "corpus/held_out", "corpus/eval_index"} & own_steps("raw", *corpora.values())
    assert all(name.startswith("data/a/") for name in keys_of(steps_of(corpora["a"])))


def test_a_shared_step_is_found_under_either_corpus_and_moving_it_reruns_nothing_that_reads_it(spec, folder):
    first, same = prepare(spec, **SIZE), prepare(spec, name="same", **SIZE)
    mixture = mix("same/mix", same, tokens=640, context=32).step
    assert "data/same/web/read" in run_steps([mixture], prefix=folder / "store").ran
    outcome = run_steps([mixture, same.tokenizer.step, *steps_of(first)], prefix=folder / "store")
    assert outcome.states["same/mix"] == "cached"
    assert not any(name.startswith("data/same/") for name in outcome.states)
    assert outcome[same.tokens["web"].step].path == outcome[first.tokens["web"].step].path
    assert prepare(spec, name="other", vocab_size=301).tokens["web"].step not in outcome


def test_without_deduplication_the_copies_stay_and_the_held_out_text_still_goes(spec, folder):
    first = prepare(spec, **SIZE)
    raw = prepare(dataclasses.replace(spec, deduplicate=False), name="raw", **SIZE)
    outcome = run_steps([composition("count", first), composition("raw/count", raw)], prefix=folder / "store")
    kept, every = (texts_of(outcome[corpus.curated["web"].step]) for corpus in (first, raw))
    assert set(kept) == set(every)
    assert len(every) > len(kept) == len(set(kept))


def test_eval_from_keeps_the_other_corpuss_held_out_text_out_even_once_it_is_rewritten(spec, folder):
    first = prepare(spec, **SIZE)
    loud = prepare(DataSpec({"web": Source(first.read["web"], transform=shout)}), name="loud", eval_from=first, **SIZE)
    assert loud.eval.keys() == first.eval.keys()
    assert "corpus/held_out" not in own_steps("loud", first, loud)
    held_out = first.all_eval["web"].data
    outcome = run_steps([loud.curated["web"].step], prefix=folder / "store")
    quiet = {text.lower() for text in texts_of(outcome[loud.curated["web"].step])}
    assert quiet.isdisjoint(texts_of(outcome[held_out.step] / held_out.subpath))
    assert read_stats(outcome[loud.removals["web"].step])["removed"]["contaminated"]["documents"]


def test_eval_from_an_equal_corpus_shares_its_tasks_and_its_midtraining_sources(spec, folder):
    (folder / "quiz.jsonl").write_text(json.dumps({"question": "Why?", "choices": ["a", "b"], "answer": 0}))
    sources = {**spec.sources, "late": write_source(folder, "late", prose(3, 9), midtrain_only=True)}
    whole = DataSpec(sources, eval={"quiz": Task(folder / "quiz.jsonl")}, extra_eval={"news": folder / "web.jsonl"})
    first = prepare(whole, **SIZE)
    for other in (prepare(whole, name="x", **SIZE), prepare(whole, name="x", eval_from=first, **SIZE)):
        assert own_steps("x", first, other) == set()
        assert other.extra_eval.keys() == {"quiz", "news", "late"}
    assert other.extra_eval["late"].overlap


def test_a_second_corpus_does_not_inherit_the_epochs_of_a_source_with_the_same_name(spec, folder):
    first = prepare(spec, **SIZE)
    sources = {"web": write_source(folder, "news", prose("news", 9)), "code": spec.sources["code"]}
    late = prepare(DataSpec(sources, max_epochs=2), name="late", tokenizer=first.tokenizer, eval_from=first, topics=2)
    early = mix("early", first, tokens=64_000, context=32)
    second = mix("late", late, "midtrain", tokens=640, context=32, previous=early, weights={"web": 1})
    third = mix("back", first, "midtrain", tokens=640, context=32, previous=second, weights={"web": 1})
    outcome = run_steps([third.step], prefix=folder / "store")
    rows = [read_mixture(outcome[each.step])["sources"][-1] for each in (early, second, third)]
    assert rows[1]["total_epochs"] == rows[1]["epochs"]
    assert rows[2]["total_epochs"] == pytest.approx(rows[0]["epochs"] + rows[2]["epochs"])

    early, second = (
        Mixture(outcome[each.step] / "plan.json", {name: outcome[cells.step] for name, cells in each.sources.items()})
        for each in (early, second)
    )
    epochs = Epochs([Reading(early, 0, 2000, 1, 32, True), Reading(second, 2000, 20, 1, 32, True)], 1.0)
    epochs.require_within_cap()
    assert list(epochs.accounts())[1]["sources"][0]["total_epochs"] == rows[1]["epochs"]
    sequences = Sequences([(0, early, 32), (2000, second, 32)], seed=0)
    assert len({row.tobytes() for row in sequences.read(range(2000, 2020))[0]}) == 20


def test_what_cannot_be_a_second_corpus_is_refused(spec):
    first = prepare(spec, **SIZE)
    for declare, message in [
        (lambda: build_graph(steps_of(first, prepare(spec, vocab_size=300, topics=3))), "pass `name=` to `prepare`"),
        (lambda: build_graph(steps_of(*(prepare(spec, name="x", topics=n) for n in (2, 3)))), "data/x/corpus/topics"),
        *((lambda name=name: prepare(spec, name=name), "cannot name a corpus") for name in ("", "a/b", "eval", 3)),
        (lambda: prepare(spec, name="x", eval_from=first.eval), "must be a corpus"),
        (lambda: prepare(dataclasses.replace(spec, eval={"a": Source("a.txt")}), eval_from=first), "Remove `eval`"),
    ]:
        with pytest.raises(MarinError, match=message):
            declare()
