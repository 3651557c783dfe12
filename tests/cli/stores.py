"""A tiny experiment, launched inline, and the `marin` command pointed at its store."""

import json
import os
from dataclasses import dataclass

from marin import ExecutorStep, Input, run_steps, source, unhashed
from marin.cli import main
from marin.executor.store import records
from marin.executor.store.storage import to_path
from marin.executor.store.store import Store
from marin.executor.upkeep.catalog import find


@dataclass(frozen=True)
class Config:
    text: Input
    suffix: str = ""
    fail: bool = unhashed(False)


def append(config, ctx):
    print(f"appending {config.suffix!r}")
    if "half" not in ctx.parts:
        with ctx.part("half") as folder:
            (folder / "state").write_text("saved")
    if config.fail:
        raise ValueError("bad \x1b[31mluck")
    (ctx.output / "text").write_text(config.text.path.read_text() + config.suffix)


class Lab:
    """notes.txt -> data -> model -> report"""

    def __init__(self, folder, prefix, capture):
        self.notes = folder / "notes.txt"
        self.notes.write_text("notes")
        self.store = Store(prefix)
        self._capture = capture

    def launch(self, data="d", model="m", fail=False, **flags):
        first = ExecutorStep("data", append, Config(source(self.notes), data))
        second = ExecutorStep("runs/model", append, Config(first.output / "text", model, fail))
        third = ExecutorStep("report", append, Config(second.output / "text"))
        return run_steps([third], prefix=self.store.prefix, check=not fail, **flags)

    def marin(self, *words, status=0):
        """What the command prints: its output if it gets that far, else its error."""
        self._capture.readouterr()
        assert main([*map(str, words), "--prefix", self.store.prefix]) == status
        printed = self._capture.readouterr()
        return printed.err if status == 2 else printed.out

    def json(self, *words, status=0):
        return json.loads(self.marin(*words, "--json", status=status))

    def entry(self, name):
        return find(self.store, name)

    def label(self, name):
        return f"{name}:{self.entry(name).key[:8]}"

    def edit(self, url, **changes):
        """Change a record, to stand in for what a test cannot wait for."""
        path = to_path(url)
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    def make_costly(self, name):
        attempt = self.entry(name).last
        self.edit(f"{attempt.url}.start.json", gpus=8)
        self.edit(f"{attempt.url}.end.json", seconds=3600)

    def make_running(self, name, **changes):
        """Reopen the last attempt, as if a process on another host owned it."""
        attempt = self.entry(name).last
        elsewhere = {"host": "node-7", "machine": "another", "user": os.getuid(), "pid": 1, "born": 1}
        self.edit(f"{attempt.url}.start.json", **{"owner": elsewhere, "driver": None, **changes})
        self.store.storage.delete(f"{attempt.url}.end.json")
        return self.entry(name).last

    def end(self, attempt, status):
        records.create(f"{attempt.url}.end.json", records.End(status, attempt.run, 0.0))
