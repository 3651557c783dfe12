"""What every kind of post-training shares: its step, its batches and the log-probabilities that it trains."""
