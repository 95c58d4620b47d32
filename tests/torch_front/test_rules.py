"""Every rule on every back end, against torch and against the transcription."""

import numpy as np
import pytest
import torch
from runs import assert_matches, set_gradients, snapshot, train, weights
from table import CASES, RISING, STOCK, case, over
from transcription import trajectory

from nesterov import schedules
from nesterov.torch import NAG, SGD, NAdam


@over(STOCK)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.complex64], ids=str)
def test_matches_torch(case, dtype, backend):
    ours = train(case.ours(weights(dtype=dtype, device=backend.device)), 4)
    assert_matches(ours, train(case.stock(weights(dtype=dtype)), 4))
    backend.check(ours)


@over(STOCK)
def test_stays_with_torch_over_a_long_run(case):
    assert_matches(train(case.ours(weights()), 100), train(case.stock(weights()), 100))


@over(CASES)
def test_matches_the_transcription_while_the_rate_changes(case, backend):
    steps = 7 if backend.path == "gpu" else 40
    rng = np.random.default_rng(0)
    start, gradients, rates = rng.normal(size=9), rng.normal(size=(steps, 9)), rng.uniform(0.001, 0.05, steps)
    weight = torch.tensor(start, device=backend.device)
    optimizer = case.ours([weight])
    # torch's variant rounds its product of momenta to float32.
    rounds_product = case.name in ("NAdam", "NAdamax") and "variant" not in case.options
    for gradient, rate, expected in zip(gradients, rates, trajectory(case, start, gradients, rates), strict=True):
        weight.grad, optimizer.param_groups[0]["lr"] = torch.tensor(gradient, device=backend.device), rate
        optimizer.step()
        np.testing.assert_allclose(weight.cpu(), expected, rtol=0, atol=1e-7 if rounds_product else 1e-12)
    backend.check(optimizer)


@pytest.mark.parametrize(
    ("variant", "expected"),
    [
        ("paper", [-1.47442, -2.63231, -3.71107]),
        ("optax", [-1.47368, -2.63100, -3.70922]),
        ("torch", [-1.05645, -1.84014, -2.57235]),
        ("keras", [-1.06279, -1.83638, -2.54771]),
        ("algoperf", [-1.90000, -3.32632, -4.59532]),
    ],
)
def test_nadam_check_values(variant, expected):
    weight = torch.zeros((), dtype=torch.float64)
    weight.grad, optimizer = torch.ones_like(weight), NAdam([weight], lr=1.0, variant=variant)
    assert [optimizer.step() or round(weight.item(), 5) for _ in expected] == expected


@pytest.mark.parametrize(("variant", "expected"), [("torch", -0.2171), ("keras", -0.29)])
def test_momentum_variants_part_when_the_rate_changes(variant, expected):
    weight = torch.zeros((), dtype=torch.float64)
    weight.grad, optimizer = torch.ones_like(weight), SGD([weight], momentum=0.9, nesterov=True, variant=variant)
    for optimizer.param_groups[0]["lr"] in (0.1, 0.01):
        optimizer.step()
    assert weight.item() == pytest.approx(expected)


def test_warmup_schedule_is_torchs(backend):
    scheduled = NAdam(weights(device=backend.device), momentum_schedule=schedules.warmup(0.9))
    actual, expected = snapshot(train(scheduled, 4)), snapshot(train(torch.optim.NAdam(weights()), 4))
    torch.testing.assert_close(actual, expected, rtol=1e-11, atol=1e-12, check_dtype=False)


def test_a_schedule_may_be_any_function(backend):
    def schedule(t):
        return 0.5 if t < 3 else 0.9

    entry = case("NAdam", variant="paper", momentum_schedule=schedule)
    (weight,) = weights([(4,)], device=backend.device)
    start, optimizer, gradients = weight.detach().cpu().numpy().copy(), entry.ours([weight]), []
    for step in range(5):
        gradients.append(train(optimizer, 1, step) and weight.grad.cpu().numpy())
    np.testing.assert_allclose(weight.detach().cpu(), list(trajectory(entry, start, gradients))[-1], atol=1e-12)


def test_a_schedule_that_leaves_the_unit_interval_changes_nothing():
    optimizer = NAdam(params := weights(), momentum_schedule=lambda t: 1.0)
    set_gradients(params, 0)
    with pytest.raises(ValueError, match=r"returned 1\.0"):
        optimizer.step()
    torch.testing.assert_close(params, weights())


def test_sutskevers_schedule():
    assert [schedules.sutskever(0.85)(t) for t in (1, 249, 250, 500, 750)] == [0.5, 0.5, 0.75, 1 - 1 / 6, 0.85]
    assert schedules.sutskever(0.85)(np.array([1.0, 750.0])).tolist() == [0.5, 0.85]
    assert schedules.constant(0.7)(np.ones(2)).tolist() == [0.7, 0.7]
    with pytest.raises(ValueError, match="must lie in"):
        schedules.constant(1.0)


def bowl(x):
    return (torch.arange(1, 5, device=x.device) * x**4).sum() / 20 + x.sin().sum()


def closure_for(optimizer, weight):
    def closure():
        optimizer.zero_grad()
        loss = bowl(weight)
        loss.backward()
        return loss

    return closure


@pytest.mark.parametrize("weight_decay", [0, 0.1])
@pytest.mark.parametrize("schedule", [schedules.constant(0.9), RISING], ids=["constant", "rising"])
def test_look_ahead_and_equations_9_to_11_trace_one_trajectory(schedule, weight_decay, backend):
    (theta,), (ahead,) = weights([(4,)], device=backend.device), weights([(4,)], device=backend.device)
    options = {"lr": 0.02, "momentum_schedule": schedule, "weight_decay": weight_decay}
    true, rewritten = NAG([theta], **options), SGD([ahead], nesterov=True, variant="sutskever", **options)
    for t in range(1, 8):
        loss = true.step(closure_for(true, theta))
        torch.testing.assert_close(loss, rewritten.step(closure_for(rewritten, ahead)), rtol=0, atol=1e-12)
        shift = schedule(t + 1) * true.state[theta]["momentum_buffer"]
        torch.testing.assert_close(theta - shift, ahead, rtol=0, atol=1e-12)


def test_look_ahead_and_the_v_prev_form_trace_one_trajectory():
    (theta,), (x,) = weights([(4,)]), weights([(4,)])
    optimizer, v, mu, rate = NAG([theta], lr=0.02, momentum=0.9), 0, 0.9, 0.02
    for _ in range(50):
        optimizer.step(closure_for(optimizer, theta))
        v_prev, v = v, mu * v - rate * torch.autograd.grad(bowl(x), x)[0]
        x = x - mu * v_prev + (1 + mu) * v
        torch.testing.assert_close(theta + mu * v, x, rtol=0, atol=1e-12)


def test_nag_restores_the_weights_when_the_closure_raises():
    (theta,) = weights([(4,)], torch.float32)
    optimizer = NAG([theta], lr=0.1)
    optimizer.step(closure_for(optimizer, theta))
    before = theta.detach().clone()

    def failing():
        assert not torch.equal(theta, before)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        optimizer.step(failing)
    assert torch.equal(theta, before)
    with pytest.raises(RuntimeError, match="needs a closure"):
        optimizer.step()
