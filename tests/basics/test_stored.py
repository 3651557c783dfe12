import pytest

from marin import ExecutorStep, MarinError, run_steps
from marin.data import read_composition, read_mixture, read_stats, read_tokenizer
from marin.evaluate import read_samples, read_scores
from marin.report import read_report
from marin.scaling import read_comparison, read_fit, read_forecast, read_sweep
from marin.train import read_run

READERS = {
    "comparison.json": read_comparison,
    "composition.json": read_composition,
    "fit.json": read_fit,
    "forecast.json": read_forecast,
    "info.json": read_tokenizer,
    "mixture.json": read_mixture,
    "report.json": read_report,
    "run.json": read_run,
    "samples.json": read_samples,
    "scores.json": read_scores,
    "stats.json": read_stats,
    "sweep.json": read_sweep,
}


def write_format_2(names, ctx):
    (ctx.output / "metrics.jsonl").write_text("")
    for name in names:
        (ctx.output / name).write_text('{"format": 2}')


def test_every_reader_refuses_a_newer_format(tmp_path):
    step = ExecutorStep("future", write_format_2, list(READERS))
    result = run_steps([step], prefix=tmp_path)[step]
    for reader in READERS.values():
        with pytest.raises(MarinError, match=r"format 2.*Upgrade Marin"):
            reader(result)
