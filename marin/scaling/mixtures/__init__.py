"""Choosing what to train on, from a swarm of small runs on different mixtures. See docs/mixtures.md."""
