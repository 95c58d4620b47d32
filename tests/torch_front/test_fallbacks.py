"""When a private name of torch or the compiler fails, users get the right answer and one warning."""

import importlib
import inspect
import subprocess
import sys
import textwrap
import warnings

import numpy as np
import pytest
import torch
from runs import assert_matches, params_of, train, weights
from table import EACH_STOCK_CLASS, over

import nesterov.numpy
from nesterov import _fallbacks, _torch_compat
from nesterov.kernels.cpu import batch
from nesterov.torch import SGD, NAdam, step_in_backward, use_kernels


@pytest.fixture(autouse=True)
def _nothing_has_failed(monkeypatch):
    monkeypatch.setattr(_fallbacks, "failed", set())
    caches = [value for value in vars(_torch_compat).values() if hasattr(value, "cache_clear")]
    [cached.cache_clear() for cached in caches]
    yield
    [cached.cache_clear() for cached in caches]


def test_this_torch_has_every_private_name():
    with warnings.catch_warnings(action="error"):
        assert _torch_compat.guard([torch.ones(1)]).__name__ == "check"
        assert all(_torch_compat._backward_functions())
        assert _torch_compat.version_reader()(torch.ones(1).neg_()) == 1
        assert not _torch_compat.observation_test()(NAdam(weights()))
        assert not _torch_compat.sparse_parts(torch.ones(2).to_sparse())[1].requires_grad
    assert not any(hasattr(function, "func") for function in _torch_compat.FOREACH.values())
    assert _torch_compat.is_zero_tensor(torch._efficientzerotensor(1))
    for name, module in [
        ("_step_supports_amp_scaling", "torch.amp.grad_scaler"),
        ("_opt_called", "torch.optim.lr_scheduler"),
        ("_fsdp_flattened", "torch.distributed.fsdp._common_utils"),
        ("_is_flat_param", "torch.distributed.fsdp._flat_param"),
    ]:
        assert name in inspect.getsource(importlib.import_module(module))


class AlwaysAgrees:
    def __init__(self, *_, **__):
        self.check = lambda *_: True


@pytest.mark.parametrize("replacement", [None, AlwaysAgrees, lambda: None], ids=["gone", "wrong", "changed"])
def test_without_a_sound_native_guard(replacement, monkeypatch):
    guards = importlib.import_module("torch._C._dynamo.guards")
    monkeypatch.setattr(guards, "TensorGuards", replacement) if replacement else monkeypatch.delattr(
        guards, "TensorGuards"
    )

    def run(kind):
        optimizer = train(kind(params := weights([(4, 4)])), 2)
        params[0].data = params[0].data.t()
        return train(optimizer, 2)

    with pytest.warns(RuntimeWarning, match="TensorGuards") as caught:
        assert_matches(ours := run(NAdam), run(torch.optim.NAdam))
    assert (len(caught), [*ours.paths().values()]) == (1, ["cpu"])


def test_without_a_way_to_the_end_of_backward(monkeypatch):
    monkeypatch.delattr(torch._C, "_current_autograd_node")
    with pytest.warns(RuntimeWarning, match="_current_autograd_node"), step_in_backward(SGD(params := weights(), lr=1)):
        sum(param.sum() for param in params).backward()
    torch.testing.assert_close(params, [param - 1 for param in weights()])


def test_without_operations_on_lists():
    script = """
        import torch, torch._dynamo
        for name in [name for name in dir(torch) if name.startswith("_foreach_")]:
            delattr(torch, name)
        import nesterov.torch

        nesterov.torch.use_kernels(False)
        for name in ("NAdam", "Adamax", "RMSprop"):
            results = []
            for module, options in ((nesterov.torch, {"max_grad_norm": 9}), (torch.optim, {})):
                weight = torch.arange(3.0)
                weight.grad, optimizer = weight - 0.5, getattr(module, name)([weight], lr=0.1, **options)
                results.append([optimizer.step() or weight.clone() for _ in range(3)])
            torch.testing.assert_close(*results)
    """
    result = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("RuntimeWarning")) == (0, 1), result.stderr


@over(EACH_STOCK_CLASS)
def test_without_a_cpu_compiler(case, monkeypatch):
    def forbidden(*_):
        raise OSError("cannot allocate executable memory")

    monkeypatch.setattr(batch, "compiled", forbidden)
    with pytest.warns(RuntimeWarning, match="cpu kernels.*executable memory") as caught:
        ours = train(case.ours(weights()), 3)
    theirs = case.stock(weights())
    arrays = [np.array(param.detach(), order="F") for param in weights()]
    in_numpy = getattr(nesterov.numpy, case.name)(arrays, **case.options)
    for step in range(3):
        in_numpy.step([param.grad.numpy() for param in params_of(train(theirs, 1, step))])
    assert_matches(ours, theirs)
    torch.testing.assert_close([*map(torch.from_numpy, arrays)], params_of(theirs))
    assert len(caught) == 1


def test_numpy_rounds_float16_alike_with_and_without_kernels():
    def run():
        optimizer = nesterov.numpy.Adam(weight := np.ones(500, np.float16), lr=1e-4)
        for _ in range(5):
            optimizer.step(np.ones(500))
        return weight

    expected = run()
    _fallbacks.failed.add("its cpu kernels")
    assert (run() != expected).mean() < 0.02 < (expected != 1).mean()


def test_kernels_can_be_turned_off_and_on_between_steps():
    ours, paths = NAdam(weights()), []
    try:
        for step, enabled in enumerate([True, False, True]):
            use_kernels(enabled)
            paths.append({*train(ours, 1, step).paths().values()})
    finally:
        use_kernels(True)
    assert paths == [{"cpu"}, {"plain: use_kernels(False)"}, {"cpu"}]
    assert_matches(ours, train(torch.optim.NAdam(weights()), 3))
