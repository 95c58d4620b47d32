"""A user's rule against its source, and with everything that the built-in ones have."""

import copy
import inspect
import pickle

import numpy as np
import pytest
import torch
from adagrad import adagrad
from lamb import lamb
from lion import lion
from runs import assert_identical, params_of, set_gradients, snapshot, through_disk, train, weights
from table import MODES
from timm_optim import timm_module
from torch.testing import assert_close

import nesterov.numpy
from nesterov.rules import BelowOne, Moment, OfStep, Scalar, rule
from nesterov.torch import from_rule, step_in_backward

ORACLES = {
    lion: lambda params, **options: timm_module("lion").Lion(params, **options),
    lamb: lambda params, **options: timm_module("lamb").Lamb(params, max_grad_norm=None, **options),
    adagrad: torch.optim.Adagrad,
}
OPTIONS = {"lr": 0.01, "weight_decay": 0.1}
LARGE = [(130, 70), (5,)]
each_example = pytest.mark.parametrize("example", ORACLES, ids=lambda example: example.__name__)


@each_example
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_an_example_follows_its_source(example, dtype, backend):
    shapes = [*LARGE, (), (0,)]
    ours = train(from_rule(example)(weights(shapes, dtype, backend.device), **OPTIONS), 4)
    theirs = train(ORACLES[example](weights(shapes, dtype), **OPTIONS), 4)
    backend.check(ours)
    assert_close(params_of(ours), params_of(theirs), check_device=False)


@each_example
def test_numpy_takes_the_same_steps(example):
    theirs = ORACLES[example](weights(LARGE), **OPTIONS)
    arrays = [param.detach().numpy().copy() for param in params_of(theirs)]
    ours = nesterov.numpy.from_rule(example)(arrays, **OPTIONS)
    for step in range(4):
        train(theirs, 1, step)
        ours.step([param.grad.numpy() for param in params_of(theirs)])
        ours = pickle.loads(pickle.dumps(ours))
    assert_close([*map(torch.from_numpy, ours.params)], params_of(theirs))


@pytest.mark.parametrize(("mode", "example"), [*zip(MODES, [*ORACLES, lion, adagrad, lamb], strict=True)])
def test_every_mode_follows_float32_and_resumes_exactly(example, mode, backend):
    def build(tensors, **more):
        params = [tensor.detach().to(backend.device, getattr(torch, mode.weights), copy=True) for tensor in tensors]
        return from_rule(example)(params, **more)

    start, stages = [p.detach().bfloat16().float() for p in weights(LARGE)], {"max_grad_norm": 50.0, "ema_decay": 0.9}
    exact = train(from_rule(example)(copy.deepcopy(start), lr=0.1, **stages), 3)
    narrow = train(build(start, lr=0.1, state_dtype=mode.state, weight_correction=mode.corrected, **stages), 2)
    fresh = build(params_of(narrow))
    fresh.load_state_dict(through_disk(narrow.state_dict()))
    assert_identical(snapshot(train(fresh, 1, start=2)), snapshot(train(narrow, 1, start=2)))
    backend.check(fresh)
    ours, theirs = params_of(fresh)[0].cpu(), params_of(exact)[0]
    assert (ours - theirs).norm() < 0.15 * (theirs - start[0]).norm()


@each_example
def test_it_steps_in_backward(example):
    early, late = (from_rule(example)(weights(), **OPTIONS) for _ in range(2))
    with step_in_backward(early):
        for optimizer in (early, late) * 3:
            sum(param.sin().sum() for param in params_of(optimizer)).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_identical(snapshot(early), snapshot(late))


@each_example
def test_it_is_differentiable(example):
    def stepped(start, grad):
        (weight := start.clone()).grad = grad
        from_rule(example)([weight], differentiable=True, max_grad_norm=0.1, **OPTIONS).step()
        return weight

    assert torch.autograd.gradcheck(stepped, weights([(3,)] * 2))


class Subclass(from_rule(lion)):
    pass


@pytest.mark.parametrize("kind", [from_rule(lion), Subclass])
def test_the_class_and_its_instances_pickle(kind):
    assert pickle.loads(pickle.dumps(kind)) is kind
    original = train(kind(weights(), max_grad_norm=1.0), 1)
    twin = pickle.loads(pickle.dumps(original))
    assert_identical(snapshot(train(twin, 2, start=1)), snapshot(train(original, 2, start=1)))


def test_the_signature_shows_the_rules_keywords():
    parameters = inspect.signature(from_rule(lion)).parameters
    assert [*parameters][:5] == ["params", "lr", "b1", "b2", "weight_decay"]
    assert (from_rule(lion).__name__, parameters["b2"].default) == ("Lion", 0.99)
    assert from_rule(lion)(weights(), 0.5).param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"b1": 1.5}, ValueError, r"b1 must lie in \[0, 1\], not 1.5"),
        ({"weight_decay": float("nan")}, ValueError, "weight_decay must lie in"),
        ({"lr": "high"}, TypeError, "lr must be a number, not 'high'"),
        ({"lr": None}, TypeError, "lr must be a number"),
        ({"betas": (0.9, 0.99)}, TypeError, r"Lion\(\) got an unexpected keyword argument 'betas'"),
        ({"variant": "paper"}, TypeError, "unexpected keyword argument 'variant'"),
    ],
)
def test_a_bad_keyword_is_named(options, error, message):
    with pytest.raises(error, match=message):
        from_rule(lion)(weights(), **options)
    if "unexpected" not in message:
        with pytest.raises(error, match=message):
            from_rule(lion)([{"params": weights(), **options}])


@rule(anchor=Moment(start="weight"), floor=Moment(signed=False, start=0.25), energy=Scalar(start=1.0), spare=Moment())
def everything(
    xp, weight, grad, state, t, *, lr=0.1, betas: tuple[BelowOne, BelowOne] = (0.5, 0.25), pull=True, mode="sum",
    warmup: OfStep | None = None, smooth=None,
):  # fmt: skip
    state.energy = betas[0] * state.energy + (xp.sum(grad**2) if mode == "sum" else xp.max(grad**2))
    state.floor += betas[1] * abs(grad)
    direction = grad if smooth is None else xp.apply(smooth, grad)
    step = lr * (1 if warmup is None else warmup(t + 1)) * direction / (xp.sqrt(state.energy) + state.floor)
    return step + lr * (weight - state.anchor) if pull else step


def by_hand(weight, grads, pull=True, mode="sum", warmup=lambda t: 1, smooth=lambda g: g):
    anchor, floor, energy = weight, 0.25, 1.0
    for t, grad in enumerate(grads, 1):
        energy, floor = 0.5 * energy + getattr(grad**2, mode)(), floor + 0.25 * abs(grad)
        weight = weight - 0.1 * (warmup(t + 1) * smooth(grad) / (energy**0.5 + floor) + pull * (weight - anchor))
    return weight


FEATURES = [
    {},
    {"pull": False, "mode": "max"},
    {"warmup": lambda t: {2: 0.1}.get(t, 0.9)},
    {"smooth": lambda g: g - g.mean(0)},
]


@pytest.mark.parametrize("options", FEATURES, ids=lambda options: "-".join(options))
def test_each_kind_of_state_and_keyword(options, backend):
    (start,), grads = weights([(4, 3)]), weights([(4, 3)] * 4)[1:]
    weight = start.detach().t().contiguous().t().to(backend.device)
    optimizer = from_rule(everything)([weight], **options)
    in_numpy = nesterov.numpy.from_rule(everything)(array := np.asfortranarray(start.detach()), **options)
    for grad in grads:
        weight.grad = torch.empty_like(weight).copy_(grad.detach())
        optimizer.step()
        in_numpy.step(grad.detach().numpy())
        optimizer.load_state_dict(through_disk(optimizer.state_dict()))
    backend.check(optimizer)
    assert_close([weight.cpu(), torch.from_numpy(array)], [by_hand(start, grads, **options)] * 2)
    assert optimizer.state[weight].keys() == {"step", "energy", "floor", *["anchor"] * options.get("pull", True)}


def test_a_moment_starts_from_the_weight_as_it_is_at_the_first_step():
    optimizer = from_rule(everything)(params := weights([(5000,)], torch.float32))
    optimizer.load_state_dict(optimizer.state_dict())
    params[0].data.fill_(3)
    set_gradients(params, 0)
    optimizer.step()
    assert_close(optimizer.stock_state_dict()["state"][0]["anchor"], torch.full((5000,), 3.0), rtol=1e-5, atol=0)


def test_a_copy_of_the_weight_is_never_narrow_but_a_constant_start_may_be():
    with pytest.raises(ValueError, match="too coarse for anchor"):
        from_rule(everything)(weights(), state_dtype="int8")
    optimizer = from_rule(everything)(params := weights([(5000,)], torch.float32), pull=False, state_dtype="int8")
    set_gradients(params, 0, scale=0)
    optimizer.step()
    assert_close(optimizer.stock_state_dict()["state"][0]["floor"], torch.full((5000,), 0.25), rtol=0.1, atol=0)


def test_one_cycle_drives_a_rule_whose_keyword_is_betas():
    optimizer = from_rule(everything)(weights())
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
    expected = from_rule(everything)(weights(), lr=0.004, betas=(0.95, 0.25))
    assert_close(snapshot(train(optimizer, 1)), snapshot(train(expected, 1)))
