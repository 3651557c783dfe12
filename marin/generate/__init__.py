"""Writing text with a model: the cached sampler, and the server in front of it."""
