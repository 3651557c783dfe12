"""Running the experiment scripts as a user does."""

import importlib
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from marin import executor_main

EXPERIMENTS = Path(__file__).parents[2] / "experiments"


def imported(script):
    with mock.patch.object(sys, "path", [str(EXPERIMENTS), *sys.path]):
        return importlib.import_module(script)


@dataclass
class Voyage:
    """A store, and a folder for what its runs printed and for the outside calls that they tried."""

    prefix: Path | str
    notes: Path

    def launch(self, *flags, script="hero_535b.py", python=()):
        folders = os.pathsep.join(map(str, [Path(__file__).parent / "guard", EXPERIMENTS.parent]))
        guard = {"PYTHONPATH": folders, "OUTSIDE_CALLS": str(self.notes / "outside.txt")}
        command = [sys.executable, *python, EXPERIMENTS / script, "--prefix", self.prefix, *flags]
        return subprocess.run(command, env=os.environ | guard, capture_output=True, text=True, stdin=subprocess.DEVNULL)

    def run(self, *flags, **options):
        done = self.launch(*flags, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    def run_here(self, *flags, script):
        """In this process, which saves importing and tracing what other tests already have."""
        with mock.patch.object(sys, "path", [str(EXPERIMENTS), *sys.path]):
            module = importlib.import_module(script.removesuffix(".py"))
            words = ["--prefix", str(self.prefix), "--backend", "inline", *flags]
            return executor_main(module.build, summary=module.summarise, argv=words)

    def plan(self, *flags):
        return {step["name"]: step for step in json.loads(self.run("--dry_run", "--json", *flags).stdout)["steps"]}

    @property
    def outside_calls(self):
        file = self.notes / "outside.txt"
        return file.read_text().splitlines() if file.exists() else []
