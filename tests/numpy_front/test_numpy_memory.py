"""The kernel takes raw addresses, so every layout must give the result of a plain contiguous copy."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_allclose, assert_array_equal

from nesterov.numpy import SGD, NAdam

SIDE = 24  # a cube of this side is large enough for its gradient to be read in place


@st.composite
def layouts(draw):
    """A function that cuts a cube out of a larger array, with any order, gaps and directions."""
    order = draw(st.permutations(range(3)))
    steps = draw(st.just((1, 1, 1)) | st.tuples(*[st.sampled_from([1, -1, 2])] * 3))
    dtype, offset = draw(st.sampled_from(["<f8", "<f8", ">f8", "<f4"])), draw(st.sampled_from([0, 1]))

    def lay_out(values):
        shape = [SIDE * abs(step) for step in steps]
        memory = np.zeros(np.prod(shape) * 8 + 64, "uint8")
        whole = np.ndarray(shape, dtype, memory, 16 + offset)
        view = whole[tuple(slice(None, None, step) for step in steps)].transpose(order)
        view[...] = values
        return view, memory

    return lay_out


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(layouts(), layouts())
def test_any_layout_gives_the_contiguous_result_and_spares_its_neighbours(weight_layout, grad_layout):
    theta, *gradients = np.random.default_rng(1).normal(size=(3, SIDE, SIDE, SIDE)).astype("float32")
    weight, memory = weight_layout(theta)
    plain = theta.astype(weight.dtype.name)
    ours, reference = NAdam(weight, lr=0.1), NAdam(plain, lr=0.1)
    for values in gradients:
        gradient, _ = grad_layout(values)
        gradient.flags.writeable = False
        ours.step(gradient)
        reference.step(values)
        assert_array_equal(gradient, values)
    assert_array_equal(memory, weight_layout(plain)[1])


def test_every_element_of_every_size_and_dtype_moves():
    sizes = [0, 1, 7, 31, 32, 33, 0, 8191, 8192, 8193, 700_001, 0]
    weights = [np.zeros(size, dtype) for size in sizes for dtype in ("float32", "float64", "complex64")]
    weights.append(np.zeros(()))
    gradients = [(np.arange(weight.size) + 1).reshape(weight.shape).astype(weight.dtype) for weight in weights]
    SGD(weights, lr=0.5).step(gradients)
    for weight, gradient in zip(weights, gradients, strict=True):
        assert_array_equal(weight, -0.5 * gradient)


@pytest.mark.parametrize("size", [10, 50_000])
def test_gradients_that_alias_weights_are_read_before_the_step(size):
    line = np.arange(3.0 * size)
    a, b, c = np.split(line, 3)
    gradients = [line[size + 1 : 2 * size + 1], a, b[::-1]]
    expected = line - 0.5 * np.concatenate(gradients)
    SGD([a, b, c], lr=0.5).step(gradients)
    assert_array_equal(line, expected)


def test_interleaved_weights_and_broadcast_gradients():
    line = np.zeros(20_000)
    SGD([line[::2], line[1::2]], lr=1).step([np.broadcast_to(1.0, 10_000), [2] * 10_000])
    assert_array_equal(line, np.tile([-1, -2], 10_000))


def test_a_memory_map_is_updated_on_disk(tmp_path):
    weight = np.lib.format.open_memmap(tmp_path / "weight.npy", "w+", "float32", (3,))
    SGD(weight, lr=1).step(np.ones(3))
    weight.flush()
    assert_array_equal(np.load(tmp_path / "weight.npy"), [-1, -1, -1])


LINE = np.zeros(10)


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ([], "no weights"),
        ([LINE, LINE], "0 and 1 share memory"),
        ({"a": LINE[::2], "b": LINE[1:2], "c": LINE[8:]}, "'a' and 'c' share memory"),
        (as_strided(LINE, (4, 3), (8, 8)), "with each other"),
        (as_strided(LINE, (4,), (0,)), "with each other"),
        (np.frombuffer(bytes(16)), "read-only"),
        (np.zeros(3, int), "int"),
        (np.ma.zeros(3), "MaskedArray"),
        ([1.0, 2.0], "only a NumPy array"),
    ],
)
def test_weights_that_cannot_be_updated_are_refused(params, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        SGD(params)


@pytest.mark.parametrize(
    ("gradients", "cause"),
    [
        ([np.ones(2)], "2 weights, but 1 gradients"),
        ([np.ones(2), np.ones(1)], r"shape \(2,\), but its gradient has \(1,\)"),
        ([np.ones(2), np.ones(2, complex)], "complex"),
        ([np.ones(2), np.ma.masked_all(2)], "masked"),
        (np.ones((2, 2)), "must be too"),
        ({0: np.ones(2), 1: np.ones(2)}, "must be too"),
    ],
)
def test_a_bad_gradient_changes_nothing(gradients, cause):
    weights = [np.ones(2, "float32"), np.ones(2)]
    optimizer = NAdam(weights)
    with pytest.raises((ValueError, TypeError), match=cause):
        optimizer.step(gradients)
    assert_array_equal(weights, 1)
    assert optimizer.state_dict()["0.step"] == 0


def test_gradients_are_matched_by_name():
    weights = {"a": np.zeros(1), "b": np.zeros(1)}
    optimizer = SGD(weights, lr=1)
    optimizer.step({"b": [2], "a": [1]})
    assert_array_equal([weights["a"], weights["b"]], [[-1], [-2]])
    with pytest.raises(ValueError, match=r"\['b', 'c'\]"):
        optimizer.step({"a": [1], "c": [1]})


def test_a_weight_cannot_be_moved_or_written_once_frozen():
    weight = np.zeros(4)
    optimizer = SGD(weight)
    with pytest.raises(ValueError, match="cannot resize"):
        weight.resize(100_000, refcheck=False)
    weight.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        optimizer.step(np.ones(4))
    assert_array_equal(weight, 0)


def test_steps_from_several_threads_all_count():
    weight = np.zeros(50_000)
    optimizer = SGD(weight, lr=1)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda k: optimizer.step(np.full(50_000, float(k))), range(100)))
    assert_allclose(weight, -sum(range(100)))
