"""Every way of orthogonalising, against the same polynomial applied to exact singular values."""

import math

import pytest
import torch
from torch.optim._muon import _zeropower_via_newtonschulz as torchs

from nesterov.torch._muon import gram, newton_schulz
from nesterov.torch._muon.newton_schulz import NewtonSchulz, Orthogonalizer
from nesterov.torch._muon.polynomials import QUICK

JORDANS = (3.4445, -4.775, 2.0315)
DEFAULT, FOUR_STEPS = NewtonSchulz((JORDANS,) * 5, 1e-7), NewtonSchulz(QUICK, 1e-7)
over_methods = pytest.mark.parametrize("iteration", [DEFAULT, FOUR_STEPS], ids=["classic", "quick"])


@pytest.fixture
def small_counts_as_large(monkeypatch):
    monkeypatch.setattr(newton_schulz, "_LARGE", 8)
    monkeypatch.setattr(gram, "_BLOCK_ROWS", 16)


def with_singular_values(values, rows, columns):
    left, right = (torch.linalg.qr(torch.randn(size, len(values)))[0] for size in (rows, columns))
    return left * values @ right.T


def exact(matrix, iteration=DEFAULT):
    left, x, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    x = x / x.norm().clamp(min=iteration.eps)
    if iteration is FOUR_STEPS:
        x = x / x.norm(4).clamp(min=len(x) ** -0.25)
    for a, b, c in iteration.polynomials:
        x = a * x + b * x**3 + c * x**5
    return left * x @ right


def ours(matrix, dtype, iteration=DEFAULT):
    batch = matrix[None].to(dtype, copy=True, memory_format=torch.contiguous_format)
    Orthogonalizer()(batch, iteration)
    return batch[0]


@pytest.mark.parametrize("shape", [(128, 200), (200, 128), (128, 128), (48, 200)], ids=str)
@pytest.mark.parametrize("power", [0.25, 0.6, 1.5])
def test_bfloat16_is_no_less_accurate_than_torch(shape, power, monkeypatch):
    monkeypatch.setattr(newton_schulz, "_LARGE", 128)  # without its instructions, bfloat16 is slow at the real size
    monkeypatch.setattr(gram, "_BLOCK_ROWS", 64)
    torch.manual_seed(0)
    matrix = with_singular_values(torch.arange(1.0, min(shape) + 1) ** -power, *shape)
    truth = exact(matrix)
    our_error, torchs_error = (
        (ours(matrix, torch.bfloat16) - truth).norm(),
        (torchs(matrix, JORDANS, 5, 1e-7) - truth).norm(),
    )
    assert our_error <= 1.01 * torchs_error


@pytest.mark.usefixtures("small_counts_as_large")
@pytest.mark.parametrize("shape", [(37, 37), (37, 90), (90, 37), (5, 40), (40, 5)], ids=str)
@pytest.mark.parametrize("steps", [0, 1, 2, 3, 5, 8])
def test_float32_computes_the_polynomial(shape, steps):
    torch.manual_seed(steps)
    matrix, iteration = torch.randn(shape), DEFAULT._replace(polynomials=(JORDANS,) * steps)
    torch.testing.assert_close(
        ours(matrix, torch.float32, iteration), exact(matrix, iteration).float(), rtol=0, atol=1e-4
    )


@pytest.mark.usefixtures("small_counts_as_large")
@pytest.mark.parametrize("scale", [0, 1e-30, 1e-9, 1e-6, 1e8, 1e15])
@over_methods
def test_any_scale(scale, iteration):
    torch.manual_seed(0)
    matrix = torch.randn(20, 50) * scale
    torch.testing.assert_close(
        ours(matrix, torch.float32, iteration), exact(matrix, iteration).float(), rtol=0, atol=1e-4
    )


@pytest.mark.usefixtures("small_counts_as_large")
@pytest.mark.parametrize("shape", [(20, 50), (4, 50)])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@over_methods
def test_one_bad_matrix_spares_its_batch(shape, poison, iteration):
    torch.manual_seed(0)
    batch = torch.randn(3, *shape)
    batch[1, 0, 0], expected = poison, exact(batch[2], iteration).float()
    Orthogonalizer()(batch, iteration)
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


@pytest.mark.usefixtures("small_counts_as_large")
@pytest.mark.parametrize("shape", [(37, 37), (37, 60), (60, 37), (37, 90), (90, 37), (5, 7), (1, 9)], ids=str)
def test_float32_computes_the_quick_polynomials(shape):
    matrix = torch.randn(shape)
    torch.testing.assert_close(
        ours(matrix, torch.float32, FOUR_STEPS), exact(matrix, FOUR_STEPS).float(), rtol=0, atol=2e-4
    )


@pytest.mark.parametrize("power", [0, 0.5, 1])
def test_four_quick_steps_come_as_near_to_orthogonal_as_five_classic_ones(power):
    matrix = with_singular_values(torch.arange(1.0, 129) ** -power, 128, 512)
    quick, classic = (torch.linalg.svdvals(ours(matrix, torch.float32, each)) for each in (FOUR_STEPS, DEFAULT))
    assert 0.65 < quick.min() <= quick.max() < 1.18
    assert (quick - 1).abs().mean() < (classic - 1).abs().mean() + 0.03


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("large", [8, 512])
def test_quick_steps_do_not_diverge_on_gradients_of_low_rank(dtype, large, monkeypatch):
    monkeypatch.setattr(newton_schulz, "_LARGE", large)
    spectra = [10 ** (-3 * torch.rand(1 + number % 4)) for number in range(300)]
    batch = torch.stack([with_singular_values(values, 16, 48) for values in spectra])
    for matrix, values in zip(batch[::2], spectra, strict=False):  # rounding errors gather in few rows
        matrix.zero_()[: len(values)] = with_singular_values(values, len(values), 48)
    Orthogonalizer()(batch := batch.to(dtype), FOUR_STEPS)
    assert torch.linalg.matrix_norm(batch.float(), 2).max() < 1.4


def test_a_processor_without_bfloat16_uses_float32(monkeypatch):
    cpu, large = torch.device("cpu"), (768, 768)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
    assert newton_schulz.working_dtype(cpu, 1, large) == torch.float32
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    assert newton_schulz.working_dtype(cpu, 1, large) == torch.bfloat16
