"""EGD against its formula in float64, and its contract with the closure."""

import copy
import math
import runpy
import weakref
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import assert_identical, snapshot, through_disk
from torch import nn
from torch.testing import assert_close

from nesterov import schedules
from nesterov.torch import EGD, _egd_probes, step_in_backward

HESSIAN = torch.tensor([[4.0, 1.0, 0.0], [1.0, -2.0, 3.0], [0.0, 3.0, 0.1]], dtype=torch.float64)


def point():
    return torch.tensor([1.0, -2.0, 0.5], dtype=torch.float64, requires_grad=True)


def quadratic(x):
    return x @ HESSIAN @ x / 2


def network(dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(dtype)
    x = torch.randn(32, 4).to(dtype)
    return model, lambda model: (model(x) - x[:, :1].sin()).square().mean()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"momentum": 0.8},
        {"nesterov": True, "weight_decay": 0.3},
        {"nesterov": True, "momentum_schedule": schedules.sutskever(0.9, period=2)},
    ],
    ids=str,
)
def test_follows_the_formula(options, monkeypatch):
    drawn, draw = [], _egd_probes._gaussian_like
    monkeypatch.setattr(_egd_probes, "_gaussian_like", lambda *key: drawn.append(draw(*key)) or drawn[-1])
    weight, decay = point(), options.get("weight_decay", 0)
    optimizer = EGD([weight], lr=0.05, damping=0.01, probe_every=3, initial_probes=2, **options)
    mu = options.get("momentum_schedule", lambda t: options.get("momentum", 0.9 * ("nesterov" in options)))

    def loss(x):
        return quadratic(x) + x.prod().sin()

    def penalised(x):
        return loss(x) + decay / 2 * x @ x

    theta, m, squares, k, product = point().detach(), 0, 0, 0, 1
    for t in range(1, 9):
        assert_close(optimizer.step(lambda: loss(weight)), loss(theta))
        assert len(drawn) == {1: 2, 4: 1, 7: 1}.get(t, 0)
        while drawn:
            squares, k = squares + (torch.autograd.functional.hessian(penalised, theta) @ drawn.pop()) ** 2, k + 1
        g = torch.func.grad(penalised)(theta)
        m, product = mu(t) * m + (1 - mu(t)) * g, product * mu(t)
        ahead = mu(t + 1) * m / (1 - product * mu(t + 1)) + (1 - mu(t)) * g / (1 - product)
        theta = theta - 0.05 * (ahead if "nesterov" in options else m / (1 - product)) / ((squares / k).sqrt() + 0.01)
        assert_close(weight, theta)


def test_curvature_tends_to_the_row_norms_across_tensors():
    parts = [value.clone().requires_grad_() for value in point().detach()]
    optimizer = EGD(parts, lr=0, initial_probes=1000)
    optimizer.step(lambda: quadratic(torch.stack(parts)))
    measured = torch.stack([optimizer.state[part]["curvature"].sqrt() for part in parts])
    assert_close(measured, HESSIAN.norm(dim=1), rtol=0.07, atol=0)


@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(st.floats(-4, 4), st.booleans(), st.integers(0, 2**40))
def test_the_scale_of_the_loss_does_not_matter(exponent, nesterov, seed):
    weights = point(), point()
    for weight, scale in zip(weights, (1, 10**exponent), strict=True):
        optimizer = EGD([weight], lr=0.1, damping=1e-30, nesterov=nesterov, probe_every=2, seed=seed)
        for _ in range(5):
            optimizer.step(lambda weight=weight, scale=scale: scale * quadratic(weight))
    assert_close(*weights)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"nesterov": True, "max_grad_norm": 0.1, "ema_decay": 0.9}),
        (torch.bfloat16, {"weight_correction": True}),
    ],
)
def test_resume_is_exact_and_the_global_random_stream_is_untouched(dtype, options):
    model, loss = network(dtype)
    optimizer = EGD(model.parameters(), probe_every=3, seed=5, **options)
    stream, first = torch.get_rng_state(), optimizer.step(lambda: loss(model))
    for _ in range(4):
        optimizer.step(lambda: loss(model))
    assert torch.equal(torch.get_rng_state(), stream)
    twin = copy.deepcopy(model)
    resumed = EGD(twin.parameters())
    resumed.load_state_dict(through_disk(optimizer.state_dict()))
    for _ in range(5):
        last = optimizer.step(lambda: loss(model))
        resumed.step(lambda: loss(twin))
    assert_identical(snapshot(resumed), snapshot(optimizer))
    assert last < first


def test_the_seed_chooses_the_probes():
    weights = [point() for _ in range(3)]
    for weight, seed in zip(weights, (0, 0, 1), strict=True):
        EGD([weight], seed=seed).step(lambda weight=weight: quadratic(weight))
    assert torch.equal(weights[0], weights[1])
    assert not torch.equal(weights[0], weights[2])


def test_no_graph_outlives_a_step():
    weight, saved = point(), []

    def closure():
        hidden = weight * 2
        saved.append(weakref.ref(hidden))
        return hidden.sin().sum()

    optimizer = EGD([weight])
    for _ in range(2):
        gradient = 2 * (2 * weight.detach()).cos()
        loss = optimizer.step(closure)
        assert saved.pop()() is None
        assert not saved  # so the closure ran once
        assert not any(x.requires_grad for x in (loss, weight.grad, optimizer.state[weight]["curvature"]))
        assert_close(weight.grad, gradient)


def calls_backward(weight):
    loss = quadratic(weight)
    loss.backward()
    return loss


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize(
    ("closure", "message"),
    [
        (calls_backward, "already freed by a backward"),
        (lambda weight: quadratic(weight).detach(), "has no graph"),
        (lambda weight: quadratic(weight).item(), "returned float"),
        (lambda weight: None, "returned NoneType"),
        (lambda weight: weight * 2, r"shape \[3\]"),
    ],
)
def test_a_missing_graph_is_named_and_nothing_moves(closure, message, steps_before):
    weight = point()
    optimizer = EGD([weight])
    for _ in range(steps_before):
        optimizer.step(lambda: quadratic(weight))
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=message):
        optimizer.step(lambda: closure(weight))
    assert_identical(snapshot(optimizer), before)


def test_it_needs_a_closure_and_one_process(monkeypatch):
    weight = point()
    with pytest.raises(RuntimeError, match="needs a closure"):
        EGD([weight]).step()
    with pytest.raises(ValueError, match="needs a whole step"):
        step_in_backward(EGD([weight]))
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    with pytest.raises(RuntimeError, match="one process"):
        EGD([weight]).step(lambda: quadratic(weight))


@pytest.mark.parametrize(
    "options",
    [
        {"lr": -1},
        {"momentum": 1.0},
        {"momentum": 0, "nesterov": True},
        {"damping": 0},
        {"weight_decay": -1},
        {"probe_every": 0},
        {"initial_probes": 1.5},
        {"seed": -1},
        {"variant": "torch"},
        {"state_dtype": torch.bfloat16},
    ],
    ids=str,
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        EGD([point()], **options)


def test_a_parameter_that_joins_late_is_probed_before_it_moves():
    early, late, frozen = point(), point(), point().requires_grad_(False)
    optimizer = EGD([early, late, frozen], lr=0.1)
    for _ in range(3):
        optimizer.step(lambda: quadratic(early))
    assert optimizer.state[early]["probes"] == 10
    assert late not in optimizer.state
    optimizer.step(lambda: quadratic(early) + quadratic(late + frozen))
    assert 0 < (late - point()).abs().max() < 1


def test_a_zero_row_of_the_hessian_descends_as_under_sgd(backend):
    weight = point().detach().to(backend.device).requires_grad_()
    EGD([weight], lr=0.1).step(lambda: weight.sum() + weight[0] ** 2)
    assert_close(weight[1:].cpu(), point()[1:] - 0.1)


def test_a_skipped_step_keeps_no_probe():
    weights = point(), point()
    for weight, scales in zip(weights, ([1, 1, 1], [math.inf, 1, 1, math.nan, 1]), strict=True):
        optimizer = EGD([weight], lr=0.1, probe_every=2, max_grad_norm=1.0)
        for scale in scales:
            optimizer.step(lambda weight=weight, scale=scale: scale * quadratic(weight))
    assert optimizer.skipped_steps == 2
    assert torch.equal(*weights)


def test_complex_weights_are_pairs_of_real_ones():
    pairs = torch.tensor([[1.0, 2.0], [-0.5, 0.3]], requires_grad=True)
    numbers = torch.view_as_complex(pairs.detach().clone()).requires_grad_()
    EGD([pairs], lr=0.1).step(lambda: pairs.square().sum(1).prod())
    EGD([numbers], lr=0.1).step(lambda: numbers.abs().square().prod())
    assert_close(torch.view_as_real(numbers), pairs)


def test_attention_can_be_probed():
    torch.manual_seed(0)
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, activation="gelu"), torch.randn(5, 3, 8)
    optimizer = EGD(layer.parameters(), initial_probes=3)
    losses = [optimizer.step(lambda: (layer(x) - x.flip(0)).square().mean()) for _ in range(4)]
    assert losses[-1] < losses[0]


def test_the_example_leaves_the_saddle_that_stalls_momentum():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "saddle.py"))
    final = {name: example["descend"](build)[-1] for name, build in example["OPTIMIZERS"].items()}
    for name, loss in final.items():
        assert loss == pytest.approx(0 if name.startswith("EGD") else example["SADDLE_LOSS"], abs=1e-5), name


def test_an_unused_parameter_leaves_attention_fused_until_it_comes_into_use():
    used, late = (torch.randn(1, 1, 4, 8, requires_grad=True) for _ in range(2))
    optimizer, fused = EGD([used, late], probe_every=100), []

    def loss(*inputs):
        fused.append(torch.backends.cuda.flash_sdp_enabled())
        return sum(torch.nn.functional.scaled_dot_product_attention(x, x, x).square().sum() for x in inputs)

    for inputs in [(used,)] * 3 + [(used, late)] * 2:
        optimizer.step(lambda inputs=inputs: loss(*inputs))
    assert fused == [False, True, True, True, False, True]
    assert optimizer.state[late]["probes"] == 10
