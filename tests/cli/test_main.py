import os
import subprocess
import sys

import pytest

from marin.cli import main


def test_a_mistyped_command_or_flag_gets_a_suggestion(capsys):
    assert main(["lineag"]) == 2
    assert main(["gc", "--delet"]) == 2
    assert capsys.readouterr().err.splitlines() == [
        "marin: Unknown command 'lineag'. Did you mean lineage? See --help.",
        "marin: Unknown argument --delet. Did you mean --delete? See --help.",
    ]


def test_another_commands_flag_is_not_suggested(capsys):
    assert main(["show", "e/", "--plot"]) == 2
    assert capsys.readouterr().err == "marin: Unknown argument --plot. See --help.\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["ls", "a{99999999999999999999}"], "not a regular expression"),
        (["table", "(" * 3000], "not a regular expression"),
        (["ls", "--prefix", "x" * 5000], "too long"),
        (["init", "a/" * 3000], "too long"),
    ],
)
def test_a_bad_argument_gets_a_message(words, message, local_lab, monkeypatch, capfd, tmp_path):
    local_lab.launch()
    monkeypatch.setenv("MARIN_PREFIX", local_lab.store.prefix)
    monkeypatch.chdir(tmp_path)
    assert main(words) == 2
    assert message in capfd.readouterr().err


def test_another_package_can_add_a_command(tmp_path, monkeypatch, capsys):
    metadata = tmp_path / "greeter-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: greeter\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[marin.commands]\ngreet = greeter:add\nbroken = greeter:missing\n")
    (tmp_path / "greeter.py").write_text("def add(parsers): parsers.add_parser('greet').set_defaults(run=lambda _: 7)")
    monkeypatch.syspath_prepend(tmp_path)

    assert main(["greet"]) == 7
    assert "cannot load the commands of greeter:missing" in capsys.readouterr().err


def test_a_closed_pipe_ends_the_command_quietly(local_lab):
    local_lab.launch()
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "marin", "ls", "--prefix", local_lab.store.prefix]
    finished = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (finished.returncode, finished.stderr) == (141, b"")


def test_help_imports_nothing_heavy():
    heavy = {"jax", "ray", "numpy", "scipy", "pyarrow", "fsspec"}
    command = [sys.executable, "-X", "importtime", "-m", "marin"]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "lineage" in finished.stdout
    assert not heavy & {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
