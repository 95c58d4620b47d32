"""Tunes optimizers on a task, stores their runs and reports on them."""
