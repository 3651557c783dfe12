"""Swarms whose truth is known: each set learns from its own source, a little from the others, and nothing from junk."""

import numpy as np

from marin.scaling.mixtures.swarm_table import Swarm
from marin.scaling.tables import csv_text

SOURCES, SETS = ["code", "junk", "math", "web"], ["python", "sums", "wiki"]
_VALUES = np.array([[9, 1, 0.5], [0, 0, 0], [1, 9, 0.5], [0.5, 0.5, 6]])


def true_losses(mixtures):
    """Not the law that is fitted, so that no test passes just by sharing its form."""
    return 2 + 1 / (1 + np.log1p(4 * np.asarray(mixtures)) @ _VALUES / 4)


def simulated(runs=24, concentration=1.0):
    generator = np.random.default_rng(0)
    mixtures = generator.dirichlet(np.full(len(SOURCES), concentration), runs)
    losses = true_losses(mixtures) + 0.002 * generator.standard_normal((runs, len(SETS)))
    return Swarm([f"run{number}" for number in range(runs)], SOURCES, SETS, mixtures, losses)


def as_csv(swarm):
    columns = ["run", *(f"weight.{name}" for name in swarm.sources), *(f"loss.{name}" for name in swarm.sets)]
    figures = np.hstack([swarm.mixtures, swarm.losses]).round(4).tolist()
    rows = [dict(zip(columns, [run, *row], strict=True)) for run, row in zip(swarm.runs, figures, strict=True)]
    return csv_text(columns, rows)
