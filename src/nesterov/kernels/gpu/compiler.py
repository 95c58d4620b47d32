"""Hands generated source to Triton."""

import hashlib
import linecache
from functools import cache
from typing import Any, NamedTuple

from ..graph import ITEM_SIZES, Graph, Scope
from .source import TILE, source_for


class Kernels(NamedTuple):
    prepare: Any
    work: Any
    warps: int


@cache
def compile_graph(graph: Graph) -> Kernels:
    source = source_for(graph)
    name = f"nesterov_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    filename = f"<{name}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)  # Triton reads it
    namespace: dict[str, Any] = {"__name__": name}
    exec(compile(source, filename, "exec"), namespace)
    # Each of a warp's 32 threads gets 16 bytes of the narrowest operand.
    narrowest = min(2, *(ITEM_SIZES[operand.dtype] for operand in graph.in_scope(Scope.ELEMENT)))
    return Kernels(namespace["prepare"], namespace["work"], TILE * narrowest // 16 // 32)
