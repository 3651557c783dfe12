"""Looking after a store: finding, tracing, verifying and deleting results."""
