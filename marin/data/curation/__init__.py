"""Removing duplicates and evaluation text from the training documents."""
