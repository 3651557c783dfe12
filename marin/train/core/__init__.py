"""The training loop and what it stands on: the devices, the compiled update, the batches and the held-out loss."""
