"""What a parameter group asks for, and a reader that asks again only when the group has changed."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import chain
from operator import is_, itemgetter
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor
from torch.nn.parameter import is_lazy

from nesterov.kernels.buffers import MIN_QUANTIZED, Buffers
from nesterov.kernels.formula import Formula, setting
from nesterov.kernels.graph import Program
from nesterov.kernels.nodes import BLOCK, Operand, Scope
from nesterov.kernels.tracing import Outline, outline

from .sharding import whole_elements
from .views import dtype_name

Group: TypeAlias = dict[str, Any]

params_of = itemgetter("params")

WEIGHT_DTYPES = ("float64", "float32", "bfloat16", "float16")
EMA_DECAY = Operand("ema_decay", "float64", Scope.SETTING)


def all_params(groups: Iterable[Group]) -> list[Tensor]:
    return [*chain.from_iterable(map(params_of, groups))]


class Sparse(Enum):
    """What happens to the rows that a sparse gradient leaves out."""

    REFUSED = auto()
    LAZY = auto()  # they keep their values and their moments
    AS_ZEROS = auto()  # they take a step with a gradient of zero
    AT_REST = auto()  # the same, for a rule under which they then stay still as long as their moments are zero


class Idle(NamedTuple):
    """What is done to a parameter that has no gradient."""

    program: Program
    applies: Callable[[Tensor, Mapping[str, Any]], bool]  # to a parameter with this state
    needs: tuple[str, ...] | None = None  # the state that it reads, if not all


@dataclass(frozen=True, eq=False)
class Recipe:
    """All but the numbers that may change at any step. Groups that ask for the same share one."""

    program: Program
    idle: Idle | None
    formula: Formula
    buffers: Buffers
    functions: Mapping[str, Any]
    tensor_settings: frozenset[str] = frozenset()  # those that lie on a device, or carry a gradient
    differentiable: bool = False
    capturable: bool | None = None  # None where the class has no such keyword
    sparse: Sparse = Sparse.REFUSED
    takes_dense: bool = True
    restarts_repeats: bool = False  # in its first step, a parameter that is listed twice starts afresh both times
    outline: Outline = field(init=False)
    place_of_rate: int | None = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "outline", outline(self.formula))
        places = {operand: place for place, operand in enumerate(self.settings())}
        object.__setattr__(self, "place_of_rate", places.get(setting("lr")))

    def settings(self) -> list[Operand]:
        return [*self.formula.settings(), *[EMA_DECAY] * self.buffers.averaged]

    def state_of(self, param: Tensor, has_grad: bool = True) -> dict[str, Operand]:
        if (dtype := dtype_name(param.dtype)) not in WEIGHT_DTYPES or is_lazy(param):
            return {}
        is_quantized = self.buffers.state_dtype == "int8" and param.numel() >= MIN_QUANTIZED
        state = self.buffers.beside(dtype, is_quantized and whole_elements(param) >= BLOCK)
        if has_grad or self.idle is None or self.idle.needs is None:
            return state
        return {name: operand for name, operand in state.items() if name in self.idle.needs}


class Reading(NamedTuple):
    """A group at one step."""

    recipe: Recipe
    numbers: tuple[float, ...]  # its settings in order, but for `tensors`
    tensors: dict[str, Tensor]
    limit: float | None = None  # of the gradient's norm
    copy: Group | None = None  # of the group, unless something in it can change in place


class Reader:
    def __init__(self) -> None:
        self._last: tuple[list[Any], list[Group | None], list[Reading]] = [], [], []

    def read(self, groups: Sequence[Group], read: Callable[[Group], Reading]) -> list[Reading]:
        """The same list as last time, if no group has changed."""
        lists, copies, readings = self._last
        # Comparing two different lists of parameters would compare all their elements.
        if not (all(map(is_, map(params_of, groups), lists)) and _equal(groups, copies)):
            before = readings if len(readings) == len(groups) else [None] * len(groups)
            readings = [
                (last and _with_new_rate(last, group)) or read(group)
                for last, group in zip(before, groups, strict=True)
            ]
            self._last = [*map(params_of, groups)], [reading.copy for reading in readings], readings
        return readings


def _with_new_rate(last: Reading, group: Group) -> Reading | None:
    """Most steps differ from the one before only in what a scheduler has set."""
    lr, place = group.get("lr"), last.recipe.place_of_rate
    if last.copy is None or type(lr) is not float or place is None:
        return None
    if not _equal(copy := last.copy | {"lr": lr, "params": group["params"]}, group):
        return None
    return Reading(last.recipe, (*last.numbers[:place], lr, *last.numbers[place + 1 :]), {}, last.limit, copy)


def _equal(one: Any, other: Any) -> bool:
    try:
        return bool(one == other)
    except (RuntimeError, ValueError):  # the user keeps arrays in a group
        return False
