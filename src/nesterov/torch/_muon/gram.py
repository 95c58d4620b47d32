"""Newton-Schulz with less arithmetic, for a matrix that is large enough to keep a processor's multipliers full.

A step is X = p(R)·X, with the Gram matrix R = XXᵀ and p(R) = a + b·R + c·R². Two facts save work:

- Products of polynomials in R are symmetric, so only one triangle of their blocks is computed.
- A step takes R to p(R)·R·p(R). So a pair of steps can be multiplied together on the short side of X, and
  applied to X once.

Each step makes R's rounding errors a² ≈ 12 times larger, so three at a time can diverge. Only the first two steps
are paired, while most singular values are too small to feel those errors, and the last two, after which nothing
amplifies them. A pair in between would be less accurate than torch.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

COEFFICIENTS = (3.4445, -4.775, 2.0315)
"""Those of Jordan et al. (2024). The limits here hold for no others."""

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

    def polynomial(self, out: Tensor) -> "_Symmetric":
        (a, b, c), (r, rest) = COEFFICIENTS, self
        value, slope = a + b * r + c * r * r, b + 2 * c * r
        return _Symmetric(value, _add_product(out.copy_(rest), rest, rest, slope * r / value, c * r * r / value))


def iterate(x: Tensor, scale: float, steps: int, old: Tensor, squares: list[Tensor]) -> None:
    """Overwrite the wide matrix x with the iterate of X = scale·x. `old` is a temporary like x."""
    is_oblong = x.shape[1] >= _OBLONG * x.shape[0]
    left = steps
    while left:
        gram = _gram(x, scale, squares[0])
        factor = gram.polynomial(squares[1])
        if is_oblong and (left == 2 or (left == steps > 2 and _can_pair(gram, squares[2]))):
            next_gram = factor.times(gram, squares[2]).times(factor, squares[0])
            factor = next_gram.polynomial(squares[2]).times(factor, squares[3])
            left -= 1
        left -= 1
        x.addmm_(factor.rest, old.copy_(x))
        scale *= factor.scale
    x.mul_(scale)  # any earlier, the steps would amplify this rounding


def norm(x: Tensor) -> float:
    """With more bits than one bfloat16 has, and without a float32 copy of x."""
    return float(torch.linalg.vector_norm(x, dim=1 if x.is_contiguous() else 0).double().norm())


def _gram(x: Tensor, scale: float, out: Tensor) -> _Symmetric:
    # oneDNN compiles a kernel for each `beta` that it meets, so the mean eigenvalue is rounded to a power of √2.
    typical = 2 ** (round(2 * math.log2((scale * norm(x)) ** 2 / len(x))) / 2)
    out.zero_().fill_diagonal_(-1)
    return _Symmetric(typical, _add_product(out, x, x.T, alpha=scale**2 / typical))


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
