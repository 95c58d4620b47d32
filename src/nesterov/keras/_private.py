"""Every private name of Keras that is used here. Without them, steps are the same and only slower."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from typing import Any

import keras

from nesterov import _fallbacks

WHOLE_STEP = "Keras's _backend_update_step"
SCOPE_TEST = "Keras's in_stateless_scope"


class TakesWholeSteps(keras.optimizers.Optimizer):  # type: ignore[misc]
    """Is handed all the variables of a step at once, for as long as Keras does that."""

    @abstractmethod
    def _update_all(
        self, grads: Sequence[Any], variables: Sequence[Any], learning_rate: Any, one_by_one: Callable[[Any], None]
    ) -> None:
        """`one_by_one(grads)` is Keras's own way, which calls `update_step`."""

    def _backend_update_step(self, *args: Any, **kwargs: Any) -> Any:
        inherited = super()._backend_update_step
        match args:
            case ([*grads], [*variables], rate) if not kwargs and len(grads) == len(variables):
                return self._update_all(grads, variables, rate, lambda grads: inherited(grads, variables, rate))
        _fallbacks.give_up(WHOLE_STEP, "its arguments have changed")
        return inherited(*args, **kwargs)


def index_of_stand_in(optimizer: Any, variable: Any) -> int:
    """A `tf.distribute` strategy may pass `update_step` an object that no public name leads to."""
    if not hasattr(optimizer, "_get_variable_index"):
        raise ValueError(f"the optimizer was not built for {variable}")
    return int(optimizer._get_variable_index(variable))


@cache
def _scope_test() -> Callable[[], bool] | None:
    try:
        test: Callable[[], bool] = import_module("keras.src.backend.common.stateless_scope").in_stateless_scope
        with keras.StatelessScope(initialize_variables=False):
            if test() is True:
                return test
        reason: object = "it does not notice a StatelessScope"
    except Exception as error:
        reason = error
    _fallbacks.give_up(SCOPE_TEST, reason)
    return None


def may_be_stateless() -> bool:
    """Whether the tensors of variables may have to be left as they are."""
    test = _scope_test()
    return test is None or test()
