# ruff: noqa: RUF001
import contextlib
import json
import random
import unicodedata

import numpy as np
import pytest

from benchmarks import languages
from marin import MarinError, run_steps
from marin.data import DataSpec, Task, prepare, read_stats
from marin.data.curation import characters, duplicates, held_out, minhash
from marin.data.curation.words import split_words
from marin.data.topics import cells, labels
from tests.data.corpora import build, prose, texts_of, write_source

THAI = languages.LANGUAGES["Thai"]["passages"]
BILLS = [f"合計は{amount}円です。" for amount in ("１２００", "３４５０", "９９８７")]


def words_of(text):
    words = split_words([text.encode()])
    spelled = (words.text[start:end].decode() for start, end in zip(words.starts, words.ends, strict=True))
    return [unicodedata.normalize("NFC", word) for word in spelled]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Ｆｕｌｌ　ｗｉｄｔｈ１２，ﬁne ｶﾞｽ", "full width12 fine ガ ス"),
        ("STRAẞE Straße ΟΔΟΣ οδος", "strasse strasse οδοσ οδοσ"),
        ("e\u0301te\u0301 don´t ≠ a×b", "été don t a b"),
        ("hy\xadphen zero\u200bwidth \ufeffmark", "hyphen zerowidth mark"),
        ("ዛሬ፡ጠዋት። བོད་སྐད། नमस्ते। نعم،لا؟", "ዛሬ ጠዋት བོད སྐད नमस्ते نعم لا"),
        ("ที่นี่๑๒ok", "ที่ นี่ ๑๒ok"),
        ("𠮷野家々コー한국어 말", "𠮷 野 家 々 コ ー 한국어 말"),
        ("so👍🏽good ❤️ ⲁⲃ", "so good ⲁⲃ"),
        ("\u0301", ""),
    ],
)
def test_words_follow_unicode(text, expected):
    assert words_of(text) == expected.split()


def test_long_words_that_differ_anywhere_have_different_hashes():
    word = "புத்தகங்களைக்கொடுத்தார்"
    variants = [word[:place] + "ஜ" + word[place + 1 :] for place in range(len(word))]
    assert len(set(split_words([text.encode() for text in variants]).hashes.tolist())) == len(word)


def test_a_document_has_the_same_ngrams_in_any_batch_and_by_either_way_of_folding():
    rng, alphabet = random.Random(0), [*"aB1 \n.é’ÅǄ½ßİที่นำ漢カﾞ한፡\u2029\u0301\u0323\xad\U0001f44d", "plain words " * 9]
    texts = ["".join(rng.choices(alphabet, k=rng.randrange(12))).encode() for _ in range(600)]
    together = split_words(texts)
    hashes, first = together.ngrams(3)
    for number, text in enumerate(texts):
        assert characters.folded(text).decode() == characters._fold(text.decode())
        assert split_words([text]).ngrams(3)[0].tolist() == hashes[together.documents[first] == number].tolist()


def test_an_endless_run_of_marks_is_cut_short():
    assert split_words([("a" + "\u0301\u200d\u0323" * 100_000).encode()]).sizes.tolist() == [61]


def test_ascii_has_the_first_releases_hashes():
    texts = [text.encode() for text in [*prose(1, 5), "It's a_b 3.14 " + "Supercalifragilistic" * 3]]
    assert int(np.bitwise_xor.reduce(split_words(texts).ngrams(3)[0])) == 0xC968F2473838427


def test_every_language_loses_its_quotations_and_copies_and_nothing_else():
    trials = list(languages.removals(0))
    assert len({language for language, *_ in trials}) >= 12
    assert [trial for trial in trials if trial[3] == (trial[2] == languages.UNRELATED)] == []


def test_a_thai_question_is_found_inside_a_sentence(tmp_path):
    item = {"question": THAI[0][:50], "choices": ["ใช่", "ไม่ใช่"], "answer": 0}
    (tmp_path / "task.jsonl").write_text(json.dumps(item))
    pages = [THAI[1] + THAI[0][:50] + THAI[2], THAI[3] + THAI[0][:12] + THAI[2]]
    sets = {"task": Task(str(tmp_path / "task.jsonl")), "text": write_source(tmp_path, "text", ["unrelated"])}
    curated = prepare(DataSpec({"a": write_source(tmp_path, "a", pages)}, eval=sets)).curated["a"]
    assert texts_of(build(tmp_path, curated)(curated)) == pages[1:]


@contextlib.contextmanager
def first_release():
    """Steps that declare no correction split words as that release did, and leave the records that it left."""
    with pytest.MonkeyPatch.context() as patch:
        for function in (duplicates.match_documents, held_out.build_index, cells.fit_on_sample):
            patch.setattr(function, "__corrections__", ())
        yield patch


def launch(folder, *steps, **options):
    return run_steps(list(steps), prefix=str(folder / "store"), backend="inline", **options)


def removed(outcome, source):
    reasons = read_stats(outcome[f"data/{source}/screen"])["removed"]
    return {reason: row["documents"] for reason, row in reasons.items() if row["documents"]}


def test_a_step_follows_the_rule_of_what_it_builds_on_and_the_plan_offers_both_again(tmp_path, capsys, monkeypatch):
    # The two rules hash every one of these words differently.
    quoted, copied = (
        text.replace("a", "é").replace("o", "ö").replace("i", "ï").replace("u", "ü") for text in prose(1, 2)
    )
    sources = {
        "early": write_source(tmp_path, "early", [copied, f"Home\n\n{quoted}", f"Home\n\n{THAI[0]}\n\n{THAI[1]}"]),
        "late": write_source(tmp_path, "late", [copied + " more", *BILLS], midtrain_only=True),
    }
    corpus = prepare(
        DataSpec(sources, eval={"test": write_source(tmp_path, "test", [quoted, THAI[0]])}), vocab_size=300
    )
    screens = [result.step for result in corpus.removals.values()]
    with first_release():
        launch(tmp_path, screens[0].config.duplicates.step, screens[0].config.evaluation.step)
    mixed = launch(tmp_path, *screens)
    assert (removed(mixed, "early"), removed(mixed, "late")) == ({"contaminated": 1}, {"near_duplicate": 3})

    capsys.readouterr()
    launch(tmp_path, *screens, dry_run=True)
    (line,) = [line for line in "".join(capsys.readouterr()).splitlines() if "may lack a correction" in line]
    assert line.startswith("5 cached results")
    again = launch(tmp_path, *screens, rerun=line.split("--rerun ")[1].strip("'"))
    assert (removed(again, "early"), removed(again, "late")) == ({"contaminated": 2}, {"near_duplicate": 1})

    with first_release():
        launch(tmp_path, corpus.topics.step)
    rules = []
    monkeypatch.setattr(labels, "split_words", lambda texts, unicode: rules.append(unicode) or split_words(texts))
    launch(tmp_path, corpus.cells["early"].step)
    assert rules == [False]


def test_signing_that_the_first_release_began_goes_on_by_its_rule(tmp_path):
    texts = [text.replace("a", "é") for text in prose(1, 4)]
    sources = {"a": write_source(tmp_path, "a", texts), "b": write_source(tmp_path, "b", [f"{t} more" for t in texts])}
    step, sign = (
        prepare(DataSpec(sources, eval={"test": write_source(tmp_path, "t", ["x"])})).removals["b"].step,
        minhash.sign_shards,
    )
    with first_release() as patch:
        patch.setattr(minhash, "sign_shards", lambda task, folder: 1 / 0 if task[0][0][0] else sign(task, folder))
        with pytest.raises(MarinError, match="ZeroDivisionError"):
            launch(tmp_path, step)
    assert removed(launch(tmp_path, step), "b") == {"near_duplicate": 4}
