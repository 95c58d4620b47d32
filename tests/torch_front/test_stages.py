"""Clipping, averaging and stepping in backward."""

import copy
import warnings

import pytest
import torch
from runs import assert_identical, assert_matches, params_of, set_gradients, snapshot, train, weights
from table import EACH_CLASS, EACH_STOCK_CLASS, MODES, over

from nesterov.torch import NAG, SGD, NAdam, step_in_backward


@over(EACH_STOCK_CLASS)
def test_clipping_and_averaging_match_torchs_separate_passes(case, backend):
    shapes = [(100, 90), (), (0,), (37,)]
    ours = case.ours(params := weights(shapes, device=backend.device), max_grad_norm=50.0, ema_decay=0.9)
    theirs = case.stock(reference := weights(shapes))
    averages = [param.detach().clone() for param in reference]
    for step, scale in enumerate([1, 0.1, 10]):
        set_gradients(params, step, scale)
        set_gradients(reference, step, scale)
        ours.step()
        torch.testing.assert_close(ours.grad_norm.cpu(), torch.nn.utils.clip_grad_norm_(reference, 50.0))
        theirs.step()
        torch._foreach_lerp_(averages, [param.detach() for param in reference], 0.1 / (1 - 0.9 ** (step + 1)))
    torch.testing.assert_close(params, reference, check_device=False)
    torch.testing.assert_close([ours.state[param]["ema"].cpu() for param in params], averages)


def test_the_norm_spans_groups_dtypes_paths_and_only_present_gradients():
    params = [*weights([(9,), (4,)], torch.bfloat16), *weights([(9,)], torch.complex64), torch.ones(4, 4)[:, ::2]]
    optimizer = train(NAdam([{"params": params[:2]}, {"params": params[2:]}], max_grad_norm=1.0), 1)
    params[0].grad = None
    optimizer.step()
    expected = sum(param.grad.abs().double().square().sum() for param in params[1:]).sqrt()
    torch.testing.assert_close(optimizer.grad_norm, expected, rtol=1e-6, atol=0)


def test_groups_must_agree_on_the_limit():
    with pytest.raises(ValueError, match="must agree"):
        NAdam([{"params": weights(), "max_grad_norm": 1.0}, {"params": weights()}])
    optimizer = NAdam(weights(), max_grad_norm=1.0)
    optimizer.add_param_group({"params": weights()})
    assert train(optimizer, 1).param_groups[1]["max_grad_norm"] == 1


@pytest.mark.parametrize("mode", [MODES[0], MODES[-1]], ids=str)
@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
@over([EACH_CLASS[0], EACH_CLASS[3]])
def test_a_non_finite_norm_skips_the_whole_step(case, poison, mode, backend):
    def build():
        extra = {"dampening": 0.5} if case.name == "SGD" else {}
        return mode.build(
            case, weights([(4100,), (3,)], device=backend.device), max_grad_norm=1.0, ema_decay=0.9, **extra
        )

    optimizer = build()
    for step in range(2):
        set_gradients(params_of(optimizer), 9)
        params_of(optimizer)[1].grad[0] = poison
        optimizer.step()
        assert not optimizer.grad_norm.isfinite()
        train(optimizer, 1, step)
    assert_identical(snapshot(optimizer), snapshot(train(build(), 2)))
    assert optimizer.skipped_steps == 2


def test_the_average_of_an_idle_weight_catches_up_except_in_skipped_steps():
    optimizer = train(SGD(params := weights(), lr=1.0, ema_decay=0.5, max_grad_norm=100.0), 2)
    params[1].grad = None
    gap = optimizer.state[params[1]]["ema"] - params[1]
    optimizer.step()
    params[0].grad.fill_(torch.nan)
    optimizer.step()
    torch.testing.assert_close(
        optimizer.state[params[1]]["ema"] - params[1], gap * 3 / 7
    )  # of the shares 1/8, 1/4 and 1/2


def test_the_average_is_swapped_in_and_out_exactly():
    optimizer = train(NAdam(params := weights(dtype=torch.bfloat16), lr=0.1, ema_decay=0.9), 3)
    before = snapshot(optimizer)

    def evaluate():
        with optimizer.averaged_weights():
            assert_identical(params, [state["ema"].bfloat16() for state in before])
            optimizer.step()

    with pytest.raises(RuntimeError, match="inside averaged_weights"):
        evaluate()
    assert_identical(snapshot(optimizer), before)
    with pytest.raises(ValueError, match="ema_decay"), NAdam(weights()).averaged_weights():
        pass


def fit(model, optimizer, step=True):
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
    inputs = torch.linspace(-1, 1, 210).view(3, 70).to(model[0].weight)
    for _ in range(3):
        model(inputs).square().sum().backward()
        if step:
            optimizer.step()
            optimizer.zero_grad()
        assert all(param.grad is None for param in model.parameters())
        with warnings.catch_warnings(action="error"):
            scheduler.step()


def network(dtype=torch.float32):
    model = torch.nn.Sequential(torch.nn.Linear(70, 70), torch.nn.Tanh(), torch.nn.Linear(70, 70)).to(dtype)
    model.append(model[0])  # a shared layer is stepped once
    return model


@over(EACH_CLASS)
@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float32, {}), (torch.bfloat16, {"state_dtype": torch.int8, "weight_correction": True, "ema_decay": 0.9})],
    ids=["float32", "compact"],
)
def test_stepping_in_backward_equals_stepping_after_it(case, dtype, options):
    model, twin = (model := network(dtype)), copy.deepcopy(model)
    early, late = case.ours(model.parameters(), **options), case.ours(twin.parameters(), **options)
    with step_in_backward(early):
        fit(model, early, step=False)
    fit(twin, late)
    assert_identical(snapshot(early), snapshot(late))


def test_stepping_in_backward_survives_a_load_and_can_be_removed():
    model, twin = (model := network()), copy.deepcopy(model)
    early, late = NAdam(model.parameters()), torch.optim.NAdam(twin.parameters(), lr=0.01)
    hooks = step_in_backward(early)
    early.load_state_dict(late.state_dict())
    fit(model, early)
    fit(twin, late)
    assert_matches(early, late)
    hooks.remove()
    model(torch.ones(70)).sum().backward()
    assert model[0].weight.grad is not None
    assert_matches(early, late)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: NAdam(weights(), max_grad_norm=1.0), ValueError, "max_grad_norm"),
        (lambda: NAdam(weights(), differentiable=True), ValueError, "differentiable"),
        (lambda: NAG(weights()), ValueError, "whole step"),
        (lambda: torch.optim.SGD(weights()), TypeError, "nesterov.torch"),
    ],
)
def test_stepping_in_backward_refuses_what_it_cannot_honour(build, error, message):
    with pytest.raises(error, match=message):
        step_in_backward(build())
