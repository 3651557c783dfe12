"""Corpora in CSV and TSV: which row is the header, what the delimiter is, and where a row ends."""

import csv
import io
import random

import pytest
from upath import UPath

from marin import MarinError
from marin.data import read_stats
from marin.data.reading.formats import Request, informed, records_in
from marin.data.reading.streams import open_content
from marin.data.stored.documents import read_batches
from marin.data.stored.shards import list_shards
from tests.data.corpora import logs_in, prose, read_file, texts_of

SPEECH = ['"Leave the boat, said the pilot.', "The crew went ashore.", 'Nobody stayed."', "A last line."]


def texts_in(folder, name, content, **settings):
    """Each row's text, or its fault. It reads as a task does, without the cost of a step."""
    (folder / name).write_bytes(content.encode())
    with open_content(UPath(folder / name), name) as opened:
        records = records_in(opened, informed(Request(("text",), 10**6, **settings), opened, name))
        return [record["text"] if isinstance(record, dict) else f"{line}: {record.problem}" for line, record in records]


def unquoted(texts, delimiter="\t"):
    return f"id{delimiter}text\n" + "".join(f"{number}{delimiter}{text}\n" for number, text in enumerate(texts))


@pytest.mark.parametrize(
    ("name", "content", "fields"),
    [
        ("a.csv", "id,type,body\n1,text,Fog\n2,html,Rain\n", "'id', 'type', 'body'"),
        ("a.csv", "type,body\nhtml,Fog\n\ntext,Rain\npdf,Sun\n", "'type', 'body'"),
        ("a.csv", ",type,body\nx,Text,Fog\ny,html,Rain\n", "'', 'type', 'body'"),
        ("a.csv", "A title\n\nkind;body\ntext;Fog\nhtml;Rain\n", "'kind', 'body'"),
        ("a.csv", "id;body\nx;see,text,here\ny;a,b,c\n", "'id', 'body'"),
        ("a.csv", 'id,body\nx,"a\nid,text,url\nb,c,d"\n', "'id', 'body'"),
        ("a.csv", "word\napple\ntext\npear\n", "'word'"),
        ("a.tsv", "body\nsee, text, here\nand more\n", "'body'"),
        ("a.tsv", "type\tbody\n1\ttext\tFog\n2\thtml\tRain\n", "'type', 'body'"),
    ],
)
def test_a_data_row_never_becomes_the_header(tmp_path, name, content, fields):
    (folder := tmp_path / name).write_text(content)
    with open_content(UPath(folder), name) as opened:
        _, first = next(records_in(opened, informed(Request(("text",), 10**6), opened, name)))
    assert f"no field 'text'. Its fields are: {fields} (" in first.problem


@pytest.mark.parametrize("content", ["1,text,Fog\n2,html,Rain\n", "text,Fog came.\nhtml,Rain fell.\ntext,Sun shone.\n"])
def test_a_table_without_a_header_is_refused(tmp_path, content):
    with pytest.raises(MarinError, match="line 1: it looks like a row of data"):
        texts_in(tmp_path, "a.csv", content)


@pytest.mark.parametrize(
    "above",
    [
        "My corpus\n",
        "Corpus, second draft\n",
        "Corpus,\n,\n",
        "Exported,2026-01-01\n",
        "# a,b,c\n",
        "sep=,\n",
        "By:,me\n",
    ],
)
def test_titles_above_the_header_are_passed_over(tmp_path, above):
    assert texts_in(tmp_path, "a.csv", above + "id,text\n1,Fog\n2,Rain\n") == ["Fog", "Rain"]


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.tsv", "text\nFog, then rain; sun\nCalm,\n", ["Fog, then rain; sun", "Calm,"]),
        ("a.csv", 'text\nFog, then rain\n"Wind; sun"\nCalm,\n', ["Fog, then rain", "Wind; sun", "Calm,"]),
        ("a.csv", 'text\n"Fog, then\nrain"\nWind; sun\n', ["Fog, then\nrain", "Wind; sun"]),
        ("a.csv", 'text\nFog, then rain\n"Two\nlines"\n', ["Fog, then rain", "Two\nlines"]),
        ("a.csv", "My corpus\ntext\nFog\n", ["Fog"]),
        ("a.csv", "id\ttext\n1\tFog, rain\n", ["Fog, rain"]),
        ("a.tsv", "A title\nid,text\n1,Fog\n", ["Fog"]),
        ("a.csv", '"a;text;b",text\nx,Fog\n', ["Fog"]),
        ("a.csv", 'id, text\n1, "Fog, then rain"\n2, Sun\n', ["Fog, then rain", "Sun"]),
        ("a.csv", 'id, text\n1,"Fog, then rain"\n2, Sun\n', ["Fog, then rain", "Sun"]),
        ("a.csv", 'id, text\n1," Fog "\n', [" Fog "]),
        ("a.csv", "text,2019,2020\nFog,1,2\n", ["Fog"]),
        ("a.csv", "text,count\nthe,9\ntext,2\n", ["the", "text"]),
        ("a.csv", "id | text \n1  | Fog  \n", ["Fog"]),
        ("a.csv", "id,text\r1, Fog\r2,NA\r", [" Fog", "NA"]),
        ("a.tsv", unquoted(['"Go," she said.', '"Stay"', 'A 5" disk']), ['"Go," she said.', '"Stay"', 'A 5" disk']),
        ("a.tsv", unquoted(['"Never closed', "Fog", "Rain"]), ['"Never closed', "Fog", "Rain"]),
        ("a.tsv", unquoted(['"def f():\n\treturn 1\n\treturn 2"']), ["def f():\n\treturn 1\n\treturn 2"]),
        ("a.tsv", unquoted(['"a ""b"""', '"c\n2\td"']), ['a "b"', "c\n2\td"]),
        (
            "a.csv",
            unquoted(['"Great\n5/5, again"', '"Dear Bob,\nthanks,Al"'], ","),
            ["Great\n5/5, again", "Dear Bob,\nthanks,Al"],
        ),
    ],
)
def test_the_ending_the_header_and_the_quoting_decide_the_cells(tmp_path, name, content, texts):
    assert texts_in(tmp_path, name, content) == texts


@pytest.mark.parametrize("delimiter", "\t,;|")
def test_rows_do_not_merge_unless_the_source_says_that_they_are_one(tmp_path, delimiter):
    texts = [text.replace(",", "") for text in SPEECH]
    (problem,) = texts_in(tmp_path, "a.csv", unquoted(texts, delimiter))
    assert problem.startswith("2: a quotation mark joins it with the lines up to 4") and "`quoted: false`" in problem
    assert texts_in(tmp_path, "a.csv", unquoted(texts, delimiter), quoted=False) == texts
    assert len(texts_in(tmp_path, "a.csv", unquoted(texts, delimiter), quoted=True)) == 2


@pytest.mark.parametrize("delimiter", ",;|")
def test_rows_without_an_id_do_not_merge(tmp_path, delimiter):
    rows = zip(["author", "Ann", "Bo", "Cy", "Di"], ["text", *SPEECH], strict=True)
    (problem,) = texts_in(tmp_path, "a.csv", "".join(f"{author}{delimiter}{text}\n" for author, text in rows))
    assert problem.startswith("2: a quotation mark joins it with the lines up to 4")


def test_one_column_does_not_merge_where_bare_delimiters_show_that_nothing_is_quoted(tmp_path):
    (problem,) = texts_in(tmp_path, "a.csv", "\n".join(["text", *SPEECH, "Fog, then rain; sun."]))
    assert problem.startswith("2: a quotation mark joins it with the lines up to 4")


@pytest.mark.parametrize(
    ("content", "settings", "documents", "warns"),
    [
        ("\n".join(["text", *SPEECH]), {}, 2, True),
        ('author,text\nAnn,"Go\nBo,now"\n', {}, 1, True),
        ("\n".join(["text", *SPEECH]), {"quoted": True}, 2, False),
        ("\n".join(["text", *SPEECH]), {"quoted": False}, 4, False),
        ('text\n"line1\nline2"\n"Fog, then rain"\n', {}, 2, False),
        ('author,text\nAnn,"Go\nnow"\n', {}, 1, False),
    ],
)
def test_a_record_that_could_be_several_rows_gets_a_warning(tmp_path, content, settings, documents, warns):
    assert len(texts_of(read_file(tmp_path, "a.csv", content, **settings))) == documents
    assert ("Warning: a.csv, line 2: quotation marks make one record" in logs_in(tmp_path)) == warns


def test_rows_that_would_merge_deep_in_a_cut_file_cannot_be_skipped(tmp_path):
    texts = prose(0, 120, (10, 30)) + SPEECH
    with pytest.raises(MarinError, match="line 122: a quotation mark joins"):
        read_file(tmp_path, "a.tsv", unquoted(texts), shard_megabytes=0.004, max_bad_records=9)
    result = read_file(tmp_path, "a.tsv", unquoted(texts), shard_megabytes=0.004, quoted=False, delimiter="tab")
    assert texts_of(result) == texts
    assert len({shard["part"] for shard in read_stats(result)["shards"]}) >= 4
    assert "a.tsv is csv, utf-8, tabs, quotation marks as text, header in line 1." in logs_in(tmp_path)


def test_whatever_pythons_writer_quotes_reads_back_or_is_refused(tmp_path):
    rng, refused = random.Random(0), 0
    for _ in range(300):
        pieces = ["fog", "rain", "text", "12", " ", ", ", ",", ";", "|", "\t", '"', "\n", "\n\n"]
        texts = ["a" + "".join(rng.choices(pieces, k=rng.randint(0, 8))) for _ in range(rng.randint(1, 6))]
        delimiter, order = rng.choice("\t,;|"), rng.choice([1, -1])
        writer = csv.writer(buffer := io.StringIO(), delimiter=delimiter, quoting=rng.choice([csv.QUOTE_ALL, 0, 0]))
        writer.writerows(row[::order] for row in [("id", "text"), *enumerate(texts)])
        name = "a.tsv" if delimiter == "\t" else "a.csv"
        if (got := texts_in(tmp_path, name, buffer.getvalue())) != texts:
            assert "`quoted: true`" in got[-1], buffer.getvalue()
            assert texts_in(tmp_path, name, buffer.getvalue(), quoted=True) == texts
            refused += 1
    assert refused <= 3


@pytest.mark.parametrize(
    ("content", "scores"),
    [
        ("text;score\na;0,75\nb;-1,5\nc;1.234\nd;1\xa0234,5\ne;7,5E-01\n", [0.75, -1.5, 1234, 1234.5, 0.75]),
        ("text;score\na;1,250\nb;2,500\n", [1.25, 2.5]),
        ("text;score\na;1.250\nb;2.5\n", [1.25, 2.5]),
        ('text,score\na,"1,250"\nb, 0.5 \nc,75%\nd,\u22122\n', [1250, 0.5, 0.75, -2]),
    ],
)
def test_a_score_is_read_as_spreadsheets_write_it(tmp_path, content, scores):
    (shard,) = list_shards(read_file(tmp_path, "a.csv", content, score_field="score"))
    assert [score for batch in read_batches(shard) for _, score in batch] == scores


@pytest.mark.parametrize(("score", "message"), [("1,250", "could mean 1250 or 1.25"), ("#N/A", "not a number")])
def test_an_ambiguous_or_missing_score_is_a_bad_record(tmp_path, score, message):
    with pytest.raises(MarinError, match=f"line 2: its 'score' is '{score}', .*{message}"):
        read_file(tmp_path, "a.tsv", f"text\tscore\na\t{score}\n", score_field="score")
