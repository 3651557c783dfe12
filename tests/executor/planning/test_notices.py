"""What a plan says about code that changed although no key did."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import marin
from marin import ExecutorStep, run_steps
from marin.cli import main
from marin.executor import Store
from marin.executor.fingerprint.graph import CodeReader
from marin.executor.fingerprint.marin_code import MarinCode
from tests.compatibility import format_1
from tests.compatibility.make_store import ARCHIVE
from tests.executor.fingerprint.edits import Edit
from tests.executor.projects import imported, write

SCRIPT = """
    from marin import ExecutorStep, run_steps
    from marin.stage import work
    print(run_steps([ExecutorStep(f"s{n}", work, n, version="1") for n in range(3)], prefix="store").reasons)
    """
STAGE = """
    from marin.{tools} import LIMIT
    def work(config, ctx):
        from marin.{tools} import Cleaner
        return Cleaner().run(LIMIT)
    """
TOOLS = "LIMIT = 3\nclass Cleaner:\n    def run(self, n): return n + {}"


def test_a_move_in_marin_is_no_change_and_an_edit_gets_one_line_with_details_on_request(tmp_path):
    shutil.copytree(Path(marin.__file__).parent, tmp_path / "marin")

    def python(*arguments):
        environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=environment, text=True)

    write(tmp_path, {"run.py": SCRIPT, "marin/stage.py": STAGE.format(tools="old"), "marin/old.py": TOOLS.format(1)})
    python("run.py")
    (tmp_path / "marin/old.py").unlink()
    write(tmp_path, {"marin/stage.py": STAGE.format(tools="basics.new"), "marin/basics/new.py": TOOLS.format(1)})
    assert python("run.py").splitlines()[-2:] == ["3 steps: 3 cached.", "{'s0': '', 's1': '', 's2': ''}"]

    write(tmp_path, {"marin/basics/new.py": TOOLS.format(20)})
    *_, tally, line, reasons = python("run.py").splitlines()
    assert (tally, reasons) == ("3 steps: 3 cached.", "{'s0': '', 's1': '', 's2': ''}")
    assert line.startswith("3 cached results came from an earlier state of Marin's code")
    asked = line.partition(": marin ")[2].split()
    shown = python("-c", f"from marin.cli import main; main({asked})")
    assert shown.endswith("Changes in code\n  since attempt 1  code: marin.old.Cleaner.run changed\n")


def test_the_first_releases_results_get_one_line_and_are_not_blamed_for_moves(tmp_path, capsys):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="tar")
    outcome = run_steps(format_1.voyage(tmp_path).values(), prefix=tmp_path / "store", dry_run=True)
    assert not any("code:" in reason for reason in outcome.reasons.values())
    assert capsys.readouterr().out.count("Marin's code") == 1

    recorded = Store(tmp_path / "store").current("data/prose/read").result.end.watched
    changed = {change.split()[1] for change in MarinCode(CodeReader()).changes(recorded)}
    pathless = MarinCode.comparable(recorded)
    held_paths = {name for name, hashed in recorded["marin"].items() if hashed != pathless[name]}
    assert held_paths - changed  # all of these have moved since, and not all have been edited


def test_renaming_the_users_script_is_no_change_under_a_version(tmp_path):
    text = "def helper(): return {}\ndef fn(c, x): return helper()"
    write(tmp_path, {"first.py": text.format(1), "second.py": text.format(1), "third.py": text.format(2)})
    reasons = []
    for name in ("first", "second", "third"):
        with imported(tmp_path, name) as script:
            reasons += run_steps(
                [ExecutorStep("s", script.fn, version="1")], prefix=tmp_path / "store"
            ).reasons.values()
    assert reasons[1:] == ["", "version 1 keeps the result; code: third.helper changed"]


def test_a_resumed_run_is_told_that_its_code_changed_and_its_record_keeps_that(tmp_path, capsys):
    text = """
        def rate(): return {}
        def fn(c, ctx):
            if "half" not in ctx.parts:
                with ctx.part("half") as folder:
                    (folder / "out").write_text(str(rate()))
                raise ValueError
        """
    reasons = []
    for rate in (1, 2, 2):
        write(tmp_path, {"script.py": text.format(rate)})
        with imported(tmp_path) as script:
            step = ExecutorStep("s", script.fn, version="1")
            reasons += run_steps([step], prefix=tmp_path / "store", check=False).reasons.values()
    assert reasons[1] == "failed last time; code: script.rate changed; resumes from 1 part"
    assert reasons[2] == "it was resumed with other code (code: script.rate changed)"
    capsys.readouterr()
    main(["show", "s", "--json", "--prefix", str(tmp_path / "store")])
    assert json.loads(capsys.readouterr().out)["code_changes"] == [["before attempt 2", "code: script.rate changed"]]


def test_a_loaded_module_that_no_key_covers_is_named_once_its_code_changes(tmp_path, capsys):
    script = """
        import sys
        def fn(folder, ctx):
            sys.path.append(folder)
            import far_away
            sys.path.remove(folder)
            return far_away.value()
        """
    lines = []
    for text in ("def value(): return 1", "# why\ndef value():\n    'Doc.'\n    return 1", "def value(): return 2"):
        write(tmp_path, {"script.py": script, "elsewhere/far_away.py": text})
        with imported(tmp_path) as loaded:
            steps = [ExecutorStep(name, loaded.fn, str(tmp_path / "elsewhere")) for name in "ab"]
            ran = run_steps(steps, prefix=tmp_path / "store").ran
        lines.append([line for line in capsys.readouterr().out.splitlines() if "far_away" in line])
    assert ran == lines[0] == lines[1] == []
    [line] = lines[2]
    assert line.startswith("2 cached results") and line.endswith("(far_away). If that can matter: --rerun '^(a|b)$'")


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("CONFIG = {'w': «dict¦collections.Counter»(a=1)}\ndef fn(c, ctx): pass", "the types of the config's mappings"),
        (
            "K = «1¦2»\n@functools.cache\ndef k(): return K\nk()\nK = 5\ndef fn(c, ctx): k()\nCONFIG = None",
            "the inner state of script.k",
        ),
    ],
)
def test_state_that_no_key_covers_is_named_once_it_changes(tmp_path, capsys, text, named):
    told = []
    for side in (0, 0, 1):
        write(tmp_path, Edit("", "", text).files(side))
        with imported(tmp_path) as script:
            run_steps([ExecutorStep("s", script.fn, script.CONFIG)], prefix=tmp_path / "store")
        told.append(named in capsys.readouterr().out)
    assert told == [False, False, True]
