"""Every way of orthogonalising, against the same polynomial applied to exact singular values."""

import math

import pytest
import torch
from torch.optim._muon import _zeropower_via_newtonschulz as torchs

from nesterov.torch._muon import gram, newton_schulz
from nesterov.torch._muon.newton_schulz import NewtonSchulz, Orthogonalizer

DEFAULT = NewtonSchulz((3.4445, -4.775, 2.0315), 5, 1e-7)


@pytest.fixture
def small_counts_as_large(monkeypatch):
    monkeypatch.setattr(newton_schulz, "_LARGE", 8)
    monkeypatch.setattr(gram, "_BLOCK_ROWS", 16)


def with_singular_values(values, rows, columns):
    left, right = (torch.linalg.qr(torch.randn(size, len(values)))[0] for size in (rows, columns))
    return left * values @ right.T


def exact(matrix, iteration=DEFAULT):
    (a, b, c), steps, eps = iteration
    left, x, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    x = x / x.norm().clamp(min=eps)
    for _ in range(steps):
        x = a * x + b * x**3 + c * x**5
    return left * x @ right


def ours(matrix, dtype, iteration=DEFAULT):
    batch = matrix[None].to(dtype, copy=True, memory_format=torch.contiguous_format)
    Orthogonalizer()(batch, iteration)
    return batch[0]


@pytest.mark.parametrize("shape", [(512, 800), (800, 512), (512, 512), (48, 200)], ids=str)
@pytest.mark.parametrize("power", [0.25, 0.6, 1.5])
def test_bfloat16_is_no_less_accurate_than_torch(shape, power):
    torch.manual_seed(0)
    matrix = with_singular_values(torch.arange(1.0, min(shape) + 1) ** -power, *shape)
    truth = exact(matrix)
    our_error, torchs_error = (ours(matrix, torch.bfloat16) - truth).norm(), (torchs(matrix, *DEFAULT) - truth).norm()
    assert our_error <= 1.01 * torchs_error


@pytest.mark.usefixtures("small_counts_as_large")
@pytest.mark.parametrize("shape", [(37, 37), (37, 90), (90, 37), (5, 40), (40, 5)], ids=str)
@pytest.mark.parametrize("steps", [0, 1, 2, 3, 5, 8])
def test_float32_computes_the_polynomial(shape, steps):
    torch.manual_seed(steps)
    matrix, iteration = torch.randn(shape), DEFAULT._replace(steps=steps)
    torch.testing.assert_close(
        ours(matrix, torch.float32, iteration), exact(matrix, iteration).float(), rtol=0, atol=1e-4
    )


@pytest.mark.usefixtures("small_counts_as_large")
@pytest.mark.parametrize("scale", [0, 1e-30, 1e-9, 1e-6, 1e8, 1e15])
def test_any_scale(scale):
    torch.manual_seed(0)
    matrix = torch.randn(20, 50) * scale
    torch.testing.assert_close(ours(matrix, torch.float32), exact(matrix).float(), rtol=0, atol=1e-4)


@pytest.mark.usefixtures("small_counts_as_large")
@pytest.mark.parametrize("shape", [(20, 50), (4, 50)])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_one_bad_matrix_spares_its_batch(shape, poison):
    torch.manual_seed(0)
    batch = torch.randn(3, *shape)
    batch[1, 0, 0], expected = poison, exact(batch[2]).float()
    Orthogonalizer()(batch, DEFAULT)
    assert batch[1].isnan().any()
    torch.testing.assert_close(batch[2], expected, rtol=0, atol=1e-4)


def test_nearly_parallel_rows_do_not_diverge(monkeypatch):
    """Their second singular value lands on the polynomial's peak, where the Gram matrix's rounding matters most."""
    monkeypatch.setattr(newton_schulz, "_LARGE", 8)
    torch.manual_seed(0)
    batch = torch.zeros(400, 32, 64)
    for matrix in batch:
        matrix[:2] = with_singular_values(torch.tensor([1.0, 0.168]), 2, 64)
    batch = batch.bfloat16()
    Orthogonalizer()(batch, DEFAULT)
    assert torch.linalg.matrix_norm(batch[:, :2].float(), 2).max() < 1.3


def test_a_processor_without_bfloat16_uses_float32(monkeypatch):
    cpu, large = torch.device("cpu"), (768, 768)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
    assert newton_schulz.working_dtype(cpu, 1, large) == torch.float32
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    assert newton_schulz.working_dtype(cpu, 1, large) == torch.bfloat16
