"""Rivals that take more than a constructor call."""

import math

import numba
import numpy as np
import torch

from nesterov.lab.bench.steps import timed_on
from nesterov.lab.bench.timing import timed


def compiled(params):
    torch.compiler.reset()
    optimizer = torch.optim.NAdam(params)
    return timed_on(params[0].device.type, torch.compile(optimizer.step))


@numba.njit(parallel=True)
def _move(weight, grad, first, second, third):
    for i in numba.prange(len(weight)):
        weight[i] += grad[i]
        first[i] += grad[i]
        if second is not None:
            second[i] += grad[i]
        if third is not None:
            third[i] += grad[i]


def traffic_only(shapes, moments=2):
    """Read flat arrays and write all but one, with no optimizer and none of this library's code."""
    arrays = [np.ones(sum(map(math.prod, shapes)), np.float32) for _ in range(2 + moments)] + [None] * (3 - moments)
    return {"the same bytes, no maths": timed(lambda: _move(*arrays))}


def training(factory):
    """Schedule-Free optimizers start in eval mode."""

    def build(params):
        getattr(optimizer := factory(params), "train", lambda: None)()
        return optimizer

    return build


def with_gradients_put_back(factory, params):
    """HeavyBall drops each gradient that it has used, and `schedulefree` overwrites it."""
    grads, step = [param.grad for param in params], timed(factory(params).step)

    def sample():
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad.fill_(0.01)
        return step()

    return sample


def clip_step_average(factory, params):
    optimizer, averages = factory(params), [param.detach().clone() for param in params]

    @torch.no_grad()
    def step():
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        torch._foreach_lerp_(averages, params, 0.001)

    return step
