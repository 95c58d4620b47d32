"""The 100 steps on which front ends are compared with each other and with outside libraries."""

from dataclasses import replace

import numpy as np

import nesterov.numpy

STEPS = 100
_random = np.random.default_rng(0)
THETA = _random.normal(size=(5, 7))
GRADIENTS = _random.normal(size=(STEPS, 5, 7)) * _random.uniform(0.1, 2, size=(STEPS, 1, 1))
# Exact in float32, which is how Keras stores a learning rate.
RATES = _random.uniform(0.002, 0.02, STEPS).astype("float32").astype("float64")


def maker(case):
    def make(params):
        optimizer = getattr(nesterov.numpy, case.name)(params, **case.options)
        if case.is_schedule_free:
            optimizer.train()
        return optimizer

    return make


def run_numpy(make, dtype="float64", rates=RATES):
    """The weights after each step of `make(weight)`."""
    weight = THETA.astype(dtype)
    optimizer, path = make(weight), []
    for step, gradient in enumerate(GRADIENTS):
        if rates is not None:
            optimizer.lr = rates[step]
        optimizer.step(gradient)
        path.append(weight.copy())
    return np.array(path)


def assert_same_path(actual, expected, tolerance):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=False)


def portable(case, *lacking):
    """The case without the options that only torch has, and with torch's defaults spelt out for other hosts."""
    if case.is_schedule_free or case.name == "AdEMAMix":  # they are the same everywhere
        return case
    options = {"variant": "algoperf" if case.name == "NAdamW" else "torch"}
    if case.name != "SGD":
        options["eps"] = 1e-8
    if case.name == "RMSprop":
        options["alpha"] = 0.99
    if case.name.endswith("W"):
        options["weight_decay"] = 0.01
    elif not case.options.get("decoupled_weight_decay"):
        lacking += ("weight_decay",)
    lacking += ("maximize", "dampening", "momentum_decay")
    return replace(case, options=options | {key: value for key, value in case.options.items() if key not in lacking})
