"""The samples step and `marin generate`."""

import json
import shutil
import subprocess
import sys

import pytest

from marin import MarinError
from marin.cli import main
from marin.cli.generate import for_terminal
from marin.evaluate import read_samples, sample
from marin.executor.upkeep.catalog import find
from marin.train import checkpoint

pytestmark = pytest.mark.slow


def test_greedy_text_follows_the_logits_as_the_window_slides(model):
    ids = model.encode("the ladder")
    for _ in range(24):
        ids.append(int(model.logits(ids[-model.context :])[-1].argmax()))
    assert "the ladder" + model.generate("the ladder", temperature=0, max_tokens=24) == model.tokenizer.decode(ids)


def test_samples_are_seeded_and_the_command_repeats_them(home, model, generate):
    prompts = ["def", "the hero " * 20, "def"]
    samples = read_samples(home.result(sample("home/samples", home.last, prompts=prompts, max_tokens=12, seed=3)))
    assert [each.prompt for each in samples] == prompts
    assert samples[0].completion != samples[2].completion
    assert samples[0].completion != model.generate("def", max_tokens=12, seed=4)
    for source in ("home", "home/export", home.folder):
        assert generate(source, "def", "--max_tokens", 12, "--seed", 3).out == for_terminal(
            f"def{samples[0].completion}\n"
        )
    printed = generate(home.folder, prompts[1], "--max-tokens", 12, "--seed", 3, "--json")
    assert json.loads(printed.out) == vars(samples[1])
    assert "sees only the last 16" in printed.err


def test_a_stop_string_cuts_the_text_that_would_have_come(home, model, generate):
    (whole,) = model.complete(["def"], max_tokens=12, temperature=0, slots=1)
    stop = whole.text[3:5]
    expected = whole.text.partition(stop)[0]
    assert model.generate("def", max_tokens=12, temperature=0, stop=[stop]) == expected
    printed = generate("home", "def", "--max_tokens", 12, "--temperature", 0, f"--stop={stop}", "--json")
    step = sample("home/stopped", home.last, prompts=["def"], max_tokens=12, temperature=0, stop=[stop])
    assert json.loads(printed.out) == vars(*read_samples(home.result(step)))
    assert json.loads(printed.out) == {"prompt": "def", "completion": expected, "ended": False}


def test_a_model_in_the_hubs_cache_is_found_by_its_name(home, generate, tmp_path, monkeypatch):
    repository = tmp_path / "models--someone--toy"
    (snapshot := repository / "snapshots" / ("a" * 40)).parent.mkdir(parents=True)
    shutil.copytree(home.folder, snapshot)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert generate("someone/toy", "--max_tokens", 3).out == generate(home.folder, "--max_tokens", 3).out
    assert "no training run named someone/else" in generate("someone/else", status=2).err


def test_a_run_gives_its_latest_checkpoint_or_the_one_asked_for(home, generate):
    assert generate("home", "--max_tokens", 1).err == "home at step 40 of 40\n"
    assert generate("home", "--max_tokens", 1, "--step", 32).err == "home at step 32 of 40\n"
    assert "no checkpoint of step 7. It has 32, 40." in generate("home", "--step", 7, status=2).err
    assert "An export holds one checkpoint" in generate(home.folder, "--step", 32, status=2).err


def test_a_run_that_is_still_training_gives_its_last_committed_checkpoint(home, tmp_path, capfd):
    store = home.copy_to(tmp_path)
    attempt = find(store, "home/midtrain").last
    for record in (f"{attempt.url}.end.json", f"{attempt.url}.parts/{checkpoint(home.last).part}.part.json"):
        store.storage.delete(record)
    assert main(["generate", "home", "--max_tokens", "1", "--prefix", store.prefix]) == 0
    assert capfd.readouterr().err.endswith("home at step 32 of 40\n")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["home", "--temperature", "nan"], "temperature is nan"),
        (["home", "--top_p", "0"], "top_p is 0.0"),
        (["home", "--max_tokens", "0"], "max_tokens is 0"),
        (["home", "caf\udce9"], "not valid Unicode at character 4"),
        (["home", "--parts", "absent.py"], "not a Python file"),
        (["./absent"], "is not an export"),
    ],
)
def test_bad_arguments_are_refused(generate, words, message):
    assert message in generate(*words, status=2).err


@pytest.mark.parametrize("prompts", ["The", [], [1]])
def test_prompts_must_be_a_list_of_texts(home, prompts):
    with pytest.raises(MarinError, match="prompt"):
        sample("refused", home.last, prompts=prompts)


def test_an_unknown_run_is_refused_without_importing_jax(home):
    command = [sys.executable, "-X", "importtime", "-m", "marin", "generate", "hone", "--prefix", home.tiny.prefix]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert "no training run named hone. Its runs are" in done.stderr
    assert " jax" not in done.stderr


def test_a_terminal_gets_text_and_no_controls():
    assert for_terminal("a\x1b[2J\r\x9b\u202eb") == r"a\x1b[2J\r\x9b\u202eb"
    assert for_terminal("\t漢\u3000👩\u200d🚀\n") == "\t漢\u3000👩\u200d🚀\n"
