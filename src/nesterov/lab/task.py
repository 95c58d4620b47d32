"""What a comparison trains: a model, its data and its loss."""

import hashlib
from collections.abc import Callable, Sized
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset, default_collate

from nesterov.lab.errors import TaskError, blaming

Examples = tuple[Tensor, Tensor] | Dataset[Any]

_DATASET_ITEMS_SAMPLED = 256


@dataclass(frozen=True, kw_only=True)
class Task:
    """A supervised problem. A task file assigns one to the name `task`.

    Attributes:
        model: Builds a fresh model. It is called once for each run, after the generators are seeded.
        train: `(inputs, targets)` as two tensors, or a `Dataset` of such pairs that has a length.
        validation: The same for the examples by which optimizers are judged.
        loss: `loss(model(inputs), targets)`, the mean over a batch.
        batch_size: Examples in each step.
    """

    model: Callable[[], nn.Module]
    train: Examples
    validation: Examples
    loss: Callable[[Any, Tensor], Tensor]
    batch_size: int = 128

    def __post_init__(self) -> None:
        if isinstance(self.model, nn.Module) or not callable(self.model):
            raise TaskError("model must be a class or function that builds a model; each run needs a new one")
        if isinstance(self.loss, type) or not callable(self.loss):
            raise TaskError("loss must be a function of (outputs, targets), such as nn.CrossEntropyLoss()")
        if not isinstance(self.batch_size, int) or self.batch_size < 1:
            raise TaskError(f"batch_size must be a positive integer, not {self.batch_size!r}")
        _check_examples("train", self.train)
        _check_examples("validation", self.validation)


def count(examples: Examples) -> int:
    return len(cast(Sized, examples) if isinstance(examples, Dataset) else examples[0])


def fetch(examples: Examples, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The inputs and targets at these indices, as one batch."""
    if not isinstance(examples, Dataset):
        return examples[0][indices], examples[1][indices]
    with blaming("reading the Dataset"):
        items = [examples[index] for index in indices.tolist()]
    try:
        inputs, targets = default_collate(items)
    except Exception as error:
        _check_same_shapes(indices.tolist(), items)
        raise TaskError(f"the Dataset's items cannot form a batch: {error}") from error
    return inputs, targets


def fingerprint(task: Task, sampled: bool = False) -> str:
    """A digest of all the data or, if `sampled`, of an even sample of each `Dataset`.

    Reading every item also finds an odd one now, and not in the batch that first meets it.
    """
    digest = hashlib.sha256()
    for examples, is_shuffled in ((task.train, True), (task.validation, False)):
        indices = torch.arange(count(examples))
        digest.update(str(len(indices)).encode())
        if sampled and isinstance(examples, Dataset):
            indices = indices[:: max(1, len(indices) // _DATASET_ITEMS_SAMPLED)]
        first_item = None
        for part in indices.split(task.batch_size):
            batch = fetch(examples, part)
            for tensor in batch:
                digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
            item = [tensor[0] for tensor in batch]
            first_item = first_item or item
            # Shuffling can put any two items in one batch.
            if is_shuffled and task.batch_size > 1:
                _check_same_shapes([0, int(part[0])], [first_item, item])
    return digest.hexdigest()[:12]


def _check_examples(name: str, examples: Examples) -> None:
    if isinstance(examples, Dataset):
        if isinstance(examples, IterableDataset) or not isinstance(examples, Sized):
            raise TaskError(f"{name} needs a length and indices, so that every run sees the same batches")
    elif not _is_tensor_pair(examples):
        raise TaskError(f"{name} must be two tensors (inputs, targets) or a Dataset")
    elif len(examples[0]) != len(examples[1]):
        raise TaskError(f"{name} has {len(examples[0])} inputs but {len(examples[1])} targets")
    if count(examples) == 0:
        raise TaskError(f"{name} is empty")
    if isinstance(examples, Dataset) and not _is_tensor_pair(default_collate([examples[0]])):
        raise TaskError(f"each item of {name} must be one input and one target, as tensors, arrays or numbers")


def _is_tensor_pair(value: object) -> bool:
    return (
        isinstance(value, tuple | list)
        and len(value) == 2
        and all(isinstance(part, Tensor) and part.ndim > 0 for part in value)
    )


def _check_same_shapes(indices: list[int], items: list[Any]) -> None:
    shapes = [_shapes(item) for item in items]
    for index, shape in zip(indices, shapes, strict=True):
        if shape != shapes[0]:
            raise TaskError(
                f"the Dataset's items differ in shape: item {indices[0]} is {shapes[0]} and item {index} is {shape}; "
                "pad or crop them to one shape"
            )


def _shapes(item: object) -> str:
    if isinstance(item, tuple | list):
        return f"({', '.join(_shapes(part) for part in item)})"
    return str(list(item.shape)) if hasattr(item, "shape") else type(item).__name__
