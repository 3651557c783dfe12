"""Where attempts run: in this process, as Ray tasks, or as gangs of ranks."""
