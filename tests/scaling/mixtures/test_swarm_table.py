import numpy as np
import pytest

from marin import MarinError
from marin.scaling.mixtures.swarm_table import read_candidates, read_sizes, read_swarm

HEADER = "run,weight.web,weight.code,loss.wiki\n"


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "table.csv").write_text(text, encoding=encoding)
        return str(tmp_path / "table.csv")

    return save


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "a,0.75,0.25,3.125\nb,1,,2.5\n",
        HEADER + "a,75%,25%,3.125\nb,100%,-,2.5\nstill running,50%,50%,\nAverage,75%,25%,2.8\n",
        HEADER + "a,75.000,25.000,3.125\nb,100.000,0,2.5\n",
        "State," + HEADER + "finished,a,0.75,0.25,3.125\nCrashed,a,0.75,0.25,7.2\n,b,1,0,2.5\nrunning,c,0,1,inf\n",
        HEADER + "a,3B,1B,3.125\nb,5B,0,2.5\n",
        "My swarm\n\nLoss.wiki;Weight.code;Weight.web;note\n3,125;25;75;x\n2,5;0;100;y\n",
        '{"weight.web": 0.75, "weight.code": 0.25, "loss.wiki": 3.125}\n{"weight.web": 1, "loss.wiki": 2.5}\n',
    ],
)
def test_shares_percentages_and_token_counts_read_alike_however_they_are_saved(text, saved):
    swarm = read_swarm(saved(text, "utf-16"), encoding="utf-16")
    assert (swarm.sources, swarm.sets) == (["code", "web"], ["wiki"])
    assert (swarm.mixtures.tolist(), swarm.losses.tolist()) == ([[0.25, 0.75], [0, 1]], [[3.125], [2.5]])


def test_a_row_for_each_evaluation_gets_a_note(saved):
    (note,) = read_swarm(saved(HEADER + "a,1,0,4\na,1,0,3\nb,1,0,3\nb,0,1,3\n")).notes
    assert "taken for a finished run: a." in note


def test_columns_of_other_names_can_be_named(saved):
    columns = {"weight.web": "w", "loss.wiki": "loss.en"}
    swarm = read_swarm(saved("w,weight.code,loss.en\n0.75,0.25,3\n"), columns)
    assert (swarm.sources, swarm.sets, swarm.mixtures.tolist()) == (["code", "web"], ["wiki"], [[0.25, 0.75]])


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (HEADER + "a,0.5,0.5,3\nb,0.5,0.5,3\nc,0.5,0.05,3\n", "row 4: the weights add up to 0.55"),
        (HEADER + "a,1.5,-0.5,3\n", "row 2, column 'weight.code': '-0.5' is negative"),
        (HEADER + "a,1.500,900,3\n", "could mean 1500 or 1.5"),
        ("state," + HEADER + "running,a,1,0,3\n", "no run whose state is finished"),
        (HEADER + "a,0,0,3\n", "row 2 has no weight above 0"),
        (HEADER + "a,0.5,0.5,inf\n", "row 2, column 'loss.wiki'"),
        (HEADER + "a,0.5,0.5,-3\n", "is not a loss"),
        (HEADER + "a,0.5,0.5,\n", "no row with a loss"),
        ("run,web,code,loss.wiki\na,0.5,0.5,3\n", "needs a column weight.<source>"),
        ("run,weight.web,weight.code\na,0.5,0.5\n", "a column loss.<set>"),
    ],
)
def test_a_bad_table_is_refused_with_its_place(text, why, saved):
    with pytest.raises(MarinError, match=why):
        read_swarm(saved(text))


def test_candidates_may_leave_sources_out_but_not_add_any(saved):
    mixtures, notes = read_candidates(
        saved("weight.WEB,weight.math,weight.new\n1,0,0\n3,1,0\n"), ["code", "math", "web"]
    )
    assert np.array_equal(mixtures, [[0, 0, 1], [0, 0.25, 0.75]])
    assert notes[0].endswith("are taken as ratios: 3.")
    with pytest.raises(MarinError, match="'new', which the swarm does not have"):
        read_candidates(saved("weight.web,weight.new\n1,1\n"), ["code", "web"])


def test_a_candidate_may_be_called_mean_but_a_total_is_none(saved):
    mixtures, _ = read_candidates(saved(HEADER + "mean,0.5,0.5,\nb,1,0,\nTotal,1.5,0.5,\n"), ["code", "web"])
    assert mixtures.tolist() == [[0.5, 0.5], [0, 1]]


def test_sizes_have_units_and_no_total(saved):
    assert read_sizes(saved('Source,Tokens\nweb,1.5T\ncode,"2,500,000"\nTotal,1.5T\n')) == {
        "web": 1.5e12,
        "code": 2.5e6,
    }


def test_sizes_find_their_sources_as_candidates_do(saved):
    assert read_sizes(saved("source,tokens\nWeb,2B\ncafe\u0301,1B\n"), sources=["café", "web"]) == {
        "web": 2e9,
        "café": 1e9,
    }
    with pytest.raises(MarinError, match="Rename its columns"):
        read_sizes(saved("name,tokens\nweb,2B\n"))
