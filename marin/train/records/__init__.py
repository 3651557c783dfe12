"""What a run leaves in the store, and reading it back without JAX."""
