"""`state_dtype`, against the torch front end's."""

import pickle

import numpy as np
import pytest
import torch
from table import EACH_KIND_OF_STATE, over

import nesterov.numpy
from nesterov import _fallbacks
from nesterov.numpy import NAG, NAdam, from_rule
from nesterov.rules import Moment, rule

RANDOM = np.random.default_rng(0)
WEIGHT, GRADS = RANDOM.normal(size=(67, 65)).astype("float32"), RANDOM.normal(size=(6, 67, 65)).astype("float32")
NARROW = pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])


def run(optimizer, grads=GRADS):
    for grad in grads:
        optimizer.step(grad)
    return optimizer.params


@over(EACH_KIND_OF_STATE)
@NARROW
@pytest.mark.parametrize("has_kernel", [True, False])
def test_it_steps_as_torch_does(case, state_dtype, has_kernel, monkeypatch):
    theirs = case.ours([weight := torch.tensor(WEIGHT)], state_dtype=state_dtype)
    for weight.grad in torch.tensor(GRADS):
        theirs.step()
    if not has_kernel:
        monkeypatch.setattr(_fallbacks, "failed", {"its cpu kernels"})
    ours = run(getattr(nesterov.numpy, case.name)(WEIGHT.copy(), state_dtype=state_dtype, **case.options))
    assert np.isclose(ours, weight.numpy(), rtol=0, atol=1e-6).mean() > 0.99


@NARROW
def test_it_resumes_exactly_and_only_as_what_it_is(state_dtype, tmp_path):
    run(first := NAdam(WEIGHT.copy(), state_dtype=state_dtype), GRADS[:3])
    np.savez(tmp_path / "state.npz", **first.state_dict())
    saved, pickled = np.load(tmp_path / "state.npz"), pickle.loads(pickle.dumps(first))
    (loaded := NAdam(first.params.copy(), state_dtype=state_dtype)).load_state_dict(saved)
    expected = run(first, GRADS[3:])
    assert all(np.array_equal(run(each, GRADS[3:]), expected) for each in (loaded, pickled))
    with pytest.raises(ValueError, match="state_dtype"):
        NAdam(WEIGHT.copy()).load_state_dict(saved)
    if state_dtype == "int8":
        with pytest.raises(ValueError, match="block_order"):
            NAdam(np.asfortranarray(WEIGHT), state_dtype=np.int8).load_state_dict(saved)


@rule(total=Moment(signed=False, start=3.0))
def from_three(xp, weight, grad, state, t):
    state.total += grad**2
    return grad / xp.sqrt(state.total)


@NARROW
def test_state_is_read_and_written_outside_a_step(state_dtype):
    first = run(from_rule(from_three)(np.zeros_like(WEIGHT), state_dtype=state_dtype), [np.ones_like(WEIGHT)])
    np.testing.assert_allclose(first, -0.5, rtol=1e-3)
    narrow, exact = (run(NAG(WEIGHT.copy(), 0.1, state_dtype=each), [lambda x: x] * 4) for each in (state_dtype, None))
    assert np.linalg.norm(narrow - exact) < 0.05 * np.linalg.norm(exact - WEIGHT)
