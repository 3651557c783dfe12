"""Real training for the browser to watch.

Usage: trainee.py FOLDER NAME --prefix ... The name "tuned" runs post-training, and any other a run that takes hours.
"""

import json
import sys
from pathlib import Path

from marin import executor_main
from marin.posttrain import Chats, Prompts, rl, sft
from marin.train import train
from tests.train.tiny import Tiny


def brevity(record, answer):
    return 1 / (1 + len(answer))


def tuned(tiny):
    """Post-training on given answers, and then on the model's own."""
    asked = [f"x + {number}" for number in range(80)]
    records = {
        "chats": [{"prompt": each, "completion": "the hero"} for each in asked],
        "prompts": [{"prompt": each} for each in asked],
    }
    for name, rows in records.items():
        (tiny.folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    base = train("base", tiny.spec, tiny.even, tiny.corpus.eval)
    briefly = {"steps": 3, "batch": 4, "context": 64, "lr": 1e-3}
    chat = sft("sft", base, Chats(tiny.folder / "chats.jsonl"), **briefly)
    prompts = Prompts(tiny.folder / "prompts.jsonl")
    return [chat, rl("rl", chat, prompts, reward=brevity, group=2, max_tokens=4, **briefly)]


if __name__ == "__main__":
    tiny = Tiny(Path(sys.argv[1]))
    endless = train(sys.argv[2], tiny.changed(steps=10**6), tiny.even, tiny.corpus.eval)
    executor_main(tuned(tiny) if endless.name == "tuned" else [endless], argv=sys.argv[3:])
