"""Small helpers that every stage uses. They know nothing of steps or models."""
