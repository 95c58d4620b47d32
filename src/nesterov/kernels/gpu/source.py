"""Writes a pass out as Triton source. `print(Source(operands, one_pass))` shows what runs."""

from collections.abc import Iterable, Iterator, Sequence
from textwrap import indent

from ..graph import IDENTITIES, Pass
from ..nodes import BLOCK, ITEM_SIZES, Node, Operand, Scope
from ..table import CHUNK, LENGTH, SETTINGS_AT, rows_for, settings_of
from .expressions import Assignments, lowered, type_of

PREPARE_LANES = 64
TILE = 2048
TAIL_TILE = 512
"""Masked accesses take a register for each element's address. A smaller tile keeps that from lowering occupancy."""

MODULE = """\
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
        length = tl.minimum(tl.load({length}) - start, {chunk}).to(tl.int32)
{setup}
        aligned_length = tl.where((({addresses}) & 15) == 0, length // {tile} * {tile}, 0)
        at = length * 0
        while at < aligned_length:
{aligned_tile}
            at += {tile}
        while at < length:
{masked_tile}
            at += {tail_tile}
{finish}
"""


class Source:
    def __init__(self, operands: Sequence[Operand], one_pass: Pass) -> None:
        self._pass, self._rows, self._settings = one_pass.rewritten(lowered), rows_for(operands), settings_of(operands)
        self._coefficients = {node: f"c{slot}" for slot, node in enumerate(self._pass.coefficients(), 1)}
        self._arrays = {operand: f"at{place}" for place, operand in enumerate(self._pass.array_operands())}
        self.row_length = 1 + len(self._coefficients)

    def __str__(self) -> str:
        return MODULE.format(
            lanes=PREPARE_LANES,
            row_length=self.row_length,
            length=self._cell(LENGTH),
            chunk=CHUNK,
            tile=TILE,
            tail_tile=TAIL_TILE,
            addresses=" | ".join(["start", *(name for operand, name in self._arrays.items() if _must_align(operand))]),
            prologue=_block(self._prologue(), 1),
            setup=_block(self._setup(), 2),
            aligned_tile=_block(self._tile("a", TILE, aligned=True), 3),
            masked_tile=_block(self._tile("m", TAIL_TILE, aligned=False), 3),
            finish=_block(self._finish(), 2),
        )

    def _cell(self, operand: Operand) -> str:
        return f"table + {self._rows.index(operand)} * columns + column"

    def _prologue(self) -> Iterator[str]:
        def read(address: str) -> str:
            return f"tl.load({address}, mask=live, other=0)"

        def load(node: Node) -> str:
            if node.scope == Scope.SCALAR:
                return read(_pointer(read(self._cell(node.detail)), node.dtype))
            if node.scope == Scope.SETTING:
                cell = f"table + {read(self._cell(SETTINGS_AT))} + {self._settings.index(node.detail)}"
                return f"{read(cell)}.to(tl.float64, bitcast=True)"
            return f"{read(self._cell(node.detail))}.to(tl.float64, bitcast=True)"

        name = Assignments("s", {}, load, f"[{PREPARE_LANES}]")  # the interpreter cannot broadcast a comparison
        outputs = [name(node) for node in (self._pass.proceed, *self._coefficients)]
        counters = {operand: name(node) for operand, node in self._pass.counters.items()}
        yield from name.lines
        for slot, output in enumerate(outputs):  # a float64 holds every other dtype exactly
            yield f"tl.store(row + {slot}, {output}.to(tl.float64), mask=live)"
        for operand, counter in counters.items():
            target = _pointer(read(self._cell(operand)), operand.dtype)
            yield f"tl.store({target}, {counter}, mask=live & {outputs[0]})"

    def _setup(self) -> Iterator[str]:
        for slot, (node, name) in enumerate(self._coefficients.items(), 1):
            yield f"{name} = tl.load(row + {slot}).to({type_of('float32' if node.dtype == 'bool' else node.dtype)})"
        for operand, name in self._arrays.items():
            yield f"{name} = tl.load({self._cell(operand)}) + {_bytes_before('start', operand)}"
        for place, reduction in enumerate(self._pass.reductions):
            yield f"total{place} = tl.full([], float('{IDENTITIES[reduction.op]}'), tl.float64)"

    def _tile(self, prefix: str, size: int, aligned: bool) -> Iterator[str]:
        blocks, elements = f"{prefix}_blocks", f"{prefix}_elements"
        yield f"{blocks} = tl.arange(0, {size // BLOCK})[:, None]"
        yield f"{elements} = {blocks} * {BLOCK} + tl.arange(0, {BLOCK})[None, :]"

        def place(operand: Operand, aligned: bool = aligned) -> str:
            pointer = _pointer(f"({self._arrays[operand]} + {_bytes_before('at', operand)})", operand.dtype)
            if operand.scope == Scope.BLOCK:
                return f"{pointer} + {blocks}"
            # Triton knows nothing of an address that it read from memory, and would load one element at a time.
            return f"tl.multiple_of({pointer}, 16) + {elements}" if aligned else f"{pointer} + {elements}"

        def mask(operand: Operand, other: str = "") -> str:
            offsets = f"{blocks} * {BLOCK}" if operand.scope == Scope.BLOCK else elements
            return "" if aligned else f", mask=at + {offsets} < length{other}"

        def load(node: Node) -> str:
            if node.op == "index":
                return f"start.to(tl.int32) + at + {elements}"
            if aligned and node.detail.name == "grad":
                return "gradient"
            return f"tl.load({place(node.detail)}{mask(node.detail, ', other=0')})"

        if aligned and (grad := next((operand for operand in self._arrays if operand.name == "grad"), None)):
            yield f"if ({self._arrays[grad]} & 15) == 0:"
            yield f"    gradient = tl.load({place(grad)})"
            yield "else:"
            yield f"    gradient = tl.load({place(grad, aligned=False)})"

        # Triton's interpreter cannot broadcast a mask, so one that the prologue left is compared at full size.
        masks = {
            node: f"(tl.broadcast({name}, {elements})[0] != 0)"
            for node, name in self._coefficients.items()
            if node.dtype == "bool"
        }
        name = Assignments(prefix, self._coefficients | masks, load)
        results = {operand: name(node) for operand, node in self._pass.arrays.items()}
        reduced = [(reduction.op, name(reduction.of)) for reduction in self._pass.reductions]
        yield from name.lines
        for operand, result in results.items():
            yield f"tl.store({place(operand)}, {result}{mask(operand)})"
        for number, (op, values) in enumerate(reduced):
            if not aligned:
                yield f"{values}_in = tl.where(at + {elements} < length, {values}, float('{IDENTITIES[op]}'))"
            yield from _reduce(op, f"total{number}", values if aligned else f"{values}_in")

    def _finish(self) -> Iterator[str]:
        for place, reduction in enumerate(self._pass.reductions):
            part = f"(tl.load({self._cell(reduction.parts)}) + {_bytes_before('start', reduction.parts)})"
            yield f"tl.store({_pointer(part, 'float64')}, total{place})"


def _must_align(operand: Operand) -> bool:
    """DDP's buckets put gradients at any address, so a gradient's alignment decides only how it is read itself."""
    return operand.scope == Scope.ELEMENT and operand.name != "grad"


def _reduce(op: str, total: str, values: str) -> Iterator[str]:
    if op == "sum":
        yield f"{total} += tl.sum({values}).to(tl.float64)"
    else:  # `tl.max` passes over NaN, so a sum carries it
        yield f"{total} = tl.maximum({total}, tl.max({values}).to(tl.float64), propagate_nan=tl.PropagateNan.ALL)"
        yield f"{total} += tl.sum(tl.where({values} != {values}, {values}, 0)).to(tl.float64)"


def _bytes_before(element: str, operand: Operand) -> str:
    elements_per_value = {Scope.ELEMENT: 1, Scope.BLOCK: BLOCK, Scope.CHUNK: CHUNK}[operand.scope]
    return f"{element} // {elements_per_value} * {ITEM_SIZES[operand.dtype]}".replace(" // 1 ", " ")


def _pointer(address: str, dtype: str) -> str:
    return f"{address}.to(tl.pointer_type({type_of(dtype)}))"


def _block(lines: Iterable[str], depth: int) -> str:
    return indent("\n".join(lines), "    " * depth)
