import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from marin.cli import main
from tests.scaling.ladders import HERO, HERO_FLAGS, SIZES, fixed_ratio, run_curve, save, true_loss


@pytest.fixture
def ladder(tmp_path):
    return save(tmp_path / "ladder.csv", fixed_ratio())


def test_json_has_the_final_loss_and_twenty_checkpoints_and_needs_no_training_stack(ladder):
    heavy = "{'jax', 'levanter', 'ray', 'wandb', 'scipy', 'transformers'}"
    program = f"import sys; from marin.cli import main; main(sys.argv[1:]); assert not {heavy} & set(sys.modules)"

    output = subprocess.check_output([sys.executable, "-c", program, "forecast", ladder, *HERO_FLAGS, "--json"])

    result = json.loads(output)
    assert result["final"].keys() == {"loss", "low", "high"}
    assert result["final"]["loss"] == pytest.approx(true_loss(HERO.params, HERO.tokens), rel=0.015)
    assert len(result["curve"]) == 20
    assert result["curve"][-1] == {"progress": 1.0, **result["final"]}


def test_the_table_shows_the_backtest_and_a_rung_off_trend_and_keeps_its_name_as_text(tmp_path, capsys):
    faulty = run_curve(2.5e8, name="odd\x1b[2J", final_only=True, factor=1.1)

    assert main(["forecast", save(tmp_path / "ladder.csv", [*fixed_ratio(), faulty]), *HERO_FLAGS]) == 0

    output = capsys.readouterr().out
    assert "OFF TREND, left out" in output and "for 1000M-20, from 6.2x below" in output
    assert "odd\\x1b[2J" in output and "\x1b" not in output


def test_a_wandb_chart_reads_through_the_flags(tmp_path, ladder, capsys):
    curves = fixed_ratio()
    rows = [["x", *(f"{curve.run} - eval/loss" for curve in curves)]]
    for curve in curves:
        rows.append([str(curve.tokens), *(str(curve.points[-1].loss) * (other is curve) for other in curves)])
    (tmp_path / "export.csv").write_text("\n".join(map(",".join, rows)))
    flags = ["--column", "tokens=x", "--column", "loss=eval/loss"]
    flags += [word for curve in curves for word in ("--set", f"{curve.run}:params={curve.params}")]

    main(["forecast", ladder, *HERO_FLAGS, "--json"])
    clean = json.loads(capsys.readouterr().out)
    main(["forecast", str(tmp_path / "export.csv"), *HERO_FLAGS, "--json", *flags])

    assert json.loads(capsys.readouterr().out)["final"] == clean["final"]


def test_plots_are_drawn_in_each_format_with_names_as_text(tmp_path):
    name = "<b>&\"'\x01"
    ladder = save(tmp_path / "ladder.csv", [*fixed_ratio(SIZES[:-1]), run_curve(SIZES[-1], name=name)])
    file = tmp_path / "ladder.csv"
    file.write_text(file.read_text().replace("\\x01", "\x01"))  # our own writer spells controls out, and others do not

    for suffix in ("svg", "png", "pdf"):
        assert main(["forecast", ladder, *HERO_FLAGS, "--plot", str(tmp_path / f"plot.{suffix}")]) == 0

    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "plot.pdf").read_bytes().startswith(b"%PDF")
    texts = list(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())
    assert {"<b>&\"'", "Training FLOPs", "Share of the run"} <= {text.rstrip("\ufffd") for text in texts}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--params", "many"], "--params: 'many' is not a number"),
        (["--tokens", "0"], "tokens must be a positive number"),
        (["--method", "best"], "Choose from default, fixed-floor"),
        (["--method", "fixed-floor"], "needs a floor"),
        (["--column", "loss"], "is not FIELD=HEADING"),
        (["--column", "los=x"], "'los' is not a field"),
        (["--set", "nobody:params=1M"], "has no run 'nobody'"),
        (["--plot", "plot.jpeg"], "End it in .svg, .png, .pdf"),
        (["--plot", "nowhere://plot.svg"], "nowhere"),
    ],
)
def test_a_bad_flag_is_refused_with_the_remedy(ladder, capsys, flags, message):
    assert main(["forecast", ladder, *HERO_FLAGS, *flags]) == 2
    assert message in capsys.readouterr().err


def test_a_missing_table_is_named(tmp_path, capsys):
    assert main(["forecast", str(tmp_path / "none.csv"), *HERO_FLAGS]) == 2
    assert "none.csv: No such file" in capsys.readouterr().err
