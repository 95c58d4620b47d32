"""The Newton-Schulz iteration, on a batch of matrices."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor


class NewtonSchulz(NamedTuple):
    coefficients: tuple[float, ...]
    steps: int
    eps: float


@cache
def working_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 as in torch, except on a processor that would only emulate its products."""
    if device.type != "cpu":
        return torch.bfloat16
    has = torch.cpu.get_capabilities()
    return torch.bfloat16 if has.get("avx512_bf16") or has.get("amx_bf16") else torch.float32


def orthogonalize_(matrices: Tensor, iteration: NewtonSchulz) -> None:
    (a, b, c), steps, eps = iteration
    x = target = matrices.mT if matrices.shape[1] > matrices.shape[2] else matrices
    x.div_(torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_(min=eps))
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    target.copy_(x)
