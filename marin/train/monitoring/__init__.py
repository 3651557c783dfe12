"""Showing a run while it trains: its progress, its speed, a profile and W&B."""
