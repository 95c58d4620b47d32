"""A digest of a task's data, by which a change is noticed."""

import hashlib

import numpy as np
import torch
from torch import Tensor

from nesterov.lab.task.batches import leaves
from nesterov.lab.task.definition import Task
from nesterov.lab.task.feed import check_same_shapes

_DATASET_ITEMS_SAMPLED = 256


def fingerprint(task: Task, sampled: bool = False) -> str:
    """A digest of all the data or, if `sampled`, of an even sample of each `Dataset`.

    Reading every item also finds an odd one now, and not in the batch that first meets it.
    """
    digest = hashlib.sha256()
    for feed in (task.train_feed, task.validation_feed):
        indices, size = torch.arange(len(feed)), feed.batch_size or 1
        digest.update(str(len(indices)).encode())
        if sampled and not feed.is_tensors:
            indices = indices[:: max(1, len(indices) // _DATASET_ITEMS_SAMPLED)]
        first_item = None
        for part in indices.split(size):
            contents = list(leaves(feed.fetch(part)))
            for leaf in contents:
                digest.update(_as_bytes(leaf))
            # Shuffling can put any two items in one batch.
            if feed.shuffled and feed.loader is None and not feed.is_tensors and size > 1:
                item = [leaf[0] for leaf in contents if isinstance(leaf, Tensor)]
                first_item = first_item or item
                check_same_shapes([0, int(part[0])], [first_item, item])
    return digest.hexdigest()[:12]


def _as_bytes(leaf: object) -> bytes:
    if isinstance(leaf, Tensor):
        return leaf.detach().cpu().to_dense().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    if isinstance(leaf, np.ndarray) and leaf.dtype != object:
        return leaf.tobytes()
    # Another object's repr may hold its address.
    return repr(leaf if isinstance(leaf, str | bytes | int | float) else type(leaf).__name__).encode()
