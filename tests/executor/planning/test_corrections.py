"""A fix that would change a stored result leaves it cached, and the plan names the remedy in one line."""

import re
import shlex
from dataclasses import replace

import pytest

from marin import ExecutorStep, run_steps, source
from marin.executor.planning.corrections import corrected, rerun_flag


def copy_step(name, config=None, fixed=None):
    def copy(config, ctx):
        (ctx.output / "out").write_text("text")

    return ExecutorStep(name, fixed(copy) if fixed else copy, config)


def notices(capsys):
    return [line for line in capsys.readouterr().out.splitlines() if "correction" in line]


def test_results_from_before_a_fix_stay_cached_until_the_named_rerun(tmp_path, capsys):
    def steps(fixed):
        files = {"a": "a.gz", "b": "b.txt", "c": "c.gz"}
        return [copy_step(name, source(tmp_path / file), fixed) for name, file in files.items()]

    for file in ("a.gz", "b.txt", "c.gz"):
        (tmp_path / file).write_text("x")
    fixed = corrected("gzip", "gzip was cut short", affects=lambda stored: stored.source_files[0].endswith(".gz"))
    run_steps(steps(None), prefix=tmp_path / "store")
    assert run_steps(steps(fixed), prefix=tmp_path / "store").ran == []
    [line] = notices(capsys)
    assert line == "2 cached results may lack a correction (gzip was cut short). To run them again: --rerun '^(a|c)$'"
    assert run_steps(steps(fixed), prefix=tmp_path / "store", rerun=shlex.split(line)[-1]).ran == ["a", "c"]
    assert run_steps(steps(fixed), prefix=tmp_path / "store").ran == []
    assert notices(capsys) == []


def test_corrections_that_would_repeat_training_have_their_own_line_with_the_cost(tmp_path, capsys):
    def steps(*fixes):
        data = copy_step("data", fixed=fixes and fixes[0])
        run = replace(copy_step("run", copy_step("tokens", data.output).output), facts={"gpu_hours": 1200})
        report = copy_step("report", run.output, fixes and fixes[1])
        return [copy_step("card", report.output), replace(copy_step("next"), after=(report,), facts={"gpu_hours": 5})]

    run_steps(steps(), prefix=tmp_path)
    run_steps(steps(corrected("a", "rows were lost"), corrected("b", "a sign was wrong")), prefix=tmp_path)
    assert notices(capsys) == [
        "1 cached result may lack a correction (a sign was wrong). "
        "To run it again, and so perhaps 1 later step: --rerun '^report$'",
        "1 cached result may lack a correction (rows were lost). "
        "To run it again, and so perhaps repeat training (1 run, about 1,200 GPU-hours): --rerun '^data$'",
    ]


@pytest.mark.parametrize("saved_a_part", [True, False])
def test_a_resumed_run_lacks_the_fix_if_its_saved_parts_do(tmp_path, capsys, saved_a_part):
    def before(config, ctx):
        if saved_a_part:
            with ctx.part("first") as folder:
                (folder / "out").write_text("wrong")
        raise ValueError

    @corrected("fix", "it was wrong")
    def after(config, ctx):
        pass

    for fn in (before, after, after):
        run_steps([ExecutorStep("step", fn, version="1")], prefix=tmp_path, check=False)
    assert len(notices(capsys)) == saved_a_part


def test_the_flag_stays_short_for_many_steps_and_selects_no_other():
    reads = [f"data/source-{number}/read" for number in range(300)]
    among = [*reads, "data/source-1/tokens", "a.b", "a+b"]
    assert rerun_flag(reads, among) == "--rerun '^data/.*/read$'"
    for names in (reads[:5], [*reads, "a.b"]):
        pattern = shlex.split(rerun_flag(names, among))[1]
        assert [name for name in among if re.search(pattern, name)] == names
