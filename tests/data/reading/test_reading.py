import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc

import fsspec
import pytest
import zstandard

from marin import MarinError
from marin.data import read_stats
from marin.data.reading.installed_text import installed_documents
from tests.data.corpora import as_parquet, json_lines, prose, read_file, read_source, texts_of

TEXTS = [
    "plain",
    'quotes " and, commas; and\ttabs',
    "two\nlines\n\nand a gap",
    "separators \u2028 \u2029 \x85 \x0b \x0c, a mark \ufeff, a nul \x00 and a lone \r return",
    "漢字 and 🙂 and e\u0301",
    "  spaces around  ",
]
LINES = json_lines(TEXTS)
RECORDS = [{"id": i, "text": text} for i, text in enumerate(TEXTS)]
PACKERS = {"gz": gzip.compress, "zst": zstandard.compress, "bz2": bz2.compress, "xz": lzma.compress}


def as_csv(delimiter=",", header=("id", "text"), texts=TEXTS):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows([header, *enumerate(texts)])
    return buffer.getvalue()


SAVED = {
    "clean.jsonl": LINES,
    "named.json": LINES,
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "gaps.jsonl": "\n" + LINES.replace("\n", "\n \n").rstrip(),
    "wide.jsonl": LINES.encode("utf-16"),
    "big-endian.jsonl.gz": gzip.compress(("\ufeff" + LINES).encode("utf-16-be")),
    "escaped.ndjson": "\n".join(map(json.dumps, RECORDS)),
    "array.json": json.dumps(RECORDS),
    "indented.json": json.dumps(RECORDS, indent=2, ensure_ascii=False).encode("utf-16"),
    "objects.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "strings.json": json.dumps(TEXTS),
    "table.parquet": as_parquet(RECORDS, row_group_size=2),
    "table.csv": as_csv(),
    "excel.CSV": ("My corpus\r\n\r\n" + as_csv(";", ("Id", " Text ")) + ";\r\n").encode("utf-8-sig"),
    "table.tsv": as_csv("\t").encode("utf-16"),
    "frames.jsonl.zst": zstandard.compress(LINES.encode()[:30]) + zstandard.compress(LINES.encode()[30:]),
    **{f"PACKED.JSON.{ending.upper()}": pack(LINES.encode()) for ending, pack in PACKERS.items()},
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name):
    result = read_file(tmp_path, name, SAVED[name])
    assert texts_of(result) == TEXTS
    stats = read_stats(result)
    assert (stats["documents"], stats["bytes"]) == (len(TEXTS), len("".join(TEXTS).encode()))


def test_a_folder_of_text_has_a_document_for_each_file(tmp_path):
    (tmp_path / "books/old").mkdir(parents=True)
    (tmp_path / "books/a.txt").write_bytes("one\r\ntwo".encode("utf-16"))
    (tmp_path / "books/old/b.MD").write_bytes("three".encode("utf-8-sig"))
    (tmp_path / "books/blank.txt").write_text("\n")
    (tmp_path / "books/.DS_Store").write_bytes(b"\xff\x00")
    (tmp_path / "books/.ipynb_checkpoints").mkdir()
    (tmp_path / "books/.ipynb_checkpoints/a-checkpoint.txt").write_text("an older one")
    result = read_source(tmp_path, tmp_path / "books")
    assert texts_of(result) == ["one\ntwo", "three"]
    assert read_stats(result)["empty"] == 1


def test_any_fsspec_url_is_a_source(tmp_path):
    fsspec.filesystem("memory").pipe({f"/{tmp_path.name}/{i}.jsonl.gz": gzip.compress(LINES.encode()) for i in (1, 2)})
    assert texts_of(read_source(tmp_path, f"memory://{tmp_path.name}/*.jsonl.gz")) == TEXTS * 2


def large_files():
    """Their texts hold what a careless cut would take for the start of a record."""
    texts = [f'{text}\n"quoted",\n}}, {{"id": 1}}\n{text[:40]}' for text in prose(0, 60)] + TEXTS
    records, table = [{"id": i, "text": text} for i, text in enumerate(texts)], as_csv(texts=texts)
    return texts, {
        "a.jsonl": json_lines(texts),
        "a.jsonl.gz": gzip.compress(json_lines(texts).encode()),
        "wide.jsonl": json_lines(texts).encode("utf-16"),
        "a.parquet": as_parquet(records, row_group_size=7),
        "a.json": json.dumps(records),
        "wide.json.xz": lzma.compress(json.dumps(records, indent=1).encode("utf-16")),
        "objects.json": "\n".join(json.dumps(record, indent=1) for record in records),
        "a.csv": ('A 5" title\n' + table).encode("utf-8-sig"),
        "wide.csv.gz": gzip.compress(table.encode("utf-16")),
    }


LARGE_TEXTS, LARGE = large_files()


@pytest.mark.parametrize("name", LARGE)
def test_a_large_file_is_read_by_many_tasks_without_losing_a_document(tmp_path, name):
    result = read_file(tmp_path, name, LARGE[name], shard_megabytes=0.01)
    assert texts_of(result) == LARGE_TEXTS
    assert len({shard["part"] for shard in read_stats(result)["shards"]}) >= 4, "each part is a task of its own"
    assert all(part.startswith("shard") for part in result.parts)


@pytest.mark.parametrize("name", ["nested.json", "stray-quote.csv"])
def test_a_file_that_was_cut_in_the_wrong_places_is_read_again_whole_and_in_its_turn(tmp_path, name):
    content = {
        "nested.json": json.dumps([{"text": text, "replies": [{"text": "a"}, {"text": "b"}]} for text in LARGE_TEXTS]),
        "stray-quote.csv": as_csv(texts=LARGE_TEXTS).replace("\r\n0,", '\r\n5" disk,', 1),
    }
    (tmp_path / "corpus").mkdir()
    for file, text in {"a.jsonl": LINES, name: content[name], "z.jsonl": LINES}.items():
        (tmp_path / "corpus" / file).write_bytes(text.encode())
    result = read_source(tmp_path, tmp_path / "corpus", shard_megabytes=0.01)
    assert texts_of(result) == TEXTS + LARGE_TEXTS + TEXTS
    assert sorted(part.partition("-")[0] for part in result.parts) == ["shard", "shard", "whole"]


def test_one_large_archive_among_many_small_files_is_cut_too(tmp_path):
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus/a.jsonl.gz").write_bytes(LARGE["a.jsonl.gz"])
    for number in range(20):
        (tmp_path / f"corpus/note{number}.txt").write_text("note")
    assert len(read_source(tmp_path, tmp_path / "corpus", shard_megabytes=0.01).parts) >= 5


def test_joined_tables_may_repeat_their_header(tmp_path):
    table = as_csv(header=("Id", "Text")).encode("utf-8-sig")
    assert texts_of(read_file(tmp_path, "a.csv", table * 2)) == TEXTS * 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n', r"a\.jsonl, line 3: it is not valid JSON"),
        ("a.jsonl", '{"body": "a", "url": "b"}', r"line 1: it has no field 'text'. Its fields are: 'body', 'url'"),
        ("a.jsonl", '{"text": "a"}\n{"text": null}', "line 2: its 'text' is null"),
        ("a.jsonl", '{"text": "a"}\n"b"', "line 2: it is not an object"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "caf\xe9"}', "line 2: it holds bytes that are not UTF-8"),
        ("a.jsonl", '{"text": "a"}\n' + "[" * 200_000, "line 2: it is nested"),
        ("a.json", '[\n{"text": "a"},\n{"text": oops}\n]', "line 3: it is not valid JSON"),
        ("a.json", '[\n{"text": "a"},\n', "not closed"),
        ("a.csv", "id;body\n1;a\n", "Its fields are: 'id', 'body'"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c,d\n', "line 4: it has 3 fields"),
        ("a.csv", 'id,text\n1,a\n2,"b\n', "line 3: it is not valid CSV"),
        ("a.parquet", as_parquet([{"content": "a"}]), "Its fields are: 'content'"),
        ("a.parquet", as_parquet([{"text": "a"}, {"text": None}]), "row 2: its 'text' is null"),
        ("a.parquet", as_parquet(RECORDS)[:-20], "truncated"),
        ("a.jsonl", "\n", "the source is empty"),
        ("a.jsonl.gz", b"", "truncated"),
        ("a.jsonl.gz", "<html>Not found</html>", "not what its name says"),
        ("a.xlsx", "PK", "Cannot tell the format"),
        *((f"a.jsonl.{ending}", pack(LINES.encode())[:-5], "truncated") for ending, pack in PACKERS.items()),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_file_names_its_fault(tmp_path, name, content, message):
    with pytest.raises(MarinError, match=message):
        read_file(tmp_path, name, content)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", json_lines(prose(0, 80)) + "oops\n" + LINES),
        ("a.json", "[" + json_lines(prose(0, 80)).replace("\n", ",\n") + "oops]"),
        ("a.csv", as_csv(texts=prose(0, 79)) + "1,a,oops\n"),
    ],
    ids=["lines", "array", "table"],
)
def test_a_bad_record_deep_in_a_cut_file_has_its_true_line(tmp_path, name, content):
    with pytest.raises(MarinError, match=f"{name}, line 81:"):
        read_file(tmp_path, name, content, shard_megabytes=0.02)


def test_skipping_is_bounded_over_the_whole_source_and_counted(tmp_path):
    content = "".join(json_lines(prose(seed, 20)) + "oops\n" for seed in range(3))
    with pytest.raises(MarinError, match="3 records are bad, and `max_bad_records` allows 2"):
        read_file(tmp_path, "a.jsonl", content, shard_megabytes=0.01, max_bad_records=2)
    stats = read_stats(read_file(tmp_path, "a.jsonl", content, shard_megabytes=0.01, max_bad_records=3))
    assert (stats["documents"], stats["skipped"]) == (60, 3)
    assert [sample["place"] for sample in stats["skipped_samples"]] == ["line 21", "line 42", "line 63"]


@pytest.mark.parametrize(
    "value",
    [
        *("NaN", "-Infinity", "1e999", "-0", "-0.0", "0.1e-320", "9007199254740993.0", "9" * 40, "[" * 300 + "]" * 300),
        *(r'"\ud83d\ude42 \u0000 \/"', r'"\ude42"', '"a\tb"', '{"a": 1, "b": 2, "a": 3}'),
    ],
    ids=lambda value: value[:20],
)
def test_a_line_has_the_values_that_python_reads_in_it(tmp_path, value):
    line = f'{{"value": {value}, "text": "{"plain " * 20}"}}'
    result = read_file(tmp_path, "a.jsonl", line, transform=lambda record: ascii(record))
    assert texts_of(result) == [ascii(json.loads(line, strict=False))]


@pytest.mark.parametrize("form", ["%s", "[%s]"])
def test_half_a_surrogate_pair_becomes_a_replacement_character(tmp_path, form):
    content = form % r'{"text": "cut \ud83d\u0041 here"}'
    assert texts_of(read_file(tmp_path, "a.json", content)) == ["cut \ufffdA here"]


@pytest.mark.parametrize(
    ("name", "form"),
    [("a.jsonl", '{"text": "%s"}'), ("a.json", '[{"text": "%s"}]'), ("a.csv", "text\n%s"), ("a.txt", "%s")],
)
def test_an_oversized_document_is_refused_without_being_loaded(tmp_path, name, form):
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress((form % ("x" * 50_000_000)).encode(), 1))
    read_file(tmp_path, "imports.jsonl", LINES)
    tracemalloc.start()
    try:
        with pytest.raises(MarinError, match="larger than 1 MB"):
            read_source(tmp_path, tmp_path / f"{name}.gz", max_document_megabytes=1)
        assert tracemalloc.get_traced_memory()[1] < 15_000_000
    finally:
        tracemalloc.stop()


def test_the_installed_text_is_the_same_each_time_and_cut_into_short_documents():
    documents = list(installed_documents("docstrings", 50_000))
    assert documents == list(installed_documents("docstrings", 50_000))
    assert 50_000 <= sum(map(len, documents)) < 60_000
    assert len(documents) > 15
