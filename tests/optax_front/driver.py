"""Runs optax transformations, and builds them from the table's cases."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy_front.problem import GRADIENTS, RATES, THETA

import nesterov.optax


def rate(count):
    return jnp.asarray(RATES)[count]


def scan(transform, params, gradients, state=None):
    """The last state, and the weights after each step."""

    def step(carry, grads):
        updates, state = transform.update(grads, carry[1], carry[0])
        params = optax.apply_updates(carry[0], updates)
        return (params, state), params

    (_, state), path = jax.lax.scan(step, (params, transform.init(params) if state is None else state), gradients)
    return state, path


def run_optax(transform):
    with jax.enable_x64():
        return np.asarray(scan(transform, jnp.asarray(THETA), jnp.asarray(GRADIENTS))[1])


def one_step(rule, weight, grad, **keywords):
    """The weight after the rule's first step, in its dtype."""
    transform = nesterov.optax.from_rule(rule)(**keywords)

    def step(weight, grad, state):
        return optax.apply_updates(weight, transform.update(grad, state, weight)[0])

    with jax.enable_x64(np.asarray(weight).dtype == np.float64):
        return np.asarray(jax.jit(step)(weight, grad, transform.init(weight)))


def from_case(case, learning_rate=rate):
    """The case must be `portable`, and have no `amsgrad`."""
    options = dict(case.options)
    options.pop("lr", None)
    options.update(zip(("b1", "b2", "b3"), options.pop("betas", ()), strict=False))
    if case.name == "ScheduleFreeSGD":
        options["b1"] = options.pop("momentum", 0.9)
    if case.name == "RMSprop":
        options["decay"] = options.pop("alpha")
    name = case.name.lower().replace("schedulefree", "schedule_free_")
    if options.pop("decoupled_weight_decay", False):
        name += "w"
    return getattr(nesterov.optax, name)(learning_rate, **options)
