"""A read depends on the names that decide how it reads, and on no file that it ignores."""

import json

from marin import ExecutorStep, run_steps, source
from marin.data import Source, read, read_stats
from marin.data.reading.step import read_files

LINES = "".join(json.dumps({"text": f"document {number}"}) + "\n" for number in range(5))


def launch(folder, place, **settings):
    step = read("read", Source(str(place), **settings))
    return run_steps([step], prefix=folder / "store")


def test_a_lone_file_is_read_again_only_if_its_new_name_implies_another_format(tmp_path):
    file, seen = tmp_path / "first", []
    file.write_text(LINES)
    for name in ("a.txt", "b.md", "b.jsonl", "c.ndjson", "c.txt"):
        file = file.rename(tmp_path / name)
        outcome = launch(tmp_path, file)
        seen.append((bool(outcome.ran), read_stats(outcome["read"])["documents"]))
        assert ("b.jsonl" in outcome.reasons["read"]) == (name == "b.jsonl")
    assert seen == [(True, 1), (False, 1), (True, 5), (False, 5), (False, 1)]


def test_a_stated_format_makes_the_name_irrelevant(tmp_path):
    (tmp_path / "a.txt").write_text(LINES)
    launch(tmp_path, tmp_path / "a.txt", format="json")
    assert launch(tmp_path, (tmp_path / "a.txt").rename(tmp_path / "a.csv"), format="json").ran == []


def test_litter_reruns_no_read_but_still_counts_for_a_step_that_may_look_at_it(tmp_path):
    (tmp_path / "web" / ".git").mkdir(parents=True)
    steps = [
        read("read", Source(str(tmp_path / "web"))),
        ExecutorStep("own", lambda *_: None, source(tmp_path / "web")),
    ]
    ran = []
    for name in ("a.jsonl", ".DS_Store", ".git/HEAD", "b.jsonl"):
        (tmp_path / "web" / name).write_text(LINES)
        ran.append(run_steps(steps, prefix=tmp_path / "store").ran)
    assert ran == [["read", "own"], ["own"], ["own"], ["read", "own"]]


def test_results_stored_without_the_rule_stay_cached_where_they_are_right(tmp_path, monkeypatch):
    (tmp_path / "web").mkdir()
    for name in ("web/a.jsonl", "web/.DS_Store", "lone.txt"):
        (tmp_path / name).write_text(LINES)
    with monkeypatch.context() as earlier_release:
        earlier_release.delattr(read_files, "__name_rule__")
        for place in ("web", "lone.txt"):
            launch(tmp_path, tmp_path / place)
    assert launch(tmp_path, tmp_path / "web").ran == launch(tmp_path, tmp_path / "lone.txt").ran == []
    assert launch(tmp_path, (tmp_path / "lone.txt").rename(tmp_path / "lone.jsonl")).ran == ["read"]
