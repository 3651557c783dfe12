import json
from dataclasses import dataclass, replace

import pytest

from marin import ExecutorStep, MarinError, run_steps
from marin.cli import main, track
from marin.scaling import Target, fit, read_forecast
from marin.scaling import forecast as forecast_step
from marin.scaling.forecaster import predict
from marin.train import pretrain, read_run
from marin.train.records.history import write_history
from marin.train.records.runs import write_live
from tests.scaling.ladders import HERO, fixed_ratio, hero_curve, history, recorded, save, scaled


@pytest.fixture(scope="module")
def forecast(tmp_path_factory):
    file = tmp_path_factory.mktemp("track") / "forecast.json"
    ladder = [
        replace(curve, points=tuple(replace(at, grad_norm=1.0) for at in curve.points)) for curve in fixed_ratio()
    ]
    file.write_text(json.dumps(predict(ladder, HERO).to_json()))
    return str(file)


def test_the_exit_status_tells_a_run_on_track_from_one_behind(tmp_path, forecast, capsys):
    live = hero_curve(until=0.5)

    assert main(["track", save(tmp_path / "run.csv", [live]), "--forecast", forecast]) == 0
    assert "On track at 50%" in capsys.readouterr().out
    assert main(["track", save(tmp_path / "run.csv", [scaled(live, 1.03, start=0.4)]), "--forecast", forecast]) == 1
    assert "Behind at 50%" in capsys.readouterr().out


def test_tokens_and_losses_are_enough_and_the_run_is_not_taken_for_finished(tmp_path, forecast, capsys):
    rows = [f"{point.progress * HERO.tokens},{point.loss}" for point in hero_curve(until=0.3).points]
    (tmp_path / "run.csv").write_text("\n".join(["tokens,loss", *rows]))

    assert main(["track", str(tmp_path / "run.csv"), "--forecast", forecast, "--json"]) == 0

    verdict = json.loads(capsys.readouterr().out)
    assert (verdict["status"], verdict["progress"], verdict["finished"]) == ("on track", 0.3, False)


def test_one_table_may_hold_the_run_and_its_ladder(tmp_path, capsys):
    table = save(tmp_path / "all.csv", [*fixed_ratio(), hero_curve(factor=1.08)])

    assert main(["track", table, "--ladder", table]) == 2
    assert "Pick one with --name" in capsys.readouterr().err
    assert main(["track", table, "--ladder", table, "--name", "hero", "--plot", str(tmp_path / "run.svg")]) == 1
    assert "Behind" in (tmp_path / "run.svg").read_text()


def test_a_run_is_no_rung_of_its_own_ladder_under_another_name(tmp_path, capsys):
    poor = hero_curve(factor=1.08)
    ladder = save(tmp_path / "ladder.csv", [*fixed_ratio(), replace(poor, run="big")])

    assert main(["track", save(tmp_path / "run.csv", [poor]), "--ladder", ladder]) == 1
    assert "big is left out of the ladder" in capsys.readouterr().out


def test_an_export_is_judged_by_a_ladder_with_plain_headings(tmp_path, capsys):
    run = tmp_path / "run.csv"
    save(run, [hero_curve(until=0.5)])
    run.write_text(run.read_text().replace("loss", "eval/loss"))
    command = ["track", str(run), "--ladder", save(tmp_path / "ladder.csv", fixed_ratio()), "--column"]

    assert [main([*command, column]) for column in ("loss=eval/loss", "loss=eval/lss")] == [0, 2]
    assert "On track at 50%" in capsys.readouterr().out


@dataclass(frozen=True)
class Stretch:
    stop_step: int
    command: tuple[str, ...] = ()

    def run(self):
        whole = history(HERO.params)
        return replace(
            whole, metrics=whole.metrics[: self.stop_step], evaluations=whole.evaluations[: self.stop_step // 5]
        )


def finish(config, ctx):
    write_history(config.run(), ctx.output)


def diverge(config, ctx):
    write_live(config.run(), 0, ctx.logs)
    raise MarinError(f"The run diverged. While it trained, the status was {main(config.command)}.")


def test_a_run_that_has_failed_raises_the_alert_although_its_last_evaluation_was_good(tmp_path, forecast, capsys):
    command = ("track", "hero", "--prefix", str(tmp_path), "--forecast", forecast)
    step = ExecutorStep("hero/pretrain", diverge, Stretch(50, command), version="1", retries=0)
    run_steps([step], prefix=str(tmp_path), backend="inline", check=False)
    capsys.readouterr()

    assert main(command) == 1

    verdict, stopped = capsys.readouterr().out.splitlines()[-2:]
    assert verdict.startswith("On track at 50%")
    assert stopped.startswith("But it is not training: attempt 1 of hero/pretrain ended as failed.")
    assert stopped.endswith("The run diverged. While it trained, the status was 0.")


def test_a_run_whose_next_phase_never_starts_raises_the_alert(tmp_path, forecast, monkeypatch, capsys):
    run_steps([ExecutorStep("hero/pretrain", finish, Stretch(80), version="1")], prefix=str(tmp_path), backend="inline")
    flags = ["--prefix", str(tmp_path), "--forecast", forecast]
    assert main(["track", "hero", *flags]) == 0

    monkeypatch.setattr(track, "_SILENT_SECONDS", 0)

    assert [main(["track", name, *flags]) for name in ("hero", "hero/pretrain")] == [1, 0]
    assert "the next phase has not started" in capsys.readouterr().out


def refuse(config, ctx):
    raise MarinError("The ladder is not good enough.")


def test_an_earlier_hero_does_not_pass_for_one_that_has_not_started(tmp_path, forecast, capsys):
    run_steps([ExecutorStep("hero/pretrain", finish, Stretch(80), version="1")], prefix=tmp_path)
    held_back = ExecutorStep("hero/pretrain", finish, Stretch(75), version="1", after=[ExecutorStep("gate", refuse)])
    run_steps([held_back], prefix=tmp_path, check=False)

    assert main(["track", "hero", "--prefix", str(tmp_path), "--forecast", forecast]) == 2
    assert "has not started hero/pretrain yet" in capsys.readouterr().err


def test_strict_also_alerts_on_health(tmp_path, forecast, capsys):
    curve = hero_curve(until=0.5)
    run = save(tmp_path / "run.csv", [replace(curve, points=tuple(replace(at, grad_norm=3.0) for at in curve.points))])

    assert [main(["track", run, "--forecast", forecast, *flags]) for flags in ([], ["--strict"])] == [0, 1]
    assert "3 at 50%, FAR ABOVE the rungs' 1 to 1" in capsys.readouterr().out


@pytest.mark.parametrize("content", ["", "[]", '{"final": 2}', '{"format": 1, "rungs": 3}'])
def test_a_file_that_is_no_forecast_is_refused(tmp_path, capsys, content):
    (tmp_path / "forecast.json").write_text(content)

    assert (
        main(["track", save(tmp_path / "run.csv", [hero_curve()]), "--forecast", str(tmp_path / "forecast.json")]) == 2
    )
    assert "is not a forecast" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_in_the_store_is_judged_by_the_forecast_that_it_started_under(tiny, capsys):
    spec = tiny.spec
    rungs = {f"rung{size}": recorded(f"tracked/rung{size}", size, factor=0.1) for size in (200, 400, 800)}
    target = Target(spec.model.active_params, spec.total_tokens, flops=spec.total_flops)
    outlook = forecast_step("tracked/forecast", fit("tracked/fit", rungs), target)
    hero = pretrain("tracked/hero/pretrain", spec, tiny.even, tiny.corpus.eval, after=[outlook])
    outcome = run_steps([hero], prefix=tiny.prefix, backend="inline")
    capsys.readouterr()

    assert main(["track", "tracked/hero", "--prefix", str(tiny.prefix), "--json"]) == 1

    verdict = json.loads(capsys.readouterr().out)
    assert (verdict["status"], verdict["progress"], verdict["finished"]) == ("behind", 0.8, False)
    assert verdict["checkpoints"][-1]["loss"] == read_run(outcome[hero]).evaluations[-1].loss
    assert verdict["forecast"] == vars(read_forecast(outcome[outlook]).final)
    assert {check["figure"] for check in verdict["health"]} == {"grad_norm", "expert_imbalance"}
