import enum
import json
from collections import defaultdict
from dataclasses import InitVar, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import pytest

from marin import ExecutorStep, Input, MarinError, source
from marin.executor.config.differences import config_differences, flatten
from marin.executor.config.encoding import deliver, encode_config
from marin.executor.config.hashing import canonical_json
from marin.executor.config.restoring import restore
from marin.markers import added, unhashed

type Rate = float


class Norm(enum.Enum):
    RMS = "rms"
    LAYER = "layer"


class Pair(NamedTuple):
    weight: float
    text: Input | None = None


@dataclass(frozen=True)
class Adam:
    lr: float = 0.003


@dataclass(frozen=True)
class Sgd:
    lr: float = 0.003


@dataclass(frozen=True)
class Config:
    optimizer: Adam | Sgd = Adam()
    steps: int = 10
    decay: "Annotated[Rate | None, 'per step']" = None
    betas: tuple[float, int] = (0.9, 2)
    weights: dict[str, float] = field(default_factory=dict)
    norm: Norm = Norm.RMS
    extra: Any = None
    threads: Any = unhashed(4)
    dropout: float = added(0.0)
    layers: list[int] = added([], default=[])


def text(**changes):
    return canonical_json(encode_config(Config(**changes)).tree)


def changes(old, new):
    return list(config_differences(json.loads(text(**old)), encode_config(Config(**new)).tree))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"optimizer": Adam(1)}, {"optimizer": Adam(1.0)}),
        ({"steps": 1e3}, {"steps": np.int64(1000)}),
        ({"decay": 1}, {"decay": np.float32(1)}),
        ({"betas": [1, 2.0]}, {"betas": (1.0, 2)}),
        ({"weights": {"a": 1, "b": 2}}, {"weights": {"b": 2.0, "a": 1.0}}),
        ({"extra": {3: "x", "b": 1, None: 2}}, {"extra": {None: 2, "b": 1, 3: "x"}}),
        ({"extra": {"a", "b", 10, 9}}, {"extra": frozenset({9, 10, "b", "a"})}),
        ({"extra": float("nan")}, {"extra": float("inf") - float("inf")}),
        ({}, {"threads": object()}),
        ({}, {"dropout": 0}),
    ],
)
def test_two_spellings_of_one_config_encode_alike(one, other):
    assert text(**one) == text(**other)


def test_different_values_never_encode_alike():
    values = [1, 1.0, True, "1", None, "None", [1], {1}, {"1": 1}, {1: 1}, b"1", Path("1"), float("inf"), "inf"]
    values += [Norm.RMS, "rms", Adam(), Sgd(), {"$class": "Adam", "lr": 0.003}, {"$float": "inf"}, Pair(1), 0.0, -0.0]
    assert len({text(extra=value) for value in values}) == len(values)
    assert text(decay=2**53 + 1) != text(decay=2**53)


def test_an_added_field_counts_only_once_it_leaves_its_legacy_value():
    assert "dropout" not in text() and "layers" not in text()
    assert changes({}, {"dropout": 0.1, "layers": [2]}) == ["dropout: (not set) -> 0.1", "layers: (not set) -> [2]"]


def test_state_passed_through_an_init_var_counts():
    @dataclass
    class Scaled:
        scale: InitVar[int]

        def __post_init__(self, scale):
            self._width = 8 * scale

    assert text(extra=Scaled(1)) != text(extra=Scaled(2))


def test_a_value_that_cannot_be_encoded_is_refused_by_its_path():
    with pytest.raises(MarinError, match=r"field extra.rngs\[1\] holds a value of type Generator.*unhashed"):
        text(extra={"rngs": [0, np.random.default_rng()]})
    with pytest.raises(MarinError, match="field steps holds an integer of more than 4096 bits"):
        text(steps=10**5000)
    with pytest.raises(MarinError, match=r"field extra holds the step first.*step\.output"):
        text(extra=ExecutorStep("first", print))


def test_a_config_that_contains_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(MarinError, match="more than 64 levels"):
        text(extra=loop)


def test_inputs_are_found_anywhere_and_delivered_resolved():
    a, b, c, d, cache = map(source, ["a", "b", "c", "d", "cache"])
    config = Config(extra={"x.y": [Pair(1, a)], "x": {"y": {b: 0.5}}, "set": {d, c}}, threads=cache)

    assert encode_config(config).inputs == {
        "extra.set[0]": c,
        "extra.set[1]": d,
        "extra.x.y[0].key": b,
        'extra["x.y"][0].text': a,
        "threads": cache,
    }
    assert "threads" not in encode_config(config).hashed_inputs
    delivered = deliver(config, lambda each: each / "resolved")
    assert {each.subpath for each in encode_config(delivered).inputs.values()} == {"resolved"}
    assert config.threads is cache


def test_a_step_gets_what_the_key_describes():
    config = Config(optimizer=Adam(1), steps=2.0, weights={"b": 1, "a": 2}, extra=defaultdict(list, {10: [], 9: []}))
    delivered = deliver(config, lambda each: each)

    assert repr((delivered.optimizer, delivered.steps, delivered.weights)) == "(Adam(lr=1.0), 2, {'a': 2.0, 'b': 1.0})"
    assert list(delivered.extra) == [9, 10] and delivered.extra[0] == []


def test_delivery_runs_no_post_init_and_drops_cached_inputs():
    @dataclass
    class Doubling:
        count: int
        text: Input

        def __post_init__(self):
            self.count *= 2

        @cached_property
        def texts(self):
            return [self.text]

    config = Doubling(1, source("a"))
    assert config.texts == [source("a")]
    delivered = deliver(config, lambda _: source("b"))
    assert (delivered.count, delivered.texts) == (2, [source("b")])


def test_differences_name_the_field_and_both_values():
    assert changes({}, {"optimizer": Adam(0.002)}) == ["optimizer.lr: 0.003 -> 0.002"]
    assert changes({}, {"optimizer": Sgd()}) == ["optimizer: Adam(lr=0.003) -> Sgd(lr=0.003)"]
    assert changes({"weights": {"web": 1}}, {"weights": {}}) == ["weights.web: 1.0 -> (not set)"]
    assert changes({"extra": [1, 2]}, {"extra": [True, 2]}) == ["extra[0]: 1 -> True"]
    assert changes({"extra": "a"}, {"extra": "\x1b[2J"}) == ['extra: "a" -> "\\u001b[2J"']
    [long] = changes({"extra": "x" * 999 + "old"}, {"extra": "x" * 999 + "new"})
    assert len(long) < 80 and "old" in long and "new" in long
    assert dict(flatten(encode_config(Config()).tree))["optimizer.lr"] == "0.003"


def test_a_recorded_config_is_restored_with_todays_unhashed_fields():
    then = Config(Sgd(0.1), weights={"web": 1.0}, norm=Norm.LAYER, extra=[Pair(1.0, source("old")), Pair(float("inf"))])
    today = Config(steps=99, weights={"code": 1.0}, extra=[Pair(2.0, source("new"))], threads=16, dropout=0.5)
    record = {"config": json.loads(canonical_json(encode_config(then).tree))}

    assert restore(today, record, encode_config(then).inputs) == replace(then, threads=16)

    del record["config"]["steps"]
    with pytest.raises(MarinError, match="steps did not exist then"):
        restore(today, record, encode_config(then).inputs)
