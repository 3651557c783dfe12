"""A file's compression, format and encoding come from its bytes, and a folder gives only its data."""

import bz2
import gzip
import io
import json
import lzma
import random

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from fsspec.implementations.memory import MemoryFile
from upath import UPath

from marin import MarinError, run_steps
from marin.basics.text import HEAD_BYTES, SPREADSHEET, encoding_of
from marin.data import Source, Task, load_data_file, read, read_stats
from marin.data.reading.formats import Request, informed, open_parquet, parquet_batches, records_in
from marin.data.reading.names import data_files
from marin.data.reading.step import read_files
from marin.data.reading.streams import open_content
from marin.data.tasks.step import read_items, read_task
from tests.data.corpora import as_parquet, build, json_lines, logs_in, prose, read_file, read_source, texts_of

TEXT = "Fog came in, and the café shut."
FORMS = {
    "jsonl": json_lines([TEXT]).encode(),
    "json": json.dumps([{"text": TEXT, "score": float("nan")}], indent=1).encode(),
    "csv": f'id,text\n1,"{TEXT}"\n'.encode(),
    "txt": TEXT.encode(),
    "parquet": as_parquet([{"text": TEXT}], compression="gzip"),
}
CARD = "---\nlicense: mit\n---\n# A card\n"
SENTENCES = [
    "The ferry left before the fog came in.",
    "Größere Fähren verließen den Hafen.",
    "Привет, как дела у команды",  # noqa: RUF001
    "Το πλοίο έφυγε από το λιμάνι",  # noqa: RUF001
    "غادرت العبارة الميناء",
    "कोहरा आने से पहले नाव निकल गई",
    "เรือข้ามฟากออกจากท่าก่อนที่หมอกจะลง",
    "渡船在起雾之前离开了港口。",
    "霧が出る前にフェリーは港を出た。",
    "See you 🙂",
    "ok",
]


def long_window(content):
    settings = zstandard.ZstdCompressionParameters(compression_level=1, window_log=31, write_content_size=False)
    packer = zstandard.ZstdCompressor(compression_params=settings).compressobj()
    packed = packer.compress(content) + packer.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK) + packer.flush()
    assert zstandard.get_frame_parameters(packed).window_size == 1 << 31
    return packed


PACKERS = {
    "plain": bytes,
    "gzip": gzip.compress,
    "twice": lambda content: gzip.compress(gzip.compress(content)),
    "bzip2": lambda content: bz2.compress(content[:5]) + bz2.compress(content[5:]),
    "xz": lzma.compress,
    "zstd": long_window,
    "pzstd": lambda content: b"\x50\x2a\x4d\x18\x04\0\0\0\0\0\0\0" + zstandard.compress(content),
}


def texts_in(file, content=None, encoding=None):
    """Reads as a task does, without the cost of a step."""
    if content is not None:
        file.write_bytes(content)
    with open_content(UPath(file), "it", None, encoding) as opened:
        records = records_in(opened, informed(Request(("text",), 10**7, encoding), opened, str(file)))
        return [record["text"] if isinstance(record, dict) else record.problem for _, record in records]


@pytest.mark.parametrize("packer", PACKERS)
@pytest.mark.parametrize("form", FORMS)
def test_every_format_reads_in_every_compression_under_any_of_their_endings(tmp_path, form, packer):
    packed = PACKERS[packer](FORMS[form])
    names = [f"a.{form}{ending}" for ending in ("", ".gz", ".gzip", ".zst", ".bz2", ".xz")]
    if form in ("jsonl", "json", "parquet"):
        names += ["RC_2020-01.zst", "part-00000", "a.parquet", "a.csv", "a.jsonl"]
    for name in names:
        assert texts_in(tmp_path / name, packed) == [TEXT], name


@pytest.mark.parametrize(
    "text",
    [
        "PAR1 is how Parquet starts.",
        "BZh9 is how bzip2 does.",
        '{"text": "stays whole"}',
        "\x1b[31mred\x1b[0m",
        "%PDF-1.4",
    ],
)
def test_a_text_file_is_not_taken_for_what_it_talks_about(tmp_path, text):
    assert texts_in(tmp_path / "a.txt", text.encode()) == [text]


@pytest.mark.parametrize(
    ("name", "form", "packer", "parts"),
    [
        ("a.parquet.gzip", "parquet", "plain", 4),
        ("a.parquet.gz", "parquet", "gzip", 1),
        ("part-0", "parquet", "plain", 4),
        ("a.parquet", "jsonl", "plain", 1),
        ("a.jsonl", "jsonl", "zstd", 4),
        ("a.jsonl.gz", "jsonl", "plain", 4),
    ],
)
def test_a_large_file_under_a_misleading_name_loses_nothing(tmp_path, name, form, packer, parts):
    texts = prose(0, 70)
    rows = as_parquet([{"text": text} for text in texts], row_group_size=5, compression="none")
    content = PACKERS[packer](rows if form == "parquet" else json_lines(texts).encode())
    result = read_file(tmp_path, name, content, shard_megabytes=0.01)
    assert texts_of(result) == texts
    assert len({shard["part"] for shard in read_stats(result)["shards"]}) >= parts


@pytest.mark.parametrize("pack", [bz2.compress, lzma.compress, gzip.compress, zstandard.compress])
def test_damage_at_the_start_of_a_later_stream_is_not_the_end_of_the_file(tmp_path, pack):
    stream = pack(FORMS["jsonl"])
    for rest in (b"?" + random.Random(0).randbytes(200_000), b"?" + stream[1:], stream[:-5]):
        with pytest.raises(MarinError, match="damaged"):
            texts_in(tmp_path / "a.jsonl.gz", stream + rest)


@pytest.mark.parametrize("padding", [4, 200_000])
def test_the_padding_between_streams_of_xz_is_not_the_end_of_the_file(tmp_path, padding):
    stream = lzma.compress(FORMS["jsonl"] * 40_000, preset=0) + bytes(padding)
    assert texts_in(tmp_path / "a.jsonl.xz", stream * 2) == [TEXT] * 80_000


@pytest.mark.parametrize("preset", range(7))
def test_the_older_lzma_format_is_known_at_any_level(tmp_path, preset):
    packed = lzma.compress(FORMS["jsonl"], lzma.FORMAT_ALONE, preset=preset)
    assert texts_in(tmp_path / "a.jsonl.xz", packed) == [TEXT]


def test_a_pointer_of_git_lfs_is_named(tmp_path):
    with pytest.raises(MarinError, match="git lfs pull"):
        texts_in(tmp_path / "a.parquet", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")


@pytest.mark.parametrize("fault", [OSError("reset"), EOFError("closed"), TimeoutError()])
@pytest.mark.parametrize("content", [FORMS["parquet"], gzip.compress(FORMS["jsonl"]), long_window(FORMS["jsonl"])])
def test_a_fault_of_the_network_is_not_called_damage(tmp_path, monkeypatch, content, fault):
    fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/a", content)

    def read_only_the_start(file, size=-1):
        if file.tell() or size > 10:
            raise fault
        return io.BytesIO.read(file, size)

    monkeypatch.setattr(MemoryFile, "read", read_only_the_start, raising=False)
    with pytest.raises(type(fault)) as raised:
        texts_in(f"memory://{tmp_path.name}/a")
    assert raised.value is fault


@pytest.mark.parametrize(
    "options",
    [
        {"store_schema": False},
        {"store_schema": True},
        {"store_schema": False, "use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"},
    ],
    ids=["dictionary", "categorical", "delta"],
)
def test_a_parquet_batch_is_bounded_by_what_it_decodes_to(tmp_path, options):
    column = pa.DictionaryArray.from_arrays(pa.array([0] * 200 + [1] * 200), pa.array(["short", "a " * 100_000]))
    pq.write_table(pa.table({"text": column}), tmp_path / "a.parquet", **options)
    with open_content(UPath(tmp_path / "a.parquet"), "it") as content:
        batches = [batch.to_pydict()["text"] for batch in parquet_batches(open_parquet(content), 0, ["text"])]
    assert sum(map(len, batches)) == 400
    assert max(sum(map(len, texts)) for texts in batches) < 7_000_000
    assert options["store_schema"] or len(batches) < 30, "short rows come many at a time"


def test_a_categorical_column_does_not_lift_the_bound_of_the_text_beside_it(tmp_path):
    columns = {"language": pa.array(["en"] * 201).dictionary_encode(), "text": ["short"] + ["a " * 100_000] * 200}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    with open_content(UPath(tmp_path / "a.parquet"), "it") as content:
        batches = parquet_batches(open_parquet(content), 0, list(columns))
        assert max(batch["text"].get_total_buffer_size() for batch in batches) < 7_000_000


def test_a_nested_field_of_parquet_is_read_without_its_siblings(tmp_path):
    content = as_parquet([{"page": {"body": TEXT, "html": "<p>"}, "score": 1}])
    assert texts_of(read_file(tmp_path, "a.parquet", content, text_field="page.body", score_field="score")) == [TEXT]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-le", "utf-16-be", "utf-32-be"])
def test_unicode_reads_in_any_script_or_is_refused_with_the_setting(tmp_path, encoding):
    for text in SENTENCES:
        assert texts_in(tmp_path / "a.jsonl", json_lines([text] * 3).encode(encoding)) == [text] * 3
        (got,) = texts_in(tmp_path / "a.txt", text.encode(encoding))
        assert got == text or (encoding.startswith("utf-16-") and "`encoding`" in got)
        assert texts_in(tmp_path / "a.txt", encoding=encoding.removesuffix("-sig")) == [text]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "text",
    [
        "1เรือข้ามฟากออกจากท่าก่อนที่หมอกจะลง ไม่มีใครอยู่บนเรือ",
        "1បានចាកចេញពីកំពង់ផែមុនពេលអ័ព្ទចុះ។ គ្មាននរណានៅទេ។",
        "ကူးတို့သည် မြူမကျမီ ဆိပ်ကမ်းမှ ထွက်သွားသည်။",
        "1प्रधानमंत्री ने कहा कि कोहरा आने से पहले नाव निकल गई",
        "一艘渡船在起雾之前离开了港口。\n最后一个人也没有留下。\n",
    ],
)
def test_unmarked_utf_16_gets_its_byte_order_when_its_first_word_is_long(tmp_path, text, encoding):
    assert texts_in(tmp_path / "a.txt", text.encode(encoding)) == [text]


def test_a_table_that_starts_in_ascii_is_not_taken_for_windows_1252():
    assert encoding_of(b"id,text\n1,abc def\n" * 50, SPREADSHEET) == "utf-8"


@pytest.mark.parametrize(("encoding", "index"), [("cp1252", 1), ("cp1251", 2), ("gbk", 7), ("shift-jis", 8)])
def test_another_encoding_is_never_guessed(tmp_path, encoding, index):
    text = SENTENCES[index]
    for name, content in {"a.txt": text, "a.csv": f"id;text\n1;{text}\n", "b.csv": f"id;text\n12;{text}\n"}.items():
        assert encoding_of(content.encode(encoding)[:HEAD_BYTES]) == "utf-8"
        assert "`encoding`" in texts_in(tmp_path / name, content.encode(encoding))[0]
        assert texts_in(tmp_path / name, encoding=encoding) == [text]


def test_the_encoding_setting_reaches_a_file_that_is_cut_and_a_task(tmp_path):
    texts = [f"{SENTENCES[2]} {text}" for text in prose(0, 40)]
    content = json_lines(texts).encode("cp1251")
    assert texts_of(read_file(tmp_path, "a.jsonl", content, encoding="Windows-1251", shard_megabytes=0.01)) == texts
    assert "a.jsonl is json, cp1251." in logs_in(tmp_path)

    item = {"question": "Что плавает?", "choices": ["пробка", "железо"], "answer": 0}
    (tmp_path / "quiz.jsonl").write_bytes(json.dumps(item, ensure_ascii=False).encode("cp1251"))
    items = read_task("quiz", Task(tmp_path / "quiz.jsonl", encoding="cp1251")).output
    assert read_items(build(tmp_path, items)(items))[0].choices == ("пробка", "железо")


def test_utf_16_without_a_mark_needs_its_byte_order(tmp_path):
    with pytest.raises(MarinError, match="utf-16-le or utf-16-be"):
        texts_in(tmp_path / "a.txt", TEXT.encode("utf-16-be"), encoding="utf-16")


def save_all(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return [UPath(folder / name) for name in sorted(files)]


@pytest.mark.parametrize(
    ("data", "others", "file_format"),
    [
        (["data/a.parquet"], ["README.md", "LICENSE", "dataset_infos.json", "set.py", "img/a.png"], None),
        (["a.jsonl", "notes.md"], ["readme.txt", "README_zh.md", "sub/README.md", "CITATION.cff"], None),
        (["part-0"], ["README.md"], "json"),
        (["data/a.txt", "data/README.md"], ["README.md", "LICENSE"], None),
        (["README.md"], [], None),
        (["docs/README.md", "docs/a.md", "docs/LICENSE.txt"], [], None),
        (["src/README.md", "src/a.py", "src/a.json"], [], "text"),
    ],
)
def test_a_folder_gives_its_data_and_not_its_card(tmp_path, data, others, file_format):
    files = save_all(tmp_path, {name: CARD if name == "README.md" else "# Words" for name in data + others})
    kept, left_out = data_files(files, file_format)
    assert (kept, left_out) == tuple([UPath(tmp_path / name) for name in sorted(names)] for names in (data, others))


def test_a_card_is_logged_as_left_out_and_editing_it_reads_nothing_again(tmp_path):
    item = json.dumps({"question": "What floats?", "choices": ["cork", "iron"], "answer": 0})
    files = {"set/README.md": CARD, "set/a.jsonl": json_lines([TEXT]), "quiz/README.md": "#", "quiz/test.jsonl": item}
    save_all(tmp_path, files | {"data.yaml": "sources: {web: set}\neval: {quiz: quiz}"})
    assert isinstance(load_data_file(tmp_path / "data.yaml").eval["quiz"], Task)
    assert texts_of(read_source(tmp_path, tmp_path / "set")) == [TEXT]
    assert "Left out as no data: README.md" in logs_in(tmp_path)
    (tmp_path / "set/README.md").write_text("Another card")
    assert run_steps([read("data/source/read", tmp_path / "set")], prefix=tmp_path / "store").ran == []


def test_only_a_stored_read_that_a_fix_could_change_is_pointed_out(tmp_path, monkeypatch, capsys):
    files = {"hub/README.md": CARD, "hub/a.jsonl": json_lines([TEXT]), "a.tsv": "text\nfog", "b.jsonl": '{"text": "b"}'}
    save_all(tmp_path, files)
    steps = [
        read(name, Source(tmp_path / url)) for name, url in dict(hub="hub", table="a.tsv", plain="b.jsonl").items()
    ]
    with monkeypatch.context() as earlier_release:
        earlier_release.delattr(read_files, "__corrections__")
        earlier_release.delattr(read_files, "__name_rule__")
        run_steps(steps, prefix=tmp_path / "store")
    capsys.readouterr()
    assert run_steps(steps, prefix=tmp_path / "store").ran == []
    assert "--rerun '^(hub|table)$'" in "".join(capsys.readouterr())
