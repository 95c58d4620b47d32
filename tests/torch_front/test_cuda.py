"""What only a real GPU can show: `make test-gpu`."""

import pytest
import torch
from runs import assert_identical, params_of, set_gradients, snapshot, train, weights
from table import EACH_CLASS, MODES, over

from nesterov import schedules
from nesterov.torch import NAdam

pytestmark = pytest.mark.skipif("not config.getoption('--gpu')", reason="needs --gpu")
SHAPES = [(300, 70), (5,), (4097,)]
EVERYTHING = {"max_grad_norm": 1.0, "ema_decay": 0.9, "momentum_schedule": schedules.sutskever(period=2)}


def on_gpu(shapes=SHAPES):
    return weights(shapes, torch.float32, "cuda")


def fresh_gradients(optimizer):
    for param in params_of(optimizer):
        param.grad = param.detach().sin()


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_a_step_never_waits_for_the_device(mode):
    optimizer = train(mode.build(EACH_CLASS[3], on_gpu(), lr=torch.tensor(0.01, device="cuda"), **EVERYTHING), 1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3):
            fresh_gradients(optimizer)
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.state[params_of(optimizer)[0]]["step"] == 4


@over(EACH_CLASS)
def test_a_replayed_graph_equals_eager_steps_while_lr_is_edited(case):
    def run(captured):
        lr = torch.tensor(0.01, device="cuda")
        optimizer = case.ours(on_gpu(), lr=lr, **EVERYTHING, **({} if case.name == "SGD" else {"capturable": True}))

        def step():
            fresh_gradients(optimizer)
            optimizer.step()

        step()
        if captured:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
        for number in range(6):
            lr.mul_(0.7)
            graph.replay() if captured and number != 3 else step()
        return snapshot(optimizer)

    assert_identical(run(True), run(False))


@pytest.mark.parametrize(
    ("options", "warm_up", "message"),
    [
        ({}, 1, "capturable=True"),
        ({"capturable": True}, 0, "before an ordinary one"),
        ({"capturable": True, "momentum_schedule": lambda t: min(0.9, 1 - 1 / t)}, 1, "tensor of steps"),
    ],
)
def test_what_cannot_be_captured_raises(options, warm_up, message):
    optimizer = train(NAdam(on_gpu(), **options), warm_up)
    fresh_gradients(optimizer)
    with pytest.raises(RuntimeError, match=message), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()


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
