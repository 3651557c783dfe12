"""A store in a bucket, in Chromium: from the front page to a source's documents, its files, and a phone's screen."""

import gzip
import json

import pytest
from playwright.sync_api import expect

from data_browser.viewers import paging
from marin.data.reading.step import read
from tests.browser.outputs import launch, writing
from tests.browser.serving import serving

pytestmark = pytest.mark.slow

LONG_NAME = "experiments/long-context-ablation/seed3/a_phase_with_a_rather_long_name"
LETTERS = [
    {f"c{n}": n for n in range(12)} | {"text": f"Letter {number}. " + "Calm seas. " * 40} for number in range(80)
]
LETTERS[-1]["text"] += "The last\nferry has left."


@pytest.fixture
def bucket(gcs_prefix, tmp_path):
    lines = "".join(json.dumps(letter) + "\n" for letter in LETTERS)
    (tmp_path / "mail.jsonl").write_text(lines)
    mail = read("data/mail/read", tmp_path / "mail.jsonl", shard_megabytes=0.006)
    copy = writing("copy", {"mail.json.gz": gzip.compress(lines.encode(), mtime=0)}, reads=(mail.output,))
    with serving(gcs_prefix) as site:
        site.launch_id = launch(site, writing(LONG_NAME, say="no luck", fail=True, reads=(copy.output,)))
        yield site


def follow(tab, name):
    with tab.expect_navigation():
        tab.locator("main").get_by_role("link", name=name, exact=True).first.click()


def search(tab, phrase):
    tab.get_by_role("searchbox").fill(phrase)
    with tab.expect_navigation():
        tab.keyboard.press("Enter")


def test_from_the_front_page_to_a_match_in_the_last_shard(bucket, tab, monkeypatch):
    assert len(bucket.store.current("data/mail/read").result.parts) >= 8
    tab.goto(bucket.url())
    follow(tab, "Graph")
    box = tab.locator(f"[data-step='{LONG_NAME}']")
    expect(box.locator("text").first).to_have_text(LONG_NAME)
    assert box.locator("text").first.bounding_box()["width"] < box.locator("rect").bounding_box()["width"]
    box.click()
    expect(tab.locator("#heading .note")).to_contain_text("ValueError: no luck")
    expect(tab.locator(".log")).to_contain_text("Traceback")

    follow(tab, "copy")
    follow(tab, "mail.json.gz")
    expect(tab.locator(".records tbody tr")).to_have_count(25)
    with monkeypatch.context() as slowly:  # each page searches one row, and the next follows by itself
        slowly.setattr(paging, "SEARCH_SECONDS", -60)
        tab.goto(f"{tab.url}&start=76&q=last+ferry", wait_until="commit")
        expect(tab.locator("mark")).to_have_text("last\nferry")

    follow(tab, "Its step")
    follow(tab, "data/mail/read")
    follow(tab, "Read its documents")
    expect(tab.locator("#count")).to_contain_text("80 documents")
    entry = bucket.store.current("data/mail/read")
    for folder in ("data/mail", entry.name, f"{entry.name}/{entry.key}", bucket.path(entry.name, ".parts")):
        tab.goto(bucket.url("files", path=folder))
        search(tab, "last ferry")
        expect(tab.locator("#documents mark")).to_have_text("last\nferry")
        expect(tab.locator("main")).not_to_contain_text("Nothing")
    for view in ("Voyage", "Runs", "Data", "Files"):
        with tab.expect_navigation() as navigation:
            tab.locator(".top").get_by_role("link", name=view).click()
        assert navigation.value.ok

    tab.set_viewport_size({"width": 360, "height": 740})
    tab.emulate_media(color_scheme="dark")
    path = bucket.path("copy", "/mail.json.gz")
    for url, in_view in [
        (bucket.url("experiment", launch=bucket.launch_id, state="failed") + "#steps", "#steps th a"),
        (bucket.url("step", name=LONG_NAME), "h1"),
        (bucket.url("files", path=path, q="last ferry"), "mark"),
        (bucket.url("files", path=path, q="last ferry", start=79, whole=1), "mark"),
        (bucket.url("files", path=path, right_path=path), ".records tbody tr:first-child th"),
    ]:
        tab.goto(url)
        assert tab.evaluate("document.documentElement.scrollWidth") == 360, url
        assert tab.locator(in_view).count(), url
        for each in tab.locator(in_view).all():
            expect(each).to_be_in_viewport(ratio=0.99, timeout=2000)
