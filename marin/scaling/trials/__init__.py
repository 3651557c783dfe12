"""Trying an idea on small runs: comparisons of ladders, and sweeps."""
