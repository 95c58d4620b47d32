"""The Newton-Schulz iteration X = (a + b·XXᵀ + c·(XXᵀ)²)·X, on a batch of matrices."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from . import gram as by_gram

_LARGE = 512  # a shorter side gains nothing from being cut into blocks
_FEW_MULTIPLICATIONS = 2**21  # float32 finishes these in the time that oneDNN takes to start a bfloat16 product


class NewtonSchulz(NamedTuple):
    coefficients: tuple[float, ...]
    steps: int
    eps: float


def working_dtype(device: torch.device, count: int, matrix: tuple[int, int]) -> torch.dtype:
    """bfloat16 as in torch, except where float32 is quicker."""
    if device.type != "cpu":
        return torch.bfloat16
    is_little_work = count * math.prod(matrix) * min(matrix) < _FEW_MULTIPLICATIONS
    return torch.bfloat16 if _multiplies_bfloat16() and not is_little_work else torch.float32


def _multiplies_bfloat16() -> bool:
    has = torch.cpu.get_capabilities()
    return bool(has.get("avx512_bf16") or has.get("amx_bf16"))


class Orthogonalizer:
    """Keeps its temporaries from call to call, because fresh ones cost a page fault for every 4 KiB."""

    def __init__(self) -> None:
        self._memory: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def __call__(self, matrices: Tensor, iteration: NewtonSchulz) -> None:
        """Orthogonalise a contiguous batch of matrices in place."""
        wide = matrices.mT if matrices.shape[1] > matrices.shape[2] else matrices
        if not (wide.is_cpu and wide.shape[1] >= _LARGE and iteration.coefficients == by_gram.COEFFICIENTS):
            self._as_written(wide, iteration)
            return
        for x in wide:
            norm = by_gram.norm(x)
            if max(iteration.eps, 1e-10) < norm < 1e10:  # the Gram matrix is formed before X is scaled
                by_gram.iterate(x, 1 / norm, iteration.steps, *self._temporaries(x, by_gram.SQUARES))
            else:
                self._as_written(x[None], iteration)

    def _as_written(self, x: Tensor, iteration: NewtonSchulz) -> None:
        (a, b, c), steps, eps = iteration
        old, (gram, factor) = self._temporaries(x, 2)
        # A batched product is quick only into contiguous memory, so a tall matrix is multiplied from the right.
        new, left, right = (x, factor, old) if x.is_contiguous() else (x.mT, old.mT, factor.mT)
        transposed = x.mT
        x.div_(torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_(min=eps))
        for _ in range(steps):
            torch.bmm(x, transposed, out=gram)
            torch.baddbmm(gram, gram, gram, beta=b, alpha=c, out=factor)
            old.copy_(x)
            new.baddbmm_(left, right, beta=a)

    def _temporaries(self, x: Tensor, squares: int) -> tuple[Tensor, list[Tensor]]:
        """A tensor that is laid out like X, and some with the shape of XXᵀ."""
        shape = (squares, *x.shape[:-1], x.shape[-2])
        key, size = (x.device, x.dtype), x.numel() + math.prod(shape)
        if key not in self._memory or self._memory[key].numel() < size:
            with torch.inference_mode(False):
                self._memory[key] = torch.empty(size, dtype=x.dtype, device=x.device)
        memory = self._memory[key]
        return memory.as_strided(x.shape, x.stride()), [*memory[x.numel() : size].view(shape).unbind()]
