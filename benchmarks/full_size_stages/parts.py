"""What the executor pays for each part of a step, apart from the part's own work."""

import time

from full_size_stages import SHARDS, Meter, Scenario
from marin import Context, ExecutorStep, run_steps, source

_SETTLING_SECONDS = 2.2  # the checksum of a younger file is not remembered


def write_nothing(argument: None, folder: object) -> None:
    pass


def commit_and_prune(parts: int, meter: Meter) -> None:
    """A step with as many input files as parts. No step of the real run has more parts than there are shards."""
    (files := meter.folder / "files").mkdir()
    names = [f"part-{number:06d}" for number in range(parts)]
    for name in names:
        (files / name).write_text(name)
    time.sleep(_SETTLING_SECONDS)

    def step(config: object, ctx: Context) -> None:
        with meter.stage("Commit parts", parts, "parts", real=SHARDS):
            ctx.map_parts(write_nothing, dict.fromkeys(names))
        with meter.stage("Prune parts", parts, "parts", real=SHARDS):
            for name in names:
                ctx.prune(name)
            with ctx.part("last"):  # a commit deletes what was pruned before it
                pass

    run_steps([ExecutorStep("parts", step, source(str(files)), version="1")], prefix=meter.prefix, backend="inline")


SCENARIOS = [Scenario(commit_and_prune, 300)]
