"""Arithmetic at the edges: infinite weights, subnormals, long runs and gradients that blow up."""

import math
import warnings

import numpy as np
import pytest
import torch
from lion import lion
from numpy_front.problem import maker
from runs import assert_identical, params_of, set_gradients, snapshot, train, weights
from table import CASES, EACH_CLASS, EACH_KIND_OF_STATE, MODES, STOCK, over
from torch.testing import assert_close

import nesterov.numpy
from nesterov.kernels.plain import operations
from nesterov.torch import SGD, Adam, Adamax, Muon, NAdam, RMSprop, from_rule

WITHOUT_L2 = [case for case in STOCK if "weight_decay" not in case.options or case.name == "AdamW"]


def with_masked_logit(make, dtype=torch.float64, device="cpu"):
    logits = torch.tensor([0, 1, -math.inf], dtype=dtype, device=device, requires_grad=True)
    optimizer = make([logits])
    for _ in range(2):
        optimizer.zero_grad()
        (-logits.log_softmax(0)[0]).backward()
        optimizer.step()
    return optimizer


@over([*WITHOUT_L2, *(case for case in STOCK if case.options.get("decoupled_weight_decay"))])
def test_an_infinite_weight_stays_so_as_in_torch(case, backend):
    ours, theirs = with_masked_logit(case.ours, device=backend.device), with_masked_logit(case.stock)
    assert_close(snapshot(ours), snapshot(theirs))
    assert params_of(ours)[0][2] == -math.inf


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_an_infinite_weight_and_its_average_survive_every_mode(mode, backend):
    optimizer = train(mode.build(EACH_CLASS[4], [torch.ones(5000, device=backend.device)], ema_decay=0.5), 2)
    (weight,) = params_of(optimizer)
    weight.data[:64], weight.data[64:128] = -math.inf, math.inf
    with train(optimizer, 2).averaged_weights():
        assert weight[:128].tolist() == [-math.inf] * 64 + [math.inf] * 64
    assert weight[:128].tolist() == [-math.inf] * 64 + [math.inf] * 64
    assert weight[128:].isfinite().all()


def test_so_does_one_under_a_users_rule_and_under_muon(backend):
    ours = with_masked_logit(lambda p: from_rule(lion)(p, lr=0.1, weight_decay=0.5), device=backend.device)
    assert params_of(ours)[0].tolist() == pytest.approx([0.195, 0.7075, -math.inf])
    weight = torch.tensor([[1, -math.inf], [2, 3]], device=backend.device)
    train(Muon([weight]), 2)
    assert (weight[0, 1], weight.isfinite().sum()) == (-math.inf, 3)


@over(CASES)
def test_so_does_one_in_numpy(case):
    weight = np.array([0, 1, -math.inf])
    optimizer = maker(case)(weight)
    for _ in range(2):
        optimizer.step([-0.7, 0.7, 0])
    assert weight[2] == -math.inf
    assert all(np.isfinite(value).all() for name, value in optimizer.state_dict().items() if name.startswith("0."))


@pytest.mark.parametrize(("kind", "size"), [(Adam, 1e-18), (NAdam, 1e-18), (RMSprop, 1e-19), (Adamax, 1e-38)])
def test_a_tiny_eps_sees_subnormal_moments_as_torch_does(kind, size, backend):
    def run(make, device):
        weight = torch.zeros(40, device=device)
        optimizer = make([weight], eps=min(1e-30, size * 1e-3))
        for scale in (1, 1, 0, 0, 1):
            weight.grad = torch.full_like(weight, scale * size)
            optimizer.step()
        return weight.cpu()

    assert_close(run(kind, backend.device), run(getattr(torch.optim, kind.__name__), "cpu"), rtol=1e-3, atol=0)


def test_the_sign_of_a_subnormal_gradient_counts():
    weight = np.zeros(1, np.float32)
    nesterov.numpy.from_rule(lion)(weight, lr=1).step(np.full(1, 1e-40, np.float32))
    assert weight == -1


@pytest.mark.parametrize("eps", [1e-8, 1e-30])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_idle_moments_reach_zero_whatever_eps_is(dtype, eps):
    weight = torch.zeros(40, dtype=dtype)
    weight.grad, optimizer = torch.ones_like(weight), Adam([weight], betas=(0.7, 0.8), eps=eps)
    for _ in range(700):
        optimizer.step()
        weight.grad.zero_()
    assert not any(optimizer.state[weight][name].view(torch.int16).any() for name in ("exp_avg", "exp_avg_sq"))


@pytest.mark.parametrize("steps", [2**24, 2**31 - 100, 2**40])
def test_rounding_stays_unbiased_after_very_many_steps(steps):
    weight = torch.ones(4000, dtype=torch.bfloat16)
    weight.grad, optimizer = torch.ones_like(weight), SGD([weight], lr=2e-4)
    optimizer.step()
    optimizer.state[weight]["step"] = torch.tensor(float(steps))
    for _ in range(999):
        optimizer.step()
    assert weight.float().mean() == pytest.approx(0.8, abs=0.003)
    assert 0.65 < weight.min() < weight.max() < 0.95


@pytest.mark.parametrize("poison", [math.nan, math.inf, -1e21])
@over(EACH_KIND_OF_STATE)
def test_one_bad_element_leaves_its_8_bit_neighbours_unharmed(case, poison, backend):
    def run(bad):
        weight = torch.zeros(4096, device=backend.device)
        optimizer = case.ours([weight], lr=0.01, state_dtype=torch.int8)
        for step in range(4):
            set_gradients([weight], step)
            weight.grad[0] = bad if step == 1 else 0
            optimizer.step()
        return weight[1:128]

    assert_close(run(poison), run(0), rtol=0, atol=1e-6)


def test_8_bit_state_takes_an_eps_of_zero():
    weight = torch.zeros(4096)
    weight.grad, optimizer = torch.arange(4096.0).clamp(max=1), Adam([weight], lr=1, eps=0, state_dtype="int8")
    optimizer.step()
    optimizer.step()
    assert_close(weight[1:], torch.full((4095,), -2.0), rtol=0.05, atol=0)


@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float32, 2e19), (torch.float32, 3e38), (torch.bfloat16, 2e30), (torch.float64, 1e200)]
)
def test_a_huge_finite_gradient_is_clipped(dtype, size, backend):
    weight = torch.zeros(400, dtype=dtype, device=backend.device)
    weight.grad, optimizer = torch.full_like(weight, size), SGD([weight], lr=1, max_grad_norm=1, rounding="nearest")
    optimizer.step()
    assert_close(weight, torch.full_like(weight, -0.05))
    assert (optimizer.skipped_steps, optimizer.grad_norm.item()) == (0, pytest.approx(20 * size, rel=0.01))


def test_so_it_is_on_a_device_without_float64(monkeypatch):
    monkeypatch.setattr(operations, "has_float64", lambda device: False)
    weight = torch.zeros(4, 2)[:, 0]
    weight.grad = torch.full_like(weight, 2e19)
    SGD([weight], lr=1, max_grad_norm=1).step()
    assert_close(weight, torch.full_like(weight, -0.5))


def test_the_user_is_told_of_many_skips_in_a_row():
    optimizer = train(NAdam(params := weights(), max_grad_norm=1.0), 1)
    with warnings.catch_warnings(action="error"):
        for step in range(60):
            set_gradients(params, step, scale=math.nan if step % 20 else 1)
            optimizer.step()
    before = snapshot(optimizer)
    with pytest.warns(RuntimeWarning, match="steps were all skipped") as caught:
        [optimizer.step() for _ in range(1000)]
    assert [str(warning.message).split()[2] for warning in caught] == ["25", "250"]
    assert_identical(snapshot(optimizer), before)
