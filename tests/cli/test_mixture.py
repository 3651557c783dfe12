import json
import subprocess
import sys

import pytest

from marin.cli import main
from tests.scaling.mixtures.swarms import SETS, as_csv, simulated, true_losses


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_swarm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "swarm.csv").write_text(as_csv(simulated()))
    (tmp_path / "candidates.csv").write_text("weight.web,weight.code,weight.math\n0.6,0.2,0.2\n0.2,0.6,0.2\n")
    (tmp_path / "sizes.csv").write_text("source,tokens\nweb,15T\ncode,1T\njunk,5T\n")


def test_it_predicts_candidates_in_order_without_the_training_stack():
    words = ["mixture", "swarm.csv", "--predict", "candidates.csv", "--json"]
    heavy = "{'jax', 'levanter', 'ray', 'wandb', 'transformers'}"
    code = f"import sys, marin.cli; marin.cli.main({words}); assert not {heavy} & set(sys.modules)"
    found = json.loads(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)
    assert sum(found["best"]["weights"].values()) == pytest.approx(1)
    assert list(found["best"]["losses"]) == SETS
    for prediction, mixture in zip(found["predictions"], [[0.2, 0, 0.2, 0.6], [0.6, 0, 0.2, 0.2]], strict=True):
        assert list(prediction["losses"].values()) == pytest.approx(true_losses(mixture), abs=0.01)


def test_it_prints_the_best_mixture_for_an_objective_under_a_cap(capsys):
    cap = ["--tokens", "10T", "--available", "sizes.csv", "--available", "math=500B", "--max_epochs", "2"]
    assert main(["mixture", "swarm.csv", "--objective", "sums=3,wiki", "--predict", "candidates.csv", *cap]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert {("python", "0.0%"), ("sums", "75.0%"), ("wiki", "25.0%")} <= {tuple(row[:2]) for row in rows}
    assert ["500B", "2.00", "10.00%"] in [row[-3:] for row in rows if row[:2] == ["math", "10.00%"]]


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        ("--objective poetry", "names 'poetry', but the sets are python, sums, wiki"),
        ("--objective wiki=0", "needs a set with a weight above 0"),
        ("--objective wiki,wiki", "Name each once"),
        ("--tokens 1T", "needs both"),
        ("--tokens 0 --available web=1T", "must be above 0"),
        ("--tokens 1T --available web=lots", "is not a number"),
        ("--column params=size", "not a field here"),
    ],
)
def test_bad_flags_are_refused(flags, why, capsys):
    assert main(["mixture", "swarm.csv", *flags.split()]) == 2
    assert why in capsys.readouterr().err
