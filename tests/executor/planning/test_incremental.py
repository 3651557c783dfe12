"""For random graphs and random edits, an incremental build equals one from nothing, and runs only what it must."""

import random
import shutil
from dataclasses import dataclass, field

import pytest

from marin import run_steps
from tests.executor.projects import imported, write

ROUNDS = 12

SCRIPT = """
from dataclasses import dataclass
from pathlib import Path
from marin import ExecutorStep, Input, source, unhashed
import eager

HERE = Path(__file__).parent

@dataclass(frozen=True)
class Config:
    inputs: list[Input]
    amount: int
    threads: int = unhashed(1)

def finish(config, ctx, term):
    total = config.amount + term + sum(int(each.path.read_text()) for each in config.inputs)
    (ctx.output / "value").write_text(str(total % 3))  # so that many edits give the old bytes

def plain(config, ctx):
    finish(config, ctx, 0)

def helped(config, ctx):
    finish(config, ctx, eager.term())

def importing(config, ctx):
    from lazy import term
    finish(config, ctx, term())

def build(specs):
    steps = []
    for spec in specs:
        inputs = [source(HERE / i) if isinstance(i, str) else steps[i].output / "value" for i in spec.inputs]
        config = Config(inputs, spec.amount, spec.threads)
        steps.append(ExecutorStep(f"step{len(steps)}", globals()[spec.function], config))
    return steps
"""

HELPER = """
CONSTANT = {constant}

def term():
    '''Revision {revision}.'''
    return CONSTANT + {literal}  # revision {revision}

def unrelated():
    return {revision}
"""

MODULE_OF = {"plain": None, "helped": "eager", "importing": "lazy"}


@dataclass
class Spec:
    function: str
    inputs: list  # indices of earlier steps, and names of sources
    amount: int = 0
    threads: int = 1


@dataclass
class Project:
    """The edits, and a model of what they must lead to that shares no code with the executor."""

    rng: random.Random
    specs: list = field(default_factory=list)
    sources: dict = field(default_factory=lambda: {"a.txt": 0, "b.txt": 1})
    helpers: dict = field(
        default_factory=lambda: {m: dict.fromkeys(["constant", "literal", "revision"], 0) for m in ("eager", "lazy")}
    )
    built: set = field(default_factory=set)

    def pick_inputs(self, index):
        return self.rng.sample([*range(index), *self.sources], self.rng.randint(0, 2))

    def add_step(self):
        self.specs.append(Spec(self.rng.choice([*MODULE_OF]), self.pick_inputs(len(self.specs))))

    def edit(self):
        rng, index = self.rng, self.rng.randrange(len(self.specs))
        match rng.choice(["amount", "threads", "function", "wiring", "source", "code", "code", "comment", "add"]):
            case "amount" | "threads" as name:
                setattr(self.specs[index], name, rng.randrange(4))
            case "function":
                self.specs[index].function = rng.choice([*MODULE_OF])
            case "wiring":
                self.specs[index].inputs = self.pick_inputs(index)
            case "source":
                self.sources[rng.choice([*self.sources])] = rng.randrange(4)
            case "code":
                self.helpers[rng.choice([*self.helpers])][rng.choice(["constant", "literal"])] = rng.randrange(4)
            case "comment":
                self.helpers[rng.choice([*self.helpers])]["revision"] += 1
            case "add":
                self.add_step()

    def files(self):
        helpers = {f"{name}.py": HELPER.format(**values) for name, values in self.helpers.items()}
        return {"script.py": SCRIPT, **helpers, **{name: str(value) for name, value in self.sources.items()}}

    def expect(self):
        """Each step's value, and the steps that have never run with this config, input and code."""
        values, must_run = [], set()
        for index, spec in enumerate(self.specs):
            inputs = tuple(self.sources[each] if isinstance(each, str) else values[each] for each in spec.inputs)
            helper = self.helpers.get(MODULE_OF[spec.function])
            code = (helper["constant"], helper["literal"]) if helper else ()
            values.append((spec.amount + sum(code) + sum(inputs)) % 3)
            if (work := (index, spec.function, spec.amount, inputs, code)) not in self.built:
                self.built.add(work)
                must_run.add(f"step{index}")
        return values, must_run


def build(folder, specs, prefix):
    """The values, the steps that started an attempt, and the outcome."""
    before = set(prefix.glob("*/*/*.start.json"))
    with imported(folder) as script:
        steps = script.build(specs)
        outcome = run_steps(steps, prefix=prefix)
    started = [record.parts[-3] for record in set(prefix.glob("*/*/*.start.json")) - before]
    return [int((outcome[step].path / "value").read_text()) for step in steps], sorted(started), outcome


@pytest.mark.parametrize("seed", range(4))
def test_an_incremental_build_is_never_stale_and_never_wasteful(tmp_path, seed):
    project, folder = Project(random.Random(seed)), tmp_path / "project"
    for _ in range(8):
        project.add_step()
    for number in range(ROUNDS):
        write(folder, project.files())
        expected, must_run = project.expect()
        values, started, outcome = build(folder, project.specs, tmp_path / "store")
        assert (values, started) == (expected, sorted(must_run))

        if number % 4 == 3:
            fresh_values, _, fresh = build(folder, project.specs, tmp_path / f"fresh{number}")
            names = [f"step{index}" for index in range(len(values))]
            assert fresh_values == values and all(fresh[name].digest == outcome[name].digest for name in names)
            lost = project.rng.choice(names)
            shutil.rmtree(outcome[lost].path)
            assert build(folder, project.specs, tmp_path / "store")[:2] == (values, [lost])
        for _ in range(project.rng.randint(1, 3)):
            project.edit()
