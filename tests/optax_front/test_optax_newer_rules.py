"""AdEMAMix and Schedule-Free against optax.contrib, and the look-ahead and cautious decay on a chain."""

import inspect
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy_front.problem import GRADIENTS, RATES, THETA, assert_same_path, portable
from optax import contrib
from optax_front.driver import from_case, rate, run_optax, scan
from table import case, over
from transcription import trajectory

import nesterov.optax
from nesterov.optax import adam, adamw, ademamix, from_rule, schedule_free_eval_params, schedule_free_sgd, sgd
from nesterov.rules import rule

AHEAD = {"look_ahead": 0.6, "look_ahead_decay": 0.8}
PARAMS, GRADS = {"w": THETA, "b": THETA[0]}, {"w": GRADIENTS[:20], "b": GRADIENTS[:20, 0]}
MASK = {"w": True, "b": False}


def assert_same_trees(actual, expected, tolerance=1e-12):
    jax.tree.map(lambda a, b: assert_same_path(a, b, tolerance), actual, expected)


@pytest.mark.parametrize("name", ["ademamix", "schedule_free_adamw", "schedule_free_sgd", "schedule_free_eval_params"])
def test_takes_the_arguments_of_contrib(name):
    ours, theirs = (inspect.signature(getattr(lib, name)).parameters.values() for lib in (nesterov.optax, contrib))
    assert [(p.name, p.default) for p in ours if p.kind != p.KEYWORD_ONLY] == [(p.name, p.default) for p in theirs]


def test_ademamix_has_the_path_and_the_state_of_contrib():
    schedules = {"b3": lambda count: 0.99 - 0.1 / (count + 1.0), "alpha": lambda count: count / 4}
    options = {**schedules, "eps_root": 1e-3, "weight_decay": 0.1, "mask": MASK}
    with jax.enable_x64():
        runs = [scan(lib.ademamix(rate, **options), PARAMS, GRADS) for lib in (nesterov.optax, contrib)]
    assert_same_trees(*runs, 1e-6)  # a schedule of an int32 count gives float32


def test_the_slow_mean_is_never_16_bits_and_the_state_can_be_donated():
    transform, weight = ademamix(0.1, mu_dtype=jnp.bfloat16), jnp.ones(2, "bfloat16")
    _, (state, *_) = jax.jit(transform.update, donate_argnums=1)(weight, transform.init(weight), weight)
    assert (state.m1.dtype, state.m2.dtype) == (jnp.bfloat16, jnp.float32)


@pytest.mark.parametrize("name", ["schedule_free_adamw", "schedule_free_sgd"])
def test_schedule_free_follows_contrib(name):
    def run(library):
        state, path = scan(getattr(library, name)(0.05, b1=0.8, weight_decay=0.1), PARAMS, GRADS)
        last = jax.tree.map(lambda steps: steps[-1], path)
        return path, library.schedule_free_eval_params(state, last), state._replace(base_optimizer_state=None)

    with jax.enable_x64():
        assert_same_trees(run(nesterov.optax), run(contrib))


def test_the_warm_up_is_that_of_contrib_one_step_sooner():
    warm = optax.warmup_constant_schedule(0, 0.05, 4)
    theirs = contrib.schedule_free(optax.sgd(lambda count: warm(count + 1)), warm)
    assert_same_path(run_optax(schedule_free_sgd(0.05, 4)), run_optax(theirs), 1e-6)


def test_eval_params_finds_the_state_inside_wrappers():
    free = optax.inject_hyperparams(schedule_free_sgd)(0.1)
    state, path = scan(optax.partition({True: free, False: sgd(0.1)}, MASK), PARAMS, GRADS)
    averages = schedule_free_eval_params(state, jax.tree.map(lambda steps: steps[-1], path))
    assert_same_trees(averages, {"w": THETA - 0.1 * GRADS["w"].cumsum(0).mean(0), "b": path["b"][-1]}, 1e-5)


@over(
    [
        *map(case, ("NAdam", "NAdamax")),
        case("NAdamW", weight_decay=0.3, cautious_decay=True),
        case("AdEMAMix", weight_decay=0.3, cautious_decay=True),
        case("RMSprop", momentum=0.8, variant="optax"),
    ]
)
def test_the_look_ahead_sees_the_whole_step(case):
    case = portable(replace(case, options=case.options | AHEAD))
    assert_same_path(run_optax(from_case(case)), list(trajectory(case, THETA, GRADIENTS, RATES)), 1e-12)


def test_the_look_ahead_follows_an_injected_rate_and_wraps_a_rule():
    expected = run_optax(sgd(rate, **AHEAD))
    descent = from_rule(rule()(lambda xp, weight, grad, state, t, *, lr=1e-3: lr * grad))
    assert_same_path(run_optax(descent(rate, **AHEAD)), expected, 1e-12)
    assert_same_path(run_optax(optax.inject_hyperparams(sgd)(rate, **AHEAD)), expected, 1e-12)


def test_cautious_decay_respects_the_mask():
    transform = adamw(1.0, weight_decay=0.5, mask=MASK, cautious_decay=True)
    params, grads = dict.fromkeys(MASK, jnp.array([1, -1, -np.inf])), dict.fromkeys(MASK, jnp.ones(3))
    updates, _ = transform.update(grads, transform.init(params), params)
    assert_same_trees(updates, {"w": np.array([-1.5, -1, -1]), "b": -np.ones(3)}, 1e-4)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: sgd(0.1, look_ahead_decay=0.9), "no effect without look_ahead"),
        (lambda: sgd(0.1, look_ahead=-1), "look_ahead must lie"),
        (lambda: adam(0.1, cautious_decay=True), "cautious_decay"),
        (lambda: ademamix(0.1, b3=1.0), "b3"),
        (lambda: schedule_free_sgd(b1=0), "b1"),
        (lambda: schedule_free_sgd(state_dtype=jnp.bfloat16), "state_dtype.*too coarse"),
        (lambda: schedule_free_sgd().init({"w": jnp.ones(1, "bfloat16")}), "'w'.*too coarse"),
        (lambda: schedule_free_eval_params(adam(0.1).init(1.0), 1.0), "not that of a Schedule-Free"),
    ],
)
def test_bad_input_is_named(make, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        make()
