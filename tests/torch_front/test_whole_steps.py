"""A step happens whole or not at all, and nothing that is left over from an earlier one counts."""

import copy
import itertools
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from backends import using
from lamb import lamb
from runs import assert_identical, assert_matches, params_of, set_gradients, snapshot, through_disk, train, weights
from table import EACH_CLASS, MODES, over
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nesterov.numpy
from nesterov.torch import EGD, NAG, SGD, Adam, Muon, NAdam, from_rule, step_in_backward


def raise_directly():
    raise KeyboardInterrupt


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def is_interrupted(action, entry, interrupt):
    """Interrupt the action as it enters the given one of this library's functions, if it enters that many."""
    entered = itertools.count()

    def trace(frame, event, _):
        if "nesterov" in frame.f_globals.get("__name__", "") and next(entered) == entry:
            interrupt()

    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return next(entered) > entry  # Python drops an exception that lands in a generator as it is closed


def fresh(optimizer):
    return optimizer


def with_new_data(optimizer):
    param = params_of(train(optimizer, 2))[0]
    optimizer.retired = param.data
    param.data = param.data.clone()
    return optimizer


def with_other_state_dtype(optimizer):
    train(optimizer, 2).param_groups[0]["state_dtype"] = torch.int8
    return optimizer


def mixed():
    return [*weights([(64, 64)], torch.float32), *weights([(3, 2)], torch.float64)]


SCENES = {
    "new data": (lambda: with_new_data(NAdam(mixed(), max_grad_norm=1.0, ema_decay=0.5)), "cpu", raise_directly),
    "conversion": (lambda: with_other_state_dtype(Adam(mixed())), "cpu", raise_directly),
    "first 8-bit step": (lambda: Adam(mixed(), state_dtype=torch.int8), "cpu", raise_directly),
    "first dampened step": (lambda: SGD(mixed(), momentum=0.9, dampening=0.5), "cpu", raise_directly),
    "reductions": (lambda: train(from_rule(lamb)(mixed()), 1), "cpu", raise_directly),
    # These write from Python, and put the signal off instead.
    "plain": (lambda: train(NAdam(mixed(), ema_decay=0.5), 1), "plain", press_ctrl_c),
    "Muon": (lambda: train(Muon(mixed()), 1), "cpu", press_ctrl_c),
}


@pytest.mark.parametrize("scene", SCENES)
def test_an_interrupted_step_is_whole_or_absent_and_training_goes_on(scene):
    build, path, interrupt = SCENES[scene]
    with using(path):
        untouched = params_of(build())
        stepped, later = params_of(train(build(), 1, start=5)), snapshot(train(build(), 2, start=5))
        for entry in itertools.count():
            set_gradients(params_of(optimizer := build()), 5)
            retired = getattr(optimizer, "retired", torch.zeros(1))
            before = retired.clone()
            if not is_interrupted(optimizer.step, entry, interrupt):
                break
            is_absent = all(map(torch.equal, params_of(optimizer), untouched))
            assert is_absent or all(map(torch.equal, params_of(optimizer), stepped)), entry
            assert_identical(snapshot(train(optimizer, 1 + is_absent, start=6 - is_absent)), later)
            assert torch.equal(retired, before)
    assert entry > 30


def test_an_interrupted_load_is_whole_or_absent():
    saved = train(Adam(weights(), lr=0.5), 3)
    outcomes = [(0.5, 3), (0.001, 1)]
    for entry in itertools.count():
        optimizer = train(Adam(params := weights()), 1)
        if not is_interrupted(lambda o=optimizer: o.load_state_dict(saved.state_dict()), entry, raise_directly):
            break
        assert all((optimizer.param_groups[0]["lr"], optimizer.state[p]["step"]) in outcomes for p in params)
    assert entry > 30


def test_an_interrupted_numpy_step_is_whole_or_absent():
    for entry in itertools.count():
        arrays = [np.zeros(3), np.zeros(3, np.float32), np.zeros(600_000)[::2]]
        optimizer = nesterov.numpy.SGD(arrays, lr=1.0, momentum=0.5)
        if not is_interrupted(lambda o=optimizer: o.step([np.ones_like(a) for a in o.params]), entry, press_ctrl_c):
            break
        counts = [value for name, value in optimizer.state_dict().items() if name.endswith("step")]
        assert len({*(-value for array in arrays for value in (array[0], array[-1])), *map(float, counts)}) == 1
    assert entry > 10


@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_step_that_is_refused_halfway_leaves_nothing_behind(steps_before, backend):
    def build():
        first, second, third = weights(device=backend.device)
        groups = [{"params": [first, second], "dampening": 0.5}, {"params": [third], "momentum_schedule": schedule}]
        return train(SGD(groups, lr=0.1, momentum=0.9), steps_before)

    momenta = [0.5]
    schedule = lambda t: momenta[0]  # noqa: E731
    optimizer, momenta[0] = build(), 1.0
    retired = params_of(optimizer)[0].data
    before, params_of(optimizer)[0].data = retired.clone(), retired.clone()
    with pytest.raises(ValueError, match="must lie in"):
        train(optimizer, 1, start=9)
    momenta[0] = 0.5
    assert_identical(snapshot(train(optimizer, 2, start=3)), snapshot(train(build(), 2, start=3)))
    assert torch.equal(retired, before)


def test_a_gradient_that_is_another_weight_gives_torchs_result():
    def run(kind):
        optimizer = train(kind(params := weights([(50_000,)] * 2), lr=0.5), 1)
        params[1].grad = params[0].data
        optimizer.step()
        return params

    assert_close(run(SGD), run(torch.optim.SGD))


def test_threads_may_step_one_optimizer():
    weight = torch.zeros(100_000)
    weight.grad, optimizer = torch.ones_like(weight), SGD([weight], lr=1.0)
    with ThreadPoolExecutor(3) as pool:
        [*pool.map(lambda _: optimizer.step(), range(60))]
    assert (weight == -60).all()


def resume(optimizer):
    optimizer.load_state_dict(through_disk(optimizer.state_dict()))


def change_layout(optimizer):
    for param in params_of(optimizer):
        param.data = param.data.t().contiguous().t()


@pytest.mark.parametrize("change", [fresh, resume, change_layout])
@pytest.mark.parametrize("options", [{}, {"state_dtype": torch.int8, "ema_decay": 0.5, "max_grad_norm": 1.0}], ids=str)
@pytest.mark.parametrize("kind", [NAdam, Muon])
def test_inference_mode_leaves_nothing_that_a_later_step_cannot_write(kind, options, change, backend):
    def run(mode):
        optimizer = train(
            kind(params := weights([(70, 60)], torch.float32, backend.device), **options), change != fresh
        )
        change(optimizer)
        set_gradients(params, 1)
        with mode:
            if change == resume:
                resume(optimizer)
            optimizer.step()
        return snapshot(train(optimizer, 1, start=2))

    assert_identical(run(torch.inference_mode()), run(torch.no_grad()))


def test_a_corrected_and_averaged_model_may_turn_double_while_a_parameter_idles(backend):
    model = torch.nn.Linear(3, 2).to(backend.device, torch.bfloat16)
    optimizer = train(NAdam(model.parameters(), weight_correction=True, ema_decay=0.5), 2)
    model.double().bias.grad = None
    before = optimizer.state[model.bias]["ema"].double()
    optimizer.step()
    assert_close(optimizer.state[model.bias]["ema"], before.lerp(model.bias, 4 / 7))


@pytest.mark.parametrize("same_optimizer", [False, True])
def test_a_second_step_in_backward_takes_over(same_optimizer):
    weight = torch.zeros(1, requires_grad=True)
    step_in_backward(first := SGD([weight], lr=1.0))
    second = first if same_optimizer else SGD([weight])
    second.param_groups[0]["lr"] = 0.25
    with step_in_backward(second):
        weight.sum().backward()
    weight.sum().backward()
    assert (weight.item(), weight.grad.item()) == (-0.25, 1)


def test_stepping_in_backward_follows_reordered_groups():
    first, second = (torch.zeros(1, requires_grad=True) for _ in range(2))
    with step_in_backward(optimizer := SGD([{"params": [first], "lr": 1.0}, {"params": [second], "lr": 4.0}])):
        (first + second).backward()
        optimizer.param_groups.reverse()
        (first + second).backward()
        optimizer.add_param_group({"params": weights()})
        with pytest.raises(RuntimeError, match="added after step_in_backward"):
            (first + second).backward()
    assert (first.item(), second.item()) == (-2, -8)


def test_gradients_accumulate_while_stepping_in_backward_is_paused():
    early, late = NAdam(weights()), torch.optim.NAdam(weights())
    with step_in_backward(early) as hooks:
        for optimizer in (early, late) * 2:
            with hooks.paused():
                sum(param.sin().sum() for param in params_of(optimizer)).backward()
            params_of(optimizer)[0].cos().sum().backward()
            late.step()
            late.zero_grad()
    assert_matches(early, late)


def test_stepping_in_backward_holds_few_gradients_at_once():
    model, held = torch.nn.Sequential(*[torch.nn.Linear(256, 256) for _ in range(40)]), []
    with step_in_backward(SGD(model.parameters())):
        model[0].weight.register_hook(
            lambda _: held.append(sum(p.nbytes for p in model.parameters() if p.grad is not None))
        )
        model(torch.ones(256)).sum().backward()
    assert held[0] < 2**21
    assert all(param.grad is None for param in model.parameters())


def checkpointed_twice(width, hooked):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(width, width), torch.ones(width, requires_grad=True)
    optimizer = Adam(layer.parameters(), lr=0.1)
    with step_in_backward(optimizer) if hooked else nullcontext():
        for _ in range(2):
            checkpoint(layer, checkpoint(layer, x, use_reentrant=True), use_reentrant=True).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    return snapshot(optimizer)


def test_a_shared_layer_under_reentrant_checkpointing_steps_once_or_raises():
    assert_identical(checkpointed_twice(3, hooked=True), checkpointed_twice(3, hooked=False))
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        checkpointed_twice(800, hooked=True)


def test_a_backward_pass_that_fails_leaves_nothing_waiting():
    first, second = (torch.ones(1, requires_grad=True) for _ in range(2))
    with step_in_backward(optimizer := SGD([first, second], lr=1.0)):
        (hidden := 2 * first).register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            (hidden * second).backward()
        optimizer.zero_grad()
        (first + second).backward()
    assert (first.item(), second.item()) == (0, 0)


def test_grad_scaler_is_refused_beside_stepping_in_backward():
    scaler, weight = torch.amp.GradScaler("cpu"), torch.ones(1, requires_grad=True)
    with step_in_backward(optimizer := SGD([weight], fused=True)):
        scaler.scale(weight).backward()
        with pytest.raises(RuntimeError, match="GradScaler cannot"):
            scaler.step(optimizer)


@over(EACH_CLASS)
def test_a_shared_count_and_shared_moments_are_updated_where_they_lie(case, backend):
    """As A3C's workers do. Two optimizers stand in for the processes."""
    (weight,) = weights([(4,)], torch.float32)
    alone = train(case.ours([weight.detach().clone()], momentum_schedule=lambda t: 0.5), 6)
    shared = {name: torch.zeros(value.shape or 1).share_memory_() for name, value in snapshot(alone)[0].items()}
    shared["weight"].copy_(weight.detach())
    shared.get("mu_product", torch.zeros(1)).fill_(1)
    workers = [case.ours([shared["weight"]], momentum_schedule=lambda t: 0.5) for _ in range(2)]
    for worker in workers:
        worker.state[shared["weight"]].update({name: value for name, value in shared.items() if name != "weight"})
    for step in range(6):
        train(workers[step % 2], 1, step)
    assert_close(
        {name: value.squeeze(0).float() for name, value in shared.items()}, snapshot(alone)[0], check_dtype=False
    )


def test_shared_moments_are_not_quietly_unshared():
    optimizer = train(Adam(params := weights()), 1)
    optimizer.state[params[0]]["exp_avg"].share_memory_()
    optimizer.param_groups[0]["state_dtype"] = torch.bfloat16
    with pytest.raises(RuntimeError, match="shared memory"):
        optimizer.step()


def grow(state):
    return {name: torch.cat([state[name], torch.zeros(4, 3)]) for name in ("exp_avg", "exp_avg_sq")}


EDITS = {
    "rows of float zeros": (grow, None),
    "permuted": (lambda state: {"exp_avg": state["exp_avg"].flip(0)}, None),
    "scaled": (lambda state: {"exp_avg": state["exp_avg"] * 0.5}, None),
    "filled in place": (lambda state: {"exp_avg_sq": state["exp_avg_sq"].fill_(1)}, None),
    "reset to floats": (lambda state: {"exp_avg": torch.zeros(2000, 3)}, lambda m: 0 * m),
    "zeroed in place": (lambda state: {"exp_avg": state["exp_avg"].zero_()}, lambda m: 0 * m),
    "masked": (lambda state: {"exp_avg": state["exp_avg"].triu()}, torch.triu),
    "offloaded": (lambda state: {k: v.clone() for k, v in state.items() if torch.is_tensor(v)}, lambda m: m),
    "floats": (lambda state: {"exp_avg": torch.ones(2000, 3), "exp_avg_scale": None}, torch.ones_like),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_of_8_bit_state_is_honoured_or_refused(edit, backend):
    (weight,) = params = weights([(2000, 3)], torch.float32, backend.device)
    optimizer, (changed, expected) = train(Adam(params, state_dtype=torch.int8), 2), EDITS[edit]
    mean = optimizer.stock_state_dict()["state"][0]["exp_avg"]
    optimizer.state[weight].update(changed(optimizer.state[weight]))
    if changed is grow:
        weight.data = torch.cat([weight.data, weight.data[:4]])
    weight.grad, before = torch.zeros_like(weight), weight.detach().clone()
    if expected is None:
        with pytest.raises(RuntimeError, match=r"8-bit exp_avg.*stock_state_dict"):
            optimizer.step()
        assert torch.equal(weight, before)
    else:
        optimizer.step()
        assert_close(optimizer.stock_state_dict()["state"][0]["exp_avg"], 0.9 * expected(mean), rtol=0.15, atol=1e-4)


def test_8_bit_state_grows_by_way_of_a_stock_state_dict():
    (weight,) = params = weights([(2000, 3)], torch.float32)
    optimizer = train(Adam(params, state_dtype=torch.int8), 2)
    saved = optimizer.stock_state_dict()
    saved["state"][0].update(grow(saved["state"][0]))
    weight.data = torch.cat([weight.data, weight.data[:4]])
    optimizer.load_state_dict(saved)
    assert_close(optimizer.stock_state_dict()["state"], saved["state"], rtol=0.07, atol=1e-5)
    assert train(optimizer, 2).state[weight]["exp_avg"].dtype == torch.int8
    assert weight.isfinite().all()


@pytest.mark.parametrize("mode", MODES[-2:], ids=str)
def test_a_momentum_that_is_switched_off_and_on_keeps_its_values(mode):
    optimizer = train(mode.build(EACH_CLASS[5], weights([(70, 60)]), momentum=0.5), 2)
    before = optimizer.stock_state_dict()["state"][0]["momentum_buffer"]
    optimizer.param_groups[0].update(momentum=0, state_dtype=None)
    train(optimizer, 1).param_groups[0].update(momentum=0.5)
    assert_close(optimizer.stock_state_dict()["state"][0]["momentum_buffer"], before, rtol=0.01, atol=0)


@pytest.mark.parametrize("kind", [NAG, EGD])
def test_distributed_checkpoint_helpers_can_start_optimizers_that_need_a_closure(kind):
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def fit(model, optimizer):
        def closure():
            optimizer.zero_grad()
            loss = model(torch.ones(3)).pow(4).sum()
            return loss if kind is EGD else loss.backward()

        optimizer.step(closure)
        return optimizer

    model = torch.nn.Linear(3, 2)
    twin, optimizer = copy.deepcopy(model), fit(model, kind(model.parameters(), lr=0.1))
    template = get_state_dict(twin, resumed := kind(twin.parameters()))[1]
    weights_saved, saved = get_state_dict(model, optimizer)
    assert template["state"]["bias"].keys() == saved["state"]["bias"].keys()
    set_state_dict(twin, resumed, model_state_dict=weights_saved, optim_state_dict=saved)
    assert_identical(snapshot(fit(twin, resumed)), snapshot(fit(model, optimizer)))
