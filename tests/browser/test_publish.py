import dataclasses
import gzip
import socket
from pathlib import Path

import pytest

from data_browser.pages import _without_prefix
from marin import ExecutorStep
from marin.cli import main
from marin.executor.store.storage import to_path
from tests.browser.outputs import launch, writing
from tests.browser.serving import serving


def publish(site, out, *flags, status=0):
    assert main(["publish", str(out), "--prefix", site.store.prefix, *flags]) == status
    return "" if status else "".join(page.read_text() for page in to_path(str(out)).glob("*.html"))


@pytest.mark.slow
def test_logs_are_published_only_when_asked_for_and_can_be_withdrawn(site, tmp_path):
    launch(site, writing("good", {"a.txt": "hello"}), writing("bad", fail=True))
    Path(site.store.current("good").last.log_streams()["step"][0]).write_text("a private line")
    private = ["a private line", "Traceback", "ValueError", f">{socket.gethostname()}<"]
    pages = publish(site, tmp_path / "site", "--logs")
    assert [text for text in private if text not in pages] == []
    (tmp_path / "site" / "mine.html").write_text("my own page")
    pages = publish(site, tmp_path / "site")
    assert [text for text in private if text in pages] == []
    assert "Logs were not published" in pages
    assert "my own page" in pages


@dataclasses.dataclass(frozen=True)
class Download:
    url: str
    hf_token: str


def download(config, ctx):
    pass


@pytest.mark.slow
def test_credentials_in_a_hashed_field_are_not_published(site, tmp_path):
    for secret in ("first-secret", "other-secret"):
        url = f"https://files.example/{'long/' * 20}a.gz?expires=1234567890123456789012345&signature={secret}"
        launch(site, ExecutorStep("download", download, Download(url, secret)))
    pages = publish(site, tmp_path / "site")
    assert "files.example/long" in pages
    assert "-secret" not in pages


@pytest.mark.parametrize(
    ("prefix", "page", "published"),
    [
        ("/marin", "The record /marin/a/1.end.json is damaged", "The record a/1.end.json is damaged"),
        ("/marin", "<p>/marin has no run. See /marin.</p>", "<p>the store has no run. See the store.</p>"),
        ("/marin", "https://wandb.example/team/marin/runs/1 /marin2/a /marin.old/a", None),
        ("/main", "</main>", None),
        ("/r&d/store", "in /r&amp;d/store/a", "in a"),
    ],
)
def test_the_stores_location_is_left_out_and_nothing_else(prefix, page, published):
    assert _without_prefix(page, prefix) == (published or page)


def test_publishing_overwrites_nothing_of_anyone_elses(site, tmp_path, capsys):
    launch(site, writing("good"))
    (tmp_path / "blog").mkdir()
    (tmp_path / "blog" / "index.html").write_text("mine")
    for out, message in [
        (tmp_path / "blog", "did not write"),
        (f"{site.store.prefix}/site", "overlaps the store"),
        (tmp_path, "overlaps the store"),
        (tmp_path / "blog" / "index.html", "Cannot publish"),
    ]:
        publish(site, out, status=2)
        assert message in capsys.readouterr().err
    assert (tmp_path / "blog" / "index.html").read_text() == "mine"


@pytest.mark.slow
def test_a_bucket_is_browsed_and_published_to(gcs_prefix):
    with serving(f"{gcs_prefix}/store") as site:
        rows = gzip.compress(b'{"text": "in a bucket"}\n', mtime=0)
        launch_id = launch(site, writing("data/a", {"a.jsonl.gz": rows}, say="said there"))
        assert "1 of 1" in site.text("experiment", launch=launch_id)
        assert "Log All the logs said there" in site.text("step", name="data/a")
        assert "data/" in site.text("files")
        assert "a.jsonl.gz" in site.text("files", path=site.path("data/a"))
        assert "in a bucket" in site.text("files", path=site.path("data/a", "/a.jsonl.gz"))
        site.html("files", 404, path="../site")
        assert "data/a" in publish(site, f"{gcs_prefix}/site")
    index = to_path(f"{gcs_prefix}/site/index.html")
    assert index.fs.info(index.path)["contentType"].startswith("text/html")
