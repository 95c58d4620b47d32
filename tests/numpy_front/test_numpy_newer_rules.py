"""The look-ahead, cautious decay and Schedule-Free's modes, beyond what the shared table checks."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_equal
from numpy_front.problem import GRADIENTS, RATES, THETA, assert_same_path, maker, run_numpy
from table import EACH_CLASS, case, over
from transcription import trajectory

from nesterov.numpy import NAG, SGD, Adam, AdEMAMix, ScheduleFreeAdamW, ScheduleFreeSGD, from_rule, scipy_method
from nesterov.rules import rule

AHEAD = {"look_ahead": 0.6, "look_ahead_decay": 0.8}


@over([*EACH_CLASS, case("NAdamW", weight_decay=0.3, cautious_decay=True)])
def test_each_class_looks_ahead(case):
    case = replace(case, options=case.options | AHEAD)
    assert_same_path(run_numpy(maker(case)), list(trajectory(case, THETA, GRADIENTS, RATES)), 1e-12)


def test_nag_and_a_rule_of_your_own_look_ahead():
    descent = from_rule(rule()(lambda xp, weight, grad, state, t, *, lr=1e-3: lr * grad))
    expected = run_numpy(lambda w: SGD(w, **AHEAD), rates=None)
    assert_same_path(run_numpy(lambda w: descent(w, **AHEAD), rates=None), expected, 1e-12)
    optimizer = NAG(THETA.copy(), momentum=0, **AHEAD)
    optimizer.step(lambda _: GRADIENTS[0])
    assert_same_path(optimizer.params, expected[0], 1e-12)


def test_a_rule_keeps_its_own_keyword_of_that_name():
    weight, own = np.zeros(1), rule()(lambda xp, weight, grad, state, t, *, look_ahead=1.0: look_ahead * grad)
    from_rule(own)(weight, look_ahead=2.0).step([1.0])
    assert weight == -2


def stepped(optimizer, gradients):
    optimizer.train()
    for gradient in gradients:
        optimizer.step(gradient)
    return optimizer


def test_eval_gives_the_mean_of_z_from_the_weights_at_the_first_step():
    optimizer = ScheduleFreeSGD(weight := np.zeros_like(THETA), lr=0.1)
    weight[...] = THETA
    weight[0, 0] = -np.inf
    expected = weight - 0.1 * GRADIENTS[:9].cumsum(0).mean(0)
    stepped(optimizer, GRADIENTS[:9]).eval()
    optimizer.eval()
    with pytest.raises(RuntimeError, match="not in train mode"):
        optimizer.step(GRADIENTS[0])
    assert_same_path(weight, expected, 1e-12)


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_schedule_free_resumes_exactly_in_either_mode(mode, tmp_path):
    first = stepped(ScheduleFreeAdamW(THETA.copy(), warmup_steps=5), GRADIENTS[:3])
    getattr(first, mode)()
    np.savez(tmp_path / "state.npz", **first.state_dict())
    loaded, pickled = ScheduleFreeAdamW(first.params.copy(), warmup_steps=5), pickle.loads(pickle.dumps(first))
    with np.load(tmp_path / "state.npz") as saved:
        loaded.load_state_dict(saved)
    expected = stepped(first, GRADIENTS[3:6]).params
    assert_equal([stepped(each, GRADIENTS[3:6]).params for each in (loaded, pickled)], [expected] * 2)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda w: SGD(w, look_ahead_decay=0.9), "no effect without look_ahead"),
        (lambda w: SGD(w, look_ahead=-1), "look_ahead must lie"),
        (lambda w: SGD(w, look_ahead=True), "look_ahead must be a number"),
        (lambda w: SGD(w, cautious_decay=True), "cautious_decay"),
        (lambda w: Adam(w, cautious_decay=True), "needs decoupled"),
        (lambda w: AdEMAMix(w, betas=(0.9, 0.999)), "3 numbers"),
        (lambda w: ScheduleFreeSGD(w.astype("float16")), "float16.*too coarse"),
        (lambda w: ScheduleFreeSGD(w).load_state_dict(SGD(w).state_dict()), "train_mode"),
        (lambda w: scipy_method(ScheduleFreeSGD), "Schedule-Free"),
    ],
)
def test_bad_input_is_named(make, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        make(np.ones(2))
