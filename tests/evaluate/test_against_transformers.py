"""GPT-2 through the evaluate step, and through transformers. The tasks' items are model-written.

MARIN_TEST_TORCH_PYTHON names a Python that has torch and transformers. `-s` shows the figures.
"""

import json
import math
import os
import pydoc_data.topics
import subprocess
from pathlib import Path

import pytest

from marin import run_steps
from marin.data.stored.arrays import read_array
from marin.evaluate import evaluate, read_scores
from marin.train import open_model
from tests.data.corpora import write_source
from tests.data.tasks.test_tasks import QUIZ, write_task

pytestmark = [pytest.mark.optional, pytest.mark.slow, pytest.mark.timeout(3600)]

MODEL = os.environ.get("MARIN_TEST_OPEN_MODEL", "openai-community/gpt2")
TOPICS = ("assert", "assignment", "break", "continue", "del", "global", "if", "lambda", "pass", "while")
DOCUMENTS = [*(pydoc_data.topics.topics[topic] for topic in TOPICS), "Hi", "naïve café: 漢字 🙂\r\n"]
CLOZE = [("The President of the United", " States"), ("Bees make", " marmalade"), ("Salt and", " pepper")]


def test_an_open_model_scores_as_in_transformers(tmp_path):
    python = os.environ.get("MARIN_TEST_TORCH_PYTHON") or pytest.skip("MARIN_TEST_TORCH_PYTHON is not set")
    sets = {
        "text": write_source(tmp_path, "text", DOCUMENTS),
        "quiz": write_task(tmp_path, "quiz", QUIZ),
        "cloze": write_task(tmp_path, "cloze", [{"context": context, "target": word} for context, word in CLOZE]),
    }
    step = evaluate("scores", {"open": open_model("open", MODEL)}, sets)
    result = run_steps([step], prefix=tmp_path / "store", backend="inline")[step]
    scores = read_scores(result)["open"]
    rows = {name: read_array(result.parts[f"model1-{name}"] / "rows.npy") for name in sets}

    pairs = [(f"Question: {item['question']}\nAnswer:", f" {choice}") for item in QUIZ for choice in item["choices"]]
    request = json.dumps({"model": MODEL, "documents": DOCUMENTS, "pairs": pairs + CLOZE})
    command = [python, Path(__file__).with_name("with_transformers.py")]
    documents, choices = json.loads(subprocess.check_output(command, input=request.encode()))

    ours = scores.sets["text"]
    theirs = sum(row["nats"] for row in documents) / math.log(2) / len("".join(DOCUMENTS).encode())
    nats = [*rows["quiz"]["nats"], *rows["cloze"]["nats"]]
    worst = max(abs(own - row["nats"]) for own, row in zip(nats, choices, strict=True))
    print(
        f"\n{ours.bits_per_byte:.7f} bits per byte against {theirs:.7f}, on {ours.tokens} tokens of {ours.bytes} bytes"
    )
    print(f"The longest document has {rows['text']['tokens'].max()} tokens. Choices differ by up to {worst:.1e} nats")
    assert rows["text"]["tokens"].tolist() == [row["tokens"] for row in documents]
    assert rows["text"]["tokens"].max() > scores.context
    assert ours.bits_per_byte == pytest.approx(theirs, rel=0.005)
    assert rows["text"]["nats"] == pytest.approx([row["nats"] for row in documents], rel=1e-3)
    assert worst < 0.01
    assert rows["cloze"]["likeliest"].tolist() == [row["likeliest"] for row in choices[len(pairs) :]]
    assert 0 < scores.tasks["cloze"].accuracy < 1
