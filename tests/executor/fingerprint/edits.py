"""A generator of small projects with one edit each, written «before¦after», that changes what the step computes.

A project is a script whose `fn(CONFIG)` gives the result, and perhaps more files, each after `# file: name`. The
generator crosses kinds of values with the ways to hold one, and kinds of set-up with the places to do it. Those in
edits.txt need no crossing. `python -m tests.executor.fingerprint.edits [PATTERN]` tries every project.
"""

import itertools
import random
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from marin import ExecutorStep, MarinError
from marin.executor.config.encoding import deliver
from marin.executor.planning.keys import Identifier
from tests.executor.projects import imported, write

HEADER = """\
import collections, enum, functools, importlib, itertools, operator, os, random, re, sys, textwrap, types
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import NamedTuple
from marin import ExecutorStep
"""

# What to define first, an expression for the value, and how a step uses it as X.
VALUES = {
    "number": ("", "«1¦2»", "X"),
    "nested constant": ("", "{'a': [1, («1¦2», 3)]}", "X"),
    "order of a dict": ("", "«{'a': 1, 'b': 2}¦{'b': 2, 'a': 1}»", "list(X)"),
    "re flags": ("", "re.compile('a', «0¦re.I»)", "X.findall('aA')"),
    "regex": ("import regex", "regex.compile('«a¦b»')", "X.findall('ab')"),
    "array": ("import numpy", "numpy.full(2, «1¦2»)", "X.tolist()"),
    "array of objects": ("import numpy", "numpy.array([«1¦2», None])", "X.tolist()"),
    "seeded generator": ("import numpy", "numpy.random.default_rng(«1¦2»)", "X.random()"),
    "seeded Random": ("", "random.Random(«1¦2»)", "X.random()"),
    "library object": ("", "textwrap.TextWrapper(«3¦6»)", "X.wrap('aa bb cc')"),
    "iterator": ("", "iter([«1¦2», 3])", "next(X)"),
    "text buffer": ("import io", "io.StringIO('«a¦b»')", "X.getvalue()"),
    "struct": ("import struct", "struct.Struct('«<¦>»h')", "X.pack(1)"),
    "typed array": ("import array", "array.array('i', [«1¦2»])", "X[0]"),
    "itemgetter": ("", "operator.itemgetter(«0¦1»)", "X('ab')"),
    "deque's limit": ("", "collections.deque(maxlen=«1¦2»)", "X.extend('abc') or list(X)"),
    "default factory": ("", "collections.defaultdict(«list¦int»)", "X['a']"),
    "partial": ("", "functools.partial(pow, «2¦3»)", "X(2)"),
    "closure": ("def scale(k): return lambda n: n * k", "scale(«1¦2»)", "X(3)"),
    "dict subclass": (
        "class V(dict):\n    def __init__(s, unk=0): s.unk = unk\n    def __missing__(s, k): return s.unk",
        "V(«0¦1»)",
        "X['x']",
    ),
    "dict subclass's method": ("class V(dict):\n    def __missing__(s, k): return «1¦2»", "V()", "X['x']"),
    "list subclass": (
        "class V(list): pass\ndef made(k):\n    v = V('a')\n    v.k = k\n    return v",
        "made(«1¦2»)",
        "X.k",
    ),
    "set subclass": (
        "class V(set): pass\ndef made(k):\n    v = V('a')\n    v.k = k\n    return v",
        "made(«1¦2»)",
        "X.k",
    ),
    "tuple subclass": (
        "class V(tuple): pass\ndef made(k):\n    v = V()\n    v.k = k\n    return v",
        "made(«1¦2»)",
        "X.k",
    ),
    "str subclass": (
        "class V(str): pass\ndef made(k):\n    v = V('a')\n    v.k = k\n    return v",
        "made(«1¦2»)",
        "X.k",
    ),
    "str subclass's method": ("class V(str):\n    def k(s): return «1¦2»", "V('a')", "X.k()"),
    "Path subclass": ("class V(Path):\n    def k(s): return «1¦2»", "V('a')", "X.k()"),
    "UserDict subclass": (
        "class V(collections.UserDict):\n    def __init__(s, k):\n        super().__init__()\n        s.k = k",
        "V(«1¦2»)",
        "getattr(X, 'k', None)",
    ),
    "Random subclass": ("class V(random.Random): pass", "V(«1¦2»)", "X.random()"),
    "exception": ("class V(Exception): pass", "V(«1¦2»)", "X.args"),
    "Decimal subclass": ("import decimal\nclass V(decimal.Decimal): pass", "V(«1¦2»)", "str(X)"),
    "array subclass": ("import numpy\nclass V(numpy.ndarray): pass", "numpy.full(2, «1¦2»).view(V)", "X.tolist()"),
    "partial subclass": (
        "class V(functools.partial):\n    def __call__(s): return s.func(*s.args) + «1¦2»",
        "V(abs, 1)",
        "X()",
    ),
    "slots": ("class V:\n    __slots__ = ('k',)\n    def __init__(s, k): s.k = k", "V(«1¦2»)", "X.k"),
    "special attribute": ("class V:\n    def __init__(s, k): s.__k__ = k", "V(«1¦2»)", "X.__k__"),
    "class as decorator": (
        "class V:\n    def __init__(s, f): functools.update_wrapper(s, f)\n    def __call__(s): return s.__wrapped__()",
        "V(lambda: «1¦2»)",
        "X()",
    ),
    "undeclared attribute": (
        "@dataclass\nclass V:\n    n: int = 0\ndef made(k):\n    v = V()\n    v.k = k\n    return v",
        "made(«1¦2»)",
        "X.k",
    ),
    "attribute from a setter": (
        "@dataclass\nclass V:\n    def using(s, k):\n        s.k = k\n        return s",
        "V().using(«1¦2»)",
        "X.k",
    ),
    "dataclass that is a list": (
        "@dataclass\nclass V(list):\n    n: int = 0\ndef made(k):\n    v = V()\n    v.append(k)\n    return v",
        "made(«1¦2»)",
        "X[0]",
    ),
    "pydantic extra": (
        "import pydantic\nclass V(pydantic.BaseModel, extra='allow'):\n    n: int",
        "V(n=1, k=«1¦2»)",
        "X.k",
    ),
    "pydantic private": (
        "import pydantic\nclass V(pydantic.BaseModel):\n    _k: int = 0\n"
        "def made(k):\n    v = V()\n    v._k = k\n    return v",
        "made(«1¦2»)",
        "X._k",
    ),
    "enum with a label": (
        "class V(enum.Enum):\n    def __new__(c, n, k):\n        v = object.__new__(c)\n        v._value_, v.k = n, k\n"
        "        return v\n    A = 1, «1¦2»",
        "V.A",
        "X.k",
    ),
    "compared field": (
        "@dataclass(order=True)\nclass V:\n    a: int = field(compare=«True¦False»)\n    b: int = 0",
        "[V(1, 5), V(2, 3)]",
        "min(X).a",
    ),
    "field's metadata": (
        "@dataclass\nclass V:\n    a: int = field(default=0, metadata={'k': «1¦2»})",
        "V()",
        "fields(X)[0].metadata['k']",
    ),
    "vectorize": ("import numpy", "numpy.vectorize(lambda n: n / 2, otypes=[«int¦float»])", "X([1]).tolist()"),
    "optax optimizer": ("import optax", "optax.sgd(«0.1¦0.5»)", "float(X.update(1.0, X.init(1.0))[0])"),
    "optax chain": (
        "import optax",
        "optax.chain(optax.clip(«0.1¦0.5»), optax.scale(2.0))",
        "float(X.update(1.0, X.init(1.0))[0])",
    ),
    "optax schedule": ("import optax", "optax.warmup_cosine_decay_schedule(0, «0.1¦0.5», 10, 100)", "float(X(10))"),
    "optax boundaries": ("import optax", "optax.piecewise_constant_schedule(1.0, {«5¦50»: 0.1})", "float(X(10))"),
    "jax axes": ("import jax", "jax.vmap(jax.numpy.sum, «0¦1»)", "X(jax.numpy.arange(4).reshape(2, 2)).tolist()"),
    "jax key": ("import jax", "jax.random.key(«1¦2»)", "jax.random.key_data(X).tolist()"),
}

HOLDERS = {
    "global": "{define}\nX = {value}\ndef fn(c): return {use}",
    "in a container": "{define}\nALL = {{'x': [{value}]}}\ndef fn(c):\n    X = ALL['x'][0]\n    return {use}",
    "captured": "{define}\ndef make(X): return lambda c: {use}\nfn = make({value})",
    "partial's argument": "{define}\ndef use(X, c): return {use}\nfn = functools.partial(use, {value})",
    "default argument": "{define}\nMADE = {value}\ndef fn(c, X=MADE): return {use}",
    "class attribute": "{define}\nclass Box:\n    x = {value}\ndef fn(c):\n    X = vars(Box)['x']\n    return {use}",
    "instance attribute": "{define}\nclass Box:\n    def __init__(s, x): s.x = x\n"
    "    def __call__(s, c):\n        X = s.x\n        return {use}\nfn = Box({value})",
    "set by a function": "{define}\ndef set_up(x):\n    global X\n    X = x\nset_up({value})\ndef fn(c): return {use}",
    "config": "{define}\nCONFIG = {{'x': {value}}}\ndef fn(c):\n    X = c['x']\n    return {use}",
    "helper": "from helpers import use\ndef fn(c): return use()\n# file: helpers.py\n{define}\nX = {value}\n"
    "def use(): return {use}",
    "lazy helper": "def fn(c):\n    from helpers import use\n    return use()\n"
    "# file: helpers.py\n{define}\nX = {value}\ndef use(): return {use}",
}

# The definition of X, a statement that changes it, and how a step uses it.
SET_UPS = {
    "item": ("X = {}", "X['k'] = «1¦2»", "X"),
    "append": ("X = []", "X.append(«1¦2»)", "X"),
    "result kept": ("X = {}", "old = X.setdefault('k', «1¦2»)", "X"),
    "sort": ("X = [1, 2]", "X.sort(reverse=«False¦True»)", "X"),
    "alias": ("X = {'inner': {}}", "inner = X['inner']; inner['k'] = «1¦2»", "X"),
    "library function": ("X = [3]", "import heapq; done = heapq.heappush(X, «1¦2»)", "X"),
    "attribute": ("X = textwrap.TextWrapper()", "X.width = «3¦6»", "X.wrap('aa bb cc')"),
    "setattr": ("X = textwrap.TextWrapper()", "done = setattr(X, 'width', «3¦6»)", "X.wrap('aa bb cc')"),
    "seed": ("X = random.Random(0)", "done = X.seed(«1¦2»)", "X.random()"),
    "tokens": (
        "from tokenizers import Tokenizer, models\nX = Tokenizer(models.BPE())",
        "n = X.add_tokens(«['<a>']¦['<a>', '<b>']»)",
        "X.get_vocab_size()",
    ),
    "unreadable object": (
        "import hashlib\nX = hashlib.sha256()",
        "done = X.update(b'«a¦b»')",
        "X.hexdigest()",
    ),
    "class attribute": ("class X:\n    k = 0", "X.k = «1¦2»", "X.k"),
    "class method": (
        "class X:\n    k = 0\n    @classmethod\n    def use(cls, k): cls.k = k",
        "done = X.use(«1¦2»)",
        "X.k",
    ),
    "own object": ("class Box:\n    def put(s, k): s.k = k\nX = Box()", "done = X.put(«1¦2»)", "X.k"),
    "thread's variable": ("import threading\nX = threading.local()", "X.k = «1¦2»", "X.k"),
}

_EAGER = "from helpers import use\ndef fn(c): return use()\n"
_LAZY = "def fn(c):\n    from helpers import use\n    return use()\n"
_HELPERS = "# file: helpers.py\n{define}\ndef use(): return {use}\n"
_INDIRECT = "def inner():\n    {change}\ndef outer(): return inner()\nready = outer()\n"
PLACES = {
    "in the script": "{define}\n{change}\ndef fn(c): return {use}",
    "through functions": "{define}\n" + _INDIRECT + "def fn(c): return {use}",
    "by the importer": "from helpers import X\n{change}\n" + _EAGER + _HELPERS,
    "by a third module": "import tuning\n" + _EAGER + _HELPERS + "# file: tuning.py\nfrom helpers import X\n{change}",
    "in a lazy module": _LAZY + _HELPERS + "{change}",
    "through a lazy module's functions": _LAZY + _HELPERS + _INDIRECT,
    "by the script, in a lazy module": "from helpers import X\n{change}\n" + _LAZY + _HELPERS,
    "by a lazy package": "def fn(c):\n    from pkg import use\n    return use()\n"
    "# file: pkg/__init__.py\nfrom .core import use\nfrom . import tuning\n"
    "# file: pkg/core.py\n{define}\ndef use(): return {use}\n# file: pkg/tuning.py\nfrom .core import X\n{change}",
    "whole: by a lazy module, in a loaded one": "from helpers import use\n"
    "def fn(c):\n    import relay\n    return use()\n"
    + _HELPERS
    + "# file: relay.py\nimport tuning\n# file: tuning.py\nfrom helpers import X\n{change}",
}


class Edit(NamedTuple):
    kind: str
    way: str
    text: str

    @property
    def name(self):
        return f"{self.kind}, {self.way}" if self.way else self.kind

    @property
    def needs_jax(self):
        return self.kind.startswith(("optax", "jax"))

    def files(self, side, revision=0):
        """`revision` varies the comments of every file, and unless a module counts whole, code that nothing uses."""
        text = re.sub(r"«(.*?)¦(.*?)»", lambda edit: edit[side + 1], self.text, flags=re.DOTALL)
        script, *others = re.split(r"# file: (\S+)\n", text)
        files = {"script.py": script, **dict(zip(others[::2], others[1::2], strict=True))}
        unused = "" if "whole" in self.name else UNRELATED.format(revision)
        top = f'"""Revision {revision}."""\n' + "# a comment\n" * revision
        return files | {name: f"{top}{HEADER}{code}\n{unused}" for name, code in files.items() if name.endswith(".py")}


UNRELATED = """
SPARE = [{0}]
SPARE.append(len(SPARE))
def spare(n): return n + {0}
class Spare:
    n = spare({0})
"""


def written_in(file):
    _, *parts = re.split(r"(?m)^=== (.*)\n", Path(__file__).with_name(file).read_text(encoding="utf-8"))
    return [Edit(kind, "", text) for kind, text in zip(parts[::2], parts[1::2], strict=True)]


def all_edits():
    for (kind, (define, value, use)), (way, holder) in itertools.product(VALUES.items(), HOLDERS.items()):
        yield Edit(kind, way, holder.format(define=define, value=value, use=use))
    for (kind, (define, change, use)), (way, place) in itertools.product(SET_UPS.items(), PLACES.items()):
        yield Edit(f"set-up: {kind}", way, place.format(define=define, change=change, use=use))
    yield from written_in("edits.txt")


def sample(seed):
    """Every kind of edit once, each in a way that the seed picks."""
    chance = random.Random(seed)
    return [chance.choice(list(edits)) for _, edits in itertools.groupby(all_edits(), lambda edit: edit.kind)]


def key_and_result(folder, files):
    write(folder, files)
    with imported(folder) as script:
        config = getattr(script, "CONFIG", None)
        key = Identifier().identify(ExecutorStep("step", script.fn, config)).key({})
        return key, repr(script.fn(deliver(config, None)))


def try_edit(edit, folder):
    """What comes of an edit, and the key before it. The oracle is running the function before and after."""
    try:
        key, result = key_and_result(folder / "before", edit.files(0))
    except MarinError as error:
        return "refused", str(error)
    if key_and_result(folder / "unrelated", edit.files(0, revision=2)) != (key, result):
        return "wasteful", key
    new_key, new_result = key_and_result(folder / "after", edit.files(1))
    return ("no effect" if new_result == result else "stale" if new_key == key else "fresh"), key


if __name__ == "__main__":
    tally = Counter()
    for edit in all_edits():
        if re.search("|".join(sys.argv[1:]), edit.name):
            with tempfile.TemporaryDirectory() as temporary:
                verdict, key = try_edit(edit, Path(temporary))
            tally[verdict] += 1
            print(verdict, edit.name, key.replace("\n", " "), sep="\t", flush=True)
    print(dict(tally))
