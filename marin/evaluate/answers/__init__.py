"""Generative tasks: one step has the models write their answers, and the evaluate step judges them."""
