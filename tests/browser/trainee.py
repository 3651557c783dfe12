"""Real training for the browser to watch. As a script: trainee.py FOLDER NAME --prefix ..., which trains for hours."""

import json
import sys
from pathlib import Path

from marin import executor_main
from marin.posttrain import Chats, Preferences, Prompts, dpo, rl, sft
from marin.train import train
from tests.train.tiny import Tiny


def brevity(record, answer):
    return 1 / (1 + len(answer))


def tuned(tiny):
    """A step of each kind of post-training."""
    asked = [f"x + {number}" for number in range(80)]
    records = {
        "chats": [{"prompt": each, "completion": "the hero"} for each in asked],
        "pairs": [{"prompt": each, "chosen": "the hero", "rejected": "None"} for each in asked],
        "prompts": [{"prompt": each} for each in asked],
    }
    for name, rows in records.items():
        (tiny.folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    base = train("base", tiny.spec, tiny.even, tiny.corpus.eval)
    briefly = {"steps": 3, "batch": 4, "context": 64, "lr": 1e-3}
    chat = sft("sft", base, Chats(tiny.folder / "chats.jsonl"), **briefly)
    liked = dpo("dpo", chat, Preferences(tiny.folder / "pairs.jsonl"), **briefly)
    prompts = Prompts(tiny.folder / "prompts.jsonl")
    return [chat, liked, rl("rl", chat, prompts, reward=brevity, group=2, max_tokens=4, **briefly)]


if __name__ == "__main__":
    tiny = Tiny(Path(sys.argv[1]))
    executor_main([train(sys.argv[2], tiny.changed(steps=10**6), tiny.even, tiny.corpus.eval)], argv=sys.argv[3:])
