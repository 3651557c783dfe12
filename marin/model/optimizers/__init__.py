"""How a model's weights are updated: the optimizers, their settings, and the learning rate's schedules."""
