"""Forecasts of the loss on each set and the accuracy on each task, and their outcomes."""
