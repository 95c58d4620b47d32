"""On Keras's torch back end, hands the variables to the kernels of `nesterov.torch`."""

from collections import defaultdict
from collections.abc import Sequence
from operator import is_
from typing import TYPE_CHECKING, Any

import torch
from keras import ops
from keras.src.backend.common.stateless_scope import in_stateless_scope
from torch import Tensor

from nesterov.kernels.buffers import Buffers
from nesterov.kernels.step import Step
from nesterov.torch._backends import counter_device
from nesterov.torch._plan import Plan, staged
from nesterov.torch._recipe import Group, Recipe

if TYPE_CHECKING:
    from ._optimizer import RuleOptimizer, Variable


class FusedStep:
    """Presents a Keras optimizer as parameter groups and state. Keras's variables remain the only record."""

    def __init__(self, optimizer: "RuleOptimizer", variables: Sequence["Variable"]) -> None:
        self._optimizer = optimizer
        self._variables = [v for v in variables if not optimizer._overwrite_variable_with_gradient(v)]
        self._plan: Plan | None = None
        self._groups: list[Group] = []

    @staticmethod
    def can_run() -> bool:
        return not (torch.compiler.is_compiling() or in_stateless_scope())

    def _arrange(self) -> None:
        optimizer, kinds = self._optimizer, defaultdict(list)
        for variable in self._variables:
            kinds[optimizer._use_weight_decay(variable), variable.dtype, variable.value.device].append(variable)

        self._groups, self._counters = [], []
        self._state: dict[Tensor, Any] = {}
        for (decays, dtype, device), members in kinds.items():
            params = [variable.value for variable in members]
            self._groups.append({"params": params, "decays": decays, "narrow": dtype.endswith("16")})
            # A kernel counts for each tensor, and Keras for all. As rows of one array, they are set at once.
            steps, products = torch.zeros((2, len(params)), dtype=torch.float64, device=counter_device(device))
            self._counters.append((steps, products))
            for variable, param, step, product in zip(members, params, steps, products, strict=True):
                moments = {name: slot.value for name, slot in optimizer._moments(variable).items()}
                self._state[param] = {**moments, "step": step, "mu_product": product}
        self._positions = {id(param): position for position, param in enumerate(self._state)}
        self._arranged = self._tensors()

    def _tensors(self) -> list[Tensor]:
        return [tensor for state in self._state.values() for tensor in state.values()]

    def run(self, grads: Sequence[Any], variables: Sequence["Variable"], learning_rate: Any) -> None:
        optimizer, params = self._optimizer, [variable.value for variable in variables]
        if not self._groups or not self._positions.keys() >= {*map(id, params)}:
            self._arrange()
        placed: list[Any] = [None] * len(self._positions)
        for param, grad in zip(params, grads, strict=True):
            position = self._positions[id(param)]
            if placed[position] is not None:
                raise ValueError("a variable is listed twice; pass it once, with the sum of its gradients")
            placed[position] = grad if isinstance(grad, Tensor) else ops.convert_to_tensor(grad)

        lr, product = _scalar(learning_rate), optimizer._mu_product
        for group in self._groups:
            decay = (optimizer.weight_decay or 0.0) if group["decays"] else 0.0
            group["numbers"] = optimizer._hyper(lr)._replace(weight_decay=decay)
            group["momentum_schedule"] = optimizer.momentum_schedule
        for steps, products in self._counters:
            steps.fill_(_scalar(optimizer.iterations))
            if product is not None:
                products.fill_(_scalar(product))

        self._plan, previous = staged(self._plan, self, self._groups, self._state, placed), self._plan
        self._plan.run()
        if product is not None:
            product.assign(_scalar(self._state[params[0]]["mu_product"]))
        if self._plan is not previous and not all(map(is_, self._tensors(), self._arranged)):
            self._hand_back(variables)

    def _hand_back(self, variables: Sequence["Variable"]) -> None:
        """A plan steps a copy of any state that is on another device or of another dtype than it needs."""
        for variable in variables:
            for name, slot in self._optimizer._moments(variable).items():
                slot.assign(self._state[variable.value][name])
        self._groups = []

    def _recipe(self, group: Group) -> Recipe:
        rule = self._optimizer._rule
        state_dtype = "float32" if group["narrow"] and rule.moments else None
        buffers = Buffers(rule, state_dtype, always_count=True)
        return Recipe(Step(rule, decoupled=True), buffers, group["momentum_schedule"])

    def _options(self, group: Group) -> tuple[Any, ...]:
        return (group["momentum_schedule"],)

    def _numbers(self, group: Group) -> tuple[Any, ...]:
        return tuple(group["numbers"])


def _scalar(number: Any) -> Any:
    """A Python number, unless fetching one would wait for a GPU whose kernel can read it in place."""
    number = getattr(number, "value", number)
    return number.item() if isinstance(number, Tensor) and not number.is_cuda else number
