"""Makes the store of release_2.py, with a real gang of two ranks. It refuses to replace one that exists."""

import contextlib
import json
import os
import random
import re
import socket
import sys
import tarfile
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from infra.local_cluster import Cluster
from marin import Context, executor_main, run_steps
from marin.cli import main
from marin.executor import Store
from tests.compatibility import release_2
from tests.train.tiny import WORDS

ARCHIVE = Path(__file__).with_name("release_2.tar.xz")
STOPS_AT = 18


@dataclass(frozen=True)
class Options:
    label: str = "second"


def write_inputs(folder):
    def write(name, records):
        (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))

    dice = random.Random(0)
    prose, code = ([" ".join(dice.choices(words.split(), k=60)) for _ in range(40)] for words in WORDS.values())
    write("prose.jsonl", [{"text": text} for text in prose])
    (folder / "code.csv").write_text("number;body\n" + "".join(f"{n};{text}\n" for n, text in enumerate(code)))
    write("quiz.jsonl", [{"word": word, "options": ["hero", "rung"], "next": "hero"} for word in ("a", "the", "every")])
    write("lessons.jsonl", [dict(prompt=f"{n}?", completion="the", chosen="the", rejected="if") for n in range(20)])
    (folder / "notes").mkdir(exist_ok=True)
    for name, text in {"1.txt": "ahoy ", "2.txt": "there"}.items():
        (folder / "notes" / name).write_text(text)


def train_on_a_gang(step):
    os.environ["RAY_AUTH_MODE"] = "disabled"
    cluster = Cluster()
    try:
        for _ in range(2):
            cluster.add_node("rack")
        run_steps([step], prefix="store", backend="ray", ray_address=cluster.address)
    finally:
        cluster.stop()


def train_and_interrupt(step):
    """Ctrl-C after a checkpoint, and after live rows beyond it. Those are written every two seconds."""
    report = Context.progress

    def progress(ctx, done, total=None, **figures):
        report(ctx, done, total, **figures)
        if (update := step.config.start_step + done) >= STOPS_AT - 1:
            time.sleep(3)
        if update == STOPS_AT:
            raise KeyboardInterrupt

    with mock.patch.object(Context, "progress", progress), contextlib.suppress(KeyboardInterrupt):
        run_steps([step], prefix="store")


def fill(folder):
    steps = release_2.voyage(folder)
    base, stopped = steps["toy/base"], steps.pop("toy/stopped")
    data = [base.config.legs[0].mixture.step, *(each.step for each in base.config.eval_sets.values())]
    run_steps(data, prefix="store")
    train_on_a_gang(base)
    run_steps(steps.values(), prefix="store")

    # The small runs are collected, which keeps the archive small. The latest launch must not need them.
    for name in Store("store").names():
        if not re.search(r"/rung\d$|/proxy\d/pretrain$", name):
            assert main(["pin", name, "--prefix", "store"]) == 0
    run_steps([steps["toy/composition"]], prefix="store")
    assert main(["gc", "--delete", "--keep_days", "0", "--prefix", "store"]) == 0

    train_and_interrupt(stopped)
    done = release_2.joining("done")
    own = done, release_2.joining("failed", trouble=ValueError), release_2.joining("unstarted", done.output / "missing")
    run_steps(own, prefix="store", check=False)

    def build(options: Options):
        return steps.values()

    executor_main(build, argv=["--prefix", "store", "--backend", "inline"])


def anonymise(folder):
    """Logs and records name this machine, and are in no digest."""
    for log in folder.glob("store/**/*.logs/*.log"):
        log.write_text("")
    places = {folder: "/lab", Path(sys.prefix).resolve(): "/venv", Path(__file__).parents[2]: "/marin"}
    places[Path(sys.base_prefix)] = "/python"
    patterns = "_*/**/*.json", "**/*.start.json", "**/*.end.json"
    for record in {record for pattern in patterns for record in folder.glob(f"store/{pattern}")}:
        text = re.sub(r'"(host|machine)": "[^"]*"', r'"\1": "elsewhere"', record.read_text())
        for place, alias in places.items():
            text = text.replace(str(place), alias)
        record.write_text(text)
    telling = [str(each).encode() for each in (*places, f'"{socket.gethostname()}"')]
    for file in filter(Path.is_file, folder.rglob("*")):
        assert not any(each in file.read_bytes() for each in telling), f"{file} names this machine"


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary, contextlib.chdir(temporary):
        lab = Path.cwd()
        write_inputs(lab)
        fill(lab)
        anonymise(lab)
        with tarfile.open(ARCHIVE, "x:xz", preset=9) as archive:
            archive.add(lab, ".", filter=without_owner)
