from dataclasses import dataclass
from pathlib import Path

import pytest

from marin import run_steps
from marin.cli import main
from marin.evaluate import export, load_export
from marin.executor import Store
from marin.executor.store.storage import storage_for
from marin.train import midtrain, pretrain


@dataclass
class Home:
    """A finished run of the tiny model, and the means to take it home."""

    tiny: object

    def __post_init__(self):
        self.first = pretrain("home/pretrain", self.tiny.spec, self.tiny.even, self.tiny.corpus.eval)
        self.last = midtrain("home/midtrain", self.first, self.tiny.mostly_code)
        self.folder = self.result(export("home/export", self.last, shard_megabytes=0.02)).path

    def result(self, step, prefix=None, **options):
        return run_steps([step], prefix=prefix or self.tiny.prefix, backend="inline", **options)[step]

    def copy_to(self, prefix):
        """The run and what it was made from."""
        for name in ("data", "mix/even", "mix/mostly_code", "home/pretrain", "home/midtrain"):
            for file in filter(Path.is_file, (self.tiny.prefix / name).rglob("*")):
                url = f"{prefix}/{file.relative_to(self.tiny.prefix)}"
                storage_for(url).write(url, file.read_bytes())
        return Store(prefix)


@pytest.fixture(scope="session")
def home(tiny):
    return Home(tiny)


@pytest.fixture(scope="session")
def model(home):
    return load_export(home.folder)


@pytest.fixture
def generate(home, capfd):
    def command(*words, status=0):
        capfd.readouterr()
        assert main(["generate", *map(str, words), "--prefix", str(home.tiny.prefix)]) == status
        return capfd.readouterr()

    return command
