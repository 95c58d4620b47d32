"""A CUDA device for tests: the real one with `--gpu`, and otherwise a simulated one.

The simulated device is host memory whose storage carries a mark. Tensors in such storage say that they are on "cuda",
so the library takes its CUDA branches, and Triton's interpreter runs its kernels. As on a real device, an operation
that mixes devices raises, and so does a wait for the device while a graph is captured.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from nesterov import _fallbacks
from nesterov.torch._engine import backends

CUDA, HOST = torch.device("cuda", 0), torch.device("cpu")
READS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "equal", "allclose"}
READS |= {"nonzero", "unique", "unique_consecutive", "masked_select"}  # the host needs the size of their results


class RealGpu:
    @contextmanager
    def without_waiting(self):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def capture(self, work):
        """Returns a function that replays it."""
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            work()
        return graph.replay


def storage_of(tensor):
    return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def is_marked(tensor, mark="is_on_device"):
    return getattr(storage_of(tensor), mark, False)


def marked(result, mark="is_on_device"):
    for tensor in tensors_in(result):
        setattr(storage_of(tensor), mark, True)
    return result


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class SimulatedGpu(TorchFunctionMode):
    waits = 0
    _may_wait = True
    _graph = None  # while one is captured, the functions that replay it

    @contextmanager
    def without_waiting(self):
        self._may_wait = False
        try:
            yield
        finally:
            self._may_wait = True

    def capture(self, work):
        """Operations run as they are recorded, and then every storage gets its old bytes back."""
        self._graph, self._bytes_before = (graph := []), {}
        try:
            with self.without_waiting():
                work()
        finally:
            self._graph = None

        @torch.no_grad()
        def replay(operations):
            with torch._C.DisableTorchFunction():
                for operation in operations:
                    operation()

        replay([partial(storage.copy_, before) for storage, before in self._bytes_before.items()])
        return partial(replay, graph)

    def launch(self, run, *args, **kwargs):
        with torch._C.DisableTorchFunction():
            assert all(map(is_marked, tensors_in(args))), "a kernel was given host memory"
            return run(*args, **kwargs) if self._graph is None else self._graph.append(partial(run, *args, **kwargs))

    def _wait(self, name):
        self.waits += 1
        if not self._may_wait:
            raise RuntimeError(f"{name} waits for the device")

    def __torch_function__(self, function, _, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        if name == "__get__":
            return self._attribute(function, *args)
        if name in ("to", "cpu"):
            return self._moved(*args, **kwargs, **({"device": HOST} if name == "cpu" else {}))
        if name == "pin_memory":
            assert self._graph is None, "memory cannot be pinned during a capture"
            return marked(args[0].clone(), "is_pinned")

        tensors = tensors_in((args, kwargs))
        uses_device = any(map(is_marked, tensors))
        target = torch.device(kwargs["device"]).type if kwargs.get("device") is not None else None
        if target == "cuda":
            kwargs["device"] = HOST
            if name == "tensor" or (name == "as_tensor" and not uses_device):
                self._wait(name)
        if name in ("copy_", "_foreach_copy_"):
            for to, source in zip(tensors_in(args[0]), tensors_in(args[1]), strict=True):
                self._check_copy(source, is_marked(to), kwargs.get("non_blocking"))
            return self._run(function, args, kwargs) if uses_device else function(*args, **kwargs)
        if uses_device:
            self._check_use(name, tensors, args)
        if target == "cuda" or (uses_device and target is None):
            return marked(self._run(function, args, kwargs))
        return function(*args, **kwargs)

    def _attribute(self, getter, tensor):
        name, value = getattr(getter.__self__, "__name__", None), getter(tensor)
        if not is_marked(tensor):
            return value
        return {"device": CUDA, "is_cuda": True, "is_cpu": False}.get(name, marked(value))  # autograd makes `.grad`

    def _moved(self, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        like = args[0] if args and isinstance(args[0], Tensor) else tensor
        to_device = is_marked(like) if device is None or like is not tensor else device.type == "cuda"
        self._check_copy(tensor, to_device, non_blocking)
        options = {"dtype": dtype, "memory_format": layout, "copy": copy or to_device != is_marked(tensor)}
        return marked(self._run(Tensor.to, [tensor], options)) if to_device else tensor.to(**options)

    def _check_copy(self, source, to_device, non_blocking):
        if is_marked(source) != to_device and not (non_blocking and (is_marked(source, "is_pinned") or not to_device)):
            self._wait("a copy between host and device")

    def _check_use(self, name, tensors, args):
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in READS or (name == "__getitem__" and any(x.dtype == torch.bool for x in tensors_in(args[1]))):
            self._wait(name)
        takes_host_scalars = name not in ("stack", "cat")
        if any(not is_marked(tensor) and (tensor.dim() or not takes_host_scalars) for tensor in tensors):
            raise RuntimeError(f"{name} expected all tensors to be on the same device")

    def _run(self, function, args, kwargs):
        if self._graph is None:
            return function(*args, **kwargs)
        inputs = tensors_in((args, kwargs))
        storages, versions = {*map(storage_of, inputs)}, [tensor._version for tensor in inputs]
        for storage in filter(lambda each: hasattr(each, "is_on_device"), storages):
            self._bytes_before.setdefault(storage, storage.clone())
        outputs = tensors_in(result := function(*args, **kwargs))
        are_new = [storage_of(output) not in storages for output in outputs]

        def again():
            for output, value, is_new in zip(outputs, tensors_in(function(*args, **kwargs)), are_new, strict=True):
                if is_new:
                    output.copy_(value)

        is_allocation = "empty" in function.__name__
        if not is_allocation and (any(are_new) or versions != [tensor._version for tensor in inputs]):
            self._graph.append(again)
        return result


@contextmanager
def simulated():
    interpreted = pytest.importorskip("triton.runtime.interpreter").InterpretedFunction
    gpu, run, generator = SimulatedGpu(), interpreted.run, torch.Generator
    stream = SimpleNamespace(record_event=lambda: SimpleNamespace(query=lambda: True))
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(interpreted, "run", lambda *args, **kwargs: gpu.launch(run, *args, **kwargs))
        patch.setattr(torch.cuda, "device_of", lambda tensor: nullcontext())
        patch.setattr(torch.cuda, "current_stream", lambda device: stream)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: gpu._graph is not None)
        patch.setattr(torch, "Generator", lambda device=None: generator())
        patch.setattr(_fallbacks, "failed", set())
        stack.callback(backends.backend_of_type.cache_clear)
        yield stack.enter_context(gpu)
