"""A source as one table: searched, filtered and sorted over all its shards, with what curation removed."""

import re
import shutil
import tarfile
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from data_browser.tables import opening, search, sources
from data_browser.views.corpus import document
from marin import ExecutorStep, run_steps
from marin.cli import main
from marin.data import composition, mix, read_composition, read_stats
from marin.data.stored.documents import Batch
from marin.data.stored.shards import list_shards
from marin.data.tokens.tokenizer import load_tokenizer
from marin.data.topics.labels import Labeller
from marin.executor import Store
from tests.browser import shelves
from tests.browser.outputs import HOSTILE
from tests.browser.serving import serving, words
from tests.browser.shelves import ALIKE, CRAWL, WEB, count_in, every_number, marks_in, numbers_in, rows_in, settled

READ = "data/web/read"
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    corpus = shelves.planted_corpus(folder)
    counted = composition("composition", corpus)
    return folder, corpus, run_steps([counted], prefix=str(folder / "store"), backend="inline")


@pytest.fixture(scope="module")
def shelf(built):
    with serving(built[0] / "store") as site:
        yield site


@pytest.fixture
def copy(built, tmp_path):
    """The store, for a test to change."""
    shutil.copytree(built[0] / "store", tmp_path / "store")
    with serving(tmp_path / "store") as site:
        yield site


def shards_of(site, step):
    return list_shards(site.store.output_of(site.store.current(step).result))


def test_pages_run_through_every_shard(shelf):
    assert len(shards_of(shelf, READ)) >= 8
    assert count_in(settled(shelf, name=READ)) == "200 documents · 1 to 25"
    assert every_number(shelf, name=READ) == list(range(200))
    assert "ends before this page" in shelf.text("source", name=READ, start=200)
    assert count_in(settled(shelf, name="composition")).startswith(
        f"{len(WEB + CRAWL + ALIKE + shelves.LATE)} documents"
    )


@pytest.mark.parametrize(
    ("phrase", "number", "marked"),
    [
        ("the LAST lighthouse keeper ", 198, "The last\n  Lighthouse keeper"),
        ("strasse zum café isn't", 13, "Straße zum Cafe\u0301 isn\u2019t"),
        ("office FLOW, \ufb01le staff", 13, "O\ufb03ce \ufb02ow, \ufb01le sta\ufb00"),
        ("(a+b)*", 13, "(a+b)*"),
        ("の天気", 13, "の\n天気"),
        (HOSTILE, 11, HOSTILE),
    ],
)
def test_a_search_sees_the_text_as_it_is_read(shelf, phrase, number, marked):
    page = settled(shelf, name=READ, q=phrase)
    assert (numbers_in(page), marks_in(page)) == ([number], [marked])
    assert count_in(page).startswith("1 of 200 documents matches")
    assert "<script>window" not in page


def test_the_count_and_the_pages_of_a_search_are_exact_beyond_what_it_holds(shelf, monkeypatch):
    monkeypatch.setattr(search, "MOST_HELD", 50)
    word = WEB[0].split()[0]
    wanted = [number for number, text in enumerate(WEB) if "ka" in text.lower()]
    assert len(wanted) > 100 and every_number(shelf, name=READ, q="KA") == wanted
    assert count_in(settled(shelf, name=READ, q=word)).startswith(f"{sum(word in text for text in WEB)} of 200")
    assert "Nothing matches. Every document was searched." in settled(shelf, name=READ, q="a.*b")


@pytest.fixture
def gate(monkeypatch):
    """Searches get no further than the sixth shard until it is set."""
    gate, texts = threading.Event(), sources.ShardTable.texts

    def held_up(table, shard):
        assert shard < 6 or gate.wait(120)
        return texts(table, shard)

    monkeypatch.setattr(sources.ShardTable, "texts", held_up)
    yield gate
    gate.set()


def test_a_search_that_is_not_finished_shows_its_matches_and_never_says_nothing(copy, gate):
    late = copy.html("source", name=READ, q="lighthouse")
    assert "Searching" in count_in(late) and "data-live" in late and "nothing" not in words(late).lower()
    while not rows_in(early := copy.html("source", name=READ, q="straße")):
        assert "Searching" in early
    assert count_in(early).startswith("Searching: 1 found so far")
    gate.set()
    assert numbers_in(settled(copy, name=READ, q="lighthouse")) == [198]


@slow
def test_a_match_appears_on_the_open_page_once_it_is_found(copy, gate, tab):
    from playwright.sync_api import expect

    tab.goto(copy.url("source", name=READ, q="lighthouse"))
    expect(tab.locator("#count")).to_contain_text("Searching")
    gate.set()
    expect(tab.locator("mark")).to_have_text("Lighthouse")
    expect(tab.locator("#count")).to_contain_text("1 of 200 documents matches")


def test_the_first_page_does_not_wait_for_the_later_steps_to_be_found(copy, monkeypatch):
    gate, stages_around = threading.Event(), opening.stages_around
    monkeypatch.setattr(opening, "stages_around", lambda *given: gate.wait(120) and stages_around(*given))
    try:
        page = copy.html("source", name=READ)
        assert numbers_in(page) == list(range(25)) and "data-live" in page and "Held out" not in page
    finally:
        gate.set()
    assert "Held out" in settled(copy, name=READ)


def test_a_shard_that_cannot_be_read_is_named_and_the_others_are_searched(copy, tmp_path):
    first, second, *_ = shards = shards_of(copy, READ)
    Path(first.path).write_bytes(b"cut short")
    shutil.move(second.path, tmp_path / "outside.parquet")
    Path(second.path).symlink_to(tmp_path / "outside.parquet")
    page = settled(copy, name=READ, q="lighthouse")
    searched = sum(shard.documents for shard in shards[2:])
    assert count_in(page).startswith(f"Not all could be searched: 1 found so far, in {searched} of 200")
    assert "`marin verify` finds damage" in page and "leaves the store" in page
    assert "Nothing matches" not in settled(copy, name=READ, q="no such phrase")
    assert WEB[first.documents][:50] not in copy.text("source", name=READ)


@pytest.mark.parametrize(("name", "texts"), [("web", WEB), ("crawl", CRAWL), ("alike", ALIKE)])
def test_each_document_is_in_the_cell_that_the_sort_gave_it(built, shelf, name, texts):
    _, corpus, outcome = built
    labeller = Labeller.read(outcome[corpus.topics.step].path, None, shelves.by_checksum)
    cells = labeller.cells(Batch.of([(text.encode(), 0.0) for text in texts]), None)
    kept = every_number(shelf, name="composition", source=name, fate="kept")
    assert len(kept) == read_stats(outcome[corpus.curated[name].step])["documents"]
    for topic in range(3):
        found = every_number(shelf, name=f"data/{name}/sort", topic=topic + 1)
        assert found == [number for number in kept if cells[number] // 5 == topic]
    by_quality = every_number(shelf, name=f"data/{name}/read", sort="-quality")
    assert by_quality[: len(kept)] == sorted(kept, key=lambda number: -(cells[number] % 5))
    assert len(set(cells[kept] % 5)) == 5 and sorted(by_quality) == list(range(len(texts)))


def test_filters_and_orders_combine(shelf):
    sizes = np.array([len(text.encode()) for text in WEB])
    assert every_number(shelf, name=READ, sort="-length") == np.argsort(-sizes, kind="stable").tolist()
    wanted = [n for n in np.argsort(sizes, kind="stable") if 600 <= sizes[n] <= 900 and n not in (5, 7, 9)]
    assert every_number(shelf, name=READ, min_bytes=600, max_bytes=900, fate="kept", sort="length") == wanted
    assert every_number(shelf, name=READ, sort="-fate")[:3] == [7, 9, 5]


def test_every_fate_has_the_count_that_curation_recorded(built, shelf):
    for source in read_composition("composition", prefix=built[0] / "store")["sources"]:
        for reason, removed in source["removed"].items():
            listed = every_number(shelf, name="composition", source=source["name"], fate=reason)
            assert len(listed) == removed["documents"]
    assert every_number(shelf, name="data/crawl/screen", fate="removed") == list(range(65))


@pytest.mark.parametrize("table", [{"name": "data/crawl/read"}, {"name": "composition", "source": "crawl"}])
def test_a_duplicate_stands_beside_the_copy_that_was_kept_or_says_that_none_was(shelf, table):
    exact, near, chained, of_held_out, of_quoting = rows_in(settled(shelf, **table, fate="removed"))[:5]
    assert f"The copy that was kept · web, no. 21 {WEB[20][:100]}" in words(exact)
    assert "The copy that was kept · web, no. 31" in words(near) and 'class="differs">altered<' in near
    assert "The copy that was kept · web, no. 31 , by way of crawl, no. 2" in words(chained)
    assert "No copy was kept: the first one was held out for evaluation · web, no. 6" in words(of_held_out)
    assert "No copy was kept: the first one overlaps with evaluation · web, no. 8" in words(of_quoting)
    kept = shelf.request("/" + re.findall('href="([^"]+)"', chained)[1].replace("&amp;", "&"))[2]
    assert "Fate Kept" in words(kept) and WEB[30] in kept


def test_a_chain_is_followed_out_of_a_source_that_only_midtraining_adds(shelf):
    (row,) = rows_in(settled(shelf, name="data/late/screen", fate="removed"))
    assert "The copy that was kept · web, no. 31 , by way of crawl, no. 2" in words(row)


def test_a_quotation_stands_beside_its_evaluation_passage(shelf):
    held_out, quoting, giving_away = rows_in(settled(shelf, name=READ, fate="removed"))
    assert "The same document, in an evaluation set · eval/wiki, no. 1" in words(held_out)
    assert "The evaluation passage that it shares · eval/wiki, no. 2" in words(quoting)
    assert "item that it gives away · eval/quiz, no. 2" in words(giving_away)
    assert giving_away.count(f'"shared">{shelves.QUESTION[:-1]}<') == 2
    page = settled(shelf, "document", name=READ, row=8)
    assert page.count(f'"shared">{shelves.QUOTED}<') == 2 and "has no tokens" in page


def test_a_document_opens_whole_with_its_stored_tokens(built, shelf, monkeypatch):
    _, corpus, outcome = built
    tokenizer = load_tokenizer(outcome[corpus.tokenizer.step])
    monkeypatch.setattr(document, "TOKENS", 5000)
    for name, number, text in [(READ, 198, WEB[198]), ("data/crawl/tokenize", 104, CRAWL[104])]:
        pages = [shelf.html("document", name=name, row=number + 1, tokens=start) for start in range(0, 20_000, 5000)]
        ids = [int(each) for page in pages for each in re.findall(r'<span title="(\d+)"', page)]
        assert text in pages[0] and tokenizer.decode(ids[1:-1]) == text
    monkeypatch.setattr(document, "CHARACTERS", 1000)
    page = shelf.html("document", name=READ, row=199, q="lighthouse")
    assert marks_in(page) == ["Lighthouse"] and "Previous part" in page


def test_in_files_a_sources_folder_and_a_token_cache_are_searched_to_their_ends(shelf):
    folder = shelf.store.path_of(shelf.store.current(READ).url)
    assert numbers_in(settled(shelf, "files", path=folder, q="last lighthouse")) == [198]
    cache = next(shard.path for shard in reversed(shards_of(shelf, "data/web/tokenize")) if shard.bytes > 20_000)
    page = shelf.html("files", path=shelf.store.path_of(str(cache)), q="lighthouse keeper")
    assert "".join(marks_in(page)).strip() == "Lighthouse keeper"


def test_mistaken_addresses_are_explained(shelf):
    for view, query, message in [
        ("source", {"name": "nowhere"}, "no record of 'nowhere'"),
        ("source", {"name": "data/corpus/tokenizer"}, "stores no documents"),
        ("source", {"name": "composition", "source": "x"}, "It has: alike, crawl, late, web."),
        ("source", {"name": READ, "fate": "lost"}, "It has: kept, held_out"),
        ("source", {"name": READ, "sort": "colour"}, "no column 'colour'"),
        ("source", {"name": READ, "min_bytes": "1e3"}, "whole number"),
        ("source", {"name": READ, "q": "x" * 501}, "Shorten it to 500"),
        ("document", {"name": READ, "row": 201}, "the table has 200"),
    ]:
        assert message in shelf.text(view, 404, **query)


@dataclass(frozen=True)
class TokenizeConfig:
    pass


def write_own_stats(config, ctx):
    (ctx.output / "stats.json").write_text("{}")


def test_a_users_step_is_not_taken_for_its_namesake(site):
    run_steps([ExecutorStep("own/tokenize", write_own_stats, TokenizeConfig(), version="1")], prefix=site.store.prefix)
    assert "stores no documents" in site.text("source", 404, name="own/tokenize")


def test_what_remains_is_shown_when_steps_were_collected(copy):
    copy.store.current("data/web/sort").mark_gone(1)
    assert "Topic" not in words(page := settled(copy, name=READ)) and "Held out" in page
    copy.store.current(READ).mark_gone(1)
    assert count_in(settled(copy, name="data/web/curate", fate="kept")).startswith("197 documents")
    page = settled(copy, name="composition", q="ka")
    assert "data/web/read was collected" in page and "Not all could be searched" in page


def test_a_store_of_the_first_release_has_fates_and_cells(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "compatibility" / "format_1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    (runs,) = tmp_path.rglob("_runs")
    corpus = read_composition("toy/composition", prefix=runs.parent)
    cell = max(corpus["cells"], key=lambda cell: cell["documents"])
    with serving(runs.parent) as site:
        page = settled(site, name="toy/composition", topic=cell["topic"], quality=cell["quality"])
        assert count_in(page).startswith(f"{cell['documents']} of")
        removed = rows_in(settled(site, name="toy/composition", fate="removed"))
        assert removed and all(row.count('class="said"') == 2 for row in removed)


def test_data_shows_the_corpus_of_a_launch_that_ran_only_part_of_its_steps(tmp_path):
    def launch(texts, only):
        spec = shelves.DataSpec({"a": shelves.write_source(tmp_path, "a", texts)})
        corpus = shelves.prepare(spec, vocab_size=300, topics=1)
        steps = [
            composition("composition", corpus),
            mix("long/mix", corpus, "midtrain", tokens=640, context=32).plan.step,
            mix("mix", corpus, "pretrain", tokens=640, run_tokens=640, context=16).plan.step,
        ]
        run_steps(steps, prefix=str(tmp_path / "store"), backend="inline", run_only=only)

    with serving(tmp_path / "store") as site:
        launch(WEB[20:40], "composition")
        assert "of 20 read" in site.text("composition")
        assert 'href="composition?launch=' in site.html()
        launch(WEB[20:40], "mix")
        page = site.text("composition")
        assert "of 20 read" in page and "left out the count" in page and "Tokens held Pretraining Midtraining" in page
        launch(WEB[20:50], "data/a/read")
        page = site.text("composition")
        assert "not been counted" in page and "What has been read data/a" in page
        launch(WEB[20:50], "composition")
        page = site.text("composition")
        assert "of 30 read" in page and "Weights and epochs" not in page


def test_a_published_site_has_no_table_and_names_no_copy_as_kept(built, tmp_path):
    assert main(["publish", str(tmp_path), "--prefix", str(built[0] / "store"), "--samples"]) == 0
    assert not [*tmp_path.glob("source*"), *tmp_path.glob("document*")]
    pages = "".join(page.read_text() for page in tmp_path.glob("*.html"))
    assert "It repeats an earlier document of web" in pages
    assert not re.search('was kept|class="documents"|action="source"', pages)


@slow
def test_a_bucket_gives_the_same_table(built, shelf, gcs_prefix):
    disk, bucket = shelf.store, Store(gcs_prefix)
    names = disk.storage.files(disk.prefix)
    bucket.storage.map(
        lambda name: bucket.storage.write(f"{gcs_prefix}/{name}", disk.storage.read(f"{disk.prefix}/{name}")), names
    )
    with serving(gcs_prefix) as site:
        for query in ({"q": "last lighthouse"}, {"fate": "removed"}, {"topic": 1, "sort": "-quality"}):
            rows = rows_in(settled(site, name="composition", **query))
            assert rows and rows == rows_in(settled(shelf, name="composition", **query))
        assert 'class="tokens"' in site.html("document", name=READ, row=199)


def is_in_view(tab, locator):
    box, size = locator.bounding_box(), tab.viewport_size
    return 0 <= box["x"] <= size["width"] - box["width"] and 0 <= box["y"] <= size["height"] - box["height"]


@slow
def test_on_a_phone_a_match_is_in_view_and_a_token_gives_its_id(shelf, tab):
    from playwright.sync_api import expect

    tab.set_viewport_size({"width": 390, "height": 700})
    tab.goto(shelf.url("source", name=READ))
    tab.get_by_role("searchbox").fill("last lighthouse")
    tab.keyboard.press("Enter")
    expect(tab.locator("#count")).to_contain_text("1 of 200 documents")
    assert is_in_view(tab, tab.locator("mark")) and tab.evaluate("document.documentElement.scrollWidth") == 390
    tab.locator("mark").click()
    expect(tab.locator("mark.current")).to_be_in_viewport()

    tokens, readout = tab.locator(".tokens span"), tab.locator(".token-bar [role=status]")
    tokens.nth(3).click()
    expect(readout).to_contain_text(f"has the id {tokens.nth(3).get_attribute('title')}")
    tab.keyboard.press("ArrowRight")
    expect(readout).to_contain_text(f"has the id {tokens.nth(4).get_attribute('title')}")
    assert is_in_view(tab, readout)


@slow
def test_a_cell_opens_its_documents_and_next_walks_through_them(built, shelf, tab):
    from playwright.sync_api import expect

    cell = next(cell for cell in read_composition("composition", prefix=built[0] / "store")["cells"] if cell["tokens"])
    tab.goto(shelf.url("composition"))
    tab.locator(".heat td a").first.click()
    expect(tab.locator("#count")).to_contain_text(f"{cell['documents']} of 368 documents match")
    tab.get_by_label("Sort", exact=True).select_option("-length")
    expect(tab.locator("[aria-sort=descending]")).to_have_text("Length")
    expect(tab.locator("#documents[data-unfinished]")).to_have_count(0)
    second = tab.locator(".documents tbody th a").nth(1).get_attribute("href")
    tab.locator(".documents tbody th a").first.click()
    tab.get_by_role("link", name="Next →").click()
    expect(tab).to_have_url(re.compile(re.escape(second) + "$"))
    tab.goto(shelf.url("document", name=READ, row=12))
    expect(tab.locator(".reading")).to_contain_text(HOSTILE)
    assert tab.evaluate("window.hacked") is None
