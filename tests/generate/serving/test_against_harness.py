"""lm-evaluation-harness, unmodified, through `marin serve`. The tasks' items are made up here.

MARIN_TEST_TORCH_PYTHON names a Python that has `lm-eval[api]`, transformers and torch. `-s` shows the figures.
"""

import json
import os
import random
import subprocess
from dataclasses import dataclass

import pytest
import yaml
from huggingface_hub import snapshot_download

from marin import run_steps
from marin.data import DataSpec, Generation, Task, Template, mix, prepare
from marin.data.stored.arrays import read_array
from marin.evaluate import evaluate, export, read_answers, read_scores
from marin.model import OptimizerConfig, recipe_shape
from marin.train import RunSpec, pretrain
from tests.data.corpora import write_source
from tests.generate.serving.served import command_serving
from tests.train.tiny import UNTRACKED

pytestmark = [pytest.mark.optional, pytest.mark.slow, pytest.mark.timeout(3600)]

OPEN_MODEL = "HuggingFaceTB/SmolLM2-135M"
PROMPT, MAX_TOKENS = "Question: {{ question }}\nAnswer:", 6
HARNESS_TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{ answer }}",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": MAX_TOKENS, "do_sample": False},
        "filter_list": [{"name": "none", "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}]}],
        "metric_list": [{"metric": "exact_match"}],
    },
}


@dataclass
class Found:
    accuracies: tuple[float, float, float]  # of the choices, of those by length, and of the written answers
    logprobs: list[float]
    written: list[str]

    def assert_agrees_with(self, other, label):
        worst = max(abs(own - theirs) for own, theirs in zip(self.logprobs, other.logprobs, strict=True))
        print(f"\n{label}: {self.accuracies} and {other.accuracies}. Choices differ by up to {worst:.1e} nats")
        assert self.accuracies == pytest.approx(other.accuracies, abs=1e-9)
        assert self.written == other.written
        assert worst < 1e-3


def sums(count, seed):
    rng = random.Random(seed)
    for _ in range(count):
        a, b = rng.randrange(10), rng.randrange(10)
        choices = rng.sample([a + b, *rng.sample([n for n in range(19) if n != a + b], 3)], 4)
        item = {"question": f"What is {a} + {b}?", "answer": str(a + b)}
        yield item | {"choices": list(map(str, choices)), "label": choices.index(a + b)}


def write_tasks(folder, count):
    """The same two tasks for the harness, in `folder`, and for Marin."""
    (file := folder / "sums.jsonl").write_text("".join(json.dumps(item) + "\n" for item in sums(count, seed=1)))
    local = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(file)}}, "test_split": "test"}
    for name, settings in HARNESS_TASKS.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name, "doc_to_text": PROMPT} | local | settings))
    writing = Generation(stop=["\n", "."], max_tokens=MAX_TOKENS)
    return {
        "choose": Task(str(file), template=Template(PROMPT, answer="label", choices="choices", answer_is="index")),
        "write": Task(str(file), template=Template(PROMPT, answer="answer"), generate=writing),
    }


def by_marin(result):
    tasks = read_scores(result)["model"].tasks
    accuracies = tasks["choose"].accuracy, tasks["choose"].normalised_accuracy, tasks["write"].accuracy
    logprobs = (-read_array(result.parts["model1-choose"] / "rows.npy")["nats"]).tolist()
    return Found(accuracies, logprobs, [answer.text for answer in read_answers(result, "model", "write")])


@pytest.fixture
def harness(tmp_path):
    python = os.environ.get("MARIN_TEST_TORCH_PYTHON") or pytest.skip("MARIN_TEST_TORCH_PYTHON is not set")

    def run(kind, settings):
        output = tmp_path / f"results{len(list(tmp_path.glob('results*')))}"
        command = [python, "-m", "lm_eval", "--model", kind, "--model_args", settings, "--device", "cpu"]
        command += ["--batch_size", "16"] * (kind == "hf")
        command += ["--include_path", tmp_path, "--tasks", "choose,write", "--log_samples", "--output_path", output]
        offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub"), "PYTHONPATH": ""}
        subprocess.run(command, env=os.environ | offline, stdin=subprocess.DEVNULL, check=True)

        def responses(task):
            rows = map(json.loads, next(output.rglob(f"samples_{task}_*")).read_text().splitlines())
            return [each for row in sorted(rows, key=lambda row: row["doc_id"]) for (each,) in row["resps"]]

        found = json.loads(next(output.rglob("results_*.json")).read_text())["results"]
        accuracies = found["choose"]["acc,none"], found["choose"]["acc_norm,none"], found["write"]["exact_match,none"]
        return Found(accuracies, [float(logprob) for logprob, _ in responses("choose")], responses("write"))

    return run


def test_a_marin_model_scores_as_in_evaluate(tmp_path, harness):
    texts = [
        f"Question: {item['question']}\nAnswer: {item['answer']}.\nNo. {n}" for n, item in enumerate(sums(3000, 0))
    ]
    corpus = prepare(DataSpec({"sums": write_source(tmp_path, "text", texts)}), vocab_size=290, topics=1)
    shape = recipe_shape(32, vocab_size=290, head_size=8, experts=4, experts_per_token=2, context=32, gate_rank=4)
    optimizer = OptimizerConfig(lr=0.03, adam_lr=0.01)
    spec = RunSpec(model=shape, optimizer=optimizer, batch=16, steps=300, pretrain_share=1, operation=UNTRACKED)
    run = pretrain("sums", spec, mix("mix", corpus, tokens=spec.total_tokens, context=32), corpus.eval)
    steps = evaluate("scores", {"model": run}, write_tasks(tmp_path, 100)), export("export", run)
    outcome = run_steps(steps, prefix=tmp_path / "store", backend="inline")
    ours, folder = by_marin(outcome[steps[0]]), outcome[steps[1]].path
    assert all(0 < accuracy < 1 for accuracy in ours.accuracies)

    with command_serving("export", "--prefix", tmp_path / "store", "--truncate") as (_, url):
        settings = f"base_url={url}/completions,model=export,tokenizer={folder},num_concurrent=8"
        for way in ("tokenized_requests=False", "add_bos_token=True"):
            harness("local-completions", f"{settings},{way}").assert_agrees_with(ours, f"{way}, and evaluate")


def test_an_open_model_scores_as_in_the_hf_back_end(tmp_path, harness):
    folder = snapshot_download(OPEN_MODEL, allow_patterns=["*.json", "model.safetensors"])
    write_tasks(tmp_path, 16)
    with command_serving(folder, "--name", "open") as (_, url):
        settings = f"base_url={url}/completions,model=open,tokenizer={folder},add_bos_token=True,num_concurrent=8"
        served = harness("local-completions", settings)
    served.assert_agrees_with(harness("hf", f"pretrained={folder},dtype=float32"), "Served, and hf")
