"""One recipe through all four front ends, and docs/which-nadam.md against the libraries that it names."""

import importlib
import re
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import optax
import pytest
import torch
from keras_front.driver import from_case as keras_from_case
from keras_front.driver import run_keras
from numpy_front.problem import GRADIENTS, RATES, THETA, assert_same_path, maker, portable, run_numpy
from optax_front.driver import from_case as optax_from_case
from optax_front.driver import rate, run_optax
from table import CASES, Case, over
from timm_optim import timm_module

import nesterov.numpy

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # inside Keras

PAGE = (Path(__file__).parents[1] / "docs" / "which-nadam.md").read_text(encoding="utf-8")
LINES = [
    (heading, module, line)
    for heading, body in re.findall(r"^### `(.+)`\n\n((?:\|.*\n)+)", PAGE, re.MULTILINE)
    for module, line in re.findall(r"\| `(.+)` \| `(.+)` \|", body)
]


def run_torch(make, rates=RATES):
    weight = torch.tensor(THETA)
    optimizer, path = make([weight]), []
    for step, gradient in enumerate(GRADIENTS):
        if rates is not None:
            optimizer.param_groups[0]["lr"] = float(rates[step])
        weight.grad = torch.tensor(gradient)
        optimizer.step()
        path.append(weight.numpy().copy())
    return np.array(path)


@over([*CASES, Case("ScheduleFreeAdamW", {"look_ahead": 0.5})])
def test_one_recipe_gives_one_path(case):
    case = portable(case, "amsgrad")  # which optax keeps in another optimizer
    expected = run_torch(case.ours)
    # torch rounds its momentum product to float32.
    tolerance = 1e-7 if case.name.startswith("NAdam") and case.options["variant"] == "torch" else 1e-12
    assert_same_path(run_numpy(maker(case)), expected, tolerance)
    assert_same_path(run_optax(optax_from_case(case)), expected, tolerance)
    assert_same_path(run_keras(keras_from_case(case)), expected, 2e-5)


def test_amsgrad_of_variant_optax_is_that_of_optax():
    ours = run_numpy(lambda w: nesterov.numpy.Adam(w, betas=(0.9, 0.5), amsgrad=True, variant="optax"))
    assert_same_path(ours, run_optax(optax.amsgrad(rate, b2=0.5)), 1e-12)


@cache
def path_of(line, host, rate_changes):
    """Run a line of the page, whose names come from a module of ours or are those of a library."""
    if host.startswith("nesterov."):
        names = vars(importlib.import_module(host))
    else:
        timm = SimpleNamespace(optim=timm_module("nadamw")) if host == "timm" else None
        names = {"torch": torch, "keras": keras, "optax": optax, "timm": timm}
    if host.endswith("optax") and rate_changes:
        line = re.sub(r"\([\de.-]+", "(rate", line)

    def make(params=None):
        return eval(line, {**names, "params": params, "rate": rate})

    rates = RATES if rate_changes else None
    if host.endswith("optax"):
        return run_optax(make())
    if host.endswith("keras"):
        return run_keras(make(), rates=rates)
    return (run_numpy if host.endswith("numpy") else run_torch)(make, rates=rates)


@pytest.mark.parametrize("rate_changes", [False, True])
@pytest.mark.parametrize(("original", "module", "line"), LINES)
def test_each_line_of_the_page_reproduces_its_library(original, module, line, rate_changes):
    expected = path_of(original, original.partition(".")[0], rate_changes)
    tolerance = 3e-6 if "keras" in module + original else 1e-7 if "torch" in original else 1e-12
    assert_same_path(path_of(line, module, rate_changes), expected, tolerance)


def test_the_page_has_a_line_for_each_library_in_each_front_end():
    assert len({(original, module) for original, module, _ in LINES}) == 4 * 4


@pytest.mark.parametrize("variant", ["paper", "optax", "torch", "keras", "algoperf"])
def test_the_step_sizes_on_the_page(variant):
    weight, sizes = np.zeros(1), []
    optimizer = nesterov.numpy.NAdam(weight, lr=1, variant=variant)
    for _ in range(100):
        weight[:] = 0
        optimizer.step([1.0])
        sizes.append(f"{-weight.item():.3f}")
    assert f"| `{variant}` | {' | '.join(sizes[t - 1] for t in (1, 2, 3, 10, 100))} |" in PAGE
