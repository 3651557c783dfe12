"""Running one attempt of a step, under a lease, and committing what it writes."""
