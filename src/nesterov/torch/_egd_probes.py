"""Estimates the squared norm of each row of a Hessian from its products with random vectors."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._engine.recipe import Group
from ._engine.views import real


class Probe(NamedTuple):
    param: Tensor
    mean_square: Tensor  # of H·z, with complex numbers as pairs
    samples: int


@torch.enable_grad()
def measure(
    loss: Tensor, members: Sequence[tuple[Tensor, Group]], state: Mapping[Tensor, Any], samples: int
) -> list[Probe]:
    """Probe the Hessian of `loss` over all the members that have a gradient."""
    probed = [(place, param, group) for place, (param, group) in enumerate(members) if param.grad is not None]
    params = [param for _, param, _ in probed]
    grads = torch.autograd.grad(loss, params, create_graph=True)
    if any(grad.layout != torch.strided for grad in grads):
        raise RuntimeError("EGD does not support sparse gradients")
    means = [torch.zeros_like(real(p), dtype=torch.promote_types(p.dtype.to_real(), torch.float32)) for p in params]
    for sample in range(samples):
        vectors = [
            _gaussian_like(param, (group["seed"], place, state.get(param, {}).get("probes", 0) + sample))
            for place, param, group in probed
        ]
        products = _hessian_times(vectors, grads, params)
        with torch.no_grad():
            for mean, product, z, (_, _, group) in zip(means, products, vectors, probed, strict=True):
                penalised = real(product + group["weight_decay"] * z).to(mean.dtype)
                mean.addcmul_(penalised, penalised, value=1 / samples)
    return [Probe(param, mean, samples) for param, mean in zip(params, means, strict=True)]


def _gaussian_like(param: Tensor, key: tuple[int, ...]) -> Tensor:
    """A function of the key alone, so a resumed run needs no generator's state."""
    generator = torch.Generator(param.device).manual_seed(int(np.random.SeedSequence(key).generate_state(1)[0]))
    z = torch.empty(param.shape, dtype=param.dtype, device=param.device)
    real(z).normal_(generator=generator)
    return z


def _hessian_times(vectors: Sequence[Tensor], grads: Sequence[Tensor], params: Sequence[Tensor]) -> Sequence[Tensor]:
    # Where the loss is linear in a parameter, its gradient is a constant and has no graph.
    varying = [(grad, z) for grad, z in zip(grads, vectors, strict=True) if grad.requires_grad]
    if not varying:
        return [*map(torch.zeros_like, vectors)]
    outputs, weights = zip(*varying, strict=True)
    return torch.autograd.grad(outputs, params, weights, retain_graph=True, materialize_grads=True)
