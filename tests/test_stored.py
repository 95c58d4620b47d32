"""What a release stored opens whole, and goes on as it did there. The optax and Keras tests have their part."""

import gzip
import io
import pickle
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from stored.runs_to_store import AFTER, CLASSES, KEPT, numpy_steps, torch_model, torch_optimizer, torch_steps

import nesterov.numpy

FORMAT_1 = Path(__file__).with_name("stored") / "format_1"


@cache
def unzipped(name):
    return gzip.decompress((FORMAT_1 / name).read_bytes())


TORCH_RUNS = torch.load(io.BytesIO(unzipped("torch.pt.gz")), weights_only=True)


def assert_goes_on_as_it_did(name, model, optimizer):
    run, mode = TORCH_RUNS[name], name.partition(", ")[2]
    before = [param.detach().flatten()[:KEPT].double() for param in model.parameters()]
    later = torch_steps(optimizer, model, AFTER)
    # Muon multiplies in bfloat16 on some processors, and its rounding draws other random bits than that release's.
    tolerance = 0.25 if "Muon" in name else 1e-4 if mode in ("float32", "float64") else 0.05
    for start, ours, theirs in zip(before, later, run["later"], strict=True):
        assert (ours.double() - theirs).norm() <= tolerance * (theirs - start).norm() + 1e-12
    for param, average in zip(model.parameters(), run["later averages"], strict=True):
        if average is not None:
            ours = optimizer.state[param]["ema"].flatten()[:KEPT]
            torch.testing.assert_close(ours, average, rtol=0, atol=0.02 * tolerance)


@pytest.mark.parametrize("name", TORCH_RUNS)
def test_a_torch_checkpoint(name):
    (label, mode), run = name.split(", "), TORCH_RUNS[name]
    model = torch_model(mode)
    optimizer = torch_optimizer(label, model)
    model.load_state_dict(run["model"])
    optimizer.load_state_dict(run["optimizer"])
    for key, held in run["optimizer"]["state"].items():
        stored = {name: value for name, value in held.items() if not name.startswith("block_")}
        opened = optimizer.state_dict()["state"][key]
        torch.testing.assert_close({name: opened[name] for name in stored}, stored, rtol=0, atol=0, check_dtype=False)
    assert_goes_on_as_it_did(name, model, optimizer)


def test_pickled_torch_optimizers():
    pickles = torch.load(io.BytesIO(unzipped("torch_pickles.pt.gz")), weights_only=False)
    assert len(pickles) == 18
    for name, (model, optimizer) in pickles.items():
        assert_goes_on_as_it_did(name, model, optimizer)


@pytest.mark.parametrize("is_pickled", [False, True])
@pytest.mark.parametrize("label", CLASSES)
def test_numpy_state(label, is_pickled):
    run, (name, options) = pickle.loads(unzipped("numpy.pickle.gz"))[label], CLASSES[label]
    if is_pickled:
        optimizer = pickle.loads(run["pickle"])
    else:
        optimizer = getattr(nesterov.numpy, name)(run["weights"], weight_decay=0.1, **options)
        optimizer.load_state_dict(run["state"])
    np.testing.assert_equal(optimizer.state_dict(), run["state"])
    for dtype, weight in numpy_steps(optimizer, AFTER).items():
        np.testing.assert_allclose(weight, run["later"][dtype], rtol=0, atol=8 * np.finfo(dtype).eps)
