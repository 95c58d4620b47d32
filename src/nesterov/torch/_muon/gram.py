"""Newton-Schulz with less arithmetic, for a matrix that is large enough to keep a processor's multipliers full.

A step is X = p(R)·X, with the Gram matrix R = XXᵀ and p(R) = a + b·R + c·R². Two facts save work:

- Products of polynomials in R are symmetric, so only one triangle of their blocks is computed.
- A step takes R to p(R)·R·p(R). So a pair of steps can be multiplied together on the short side of X, and
  applied to X once.

Each step makes R's rounding errors a² ≈ 12 times larger, so three at a time can diverge. Only the first two steps
are paired, while most singular values are too small to feel those errors, and the last two, after which nothing
amplifies them. A pair in between would be less accurate than torch. The quick steps are steeper, so only their last two
are paired. These limits hold for no other coefficients.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from .polynomials import QUICK, Polynomial

SQUARES = 4
"""How many temporaries `iterate` needs with the shape of R."""

_BLOCK_ROWS = 256
_OBLONG = 1.5  # in a squarer matrix, a pair costs more than two steps
_MAX_OVERLAP = 1 / 3


class _Symmetric(NamedTuple):
    """The matrix scale·(I + rest). With I kept out of it, the few bits of `rest` go to what varies."""

    scale: float
    rest: Tensor

    def times(self, other: "_Symmetric", out: Tensor) -> "_Symmetric":
        torch.add(self.rest, other.rest, out=out)
        return _Symmetric(self.scale * other.scale, _add_product(out, self.rest, other.rest))

    def polynomial(self, coefficients: Polynomial, out: Tensor) -> "_Symmetric":
        (a, b, c), (r, rest) = coefficients, self
        value, slope = a + b * r + c * r * r, b + 2 * c * r
        return _Symmetric(value, _add_product(out.copy_(rest), rest, rest, slope * r / value, c * r * r / value))


def iterate(x: Tensor, scale: float, polynomials: Sequence[Polynomial], old: Tensor, squares: list[Tensor]) -> None:
    """Overwrite the wide matrix x with the iterate of X = scale·x. `old` is a temporary like x."""
    is_oblong, is_quick, left = x.shape[1] >= _OBLONG * x.shape[0], polynomials == QUICK, [*polynomials]
    while left:
        gram, is_first = _gram(x, scale, squares[0]), len(left) == len(polynomials)
        if is_quick and is_first:
            gram, scale = _tightened(gram, scale)
        factor = gram.polynomial(left.pop(0), squares[1])
        if is_oblong and (len(left) == 1 or (left and is_first and not is_quick and _can_pair(gram, squares[2]))):
            next_gram = factor.times(gram, squares[2]).times(factor, squares[0])
            factor = next_gram.polynomial(left.pop(0), squares[2]).times(factor, squares[3])
        x.addmm_(factor.rest, old.copy_(x))
        scale *= factor.scale
    x.mul_(scale)  # any earlier, the steps would amplify this rounding


def norm(x: Tensor) -> float:
    """With more bits than one bfloat16 has, and without a float32 copy of x."""
    return float(torch.linalg.vector_norm(x, dim=1 if x.is_contiguous() else 0).double().norm())


def _typical(eigenvalue: float) -> float:
    """oneDNN compiles a kernel for each `beta` that it meets, so a mean eigenvalue is rounded to a power of √2."""
    return float(2 ** (round(2 * math.log2(eigenvalue)) / 2))


def _gram(x: Tensor, scale: float, out: Tensor) -> _Symmetric:
    typical = _typical((scale * norm(x)) ** 2 / len(x))
    out.zero_().fill_diagonal_(-1)
    return _Symmetric(typical, _add_product(out, x, x.T, alpha=scale**2 / typical))


def _tightened(gram: _Symmetric, scale: float) -> tuple[_Symmetric, float]:
    """R and the scale of X, once X is divided by (Σσ⁴)^¼."""
    diagonal = gram.rest.diagonal().double()
    length = math.sqrt(norm(gram.rest) ** 2 + 2 * float(diagonal.sum()) + len(diagonal))  # of I + rest
    typical = _typical(1 / length)
    gram.rest.div_(length * typical).diagonal().copy_((diagonal + 1) / (length * typical) - 1)
    return _Symmetric(typical, gram.rest), scale / math.sqrt(gram.scale * length)


def _can_pair(gram: _Symmetric, spare: Tensor) -> bool:
    """Rounding R blurs the difference between two long rows of X that are nearly parallel.

    A pair could then lift a singular value from the usual peak of 1.20 past 1.26, where the iteration diverges.
    """
    return gram.scale * float(torch.abs(gram.rest, out=spare).fill_diagonal_(0).amax()) < _MAX_OVERLAP


def _add_product(total: Tensor, left: Tensor, right: Tensor, beta: float = 1.0, alpha: float = 1.0) -> Tensor:
    """`total.addmm_`, for a result that is symmetric."""
    blocks = math.ceil(len(total) / _BLOCK_ROWS)
    for start, end in pairwise(len(total) * block // blocks for block in range(blocks + 1)):
        total[start:end, :end].addmm_(left[start:end], right[:, :end], beta=beta, alpha=alpha)
        total[:start, start:end] = total[start:end, :start].T
    return total
