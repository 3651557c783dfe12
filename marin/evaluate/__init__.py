"""What is done with a checkpoint: scores, samples and exports."""

from marin.evaluate.config import Sample
from marin.evaluate.exports.loading import load_export
from marin.evaluate.exports.step import export
from marin.evaluate.samples import read_samples, sample
from marin.evaluate.scores import Mean, PositionLoss, Scores, SetScore, TaskScore, read_scores
from marin.evaluate.step import evaluate

__all__ = [
    "Mean",
    "PositionLoss",
    "Sample",
    "Scores",
    "SetScore",
    "TaskScore",
    "evaluate",
    "export",
    "load_export",
    "read_samples",
    "read_scores",
    "sample",
]
