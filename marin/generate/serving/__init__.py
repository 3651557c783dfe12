"""`marin serve`: OpenAI's completions and chat, over one sampler."""
