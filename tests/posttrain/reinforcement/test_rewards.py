"""Rewards: the built-in ones, and what becomes of one that misbehaves."""

import importlib
import math
import os
import re
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from marin import MarinError
from marin.posttrain import Match
from marin.posttrain.reinforcement.judges import Judges, RewardError


@pytest.mark.parametrize(
    ("reward", "record", "answer", "expected"),
    [
        (Match("exact"), {"answer": "Paris"}, " Paris\n", 1),
        (Match("exact"), {"answer": "Paris"}, "It is Paris", 0),
        (Match("exact"), {"Answer ": ["NYC", "New York"]}, "New York", 1),
        (Match("exact", field="city"), {"answer": "x", "city": "Rome"}, "Rome", 1),
        (Match("numeric"), {"answer": 1000}, "So it makes 1,000.0 in all.", 1),
        (Match("numeric"), {"answer": "2 + 3 = 5\n#### 5"}, "5, or perhaps 6", 0),
        (Match("numeric"), {"solution": "Step 1", "answer": 0}, "0", 1),
        (Match("numeric"), {"answer": 7}, "", 0),
        (Match("exact"), {"answer": ["Paris", ""]}, "", 0),
    ],
)
def test_an_answer_is_compared_with_the_records(reward, record, answer, expected):
    assert reward(record, answer) == expected


@pytest.mark.parametrize(
    ("record", "complaint"),
    [
        ({"result": 3}, "no 'answer'.*are result"),
        ({"answer": "many"}, "no number"),
        ({"answer": {}}, "not a text"),
        ({"answer": " "}, "is empty"),
    ],
)
def test_a_record_that_no_answer_could_match_is_refused(record, complaint):
    with pytest.raises(MarinError, match=complaint):
        Match("numeric")(record, "3")


def unruly():
    """It is made in a function, so that it travels whole and its process need not import this module."""

    def reward(record, answer):
        if answer == "hang":
            record["child"].write_text(str(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)"]).pid))
            re.match(r"(a+)+$", "a" * 80 + "b")  # holds the interpreter's lock
        record["calls"] += 1
        acts = {"raise": lambda: 1 / 0, "exit": sys.exit, "die": lambda: os._exit(3), "calls": lambda: record["calls"]}
        values = {"nan": math.nan, "inf": -math.inf, "text": "1", "yes": True}
        values |= {"tensor": type("Tensor", (), {"__float__": lambda _: [][0]})(), "seed": sys.flags.hash_randomization}
        return acts[answer]() if answer in acts else values.get(answer)

    return reward


def asked(*answers, **record):
    record["calls"] = 0
    return [(record, answer) for answer in answers]


def test_what_is_not_a_finite_number_is_reported_with_the_index_of_its_answer():
    with Judges(unruly(), timeout=60) as judges:
        assert judges.score(asked("calls", "yes", "calls", "seed")) == [1, 1, 1, 0]
        for answer, complaint in {
            "raise": r"raised ZeroDivisionError: division by zero\n(.*\n)*.*test_rewards.py",
            "exit": "raised SystemExit",
            "nan": "returned nan",
            "inf": "returned -inf",
            "text": "returned '1'",
            "tensor": "returned <",
            "forgotten": "returned None",
            "die": "ended its process with status 3",
        }.items():
            with pytest.raises(RewardError, match=complaint) as caught:
                judges.score(asked("yes", answer))
            assert caught.value.index == 1
        with pytest.raises(RewardError, match="ended its process"):  # as after it was killed between two updates
            judges.score(asked("yes"))


def test_a_reward_is_refused_if_its_process_would_see_other_constants_than_its_key(tmp_path, monkeypatch):
    (tmp_path / "marking.py").write_text("BONUS = 1\n\n\ndef reward(record, answer):\n    return BONUS\n")
    monkeypatch.syspath_prepend(tmp_path)
    marking = importlib.import_module("marking")
    monkeypatch.setitem(sys.modules, "marking", sys.modules.pop("marking"))  # so that it is forgotten afterwards
    marking.BONUS = 3
    with Judges(marking.reward, timeout=60) as judges, pytest.raises(MarinError, match=r"marking\.BONUS differs"):
        judges.score(asked("yes"))


def require_ended(pid):
    deadline = time.monotonic() + 30
    while psutil.pid_exists(pid) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not psutil.pid_exists(pid)


def test_a_step_that_is_killed_leaves_nothing_of_its_reward_running():
    step = """
import os, subprocess
from marin.posttrain.reinforcement.judges import Judges

def reward(record, answer):
    child = subprocess.Popen(["sleep", "99"])
    print(os.getpid(), child.pid, flush=True)
    child.wait()

Judges(reward, timeout=99).score([({}, "")])
"""
    with subprocess.Popen([sys.executable, "-c", step], stdout=subprocess.PIPE) as process:
        judge, child = map(int, process.stdout.readline().split())
        process.kill()
    require_ended(judge)
    require_ended(child)


def test_a_reward_that_hangs_is_stopped_with_all_that_it_started(tmp_path):
    with Judges(unruly(), timeout=2, count=2) as judges:
        with pytest.raises(
            RewardError, match=r"did not return within 2 s(.*\n)*.*test_rewards.py.* in reward"
        ) as caught:
            judges.score(asked("yes", "yes", "yes", "hang", child=tmp_path / "pid"))
        assert caught.value.index == 3
    require_ended(int((tmp_path / "pid").read_text()))


def test_advantages_are_standard_scores_within_each_group_at_any_scale():
    from marin.posttrain.reinforcement.policy import advantages

    one_right = np.array([1, 0, 0, 0.0])
    found = advantages(np.stack([one_right, 1e308 * one_right, 1e-300 * one_right, one_right - 50]))
    assert found == pytest.approx(np.tile((one_right - 0.25) / one_right.std(), (4, 1)))
    assert not advantages(np.array([[0.1] * 3, [0.0] * 3, [-1e308] * 3])).any()
