"""The hero's keys, with a fixed digest standing in for each input.

If one of these changes, an upgrade would restart that step in every store. Declare a new field with `added`, and change
a key only on purpose. `python -m tests.experiments.test_golden_keys` writes today's keys.
"""

import json
import sys
from pathlib import Path
from unittest import mock

import pytest

from marin.executor.planning.graph import build_graph

GOLDEN = Path(__file__).with_name("golden_keys.json")
SCALES = ["local", "full"]


def keys_at(scale):
    with mock.patch.object(sys, "path", [str(Path(__file__).parents[2] / "experiments"), *sys.path]):
        import hero_535b

    nodes = build_graph(hero_535b.build(hero_535b.Options(scale=scale)))
    return {node.name: node.identity.key(dict.fromkeys(node.identity.hashed_inputs, "0" * 32)) for node in nodes}


@pytest.mark.parametrize("scale", SCALES)
def test_the_heros_keys_hold(scale):
    assert keys_at(scale) == json.loads(GOLDEN.read_text())[scale]


if __name__ == "__main__":
    GOLDEN.write_text(json.dumps({scale: keys_at(scale) for scale in SCALES}, indent=1, sort_keys=True) + "\n")
