import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from marin.cli import main

ROOT = Path(__file__).parents[2]


def files_in(folder):
    found = (file for file in folder.rglob("*") if file.is_file() and "__pycache__" not in file.parts)
    return {file.relative_to(folder): file.read_bytes() for file in found}


def test_init_copies_every_experiment_and_says_what_to_run(tmp_path, capsys):
    assert main(["init", str(tmp_path / "my lab")]) == 0
    assert files_in(tmp_path / "my lab" / "experiments") == files_in(ROOT / "experiments")
    assert not list(tmp_path.rglob("__pycache__"))
    assert f"cd '{tmp_path}/my lab'\n  python experiments/hero_535b.py --scale smoke" in capsys.readouterr().out


def test_init_again_restores_what_is_missing_and_keeps_what_was_edited(tmp_path, capsys):
    main(["init", str(tmp_path)])
    (tmp_path / "experiments/hello.py").write_text("mine")
    (tmp_path / "experiments/scales.py").unlink()
    assert main(["init", str(tmp_path)]) == 0
    assert files_in(tmp_path / "experiments") == files_in(ROOT / "experiments") | {Path("hello.py"): b"mine"}
    assert f"Wrote 1 file to {tmp_path}/experiments.\nKept your own hello.py." in capsys.readouterr().out


def test_init_refuses_what_is_no_folder(tmp_path, capsys):
    (tmp_path / "file").write_text("mine")
    assert main(["init", str(tmp_path / "file")]) == 2
    assert main(["init", "gs://bucket/lab"]) == 2
    assert re.search("Not a directory.*\n.*not a folder on this machine", capsys.readouterr().err)


def test_every_package_that_the_source_imports_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = project["dependencies"] + project["optional-dependencies"]["embeddings"]
    declared = {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}
    files = [file for folder in ("marin", "data_browser", "experiments") for file in (ROOT / folder).rglob("*.py")]
    # An export carries the files of this folder to transformers. Marin does not import them.
    files = [file for file in files if file.parent != ROOT / "marin/evaluate/exports/pytorch"]
    imported = set()
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_bytes()))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            imported |= {name.partition(".")[0] for name in names}
    own = {"marin", "data_browser", *(file.stem for file in (ROOT / "experiments").glob("*.py"))}
    owners = packages_distributions()
    undeclared = [
        module
        for module in imported - own - sys.stdlib_module_names
        if not declared & {re.sub("[_.]", "-", owner.lower()) for owner in owners.get(module, ())}
    ]
    assert undeclared == []
