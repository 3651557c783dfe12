"""From a base model to one that follows instructions. See docs/post-training.md."""

from marin.posttrain.datasets import Chats, Preferences, Prompts
from marin.posttrain.dpo import dpo
from marin.posttrain.ready import chat_ready
from marin.posttrain.sft import sft

__all__ = [
    "Chats",
    "Preferences",
    "Prompts",
    "chat_ready",
    "dpo",
    "sft",
]
