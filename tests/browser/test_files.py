import bz2
import gzip
import html
import io
import json
import lzma
import os
import random
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import zstandard

from data_browser.viewers import lines, paging, rows
from data_browser.viewers.paging import PageWindow
from data_browser.viewers.rows import view_file
from marin import ExecutorStep
from marin.data.reading.step import read
from marin.executor.store.storage import to_path
from tests.browser.outputs import launch, stored, writing
from tests.browser.serving import serving, words

ROWS = [{"id": number, "text": f"caf\u00e9 number {number}."} for number in range(60)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = "id,text\n" + "".join(f"{row['id']},{row['text']}\n" for row in ROWS)


def parquet(records):
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), buffer, row_group_size=7)
    return buffer.getvalue()


FORMS = {
    "a.jsonl": LINES,
    "windows.jsonl": LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
    "a.jsonl.gz": gzip.compress(LINES.encode(), mtime=0),
    "a.jsonl.zst": zstandard.compress(LINES.encode()),
    "a.ndjson.bz2": bz2.compress(LINES.encode()),
    "a.jsonl.xz": lzma.compress(LINES.encode()),
    "a.parquet": parquet(ROWS),
    "a.csv": CSV,
    "titled.csv": ("My table, first draft\n\n" + CSV).encode("cp1252"),
    "lines.json.gz": gzip.compress(LINES.encode(), mtime=0),
    "a.parquet.gzip": parquet(ROWS),
    "excel.csv": CSV.replace(",", ";").replace("\n", "\r\n").encode("utf-8-sig"),
    "a.tsv.gz": gzip.compress(CSV.replace(",", "\t").encode(), mtime=0),
}


def texts(file, **window):
    page = view_file(to_path(str(file)), PageWindow(**window))["page"]
    return [row.cells["text"].text for _, row in page.items], page.next


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_pages(name, tmp_path):
    file, data = tmp_path / name, FORMS[name]
    file.write_bytes(data.encode() if isinstance(data, str) else data)
    expected = [row["text"] for row in ROWS]
    assert texts(file) == (expected[:25], 25)
    assert texts(file, start=25) == (expected[25:50], 50)
    assert texts(file, start=50) == (expected[50:], None)
    assert texts(file, wanted="CAF\u00c9 number 5") == ([expected[5], *expected[50:]], None)
    assert texts(file, start=33, whole=True) == ([expected[33]], 34)


@pytest.mark.parametrize(("name", "guess"), [("a.csv", "cp1252"), ("a.jsonl", "utf-8")])
def test_a_doubtful_encoding_is_named_and_can_be_given(tmp_path, name, guess):
    content = "id,text\n1,туман\n" if name == "a.csv" else '{"text": "туман"}\n'
    (tmp_path / name).write_bytes(content.encode("cp1251"))
    assert view_file(to_path(str(tmp_path / name)), PageWindow())["encoding"] == guess
    assert texts(tmp_path / name, encoding="cp1251") == (["туман"], None)


def test_the_first_page_needs_only_the_start_of_a_file(tmp_path):
    lines = "".join(json.dumps({"text": f"{number} {'x' * 500}"}) + "\n" for number in range(10_000))
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines.encode(), 1)[:-2000])
    assert texts(tmp_path / "a.jsonl.gz")[1] == 25


def test_a_slow_search_stops_and_goes_on_without_a_gap(tmp_path, monkeypatch):
    monkeypatch.setattr(paging, "SEARCH_SECONDS", -1)
    (tmp_path / "a.jsonl").write_text(LINES)
    found, start, pages = [], 0, 0
    while start is not None:
        more, start = texts(tmp_path / "a.jsonl", start=start, wanted="7.")
        found, pages = found + more, pages + 1
    assert found == [row["text"] for row in ROWS[7::10]]
    assert pages == len(ROWS)


def test_a_long_value_is_cut_around_the_match_and_can_be_seen_whole(site):
    path = stored(site, "a.jsonl", json.dumps({"text": "first " + "x" * 5000 + " needle"}))
    assert "needle" not in site.text("files", path=path)
    assert re.search("\u2026x+ <mark>needle</mark>", site.html("files", path=path, q="needle"))
    assert re.search("first x{5000} needle", site.text("files", path=path, whole=1))


@pytest.mark.parametrize(
    ("name", "data", "shown"),
    [
        ("a.json", '{"a":[1]}', '1 { 2 "a": [ 3 1 4 ] 5 }'),
        ("a.json", "[" * 100_000, "not one JSON value"),
        ("a.jsonl", '{"a": 1}\n{oops\n{"a": "after"}\n', "Line 2: it is not valid JSON"),
        ("a.jsonl", '{"a": "\\ud800 lone"}', "? lone"),
        ("a.jsonl.gz", b"not gzip", "truncated, damaged or not what its name says"),
        ("a.parquet", b"not parquet", "truncated, damaged or not what its name says"),
        ("a.csv", "a,a,\n1,2,3,4\n", "a (1) a (2) (3) (4) 1 1 2 3 4"),
        ("a.csv", "step;loss;norm\n1;3,21;0,41\n2;3,11;0,40\n", "step loss norm 1 1 3,21 0,41"),
        ("a.tsv", "text\nFog, then rain\nSun, at last\n", "text 1 Fog, then rain 2 Sun, at last"),
        ("a.tsv", 'id\ttext\n1\t"Go\n2\tNow."\n', "Line 2: a quotation mark joins it"),
        ("a.jsonl", "[1, 2]\n[3]\n", "value 1 [1, 2] 2 [3]"),
        ("a.jsonl", '[{"a": 1}, {"a": 2}]\r[{"a": 3}]', 'value 1 [{"a": 1}, {"a": 2}] 2 [{"a": 3}]'),
        ("a.json", '{\n "a": 1\n}\n{\n "a": 2\n}', "Row a 1 1 2 2"),
        ("a.json.gz", gzip.compress(b'{"a": 1\n{"a": 2}\n', mtime=0), "Line 1: it is not valid JSON"),
        ("a.csv", "id,text\n1,fog\nid,text\n2,rain\n", "id text 1 1 fog 2 2 rain"),
        ("a.csv", "id,text\n1,fog\n2,rain,sun\n3,a\n", "2 2 rain sun Line 3: it has 3 fields and the header 2"),
        ("a.safetensors", b"\x08\0\0\0\0\0\0\0{", "cut short, or is no safetensors file"),
        ("a.txt", "x" * 2_000_000 + "\nsecond", "Show the whole line 2 second"),
        ("a.txt", b"", "It is empty."),
        ("a.bin", b"ab\x80\xff\0\1\2", "You can download it"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_odd_files_say_what_they_are(site, name, data, shown):
    assert shown in site.text("files", path=stored(site, name, data))


def test_each_side_keeps_its_own_place(site):
    launch(site, writing("out", {"a.jsonl": LINES, "b.csv": CSV}))
    page = site.html("files", path=site.path("out", "/a.jsonl"), right_path=site.path("out", "/b.csv"), start=50)
    (following,) = re.findall(r'href="([^"]*)">Next', page)
    assert "&amp;start=50" in following
    assert "right_start=25" in following


def test_folders_lead_from_the_top_to_a_file(site):
    path = stored(site, "a.txt", "hello")
    segments = path.split("/")
    for depth in range(len(segments)):
        assert f'href="files?path={"/".join(segments[: depth + 1])}"' in site.html(
            "files", path="/".join(segments[:depth])
        )
    os.remove(f"{site.store.prefix}/{path}")
    assert "There is no output at" in site.text("files", 404, path=path)


def marks(page):
    return [html.unescape(text) for text in re.findall("<mark>(.*?)</mark>", page, re.DOTALL)]


SAID = 'She said "ferry"\n  and left'
CHAT = {"id": 1, "messages": [{"role": "user", "content": SAID}]}
WIDE = {f"c{number}": "x" for number in range(100)} | {"last": SAID}
HIDING_PLACES = {
    "nested.jsonl": json.dumps(CHAT),
    "nested.json": json.dumps(CHAT),
    "nested.parquet": parquet([CHAT]),
    "bytes.parquet": parquet([{"text": SAID.encode()}]),
    "wide.jsonl": json.dumps(WIDE),
    "wide.parquet": parquet([WIDE]),
    "long.jsonl": json.dumps({"text": "x " * 1_000_000 + SAID}),
    "cell.csv": 'id,text\n1,"She said ""ferry""\n  and left"\n',
    "wrapped.txt": f"first\n{SAID}\nlast",
    "long.txt": "x " * 1_500_000 + SAID,
}


def test_a_search_sees_text_as_it_is_read_and_marks_it(site):
    launch(site, writing("out", HIDING_PLACES))
    for name in HIDING_PLACES:
        for whole in (0, 1):
            query = {"path": site.path("out", f"/{name}"), "q": 'SAID "ferry" and left'}
            assert marks(site.html("files", **query, whole=whole or "")) == [SAID[4:]], name


def test_each_match_of_a_long_value_is_marked_or_counted(site):
    path = stored(site, "a.jsonl", json.dumps({"a": "fog", "b": "rain", "text": ("x" * 900 + " Fog ") * 12}))
    page = site.html("files", path=path, q="fog")
    assert marks(page) == ["fog", *["Fog"] * 10]
    assert "and 2 more" in words(page)
    assert len(marks(site.html("files", path=path, q="fog", whole=1))) == 13
    assert "Nothing matches." in site.text("files", path=path, q="fog rain")  # they are two cells


@pytest.mark.parametrize("seconds", [-1, 60])
def test_a_search_of_text_finds_each_match_once_wherever_its_blocks_end(monkeypatch, seconds):
    for module, name, value in [(lines, "CHUNK_BYTES", 97), (lines, "_LONGEST_MATCH", 12), (lines, "LINES", 7)]:
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(paging, "SEARCH_SECONDS", seconds)
    rng = random.Random(0)
    text = "".join(rng.choice(["fog", "bank", "x", "sun"]) + rng.choice(" \n ") for _ in range(2000))
    found, start = 0, 0
    while start is not None:
        page = lines.view_text(io.StringIO(text), PageWindow(start, "fog bank"))["page"]
        found += sum(piece.mark == "match" for _, line in page.items for piece in line.pieces)
        assert all(line.text.split("\n")[0] in text.split("\n")[number] for number, line in page.items)
        start = page.next
    assert found == len(re.findall(r"fog\sbank", text)) > 100


def test_a_search_that_has_not_seen_everything_never_says_nothing(site, monkeypatch):
    path = stored(site, "a.jsonl", LINES + json.dumps({"text": "x" * 200}))
    assert "Nothing matches." in site.text("files", path=path, q="ferry")
    monkeypatch.setattr(rows, "RECORD_BYTES", 100)
    too_large = site.text("files", path=path, q="ferry")
    assert "It was not searched" in too_large
    monkeypatch.setattr(paging, "SEARCH_SECONDS", -1)
    unfinished = site.text("files", path=path, q="ferry")
    assert "The search is not finished: it has come as far as row 1." in unfinished
    folder = site.text("files", path=site.path("out"), q="caf")
    assert "What its files hold was not searched" in folder
    assert [page for page in (too_large, unfinished, folder) if "nothing" in page.lower()] == []


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_text_that_looks_like_another_type_is_quoted(site, name):
    records = [{"a": None, "b": 1, "c": True}, {"a": "null", "b": 2, "c": False}, {"a": "7", "b": 3, "c": None}]
    data = parquet(records) if name == "a.parquet" else "\n".join(map(json.dumps, records))
    page = site.html("files", path=stored(site, name, data))
    cells = [re.sub("<[^>]*>", "", cell) for cell in re.findall("<td.*?</td>", page)]
    assert cells == ["null", "1", "true", '"null"', "2", "false", '"7"', "3", "null"]


def test_a_table_can_be_read_as_the_text_that_it_is(site):
    path = stored(site, "a.csv", "step;loss\n1;3,21\n")
    assert "semicolons, header in line 1" in site.text("files", path=path)
    assert "1 step;loss 2 1;3,21" in site.text("files", path=path, plain=1)


ODD_NAMES = [
    "std::vector.txt",
    "take#2",
    "a?generation=1",
    "%41 + 100%&.txt",
    "[x]*.txt",
    "two\nlines",
    "a\\b",
    "ends ",
]


def write_odd_names(names, ctx):
    for name in names:
        (ctx.output / name).write_text(f"within {name!a}")
    arrays = {"embed.weight": np.zeros((3, 4), np.float16), "step": np.array(1, np.int64)}
    (ctx.output / "model.safetensors").write_bytes(safetensors.numpy.save(arrays))


@pytest.mark.parametrize("place", ["disk", pytest.param("bucket", marks=pytest.mark.slow)])
def test_files_with_odd_names_open_from_their_links(place, tmp_path, request):
    with serving(tmp_path / "store" if place == "disk" else request.getfixturevalue("gcs_prefix")) as site:
        names = ODD_NAMES + [os.fsdecode(b"caf\xe9.txt")] * (place == "disk")
        step = ExecutorStep("out", write_odd_names, names)
        launch(site, step, read("read", step.output / "std::vector.txt"))
        assert site.store.current("read").result
        for listing in site.html("step", name="out"), site.html("files", path=site.path("out")):
            links = map(html.unescape, re.findall(r'<th scope="row"><a href="files(\?[^"]*)"', listing))
            pages = [(site.request(f"/files{link}")[2], site.request(f"/raw{link}")[2]) for link in links]
            for text in (f"within {name!a}" for name in names):
                assert [raw for page, raw in pages if text in words(page)] == [text]
        arrays = site.text("files", path=site.path("out", "/model.safetensors"))
        assert "2 arrays, 32 B" in arrays
        assert "embed.weight 3 \u00d7 4 F16 12 24 B" in arrays
