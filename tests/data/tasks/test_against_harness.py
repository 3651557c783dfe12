"""The `harness:` shapes against lm-evaluation-harness itself, offline.

MARIN_TEST_HARNESS_PYTHON names a Python that has `lm-eval`. It needs no torch.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

from marin.data.tasks.harness import MMLU_SUBJECTS
from tests.data.tasks.published import SETS, mmlu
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


def test_prompts_answers_and_lengths_are_the_harnesses(tmp_path):
    python = os.environ.get("MARIN_TEST_HARNESS_PYTHON") or pytest.skip("MARIN_TEST_HARNESS_PYTHON is not set")
    shapes, given = zip(*cases(), strict=True)
    (tmp_path / "cases.json").write_text(json.dumps(given))
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub"), "PYTHONPATH": ""}
    command = [python, Path(__file__).with_name("with_harness.py"), tmp_path / "cases.json"]
    printed = subprocess.run(command, env=os.environ | offline, stdout=subprocess.PIPE, check=True).stdout

    for number, (shape, case, theirs) in enumerate(zip(shapes, given, json.loads(printed), strict=True)):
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
