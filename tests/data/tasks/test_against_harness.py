"""The `harness:` shapes against lm-evaluation-harness itself, offline.

MARIN_TEST_HARNESS_PYTHON names a Python that has `lm-eval`. It needs no torch.
"""

import dataclasses
import json
import os
import random
import subprocess
from pathlib import Path

import pytest

from marin.data.tasks.answers import FLEXIBLE
from marin.data.tasks.eval_sets import eval_set
from marin.data.tasks.harness import MMLU_SUBJECTS
from marin.evaluate.answers.judging import judge
from tests.data.tasks.published import SETS, gsm8k, mmlu
from tests.data.tasks.test_tasks import prompts_of, write_task

pytestmark = [pytest.mark.optional, pytest.mark.timeout(1800)]


def cases():
    for shape, (name, record) in SETS.items():
        items, examples = list(map(record, range(4))), list(map(record, range(4, 12)))
        # The harness cannot give AGIEval examples, and takes those of lambada_openai from its items.
        for shots in (0,) if shape.startswith(("agieval", "lambada_openai")) else (0, 3):
            yield shape, {"name": name, "items": items, "examples": examples, "shots": shots}
    for subject in MMLU_SUBJECTS:
        items = [mmlu(0) | {"subject": subject}]
        yield "mmlu", {"name": f"mmlu_{subject}", "items": items, "examples": items, "shots": 0}


def in_harness(tmp_path, given):
    python = os.environ.get("MARIN_TEST_HARNESS_PYTHON") or pytest.skip("MARIN_TEST_HARNESS_PYTHON is not set")
    (tmp_path / "cases.json").write_text(json.dumps(given))
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub"), "PYTHONPATH": ""}
    command = [python, Path(__file__).with_name("with_harness.py"), tmp_path / "cases.json"]
    return json.loads(subprocess.run(command, env=os.environ | offline, stdout=subprocess.PIPE, check=True).stdout)


def test_gsm8k_is_asked_and_judged_as_the_harness_does(tmp_path):
    rng, pieces = (
        random.Random(0),
        ["#### ", "####", "1,040", "1040", "1092", ".", ".0", ",", "$", "-", " ", "\n", "so"],
    )
    texts = ["".join(rng.choices(pieces, k=rng.randint(0, 5))) for _ in range(2000)]
    items, examples = list(map(gsm8k, range(3))), list(map(gsm8k, range(3, 12)))
    (theirs,) = in_harness(tmp_path, [dict(name="gsm8k", items=items, examples=examples, shots=5, texts=texts)])

    examples_url = write_task(tmp_path, "examples", examples).url
    task = write_task(tmp_path, "items", items, shape="harness:gsm8k", shots=5, examples=examples_url)
    given = eval_set("task", task)
    filters = {"strict-match": given.judging, "flexible-extract": dataclasses.replace(given.judging, extract=FLEXIBLE)}
    for prompt, expected in zip(prompts_of(tmp_path, task), theirs, strict=True):
        asked, settings = expected["request"]
        assert (prompt.shared, list(given.writing.stop)) == (asked, settings["until"])
        scores = [{name: judge(text, prompt, each)[1] for name, each in filters.items()} for text in texts]
        assert scores == expected["scores"]
    assert all(sum(scores[name] for scores in theirs[0]["scores"]) > 10 for name in filters)


def test_prompts_answers_and_lengths_are_the_harnesses(tmp_path):
    shapes, given = zip(*cases(), strict=True)
    for number, (shape, case, theirs) in enumerate(zip(shapes, given, in_harness(tmp_path, given), strict=True)):
        settings = {"shape": f"harness:{shape}", "shots": case["shots"]}
        if case["shots"]:
            settings["examples"] = write_task(tmp_path, f"examples{number}", case["examples"]).url
        prompts = prompts_of(tmp_path, write_task(tmp_path, f"items{number}", case["items"], **settings))
        for prompt, expected in zip(prompts, theirs, strict=True):
            pairs = zip(prompt.openings, prompt.continuations, strict=True)
            assert [[prompt.shared + opening, rest] for opening, rest in pairs] == expected["pairs"], settings
            assert [prompt.answer, *prompt.also_right] == expected["right"], settings
            if expected["lengths"]:
                assert list(map(prompt.length, range(len(prompt.openings)))) == expected["lengths"], settings
