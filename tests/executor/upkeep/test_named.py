"""Every reader takes the name of a step, as it takes that step's result."""

import pytest

from marin import MarinError
from marin.data import read_composition, read_mixture, read_stats, read_tokenizer
from marin.evaluate import read_samples, read_scores
from marin.executor import Store
from marin.report import closing_table, read_report
from marin.scaling import read_comparison, read_fit, read_forecast, read_sweep
from marin.train import read_run

pytestmark = pytest.mark.slow

READERS = {
    "data/code/read": read_stats,
    "data/corpus/tokenizer": read_tokenizer,
    "smoke/mix/pretrain": read_mixture,
    "smoke/composition": read_composition,
    "smoke/fit": read_fit,
    "smoke/forecast": read_forecast,
    "smoke/hero/midtrain": read_run,
    "smoke/evaluate": read_scores,
    "smoke/samples": read_samples,
    "smoke/report": read_report,
}


@pytest.mark.parametrize("name", READERS)
def test_a_name_reads_as_its_result_does(smoke, name, monkeypatch):
    store, read = Store(smoke.prefix), READERS[name]
    entry = store.current(name)
    expected = read(store.resolve({"step": name, "key": entry.key, "attempt": entry.result.number}))
    assert read(name, prefix=smoke.prefix) == expected
    monkeypatch.setenv("MARIN_PREFIX", str(smoke.prefix))
    assert read(f"{name}:{entry.key[:8]}") == expected


@pytest.mark.parametrize("read", [read_sweep, read_comparison, read_scores, closing_table])
def test_a_wrong_name_is_refused(smoke, read):
    for given, message in (("smoke/fit", "another kind of step"), ("smoke/fitt", "Did you mean"), (3, "a step's name")):
        with pytest.raises(MarinError, match=message):
            read(given, prefix=smoke.prefix)
