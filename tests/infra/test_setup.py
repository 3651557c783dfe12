"""When `make setup` adds the CUDA packages. It runs in a scratch folder, with stand-ins for nvidia-smi and uv."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def setup(tmp_path):
    for name in ("Makefile", "pyproject.toml", "requirements.lock", "infra/requirements.lock", "scripts/setup.sh"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy2(ROOT / name, tmp_path / name)
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/python").symlink_to(sys.executable)
    (tmp_path / ".venv/.ready").touch()

    def run(*words, driver=None):
        """Whether it installed CUDA, and what it said."""
        card = f'[ "$1" = -L ] && echo "GPU 0: NVIDIA L40S" || echo {driver}' if driver else "exit 9"
        for name, text in {"nvidia-smi": card, "uv": 'echo "uv $*"'}.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
            (tmp_path / name).chmod(0o755)
        environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHON": sys.executable}
        done = subprocess.run(["make", "setup", *words], cwd=tmp_path, env=environment, capture_output=True, text=True)
        return "--constraint infra/requirements.lock --editable .[gpu]" in done.stdout, done.stderr

    return run


@pytest.mark.skipif(sys.platform != "linux", reason="there are no CUDA packages")
def test_cuda_is_added_once_where_there_is_a_card_unless_it_is_declined(setup):
    assert setup() == (False, "")
    assert setup("GPU=0", driver="580.65") == (False, "")
    installed, said = setup(driver="570.12")
    assert installed
    assert "driver 580 or later" in said
    assert setup(driver="580.65") == (False, "")


@pytest.mark.skipif(sys.platform != "linux", reason="there are no CUDA packages")
def test_cuda_can_be_asked_for_without_a_card(setup):
    assert "Give GPU=1" in setup("GPU=yes")[1]
    assert setup("GPU=1") == (True, "")
