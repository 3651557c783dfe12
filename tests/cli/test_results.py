import shutil
from pathlib import Path

from marin.executor.store.storage import to_path
from marin.executor.upkeep.following import read_log
from marin.executor.worker.logs import segment_url


def test_ls_show_path_logs_and_diff_tell_the_story_of_an_edit(lab):
    lab.launch()
    old = lab.label("runs/model")
    lab.launch(model="M!")

    assert [(row["name"], row["state"]) for row in lab.json("ls")] == [
        ("data", "done"),
        ("report", "done"),
        ("runs/model", "done"),
    ]
    assert [row["bytes"] for row in lab.json("ls", "model", "--all")] == [
        len("notesdm" + "saved"),
        len("notesdM!" + "saved"),
    ]

    shown = " ".join(lab.marin("show", "runs/model").split())
    assert 'Config suffix "M!" fail (unhashed) False' in shown
    assert f"Inputs text {lab.label('data')} text" in shown
    assert lab.json("show", old)["config"]["suffix"] == "m"

    folder = lab.marin("path", old).strip()
    assert (to_path(folder) / "text").read_text() == "notesdm"
    assert lab.marin("path", f"{folder}/text").strip() == folder
    assert lab.marin("logs", "runs/model", "-f") == "appending 'M!'\n"

    difference = lab.json("diff", "runs/model")
    assert (difference["causes"], difference["files"]) == (['suffix: "m" -> "M!"'], {"text": "changed"})
    assert "input runs/model/text changed" in lab.marin("diff", "report")
    assert "identical" in lab.marin("diff", old, old)


def test_a_name_means_the_key_of_the_latest_launch_even_if_that_is_the_older_one(local_lab):
    local_lab.launch()
    first = local_lab.entry("runs/model").key
    local_lab.launch(model="other")
    local_lab.launch()
    assert local_lab.json("show", "runs/model")["key"] == local_lab.json("ls", "model")[0]["key"] == first


def test_a_failed_step_shows_its_error_and_parts_but_has_no_path(local_lab):
    local_lab.launch(fail=True)
    local_lab.edit(f"{local_lab.entry('runs/model').last.url}.end.json", seconds=100, lost_seconds=41)

    shown = local_lab.marin("show", "runs/model")
    assert "1m40s, 41s lost" in shown
    assert "ValueError: bad \\x1b[31mluck" in shown and "\x1b" not in shown
    assert "has no result: it is failed" in local_lab.marin("path", "runs/model", status=2)
    assert Path(local_lab.marin("path", "runs/model", "--part", "half").strip(), "state").read_text() == "saved"

    local_lab.launch()
    assert "Traceback" in local_lab.marin("logs", "runs/model", "--attempt", 1)
    assert "Traceback" not in local_lab.marin("logs", "runs/model")


def test_a_mistake_is_named(local_lab):
    assert "There is no store at" in local_lab.marin("ls", status=2)
    local_lab.launch()
    assert "Did you mean runs/model?" in local_lab.marin("show", "run/model", status=2)
    assert "Did you mean runs/model?" in local_lab.marin("show", "model", status=2)
    assert "no key that starts with zz" in local_lab.marin("show", "data:zz", status=2)
    assert "cannot be the name of a step" in local_lab.marin("show", "../data", status=2)
    assert "not a regular expression" in local_lab.marin("ls", "(", status=2)
    assert "has no attempt 9" in local_lab.marin("logs", "data", "--attempt", 9, status=2)
    assert "only one key" in local_lab.marin("diff", "data", status=2)
    shutil.rmtree(local_lab.marin("path", "data").strip())
    assert "text is missing" in local_lab.marin("path", "data", status=2)


def test_following_a_log_prints_each_line_once_until_the_step_ends(lab):
    lab.launch(fail=True)
    attempt = lab.make_running("runs/model")
    first, second = (to_path(segment_url(attempt.logs_url, "step", number)) for number in (0, 1))
    first.write_text("one\n")
    log = read_log(attempt, "step", follow=True, poll_seconds=0)
    assert next(log) == b"one\n"

    first.write_text("one\ntwo\n")
    second.write_text("three\n")
    lab.end(attempt, "lost")
    lab.launch()
    assert b"".join(log) == b"two\nthree\n--- attempt 2 ---\nappending 'm'\n"


def test_lineage_finds_everything_made_from_a_source(lab):
    lab.launch()
    lab.launch(model="other")

    up = lab.json("lineage", "report", "--up")["up"]
    assert [(row["name"], row["distance"]) for row in up] == [("runs/model", 1), ("data", 2), (str(lab.notes), 3)]
    for target in (lab.notes, lab.notes.parent):
        down = lab.json("lineage", target)["down"]
        assert [row["name"] for row in down] == ["data", "runs/model", "runs/model", "report", "report"]
    assert [row["key"] for row in lab.json("lineage", lab.label("runs/model"))["down"]] == [lab.entry("report").key]
    assert "No step has read a source" in lab.marin("lineage", lab.notes.with_name("other.txt"), status=2)


def test_lineage_follows_a_new_key_that_gave_the_old_bytes(local_lab):
    local_lab.launch()
    local_lab.notes = local_lab.notes.with_name("longer.txt")
    local_lab.notes.write_text("notesd")
    assert local_lab.launch(data="").states["runs/model"] == "cached"

    assert [row["name"] for row in local_lab.json("lineage", local_lab.notes)["down"]] == [
        "data",
        "runs/model",
        "report",
    ]
