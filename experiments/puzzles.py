"""Small problems that a miniature can learn and a program can check: putting capitals in alphabetical order.

The prompt `sort:QDKAB` has the answer `ABDKQ`. Each set of letters is used once, in one order, so no answer to a
held-out problem is in any stage's data. Short and long problems are equally common, which keeps some within a model's
reach and others beyond it.
"""

import hashlib
import itertools
import json
import random
import string
from collections.abc import Iterator
from dataclasses import dataclass

from marin import Context

SHORTEST, LONGEST = 3, 7


@dataclass(frozen=True)
class Puzzles:
    """How many problems each file gets."""

    chats: int  # with their answers, for SFT
    pairs: int  # with a right and a wrong answer, for DPO
    prompts: int  # with an answer that only the reward sees, for RL
    spare: int  # further ones in each of those three files, which the stage holds out to draw its own curve
    held_out: int
    seed: int = 0


def is_held_out(answer: str) -> bool:
    """A fifth of the problems are. It does not depend on the seed, so no seed trains on what another holds out."""
    return hashlib.sha256(answer.encode()).digest()[0] % 10 < 2


def problems(dice: random.Random, held_out: bool) -> Iterator[tuple[str, str]]:
    """Endless prompts with their answers. The shortest become rare as their sets of letters are used up."""
    used = set()
    while True:
        letters = dice.sample(string.ascii_uppercase, dice.randint(SHORTEST, LONGEST))
        answer = "".join(sorted(letters))
        if answer not in used and is_held_out(answer) == held_out:
            used.add(answer)
            yield "sort:" + "".join(letters), answer


def write_puzzles(config: Puzzles, ctx: Context) -> None:
    dice = random.Random(config.seed)
    held_out, others = problems(dice, held_out=True), problems(dice, held_out=False)

    def with_two_swapped(answer: str) -> str:
        at = dice.randrange(len(answer) - 1)
        return answer[:at] + answer[at + 1] + answer[at] + answer[at + 2 :]

    take, spare = itertools.islice, config.spare
    files = {
        "held_out": [{"prompt": prompt, "answer": answer} for prompt, answer in take(held_out, config.held_out)],
        "chats": [{"prompt": prompt, "completion": answer} for prompt, answer in take(others, config.chats + spare)],
        "pairs": [
            {"prompt": prompt, "chosen": answer, "rejected": with_two_swapped(answer)}
            for prompt, answer in take(others, config.pairs + spare)
        ],
        "prompts": [{"prompt": prompt, "answer": answer} for prompt, answer in take(others, config.prompts + spare)],
    }
    for name, records in files.items():
        (ctx.output / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
