"""The back end that takes anything: a program called directly on torch tensors."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .graph import BLOCK, Program


class TorchOps:
    """The `xp` of the plain path. `graph.Tracer` documents the names."""

    float64, float32, float16, bfloat16 = torch.float64, torch.float32, torch.float16, torch.bfloat16
    int32, int16, int8, uint8 = torch.int32, torch.int16, torch.int8, torch.uint8
    sqrt, floor, isnan = torch.sqrt, torch.floor, torch.isnan

    @staticmethod
    def astype(x: Any, dtype: torch.dtype) -> Tensor:
        return x.to(dtype) if isinstance(x, Tensor) else torch.full((), x, dtype=dtype, device="cpu")

    @staticmethod
    def scalar(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        # Python's arithmetic is far quicker than torch's, where it costs no gradient and no wait.
        on_host = x.is_cpu and type(x) is Tensor and not x.requires_grad and not torch.compiler.is_compiling()
        return x.item() if on_host else x.double()

    @staticmethod
    def bitcast(x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.view(dtype)

    @staticmethod
    def where(condition: Any, a: Any, b: Any) -> Any:
        if not isinstance(condition, Tensor):
            return a if condition else b
        if not isinstance(a, Tensor) and not isinstance(b, Tensor):  # torch would make these float32
            a = torch.full_like(condition, a, dtype=torch.float64)
        return torch.where(condition, a, b)

    @staticmethod
    def maximum(a: Tensor, b: Any) -> Tensor:
        return torch.maximum(a, b) if isinstance(b, Tensor) else a.clamp(min=b)

    @staticmethod
    def minimum(a: Tensor, b: Any) -> Tensor:
        return torch.minimum(a, b) if isinstance(b, Tensor) else a.clamp(max=b)

    @staticmethod
    def block_max(x: Tensor) -> Tensor:
        return torch.nn.functional.pad(x.reshape(-1), (0, -x.numel() % BLOCK)).view(-1, BLOCK).amax(1)

    @staticmethod
    def spread(per_block: Tensor, like: Tensor) -> Tensor:
        return per_block.reshape(-1).repeat_interleave(BLOCK)[: like.numel()].view(like.shape)


def run(program: Program, tensors: Mapping[str, Tensor], numbers: Mapping[str, Any]) -> None:
    """Run a program on one tensor's operands, whose elements are numbered in row-major order."""
    # Autograd keeps the inputs, which are about to be overwritten.
    inputs = {name: t.clone() if torch.is_grad_enabled() else t for name, t in tensors.items()}
    weight = tensors["weight"]
    if any(t.element_size() < 4 for name, t in tensors.items() if name != "grad"):
        inputs["index"] = torch.arange(weight.numel(), device=weight.device).int().view(weight.shape)
    outputs = program(TorchOps, {**numbers, **inputs})
    proceed = outputs.pop("proceed", None)
    for name, value in outputs.items():
        if name in tensors:
            target = tensors[name]
            if target.dim() and value.shape != target.shape:  # a shard may have more scales than blocks
                target = target.view(-1)[: len(value)]
            if proceed is not None:
                value = torch.where(proceed.to(target.device), value, target.clone())
            target.copy_(value) if isinstance(value, Tensor) else target.fill_(value)
