"""A step's scratch folder outlives neither the step nor, if that is killed, the start of the next one."""

from tests.executor.stories import wait_until

FILLING = """
    def fill(config, ctx):
        (ctx.scratch / "locked").mkdir()
        (ctx.scratch / "locked" / ctx.name).touch()
        (ctx.scratch / "locked").chmod(0o500)
        wait_until(lambda: stage.cued("go"))
"""


def test_the_next_step_removes_a_killed_steps_scratch_and_no_other(drivers, stage, tmp_path):
    def start(name, fn):
        script = drivers.script(f"[stage.step({name!r}, {fn})]", FILLING, f"{name}.py")
        return drivers.start(script, "--backend", "inline", environment={"TMPDIR": str(temporary)})

    def left():
        return sorted(file.name for file in temporary.glob("*/locked/*"))

    (temporary := tmp_path / "tmp").mkdir()
    killed, alive = start("killed", "fill"), start("alive", "fill")
    wait_until(lambda: left() == ["alive", "killed"])
    killed.process.kill()
    killed.wait()
    start("other", "write").succeeds()
    assert left() == ["alive"]
    stage.cue("go")
    alive.succeeds()
    assert list(temporary.iterdir()) == []
