"""AdEMAMix, the look-ahead, cautious decay and Muon's refinements, beyond what the shared table checks."""

import copy
import math

import pytest
import pytorch_optimizer
import torch
from lamb import lamb
from runs import assert_identical, params_of, set_gradients, snapshot, through_disk, train, weights
from torch import nn
from torch.testing import assert_close

from nesterov.torch import EGD, NAG, SGD, Adam, AdamW, AdEMAMix, Muon, from_rule

MATRICES = [(6, 9), (6, 9), (9, 4)]


def test_ademamix_matches_pytorch_optimizer():
    ours = AdEMAMix(weights(), lr=0.01, weight_decay=0.1, beta3_warmup=20, alpha_warmup=20)
    theirs = pytorch_optimizer.AdEMAMix(weights(), lr=0.01, weight_decay=0.1, weight_decouple=True, t_alpha_beta3=20)
    assert_close(params_of(train(ours, 30)), params_of(train(theirs, 30)), rtol=1e-10, atol=0)


@pytest.mark.parametrize("state_dtype", ["int8", "bfloat16"])
def test_narrow_state_does_not_bias_the_slow_mean(state_dtype):
    """It rises for 2,000 steps and falls for as many, each time by far less than one step of its format."""
    weight, means = torch.zeros(8192), torch.logspace(-2, 0, 128).repeat(64)
    optimizer, exact = AdEMAMix([weight], lr=0.0, state_dtype=state_dtype), 0
    for level in (1, 0):
        weight.grad, exact = level * means, exact * 0.9999**2000 + level * (1 - 0.9999**2000)
        for _ in range(2000):
            optimizer.step()
        relative = optimizer.stock_state_dict()["state"][0]["exp_avg_slow"] / (exact * means)
        assert relative.mean() == pytest.approx(1, abs=0.01)


def test_the_slow_mean_is_never_rounded_to_nearest():
    optimizer = train(AdEMAMix(weights(dtype=torch.bfloat16), rounding="nearest"), 1)
    assert {held["exp_avg_slow"].dtype for held in optimizer.state.values()} == {torch.float32}
    with pytest.raises(ValueError, match="too coarse for exp_avg_slow"):
        AdEMAMix(weights(), state_dtype="bfloat16", rounding="nearest")


@pytest.mark.parametrize("kind", [Muon, from_rule(lamb)], ids=lambda kind: kind.__name__)
def test_the_look_ahead_around_a_rule_of_several_passes_is_the_papers(kind, backend):
    """The paper keeps x, and moves the weights to x + β·m before each gradient."""
    ours = kind(weights(MATRICES, device=backend.device), look_ahead=0.5, look_ahead_decay=0.8)
    inner = kind(weights(MATRICES, device=backend.device))
    xs, means = copy.deepcopy(params_of(inner)), [0] * len(MATRICES)
    for step, (rate, amount) in enumerate([(0.1, 0.5), (0.2, 0.5), (0.1, 0.5), (0.1, 0.0), (0.05, 0.6)]):
        ours.param_groups[0].update(lr=rate, look_ahead=amount)
        inner.param_groups[0]["lr"] = rate
        train(ours, 1, step), train(inner, 1, step)
        for place, param in enumerate(params_of(inner)):
            means[place] = 0.8 * means[place] + 0.2 * (param.detach() - xs[place].detach())
            xs[place] = param.detach().clone()
            param.data += amount * rate / (0.2 if step else 0.1) * means[place]
    assert_close(params_of(ours), params_of(inner), rtol=0, atol=1e-5)


def test_the_look_ahead_starts_from_torchs_checkpoint_and_is_left_out_of_the_way_back():
    stock = train(torch.optim.AdamW(weights()), 3)
    ours = AdamW(copy.deepcopy(params_of(stock)), look_ahead=0.5, cautious_decay=True)
    ours.load_state_dict(stock.state_dict())
    assert train(ours, 1).state[params_of(ours)[0]]["mean_move"].all()
    back, expected = ours.stock_state_dict(), stock.state_dict()
    assert back["state"][0].keys() == expected["state"][0].keys()
    assert back["param_groups"] == expected["param_groups"]


def test_muons_cautious_decay_spares_weights_that_the_step_enlarges(backend):
    start = weights(MATRICES, device=backend.device)
    cautious, none = (
        params_of(train(Muon(copy.deepcopy(start), lr=0.1, **options), 1))
        for options in ({"weight_decay": 0.5, "cautious_decay": True}, {"weight_decay": 0})
    )
    assert_close(cautious, [new - 0.05 * old * ((old - new) * old >= 0) for old, new in zip(start, none, strict=True)])


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (Adam, {"cautious_decay": True}, "needs decoupled"),
        (SGD, {"cautious_decay": True}, "needs decoupled"),
        (NAG, {"cautious_decay": True}, "does not support cautious_decay"),
        (EGD, {"cautious_decay": True}, "does not support cautious_decay"),
        (AdamW, {"look_ahead": -0.1}, "look_ahead must lie"),
        (AdamW, {"look_ahead": 0.5, "look_ahead_decay": 1.5}, "look_ahead_decay must lie"),
        (AdamW, {"look_ahead_decay": 0.9}, "no effect without look_ahead"),
        (AdEMAMix, {"betas": (0.9, 0.999, 1.0)}, r"betas\[2\]"),
        (Muon, {"ns_method": "quick", "ns_steps": 3}, "its own steps"),
        (Muon, {"ns_method": "fast"}, "'classic' or 'quick'"),
    ],
)
def test_what_would_have_no_meaning_raises(kind, options, message):
    with pytest.raises(ValueError, match=message):
        kind(weights(MATRICES), **options)


def test_a_model_takes_the_quick_method_unless_the_classic_one_is_asked_for():
    def stepped(params, **options):
        return snapshot(train(Muon(params, adjust_lr_fn="original", **options), 1))

    model = nn.Sequential(nn.Linear(6, 6, bias=False), nn.Linear(6, 6, bias=False))
    for options, method in [({}, "quick"), ({"ns_method": "classic"}, "classic"), ({"ns_steps": 3}, "classic")]:
        expected = stepped(copy.deepcopy(model).parameters(), **options | {"ns_method": method})
        assert_identical(stepped(copy.deepcopy(model), **options), expected)


def test_normalised_rows_match_pytorch_optimizer(backend):
    """It orthogonalises in bfloat16, so the two agree only to a few percent of the way that they went."""
    shapes = [(40, 8), (40, 8), (24, 3)]
    start = weights(shapes, torch.float32)
    options = {"lr": 0.02, "weight_decay": 0}
    ours, plain = (
        Muon(weights(shapes, torch.float32, backend.device), **options, normalize_rows=on) for on in (True, False)
    )
    theirs = pytorch_optimizer.NorMuon([{"params": copy.deepcopy(start), "use_muon": True}], lr=0.02)
    for optimizer in (ours, plain, theirs):
        train(optimizer, 4)
    for first, one, without, other in zip(start, *map(params_of, (ours, plain, theirs)), strict=True):
        assert (one.cpu() - other).norm() < 0.04 * (other - first).norm() < (without.cpu() - other).norm()


def test_rows_are_those_of_the_route_in_any_layout_and_survive_skips_and_checkpoints(backend):
    def build(layout):
        torch.manual_seed(0)
        model = nn.ModuleDict(
            {"filters": nn.Conv2d(2, 12, 2, bias=False), "other": nn.ParameterList([torch.randn(2, 7, 3)])}
        )
        model.to(backend.device).filters.to(memory_format=layout)
        return model, Muon(model, lr=0.1, normalize_rows=True, max_grad_norm=1e3)

    (_, unbroken), (model, optimizer) = build(torch.contiguous_format), build(torch.channels_last)
    train(optimizer, 2)
    set_gradients(params_of(optimizer), 0, scale=math.nan)
    optimizer.step()
    (resumed := Muon(model)).load_state_dict(through_disk(optimizer.state_dict()))
    assert_close(snapshot(train(resumed, 1, start=2)), snapshot(train(unbroken, 3)), rtol=1e-3, atol=1e-4)
    assert [held["row_avg_sq"].shape for held in resumed.state.values()] == [(12,), (2, 7)]

    resumed.state[params_of(resumed)[1]]["row_avg_sq"] = torch.zeros(3)
    before = snapshot(resumed)
    with pytest.raises(ValueError, match="needs a row_avg_sq"):
        train(resumed, 1)
    assert_identical(snapshot(resumed), before)
