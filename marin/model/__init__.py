"""The model's shape and arithmetic, its optimizers, and the bases of your own. None of this imports JAX."""

from marin.model.config import ModelConfig, recipe_shape
from marin.model.kernels import Kernels
from marin.model.levanter.declared import LevanterModel, levanter_model
from marin.model.optimizers.optimizer_config import AdamW, Optimizer, OptimizerConfig, recipe_optimizer
from marin.model.parts import Head, Layer, Objective, Output, Part, Router, Weight

__all__ = [
    "AdamW",
    "Head",
    "Kernels",
    "Layer",
    "LevanterModel",
    "ModelConfig",
    "Objective",
    "Optimizer",
    "OptimizerConfig",
    "Output",
    "Part",
    "Router",
    "Weight",
    "levanter_model",
    "recipe_optimizer",
    "recipe_shape",
]
