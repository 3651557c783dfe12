"""Evaluation sets and tasks: reading their items, and wording them as prompts."""
