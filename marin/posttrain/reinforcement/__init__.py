"""Reinforcement learning: the step, its rewards, its rollouts and its objective."""
