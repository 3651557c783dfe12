import bz2
import gzip
import io
import json
import lzma
import os
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from data_browser.viewers import paging
from data_browser.viewers.paging import PageWindow
from data_browser.viewers.rows import view_file
from marin.executor.store.storage import to_path
from tests.browser.outputs import launch, stored, writing

ROWS = [{"id": number, "text": f"caf\u00e9 number {number}."} for number in range(60)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = "id,text\n" + "".join(f"{row['id']},{row['text']}\n" for row in ROWS)


def parquet(rows):
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), buffer, row_group_size=7)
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
    return [row["text"].before + row["text"].match + row["text"].after for _, row in page.items], page.next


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
