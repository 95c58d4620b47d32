import inspect
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from lamb import lamb
from lion import lion
from numpy_front.problem import assert_same_path
from optax_front.driver import one_step, scan
from optax_front.sample_rules import GRADS, SAMPLES, WEIGHTS, anchored, by_numpy, flat, normalised, staircase

from nesterov.optax import from_rule
from nesterov.rules import RuleError, rule

Lion, Lamb = from_rule(lion), from_rule(lamb)


def final(transform, state=None):
    return flat([path[-1] for path in scan(transform, WEIGHTS, GRADS, state)[1]])


@pytest.mark.parametrize("name", SAMPLES)
def test_follows_numpy(name):
    sample, keywords = SAMPLES[name]
    assert_same_path(final(from_rule(sample)(**keywords)), by_numpy(sample, **keywords), 1e-5)


RATE = optax.linear_schedule(0.1, 0.01, 6)
WRAPPERS = {
    "schedule": lambda make: make(RATE, weight_decay=optax.linear_schedule(0.5, 0.0, 6)),
    "chain": lambda make: optax.chain(optax.clip(0.5), make(learning_rate=0.1, weight_decay=0.1)),
    "masked": lambda make: optax.masked(make(0.1, weight_decay=0.1), [True, False]),
    "MultiSteps": lambda make: optax.MultiSteps(make(RATE, weight_decay=0.1), 2),
    "inject": lambda make: optax.inject_hyperparams(make)(RATE, b1=RATE, weight_decay=0.1),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_lamb_combines_as_that_of_optax(wrapper):
    assert_same_path(final(WRAPPERS[wrapper](Lamb)), final(WRAPPERS[wrapper](optax.lamb)), 2e-5)


def test_the_rate_has_two_names_and_a_default():
    expected = final(optax.lion(0.1, weight_decay=0.0))
    for transform in (Lion(0.1), Lion(lr=0.1), optax.inject_hyperparams(Lion)(lr=0.1)):
        assert_same_path(final(transform), expected, 1e-6)
    assert_same_path(final(Lion()), by_numpy(lion), 1e-6)
    own = ["learning_rate", "lr", "b1", "b2", "weight_decay"]
    assert [*inspect.signature(Lion).parameters] == [*own, "look_ahead", "look_ahead_decay", "state_dtype"]


def test_vmap_and_grad_reach_hyperparameters():
    def loss(lr, make):
        return scan(make(lr, weight_decay=0.1), WEIGHTS, GRADS)[1][1][-1].sum()

    slopes = jax.vmap(jax.grad(loss), (0, None))
    assert_same_path(*[slopes(jnp.array([0.01, 0.1]), make) for make in (Lamb, optax.lamb)], 1e-3)


def test_a_validator_lets_traced_numbers_pass():
    @rule()
    def clipped(xp, weight, grad, state, t, *, low=-1.0, high=1.0):
        return xp.clip(grad, low, high)

    @clipped.validator
    def _(low, high):
        if low > high:
            raise ValueError("low is above high")

    assert_same_path(final(optax.inject_hyperparams(from_rule(clipped))()), by_numpy(clipped), 1e-5)
    with pytest.raises(ValueError, match="low is above high"):
        from_rule(clipped)(low=2.0)


def test_state_pickles_and_has_the_declared_types():
    transform = from_rule(anchored)()
    state, _ = scan(transform, WEIGHTS, GRADS)
    np.testing.assert_array_equal(final(transform, pickle.loads(pickle.dumps(state))), final(transform, state))
    kept = transform.init([jnp.ones(2, "bfloat16")])[0].kept
    assert (kept["anchor"][0].dtype, kept["total"][0].dtype, kept["rates"].shape) == ("float32", "float32", ())


def test_a_moment_that_starts_from_the_weight_can_be_donated_with_it():
    weight = jnp.ones(3)
    anchor = from_rule(anchored)().init(weight)[0].kept["anchor"]
    assert anchor.unsafe_buffer_pointer() != weight.unsafe_buffer_pointer()


def test_a_floor_rises_at_the_multiple():
    assert one_step(staircase, np.zeros(1, "float32"), np.zeros(1, "float32"), period=41) == -1


def test_scalars_of_the_step_are_computed_once_for_all_leaves():
    leaves = [jnp.ones(2)] * 5
    assert str(jax.make_jaxpr(Lamb().update)(leaves, Lamb().init(leaves), leaves)).count(" pow ") == 2


@rule()
def two_rates(xp, weight, grad, state, t, *, lr=0.1, learning_rate=0.1):
    return lr * learning_rate * grad


@rule()
def branching(xp, weight, grad, state, t):
    return grad if grad > 0 else 0


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda: Lion(-1.0), ValueError, "learning_rate must lie"),
        (lambda: Lion(0.1, lr=0.1), TypeError, "not both"),
        (lambda: Lion(beta=0.1), TypeError, "beta"),
        (lambda: Lion().update(WEIGHTS, Lion().init(WEIGHTS)), ValueError, "pass `params`"),
        (lambda: from_rule(two_rates), TypeError, "learning_rate.*rename"),
        (lambda: from_rule(branching)(), RuleError, "xp.where"),
        (lambda: final(from_rule(normalised)(shrink=jnp.sum)), ValueError, "xp.apply"),
    ],
)
def test_mistakes_are_named(make, error, cause):
    with pytest.raises(error, match=cause):
        make()
