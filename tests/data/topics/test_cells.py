import json

import numpy as np
import pytest

from marin import MarinError
from marin.data import DataSpec, Source, composition, prepare, read_composition, read_stats
from marin.data.topics.names import name_topics
from tests.data.corpora import build, prose, vocabulary, write_source


def composed(folder, sources, **settings):
    sets = {"test": write_source(folder, "test", ["unrelated"])}
    corpus = prepare(DataSpec(sources, eval=sets, **settings), vocab_size=300)
    table = composition("composition", corpus).output
    resolve = build(folder, table, *corpus.tokens.values())
    return read_composition(resolve(table)), {name: read_stats(resolve(r)) for name, r in corpus.tokens.items()}


def samples(table, **wanted):
    cells = (cell for cell in table["cells"] if wanted.items() <= cell.items())
    return [sample["text"] for cell in cells for sample in cell["samples"]]


def by_length(texts):
    return [len(text) for text in texts]


def by_first_letter(texts):
    return [[text < "m", text >= "m"] for text in texts]


def one_score_for_all(texts):
    return 1.0


def test_planted_topics_are_found_named_and_counted(tmp_path):
    sources = {f"s{seed}": write_source(tmp_path, f"s{seed}", prose(seed, 90 - 20 * seed)) for seed in range(3)}
    table, tokenized = composed(tmp_path, sources, topics=3, shard_megabytes=0.04)
    for seed, topic in enumerate(table["topics"]):
        assert topic["sources"] == [{"name": f"s{seed}", "tokens": tokenized[f"s{seed}"]["tokens"]}]
        assert set(topic["name"].split(", ")) <= set(vocabulary(seed))
    for grouping in ("sources", "topics", "quality", "cells"):
        assert sum(row["documents"] for row in table[grouping]) == 210
        assert sum(row["tokens"] for row in table[grouping]) == sum(stats["tokens"] for stats in tokenized.values())
        assert sum(row["share"] for row in table[grouping]) == pytest.approx(1)
    assert [level["share"] for level in table["quality"]] == pytest.approx([0.2] * 5, abs=0.03)

    (tmp_path / "again").mkdir()
    assert composed(tmp_path / "again", sources, topics=3, shard_megabytes=0.04)[0] == table


def test_the_default_quality_puts_junk_last(tmp_path):
    junk = ["buy now " * 200, " ".join(map(str, range(300))), "click here", "-=|=- " * 100]
    table, _ = composed(
        tmp_path,
        {"a": write_source(tmp_path, "a", prose(0, 40, (100, 120))), "junk": write_source(tmp_path, "junk", junk)},
        topics=1,
    )
    assert [any(source["name"] == "junk" for source in level["sources"]) for level in table["quality"]] == [True] + [
        False
    ] * 4
    assert "heuristic" in table["methods"]["quality"]


def test_a_score_column_decides_the_level(tmp_path):
    records = [{"text": f"{1 + i % 5} {text}", "meta": {"score": 1 + i % 5}} for i, text in enumerate(prose(0, 30))]
    (tmp_path / "a.json").write_text(json.dumps(records))
    table, _ = composed(tmp_path, {"a": Source(str(tmp_path / "a.json"), score_field="meta.score")}, topics=1)
    for level in range(1, 6):
        assert {text[0] for text in samples(table, quality=level)} == {str(level)}


def test_the_users_own_classifier_and_embedding_plug_in(tmp_path):
    sources = {"a": write_source(tmp_path, "a", prose(0, 100, (10, 50)))}
    table, _ = composed(tmp_path, sources, topics=2, classifier=by_length, embedding=by_first_letter)
    assert max(map(len, samples(table, quality=1))) < min(map(len, samples(table, quality=2)))
    assert [len({text < "m" for text in samples(table, topic=topic)}) for topic in (1, 2)] == [1, 1]
    assert table["methods"] == {"embedding": "by_first_letter", "quality": "by_length"}
    with pytest.raises(MarinError, match="one finite number for each text"):
        composed(tmp_path, sources, classifier=one_score_for_all)


def test_a_source_that_curation_empties_and_more_topics_than_documents_are_no_obstacle(tmp_path):
    sources = {name: write_source(tmp_path, name, ["one text", "?!"]) for name in ("a", "copy")}
    table, _ = composed(tmp_path, sources, topics=8)
    assert [(source["read"], source["documents"]) for source in table["sources"]] == [(2, 2), (2, 0)]


def test_no_topic_swallows_the_text_where_small_groups_stand_apart(tmp_path):
    """Plain k-means gives the three groups of short documents a topic each, and all the long ones to the fourth."""
    notices = [text for seed in (1, 2, 3) for text in prose(seed, 60, (20, 30))]
    sources = {"a": write_source(tmp_path, "a", notices + prose(0, 80, (400, 600)), curate=False)}
    table, _ = composed(tmp_path, sources, topics=4)
    assert max(topic["share"] for topic in table["topics"]) < 0.4


def test_names_are_words_of_content_in_any_language():
    expected = {
        "This is what they are for: the bees, that bee and their honey in a hive.": "bee, hive, honey",
        "Das ist nicht für die Bienen, und auch der Honig nicht.": "bienen, honig",
        "यह मधुमक्खी के लिए है": "मधुमक्खी",
        "これはハチミツではありません": "ハチミツ",
        "我们\uff0c蜜蜂": "蜜蜂",
        "They don't, see https://example.org/bees": "(no words)",
    }
    texts = [text.encode() for text in expected for _ in range(20)]
    assert name_topics(texts, np.repeat(range(len(expected)), 20), len(expected)) == list(expected.values())
