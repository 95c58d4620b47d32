"""Every private name of torch that the library uses, each with what happens if it is gone or misbehaves."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ._fallbacks import give_up


def _found(module: str, name: str, family: str | None = None) -> Any:
    try:
        return attrgetter(name)(import_module(module))
    except (ImportError, AttributeError) as error:
        give_up(family or f"{module}.{name}", error)
        return None


def described_guard(tensors: Sequence[Any]) -> Callable[..., bool]:
    """`guard` in Python, which also takes sparse tensors and subclasses."""
    expected = [*map(_description, tensors)]
    return lambda *others: [*map(_description, others)] == expected


def _description(t: Any) -> Any:
    if not isinstance(t, Tensor):
        return None
    strides = t.stride() if t.layout == torch.strided else t.layout
    return type(t), t.dtype, t.device, t.shape, strides, t.is_conj(), t.is_neg(), is_zero_tensor(t)


def guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A check that other tensors have the type, dtype, device, sizes and strides of these. It keeps none alive."""
    has_repeats = len({*map(id, tensors)}) < len(tensors)  # torch's guard fails any tensor that it meets twice
    return described_guard(tensors) if has_repeats else _guard_maker()(tensors)


@cache
def _guard_maker() -> Callable[[Sequence[Tensor]], Callable[..., bool]]:
    if (guards := _found("torch._C._dynamo.guards", "TensorGuards")) is None:
        return described_guard

    def native(tensors: Sequence[Tensor]) -> Any:
        return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check

    try:
        if not _tells_tensors_apart(native):
            raise RuntimeError("it does not tell tensors apart")
    except Exception as error:
        give_up("torch._C._dynamo.guards.TensorGuards", error)
        return described_guard
    return native


def _tells_tensors_apart(make: Callable[[Sequence[Tensor]], Callable[..., bool]]) -> bool:
    usual = torch.zeros(2, 2, dtype=torch.complex64, device="cpu")
    others = [usual.t(), usual[:1], usual[0], usual.to(torch.complex128), usual.to("meta"), usual.conj(), None]
    check = make([usual, usual])
    return check(usual, usual.clone()) and not any(check(usual, other) or check(other, usual) for other in others)


def _on_lists(name: str) -> Callable[..., Any]:
    return _found("torch", f"_foreach_{name}", "torch's operations on lists") or partial(_looped, name)


def _looped(name: str, tensors: list[Tensor], *args: Any, **options: Any) -> list[Tensor]:
    def call(place: int, tensor: Tensor) -> Any:
        own = [arg[place] if isinstance(arg, list) else arg for arg in args]
        if name.startswith("addc"):  # the methods take this by keyword alone
            return getattr(tensor, name)(*own[:2], value=own[2])
        if name.startswith(("maximum", "minimum")):  # as methods, these take no number and none is in place
            return getattr(tensor, name.replace("maximum", "clamp_min").replace("minimum", "clamp_max"))(*own)
        return getattr(tensor, name)(*own, **options)

    return [call(place, tensor) for place, tensor in enumerate(tensors)]


_ARITHMETIC = ("add", "mul", "div", "addcmul", "addcdiv", "lerp", "maximum", "minimum", "clamp_min", "clamp_max")
_FUNCTIONS = ("abs", "sqrt", "floor", "exp", "log", "tanh", "sign")
FOREACH = {
    name: _on_lists(name)
    for name in ("copy_", "norm", *(name + suffix for name in (*_ARITHMETIC, *_FUNCTIONS) for suffix in ("", "_")))
}
"""`torch._foreach_NAME`, or a loop over the tensors' method of that name."""


def is_zero_tensor(tensor: Tensor) -> bool:
    """Autograd's zeros that have no memory. If they cannot be told, they are refused as freed."""
    return bool(_IS_ZERO_TENSOR(tensor))


_IS_ZERO_TENSOR = getattr(Tensor, "_is_zerotensor", lambda _: False)


@cache
def version_reader() -> Callable[[Tensor], int]:
    """Reads the count of a tensor's in-place changes. If there is none, only a replaced tensor is noticed."""
    return attrgetter("_version") if _found("torch", "Tensor._version") else lambda _: 0


def sparse_parts(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values as they are. The public way to them sorts them first."""
    if _has_raw_parts():
        return sparse._indices(), sparse._values()
    sparse = sparse.coalesce()
    return sparse.indices(), sparse.values()


@cache
def _has_raw_parts() -> bool:
    return bool(_found("torch", "Tensor._indices") and _found("torch", "Tensor._values"))


def library_path() -> str:
    """A library through which torch's OpenMP runtime can be found."""
    return str(_found("torch._C", "__file__"))


@cache
def observation_test() -> Callable[[torch.optim.Optimizer], Any]:
    """Tells whether a step has hooks or is being profiled. If that cannot be told, it is assumed."""
    before, after = (_found("torch.optim.optimizer", f"_global_optimizer_{when}_hooks") for when in ("pre", "post"))
    profiler = torch.autograd.profiler

    def is_observed(optimizer: Any) -> Any:
        own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        return own or before or after or profiler._is_profiler_enabled

    try:
        is_observed(torch.optim.SGD([torch.zeros(0)]))
    except AttributeError as error:
        give_up("torch's record of step hooks", error)
        return lambda _: True
    return is_observed if None not in (before, after) else lambda _: True


def offer_to_unscale(optimizer: Any, offers: bool) -> None:
    """If `GradScaler` stops reading this, it unscales and skips by itself."""
    optimizer._step_supports_amp_scaling = offers


def mark_as_stepped(optimizer: Any) -> None:
    """If schedulers stop reading this, they warn that no step was taken."""
    optimizer._opt_called = True


def after_backward(callback: Callable[[], None]) -> bool:
    """Have the running backward pass call this at its end, or drop it if it fails. False means that it cannot."""
    queue, running_node = _backward_functions()
    if queue and running_node:
        queue(partial(_at_end, callback))
    return bool(queue and running_node)


def _at_end(callback: Callable[[], None]) -> None:
    _, running_node = _backward_functions()
    if (node := running_node()) is None:
        callback()
        return
    waiting = [callback]  # as under reentrant checkpointing, this pass ran within a node of another

    def in_outer_pass(*_: Any) -> None:
        if waiting:
            after_backward(waiting.pop())

    node.register_hook(in_outer_pass)


@cache
def _backward_functions() -> tuple[Any, Any]:
    queue = _found("torch.autograd", "Variable._execution_engine.queue_callback")
    return queue, _found("torch._C", "_current_autograd_node")


def is_fsdp1_shard(param: Tensor) -> bool:
    """FSDP1 is frozen, so its marks will not change."""
    return bool(getattr(param, "_fsdp_flattened", False) or getattr(param, "_is_flat_param", False))
