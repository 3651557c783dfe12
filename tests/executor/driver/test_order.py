"""Which of the steps that are ready starts first."""

from dataclasses import dataclass

import pytest

from marin import ExecutorStep, Input, Resources, run_steps


@dataclass(frozen=True)
class Config:
    earlier: Input | None = None


def write_name(config, ctx):
    (ctx.output / "name").write_text(ctx.name)


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [(0, ["large", "its_end", "small", "plain"]), (1, ["plain", "small", "large", "its_end"])],
)
def test_long_steps_go_first_only_on_cpus(gpus, expected, tmp_path):
    def step(name, flops=None, earlier=None):
        facts = {"flops": flops} if flops else {}
        return ExecutorStep(name, write_name, Config(earlier), facts=facts, resources=Resources(gpu=gpus))

    steps = [step("plain"), step("small", 5), step("its_end", 1, step("large", 9).output)]
    store = run_steps(steps, prefix=tmp_path, backend="inline").store
    assert sorted(expected, key=lambda name: store.current(name).result.start.time) == expected
