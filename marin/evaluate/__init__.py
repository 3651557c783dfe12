"""What is done with a checkpoint: scores, samples and exports."""

from marin.evaluate.answers.stored import Answer, read_answers
from marin.evaluate.config import Sample
from marin.evaluate.exports.loading import load_export
from marin.evaluate.exports.step import export
from marin.evaluate.samples import read_samples, sample
from marin.evaluate.scores import Estimate, Mean, PositionLoss, Scores, SetScore, TaskScore, Written, read_scores
from marin.evaluate.step import evaluate

__all__ = [
    "Answer",
    "Estimate",
    "Mean",
    "PositionLoss",
    "Sample",
    "Scores",
    "SetScore",
    "TaskScore",
    "Written",
    "evaluate",
    "export",
    "load_export",
    "read_answers",
    "read_samples",
    "read_scores",
    "sample",
]
