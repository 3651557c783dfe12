"""Each story is a project with one edit, written «before|after»."""

import linecache
import pickle
import re
import sys
import textwrap
import threading

import pytest

from marin import ExecutorStep, MarinError, run_steps
from marin.executor.planning.keys import Identifier, explain
from tests.executor.projects import imported, write

HEADER = """\
import enum, functools, re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from marin import ExecutorStep, added, unhashed
"""


def project(story, side):
    """Files are separated by `# file: name`. The first is the script, whose step is `STEP` or else runs `fn`."""
    text = re.sub(r"«(.*?)\|(.*?)»", lambda edit: edit[side + 1], textwrap.dedent(story), flags=re.DOTALL)
    script, *others = re.split(r"# file: (\S+)\n", text)
    return {"script.py": HEADER + script, **dict(zip(others[::2], others[1::2], strict=True))}


def identify(script):
    return Identifier().identify(getattr(script, "STEP", None) or ExecutorStep("step", script.fn))


def before_and_after(tmp_path, story):
    results = []
    for side in (0, 1):
        write(tmp_path / str(side), project(story, side))
        with imported(tmp_path / str(side)) as script:
            identity = identify(script)
            record = identity.record({}, {})
            results.append((identity.key({}), record, identity.drift(results[0][1]["watched"]) if side else []))
    (old_key, old, _), (new_key, new, drift) = results
    return old_key != new_key, explain(old, new), drift


COUNTS = {
    "script.fn": [
        "def fn(c, x): return «1|2»",
        "def fn(c, x): return «1|1.0»",
        "def fn(c, x): return f'{c:«>|<»{x}}'",
        "LIMIT = «1|2»\ndef fn(c, x, limit=LIMIT): return limit",
        "def fn(c, x): return fn.limit\nfn.limit = «1|2»",
        "@functools.cache\ndef fn(c, x): return «1|2»",
        "def fn(c, x):\n    def inner(): return «1|2»\n    return inner()",
    ],
    "fn": ["def g(c, x, k): pass\nfn = functools.partial(g, k=«1|2»)"],
    "script.<lambda>": ["other, fn = lambda c, x: 1, lambda c, x: «2|3»", "fn = (lambda: lambda c, x: «2|3»)"],
    "script.LIMIT": [
        "LIMIT = «1|2»\ndef fn(c, x): return [LIMIT for _ in c]",
        "LIMIT = «1|2»\ndef fn(c, x): return [LIMIT for LIMIT in LIMIT]",
        "LIMIT = {'a': 1}\nLIMIT.update(a=«1|2»)\ndef fn(c, x): return LIMIT",
        "LIMIT = re.compile('«a|b»')\ndef fn(c, x): return LIMIT.match(c)",
        "import numpy as np\n@dataclass\nclass A:\n    w: object = added(None)\n"
        "LIMIT = A(np.ones(«2|3»))\nfn = lambda c, x: LIMIT",
        "import numpy as np\nLIMIT = np.arange(«1|2»)\ndef fn(c, x): return LIMIT",
        "import numpy as np\nLIMIT = np.random.default_rng(«1|2»)\ndef fn(c, x): return LIMIT.random()",
        "LIMIT = (Path(__file__).parent / 'limit').read_text()\ndef fn(c, x): return LIMIT\n# file: limit\n«1|2»",
        "import random\nLIMIT = random.Random(0)\nif __name__ == '__main__': LIMIT.seed(«1|2»)\nfn = lambda: LIMIT",
        "LIMIT = «1|2»\ndef fn(c, x): return globals()['LIM' + 'IT']",
        "class A:\n    def __init__(s, n): s.n = n\nLIMIT = A(«1|2»)\ndef fn(c, x): return LIMIT.n",
    ],
    "script.make.<locals>.fn.k": ["def make(k):\n    def fn(c, x): return k\n    return fn\nfn = make(«1|2»)"],
    "script.logged.<locals>.wrapper": [
        """
        def logged(f):
            @functools.wraps(f)
            def wrapper(*a): return f(*a) + «1|2»
            return wrapper
        @logged
        def fn(c, x): return 0
        """
    ],
    "script.helper": [
        "def helper(n): return helper(n - «1|2»)\ndef fn(c, x): return helper(3)",
        "@functools.lru_cache\ndef helper(): return «1|2»\ndef fn(c, x): return helper()",
        "import contextlib\n@contextlib.contextmanager\ndef helper(): yield «1|2»\ndef fn(c, x): return helper()",
        "def helper(): return «1|2»\nTABLE = {'h': helper}\ndef fn(c, x): return TABLE[c]()",
        "@functools.singledispatch\ndef fn(c, x): pass\n@fn.register\ndef helper(c: int, x): return «1|2»",
        "def helper(): return «1|2»\nSTEP = ExecutorStep('s', print, {'f': helper}, version='1')",
    ],
    "script.Base.run": [
        "class Base:\n    def run(s): return «1|2»\nclass A(Base): pass\ndef fn(c, x): return A().run()",
        "class Base:\n    def run(s, c, x): return «1|2»\nfn = Base().run",
        "class Base:\n    @property\n    def run(s): return «1|2»\n@dataclass\nclass C(Base): pass\n"
        "STEP = ExecutorStep('s', lambda c, x: c.run, C())",
        "@dataclass\nclass Base:\n    @staticmethod\n    def run(): return «1|2»\n"
        "STEP = ExecutorStep('s', print, [Base()], version='1')",
    ],
    "script.A.__call__": ["class A:\n    def __call__(s, c, x): return «1|2»\nfn = A()"],
    "script.A": [
        "class A:\n    size = «1|2»\ndef fn(c, x): return A.size",
        "@dataclass\nclass A:\n    size: int = «1|2»\ndef fn(c, x): return A().size",
        "class A(NamedTuple):\n    size: int = «1|2»\ndef fn(c, x): return A().size",
        "class A(enum.Enum):\n    X = «1|2»\ndef fn(c, x): return A.X.value",
    ],
    "helpers.clean": [
        f"{use}\n# file: helpers.py\ndef clean(): return «1|2»\n# file: relay.py\nfrom helpers import *"
        for use in [
            "from helpers import clean\ndef fn(c, x): return clean()",
            "import helpers as h\ndef fn(c, x): return h.clean()",
            "import helpers\ndef fn(c, x): return getattr(helpers, c)()",
            "def fn(c, x):\n    from helpers import clean\n    return clean()",
            "def fn(c, x):\n    import helpers\n    return helpers.clean()",
            "def fn(c, x):\n    from relay import clean\n    return clean()",
            "import importlib\ndef fn(c, x): return importlib.import_module('helpers').clean()",
        ]
    ]
    + [
        """
        def fn(c, x):
            from helpers import TABLE
            return TABLE[c]()
        # file: helpers.py
        TABLE = {}
        def register(f): TABLE[f.__name__] = f
        @register
        def clean(): return «1|2»
        """
    ],
    "pkg.deep.LIMIT": [
        f"""
        {use}
        # file: pkg/__init__.py
        from .clean import clean
        # file: pkg/clean.py
        def clean():
            from . import deep
            return deep.LIMIT
        # file: pkg/deep.py
        raise SystemExit("slow to import")
        LIMIT = «1|2»
        """
        for use in ["import pkg; fn = lambda c, x: pkg.clean()", "def fn(c, x): from pkg import clean; clean()"]
    ],
}


@pytest.mark.parametrize(("name", "story"), [(name, story) for name in COUNTS for story in COUNTS[name]])
def test_an_edit_that_can_change_the_result_is_named(tmp_path, name, story):
    changed, reasons, _ = before_and_after(tmp_path, story)
    assert changed
    assert any(reason.startswith(f"code: {name}") and reason.endswith(" changed") for reason in reasons), reasons


@pytest.mark.parametrize(
    "story",
    [
        "from math import «floor|ceil» as f\ndef fn(c, x): return f(c)",
        "def a(): return 1\ndef b(): return 2\nf, g = «a, b|b, a»\ndef fn(c, x): return f() - g()",
        "import math\nSTEP = ExecutorStep('s', print, {'f': math.«floor|ceil»})",
        "import numpy as np\nSTEP = ExecutorStep('s', print, {'f': np.«sin|cos»})",
        "def f(): pass\nf.version = '«1|2»'\nSTEP = ExecutorStep('s', print, {'f': f})",
        "STEP = ExecutorStep('s', print, version='«1|2»')",
        "def fn(c, x): return helper()\nexec('def helper(): return «1|2»')",
    ],
)
def test_so_is_a_change_in_what_a_name_refers_to(tmp_path, story):
    changed, reasons, _ = before_and_after(tmp_path, story)
    assert changed and reasons


@pytest.mark.parametrize(
    "story",
    [
        "«|# why\n\n»def fn(c«|: dict», x)«| -> int»:\n    «|'Doc.'»\n    n«|: int» = «'a'|(\"a\")»\n    return n",
        "def other(): return «1|2»\nn = «1|2»\ndef fn(c, x):\n    n = 3\n    return n",
        "fn, other = lambda c, x: 1, lambda c, x: «2|3»",
        "fn = [lambda c, x, k=k: k for k in range(«2|3»)][0]",
        "WORDS = {«'a', 'b'|'b', 'a'»}\ndef fn(c, x): return c in WORDS",
        "HERE = Path(__file__).parent\nDATA = str(HERE / 'data')\ndef fn(c, x): return HERE, DATA, __file__",
        "import logging\nlog = logging.getLogger('«a|b»')\ndef fn(c, x): log.info(c)",
        "import helpers\ndef fn(c, x): helpers.a()\n# file: helpers.py\ndef a(): pass\ndef b(): return «1|2»",
        "def fn(c, x): from helpers import a; a()\n# file: helpers.py\ndef a(): «pass|'Doc.'»\nB = «1|2»\nprint(a, B)",
        "def f(): return «1|2»\nf.version = '1'\nSTEP = ExecutorStep('s', print, {'f': f})",
        """
        @dataclass(frozen=True)
        class Config:
            '«Old|New» words.'
            size: int = 1
            threads: int = unhashed(«4|8»)
            «|dropout: float = added(0.0)»
            «|def __post_init__(self): assert self.dropout < 1»
        def fn(c: Config, x): return isinstance(c, Config)
        STEP = ExecutorStep('s', fn, Config())
        """,
    ],
)
def test_an_edit_that_cannot_change_the_result_keeps_the_key(tmp_path, story):
    assert before_and_after(tmp_path, story)[:2] == (False, [])


def test_a_version_keeps_the_key_and_the_plan_names_what_changed(tmp_path):
    story = """
        def fn(c, x):
            from helpers import Cleaner
            return Cleaner().run()
        STEP = ExecutorStep('s', fn, version='1')
        # file: helpers.py
        class Cleaner:
            def run(self): return «1|2»
        """
    assert before_and_after(tmp_path, story) == (False, [], ["code: helpers.Cleaner.run changed"])


def test_marins_own_code_is_watched_but_not_hashed(tmp_path):
    def fn(config, ctx):
        from marin.basics.numeric import six_digits

        return six_digits(1.0)

    assert not any("six_digits" in name for name in Identifier().identify(ExecutorStep("s", fn)).code.names)
    watched = Identifier().identify(ExecutorStep("s", fn, version="1")).watched()
    assert "marin.basics.numeric.six_digits" in watched["marin"]


STATEFUL = """
    import random, textwrap
    CACHE, MODEL, RNG, WRAPPER = {}, None, random.Random(0), textwrap.TextWrapper()
    class Counter:
        calls = 0
    def fn(c, x, seen=[]):
        global MODEL
        from helpers import lookup
        MODEL = MODEL or (word for word in 'unreadable')
        CACHE.setdefault('word', 1)
        Counter.calls += 1
        seen.append(RNG.random())
        lookup('word'), WRAPPER.width
    # file: helpers.py
    MEMO, SIZES = {}, dict(a=1)
    def lookup(word): return MEMO.setdefault(word, SIZES['a'])
    """


@pytest.mark.parametrize(
    "change",
    [
        "CACHE['word'] = 2",
        "CACHE = {'other': 1}",
        "Counter.calls = 7",
        "WRAPPER.width = 3",
        "RNG.seed(5)",
        "import helpers; helpers.MEMO['word'] = 2",
        "import helpers; helpers.SIZES['a'] = 2",
        "import helpers; helpers.lookup = abs and (lambda word: 0)",
    ],
)
def test_what_a_step_changes_does_not_count_but_a_later_change_by_a_notebook_does(tmp_path, change):
    write(tmp_path, project(STATEFUL, 0))
    with imported(tmp_path) as script:

        def ran():
            return run_steps([ExecutorStep("s", script.fn)], prefix=tmp_path / "store").ran

        assert [ran(), ran()] == [["s"], []]
        exec(change, vars(script))
        assert [ran(), ran()] == [["s"], []]


@pytest.mark.parametrize("made", ["random.Random(1)", "numpy.random.default_rng(1)", "numpy.random.RandomState(1)"])
def test_a_steps_draws_do_not_depend_on_the_steps_that_ran_before_it(tmp_path, made):
    story = f"import numpy, random\nRNG = {made}\ndef fn(c, ctx): (ctx.output / 'o').write_text(str(RNG.random()))"
    write(tmp_path, project(story, 0))
    with imported(tmp_path) as script:
        steps = [ExecutorStep(name, script.fn) for name in "ab"]
        outcome = run_steps(steps, prefix=tmp_path / "store")
        assert {(outcome[step].path / "o").read_text() for step in steps} == {str(script.RNG.random())}


def test_calling_a_modules_add_does_not_make_its_constants_state(tmp_path):
    write(
        tmp_path,
        project("import helpers\nfn = lambda c, x: helpers.add(helpers.N)\n# file: helpers.py\nN, add = 1, abs", 0),
    )
    with imported(tmp_path) as script:
        key = identify(script).key({})
        script.helpers.N = 2
        assert identify(script).key({}) != key


def test_an_unreadable_global_that_a_function_has_set_is_refused(tmp_path):
    story = """
        RNG = None
        def set_up(seed):
            global RNG
            RNG = (seed * n for n in range(9))
        def fn(c, x): return next(RNG)
        """
    write(tmp_path, project(story, 0))
    with imported(tmp_path) as script, pytest.raises(MarinError, match=r"script\.RNG holds a generator"):
        script.set_up(1)
        identify(script)


def test_what_cannot_be_fingerprinted_is_refused_with_the_remedy():
    rng, lock = (n for n in range(3)), threading.Lock()

    def fn(config, ctx):
        return next(rng), lock

    with pytest.raises(MarinError, match=r"Step noisy: The captured variable .*fn\.rng holds a generator.*version"):
        Identifier().identify(ExecutorStep("noisy", fn))
    assert Identifier().identify(ExecutorStep("noisy", fn, version="1")).record({}, {})["version"] == "1"


@pytest.mark.parametrize(
    "story",
    [
        "import helpers\ndef fn(c, x): helpers.a()\n# file: helpers.py\ndef a(): return «1|2»",
        "import helpers\ndef fn(c, x): from helpers import a; a()\n# file: helpers.py\ndef a(): return «1|2»",
        "import helpers\ndef fn(c, x): from helpers import a; return a\n# file: helpers.py\na = «1|2»",
    ],
)
def test_old_code_never_runs_under_the_key_of_an_edited_file(tmp_path, story):
    write(tmp_path, project(story, 0))
    with imported(tmp_path) as script:
        write(tmp_path, project(story, 1))
        with pytest.raises(MarinError, match=r"helpers\.a as loaded is not what .* now says"):
            identify(script)


def test_an_edit_between_the_plan_and_the_run_is_caught_unless_it_is_harmless(tmp_path):
    story = "def fn(c, x): from helpers import a; a()\n# file: helpers.py\ndef a(): return «1|2»"
    write(tmp_path, project(story, 0))
    with imported(tmp_path) as script:
        check = identify(script).code_check
        write(tmp_path, {"helpers.py": "# a comment\ndef a(): return 1\ndef b(): pass"})
        check.verify()
        write(tmp_path, project(story, 1))
        with pytest.raises(MarinError, match=r"helpers\.a differs from the plan's"):
            check.verify()
        assert "helpers" not in sys.modules


def test_a_worker_refuses_a_constant_that_only_the_driver_has(tmp_path):
    write(tmp_path, project("import helpers\ndef fn(c, x): return helpers.STOP\n# file: helpers.py\nSTOP = {'a'}", 0))
    with imported(tmp_path) as script:
        script.helpers.STOP.add("the")
        shipped = pickle.loads(pickle.dumps(identify(script).code_check))
        shipped.verify_constants()
    with imported(tmp_path), pytest.raises(MarinError, match=r"helpers\.STOP differs from the plan's"):
        shipped.verify_constants()


def test_a_notebook_cell_is_read_like_a_file(monkeypatch):
    def key(cell, number):
        name, namespace = f"<ipython-input-{number}>", {"__name__": "__main__"}
        monkeypatch.setitem(linecache.cache, name, (len(cell), None, cell.splitlines(keepends=True), name))
        exec(compile(cell, name, "exec"), namespace)
        return Identifier().identify(ExecutorStep("s", namespace["fn"])).key({})

    first = key("N = 1\ndef fn(c, x): return N", 1)
    assert first == key("N = 1\n\ndef fn(c, x):\n    'Doc.'\n    return N", 2)
    assert first != key("N = 2\ndef fn(c, x): return N", 3)
