"""What a plan decides and says, and what it refuses."""

import json
import os
import time

import pytest

from marin import ExecutorStep, Lost, MarinError, Resources, executor_main, run_steps, source
from marin.executor import Store
from marin.executor.store import sources
from tests.executor.stories import begin, commit, finish, text_of, write


@pytest.fixture
def prefix(tmp_path):
    return tmp_path / "store"


def test_a_dry_run_prints_only_json_and_writes_nothing(prefix, stage, capfd):
    first = stage.step("first", facts={"tokens": 10})

    def build():
        print("a remark")
        return [stage.step("second", write, first.output)]

    executor_main(build, argv=["--prefix", str(prefix), "--dry-run", "--json"])
    assert json.loads(capfd.readouterr().out) == {
        "steps": [
            {"name": "first", "state": "run", "reason": "new", "path": None, "facts": {"tokens": 10}},
            {"name": "second", "state": "waits", "reason": "new; waits for first", "path": None, "facts": {}},
        ]
    }
    assert not prefix.exists()
    path = run_steps([first], prefix=prefix)[first].path
    assert run_steps([first], prefix=prefix, dry_run=True).as_json()["steps"][0]["path"] == str(path)


def test_the_plan_gives_causes_and_prices(prefix, stage, tmp_path):
    (data := tmp_path / "data.txt").write_text("a")

    def steps(count):
        read = stage.step("read", write, source(data))
        return [stage.step("train", write, read.output, count=count, facts={"gpu_hours": 120.0})]

    run_steps(steps(3), prefix=prefix)
    data.write_text("b")
    assert run_steps(steps(2), prefix=prefix, dry_run=True).reasons == {
        "read": f"input {data} changed",
        "train": "count: 3 -> 2; waits for read; about 120 GPU-hours",
    }
    run_steps(steps(3), prefix=prefix, run_only="read")
    assert run_steps(steps(3), prefix=prefix, dry_run=True).reasons["train"].startswith("input read changed")


def test_the_same_bytes_leave_everything_downstream_cached(prefix, stage):
    def steps(count):
        return [stage.step("second", write, stage.step("first", text="same", count=count).output)]

    run_steps(steps(1), prefix=prefix)
    outcome = run_steps(steps(2), prefix=prefix)
    assert outcome.states == {"first": "done", "second": "cached"}
    assert [step["key"] for step in Store(prefix).last_launch().steps.values()] == [
        outcome[name].path.parent.name for name in ("first", "second")
    ]


def test_a_file_of_an_output_counts_alone(prefix, stage):
    def two_files(config, ctx):
        (ctx.output / "steady").write_text("steady")
        (ctx.output / "moving").write_text(config.text)

    def steps(text, file):
        return [stage.step("reader", write, stage.step("writer", two_files, text=text).output / file)]

    run_steps(steps("a", "steady"), prefix=prefix)
    assert run_steps(steps("b", "steady"), prefix=prefix).ran == ["writer"]
    with pytest.raises(MarinError, match=r"needs writer/typo.*It wrote: moving, steady"):
        run_steps(steps("b", "typo"), prefix=prefix)


def test_after_holds_back_only_the_first_attempt_and_is_remembered(prefix, stage):
    def hero_fn(config, ctx):
        stage = begin(config, ctx)
        (ctx.logs / "metrics").write_text(str(ctx.attempt))
        assert not stage.cued("break hero")
        earlier = [(logs / "metrics").read_text() for logs in ctx.earlier_logs]
        (ctx.output / "out.txt").write_text(f"{text_of(ctx.after['forecast'])} {earlier}")

    def report_fn(config, ctx):
        (ctx.output / "out.txt").write_text(text_of(config.inputs[0].after["forecast"]))

    def steps(forecast):
        hero = stage.step("hero", hero_fn, after=[stage.step("forecast", text=forecast)])
        return [stage.step("report", report_fn, hero.output)]

    stage.cue("break forecast")
    assert run_steps(steps("old"), prefix=prefix, check=False).states["hero"] == "blocked"
    stage.uncue("break forecast")
    stage.cue("break hero")
    run_steps(steps("old"), prefix=prefix, check=False)
    stage.uncue("break hero")
    outcome = run_steps(steps("new"), prefix=prefix)
    assert (text_of(outcome["hero"]), text_of(outcome["report"])) == ("old ['1']", "old")
    assert run_steps(steps("newer"), prefix=prefix).ran == ["forecast"]


def test_a_bug_is_retried_only_as_often_as_the_step_asks(prefix, stage):
    stage.cue("break once")
    stage.cue("break thrice")
    run_steps([stage.step("once"), stage.step("thrice", retries=2)], prefix=prefix, check=False)
    assert (len(stage.notes("once")), len(stage.notes("thrice"))) == (1, 3)


def test_a_fault_of_the_machines_spends_no_retry_but_fruitless_restarts_stop(prefix, stage):
    def unlucky(config, ctx):
        begin(config, ctx)
        if ctx.attempt <= config.count:
            raise Lost("a link went down")

    steps = [stage.step("twice", unlucky, count=2), stage.step("always", unlucky, count=99)]
    outcome = run_steps(steps, prefix=prefix, check=False)
    assert (outcome.ran, len(stage.notes("always"))) == (["twice"], 4)
    assert outcome.failures["always"].endswith("a link went down")


def test_a_failure_shows_the_step_the_error_and_the_log(prefix, stage, capfd):
    stage.cue("break bad")
    with pytest.raises(SystemExit, match="1"):
        executor_main([stage.step("bad")], summary=pytest.fail, argv=["--prefix", str(prefix), "--backend", "inline"])
    errors = capfd.readouterr().err
    assert "bad: ValueError: it broke" in errors
    with open(errors.split("log: ")[1].splitlines()[0]) as log:
        assert "Traceback" in log.read()


def test_a_warning_is_printed_and_kept(prefix, capfd):
    run_steps([ExecutorStep("mix", lambda config, ctx: ctx.warn("web is repeated"))], prefix=prefix)
    assert "\n  warning: web is repeated\n" in capfd.readouterr().out
    assert Store(prefix).current("mix").result.end.warnings == ["web is repeated"]


def test_every_spelling_of_a_prefix_is_one_store(prefix, stage, monkeypatch):
    monkeypatch.chdir(prefix.parent)
    os.symlink(prefix, "link")
    step = stage.step("step")
    spellings = [None, "store", "./store/", f"{prefix}/", f"file://{prefix}", "link"]
    assert len({run_steps([step], prefix=spelling)[step].path for spelling in spellings}) == 1
    assert len(stage.notes("step")) == 1


@pytest.mark.parametrize(
    "name", ["../up", "/root", "a//b", "a/./b", "", "_runs", "a b", "a\n", "x" * 300, "a/" + "0" * 32]
)
def test_a_name_that_could_leave_the_prefix_is_refused(name):
    with pytest.raises(MarinError, match="name"):
        ExecutorStep(name, write)


@pytest.mark.parametrize("needs", [{"cpu": -1}, {"memory": "lots"}, {"gpu": 1.5}, {"nodes": 3, "nodes_per_domain": 2}])
def test_impossible_resources_are_refused(needs):
    with pytest.raises(MarinError):
        Resources(**needs)


@pytest.mark.parametrize(
    ("bad", "flags", "message"),
    [
        (lambda stage: stage.step("fine", text="other"), [], "Two different steps are named fine"),
        (lambda stage: stage.step("bad", write, stage.step("fine").output, source("gone.txt")), [], "does not exist"),
        (lambda stage: stage.step("bad", write, source("*.nothing")), [], "matches no file"),
        (lambda stage: "a string", [], "Expected a list of steps"),
        (lambda stage: stage.step("fine"), ["--rerun", "typo"], "matches no step"),
        (lambda stage: stage.step("fine"), ["--run_only", "("], "not a regular expression"),
        (lambda stage: stage.step("fine"), ["--prefix", "/dev/null/store"], "Cannot use the store"),
        (lambda stage: stage.step("fine"), ["--prefix", __file__, "--dry_run"], "is a file"),
    ],
)
def test_refusals_come_before_anything_runs(prefix, stage, capfd, bad, flags, message):
    with pytest.raises(SystemExit, match="2"):
        executor_main([stage.step("fine"), bad(stage)], argv=["--prefix", str(prefix), "--backend", "inline", *flags])
    assert message in capfd.readouterr().err
    assert stage.notes("fine") == []


def test_a_function_whose_body_would_not_run_fails(prefix):
    async def never(config, ctx):
        yield

    with pytest.raises(MarinError, match="its body never ran"):
        run_steps([ExecutorStep("never", never)], prefix=prefix)


def test_an_input_has_no_location_while_declaring(stage):
    with pytest.raises(MarinError, match="read it inside that step"):
        _ = stage.step("step").output.path


def test_a_source_that_changes_under_a_step_yields_no_part_and_no_result(prefix, stage, tmp_path):
    def meddle(config, ctx):
        config.inputs[0].path.write_text("changed")
        if config.count:
            commit(ctx, "tainted")
        finish(config, ctx)

    for count in (0, 1):
        (data := tmp_path / "data.txt").write_text("planned")
        with pytest.raises(MarinError, match="has changed since the plan"):
            run_steps([stage.step("meddle", meddle, source(data), count=count)], prefix=prefix)
        assert Store(prefix).current("meddle").last.parts == {}


def test_a_step_that_writes_to_its_input_fails(prefix, stage):
    def meddle(config, ctx):
        config.inputs[0].files[0].write_text("b")

    with pytest.raises(MarinError, match="Steps must only read inputs"):
        run_steps([stage.step("meddle", meddle, stage.step("first", text="a").output)], prefix=prefix)


def test_an_empty_result_has_its_folder_even_after_a_copy_has_lost_it(prefix, stage):
    def list_folder(config, ctx):
        assert list(config.inputs[0].path.iterdir()) == []

    empty = stage.step("empty", begin)
    run_steps([empty], prefix=prefix)[empty].path.rmdir()
    assert run_steps([stage.step("reader", list_folder, empty.output)], prefix=prefix).ran == ["reader"]


def test_a_source_that_takes_in_the_store_is_refused(prefix, stage):
    (prefix.parent / "data.txt").write_text("a")
    with pytest.raises(MarinError, match="takes in the store"):
        run_steps([stage.step("read", write, source(prefix.parent))], prefix=prefix)


def test_checksums_are_cached_but_a_restored_mtime_hides_nothing(prefix, stage, tmp_path, monkeypatch):
    (data := tmp_path / "data[1].txt").write_text("old")
    step = stage.step("read", write, source(data))
    monkeypatch.setattr(sources, "_SETTLED_NANOSECONDS", 0)
    time.sleep(0.05)
    run_steps([step], prefix=prefix)
    with monkeypatch.context() as patch:
        patch.setattr(sources, "checksum", pytest.fail)
        assert run_steps([step], prefix=prefix).ran == []
    before = data.stat()
    data.write_text("new")
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert text_of(run_steps([step], prefix=prefix)[step]) == "new"


def test_planning_does_not_touch_a_pinned_source(prefix, stage, tmp_path):
    def step(pin):
        return stage.step("read", write, source(tmp_path / "*.txt", pin=pin))

    (tmp_path / "data.txt").write_text("a")
    assert text_of(run_steps([step("v1")], prefix=prefix)["read"]) == "a"
    (tmp_path / "data.txt").unlink()
    assert [run_steps([step(pin)], prefix=prefix, dry_run=True).states["read"] for pin in ("v1", "v2")] == [
        "cached",
        "run",
    ]


def test_deep_diamonds_need_no_recursion(prefix, stage):
    layer = [stage.step("root")]
    for depth in range(1500):
        layer = [stage.step(f"{side}{depth}", write, *(step.output for step in layer)) for side in "lr"]
    assert len(run_steps(layer, prefix=prefix, dry_run=True).states) == 3001


def test_nothing_to_do_imports_nothing_heavy(prefix, stage, drivers):
    run_steps([stage.step("step")], prefix=prefix)
    check = "lambda outcome: print('heavy:', {'ray', 'fsspec', 'upath', 'rich', 'numpy'} & set(sys.modules))"
    driver = drivers.start(drivers.script(f"[stage.step('step')], summary={check}"), "--prefix", prefix)
    assert "heavy: set()" in driver.succeeds().output
