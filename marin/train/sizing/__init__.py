"""How much memory a run needs on each device, by a formula or by asking XLA's GPU compiler."""
