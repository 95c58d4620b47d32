"""Checks `--device`."""

import torch

from nesterov.lab.errors import LabError


def usable_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise LabError(f"cannot use device {name!r}: {str(error).splitlines()[0]}") from error
    return device
