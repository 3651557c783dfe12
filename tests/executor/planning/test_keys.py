import hashlib
import json
import os
import subprocess
import sys
from dataclasses import dataclass

from marin import ExecutorStep, Input, Resources, source
from marin.executor.planning.keys import Identifier
from marin.markers import unhashed
from marin.model import Part
from tests.executor import golden_steps

# If one of these changes, so does a key in every user's store. Fix the code, not the number.
GOLDEN = {
    "versioned": "88513d16fc276d5ea728db36e0798119",
    "versioned-config": "9f0ee8effd2b930c02ee108c82fbdcbc",
    "function": "34cadaf9a3e30a36c1e7ff8a140cd2fc",
    "partial": "ae0a116dce0ea780f5d6dc6fb0868bf6",
    "closure": "817f74a5fe6675af6233f81e0f42c3a6",
    "code-in-config": "d68b2476dc47d3308de92966326ec785",
}


@dataclass(frozen=True)
class Config:
    text: Input
    lr: float = 0.003
    cache: Input | None = unhashed(None)


def train(config, ctx): ...


def identify(name="train", config=None, **settings):
    return Identifier().identify(ExecutorStep(name, train, config or Config(source("web")), **settings))


def test_golden_keys_hold_when_imported():
    assert golden_steps.keys() == GOLDEN


def test_golden_keys_hold_in_a_script_copied_elsewhere_with_another_hash_seed(tmp_path):
    script = tmp_path / "renamed.py"
    with open(golden_steps.__file__, "rb") as original:
        script.write_bytes(original.read().replace(b"\n", b"\r\n"))
    printed = subprocess.check_output([sys.executable, script], env={**os.environ, "PYTHONHASHSEED": "7"})
    assert json.loads(printed) == GOLDEN


def test_a_key_can_be_worked_out_from_the_manual():
    def digest(value):
        return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:32]

    recipe = digest([1, {"lr": 0.003, "text": {"$input": True}}, {"fn": "1"}, digest([])])
    assert digest(["versioned", digest([recipe, {"text": "0" * 32}])]) == GOLDEN["versioned"]


def test_an_input_counts_by_content_and_not_by_where_it_came_from():
    key = identify().key({"text": "a"})
    assert identify(config=Config(ExecutorStep("other", train).output, cache=source("x"))).key({"text": "a"}) == key
    assert identify().key({"text": "b"}) != key


def test_placement_order_and_facts_are_not_in_the_key():
    placed = identify(resources=Resources(gpu=8), after=[ExecutorStep("first", train)], retries=3, facts={"n": 1})
    assert placed.key({"text": "a"}) == identify().key({"text": "a"})


def test_a_renamed_step_has_another_key_but_can_be_recognised():
    old, new = identify("old"), identify("new")
    assert old.key({"text": "a"}) != new.key({"text": "a"})
    assert old.nameless_key({"text": "a"}) == new.nameless_key({"text": "a"})


def test_every_cause_of_a_new_key_is_explained():
    old = json.loads(json.dumps(identify(version="1").record({"text": "a"}, {"text": "data/web"})))
    new = identify(config=Config(source("web"), lr=0.002), version="2")

    assert new.explain(old, {"text": "b"}, {"text": "data/web"}) == [
        "lr: 0.003 -> 0.002",
        "input data/web changed",
        "version: 1 -> 2",
    ]
    assert identify(version="1").explain(old, {"text": "b"}, {"text": "data/code"}) == ["text: data/web -> data/code"]
    assert identify(version="1").explain(old, {}, {"text": "data/web"}) == []


def test_credentials_in_unhashed_fields_stay_out_of_the_record():
    secrets = {"hub_token": "hf_abc", "tokenizer": "gpt2", "urls": ["https://me:word@host/file"]}
    record = identify(config=Config(source("web"), cache=secrets)).record({"text": "a"}, {})
    assert record["unhashed"]["cache"] == {
        "hub_token": "<hidden>",
        "tokenizer": "gpt2",
        "urls": ["https://<hidden>@host/file"],
    }


def test_one_name_and_version_do_not_make_two_functions_one_step():
    other = Identifier().identify(ExecutorStep("train", print, Config(source("web")), version="1"))
    assert identify(version="1").same_as(identify(version="1"))
    assert not identify(version="1").same_as(other)


def test_the_private_module_of_one_of_marins_classes_is_in_no_key(monkeypatch):
    class Mine(Part): ...

    before = identify(config=[Mine]).key({})
    monkeypatch.setattr(Part, "__module__", "marin.model.config")
    assert identify(config=[Mine]).key({}) == before
