"""Which files a source stands for, and that a pinned one stands for the same files in every attempt of a run."""

import os
import shutil

import pytest

from marin import MarinError, run_steps, source
from marin.executor.store.listing import list_source
from marin.executor.store.storage import links_upwards, storage_for, to_path
from tests.executor.stories import begin, commit, finish, text_of


def put(folder, *names):
    for name in names:
        storage_for(str(folder)).write(f"{folder}/{name}", name.encode())


def names(url):
    return sorted(list_source(str(url))[1])


@pytest.mark.parametrize("folder", ["corpus[2]", "[crawl]", "what?", "a]b[c"])
def test_a_folder_that_exists_is_no_pattern(any_prefix, folder):
    put(any_prefix, f"{folder}/a.txt", f"{folder}/b[1].txt", f"{folder}/in/c.txt", "corpus2/x.txt", "whats/x.txt")
    assert names(f"{any_prefix}/{folder}/*.txt") == ["a.txt", "b[1].txt"]
    assert names(f"{any_prefix}/{folder}/**/[ac].txt") == ["a.txt", "in/c.txt"]
    assert names(f"{any_prefix}/{folder}") == ["a.txt", "b[1].txt", "in/c.txt"]
    assert names(f"{any_prefix}/{folder}/b[1].txt") == [""]
    assert names(f"{any_prefix}/corpus[0-9]/*.txt") == ["corpus2/x.txt"]


@pytest.mark.parametrize("pattern", ["", "/**", "/**/*.txt"])
@pytest.mark.parametrize(
    "links",
    [{"latest": "."}, {"here": ".", "again": ".", "a/up": ".."}, {"a/to_b": "../b", "b/to_a": "../a"}],
    ids=str,
)
def test_a_loop_of_links_is_read_once(tmp_path, links, pattern):
    put(tmp_path, "a/1.txt", "b/2.txt")
    for name, target in links.items():
        os.symlink(target, tmp_path / name)
    assert names(f"{tmp_path}{pattern}") == ["a/1.txt", "b/2.txt"]


def test_a_link_to_the_root_leads_upwards(tmp_path):
    os.symlink("/", tmp_path / "all")
    assert [links_upwards(entry) for entry in os.scandir(tmp_path)] == [True]


def test_links_to_other_places_are_followed(tmp_path):
    put(tmp_path, "web/a.txt", "disk/b.txt")
    os.symlink("../disk", tmp_path / "web/more")
    os.symlink("../disk/b.txt", tmp_path / "web/c.txt")
    assert names(tmp_path / "web") == names(tmp_path / "web/**/*.txt") == ["a.txt", "c.txt", "more/b.txt"]


@pytest.mark.parametrize("pattern", ["", "/*.txt", "/**/*.txt"])
@pytest.mark.parametrize("target", ["/not/mounted.txt", "b.txt", None])
def test_a_file_that_cannot_be_opened_is_named(tmp_path, pattern, target):
    put(tmp_path, "a.txt")
    os.symlink("gone", tmp_path / ".#a.txt")  # an editor's lock
    assert names(f"{tmp_path}{pattern}") == ["a.txt"]
    os.symlink(target, tmp_path / "b.txt") if target else os.mkfifo(tmp_path / "b.txt")
    with pytest.raises(MarinError, match=r"b\.txt cannot be opened \(it is a (link to|pipe)"):
        names(f"{tmp_path}{pattern}")


@pytest.mark.parametrize("pattern", ["", "/*/*.txt", "/**/*.txt"])
def test_a_folder_that_cannot_be_opened_is_named(tmp_path, monkeypatch, pattern):
    def scandir(path, usual=os.scandir):  # modes would not stop root
        if path.endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return usual(path)

    put(tmp_path, "open/a.txt", "locked/b.txt")
    with monkeypatch.context() as patch, pytest.raises(MarinError, match=r"locked cannot be opened \(Permission"):
        patch.setattr(os, "scandir", scandir)
        names(f"{tmp_path}{pattern}")


def interrupted_once(config, ctx):
    stage = begin(config, ctx)
    assert config.inputs[0].files
    if not stage.cued("go"):
        if config.count:
            commit(ctx, "first")
        stage.cue("go")
        raise ValueError("it broke")
    finish(config, ctx)


@pytest.fixture
def begun(any_prefix, stage):
    """Gives a step that has listed `b` and `c`, committed `parts` parts and failed."""

    def begin_with(parts):
        put(f"{any_prefix}-web", "b", "c")
        step = stage.step("read", interrupted_once, source(f"{any_prefix}-web/*", pin="1"), count=parts)
        assert run_steps([step], prefix=any_prefix, check=False).states == {"read": "failed"}
        return step

    return begin_with


@pytest.mark.parametrize(("parts", "text"), [(1, "bc"), (0, "abc")])
def test_an_attempt_resumes_from_the_first_listing_of_a_pinned_source(any_prefix, begun, parts, text):
    step = begun(parts)
    put(f"{any_prefix}-web", "a")
    assert text_of(run_steps([step], prefix=any_prefix)[step]) == text
    assert text_of(run_steps([step], prefix=any_prefix, rerun="read")[step]) == "abc"


@pytest.mark.parametrize("change", ["differs", "is gone"])
def test_a_listed_file_that_has_changed_is_refused_with_the_remedy(any_prefix, begun, change):
    step, file = begun(1), to_path(f"{any_prefix}-web/b")
    file.write_text("longer") if change == "differs" else file.unlink()
    with pytest.raises(MarinError, match=f"-web/b {change}. Restore that file to go on.*--rerun"):
        run_steps([step], prefix=any_prefix)
    assert text_of(run_steps([step], prefix=any_prefix, rerun="read")[step]) == "longer" * (change == "differs") + "c"


def test_a_deleted_result_is_rebuilt_from_its_listing(tmp_path, stage):
    put(tmp_path / "web", "b", "c")
    step = stage.step("read", None, source(tmp_path / "web", pin="1"))
    shutil.rmtree(run_steps([step], prefix=tmp_path / "store")[step].path)
    put(tmp_path / "web", "a")
    assert text_of(run_steps([step], prefix=tmp_path / "store")[step]) == "bc"
