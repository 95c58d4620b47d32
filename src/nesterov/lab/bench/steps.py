"""Optimizer steps to time: alone, or inside a training loop."""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

import nesterov.torch

from .shapes import Shapes
from .timing import Sampler, timed

Factory: TypeAlias = Callable[[Any], torch.optim.Optimizer]

_STEPS_FOR_EACH_WAIT = 10


def ours(name: str, **options: Any) -> Factory:
    return partial(getattr(nesterov.torch, name), **options)


def stock(name: str, **options: Any) -> Factory:
    return partial(getattr(torch.optim, name), **options)


def eager_peers(name: str, **options: Any) -> dict[str, Factory]:
    return {
        f"torch {name}, {label}": stock(name, foreach=foreach, **options)
        for label, foreach in (("for-loop", False), ("foreach", True))
    }


def parameters(shapes: Shapes, device: str = "cpu", dtype: torch.dtype = torch.float32) -> list[Tensor]:
    """Weights with gradients of a usual size."""
    params: list[Tensor] = []
    for shape in shapes:
        param = nn.Parameter(torch.empty(shape, device=device, dtype=dtype).uniform_(-0.05, 0.05))
        param.grad = torch.empty_like(param).uniform_(-0.01, 0.01)
        params.append(param)
    return params


def waiter(device: str) -> Callable[[], object]:
    return (lambda: None) if device == "cpu" else partial(torch.accelerator.synchronize, device)


def timed_on(device: str, work: Callable[[], object]) -> Sampler:
    return timed(work, waiter(device), repeats=1 if device == "cpu" else _STEPS_FOR_EACH_WAIT)


def one_group_each(factory: Factory) -> Factory:
    def build(params: Iterable[Tensor]) -> torch.optim.Optimizer:
        return factory([{"params": [param], "lr": 1e-3 * 0.999**depth} for depth, param in enumerate(params)])

    return build


def alone(factory: Factory, shapes: Shapes, device: str = "cpu", dtype: torch.dtype = torch.float32) -> Sampler:
    return timed_on(device, factory(parameters(shapes, device, dtype)).step)


def in_loop(factory: Factory, model: nn.Module, batch: Tensor) -> Sampler:
    """The step alone is timed, after a real forward and backward pass and with a changing learning rate."""
    model = copy.deepcopy(model)
    optimizer = factory(model.parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)
    step = timed(optimizer.step, waiter(batch.device.type))

    def sample() -> float:
        optimizer.zero_grad()
        output = model(batch)
        (output - torch.rand_like(output)).square().mean().backward()
        seconds = step()
        scheduler.step()
        return seconds

    return sample


def perceptron(*widths: int) -> nn.Module:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.GELU())]
    return nn.Sequential(*layers[:-1])
