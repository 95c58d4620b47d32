"""The contract of `torch.optim`, beyond the numbers."""

import copy
import inspect
import pickle

import pytest
import torch
from runs import assert_identical, assert_matches, params_of, set_gradients, snapshot, train, weights
from table import EACH_CLASS, EACH_STOCK_CLASS, STOCK, over
from torch.optim.optimizer import register_optimizer_step_post_hook

import nesterov.torch
from nesterov import schedules
from nesterov.kernels.graph import graph_of
from nesterov.torch import NAG, SGD, Adam, NAdam, RMSprop


@over(EACH_STOCK_CLASS)
def test_signature_and_groups_are_torchs(case):
    def described(kind):
        return [(p.name, p.kind, p.default) for p in inspect.signature(kind).parameters.values()]

    ours, theirs = getattr(nesterov.torch, case.name), getattr(torch.optim, case.name)
    assert described(ours)[: len(described(theirs))] == described(theirs)
    assert issubclass(ours, theirs)
    named = list(torch.nn.Linear(2, 2).named_parameters())
    assert ours(named).defaults == theirs(named).defaults
    assert ours(named).state_dict() == theirs(named).state_dict()


@over(EACH_STOCK_CLASS)
@pytest.mark.parametrize("options", [{"lr": -1}, {"lr": torch.ones(2)}, {"weight_decay": -1}, {"nonsense": 1}], ids=str)
def test_errors_are_torchs(case, options):
    with pytest.raises((ValueError, TypeError)) as theirs:
        case.stock(weights(), **options)
    with pytest.raises(theirs.type):
        case.ours(weights(), **options)


@pytest.mark.parametrize(
    ("kind", "options", "error", "message"),
    [
        (NAdam, {"variant": "tensorflow"}, ValueError, "choose from torch, keras"),
        (NAdam, {"variant": "paper", "momentum_decay": 0.1}, ValueError, "momentum_decay"),
        (NAdam, {"momentum_schedule": 0.9}, TypeError, "function of the step"),
        (NAdam, {"rounding": "up"}, ValueError, "rounding"),
        (NAdam, {"state_dtype": torch.float16}, ValueError, "state_dtype must be"),
        (NAdam, {"state_dtype": 8}, TypeError, "torch.dtype"),
        (NAdam, {"state_dtype": torch.int8, "rounding": "nearest"}, ValueError, "stalls"),
        (NAdam, {"state_dtype": torch.int8, "differentiable": True}, ValueError, "differentiable"),
        (NAdam, {"weight_correction": True}, ValueError, "needs bfloat16 weights"),
        (NAdam, {"max_grad_norm": 0}, ValueError, "must be positive"),
        (NAdam, {"ema_decay": 1.5}, ValueError, "ema_decay"),
        (NAdam, {"fused": True, "foreach": True}, RuntimeError, "foreach"),
        (Adam, {"state_dtype": torch.int8, "amsgrad": True}, ValueError, "too coarse for max_exp_avg_sq"),
        (RMSprop, {"state_dtype": torch.bfloat16, "centered": True}, ValueError, "too coarse"),
        (RMSprop, {"variant": "paper", "momentum": 0.9}, ValueError, "no momentum"),
        (SGD, {"variant": "keras", "momentum": 0.9, "dampening": 0.1}, ValueError, "dampening"),
        (SGD, {"variant": "paper", "momentum": 1.0}, ValueError, "below 1"),
        (SGD, {"state_dtype": torch.bfloat16}, ValueError, "no state"),
        (NAG, {"nesterov": True}, TypeError, "unexpected keyword argument 'nesterov'"),
        (NAG, {"variant": "keras"}, ValueError, "only variant"),
    ],
    ids=str,
)
def test_bad_options_name_their_cause(kind, options, error, message):
    with pytest.raises(error, match=message):
        kind(weights(), **options)


def test_a_bad_group_is_not_added():
    optimizer = NAdam(weights())
    with pytest.raises(ValueError, match="unknown variant"):
        optimizer.add_param_group({"params": weights(), "variant": "?"})
    with pytest.raises(ValueError, match="needs bfloat16 weights"):
        optimizer.add_param_group({"params": weights(), "weight_correction": True})
    assert len(optimizer.param_groups) == 1


def test_capturable_needs_an_accelerator_as_in_torch():
    with pytest.raises(AssertionError, match="capturable"):
        train(NAdam(weights(), capturable=True), 1)


@over(EACH_CLASS)
def test_foreach_and_fused_do_not_change_the_result(case):
    results = [snapshot(train(case.ours(weights(), **how), 3)) for how in ({}, {"foreach": True}, {"fused": True})]
    assert_identical(results[1:], results[:1] * 2)


def test_groups_may_differ_in_variant():
    together = train(
        NAdam([{"params": weights()}, {"params": weights([(2,)]), "variant": "paper"}], variant="keras"), 3
    )
    assert_identical(snapshot(together)[:3], snapshot(train(NAdam(weights(), variant="keras"), 3)))
    assert [group["variant"] for group in together.param_groups] == ["keras", "paper"]


@over(EACH_CLASS)
def test_closure_runs_with_gradients_and_its_loss_is_returned(case):
    optimizer = case.ours(params := weights())

    def closure():
        (loss := params[0].square().sum()).backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure=closure) == weights()[0].square().sum()
    assert not torch.equal(params[0], weights()[0])


def test_hooks_run_once_each_and_in_order():
    class Subclass(NAdam):
        def step(self, closure=None):
            return super().step(closure)

    for optimizer in (NAdam(weights()), Subclass(weights())):
        calls = []
        optimizer.register_step_pre_hook(lambda *_, calls=calls: calls.append("pre"))
        optimizer.register_step_post_hook(lambda *_, calls=calls: calls.append("post"))
        optimizer.register_state_dict_post_hook(lambda *_, calls=calls: calls.append("saved"))
        optimizer.register_load_state_dict_pre_hook(lambda *_, calls=calls: calls.append("loading"))
        optimizer.register_load_state_dict_post_hook(lambda *_, calls=calls: calls.append("loaded"))
        with register_optimizer_step_post_hook(lambda *_, calls=calls: calls.append("global")):
            train(optimizer, 1)
        optimizer.load_state_dict(optimizer.state_dict())
        assert calls == ["pre", "post", "global", "saved", "loading", "loaded"]


def test_the_profiler_sees_the_step():
    with torch.profiler.profile() as profile:
        train(NAdam(weights()), 1)
    assert "Optimizer.step#NAdam.step" in {event.name for event in profile.events()}


@over(EACH_STOCK_CLASS)
@pytest.mark.parametrize("as_tensor", [False, True])
def test_one_cycle_over_two_groups_without_recompiling(case, as_tensor, backend):
    def run(make, device):
        first, *rest = weights(device=device)
        rates = [torch.tensor(0.1, dtype=torch.float64, device=device) if as_tensor else 0.1 for _ in range(2)]
        optimizer = make([{"params": [first], "lr": rates[0]}, {"params": rest, "lr": rates[1]}])
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.02], total_steps=7)
        compiled = []
        for step in range(6):
            train(optimizer, 1, step).param_groups[0]["weight_decay"] = step / 100
            scheduler.step()
            compiled.append(graph_of.cache_info().currsize)
        assert compiled[0] == compiled[-1]
        return optimizer

    ours, theirs = run(case.ours, backend.device), run(case.stock, "cpu")
    torch.testing.assert_close(snapshot(ours), snapshot(theirs), rtol=1e-7, atol=1e-8)


def test_other_shapes_and_values_reuse_a_kernel():
    train(NAdam(weights(), momentum_schedule=schedules.sutskever(0.9, 5)), 1)
    compiled = graph_of.cache_info().currsize
    train(NAdam(weights([(900, 7)]), lr=1, betas=(0.5, 0.6), eps=1, momentum_schedule=schedules.sutskever()), 1)
    assert graph_of.cache_info().currsize == compiled


@over(EACH_CLASS)
@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler_overflows_equal_a_run_without_those_batches(case, fused, unscale_first, backend):
    extra = {"dampening": 0.5} if case.name == "SGD" else {}
    optimizer = case.ours(params := weights(dtype=torch.float32, device=backend.device), fused=fused, **extra)
    clean = case.ours(weights(dtype=torch.float32), **extra)
    scaler = torch.amp.GradScaler(backend.device, init_scale=1024.0)
    for step in range(5):
        set_gradients(params, step, scale=scaler.scale(torch.ones((), device=backend.device)).item())
        if step in (0, 3):
            params[1].grad.fill_(torch.inf)
        else:
            train(clean, 1, step)
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    torch.testing.assert_close(params, params_of(clean), check_device=False)
    assert optimizer.skipped_steps == (2 if fused else 0)


def test_backward_through_a_stale_graph_raises(backend):
    (weight,) = params = weights([(3,)], device=backend.device)
    loss = weight.square().sum()
    train(NAdam(params), 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_gradients_are_left_as_they_were(backend):
    optimizer = NAdam(params := weights(device=backend.device), weight_decay=0.1, maximize=True, max_grad_norm=0.1)
    set_gradients(params, 0)
    before = [param.grad.clone() for param in params]
    optimizer.step()
    assert_identical([param.grad for param in params], before)


@over(EACH_CLASS)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))], ids=["deepcopy", "pickle"])
def test_a_copy_goes_its_own_way(case, clone):
    original = train(case.ours(weights(), momentum_schedule=schedules.sutskever(), max_grad_norm=1.0), 2)
    before, twin = snapshot(original), train(clone(original), 2, start=2)
    assert_identical(snapshot(original), before)
    assert_identical(snapshot(twin), snapshot(train(original, 2, start=2)))


@over(STOCK)
def test_differentiable_steps_have_correct_derivatives(case):
    def two_steps(start, first, second, lr):
        weight = start.clone()
        optimizer = case.ours([weight], lr=lr, differentiable=True)
        for weight.grad in (first, second):
            optimizer.step()
        return weight

    inputs = [*weights([(3,)] * 3), torch.tensor(0.1, dtype=torch.float64, requires_grad=True)]
    assert torch.autograd.gradcheck(two_steps, inputs)
    reference = case.stock([weight := inputs[0].detach().clone()], lr=0.1)
    for weight.grad in inputs[1:3]:
        with torch.no_grad():
            reference.step()
    torch.testing.assert_close(two_steps(*inputs), weight)


@over([*EACH_STOCK_CLASS[:2], EACH_STOCK_CLASS[3]])
def test_under_torch_compile_a_kernel_runs_or_the_plain_path_is_traced_once(case, backend):
    graphs = []
    ours = case.ours(params := weights(device=backend.device))
    torch.compiler.reset()
    step = torch.compile(ours.step, backend=lambda graph, _: graphs.append(graph) or graph)
    counts = []
    for number in range(4):
        set_gradients(params, number)
        step()
        counts.append(len(graphs))
    assert counts[1:] == [backend.path == "plain"] * 3
    assert_matches(ours, train(case.stock(weights()), 4))


def test_the_default_device_does_not_matter():
    set_gradients(params := weights(), 0)
    with torch.device("meta"):
        NAdam(params, max_grad_norm=1.0, ema_decay=0.9).step()
    assert_identical(params, params_of(train(NAdam(weights(), max_grad_norm=1.0), 1)))


def test_other_devices_take_the_plain_path():
    weight = torch.ones(3, device="meta")
    weight.grad = torch.ones_like(weight)
    optimizer = NAdam([weight])
    optimizer.step()
    assert optimizer.paths() == {weight: "plain: no kernel for device meta"}
    assert optimizer.state[weight]["step"] == 1
