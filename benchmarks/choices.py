"""Multiple-choice scoring that reads each item's prefix once, beside a pass for each choice. The items are made up.

python benchmarks/choices.py HuggingFaceTB/SmolLM2-135M --context 512
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

import numpy as np

from marin import run_steps
from marin.cli.generate import add_model_arguments, load_text_model
from marin.data import Task
from marin.data.tasks.eval_sets import eval_set
from marin.data.tokens.encoder import Encoder
from marin.data.tokens.tokenizer import TOKENIZER, TokenizerInfo
from marin.evaluate.estimates import task_score

WORDS = "the of a to in is that it for as with on by at from this have or one had not but what all were when we".split()  # noqa: SIM905


def write_items(file: Path, count: int) -> None:
    """About the size of ARC's: a question of 10 to 40 words, and four choices of 1 to 10."""
    rng = random.Random(0)

    def text(fewest: int, most: int) -> str:
        return " ".join(rng.choices(WORDS, k=rng.randint(fewest, most)))

    items = ({"question": text(10, 40), "choices": [text(1, 10) for _ in "ABCD"], "answer": 0} for _ in range(count))
    file.write_text("".join(json.dumps(item) + "\n" for item in items))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.add_argument("--prefix")
    parser.add_argument("--items", type=int, default=16)
    parser.add_argument("--shots", type=int, nargs="+", default=[0, 5])
    arguments = parser.parse_args()
    model = load_text_model(arguments)

    import jax

    from marin.evaluate.likelihood import Scorer

    assert model.folder
    markers = TokenizerInfo(vocab_size=model.network.shape.vocab_size, bos_id=model.bos_id, eos_id=model.eos_id)
    encoder = Encoder((model.folder / TOKENIZER).read_bytes(), markers)
    scorer = Scorer(model, encoder, model.context, lambda _: None)
    with tempfile.TemporaryDirectory() as folder, jax.set_mesh(model._mesh):
        write_items(file := Path(folder, "items.jsonl"), arguments.items)
        for shots in arguments.shots:
            step = eval_set("task", Task(file, shots=shots)).data.step
            assert step
            prompts = run_steps([step], prefix=f"{folder}/store", backend="inline")[step]
            rows, seconds = [], []
            for share in (False, True):
                started = time.process_time()
                rows.append(scorer.choices(prompts, share=share))
                seconds.append(time.process_time() - started)
            apart, shared = rows
            print(
                f"{shots} shots: {seconds[0]:.1f} CPU seconds apart and {seconds[1]:.1f} shared, compiling included: "
                f"{seconds[0] / seconds[1]:.2f} times as fast. The largest difference is "
                f"{np.abs(apart['nats'] - shared['nats']).max():.1e} nats, and the accuracies are "
                f"{task_score(apart, shots).accuracy:.4f} and {task_score(shared, shots).accuracy:.4f}."
            )


if __name__ == "__main__":
    main()
