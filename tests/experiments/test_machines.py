"""Plans for the user's own GPUs: the card, the utilisation, the whole graph's cost and a deadline."""

import os
import re
import shlex

import pytest

from marin import MarinError
from marin.executor.planning.graph import build_graph
from marin.train.config import TrainConfig
from tests.experiments.voyage import imported

hero_535b, scales = imported("hero_535b"), imported("scales")


@pytest.fixture(autouse=True)
def nvidia_smi(tmp_path, monkeypatch):
    """A stand-in that lists the cards it is given, and none at first."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    hero_535b.note.cache_clear()

    def listing(*lines):
        (tmp_path / "nvidia-smi").write_text("\n".join(["#!/bin/sh", *(f"echo '{line}'" for line in lines)]))
        (tmp_path / "nvidia-smi").chmod(0o755)

    listing()
    return listing


def design(**options):
    return hero_535b.declare(hero_535b.Options(**options)).design


def shapes(design):
    return [(run.model, run.batch, run.steps, run.optimizer) for run in [*design.rung_runs, design.hero_run]]


@pytest.mark.parametrize("scale", ["gpu", "node", "full"])
def test_days_are_the_scales_estimate_and_rungs_are_slower(scale):
    planned = design(scale=scale)
    shares = [run.operation.utilisation for run in [*planned.rung_runs, planned.hero_run]]
    assert shares == sorted(set(shares))
    assert shares[-1] == scales.UTILISATION[scale]
    assert "an estimate" in planned.table()


def test_a_card_changes_the_days_but_no_run():
    usual, a100, small = (design(scale="gpu", card=card) for card in (None, "a100", "rtx 4090"))
    assert shapes(usual) == shapes(a100) == shapes(small)
    assert a100.hero_run.days == pytest.approx(usual.hero_run.days * 989 / 312)
    assert design(scale="gpu", utilisation=0.4).hero_run.operation.utilisation == 0.4
    assert design(gpus=8, card="L40S").operation.utilisation < design(gpus=1, card="L40S").operation.utilisation


@pytest.mark.parametrize(
    ("options", "layout"),
    [
        (dict(card="H200"), (1, 1, 1, None)),
        (dict(card="GB200", gpus=8), (4, 2, 1, None)),
        (dict(card="GB200", gpus=128), (4, 32, 2, "GB200")),
        (dict(card="B200", scale="full"), (8, 88, 88, None)),
    ],
)
def test_a_card_comes_in_its_own_nodes(options, layout):
    operation = design(**options).operation
    resources = operation.resources
    assert (resources.gpu, resources.nodes, operation.domains, resources.accelerator) == layout


def test_the_card_of_this_machine_is_found_but_sizes_no_budget_of_days(nvidia_smi, monkeypatch, capsys):
    elsewhere = design(gpus=1, days=2)
    nvidia_smi("NVIDIA GeForce RTX 4090, 24564")
    here = design(gpus=1, days=2)
    assert (here.operation.card, shapes(here)) == ("RTX 4090", shapes(elsewhere))
    assert design(scale="node").operation.card == "H100"  # one card is not the eight that it is to run on

    nvidia_smi("NVIDIA GeForce RTX 3090, 24576")
    assert design(scale="gpu").operation.card == "24GB,100TFLOPS"
    assert "does not know this machine's NVIDIA GeForce RTX 3090" in capsys.readouterr().err
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:6379")
    assert design(scale="gpu").operation.card == "H100"


@pytest.mark.parametrize(
    ("options", "rate"),
    [({}, 989e12 * 0.241), (dict(utilisation=0.35), 989e12 * 0.35), (dict(card="A100"), 312e12 * 0.241)],
)
def test_days_size_the_hero_at_the_typed_rate(options, rate):
    assert design(gpus=8, days=7, **options).hero_run.total_flops == pytest.approx(8 * 7 * 86400 * rate, rel=1e-3)


@pytest.mark.parametrize(
    "options",
    [dict(gpus=8, deadline=7), dict(card="RTX 5090", deadline=1), dict(scale="full", deadline=60, utilisation=0.3)],
)
def test_a_deadline_holds_the_whole_graph_with_its_margin(options, capsys):
    steps = hero_535b.build(hero_535b.Options(**options))
    said = capsys.readouterr().err
    whole = float(re.search(r"takes an estimated ([\d.]+) days and [\d.]+ [GT]B of disk", said)[1])
    training = sum(node.step.facts["days"] for node in build_graph(steps) if isinstance(node.step.config, TrainConfig))
    assert 0.6 * options["deadline"] < training < whole <= 0.85 * options["deadline"] + 0.005

    words = shlex.split(re.search(r"--scale .*", said)[0])
    kinds = {"--gpus": int, "--days": float, "--utilisation": float}
    same = {flag[2:]: kinds.get(flag, str)(value) for flag, value in zip(words[::2], words[1::2], strict=True)}
    assert shapes(design(**same)) == shapes(design(**options))


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        (dict(scale="node", deadline=0.1), "Raise the deadline"),
        (dict(scale="full", deadline=5), "Raise the deadline"),
        (dict(deadline=3), "Add --gpus"),
        (dict(gpus=8, days=3, deadline=3), "one budget"),
        (dict(gpus=8, utilisation=30), "0.3 for 30%"),
        (dict(card="V100"), "RTX 4090"),
        (dict(gpus=8, days=1e300), "beyond any cluster"),
        (dict(hero_flops=1e20, tokens_per_param=1e-300), "Raise tokens_per_param"),
    ],
)
def test_what_cannot_be_planned_is_refused_with_its_remedy(options, remedy):
    with pytest.raises(MarinError, match=remedy):
        design(**options)
