"""Sources and weights that a user's step writes, and transforms."""

import csv
import functools
import gzip
import json
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from marin import ExecutorStep, MarinError, run_steps
from marin.data import DataSpec, Source, load_data_file, mix, prepare, read, read_mixture, read_stats
from marin.executor import Store
from marin.executor.upkeep.lineage import upstream
from tests.data.corpora import build, json_lines, prose, read_source, texts_of, write_source

RECORDS = [{"Q": f"{n} + {n}?", "a": str(2 * n), "score": n / 10} for n in range(1, 301)]
WORDED = [f"{n} + {n}? {2 * n}" for n in range(1, 301) if n % 5]


def write_files(files, ctx):
    """A name such as `part:file` goes into a part."""
    for name, content in files.items():
        part, _, file = name.rpartition(":")
        if part:
            with ctx.part(part) as folder:
                (folder / file).write_bytes(content)
        else:
            (ctx.output / file).write_bytes(content)


def writing(files):
    contents = {name: content.encode() if isinstance(content, str) else content for name, content in files.items()}
    return ExecutorStep("mine", write_files, contents, version="1")


def read_from(folder, origin):
    result = read("data/source/read", origin).output
    return build(folder, result)(result)


def to_text(record):
    return None if record["a"].endswith("0") else f"{record['Q']} {record['a']}"


def test_a_source_may_be_a_steps_output_a_part_a_file_or_a_pattern(tmp_path):
    lines = {"a.jsonl.gz": gzip.compress(json_lines(["a"]).encode()), "one:x.jsonl": json_lines(["c"])}
    step = writing(lines | {"b.csv": "text,n\nb,1\n", "two:x.txt": "d"})
    cases = {step.output: "abcd", step.part("two"): "d", step.output / "b.csv": "b", step.output / "*.jsonl*": "ac"}
    for given, expected in cases.items():
        assert texts_of(read_from(tmp_path, Source(given))) == list(expected)
    assert [row["name"] for row in upstream(Store(tmp_path / "store"), "data/source/read")] == ["mine"]
    assert DataSpec({"web": step.output}, eval={"mine": step.output}).eval["mine"] == Source(step.output)


def test_marins_own_documents_are_a_source_with_their_scores(tmp_path):
    (tmp_path / "qa.json").write_text(json.dumps(RECORDS))
    first = read("first", Source(tmp_path / "qa.json", text_field="a", score_field="score"), shard_megabytes=0.002)
    again = Source(first.output, transform=lambda record: record["text"] if record["score"] > 29 else None)
    assert texts_of(read_from(tmp_path, again)) == [str(2 * n) for n in range(291, 301)]


@pytest.mark.parametrize(
    ("files", "inside", "message"),
    [
        ({}, "", "mine is a source, but wrote no file"),
        ({"a.jsonl": "{}"}, "*.csv", r"No file of mine matches \*.csv. Its files are: a.jsonl"),
        ({"a.jsonl": "{}"}, "b.jsonl", "needs mine/b.jsonl, which that step did not write"),
    ],
)
def test_a_step_that_wrote_no_such_files_is_named(tmp_path, files, inside, message):
    with pytest.raises(MarinError, match=message):
        read_from(tmp_path, Source(writing(files).output / inside))


@pytest.mark.parametrize("name", ["qa.jsonl", "qa.json", "qa.csv", "qa.tsv", "qa.parquet"])
def test_a_transform_gets_whole_records_of_any_format_however_they_are_sharded(tmp_path, name):
    file = tmp_path / name
    if name.endswith("parquet"):
        pq.write_table(pa.Table.from_pylist(RECORDS), file, row_group_size=50)
    elif name.endswith("sv"):
        with file.open("w", newline="") as stream:
            writer = csv.DictWriter(stream, RECORDS[0], delimiter="\t" if "tsv" in name else ",")
            writer.writeheader()
            writer.writerows(RECORDS)
    else:
        file.write_text("\n".join(map(json.dumps, RECORDS)) if name.endswith("l") else json.dumps(RECORDS, indent=1))
    for megabytes in (32, 0.002):
        result = read_source(tmp_path, file, megabytes, transform=to_text, score_field="score")
        assert texts_of(result) == WORDED
        assert read_stats(result)["dropped"] == 60
    assert len(result.parts) > 1


def test_a_transform_may_give_a_record_with_its_own_score_and_sees_the_files_own_headings(tmp_path):
    (tmp_path / "a.csv").write_text("sep=;\nText;n\nabc;1\n")
    settings = dict(transform=lambda record: {"text": record["Text"].upper(), "size": 3}, score_field="size")
    (shard,) = read_source(tmp_path, tmp_path / "a.csv", **settings).parts.values()
    (row,) = pq.read_table(shard / "documents-00000.parquet").to_pylist()
    assert (row["text"], row["score"]) == ("ABC", 3)


def test_a_transform_counts_in_the_key_as_any_code_does(tmp_path):
    def ran(transform):
        step = read("notes", write_source(tmp_path, "notes", ["a b"], transform=transform))
        return run_steps([step], prefix=tmp_path / "store").ran

    def first(count, record):
        return record["text"][:count]

    transforms = [None, functools.partial(first, 1), functools.partial(first, 2), lambda record: record["text"] * 2]
    assert all(map(ran, transforms))
    assert not any(map(ran, transforms))


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda record: record["b"], r"raised KeyError: 'b' \(.*test_own_steps.py, line \d+\).*fields are \['text'\]"),
        (lambda record: sys.exit(0), "raised SystemExit"),
        (lambda: "", "raised TypeError"),
        (lambda record: False, "returned False. Return one document"),
        (lambda record: ["a", "b"], r"returned \['a', 'b'\]"),
        (lambda record: {"body": "a"}, "returned {'body': 'a'}"),
        (lambda record: (each for each in "ab"), "returned <generator"),
    ],
)
def test_a_transforms_fault_names_the_record_and_is_never_skipped(tmp_path, transform, message):
    with pytest.raises(MarinError, match=f"notes.jsonl, line 1: the transform <lambda> {message}"):
        read_from(tmp_path, write_source(tmp_path, "notes", ["a", "b"], transform=transform, max_bad_records=9))


def test_a_transform_that_leaves_nothing_is_refused(tmp_path):
    with pytest.raises(MarinError, match="left out every document"):
        read_from(tmp_path, write_source(tmp_path, "notes", ["a"], transform=lambda record: None))


def test_what_cannot_be_a_source_is_refused_while_it_is_declared(tmp_path):
    (tmp_path / "data.yaml").write_text("sources: {web: {url: a.jsonl, transform: to_text}}")
    step = writing({})
    for declare, message in [
        (lambda: Source(step), "pass `step.output`"),
        (lambda: DataSpec({"web": step}), "pass `step.output`"),
        (lambda: DataSpec({"web": "a.jsonl"}, mixture={"pretrain": step}), "pass `step.output`"),
        (lambda: Source(step.output, pin="1"), "Remove `pin`"),
        (lambda: load_data_file(tmp_path / "data.yaml"), "Give it in Python"),
    ]:
        with pytest.raises(MarinError, match=message):
            declare()


@pytest.fixture(scope="module")
def mixing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    sources = {name: write_source(folder, name, prose(name, 30)) for name in ("web", "code")}

    def planned(weights):
        corpus = prepare(DataSpec(sources, mixture={"pretrain": weights}), vocab_size=300, topics=2)
        step = mix("mix", corpus, tokens=3200, context=32).step
        return build(folder, step.output)(step.output)

    return planned


def test_weights_that_a_step_writes_give_the_plan_of_the_same_weights_typed_in(mixing):
    weights = {"web": 3, "code quality=1-4": 1, "code quality=5": 0}
    step = writing({"weights.json": json.dumps(weights).encode("utf-16"), "notes.txt": ""})
    assert mixing(step.output).digest == mixing(step.output / "weights.json").digest == mixing(weights).digest
    assert [row["share"] for row in read_mixture(mixing(step.output))["sources"]] == [0.25, 0.75]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.json": '{"news": 1}'}, "In the weights of mine: The mixture names 'news'"),
        ({"a.json": '{"topic=3": 1}'}, "topic runs from 1 to 2"),
        ({"a.json": '{"web": NaN}'}, "is nan"),
        ({"a.json": '{"web": 1, "code": 1e-9}'}, "Raise it to"),
        ({"a.json": "[1]"}, "it holds no object"),
        ({"a.json": "web: 1"}, "Cannot read the weights of mine"),
        ({"a.json": "{}", "b.json": "{}"}, "has 2 files and no weights.json"),
    ],
)
def test_weights_that_a_step_writes_are_checked_as_others_are(mixing, files, message):
    with pytest.raises(MarinError, match=message):
        mixing(writing(files).output)
