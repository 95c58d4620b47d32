"""Pictures of optimizers moving on losses of two variables."""
