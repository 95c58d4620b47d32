"""16-bit weights, compact state and weight correction."""

import math

import pytest
import torch
from backends import using
from runs import assert_identical, set_gradients, snapshot, train, weights
from table import CASES, EACH_CLASS, EACH_KIND_OF_STATE, MODES, over

from nesterov.torch import SGD, Adam, AdamW, NAdam, NAdamW, RMSprop

BF16, FP16, FP32, INT8 = torch.bfloat16, torch.float16, torch.float32, torch.int8
each_mode = pytest.mark.parametrize("mode", MODES, ids=str)


def moments(optimizer):
    return optimizer.stock_state_dict()["state"][0]


@each_mode
@over(EACH_KIND_OF_STATE)
def test_every_mode_follows_float32_on_every_back_end(case, mode, backend):
    start = [param.detach().to(BF16).float() for param in weights([(70, 61), (9,)])]
    exact = train(case.ours([tensor.clone() for tensor in start], lr=0.05), 3)
    narrow = train(mode.build(case, [tensor.to(backend.device, copy=True) for tensor in start], lr=0.05), 3)
    backend.check(narrow)
    for ours, theirs, first in zip(snapshot(narrow), snapshot(exact), start, strict=True):
        assert (ours["weight"] - theirs["weight"]).norm() < 0.1 * (theirs["weight"] - first).norm()


@each_mode
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["contiguous", "channels_last"])
def test_back_ends_draw_the_same_random_bits(mode, layout, backend):
    def run(device):
        params = [p.detach().contiguous(memory_format=layout) for p in weights([(20, 25, 3, 7)] * 2, FP32, device)]
        return snapshot(train(mode.build(EACH_CLASS[3], params), 2))[1]

    ours = run(backend.device)
    with using("plain"):
        reference = run("cpu")
    for name, value in ours.items():
        if value.element_size() < 4:  # a last-bit difference in the arithmetic tips a few roundings
            assert (value != reference[name]).float().mean() < 0.02


@over([case for case in CASES if case.takes_int8])
def test_every_rule_takes_8_bit_state(case):
    start = weights([(5000,)], FP32)[0].detach()
    exact, compact = (train(case.ours([start.clone()], lr=0.01, state_dtype=dtype), 12) for dtype in (None, INT8))
    exact, compact = snapshot(exact)[0]["weight"], snapshot(compact)[0]["weight"]
    assert (compact - exact).norm() < 0.1 * (exact - start).norm()


def hold_gradient(optimizer, value, steps):
    (param,) = optimizer.param_groups[0]["params"]
    param.grad = torch.full_like(param, value)
    for _ in range(steps):
        optimizer.step()
    return optimizer.state[param]


@pytest.mark.parametrize(
    ("dtype", "options", "expected"),
    [
        (BF16, {}, 0.905),
        (FP16, {}, 0.905),
        (BF16, {"rounding": "nearest"}, 1),
        (BF16, {"weight_correction": True}, 0.905),
    ],
)
def test_small_decay_is_not_rounded_away(dtype, options, expected):
    weight = torch.ones(10_000, dtype=dtype)
    hold_gradient(AdamW([weight], lr=1e-3, weight_decay=0.1, **options), 0, 1000)
    assert weight.float().mean() == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize(("rounding", "expected"), [("stochastic", 0.368), ("nearest", 1)])
def test_a_bfloat16_second_moment_decays(rounding, expected):
    optimizer = Adam([torch.ones(10_000, dtype=BF16)], rounding=rounding)
    hold_gradient(optimizer, 0, 1)["exp_avg_sq"].fill_(1)
    assert hold_gradient(optimizer, 0, 1000)["exp_avg_sq"].float().mean() == pytest.approx(expected, abs=0.003)


def test_float16_subnormals_round_without_bias():
    weight = torch.zeros(20_000, dtype=FP16)
    hold_gradient(SGD([weight], lr=1e-8), -1, 100)
    assert weight.double().mean() == pytest.approx(1e-6, rel=0.02)


@over(EACH_CLASS[1:])
def test_float16_weights_survive_extreme_gradients(case, backend):
    def run(dtype, device):
        weight = torch.ones(3, dtype=dtype, device=device)
        weight.grad = torch.tensor([0, 1e-4, 1e4], dtype=dtype, device=device)
        optimizer = case.ours([weight], lr=0.01, weight_decay=0)
        for _ in range(3):
            optimizer.step()
        return weight.float().cpu()

    narrow = run(FP16, backend.device)
    assert narrow[0] == 1
    torch.testing.assert_close(narrow, run(FP32, "cpu"), atol=2e-3, rtol=0)


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_a_constant_gradient_gives_centered_rmsprop_no_nan(dtype):
    weight = torch.zeros(1000, dtype=dtype)
    weight.grad = torch.rand_like(weight)
    optimizer = RMSprop([weight], centered=True, alpha=0.9)
    for _ in range(300):
        optimizer.step()
    assert weight.isfinite().all()


@each_mode
@over([EACH_CLASS[0], EACH_CLASS[3], EACH_CLASS[6]])
def test_a_nan_gradient_stays_visible(case, mode, backend):
    optimizer = mode.build(case, [torch.ones(5000, device=backend.device)])
    (weight,) = optimizer.param_groups[0]["params"]
    weight.grad = torch.ones_like(weight)
    bits = weight.grad.view(torch.int32 if weight.dtype == FP32 else torch.int16)
    bits[0], bits[200] = -1, torch.iinfo(bits.dtype).max  # the NaNs that a carry turns into numbers
    optimizer.step()
    assert weight.isnan().nonzero().flatten().tolist() == [0, 200]


@each_mode
def test_replicas_agree_at_any_seed_and_thread_count(mode):
    def run(threads):
        torch.manual_seed(threads)
        stream = torch.get_rng_state()
        torch.set_num_threads(threads)
        optimizer = train(mode.build(EACH_CLASS[3], weights([(70_001,), (300,), (40_000,)]), max_grad_norm=1.0), 3)
        assert torch.equal(stream, torch.get_rng_state())
        return snapshot(optimizer)

    before = torch.get_num_threads()
    try:
        assert_identical([run(2), run(5)], [run(1)] * 2)
    finally:
        torch.set_num_threads(before)


def test_8_bit_second_moments_follow_a_tenfold_drop_without_bias():
    sizes = torch.logspace(-2, 0, 128).repeat(64)
    optimizers = [Adam([torch.zeros(8192)], state_dtype=dtype) for dtype in (None, INT8)]
    for step in range(6000):
        gradient = torch.randn(8192) * sizes * (1 if step < 1000 else 0.1)
        for optimizer in optimizers:
            optimizer.param_groups[0]["params"][0].grad = gradient
            optimizer.step()
        if step % 1000 == 999:
            exact, compact = (moments(optimizer)["exp_avg_sq"] for optimizer in optimizers)
            assert (compact / exact).mean() == pytest.approx(1, abs=0.015)
            assert (compact / exact).sqrt().mean() == pytest.approx(1, abs=0.02)


def test_8_bit_denominators_never_vanish_beside_an_outlier():
    weight = torch.zeros(8192)
    optimizer = Adam([weight], lr=1.0, eps=1e-30, state_dtype=INT8)
    weight.grad = torch.logspace(-9, 3, 128).repeat(64)
    optimizer.step()
    assert (moments(optimizer)["exp_avg_sq"] > 0).all()
    weight.zero_()
    hold_gradient(optimizer, 0, 1)
    assert weight.abs().max() < 1.5


@pytest.mark.parametrize(
    ("dtype", "options", "expected"),
    [
        (BF16, {}, 8),
        (BF16, {"state_dtype": FP32}, 12),
        (FP32, {"state_dtype": BF16}, 12),
        (FP32, {"state_dtype": INT8}, 10.0625),
        (BF16, {"state_dtype": INT8, "weight_correction": True}, 7.0625),
    ],
)
def test_bytes_per_weight(dtype, options, expected):
    (weight,) = params = weights([(2**16,)], dtype)
    held = snapshot(train(NAdamW(params, **options), 1))[0].values()
    assert (weight.grad.nbytes + sum(tensor.nbytes for tensor in held if tensor.dim())) / 2**16 == expected


@pytest.mark.parametrize("state_dtype", [BF16, INT8], ids=str)
def test_complex_weights_take_compact_state(state_dtype, backend):
    compact = train(NAdam(weights([(5000,)], torch.complex64, backend.device), state_dtype=state_dtype), 3)
    exact = train(NAdam(weights([(5000,)], torch.complex64)), 3)
    torch.testing.assert_close(snapshot(compact)[0]["weight"], snapshot(exact)[0]["weight"], atol=1e-3, rtol=0)
    assert moments(compact)["exp_avg"].dtype == torch.complex64
    backend.check(compact)


def corrected_model():
    model = torch.nn.Sequential(torch.nn.Linear(80, 70), torch.nn.BatchNorm1d(70))
    exact = model.state_dict()
    optimizer = NAdam(model.bfloat16().parameters(), lr=1e-5, weight_correction=True, ema_decay=0.5)
    optimizer.load_float32_weights(model, exact)
    return model, optimizer, exact


def test_corrected_weights_keep_16_bits_from_float32_and_back():
    model, optimizer, exact = corrected_model()
    torch.testing.assert_close(optimizer.float32_weights(model), exact, rtol=2**-16, atol=0)
    torch.testing.assert_close(model[0].weight.float(), exact["0.weight"], rtol=2**-8, atol=0)
    reference = NAdam([weight := exact["0.weight"].clone()], lr=1e-5)
    for step in range(20):
        train(optimizer, 1, step)
        weight.grad = model[0].weight.grad.float()
        reference.step()
    moved = (weight - exact["0.weight"]).norm()
    assert (optimizer.float32_weights(model)["0.weight"] - weight).norm() < 0.15 * moved
    assert (model[0].weight - weight).norm() > moved


def test_mismatched_float32_weights_change_nothing():
    model, optimizer, exact = corrected_model()
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"1.bias is \[70\] in the model"):
        optimizer.load_float32_weights(model, {**exact, "0.weight": exact["0.weight"] + 1, "1.bias": torch.ones(3)})
    assert_identical(snapshot(optimizer), before)


def test_pruning_a_corrected_weight_leaves_it_zero():
    model, optimizer, _ = corrected_model()
    model[0].weight.data.zero_()
    set_gradients(model.parameters(), 0, scale=0)
    optimizer.step()
    assert math.isclose(model[0].weight.abs().max().item(), 0)
