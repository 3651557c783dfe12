import json

import pytest

from marin import run_steps
from marin.cli import main
from marin.data import Mixture
from marin.data.mixing.sequences import Sequences
from marin.train import midtrain, pretrain

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def last(tiny):
    first = pretrain("traced/pretrain", tiny.changed(seed=3, data_share=0.5), tiny.even, tiny.corpus.eval)
    last = midtrain("traced/midtrain", first, tiny.mostly_code)
    run_steps([last], prefix=tiny.prefix)
    return last


def batch(tiny, *words):
    return main(["batch", "traced", *words, "--prefix", str(tiny.prefix)])


@pytest.mark.parametrize("step", [1, 33])
def test_the_batch_of_a_step_is_the_one_that_training_read(tiny, last, capsys, step):
    def opened(mixture):
        outcome = run_steps([mixture.step, *(cells.step for cells in mixture.sources.values())], prefix=tiny.prefix)
        sources = {name: outcome[cells.step] for name, cells in mixture.sources.items()}
        return Mixture(outcome[mixture.step] / mixture.plan.subpath, sources)

    sequences = Sequences([(0, opened(tiny.even), 16), (32 * 8, opened(tiny.mostly_code), 16)], seed=3, share=0.5)
    capsys.readouterr()
    assert batch(tiny, str(step), "--json") == 0
    traced = json.loads(capsys.readouterr().out)["sequences"]
    tokens = [[token for document in row["documents"] for token in document["tokens"]] for row in traced]
    assert tokens == sequences.read(range((step - 1) * 8, step * 8))[0].tolist()

    assert batch(tiny, str(step), "--whole", "--limit", "1") == 0
    printed = capsys.readouterr().out
    assert printed.startswith(f"--- row 0: {traced[0]['source']}, topic {traced[0]['topic']}")
    assert traced[0]["documents"][0]["text"] in printed
    assert "row 1" not in printed


def test_a_step_beyond_the_run_is_refused(tiny, last, capsys):
    assert batch(tiny, "41") == 2
    assert "has the steps 1 to 40" in capsys.readouterr().err
