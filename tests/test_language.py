"""Every operation of the rule language on every back end, against NumPy, and the errors for mistakes in a rule."""

import inspect
import itertools
import math
import random
from functools import cache

import numpy as np
import pytest
import torch
from backends import using

import nesterov.numpy
import nesterov.torch
from nesterov import _fallbacks
from nesterov.rules import Moment, RuleError, Scalar, rule

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

EDGES = [-math.inf, -90.0, -3.0, -2.0, -1.0, -0.3, -1e-4, 0.0, 1e-20, 0.4, 0.6, 1.0, 2.0, 7.5, 80.0, math.inf, math.nan]


class Oracle:
    """NumPy as `xp`, with masks that count as numbers."""

    def __getattr__(self, name):
        return getattr(np, name)

    def where(self, condition, a, b):
        return np.where(condition, a, b) + np.zeros((), getattr(a, "dtype", getattr(b, "dtype", float)))


def as_rule(expression):
    """The first step stores x. The second has y for its gradient, and subtracts the result from a weight of 0."""

    @rule(x=Moment())
    def evaluated(xp, weight, grad, state, t, *, c=-2.0):
        x, state.x = state.x, grad
        return xp.where(t > 1, -1 * expression(xp, x, grad, c), 0)

    return evaluated


def on_torch(backend):
    def run(evaluated, x, y):
        with using(backend) as chosen:
            weight = torch.zeros(len(x), dtype=torch.from_numpy(x).dtype)
            optimizer = nesterov.torch.from_rule(evaluated)([weight])
            for weight.grad in map(torch.from_numpy, (x, y)):
                optimizer.step()
            chosen.check(optimizer)
        return weight.numpy()

    return run


def on_numpy(failed):
    def run(evaluated, x, y):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_fallbacks, "failed", failed)
            optimizer = nesterov.numpy.from_rule(evaluated)(weight := np.zeros_like(x))
        optimizer.step(x)
        optimizer.step(y)
        return weight

    return run


def on_optax(evaluated, x, y):
    import jax

    import nesterov.optax

    with jax.enable_x64(x.dtype == np.float64):
        transform, weight = nesterov.optax.from_rule(evaluated)(), np.zeros_like(x)
        _, state = transform.update(x, transform.init(weight), weight)
        return np.asarray(transform.update(y, state, weight)[0])


def on_keras(evaluated, x, y):
    import keras

    import nesterov.keras

    weight, optimizer = keras.Variable(np.zeros_like(x)), nesterov.keras.from_rule(evaluated)()
    for grad in (x, y):
        optimizer.apply([keras.ops.convert_to_tensor(grad)], [weight])
    return weight.numpy()


BACKENDS = {
    **{name: on_torch(name) for name in ("cpu", "plain", "gpu")},
    **{"numpy": on_numpy(set()), "numpy without kernels": on_numpy({"its cpu kernels"})},
    **{"optax": on_optax, "keras": on_keras},
}

OPERATIONS = [
    *(f"x {op} y" for op in ("+", "-", "*", "/", "**", "<", "<=", ">", ">=", "==", "!=")),
    *(f"x {op} 2" for op in ("-", "/", "**", "<=", "==")),
    *(f"2 {op} x" for op in ("+", "-", "*", "/", "**", "<", ">=", "!=")),
    *(f"x ** {power}" for power in ("0", "1", "3", "-1", "-2", "1.5", "17", "c")),
    *(
        f"xp.{name}(x)"
        for name in ("abs", "sqrt", "sign", "floor", "exp", "log", "tanh", "square", "isnan", "isfinite")
    ),
    *("-x", "+x", "abs(x)", "xp.floor(x / 2) - x // 2", "c * x", "x / c", "c - x", "x > c", "np.float64(3) * x"),
    *("xp.maximum(x, y)", "xp.minimum(x, y)", "xp.maximum(0, x)", "xp.minimum(x, c)"),
    *("xp.clip(x, -1, 1)", "xp.clip(x, c, None)", "xp.clip(x, None, y)", "xp.clip(0.5, x, y)"),
    *("xp.where(x > 0, 1.0, -1.0)", "xp.where(x > y, x, 0)", "xp.where(c < 0, x, y)", "xp.where(x, y, c)"),
    *("(x > 0) * y", "1 - (x > y)", "(x > 0) * 1.0 + (y > 0)", "(c < 0) * x", "xp.where(x > 0, y > 0, y < -1)"),
    *("(x > 0) & (y > 0)", "(x > 0) | (c > 0)", "(x > 0) ^ (y > 0)", "~(x > y)"),
    *("y + c**3", "y + 0.5**c", "y * xp.sign(c)", "y + xp.tanh(c) + xp.exp(c) + xp.log(-c) + xp.sqrt(2)", "y + c % 3"),
    *(
        "y + xp.max(x)",
        "y + xp.sum(x)",
        "y + xp.sum(x > 0)",
        "y + xp.max(xp.where(x < 0, x, -5))",
        "y + xp.sum(c)",
        "y + xp.size(x)",
    ),
    *("y + xp.min(xp.where(x > 0.1, x, 3))", "y + xp.mean(xp.exp(xp.where(abs(x) < 1, x, 0)))"),
    "y / xp.sum(xp.where(abs(x) < 9, x - xp.max(xp.where(x < 3, x, 0)), 0) ** 2)",
]


@cache
def compiled(text):
    expression = eval(f"lambda xp, x, y, c: {text}", {"np": np})
    return expression, as_rule(expression)


# Only the compilers spell an operation differently in float64.
@pytest.mark.parametrize(
    ("backend", "dtype"), [*((name, np.float32) for name in BACKENDS), ("cpu", np.float64), ("gpu", np.float64)]
)
@pytest.mark.parametrize("text", OPERATIONS)
def test_each_operation_is_numpys_at_the_edges(text, dtype, backend):
    x, y = np.array([*itertools.product(EDGES, EDGES)], dtype).T.copy()
    expression, evaluated = compiled(text)
    expected = np.asarray(expression(Oracle(), x, y, -2.0) + np.zeros_like(x)).astype(dtype)
    tolerance = 2e-5 if dtype == np.float32 else 1e-12
    np.testing.assert_allclose(BACKENDS[backend](evaluated, x, y), expected, tolerance, atol=np.finfo(dtype).tiny)


SMOOTH = [
    *("({} + {})", "({} - {})", "({} * {})", "({} / (1 + {} ** 2))", "(-{})", "abs({})", "xp.tanh({})"),
    *("xp.exp(xp.clip({}, -2, 2))", "xp.log(1 + abs({}))", "xp.sqrt(1 + {} ** 2)", "xp.maximum({}, {})"),
    *("xp.minimum({}, {})", "xp.mean({})", "xp.max({})", "(0.01 * xp.sum({}))", "xp.where(x > y, {}, {})"),
    *("((x < 0.5) * {})", "(xp.sign(y) * {})", "(1 + abs({})) ** 0.7", "({} / c)"),
]


def random_text(generator, depth):
    if not depth:
        return generator.choice(["x", "x", "y", "y", "c", "0.5", "3"])
    form = generator.choice(SMOOTH)
    return form.format(*[random_text(generator, generator.randrange(depth)) for _ in range(form.count("{}"))])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("seed", range(10))
def test_random_expressions_are_numpys(seed, backend):
    generator = random.Random(seed)
    text = " + ".join(random_text(generator, 5) for _ in range(3))
    x, y = np.random.default_rng(seed).normal(size=(2, generator.choice([1, 77, 8300]))).astype(np.float32)
    expression, evaluated = compiled(text)
    expected = expression(Oracle(), x.astype(float), y.astype(float), -2.0) + np.zeros_like(x)
    np.testing.assert_allclose(
        BACKENDS[backend](evaluated, x, y), expected, 1e-4, 1e-4 * abs(expected).max(), err_msg=text
    )


@pytest.mark.parametrize("seed", range(60))
def test_state_that_is_updated_in_place_is_read_before_it_is_written(seed):
    """The plain path reuses memory, so here rules hand their state around in random ways."""
    generator = random.Random(seed)
    forms = ["{}", "{}", "{} + {}", "0.9 * {} + 0.1 * {}", "{} * {}", "{} - c * {} / (2 + abs({}))", "xp.tanh({})", "0"]
    lines = []
    for name in [*generator.choices(["state.a", "state.b", "kept"], k=4), "change"]:
        form = generator.choice(forms)
        names = generator.choices(["state.a", "state.b", "weight", "grad", "kept"], k=form.count("{}"))
        lines.append(f"{name} = {form.format(*names)}")
    source = "def shuffled(xp, weight, grad, state, t, *, c=0.3):\n kept = state.a\n " + "\n ".join(lines)
    exec(source + "\n return 0.1 * change", scope := {})
    shuffled, results = rule(a=Moment(start=0.5), b=Moment(start="weight"))(scope["shuffled"]), []
    for backend in ("cpu", "plain"):
        with using(backend):
            weight = torch.linspace(-1, 1, 9, dtype=torch.float64)
            weight.grad, optimizer = weight.cos(), nesterov.torch.from_rule(shuffled)([weight])
            for _ in range(3):
                optimizer.step()
            results.append({"weight": weight, "grad": weight.grad, **optimizer.state[weight]})
    torch.testing.assert_close(*results, msg=source)


def branches(xp, weight, grad, state, t, *, lr=1.0):
    if grad > 0:  # here
        return lr


def branches_on_a_number(xp, weight, grad, state, t, *, decay=0.0):
    return grad + decay * weight if decay else grad  # here


def misspells(xp, weight, grad, state, t):
    state.mm = 0.9 * state.m + grad  # here


def calls_math(xp, weight, grad, state, t):
    return grad / math.sqrt(t)  # here


def calls_numpy(xp, weight, grad, state, t):
    return np.sign(grad)  # here


def calls_a_method(xp, weight, grad, state, t):
    return grad.sign()  # here


def invents_a_function(xp, weight, grad, state, t):
    return xp.sigmoid(grad)  # here


def looks_up_the_step(xp, weight, grad, state, t):
    return {1: 0.1}.get(t, 0.9) * grad  # here


def forgets_parentheses(xp, weight, grad, state, t):
    return grad > 0 & weight > 0  # here


def overfills_a_scalar(xp, weight, grad, state, t):
    state.s = grad * grad  # here


def holds_an_array(xp, weight, grad, state, t):
    return grad * np.ones(3)  # here


def returns_nothing(xp, weight, grad, state, t):  # here
    state.m = grad


def changes_an_alias(xp, weight, grad, state, t):
    m = state.m
    m += grad  # here
    return m


def changes_the_weight(xp, weight, grad, state, t):
    weight -= grad  # here
    return 0


def sums_rows(xp, weight, grad, state, t):
    return xp.mean(grad, axis=0)  # here


MISTAKES = {
    changes_an_alias: "only a copy of m; assign the result to state.m",
    changes_the_weight: "return the amount to subtract",
    sums_rows: "the whole tensor; .* xp.apply",
    branches: "Use xp.where",
    branches_on_a_number: "a bool, a string or None",
    misspells: "no 'mm'; @rule declares m, s",
    calls_math: "functions of xp",
    calls_numpy: "functions of xp",
    calls_a_method: "functions of xp",
    invents_a_function: "xp has no sigmoid; it has .*tanh",
    looks_up_the_step: "function of the step",
    forgets_parentheses: "parentheses",
    overfills_a_scalar: "s is a Scalar",
    holds_an_array: "not with a ndarray",
    returns_nothing: "returns the amount to subtract",
}


@pytest.mark.parametrize("backend", ["cpu", "numpy", "optax", "keras"])
@pytest.mark.parametrize("function", MISTAKES)
def test_a_mistake_is_shown_at_the_users_line(function, backend):
    lines, first = inspect.getsourcelines(function)
    number = first + next(place for place, line in enumerate(lines) if "# here" in line)
    with pytest.raises(RuleError, match=f"test_language.py:{number}: .*{MISTAKES[function]}"):
        BACKENDS[backend](rule(m=Moment(), s=Scalar())(function), *np.ones((2, 3), np.float32))


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: rule(branches), r"write @rule\(\)"),
        (lambda: rule(m=Moment)(branches), r"declare m as Moment\(\)"),
        (lambda: rule(step=Moment())(branches), "has the name 'step'"),
        (lambda: rule()(lambda xp, weight, grad, state, t, lr=1: 0), r"a rule takes \(xp, weight, grad, state, t, \*"),
        (lambda: nesterov.torch.from_rule(branches), "decorated with"),
        (lambda: nesterov.torch.from_rule(rule()(lambda xp, w, g, s, t, *, maximize=True: g)), "rename it"),
    ],
)
def test_a_bad_declaration_names_its_cause(declare, message):
    with pytest.raises(TypeError, match=message):
        declare()
