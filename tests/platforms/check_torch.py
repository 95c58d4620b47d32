"""The torch front end on three threads, against torch.optim and the plain path."""

import pytest
import torch
from backends import using
from platforms.formats import LENGTHS, each_format
from runs import assert_matches, snapshot, train, weights

import nesterov.torch
from nesterov.kernels.cpu import supports_float16

SHAPES = [(length,) for length in LENGTHS]
PEERS = {"NAdam": {}, "AdamW": {"amsgrad": True}, "SGD": {"lr": 0.1, "momentum": 0.9, "nesterov": True}}


@pytest.fixture(autouse=True)
def _three_threads():
    torch.set_num_threads(3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", PEERS)
def test_steps_match_torch(name, dtype):
    ours, theirs = (
        train(getattr(library, name)(weights(SHAPES, dtype), **PEERS[name]), 3)
        for library in (nesterov.torch, torch.optim)
    )
    assert set(ours.paths().values()) == {"cpu"}
    assert_matches(ours, theirs)


@each_format
def test_every_format_matches_the_plain_path(stored_as):
    def stepped(path):
        optimizer = nesterov.torch.NAdam(
            weights(SHAPES, getattr(torch, stored_as.weights)),
            lr=0.05,
            state_dtype=stored_as.state and getattr(torch, stored_as.state),
            rounding="stochastic" if stored_as.stochastic else "nearest",
            weight_correction=stored_as.corrected,
            ema_decay=0.9 if stored_as.averaged else None,
            max_grad_norm=1.0 if stored_as.clipped else None,
        )
        with using(path) as backend:
            backend.check(train(optimizer, 2))
        tensors = snapshot(optimizer)
        return {
            name: torch.cat([each[name].double().flatten() for each in tensors if name in each]) for name in tensors[-1]
        }

    if stored_as.weights == "float16" and not supports_float16():
        pytest.skip("this processor has no float16 kernel")
    actual, tolerance = stepped("cpu"), 1e-12 if stored_as.weights == "float64" else 1e-5
    for name, expected in stepped("plain").items():
        differs = ~torch.isclose(actual[name], expected, rtol=tolerance, atol=tolerance * expected.abs().median())
        # A difference in the last bit tips a few roundings to narrow formats.
        assert differs.float().mean() <= (0 if stored_as.weights == "float64" else 0.02), name
        assert (actual[name] - expected).norm() <= 0.05 * expected.norm(), name
