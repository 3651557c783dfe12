"""What Marin overrides in its dependencies: one module for each, with the reason."""
