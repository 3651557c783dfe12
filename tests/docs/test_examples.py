"""Every example in the manual runs, on sample files and a copy of the smoke store, or is listed here with the reason.

A script runs for real if that trains nothing, and otherwise with --dry_run. `local/` and `full/` read as `smoke/`.
"""

import contextlib
import io
import re
import runpy
import shlex
import shutil
import socket
import sys
from unittest import mock

import pytest

from marin import cli
from marin.data import load_data_file
from marin.executor import main
from marin.executor.options import options_type, parse_flags, parse_options
from tests.docs.manual import PAGES, ROOT
from tests.docs.samples import write_samples

ONLY_PARSED = {
    "marin browse": "it serves until it is stopped; tests/browser drives it",
    "marin serve local/export": "it serves until it is stopped; tests/generate/serving drives it",
    "marin serve local/export --truncate": "it serves until it is stopped",
    "marin chat local/export": "it waits for the reader; tests/generate/serving talks to it",
    "marin chat local/post/export": "needs the run of post_train.py, and waits for the reader",
    "python tune.py": "the page's script is planned; an optional test of tests/posttrain trains that model",
    "marin batch chat/sft 1": "needs the run of tune.py",
    "marin chat chat/export": "needs the run of tune.py",
    "marin browse --prefix gs://my-bucket/marin": "needs a bucket",
    "marin publish gs://my-site/voyage --prefix gs://my-bucket/marin": "needs a bucket",
    "python experiments/hero_535b.py --beside openai-community/gpt2": "needs a hub",
    "marin lineage gs://corpus/web/shard-0042.jsonl.gz --down": "needs a store that was made from that bucket",
    "marin logs full/hero/pretrain --follow --stream rank-17": "needs a cluster",
    "marin gc --delete --costly full/hero/pretrain:3fa9c2d1": "needs a run that used GPUs",
}
OTHER_PROGRAMS = {
    "need a cluster": {"docker", "gcloud", "kubectl", "ray"},
    "install packages, or prepare the shell": {
        "uv",
        "python3",
        "torch-env/bin/pip",
        "harness-env/bin/pip",
        "source",
        "cd",
        "mkdir",
        "touch",
    },
    "needs the harness; an optional test of tests/generate/serving runs it": {"harness-env/bin/lm_eval"},
    "is this suite": {".venv/bin/pytest"},
}
SIZE_FLAGS = {"--scale", "--hero_flops", "--gpus"}


@pytest.fixture
def reader(smoke, tmp_path, monkeypatch):
    """In a reader's folder, from which nothing can call out."""
    write_samples(tmp_path)
    shutil.copytree(smoke.prefix, tmp_path / "store")
    (tmp_path / "experiments").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "experiments")
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: pytest.fail(f"An example called {host}."))
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if page.blocks], ids=lambda page: page.name)
def test_the_examples_run(page, reader):
    for block in page.blocks:
        if block.file_name:
            (reader / block.file_name).write_text(at_smoke(block.text))
    for block in page.blocks_in("yaml"):
        (reader / "example.yaml").write_text(block.text)
        assert load_data_file("example.yaml").sources
    if page.script:
        (script := reader / f"{page.path.stem}_md.py").write_text(at_smoke(page.script))
        run_script(script, ["--dry_run"] if page.name == "post-training.md" else ["--backend", "inline"])
    for command in page.commands:
        print("$", command)
        if command in ONLY_PARSED:
            parse(*shlex.split(command))
        else:
            run_pipeline(at_smoke(command), reader)


def test_every_exception_is_still_in_the_manual():
    commands = {command for page in PAGES for command in page.commands}
    assert ONLY_PARSED.keys() <= commands
    assert set().union(*OTHER_PROGRAMS.values()) <= {word for command in commands for word in command.split()}


def at_smoke(text):
    text = text.replace('"HuggingFaceTB/SmolLM2-135M-Instruct"', '"./instruct"')
    return re.sub(r"\b(local|full)/", "smoke/", text).replace('scale="local"', 'scale="smoke"')


def parse(program, first, *words):
    if program == "marin":
        parse_flags(cli._parser(first), [first, *words])
    elif words:
        parse_options(main._parser(), options_type(runpy.run_path(str(ROOT / first))["build"]), words)


def run_pipeline(command, folder):
    command, _, saved = command.partition(" > ")
    piped = ""
    for stage in command.split(" | "):
        words = shlex.split(re.sub(r"^[A-Z_]+=\S+ ", "", stage))
        given, printed = io.TextIOWrapper(io.BytesIO(piped.encode())), io.TextIOWrapper(io.BytesIO())
        with mock.patch.object(sys, "stdin", given), contextlib.redirect_stdout(printed):
            run_program(*words)
        printed.seek(0)
        piped = printed.read()
    if saved:
        (folder / saved).write_text(piped)


def run_program(program, *words):
    if program == "marin":
        assert cli.main(words) in ((0, 1) if words[0] == "track" else (0,))  # 1 is the verdict "behind"
    elif program == "make":
        assert re.search(rf"^{words[0]}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
    elif program == "sbatch":
        run_program("python", *words[words.index("infra/slurm.sbatch") + 1 :])
    elif program == "python" and (ROOT / words[0]).exists():
        run_experiment(ROOT / words[0], list(words[1:]))
    elif program == "python":
        run_script(words[0], [*words[1:], "--backend", "inline"])
    else:
        assert any(program in programs for programs in OTHER_PROGRAMS.values()), f"Nothing checks {program}."


def run_experiment(script, flags):
    if not SIZE_FLAGS.intersection(flags):
        flags += ["--scale", "smoke"]
    for action in {"--preflight", "--rehearse"}.intersection(flags):  # tests/experiments and tests/train perform these
        flags.insert(flags.index(action) + 1, "false")
    cached = script.name == "hero_535b.py" and flags[:-2] in ([], ["--label", "base"]) and flags[-1] == "smoke"
    run_script(script, [*flags, *(["--backend", "inline"] if cached else ["--dry_run"])])


def run_script(script, flags):
    with mock.patch.object(sys, "argv", [str(script), *flags]):
        runpy.run_path(str(script), run_name="__main__")
