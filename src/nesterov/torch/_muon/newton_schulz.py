"""The Newton-Schulz iteration X = (a + b·XXᵀ + c·(XXᵀ)²)·X, on a batch of matrices."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from . import gram as by_gram
from .polynomials import CLASSIC, QUICK, Polynomial

_LARGE = 512  # a shorter side gains nothing from being cut into blocks
_VERY_OBLONG = 2  # from here on, all steps together cost less on the short side
_FEW_MULTIPLICATIONS = 2**21  # float32 finishes these in the time that oneDNN takes to start a bfloat16 product


class NewtonSchulz(NamedTuple):
    polynomials: tuple[Polynomial, ...]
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
        is_quick = iteration.polynomials == QUICK
        if is_quick and wide.dtype == torch.float32 and wide.shape[2] >= _VERY_OBLONG * wide.shape[1]:
            self._on_short_side(wide, iteration)
        elif wide.is_cpu and wide.shape[1] >= _LARGE and (is_quick or {*iteration.polynomials} <= {CLASSIC}):
            for x in wide:
                norm = by_gram.norm(x)
                if max(iteration.eps, 1e-10) < norm < 1e10:  # the Gram matrix is formed before X is scaled
                    by_gram.iterate(x, 1 / norm, iteration.polynomials, *self._temporaries(x, by_gram.SQUARES))
                else:
                    self._as_written(x[None], iteration)
        else:
            self._as_written(wide, iteration)

    def _as_written(self, x: Tensor, iteration: NewtonSchulz) -> None:
        old, (gram, factor) = self._temporaries(x, 2)
        _first_gram(x, iteration, gram)
        for step, (a, b, c) in enumerate(iteration.polynomials):
            if step:
                torch.bmm(x, x.mT, out=gram)
            torch.baddbmm(gram, gram, gram, beta=b, alpha=c, out=factor)
            _multiply(x, factor, old, plus=a)

    def _on_short_side(self, x: Tensor, iteration: NewtonSchulz) -> None:
        """A step takes R = XXᵀ to p(R)·R·p(R), so X need be multiplied only once. That takes float32's bits."""
        old, (gram, factor, total, spare) = self._temporaries(x, 4)
        _first_gram(x, iteration, gram)
        for step, (a, b, c) in enumerate(iteration.polynomials):
            if step:
                torch.bmm(torch.bmm(factor, gram, out=spare), factor, out=gram)
            torch.baddbmm(gram, gram, gram, beta=b, alpha=c, out=factor).diagonal(dim1=1, dim2=2).add_(a)
            total, spare = torch.bmm(factor, total, out=spare) if step else spare.copy_(factor), total
        _multiply(x, total, old, plus=0)

    def _temporaries(self, x: Tensor, squares: int) -> tuple[Tensor, list[Tensor]]:
        """A tensor that is laid out like X, and some with the shape of XXᵀ."""
        shape = (squares, *x.shape[:-1], x.shape[-2])
        key, size = (x.device, x.dtype), x.numel() + math.prod(shape)
        if key not in self._memory or self._memory[key].numel() < size:
            with torch.inference_mode(False):
                self._memory[key] = torch.empty(size, dtype=x.dtype, device=x.device)
        memory = self._memory[key]
        return memory.as_strided(x.shape, x.stride()), [*memory[x.numel() : size].view(shape).unbind()]


def _first_gram(x: Tensor, iteration: NewtonSchulz, gram: Tensor) -> None:
    """Scale X so that no singular value exceeds 1, and put XXᵀ into `gram`."""
    x.div_(torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_(min=iteration.eps))
    torch.bmm(x, x.mT, out=gram)
    if iteration.polynomials == QUICK:
        # Only a matrix that is shorter than ε falls below this floor, and it should stay short.
        square = torch.linalg.vector_norm(gram, dim=(1, 2), keepdim=True, dtype=torch.float32)
        gram.div_(square.clamp_(min=x.shape[1] ** -0.5))
        x.div_(square.sqrt_())


def _multiply(x: Tensor, factor: Tensor, old: Tensor, plus: float) -> None:
    """X = (plus + factor)·X. A batched product is quick only into contiguous memory, so a tall X is transposed."""
    old.copy_(x)
    x.baddbmm_(factor, old, beta=plus) if x.is_contiguous() else x.mT.baddbmm_(old.mT, factor.mT, beta=plus)
