import dataclasses
import shutil

import pytest

from marin import run_steps
from marin.data import read_mixture
from marin.evaluate import export
from marin.executor import Store
from marin.executor.upkeep.lineage import upstream
from marin.train import read_run

pytestmark = pytest.mark.slow

OWN = {"script": "own_data.py"}


def test_one_launch_leads_from_the_users_steps_to_a_model_and_its_lineage_leads_back(smoke, tmp_path, capsys):
    voyage = dataclasses.replace(smoke, prefix=tmp_path / "store")
    shutil.copytree(smoke.prefix, voyage.prefix)
    outcome = voyage.run_here("--scale", "smoke", **OWN)
    assert {name.rpartition("/")[0] for name in outcome.ran} == {
        "own_data",
        "data/with_sums/sums",
        "data/with_sums/corpus",
        "smoke/own_data",
    }
    shares = {row["name"]: row["share"] for row in read_mixture(outcome["smoke/own_data/mix"])["sources"]}
    assert f"sums {shares['sums']:.1%}" in capsys.readouterr().out
    assert shares["sums"] > 0.05
    assert read_run(outcome["smoke/own_data/run"]).finished
    behind = {row["name"] for row in upstream(Store(voyage.prefix), "smoke/own_data/run")}
    assert {"own_data/sums", "smoke/own_data/weights", "data/code/read"} <= behind

    exported = export("exported", outcome.steps[-1])
    card = (run_steps([exported], prefix=voyage.prefix)[exported].path / "README.md").read_text()
    assert "| sums | Written by a step of the experiment |" in card
    assert "| code | Text of installed Python packages |" in card


@pytest.mark.parametrize("scale", ["local", "gpu", "node", "full"])
def test_it_plans_at_every_scale(smoke, scale):
    names = list(smoke.run_here("--scale", scale, "--dry_run", **OWN).states)
    assert names[-1] == f"{scale}/own_data/run"
    assert {name.split("/")[2] for name in names if name.startswith("data/with_sums/")} == {"sums", "corpus"}
