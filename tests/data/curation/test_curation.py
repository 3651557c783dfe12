import random

import pytest

from marin.data import DataSpec, prepare, read_stats
from marin.data.curation import shuffle
from marin.data.curation.words import split_words
from tests.data.corpora import build, prose, texts_of, write_source


def edited(text, share, rng):
    words = text.split()
    for place in rng.sample(range(len(words)), max(1, round(share * len(words)))):
        words[place] = f"edit{rng.randrange(10**6)}"
    return " ".join(words)


def curated(folder, sources, evaluation=None, **settings):
    """What remains of each source, and under `<source> removed` the account of the rest."""
    sets = {"test": write_source(folder, "test", evaluation)} if evaluation else {}
    corpus = prepare(DataSpec(sources, eval=sets, **settings))
    resolve = build(folder, *corpus.curated.values())
    removed = {f"{name} removed": read_stats(resolve(result))["removed"] for name, result in corpus.removals.items()}
    return {name: resolve(result) for name, result in corpus.curated.items()} | removed


def test_words_ignore_case_and_punctuation_and_never_span_documents():
    words = split_words(
        [
            t.encode()
            for t in ("Über “the” internationalisation—ok", "?!", "über the\nINTERNATIONALISATION, ok", "漢字abc。")
        ]
    )
    assert words.counts.tolist() == [4, 0, 4, 3]
    assert words.hashes[:4].tolist() == words.hashes[4:8].tolist()
    assert len(set(words.hashes.tolist())) == 7
    assert words.ngrams(3)[1].tolist() == [0, 1, 4, 5, 8]


@pytest.mark.parametrize("fan_in", [256, 2])
def test_planted_copies_go_across_sources_and_shards_and_the_rest_stays(tmp_path, monkeypatch, fan_in):
    # Several ranges of keys, and several rounds of regrouping, as in a large corpus.
    monkeypatch.setattr(shuffle, "FILE_ROWS", 10_000)
    monkeypatch.setattr(shuffle, "FAN_IN", fan_in)
    monkeypatch.setattr(shuffle, "FILES_PER_LOAD", fan_in // 2)
    rng, originals, fresh = random.Random(0), prose(1, 500), prose(2, 500, language=1)
    near = [edited(text, rng.choice([0.01, 0.02, 0.03, 0.04]), rng) for text in originals[:300]]
    exact = originals[300:350]
    # A shared header or half a text in common does not make a duplicate.
    relatives = [" ".join(a.split()[:30] + b.split()) for a, b in zip([originals[0]] * 100, prose(3, 100), strict=True)]
    mixed = rng.sample(fresh + near + exact + relatives, 950)
    sources = {"web": write_source(tmp_path, "web", originals), "crawl": write_source(tmp_path, "crawl", mixed)}
    results = curated(tmp_path, sources, prose(9, 3), shard_megabytes=0.2)

    assert texts_of(results["web"]) == originals
    kept = set(texts_of(results["crawl"]))
    assert not kept & set(exact)
    assert len(kept & set(near)) <= 0.03 * len(near)
    assert kept >= {*fresh, *relatives}
    removed = results["crawl removed"]
    assert removed["exact_duplicate"]["documents"] == len(exact)
    assert removed["near_duplicate"]["documents"] == len(set(near) - kept)
    assert removed["near_duplicate"]["samples"][0]["original_in"] == "web"
    assert any(text.startswith(removed["near_duplicate"]["samples"][0]["text"]) for text in near)


def test_short_documents_are_duplicates_only_when_equal(tmp_path):
    texts = ["yes", "no", "?!", "yes", "!?", "two words", "two others"]
    result = curated(tmp_path, {"a": write_source(tmp_path, "a", texts)}, ["unrelated"])["a"]
    assert texts_of(result) == list(dict.fromkeys(texts))


def test_planted_evaluation_passages_go_and_the_rest_stays(tmp_path):
    evaluation, texts = prose(1, 200), prose(2, 500, language=1)
    as_paragraph = [
        f"{a}\n\n{' '.join(b.split()[5:25]).upper()}\n\nThe end." for a, b in zip(texts[:100], evaluation, strict=False)
    ]
    in_passing = [
        f"{a} {' '.join(b.split()[:35])} {a[::-1]}" for a, b in zip(texts[100:200], evaluation[100:], strict=True)
    ]
    short_quote = [f"{a} {' '.join(b.split()[:15])}" for a, b in zip(texts[200:250], evaluation, strict=False)]
    clean = short_quote + texts[250:]
    source = write_source(tmp_path, "a", as_paragraph + in_passing + clean + evaluation[:1])
    results = curated(tmp_path, {"a": source}, evaluation)
    assert texts_of(results["a"]) == clean
    removed = results["a removed"]
    assert (removed["contaminated"]["documents"], removed["held_out"]["documents"]) == (200, 1)


@pytest.mark.parametrize(
    "settings", [{"curate": False}, {"midtrain_only": True}, {"curate": False, "midtrain_only": True}]
)
def test_no_held_out_document_is_trained_on_in_any_source(tmp_path, settings):
    shared = prose(1, 150)
    sources = {
        "a": write_source(tmp_path, "a", shared + prose(2, 50)),
        "b": write_source(tmp_path, "b", prose(3, 100) + shared + shared, **settings),
    }
    corpus = prepare(DataSpec(sources), vocab_size=300)
    sets = [corpus.all_eval[name].data for name in sources]
    resolve = build(tmp_path, *corpus.curated.values(), *sets)
    trained = {text for result in corpus.curated.values() for text in texts_of(resolve(result))}
    for held_out in sets:
        assert texts_of(resolve(held_out))
        assert not trained & set(texts_of(resolve(held_out)))
    assert len(trained) > 250


def test_a_midtraining_source_holds_out_nothing_that_pretraining_has_nearly_seen(tmp_path):
    rng, early, own = random.Random(0), prose(1, 300), prose(2, 300, language=1)
    near = [edited(text, 0.06, rng) for text in early[:200]]
    quoting = [f"{a}\n\n{' '.join(b.split()[:20])}" for a, b in zip(prose(3, 100), early[200:], strict=True)]
    sources = {
        "early": write_source(tmp_path, "early", early),
        "late": write_source(tmp_path, "late", near + quoting + own, midtrain_only=True),
    }
    corpus = prepare(DataSpec(sources, shard_megabytes=0.1))
    declared = corpus.extra_eval["late"].data
    resolve = build(tmp_path, declared)
    trained, held_out = set(texts_of(resolve(corpus.curated["early"]))), set(texts_of(resolve(declared)))
    assert not held_out & {copy for copy, text in zip(near + quoting, early, strict=True) if text in trained}
    assert len(held_out & set(own)) > 15


def test_a_midtraining_source_loses_its_duplicates_and_never_the_reverse(tmp_path):
    shared, own = prose(1, 20), prose(2, 20)
    sources = {
        "late": write_source(tmp_path, "late", shared + own + own, midtrain_only=True),
        "early": write_source(tmp_path, "early", shared),
    }
    results = curated(tmp_path, sources, ["unrelated"])
    assert (texts_of(results["early"]), texts_of(results["late"])) == (shared, own)
