"""The listings are what each release has promised. If a line fails here, mend the code and not the line."""

import ast
import re
from pathlib import Path

import pytest

from tests.compatibility import api, routes
from tests.compatibility.api import PROMISES

ROOT = Path(__file__).parents[2]


def test_every_name_stays_and_takes_the_calls_that_it_took():
    for line in (line for line in PROMISES if not line.startswith(("$", "/", "GET ", "POST "))):
        name, called, rest = line.partition("(")
        found = api.find(name)
        assert not called or api.accepts_calls_of(called + rest, api.signature(found)), line


def test_every_command_takes_the_words_that_it_took():
    commands = api.commands()
    for _, program, command, *words in (line.split() for line in PROMISES if line[0] == "$"):
        assert api.accepts_words_of(words, commands[f"{program} {command}"]), command


def test_every_page_of_the_browser_reads_the_parameters_that_it_read(tmp_path):
    pages = routes.of_browser(tmp_path)
    for path, *words in (line.split() for line in PROMISES if line[0] == "/"):
        assert api.accepts_fields_of(words, pages[path]), path


def test_every_route_of_marin_serve_takes_the_fields_that_it_took():
    served = routes.of_model_server()
    for method, path, *words in (line.split() for line in PROMISES if line.startswith(("GET ", "POST "))):
        assert api.accepts_fields_of(words, served[f"{method} {path}"]), path


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        ("(a, b=1, d=0, *, c=2, e=None)", True),
        ("(a=0, b=1, c=2)", True),
        ("(a, b=1)", False),
        ("(a, *, b=1, c=2)", False),
        ("(a, d=0, b=1, *, c=2)", False),
        ("(a, b=3, *, c=2)", False),
        ("(a, b, *, c=2)", False),
        ("(a, b=1, *, c=2, d)", False),
        ("(z, b=1, *, c=2)", False),
    ],
)
def test_a_signature_may_only_grow(new, compatible):
    assert api.accepts_calls_of("(a, b=1, *, c=2)", new) == compatible


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        ("X [X] [--all] [--as=a|b|c] [--more=X]", True),
        ("X [--as=a|b]", False),
        ("X [--all=X] [--as=a|b]", False),
        ("X [--all] [--as=a]", False),
        ("X X [--all] [--as=a|b]", False),
        ("X [--all] --as=a|b", False),
    ],
)
def test_a_command_may_only_grow(new, compatible):
    assert api.accepts_words_of(["X", "[--all]", "[--as=a|b]"], new.split()) == compatible


@pytest.mark.parametrize(
    ("new", "compatible"),
    [("[n] [prompt] [more]", True), ("prompt", False), ("prompt n", False), ("prompt [n] more", False)],
)
def test_a_request_may_only_grow(new, compatible):
    assert api.accepts_fields_of(["prompt", "[n]"], new.split()) == compatible


def test_the_page_on_the_api_names_all_that_is_exported():
    manual = (ROOT / "docs" / "api.md").read_text()
    code = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`.*?`", manual, re.DOTALL))))
    assert [name for name in api.exported() if name.rpartition(".")[2] not in code] == []


def test_the_experiments_and_the_manual_import_only_what_is_exported():
    files = [*(ROOT / "experiments").glob("*.py"), *(ROOT / "docs").glob("*.md")]
    statements = re.findall(r"^ *(from marin\S* import (?:\([^)]*\)|.*))", "\n".join(map(Path.read_text, files)), re.M)
    imports = [ast.parse(statement).body[0] for statement in statements]
    used = {f"{each.module}.{alias.name}" for each in imports for alias in each.names}
    assert "marin.train.pretrain" in used
    assert used <= set(api.exported())
