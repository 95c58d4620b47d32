"""Batches of any structure: tensors, in tuples, lists and dicts."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate


def collate(items: list[Any]) -> Any:
    """As torch's default, but a dict's list of numbers, as in a Hugging Face dataset, is one tensor."""
    if isinstance(items[0], Mapping):
        items = [{name: _tensor_if_numbers(value) for name, value in item.items()} for item in items]
    return default_collate(items)


def moved(batch: Any, device: torch.device) -> Any:
    if hasattr(batch, "to"):
        return batch.to(device)
    if isinstance(batch, Mapping):
        return {name: moved(part, device) for name, part in batch.items()}
    if isinstance(batch, tuple | list):
        return getattr(batch, "_make", type(batch))([moved(part, device) for part in batch])
    return batch


def leaves(batch: Any) -> Iterator[Any]:
    if isinstance(batch, Mapping | tuple | list):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from leaves(part)
    else:
        yield batch


def shapes(item: object) -> str:
    if isinstance(item, Mapping):
        parts = (f"{name}: {shapes(_tensor_if_numbers(part))}" for name, part in item.items())
        return f"{{{', '.join(parts)}}}"
    if isinstance(item, tuple | list):
        return f"({', '.join(map(shapes, item))})"
    return str(list(item.shape)) if hasattr(item, "shape") else type(item).__name__


def is_pair(batch: object) -> bool:
    return isinstance(batch, tuple | list) and len(batch) == 2


def describe(part: object) -> str:
    return f"shape {tuple(part.shape)} and {part.dtype}" if isinstance(part, Tensor) else shapes(part)


def _tensor_if_numbers(value: Any) -> Any:
    is_numbers = isinstance(value, list) and isinstance(next(leaves(value), None), int | float)
    return torch.tensor(value) if is_numbers else value
