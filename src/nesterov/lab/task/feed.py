"""Turns a task's examples into batches that depend on the seed and on nothing else."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence, Sized
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from nesterov.lab.errors import TaskError, blaming
from nesterov.lab.task.batches import collate, is_pair, shapes
from nesterov.lab.task.seeds import seeded

Examples = tuple[Tensor, ...] | Mapping[str, Tensor] | Dataset[Any] | DataLoader[Any] | Sequence[Any]

_SEEDS = 2**32
# Streams of one run's seeds start this far apart.
_SEED_SPACING = 1_000_003


class Feed:
    """The training or the validation examples. A `DataLoader` brings its own order, collation and workers."""

    def __init__(self, name: str, examples: Examples, batch_size: int, pairs: bool, shuffled: bool) -> None:
        self.loader = examples if isinstance(examples, DataLoader) else None
        self.batch_size = batch_size if self.loader is None else self.loader.batch_size
        self.shuffled = shuffled
        self._name = name
        self._source: Any = examples if self.loader is None else self.loader.dataset
        self._columns = _columns(examples)
        self._check(pairs)

    def __len__(self) -> int:
        return len(self._columns[0] if self._columns else self._source)

    @property
    def is_tensors(self) -> bool:
        return bool(self._columns)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self) / (self.batch_size or 1)) if self.loader is None else len(self._sampled(0, 0))

    def first(self) -> Any:
        """A batch to try things on."""
        size = min(len(self), self.batch_size or 1)
        return self.fetch(torch.arange(size) if self.loader is None else self._sampled(0, 0)[0])

    def fetch(self, indices: Tensor) -> Any:
        """The examples at these indices, as one batch."""
        if self._columns:
            parts = tuple(column[indices] for column in self._columns)
            return dict(zip(self._source, parts, strict=True)) if isinstance(self._source, Mapping) else parts
        with blaming("reading the Dataset"):
            read_together = getattr(self._source, "__getitems__", None)
            items = read_together(indices.tolist()) if read_together else [self._source[i] for i in indices.tolist()]
        try:
            return collate(items) if self.loader is None else self.loader.collate_fn(items)
        except Exception as error:
            if self.loader is None:
                check_same_shapes(indices.tolist(), items)
            raise TaskError(f"the Dataset's items cannot form a batch: {error}") from error

    def batches(self, seed: int, steps: int) -> Iterator[tuple[Any, int]]:
        """So many batches, each with its number of examples, through as many epochs as that takes."""
        order = islice(self._order(seed), steps)
        if self._columns:
            return ((self.fetch(indices), len(indices)) for indices in order)
        plan = ((indices, _derived(seed, step)) for step, indices in enumerate(order))
        if self.loader is None or not self.loader.num_workers:
            return map(self.__getitem__, plan)
        kept = ("num_workers", "pin_memory", "timeout", "worker_init_fn", "prefetch_factor")
        settings: dict[str, Any] = {name: getattr(self.loader, name) for name in kept}
        # Only a forked worker knows the classes that a task file defines.
        context = self.loader.multiprocessing_context or ("fork" if sys.platform == "linux" else None)
        settings |= {"dataset": self, "multiprocessing_context": context, "generator": torch.Generator()}
        return iter(DataLoader(batch_size=None, sampler=plan, collate_fn=tuple, **settings))

    def __getitem__(self, planned: tuple[Tensor, int]) -> tuple[Any, int]:
        indices, seed = planned
        # Augmentation must not depend on which worker runs, or on what an optimizer has drawn.
        with seeded(seed):
            return self.fetch(indices), len(indices)

    def _order(self, seed: int) -> Iterator[Tensor]:
        shuffler = torch.Generator().manual_seed(seed)
        for epoch in count():
            if self.loader is not None:
                yield from self._sampled(seed, epoch)
            else:
                indices = torch.randperm(len(self), generator=shuffler) if self.shuffled else torch.arange(len(self))
                yield from indices.split(self.batch_size)

    def _sampled(self, seed: int, epoch: int) -> list[Tensor]:
        """An epoch of the DataLoader's own sampler, which must forget the runs before."""
        batch_sampler: Any = self.loader.batch_sampler if self.loader is not None else None
        for sampler in (batch_sampler, getattr(batch_sampler, "sampler", None)):
            if isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
                generator.manual_seed(_derived(seed, -1 - epoch))
            if set_epoch := getattr(sampler, "set_epoch", None):
                set_epoch(epoch)
        with seeded(_derived(seed, -1 - epoch)):
            return [torch.as_tensor(indices) for indices in batch_sampler]

    def _check(self, pairs: bool) -> None:
        name, source = self._name, self._source
        if not self._columns:
            if self.loader is None and (
                isinstance(source, Tensor | Mapping | str) or not hasattr(source, "__getitem__")
            ):
                raise TaskError(f"{name} must be a tuple or dict of tensors, a Dataset or a DataLoader")
            if isinstance(source, IterableDataset) or not isinstance(source, Sized):
                raise TaskError(f"{name} needs a length and indices, so that every run sees the same batches")
        elif len(lengths := [len(column) for column in self._columns]) == 2 and lengths[0] != lengths[1] and pairs:
            raise TaskError(f"{name} has {lengths[0]} inputs but {lengths[1]} targets")
        elif len(set(lengths)) > 1:
            raise TaskError(f"the tensors of {name} differ in length: {lengths}")
        if self.loader is not None and self.loader.batch_sampler is None:
            raise TaskError(f"the DataLoader of {name} needs a batch_size or a batch_sampler")
        if not len(self) or not self.steps_per_epoch:
            raise TaskError(f"{name} is empty")
        with seeded(0):
            if pairs and not is_pair(self.fetch(torch.arange(1))):
                raise TaskError(
                    f"each item of {name} must be one input and one target; for others, give batch_loss(model, batch)"
                )


def check_same_shapes(indices: list[int], items: list[Any]) -> None:
    first, *others = map(shapes, items)
    for index, shape in zip(indices[1:], others, strict=True):
        if shape != first:
            raise TaskError(
                f"the Dataset's items differ in shape: item {indices[0]} is {first} and item {index} is {shape}; "
                "give them one shape, or use a DataLoader whose collate_fn pads them"
            )


def _columns(examples: object) -> list[Tensor]:
    """The tensors, if the examples are their rows. A longer list is a data set of its items."""
    if not (isinstance(examples, Mapping | tuple) or is_pair(examples)):
        return []
    parts = list(examples.values() if isinstance(examples, Mapping) else examples)  # type: ignore[call-overload]
    return parts if all(isinstance(part, Tensor) and part.ndim > 0 for part in parts) else []


def _derived(seed: int, place: int) -> int:
    return (seed * _SEED_SPACING + place) % _SEEDS
