"""Values at the ends of the range, and state that an earlier release stored."""

import gzip
import pickle
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from numpy_front.problem import assert_same_path
from optax_front.driver import scan
from optax_front.sample_rules import anchored, lamb
from stored.runs_to_store import AFTER, OPTAX, optax_steps

import nesterov.optax
from nesterov.optax import adamw, from_rule, nadamw, sgd

STORED = Path(__file__).parents[1] / "stored" / "format_1" / "optax.pickle.gz"


@pytest.mark.parametrize("label", OPTAX)
def test_format_1_continues(label):
    run = pickle.loads(gzip.decompress(STORED.read_bytes()))[label]
    name, options = OPTAX[label]
    fresh = getattr(nesterov.optax, name)(0.02, **options).init(run["weight"])
    assert jax.tree.structure(fresh) == jax.tree.structure(run["state"])
    assert_same_path(optax_steps(label, run["weight"], run["state"], AFTER)[0], run["later"], 1e-6)


@pytest.mark.parametrize("momentum", [None, 0.9])
@pytest.mark.parametrize(("variant", "place"), [("optax", 1), ("paper", 1), ("keras", 0), ("sutskever", 0)])
def test_the_variant_alone_places_the_rate_in_the_state(variant, place, momentum):
    state = sgd(optax.constant_schedule(0.1), momentum, variant=variant).init(0.0)
    assert isinstance(state[place], optax.ScaleByScheduleState)


@pytest.mark.parametrize(
    "transform",
    [adamw(0.1), nadamw(0.1, mask=lambda _: True), sgd(0.1, 0.9), from_rule(lamb)(0.1), from_rule(anchored)()],
)
def test_an_infinite_weight_stays(transform):
    grads = np.tile(np.float32([1, 1, 0]), (3, 1))
    masked, zero = (scan(transform, np.float32([0, 1, last]), grads)[1][-1] for last in (-np.inf, 0))
    np.testing.assert_array_equal(masked, [*zero[:2], -np.inf])


@pytest.mark.parametrize("name", ["adam", "nadam", "adamax"])
def test_tiny_gradients_step_as_in_optax(name):
    grads = np.float32([[1e-17, 1e-18, 1e-20]])
    ours, theirs = (
        scan(getattr(library, name)(0.1, eps=1e-30), np.zeros(3, "float32"), grads)[1]
        for library in (nesterov.optax, optax)
    )
    assert -0.2 < ours[0, 0] < -0.09
    assert (abs(ours) <= 1.001 * abs(theirs)).all()
