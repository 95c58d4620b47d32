"""NAdam's kernel in every storage format, against NumPy's evaluation of the same graph. This needs no torch."""

import copy
import os
import platform

import ml_dtypes  # noqa: F401  (it gives NumPy bfloat16)
import numpy as np
import pytest
from platforms.formats import FORMATS, LENGTHS, each_format

from nesterov.kernels import cpu, lowering
from nesterov.kernels.buffers import Buffers
from nesterov.kernels.evaluation import NUMPY, Evaluation
from nesterov.kernels.formula import split
from nesterov.kernels.graph import GRAD_FACTOR, graph_of
from nesterov.kernels.nodes import BLOCK, Operand, Scope
from nesterov.kernels.step import Step
from nesterov.kernels.table import settings_of
from nesterov.rules.adaptive import adam

FORMULA, NUMBERS, _ = split(adam, {"lr": 0.05, "weight_decay": 0.1, "decoupled_weight_decay": True, "nesterov": True})
ORDINAL, EMA_DECAY = Operand("ordinal", "float64", Scope.NUMBER), Operand("ema_decay", "float64", Scope.SETTING)
SETTINGS = {**dict(zip(FORMULA.settings(), NUMBERS, strict=True)), EMA_DECAY: 0.9}
CLIPPING_FACTOR, STEPS = 0.75, 3
GUARD = 7  # it fills the memory on either side of an array
# With subnormals flushed, QEMU 7.2 also reads those of float16 as zero. A real x86 processor does not.
FLUSHES_FLOAT16 = os.environ.get("EMULATED_PLATFORM") == "avx2"

WITH_BLOCKS = NUMPY._replace(
    operations={
        **NUMPY.operations,
        "is_normal": lowering.is_normal,
        "block_max": lambda x: np.maximum.reduceat(x, np.arange(0, x.size, BLOCK)),
        "spread": lambda x, like: np.repeat(x, BLOCK if np.ndim(x) else like.size)[: like.size],
    }
)


def graph_for(stored_as):
    if stored_as.weights == "float16" and not cpu.supports_float16():
        pytest.skip("this processor has no float16 kernel")
    buffers = Buffers(FORMULA, stored_as.state, stored_as.stochastic, stored_as.corrected, stored_as.averaged)
    arrays = [Operand(name, stored_as.weights, Scope.ELEMENT) for name in ("weight", "grad")]
    operands = *arrays, *buffers.beside(stored_as.weights, True).values(), ORDINAL, *SETTINGS
    step = Step(FORMULA, stochastic=stored_as.stochastic, measures_norm=stored_as.clipped)
    return graph_of(step, operands + (GRAD_FACTOR,) * stored_as.clipped)


def guarded_zeros(operand, length):
    """An odd margin also takes away the alignment that a vector would like."""
    count = {Scope.SCALAR: 1, Scope.BLOCK: -(-length // BLOCK), Scope.ELEMENT: length}[operand.scope]
    inside = np.full(count + 2 * (BLOCK + 1), GUARD, operand.dtype)[BLOCK + 1 : -BLOCK - 1]
    inside[:] = 0
    return inside


class KernelRun:
    def __init__(self, graph, threads=1, team=cpu.PYTHON_TEAM):
        self._graph, self._random = graph, np.random.default_rng(0)
        self._batch = cpu.CpuBatch(graph, LENGTHS, [0] * len(LENGTHS), team, threads)
        in_memory = [o for o in graph.operands if o.scope > Scope.NUMBER and o not in self._batch.scratch]
        self.tensors = [{o.name: guarded_zeros(o, length) for o in in_memory} for length in LENGTHS]
        for tensor, length in zip(self.tensors, LENGTHS, strict=True):
            tensor["weight"][:] = self._random.uniform(0.5, 4, length) * self._random.choice([-1, 1], length)
            tensor["mu_product"][:] = 1
        table = self._batch.table
        for operand in in_memory:
            table[operand.name] = [tensor[operand.name].ctypes.data for tensor in self.tensors]
        table[ORDINAL.name] = range(len(LENGTHS))
        table.write_settings(*[SETTINGS[operand] for operand in settings_of(graph.operands)])
        if graph.measure:
            self._batch.scratch[GRAD_FACTOR][:] = CLIPPING_FACTOR

    def draw_gradients(self):
        for tensor in self.tensors:
            grad = tensor["grad"]
            grad[:] = self._random.normal(size=grad.size)
            if FLUSHES_FLOAT16:
                grad[abs(grad) < np.finfo(np.float16).tiny] = 0

    def squared_norms(self):
        return self._batch.run(self._graph.measure)[0]

    def step(self):
        self._batch.run(self._graph.passes[-1])


def stepped_by_numpy(graph, tensor, ordinal):
    inputs = {o.name: number for o, number in {**SETTINGS, ORDINAL: ordinal, GRAD_FACTOR: CLIPPING_FACTOR}.items()}
    inputs |= {
        o.name: tensor[o.name][0 if o.scope == Scope.SCALAR else ...] for o in graph.operands if o.name in tensor
    }
    index = np.arange(tensor["weight"].size, dtype=np.int32)
    value = Evaluation(WITH_BLOCKS, lambda operand: inputs[operand.name] if operand else index)
    with np.errstate(all="ignore"):
        results = {operand.name: np.atleast_1d(value(node)) for operand, node in graph.passes[-1].stores.items()}
    return copy.deepcopy(tensor | results)


def assert_agrees(actual, expected, name):
    """A fused multiply-add changes the last bit, which tips a few roundings to the neighbouring value."""
    if actual.itemsize < 4:
        assert np.mean(actual != expected) < 0.01, name
    if actual.itemsize == 1:
        assert set((actual - expected).view(np.int8).tolist()) <= {-1, 0, 1}, name
        return
    tolerance = {"float64": 1e-14, "float32": 2e-6, "float16": 2**-10, "bfloat16": 2**-7}[actual.dtype.name]
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    cancelled = min(tolerance, 2e-6) * np.median(abs(expected))
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=cancelled, equal_nan=False, err_msg=name)


def joined(tensors):
    return {name: np.concatenate([tensor[name] for tensor in tensors]) for name in tensors[0]}


@each_format
def test_each_step_agrees_with_numpy_and_stays_inside_its_arrays(stored_as):
    run = KernelRun(graph := graph_for(stored_as))
    for _ in range(STEPS):
        run.draw_gradients()
        if stored_as.clipped:
            squares = [np.sum(tensor["grad"].astype(np.float64) ** 2) for tensor in run.tensors]
            np.testing.assert_allclose(run.squared_norms(), squares, rtol=1e-13)
        expected = joined([stepped_by_numpy(graph, tensor, ordinal) for ordinal, tensor in enumerate(run.tensors)])
        run.step()
        for name, actual in joined(run.tensors).items():
            assert_agrees(actual, expected[name], name)
    for array in (array for tensor in run.tensors for array in tensor.values()):
        assert (np.delete(array.base, np.s_[BLOCK + 1 : -BLOCK - 1]) == GUARD).all()


def bits_after_steps(stored_as, threads, team=cpu.PYTHON_TEAM):
    run, norms = KernelRun(graph_for(stored_as), threads, team), []
    for _ in range(STEPS):
        run.draw_gradients()
        norms += [*run.squared_norms()] if stored_as.clipped else []
        run.step()
    return norms, {name: array.tobytes() for name, array in joined(run.tensors).items()}


@each_format
def test_three_threads_give_the_bits_of_one(stored_as):
    assert bits_after_steps(stored_as, 3) == bits_after_steps(stored_as, 1)


@pytest.mark.skipif(platform.machine() != "aarch64", reason="check_torch.py uses torch's threads here")
def test_an_openmp_team_gives_the_bits_of_one_thread():
    team, stored_as = cpu.openmp_team("libgomp.so.1"), FORMATS["all-at-once"]
    assert team != cpu.PYTHON_TEAM
    assert bits_after_steps(stored_as, 3, team) == bits_after_steps(stored_as, 1)
