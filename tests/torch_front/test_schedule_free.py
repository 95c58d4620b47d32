"""Schedule-Free against the package `schedulefree`, and in bfloat16 against float64."""

import copy
import math
import pickle

import pytest
import schedulefree
import torch
from runs import assert_identical, assert_matches, params_of, set_gradients, snapshot, through_disk, train, weights
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.testing import assert_close

from nesterov.torch import ScheduleFreeAdamW, ScheduleFreeSGD, step_in_backward

PACKAGES = {ScheduleFreeAdamW: schedulefree.AdamWScheduleFree, ScheduleFreeSGD: schedulefree.SGDScheduleFree}
OPTIONS = {"lr": 0.05, "weight_decay": 0.1, "warmup_steps": 3, "r": 0.5}
over_kinds = pytest.mark.parametrize("kind", PACKAGES, ids=lambda kind: kind.__name__)


def training(optimizer):
    optimizer.train()
    return optimizer


def settings(optimizer):
    return [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]


@over_kinds
def test_matches_the_package_through_modes_rates_and_missing_gradients(kind, backend):
    def run(make, device):
        first, *others = weights(device=device)
        optimizer = training(make([{"params": [first], "lr": 0.01}, {"params": others}], **OPTIONS))
        for step in range(7):
            set_gradients(params_of(optimizer), step)
            others[0].grad = None if step % 3 == 0 else others[0].grad
            optimizer.param_groups[1]["lr"] = 0.02 * (step % 4)
            optimizer.step()
            if step in (3, 6):
                optimizer.eval()
                optimizer.eval()
            if step == 3:
                optimizer.train()
        return optimizer

    ours, theirs = run(kind, backend.device), run(PACKAGES[kind], "cpu")
    assert_matches(ours, theirs)
    for our_group, their_group in zip(settings(ours), settings(theirs), strict=True):
        assert our_group == {key: pytest.approx(value) for key, value in their_group.items()}


@over_kinds
@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("to_ours", [True, False])
def test_checkpoints_cross_to_and_from_the_package(kind, mode, to_ours):
    old, new = (PACKAGES[kind], kind) if to_ours else (kind, PACKAGES[kind])
    source = train(training(old(weights(), **OPTIONS)), 2)
    getattr(source, mode)()
    resumed = new(copy.deepcopy(params_of(source)))
    resumed.load_state_dict(through_disk(source.state_dict()))
    assert_matches(train(training(resumed), 3, start=2), train(training(source), 3, start=2))


@over_kinds
@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_resumes_exactly_in_either_mode(kind, mode, dtype):
    model = nn.Linear(5, 3).to(dtype)
    source = train(training(kind(model.parameters(), **OPTIONS)), 4)
    getattr(source, mode)()
    plain, pickled = kind(copy.deepcopy(params_of(source))), pickle.loads(pickle.dumps(source))
    plain.load_state_dict(through_disk(source.state_dict()))
    distributed = kind((other := copy.deepcopy(model)).parameters())
    other.zero_grad()
    set_optimizer_state_dict(other, distributed, get_optimizer_state_dict(model, source))
    expected = snapshot(train(training(source), 3, start=4))
    for resumed in (plain, pickled, distributed):
        assert_identical(snapshot(train(training(resumed), 3, start=4)), expected)


def test_the_packages_bfloat16_checkpoint_gains_the_bits_that_it_lacks():
    theirs = train(training(schedulefree.AdamWScheduleFree(weights(dtype=torch.bfloat16))), 2)
    (ours := ScheduleFreeAdamW(copy.deepcopy(params_of(theirs)))).load_state_dict(theirs.state_dict())
    for held, expected in zip(ours.state.values(), theirs.state.values(), strict=True):
        assert_identical(held["z"], expected["z"].float())
    assert train(ours, 1).param_groups[0]["k"] == 3


@over_kinds
def test_a_step_in_eval_mode_raises_and_changes_nothing(kind):
    optimizer = kind(weights())
    for steps in (0, 2):
        train(training(optimizer), steps).eval()
        before = snapshot(optimizer), settings(optimizer)
        with pytest.raises(RuntimeError, match=r"optimizer\.train\(\)"):
            train(optimizer, 1)
        assert_identical(snapshot(optimizer), before[0])
        assert settings(optimizer) == before[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_average_is_exported_from_either_mode_and_the_model_stays(dtype):
    model = nn.Linear(5, 3).to(dtype)
    optimizer = train(training(ScheduleFreeAdamW(model.parameters(), lr=0.1)), 5)
    before, exported = snapshot(optimizer), optimizer.averaged_state_dict(model)
    assert_identical(snapshot(optimizer), before)
    with optimizer.averaged_weights():
        assert_identical(optimizer.averaged_state_dict(model), exported)
        with pytest.raises(RuntimeError, match="averaged_weights"):
            optimizer.eval()
    optimizer.eval()
    assert_close(optimizer.averaged_state_dict(model), exported, rtol=1e-4, atol=1e-6)
    assert_close(model.state_dict(), {name: value.to(dtype) for name, value in exported.items()})


@over_kinds
def test_bfloat16_stays_right_over_20000_steps(kind):
    """On a noisy quadratic only the average comes near the minimum, which lies between bfloat16's numbers."""
    minimum, noise = torch.linspace(1, 2, 256), torch.randn(20_000, 256) * 0.3

    def error(dtype):
        weight = torch.ones(256, dtype=dtype)
        optimizer = training(kind([weight], lr=0.01))
        for step, sample in enumerate(noise + minimum):
            weight.grad = (weight - sample).to(dtype)
            optimizer.step()
            if step % 500 == 0:
                optimizer.eval()
                optimizer.train()
        optimizer.eval()
        return (weight.float() - minimum).square().mean().sqrt()

    rounding = (minimum.bfloat16() - minimum).square().mean().sqrt()
    assert error(torch.bfloat16) < 1.25 * math.hypot(error(torch.float32), rounding)


def test_a_skipped_step_does_not_count():
    skipping, plain = (train(training(ScheduleFreeAdamW(weights(), max_grad_norm=1.0)), 2) for _ in range(2))
    params_of(skipping)[0].grad.fill_(math.nan)
    skipping.step()
    assert_identical(snapshot(train(skipping, 2, start=2)), snapshot(train(plain, 2, start=2)))
    assert settings(skipping) == settings(plain)


def test_an_infinite_weight_stays_and_a_later_group_joins_the_mode():
    logits = torch.tensor([0.0, -math.inf])
    optimizer = training(ScheduleFreeAdamW(weights(), weight_decay=0.1))
    optimizer.add_param_group({"params": [logits]})
    train(optimizer, 3).eval()
    assert logits[0].isfinite()
    assert logits[1] == -math.inf


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        (torch.float16, {}, "float16 weights"),
        (torch.float32, {"state_dtype": "int8"}, "too coarse for z"),
        (torch.float32, {"state_dtype": "bfloat16"}, "too coarse for z"),
        (torch.float32, {"ema_decay": 0.9}, "average already"),
        (torch.float32, {"betas": (0, 0.9)}, r"betas\[0\]"),
        (torch.float32, {"variant": "paper"}, "does not support variant"),
    ],
)
def test_what_is_not_sound_raises(dtype, options, message):
    with pytest.raises(ValueError, match=message):
        ScheduleFreeAdamW(weights(dtype=dtype), **options)


def test_it_cannot_step_in_backward():
    with pytest.raises(ValueError, match="whole step"):
        step_in_backward(ScheduleFreeSGD(weights()))
