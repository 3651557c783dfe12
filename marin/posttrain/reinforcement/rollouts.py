"""The sample of its answers that an `rl` step keeps, and their reader."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass

from marin.errors import MarinError
from marin.executor.upkeep.named import Prefix, Result, result_file
from marin.train.records.run_records import FEED

ROLLOUTS_FILE = "rollouts.jsonl"


@dataclass(frozen=True)
class Rollout:
    """An answer that the model wrote for its `step`-th update. `ended` is False if it was cut off."""

    step: int
    where: str  # the prompt's file and line
    prompt: str  # as the model read it, with the template's markers
    answer: str
    tokens: int
    ended: bool
    reward: float
    advantage: float


def rollout_lines(rollouts: Iterable[Rollout]) -> bytes:
    return "".join(json.dumps(asdict(rollout)) + "\n" for rollout in rollouts).encode()


def read_rollouts(result: Result, *, prefix: Prefix = None) -> list[Rollout]:
    """The rollouts that an `rl` step or one of its checkpoints has kept, in order. They are not chosen by reward."""
    file = result_file(result, f"{FEED}/{ROLLOUTS_FILE}", prefix)
    if not file.exists():
        raise MarinError(f"There is no {ROLLOUTS_FILE} in {file.parent}. Give the result of an `rl` step.")
    return [Rollout(**json.loads(line)) for line in file.read_bytes().splitlines()]
