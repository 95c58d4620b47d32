"""Runs Keras optimizers on whichever back end this process has, and builds them from the table's cases."""

from functools import partial

import keras
import numpy as np
from numpy_front.problem import GRADIENTS, RATES, THETA

import nesterov.keras

BACK_END = keras.backend.backend()


def stepper(optimizer, variables):
    """A function of the gradients that takes one step, compiled as `model.fit` would compile it."""
    optimizer.build(variables)
    if BACK_END == "jax":
        import jax

        apply = jax.jit(optimizer.stateless_apply)

        def step(grads):
            weights, state = apply([v.value for v in optimizer.variables], grads, [v.value for v in variables])
            for variable, value in zip(variables + optimizer.variables, weights + state, strict=True):
                variable.assign(value)

        return step
    step = partial(optimizer.apply, trainable_variables=variables)
    if BACK_END == "tensorflow":
        import tensorflow as tf

        return tf.function(lambda grads: step(grads), autograph=False)
    return step


def run_keras(optimizer, dtype="float32", rates=RATES):
    weight = keras.Variable(THETA, dtype=dtype)
    step, path = stepper(optimizer, [weight]), []
    for number, gradient in enumerate(GRADIENTS):
        if rates is not None:
            optimizer.learning_rate = rates[number]
        step([keras.ops.convert_to_tensor(gradient, dtype)])
        path.append(weight.numpy().copy())
    return np.array(path)


def one_step(rule, weight, grad, **keywords):
    """The weight after the rule's first step, in its dtype. On JAX, float64 needs `jax.enable_x64`."""
    if "lr" in keywords:
        keywords["learning_rate"] = keywords.pop("lr")
    variable = keras.Variable(np.array(weight), dtype=np.asarray(weight).dtype.name)
    step = stepper(nesterov.keras.from_rule(rule)(**keywords), [variable])
    step([keras.ops.convert_to_tensor(np.array(grad), variable.dtype)])
    return variable.numpy()


def from_case(case):
    """The case must be `portable`."""
    names = {"eps": "epsilon", "lr": "learning_rate"} | ({"alpha": "rho"} if case.name == "RMSprop" else {})
    options = {names.get(key, key): value for key, value in case.options.items() if key != "decoupled_weight_decay"}
    options.update(zip(("beta_1", "beta_2", "beta_3"), options.pop("betas", ()), strict=False))
    optimizer = getattr(nesterov.keras, case.name.replace("NAdamW", "NAdam").replace("NAdam", "Nadam"))(**options)
    if case.is_schedule_free:
        optimizer.train()
    return optimizer
