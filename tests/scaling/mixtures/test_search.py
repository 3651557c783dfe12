import dataclasses
import json

import pytest

from marin import MarinError, run_steps
from marin.data import Source, prepare, read, read_epochs
from marin.data.curation.halves import halves
from marin.data.stored.documents import read_batches
from marin.data.stored.shards import list_shards
from marin.scaling import Design, Size, read_mixture_fit, search_mixture
from marin.scaling.mixtures.draws import Room
from marin.train import read_run


def design_for(tiny):
    shape = dict(head_size=8, experts=4, experts_per_token=2, context=16, vocab_size=tiny.corpus.vocab_size)
    tokens = tiny.spec.total_tokens
    return Design(rungs=(Size(16, batch=8, tokens=tokens),), hero=Size(32, batch=8, tokens=20 * tokens), shape=shape)


def search(tiny, name, **settings):
    return search_mixture(name, tiny.corpus, design_for(tiny), **{"proxy": tiny.spec, "runs": 8} | settings)


def launch(tiny, *steps):
    return run_steps(steps, prefix=tiny.prefix, backend="inline")


@pytest.mark.slow
def test_a_larger_swarm_trains_only_its_new_proxy_and_compiles_nothing(tiny):
    from marin.train.core.update import update

    small = search(tiny, "swarm", objective={"code": 1})
    launch(tiny, small.proxies[0])
    compiled, before = update._cache_size(), launch(tiny, small.step, *small.proxies)
    large = search(tiny, "swarm", objective={"code": 1}, runs=9)
    after = launch(tiny, large.step, *large.proxies)

    assert update._cache_size() == compiled
    assert [before[step].path for step in small.proxies] == [after[step].path for step in large.proxies[:8]]
    fit = read_mixture_fit(after[large.step])
    assert len(fit.runs) == 9
    assert fit.best.weights["code"] > 0.6
    assert json.loads((after[large.step].path / "weights.json").read_text()) == pytest.approx(
        fit.best.weights, abs=1e-5
    )

    # The hero is 20 times as long, and would read each source as often as this proxy has.
    hero_tokens = design_for(tiny).hero_run.total_tokens
    for row in read_epochs(after[large.proxies[0]])[0]["sources"]:
        assert row["epochs"] == pytest.approx(row["share"] * hero_tokens / fit.sources[row["name"]].tokens, rel=0.15)


@pytest.mark.slow
def test_for_midtraining_the_proxies_continue_one_checkpoint(tiny):
    proxies = search(tiny, "late_swarm", previous=tiny.even).proxies
    assert len({step.config.start for step in proxies}) == 1
    outcome = launch(tiny, *proxies[:2])
    first, second = ([row.loss for row in read_run(outcome[step]).evaluations] for step in proxies[:2])
    assert first[:16] == second[:16]
    assert first[-1] != second[-1]


@pytest.mark.parametrize(("texts", "wanted"), [("abcab", [["a", "c"], ["b"]]), (["é" * 3], [["é"], ["éé"]])])
def test_the_halves_of_a_set_share_no_text(texts, wanted, tmp_path):
    (tmp_path / "set.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    first, _ = halves("halves", {"set": read("read", Source(tmp_path / "set.jsonl")).output})
    result = run_steps([step := first["set"].step], prefix=tmp_path / "store", backend="inline")[step]
    shards = (list_shards(result / half / "set")[0] for half in ("first", "second"))
    assert [[text.decode() for text in next(read_batches(shard)).texts] for shard in shards] == wanted


def test_a_drawn_mixture_keeps_to_the_caps_and_has_no_weight_too_small_for_a_sequence():
    room = Room(tokens=1000, sizes={}, caps={"a": 0.5, "b": 0.495, "c": 1}, least=0.01)
    assert room.trainable({"a": 0.001, "b": 0.2, "c": 0.8}) == {"b": 0.2, "c": 0.8}
    assert room.trainable({"a": 0.9, "b": 0.05, "c": 0.05}) == {"a": 0.5, "b": 0.25, "c": 0.25}
    assert room.trainable({"a": 0.5, "b": 0.5, "c": 0}) == {"a": 0.495, "b": 0.495, "c": 0.01}


def test_a_named_corpus_is_not_suspected_of_holding_the_halves_of_its_own_text(tiny, capsys):
    corpus = prepare(dataclasses.replace(tiny.corpus.spec, deduplicate=False), vocab_size=300, topics=2, name="raw")
    search_mixture("raw_swarm", corpus, design_for(tiny), over="cells")
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        (dict(runs=7), "For 2 weights, make it from 8"),
        (dict(over="languages"), "Choose from sources, topics, quality, cells"),
        (dict(over=["code"]), "needs from 2 to 500 weights"),
        (dict(over=["code", "code quality=5"]), "select some of the same data"),
        (dict(objective={"poetry": 1}), "the sets are prose, code"),
    ],
)
def test_a_search_that_cannot_work_is_refused_as_it_is_declared(settings, why, tiny):
    with pytest.raises(MarinError, match=why):
        search(tiny, "refused", **settings)
