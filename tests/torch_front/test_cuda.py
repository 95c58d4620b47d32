"""The branches for CUDA. They run on a simulated device, or with `make test-gpu` on a real one."""

from contextlib import nullcontext

import pytest
import torch
from gpus import RealGpu, simulated
from lamb import lamb
from runs import assert_identical, assert_matches, params_of, set_gradients, snapshot, through_disk, train, weights
from table import EACH_CLASS, MODES, over

from nesterov import schedules
from nesterov.torch import EGD, SGD, Muon, NAdam, from_rule, use_kernels
from nesterov.torch._engine.sharding import Processes

needs_hardware = pytest.mark.skipif("not config.getoption('--gpu')", reason="needs --gpu")
needs_simulation = pytest.mark.skipif("config.getoption('--gpu')", reason="counts on the simulated device")
SHAPES = [(5,), (17, 241)]
EVERYTHING = {"max_grad_norm": 1.0, "ema_decay": 0.9, "momentum_schedule": schedules.sutskever(period=2)}


@pytest.fixture(autouse=True)
def gpu(request):
    with nullcontext(RealGpu()) if request.config.getoption("--gpu") else simulated() as device:
        yield device


@pytest.fixture(params=["gpu", "plain"])
def path(request):
    use_kernels(request.param == "gpu")
    yield request.param
    use_kernels(True)


def on_gpu(shapes=SHAPES):
    return weights(shapes, torch.float32, "cuda")


def fresh_gradients(optimizer):
    for param in params_of(optimizer):
        param.grad = param.detach().sin()


def step_without_waiting(gpu, optimizer, steps=2):
    with gpu.without_waiting():
        for _ in range(steps):
            fresh_gradients(optimizer)
            optimizer.step()
    return optimizer


def paths_of(optimizer):
    return {path.split(":")[0] for path in optimizer.paths().values()}


def test_a_wait_and_mixed_devices_are_noticed(gpu):
    ones = torch.ones(3, device="cuda")
    for wait in (ones.tolist, ones.cpu, lambda: ones.copy_(torch.tensor(2.0)), lambda: torch.tensor(1, device="cuda")):
        with pytest.raises(RuntimeError, match=r"waits|synchroniz"), gpu.without_waiting():
            wait()
    with pytest.raises(RuntimeError, match="same device"):
        ones + torch.ones(3)


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_a_step_never_waits_for_the_device(mode, gpu, path):
    optimizer = train(mode.build(EACH_CLASS[3], on_gpu(), lr=torch.tensor(0.01, device="cuda"), **EVERYTHING), 1)
    assert step_without_waiting(gpu, optimizer).state[params_of(optimizer)[0]]["step"] == 3
    assert paths_of(optimizer) == {path}


@pytest.mark.parametrize("clipping", [{}, {"max_grad_norm": 1.0}], ids=str)
@pytest.mark.parametrize("kind", [NAdam, Muon, from_rule(lamb)], ids=lambda kind: kind.__name__)
def test_rules_of_one_pass_and_of_several_do_not_wait_and_agree_with_the_host(kind, clipping, gpu, path):
    shapes, options = [(8, 6), (8, 6), (5, 9)], {"lr": 0.01, **clipping}
    on_device = step_without_waiting(gpu, train(kind(on_gpu(shapes), **options), 1))
    on_host = step_without_waiting(gpu, train(kind(weights(shapes, torch.float32), **options), 1))
    torch.testing.assert_close(snapshot(on_device), snapshot(on_host), rtol=1e-3, atol=2e-3 if kind is Muon else 1e-5)
    assert paths_of(on_device) == {path}


def test_one_optimizer_clips_over_the_host_and_the_device(path):
    mixed = train(NAdam([*on_gpu()[:1], *weights(SHAPES, torch.float32)[1:]], **EVERYTHING), 2)
    assert_matches(mixed, train(NAdam(weights(SHAPES, torch.float32), **EVERYTHING), 2))


def test_a_users_schedule_is_given_ints(path):
    def run(params):
        return train(NAdam(params, momentum_schedule=lambda t: {1: 0.1}.get(t, [0.9, 0.8, 0.7, 0.6, 0.5][t])), 3)

    assert_matches(run(on_gpu()), run(weights(SHAPES, torch.float32)))
    with pytest.raises(ValueError, match="momentum"):
        train(NAdam(on_gpu(), momentum_schedule=lambda t: 1.0), 1)


def test_a_long_run_of_skipped_steps_is_reported_without_waiting(gpu):
    optimizer = train(SGD(on_gpu([(3,)]), max_grad_norm=1.0), 1)
    params_of(optimizer)[0].grad.fill_(torch.nan)

    def skip():
        for _ in range(50):
            with gpu.without_waiting():
                optimizer.step()
            params_of(optimizer)[0].tolist()

    with pytest.warns(RuntimeWarning, match="were all skipped"):
        skip()


@needs_simulation
@pytest.mark.parametrize("count", [1, 7])
def test_egd_waits_once_between_probes_however_many_parameters_it_has(count, gpu):
    optimizer = EGD(params := on_gpu([(3,)] * count), initial_probes=1)
    for _ in range(2):
        waits = gpu.waits
        optimizer.step(lambda: sum(param.square().sum() for param in params))
    assert gpu.waits - waits == 1


@pytest.mark.parametrize("lazy", [False, True])
def test_sparse_gradients_step_as_on_the_host(lazy):
    def run(device):
        (table,) = weights([(600, 8)], torch.float32, device)
        optimizer = NAdam([table], lazy=True, state_dtype="int8") if lazy else SGD([table], momentum=0.9)
        for ids in ([3, 599, 3], [7, 3]):
            grad = torch.sparse_coo_tensor([ids], torch.ones(len(ids), 8), table.shape, check_invariants=True)
            table.grad = grad.to(device)
            optimizer.step()
        return table.detach().cpu()

    torch.testing.assert_close(run("cuda"), run("cpu"))


@pytest.mark.parametrize("kind", [NAdam, SGD])
def test_a_checkpoint_from_the_host_resumes_on_the_device(kind, path):
    options = {"lr": 0.01, "momentum_schedule": schedules.sutskever(period=2), "ema_decay": 0.9}
    source = train(kind(weights(SHAPES, torch.float32), **options), 2)
    resumed = kind([param.detach().to("cuda") for param in params_of(source)], **options)
    resumed.load_state_dict(through_disk(source.state_dict()))
    assert_matches(train(resumed, 2, start=2), train(source, 2, start=2))


def test_sums_of_offloaded_shards_travel_through_the_device(monkeypatch):
    def as_nccl_with_two_ranks(tensor, **_):
        assert tensor.is_cuda
        tensor.mul_(2)

    monkeypatch.setattr(torch.distributed, "all_reduce", as_nccl_with_two_ranks)
    Processes((None,), "cuda").reduce(sums := torch.tensor([1.0, 3.0]))
    assert sums.is_cpu
    assert sums.tolist() == [2, 6]


def test_saving_leaves_offloaded_state_on_the_host():
    optimizer = train(NAdam(on_gpu(), state_dtype="int8"), 1)
    for held in optimizer.state.values():
        held.update({name: value.cpu() for name, value in held.items() if torch.is_tensor(value)})
    saved = optimizer.state_dict()["state"]
    for held in (*optimizer.state.values(), *saved.values()):
        assert all(value.is_cpu for value in held.values() if torch.is_tensor(value))


@over(EACH_CLASS)
def test_a_replayed_graph_equals_eager_steps_while_lr_is_edited(case, gpu):
    capturable = {} if case.name == "SGD" else {"capturable": True}

    def run(captured):
        lr = torch.tensor(0.01, device="cuda")
        optimizer = case.ours(on_gpu([(5,), (7, 3)]), lr=lr, **EVERYTHING, **capturable)

        def step():
            fresh_gradients(optimizer)
            optimizer.step()

        step()
        replay = gpu.capture(step) if captured else step
        for work in (replay, step, replay):
            lr.mul_(0.7)
            work()
        return snapshot(optimizer)

    assert_identical(run(True), run(False))


def test_muon_can_be_captured(gpu):
    def run(captured):
        optimizer = train(Muon(on_gpu([(8, 6), (8, 6), (5, 9)])), 1)
        work = gpu.capture(optimizer.step) if captured else optimizer.step
        work()
        work()
        return snapshot(optimizer)

    assert_identical(run(True), run(False))


@pytest.mark.parametrize(
    ("options", "warm_up", "message"),
    [
        ({}, 1, "capturable=True"),
        ({"capturable": True}, 0, "before an ordinary one"),
        ({"capturable": True, "momentum_schedule": lambda t: min(0.9, 1 - 1 / t)}, 1, "function of the step"),
    ],
)
def test_what_cannot_be_captured_raises(options, warm_up, message, gpu):
    optimizer = train(NAdam(on_gpu(), **options), warm_up)
    fresh_gradients(optimizer)
    with pytest.raises(RuntimeError, match=message):
        gpu.capture(optimizer.step)


@needs_hardware
def test_the_host_may_run_far_ahead_on_a_side_stream():
    def run(stall):
        optimizer, gradients = train(NAdam(on_gpu()), 1), []
        for step in range(20):
            set_gradients(params_of(optimizer), step)
            gradients.append([param.grad for param in params_of(optimizer)])
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(stall)
            for step, grads in enumerate(gradients):
                for param, grad in zip(params_of(optimizer), grads, strict=True):
                    param.grad = grad
                optimizer.param_groups[0]["lr"] = 0.01 / (1 + step)
                optimizer.step()
        torch.cuda.synchronize()
        return snapshot(optimizer)

    assert_identical(run(10**9), run(0))


@needs_hardware
def test_launches_and_extra_memory_do_not_grow_with_the_model():
    def launches(count):
        optimizer = train(NAdam(on_gpu([(50_000,)] * count)), 2)
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        with torch.profiler.profile() as profile:
            optimizer.step()
            torch.cuda.synchronize()
        assert torch.cuda.max_memory_allocated() <= 1.01 * held
        return sum(event.name in ("prepare", "work") for event in profile.events())

    assert launches(3) == launches(700) > 0


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_each_tensor_is_stepped_on_its_own_device():
    apart = train(NAdam([param.detach().to(f"cuda:{i % 2}") for i, param in enumerate(on_gpu())], **EVERYTHING), 3)
    torch.testing.assert_close(snapshot(apart), snapshot(train(NAdam(on_gpu(), **EVERYTHING), 3)))
