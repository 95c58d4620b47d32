"""Experiments with the optimizers: the commands behind `nesterov`. Needs the `lab` extra."""
