import json
from dataclasses import replace

import pytest

from marin import MarinError
from marin.scaling import tables
from marin.scaling.curves import Curve, Point
from marin.scaling.ladder_table import TableOptions, read_table, write_table
from tests.scaling.ladders import fixed_ratio, save

CLEAN = """\
run,params,tokens,total_tokens,loss
small,1600000,24000000,48000000,4.125
small,1600000,48000000,48000000,3.875
large,1600000000,24000000000,48000000000,2.625
"""
CURVES = [
    Curve("small", 1.6e6, 48e6, None, (Point(0.5, 4.125), Point(1.0, 3.875))),
    Curve("large", 1.6e9, 48e9, None, (Point(0.5, 2.625),)),
]
HEADER, *ROWS = CLEAN.splitlines()
RECORDS = [
    {"run": run, "params": int(params), "tokens": int(tokens), "total_tokens": total, "loss": float(loss)}
    for run, params, tokens, total, loss in (row.split(",") for row in ROWS)
]

SAVED = {
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ",").replace(";1600000;", ";1.600.000;"),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "header in other words": CLEAN.replace(HEADER, " Run , PARAMS,Tokens ,Total Tokens,Loss"),
    "title rows": "Our ladder, March,,,\n\n" + CLEAN,
    "empty rows and columns": "\n,,,,,\n".join(f",{line}," for line in CLEAN.splitlines()),
    "unsorted and repeated": "\n".join([HEADER, *ROWS[::-1], HEADER, ROWS[0]]),
    "units": CLEAN.replace("1600000000", "1.6B").replace("48000000000", "48e9").replace("1600000", '"1,600,000"'),
    "before training": CLEAN + "small,1600000,0,48000000,10.8\n",
    "a name typed differently": CLEAN.replace("small,1600000,48", "\uff33mall.,1600000,48"),
    "a row of totals": CLEAN + "Total,1603200000,24072000000,48096000000,10.625\n",
    "fenced, with comments": f"```csv\n{CLEAN}# large crashed\n# small, too\n```",
    "spaces around the separators": CLEAN.replace(",", " , ").replace("small", '"small"'),
    "a heading above the header": "Run,Size,Data,Data,Result\n" + CLEAN,
    "numbers kept as text": CLEAN.replace("4.125", "'4.125\u200b").replace("3.875", '="3.875"'),
    **{f"{word} for no loss": CLEAN + f"small,{word},36M,{word},{word}\n" for word in ("NaN", "#N/A", "NA", "\u2014")},
    "JSON Lines": "# our ladder\n" + "\n".join(map(json.dumps, RECORDS)),
    "a JSON array": json.dumps(RECORDS, indent=2),
}


@pytest.fixture
def read(tmp_path):
    def read_text(text, **options):
        (tmp_path / "ladder.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_table(str(tmp_path / "ladder.csv"), TableOptions(**options))

    return read_text


@pytest.mark.parametrize("way", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(read, way):
    assert read(SAVED[way]).curves == CURVES


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("separator", [";", "\t"])
@pytest.mark.parametrize("name", ["small", "größer", "modèle \u2013 µP", "é"])
def test_all_of_a_spreadsheets_habits_at_once(read, encoding, separator, name):
    lines = [
        "Ladder;;;;;",
        ";;;;;",
        " RUN;Params ;Tokens;Total Tokens;LOSS;Notes",
        'large;1,6B;24e9;4,8E+10;2,625;"crashed; see log"',
        ";;;;;",
        f"{name};1\xa0600\xa0000;48M;48.000.000;3,875;",
        f"{name};1,600,000;24M;48M;4,125;",
    ]
    content = "\r\n".join(lines).replace(";", separator).encode(encoding)

    assert read(content).curves == [replace(CURVES[0], run=name), CURVES[1]]


def test_a_column_may_bear_another_fields_name(read):
    table = "run,params,total_tokens,loss\nsmall,1.6M,24M,4.125\nsmall,1.6M,48M,3.875\n"
    assert read(table, columns={"tokens": "total_tokens"}).curves == CURVES[:1]

    both = read("run,params,D,loss\nsmall,1.6M,48M,3.875\n", columns={"tokens": "D", "total_tokens": "D"})
    assert both.curves == [Curve("small", 1.6e6, 48e6, None, (Point(1.0, 3.875),))]


def test_a_run_that_wandb_calls_crashed_is_not_taken_for_a_short_finished_one(read):
    export = "run,State,params,tokens,loss\na,finished,1.6M,48M,3.875\nb,crashed,3.2M,20M,4.5\n"

    table = read(export)

    assert [curve.run for curve in table.curves] == ["a"]
    assert table.notes == ["b is left out: its state is crashed, and it has no total_tokens."]
    assert read(export, values={"b": {"total_tokens": 80e6}}).curves[1].progress == 0.25


@pytest.mark.parametrize("crash", ["a,crashed,1.6M,20M,4.5\n", "a,Killed,3M,48M,NaN\n", "a,running,1.6M,48M,4\n"])
def test_a_crashed_run_leaves_its_finished_namesake_alone_in_either_order(read, crash):
    header, finished = "run,state,params,tokens,loss\n", "a,finished,1.6M,48M,3.875\n"
    for export in (header + crash + finished, header + finished + crash):
        assert read(export).curves == [Curve("a", 1.6e6, 48e6, None, (Point(1.0, 3.875),))]


def test_an_encoding_is_named_when_it_is_chosen_and_can_be_given(read, capsys):
    assert read((CLEAN + "\n" * 300_000).replace("large", "größer").encode("cp1252")).curves[1].run == "größer"
    assert "as cp1252" in capsys.readouterr().err
    assert read(CLEAN.replace("large", "большой").encode("cp1251"), encoding="cp1251").curves[1].run == "большой"
    with pytest.raises(MarinError, match=r"not a text file in UTF-8, as line 4 shows.*--encoding"):
        read(CLEAN.replace("large", "größer").encode("cp1252"), encoding="utf-8")


def test_a_header_may_be_of_any_length(read):
    unused = "".join(f",{'metric/' * 100}{number}" for number in range(500))
    assert read("\n".join([HEADER + unused, *(row + ",1" * 500 for row in ROWS)])).curves == CURVES


def test_sparse_json_keeps_only_the_cells_that_are_filled():
    _, rows = tables._json_table("".join(json.dumps({"loss": 3, f"key{i}": 1}) + "\n" for i in range(500)), "a")
    assert sum(len(cells) for _, cells in rows) == 1000


@pytest.mark.parametrize("params", [0, 60])
def test_a_size_that_is_set_needs_its_unit(read, params):
    with pytest.raises(MarinError, match=f"small:params={params} is too small"):
        read(CLEAN, values={"small": {"params": params}})


def test_a_wandb_table_of_runs_reads_through_column_options(read):
    export = '"Name","State","n_params","throughput/tokens","eval/loss"\n"a","finished","1600000","48000000","3.875"\n'
    export += '"b","crashed","3200000","100000","-"\n'
    columns = {"run": "Name", "params": "n_params", "tokens": "throughput/tokens", "loss": "eval/loss"}

    table = read(export, columns=columns)

    assert table.curves == [Curve("a", 1.6e6, 48e6, None, (Point(1.0, 3.875),))]
    assert table.notes == ["Rows without a loss were skipped: 1, from row 3."]


def test_a_wandb_chart_with_a_column_for_each_run_reads_too(read):
    export = "tokens,small - eval/loss,small - eval/loss__MIN,large - eval/loss\n"
    export += "24000000,4.125,4.0,\n48000000,3.875,3.0,\n24000000000,,,2.625\n"
    values = {"small": {"params": 1.6e6}, "large": {"params": 1.6e9, "total_tokens": 48e9}}

    assert read(export, columns={"loss": "eval/loss"}, values=values).curves == CURVES


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("tiny,1M,1M,2M,abc", r"row 5, column 'loss': 'abc' is not a number"),
        ("tiny,1M,1M,2M,NaN", r"row 5, column 'loss': 'NaN' is not a number"),
        ("tiny,1M,1M,2M,0", r"row 5, column 'loss': '0' is not a loss"),
        ("tiny,-1M,1M,2M,5", r"row 5, column 'params': '-1M' is not a number"),
        ("tiny,160,1M,2M,5", r"row 5, column 'params': '160' is too small"),
        ("tiny,1M,,2M,5", r"row 5, column 'tokens': the cell is empty"),
        ("tiny,1M,3M,2M,5", r"row 5, column 'tokens': '3M' is more than"),
        (",1M,1M,2M,5", r"row 5, column 'run': the cell is empty"),
        ("small,3M,1M,48M,5", r"row 5, column 'params': '3M' differs from '1600000' in row 2"),
        ("small,1.6M,24M,48M,5", r"row 5, column 'loss': '5' differs from row 2"),
        ('tiny,"1,600M",1M,2M,"5,5"', r"row 5, column 'params': '1,600M' could mean 1600 or 1\.6"),
        ("tiny,1,600,000,1M,2M,5", r"row 5 has 7 cells where the header has 5"),
        ("tiny,1M,1M", r"row 5 has 3 cells"),
        ("large,1.6B,48B,48B,NaN", r"row 5, column 'loss': 'NaN' is not a number. If the run diverged"),
        ('"a,1M,1M,2M,5\nb",1M,1M,2M,5', r"row 5: a quotation mark joins it with the lines up to 6"),
        ('a,1M,1M,2M,"5\nb,1M,1M,2M,5', r"row 5: it is not valid CSV"),
    ],
)
def test_a_wrong_or_ambiguous_value_names_its_place(read, row, message):
    with pytest.raises(MarinError, match=message):
        read(CLEAN + row)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (HEADER, "no row with a loss"),
        (CLEAN.replace("loss", "eval/loss"), "no column 'loss'.*'eval/loss'.*--column loss=HEADING"),
        (CLEAN.replace("total_tokens", "Loss"), "columns 4 and 5 are both"),
        (b"PK\x03\x04\x14\x00\x06\x00xl/workbook.xml", "not a text file"),
        ('{"loss": 1}\n[1]', "row 2 is not a JSON object"),
        ('{"loss": ' + "[" * 100_000, "row 1 is not a JSON object"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_is_no_ladder_says_why(read, content, message):
    with pytest.raises(MarinError, match=message):
        read(content)


def test_a_file_over_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(tables, "MAX_TABLE_BYTES", 2**20)
    with pytest.raises(MarinError, match="over 1 MiB"):
        read(CLEAN + "\n" * 2**20)


def test_a_written_table_reads_back_even_at_toy_scale(tmp_path):
    curves = fixed_ratio((960, 5e7, 1e9))

    assert read_table(save(tmp_path / "ladder.csv", curves)).curves == curves


def test_a_written_name_is_never_a_formula():
    assert "\n'=1+1," in write_table(fixed_ratio(name="=1+1"))
