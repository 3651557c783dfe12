"""Marin: from raw text to a forecast-checked language model, as a graph of steps whose results are kept by content."""

from marin.errors import MarinError
from marin.executor.driver.outcome import Outcome
from marin.executor.main import executor_main, run_steps
from marin.executor.step import ExecutorStep, Input, Resources, source
from marin.executor.worker.context import Context
from marin.executor.worker.stopping import Lost, Preempted
from marin.markers import added, unhashed

__all__ = [
    "Context",
    "ExecutorStep",
    "Input",
    "Lost",
    "MarinError",
    "Outcome",
    "Preempted",
    "Resources",
    "added",
    "executor_main",
    "run_steps",
    "source",
    "unhashed",
]
