"""Writes a graph out as Triton source. `print(source_for(graph))` shows what runs."""

from collections.abc import Callable, Iterable, Iterator
from textwrap import indent

from ..graph import BLOCK, ITEM_SIZES, Graph, Node, Operand, Scope
from ..table import CHUNK

PREPARE_LANES = 64
TILE = 2048

_OPERATIONS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "pow": "tl.exp({1} * tl.log({0}))",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "shl": "{0} << {1}",
    "shr": "{0} >> {1}",
    "greater": "{0} > {1}",
    "isnan": "{0} != {0}",
    "abs": "tl.abs({0})",
    "sqrt": "tl.sqrt({0})",
    "floor": "tl.floor({0})",
    "where": "tl.where({0}, {1}, {2})",
    "astype": "{0}.to({type})",
    "bitcast": "{0}.to({type}, bitcast=True)",
    "block_max": "tl.max({0}, axis=1, keep_dims=True)",
}

_MODULE = """\
import triton
import triton.language as tl

@triton.jit(do_not_specialize=["columns"])
def prepare(table, coefficients, columns):
    column = tl.program_id(0) * {lanes} + tl.arange(0, {lanes})
    live = column < columns
    row = coefficients + column * {row_length}
{prologue}

@triton.jit(do_not_specialize=["columns"])
def work(table, coefficients, chunks, columns):
    column = tl.load(chunks + 2 * tl.program_id(0))
    start = tl.load(chunks + 2 * tl.program_id(0) + 1)
    row = coefficients + column * {row_length}
    if tl.load(row) != 0:
        length = tl.minimum(tl.load(table + {size_row} * columns + column) - start, {chunk}).to(tl.int32)
        blocks = tl.arange(0, {tile} // {block})[:, None]
        elements = blocks * {block} + tl.arange(0, {block})[None, :]
{setup}
        aligned_length = tl.where((({addresses}) & 15) == 0, length // {tile} * {tile}, 0)
        at = length * 0
        while at < aligned_length:
{aligned_tile}
            at += {tile}
        while at < length:
{masked_tile}
            at += {tile}
{finish}
"""


def source_for(graph: Graph) -> str:
    return _MODULE.format(
        lanes=PREPARE_LANES,
        row_length=1 + len(graph.coefficients),
        size_row=len(graph.operands),
        chunk=CHUNK,
        tile=TILE,
        block=BLOCK,
        addresses=" | ".join(f"{operand.name}_at" for operand in graph.in_scope(Scope.ELEMENT)),
        prologue=_block(_prologue(graph), 1),
        setup=_block(_setup(graph), 2),
        aligned_tile=_block(_tile(graph, aligned=True), 3),
        masked_tile=_block(_tile(graph, aligned=False), 3),
        finish=_block(_finish(graph), 2),
    )


class _Assignments:
    """Names each node once, after its arguments."""

    def __init__(self, prefix: str, names: dict[Node, str], load: Callable[[Node], str]) -> None:
        self._prefix, self._names, self._load = prefix, names, load
        self.lines: list[str] = []

    def __call__(self, node: Node) -> str:
        if node not in self._names:
            if node.op == "constant":  # a bare literal would be a float32
                literal = repr(node.detail) if "int" in node.dtype else f"float('{node.detail!r}')"
                expression = f"tl.full([], {literal}, {_type(node.dtype)})"
            elif node.args:
                expression = _OPERATIONS[node.op].format(*map(self, node.args), type=_type(node.dtype))
            else:
                expression = self._load(node)
            self._names[node] = f"{self._prefix}{len(self.lines)}"
            self.lines.append(f"{self._names[node]} = {expression}")
        return self._names[node]


def _prologue(graph: Graph) -> Iterator[str]:
    def cell(operand: Operand) -> str:
        return f"tl.load({_cell(graph, operand)}, mask=live, other=0)"

    def load(node: Node) -> str:
        if node.scope == Scope.NUMBER:
            return f"{cell(node.detail)}.to(tl.float64, bitcast=True)"
        return f"tl.load({_pointer(cell(node.detail), node.dtype)}, mask=live, other=0)"

    name = _Assignments("s", {}, load)
    outputs = [name(node) for node in (graph.proceed, *graph.coefficients)]
    counters = {operand: name(node) for operand, node in graph.counters.items()}
    yield from name.lines
    for slot, output in enumerate(outputs):  # a float64 holds every other dtype exactly
        yield f"tl.store(row + {slot}, {output}.to(tl.float64), mask=live)"
    for operand, counter in counters.items():
        yield f"tl.store({_pointer(cell(operand), operand.dtype)}, {counter}, mask=live & {outputs[0]})"


def _setup(graph: Graph) -> Iterator[str]:
    for slot, node in enumerate(graph.coefficients, 1):
        yield f"c{slot} = tl.load(row + {slot}).to({_type(node.dtype)})"
    for operand in graph.in_scope(Scope.ELEMENT, Scope.BLOCK, Scope.CHUNK):
        yield f"{operand.name}_at = tl.load({_cell(graph, operand)}) + {_bytes_before('start', operand)}"
    for operand in graph.in_scope(Scope.CHUNK):
        yield f"{operand.name} = tl.full([{TILE // BLOCK}, {BLOCK}], 0, {_type(graph.arrays[operand].dtype)})"


def _tile(graph: Graph, aligned: bool) -> Iterator[str]:
    def place(operand: Operand) -> str:
        pointer = _pointer(f"({operand.name}_at + {_bytes_before('at', operand)})", operand.dtype)
        if operand.scope == Scope.BLOCK:
            return f"{pointer} + blocks"
        # Triton knows nothing of an address that it read from memory, and would load one element at a time.
        return f"tl.multiple_of({pointer}, 16) + elements" if aligned else f"{pointer} + elements"

    def mask(operand: Operand, other: str = "") -> str:
        offsets = f"blocks * {BLOCK}" if operand.scope == Scope.BLOCK else "elements"
        return "" if aligned else f", mask=at + {offsets} < length{other}"

    def load(node: Node) -> str:
        if node.op == "index":
            return "start.to(tl.int32) + at + elements"
        return f"tl.load({place(node.detail)}{mask(node.detail, ', other=0')})"

    coefficients = {node: f"c{slot}" for slot, node in enumerate(graph.coefficients, 1)}
    name = _Assignments("a" if aligned else "m", coefficients, load)
    results = {operand: name(node) for operand, node in graph.arrays.items()}
    yield from name.lines
    for operand, result in results.items():
        if operand.scope == Scope.CHUNK:
            yield f"{operand.name} += {result}"
        else:
            yield f"tl.store({place(operand)}, {result}{mask(operand)})"


def _finish(graph: Graph) -> Iterator[str]:
    for operand in graph.in_scope(Scope.CHUNK):
        yield f"tl.store({_pointer(f'{operand.name}_at', 'float64')}, tl.sum({operand.name}.to(tl.float64)))"


def _cell(graph: Graph, operand: Operand) -> str:
    return f"table + {graph.operands.index(operand)} * columns + column"


def _bytes_before(element: str, operand: Operand) -> str:
    elements_per_value = {Scope.ELEMENT: 1, Scope.BLOCK: BLOCK, Scope.CHUNK: CHUNK}[operand.scope]
    return f"{element} // {elements_per_value} * {ITEM_SIZES[operand.dtype]}".replace(" // 1 ", " ")


def _pointer(address: str, dtype: str) -> str:
    return f"{address}.to(tl.pointer_type({_type(dtype)}))"


def _type(dtype: str) -> str:
    return "tl.int16" if dtype == "bfloat16" else f"tl.{dtype}"  # a graph only ever bitcasts bfloat16


def _block(lines: Iterable[str], depth: int) -> str:
    return indent("\n".join(lines), "    " * depth)
