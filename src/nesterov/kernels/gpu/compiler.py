"""Hands generated source to Triton."""

import hashlib
import linecache
from functools import cache
from typing import Any, NamedTuple

from ..graph import Pass
from ..nodes import ITEM_SIZES, Operand, Scope
from .source import TILE, Source

# The hash of `dither` wraps around, and newer releases of Triton fuse no multiply-add unless they are asked to.
OPTIONS = {"sanitize_overflow": False, "enable_fp_fusion": True}


class Kernels(NamedTuple):
    prepare: Any
    work: Any
    warps: int
    row_length: int


@cache
def compiled(operands: tuple[Operand, ...], one_pass: Pass) -> Kernels:
    source = Source(operands, one_pass)
    text = str(source)
    name = f"nesterov_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    filename = f"<{name}>"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)  # Triton reads it
    namespace: dict[str, Any] = {"__name__": name}
    exec(compile(text, filename, "exec"), namespace)
    # Each of a warp's 32 threads gets 16 bytes of the narrowest operand.
    narrowest = min(2, *(ITEM_SIZES[o.dtype] for o in one_pass.array_operands() if o.scope == Scope.ELEMENT))
    return Kernels(namespace["prepare"], namespace["work"], TILE * narrowest // 16 // 32, source.row_length)
