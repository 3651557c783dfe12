"""Pretraining, midtraining and forks."""

from marin.train.cards import Card, card_named
from marin.train.config import Checkpoints, Operation, RunSpec, Tracking
from marin.train.history import Evaluation, Join, Metric, Run, Speed
from marin.train.open_models import OpenModel, open_model
from marin.train.preflight import check_fit, preflight
from marin.train.rehearsal.action import rehearse
from marin.train.runs import read_run, read_runs
from marin.train.steps import checkpoint, fork, midtrain, pretrain

__all__ = [
    "Card",
    "Checkpoints",
    "Evaluation",
    "Join",
    "Metric",
    "OpenModel",
    "Operation",
    "Run",
    "RunSpec",
    "Speed",
    "Tracking",
    "card_named",
    "check_fit",
    "checkpoint",
    "fork",
    "midtrain",
    "open_model",
    "preflight",
    "pretrain",
    "read_run",
    "read_runs",
    "rehearse",
]
