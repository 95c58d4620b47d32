"""Holds on every back end."""

import inspect
import pickle

import keras
import numpy as np
import pytest
from keras_front.driver import BACK_END, one_step, stepper
from numpy_front.problem import assert_same_path
from optax_front.sample_rules import GRADS, SAMPLES, WEIGHTS, anchored, by_numpy, flat, lion, rising, staircase

import nesterov.numpy
from nesterov.keras import from_rule
from nesterov.rules import RuleError, rule

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # inside Keras

Lion = from_rule(lion)
keras.saving.register_keras_serializable("samples")(rising)


def final(optimizer, excluded=(), repeats=1):
    variables = [keras.Variable(weight.copy(), name=name) for weight, name in zip(WEIGHTS, "wb", strict=True)]
    optimizer.exclude_from_weight_decay(var_names=excluded)
    step = stepper(optimizer, variables)
    for grads in zip(*GRADS, strict=True):
        for _ in range(repeats):
            step([*map(keras.ops.convert_to_tensor, grads)])
    return flat([variable.numpy() for variable in variables])


def ordinary(made):
    """On torch, a class with its own `update_step` takes no fused steps."""
    return type(made.__name__, (made,), {"update_step": lambda *args: made.update_step(*args)})


@pytest.mark.parametrize("wrap", [lambda made: made, ordinary][: 1 + (BACK_END == "torch")])
@pytest.mark.parametrize("name", SAMPLES)
def test_follows_numpy(name, wrap):
    sample, keywords = SAMPLES[name]
    optimizer = wrap(from_rule(sample))(keywords["lr"], **{key: x for key, x in keywords.items() if key != "lr"})
    assert_same_path(final(optimizer), by_numpy(sample, **keywords), 1e-5)


@pytest.mark.parametrize("wrap", [lambda made: made, ordinary][: 1 + (BACK_END == "torch")])
def test_scalars_advance_once_for_each_accumulated_step(wrap):
    optimizer = wrap(from_rule(anchored))(gradient_accumulation_steps=2)
    assert_same_path(final(optimizer, repeats=2), by_numpy(anchored), 1e-5)


def test_the_decay_of_a_rule_is_applied_once_and_honours_exclusions():
    decayed, plain, size = by_numpy(lion, lr=0.1, weight_decay=0.5), by_numpy(lion, lr=0.1), WEIGHTS[0].size
    assert_same_path(final(Lion(0.1, weight_decay=0.5), ["b"]), [*decayed[:size], *plain[size:]], 1e-5)
    assert_same_path(final(Lion(0.1, weight_decay=None)), plain, 1e-5)


def test_a_rule_without_decay_gets_that_of_keras():
    @rule()
    def pulled(xp, weight, grad, state, t, *, lr=0.1):
        return lr * (grad + xp.tanh(weight))

    class Pulled(keras.optimizers.Optimizer):
        def update_step(self, gradient, variable, learning_rate):
            self.assign_sub(variable, learning_rate * (gradient + keras.ops.tanh(variable)))

    assert_same_path(*[final(made(0.1, weight_decay=2.0), ["b"]) for made in (from_rule(pulled), Pulled)], 1e-5)


def test_a_saved_or_pickled_model_resumes_exactly(tmp_path):
    model, x = keras.Sequential([keras.Input((7,)), keras.layers.Dense(7)]), WEIGHTS[0]
    model.compile(from_rule(anchored)(0.05, pulls=[0.2, 0.3], weight_decay=0.1), "mse")
    model.train_on_batch(x, x)
    model.save(tmp_path / "model.keras")
    copies = [keras.saving.load_model(tmp_path / "model.keras"), pickle.loads(pickle.dumps(model))]
    for each in (model, *copies):
        each.train_on_batch(x, x)
        assert each.optimizer.pulls == (0.2, 0.3)
        np.testing.assert_array_equal(flat(each.get_weights()), flat(model.get_weights()))


def test_a_pickle_makes_its_class_again():
    config, stored = (optimizer := Lion(0.5, b1=0.8)).get_config(), pickle.dumps(optimizer)
    assert Lion.from_config(config).get_config() == config
    registry = keras.saving.get_custom_objects()
    del registry[keras.saving.get_registered_name(Lion)]
    from_rule.cache_clear()
    assert pickle.loads(stored).get_config() == config


def test_a_rule_without_a_rate_takes_none():
    made = from_rule(staircase)
    assert "learning_rate" not in inspect.signature(made).parameters
    assert made.from_config(made(period=3.0).get_config()).period == 3
    with pytest.raises(AttributeError, match="no keyword lr"):
        made().learning_rate = 0.1


def test_a_floor_rises_at_the_multiple():
    assert one_step(staircase, np.zeros(1, "float32"), np.zeros(1, "float32"), period=41) == -1


EXPRESSIONS = {
    "sign": lambda xp, g: xp.sign(g),
    "extremes": lambda xp, g: xp.minimum(xp.maximum(g, -1), 1),
    "masks": lambda xp, g: xp.where(((g > 0) & (g != 2)) | ~(g <= 1) ^ (g == 0), 1, g < 0),
    "functions": lambda xp, g: xp.exp(-abs(g)) + xp.log(abs(g) + 1) + abs(g) ** 1.5 + g // 2,
    "max": lambda xp, g: xp.max(g),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_ordinary_operations_mean_what_they_do_in_numpy(name):
    computed = rule()(lambda xp, weight, grad, state, t: EXPRESSIONS[name](xp, grad))
    grad, expected = np.float32([0, -0.5, 2, 3, np.inf, np.nan]), np.zeros(6, "float32")
    nesterov.numpy.from_rule(computed)(expected).step(grad)
    weight = keras.Variable(np.zeros(6, "float32"))
    stepper(ordinary(from_rule(computed))(), [weight])([keras.ops.convert_to_tensor(grad)])
    np.testing.assert_allclose(weight.numpy(), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("function", "error", "cause"),
    [
        (lambda xp, weight, grad, state, t, *, clipnorm=1.0: grad, TypeError, "'clipnorm'.*rename"),
        (lambda xp, weight, grad, state, t, *, learning_rate=1.0: grad, TypeError, "'learning_rate'.*rename"),
        (lambda xp, weight, grad, state, t, *, iterations=1: grad, TypeError, "'iterations'.*rename"),
        (lambda xp, weight, grad, state, t, *, weight_decay=True: grad, TypeError, "weight_decay.*rename"),
        (lambda xp, weight, grad, state, t: grad or 0, RuleError, "test_keras_from_rule.py.*xp.where"),
    ],
)
def test_mistakes_in_a_rule_are_named(function, error, cause):
    with pytest.raises(error, match=cause):
        from_rule(rule()(function))(weight_decay=0.1)


def test_the_ranges_are_those_of_the_rule():
    with pytest.raises(ValueError, match="learning_rate must lie"):
        Lion(-1.0)
    with pytest.raises(ValueError, match="b1 must lie"):
        Lion().b1 = 2.0
