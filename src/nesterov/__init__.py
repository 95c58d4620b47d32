"""Momentum, NAG, Nadam and their relatives. Each framework has a front end, such as `nesterov.torch`."""
