"""From a base model to one that follows instructions. See docs/post-training.md."""

from marin.posttrain.datasets import Chats, Preferences, Prompts
from marin.posttrain.dpo import dpo
from marin.posttrain.ready import chat_ready
from marin.posttrain.reinforcement.rewards import Match
from marin.posttrain.reinforcement.rollouts import Rollout, read_rollouts
from marin.posttrain.reinforcement.step import rl
from marin.posttrain.sft import sft

__all__ = [
    "Chats",
    "Match",
    "Preferences",
    "Prompts",
    "Rollout",
    "chat_ready",
    "dpo",
    "read_rollouts",
    "rl",
    "sft",
]
