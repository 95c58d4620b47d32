"""What a comparison trains: a model, its data, its loss and the recipe around them."""

from nesterov.lab.task.definition import Metric, Task

__all__ = ["Metric", "Task"]
