import json

import pytest

from marin import ExecutorStep, executor_main
from marin.executor import Action, Findings

FIRST = ExecutorStep("first", print, {"size": 1}, version="1")
SECOND = ExecutorStep("second", print, {"input": FIRST.output}, version="1")
LAST = ExecutorStep("last", print, [SECOND.output], version="1")


def perform(capsys, *flags, status=0):
    def list_steps(selection):
        print("looking")
        names = [node.name for node in selection.with_config(dict)]
        return Findings("found", {"names": names, "backend": selection.settings.backend}, status)

    with pytest.raises(SystemExit) as exited:
        executor_main(lambda: Action([LAST], list_steps), argv=flags)
    return exited.value.code, *capsys.readouterr()


def test_an_action_runs_no_step(capsys, tmp_path):
    assert perform(capsys, "--prefix", str(tmp_path)) == (0, "looking\nfound\n", "")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("only", "names"), [("sec", ["second"]), ("first", ["first"]), ("last", ["first", "second"])])
def test_it_is_given_the_steps_that_are_named_or_else_needed(capsys, only, names):
    _, out, _ = perform(capsys, "--json", "--run_only", only, "--backend", "inline")
    assert json.loads(out) == {"names": names, "backend": "inline"}


@pytest.mark.parametrize("status", [1, 2])
def test_the_json_is_printed_whatever_the_status(capsys, status):
    code, out, err = perform(capsys, "--json", status=status)
    assert (code, json.loads(out)["names"], err) == (status, ["first", "second"], "looking\nfound\n")


def test_an_expression_that_matches_nothing_is_refused(capsys):
    code, out, err = perform(capsys, "--run_only", "third")
    assert (code, out) == (2, "")
    assert "matches no step" in err
