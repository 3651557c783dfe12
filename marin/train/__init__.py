"""Runs and their phases, forks and cooldowns, and the models that they make."""

from marin.model.optimizers.schedules import WSD, Cosine, Linear
from marin.train.averages import average
from marin.train.cards import Card, card_named
from marin.train.config import BatchRamp, Checkpoints, Operation, RunSpec, Tracking
from marin.train.models import checkpoint
from marin.train.open_models import OpenModel, open_model
from marin.train.preflight import check_fit, preflight
from marin.train.records.history import Evaluation, Join, Metric, Run, Speed
from marin.train.records.runs import read_run, read_runs
from marin.train.rehearsal.action import rehearse
from marin.train.steps import cooldown, fork, midtrain, pretrain, train

__all__ = [
    "WSD",
    "BatchRamp",
    "Card",
    "Checkpoints",
    "Cosine",
    "Evaluation",
    "Join",
    "Linear",
    "Metric",
    "OpenModel",
    "Operation",
    "Run",
    "RunSpec",
    "Speed",
    "Tracking",
    "average",
    "card_named",
    "check_fit",
    "checkpoint",
    "cooldown",
    "fork",
    "midtrain",
    "open_model",
    "preflight",
    "pretrain",
    "read_run",
    "read_runs",
    "rehearse",
    "train",
]
