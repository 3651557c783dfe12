"""From declared steps to a plan: their keys, what the store already holds, and why the rest must run."""
