"""The base of every optimizer here: torch's protocol around the engine."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from types import MappingProxyType
from typing import Any, TypeVar, overload

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nesterov import _torch_compat

from . import _averages, _loading, _saving, _weights, _wrappers
from ._base import RuleOptimizer
from ._engine.engine import Engine
from ._engine.recipe import Group, Reading
from ._engine.routing import paths
from ._engine.sharding import Processes
from ._gate import Gate
from ._groups import EXTRAS, Functions

_Loss = TypeVar("_Loss")
_Method = TypeVar("_Method", bound=Callable[..., Any])

_is_observed = _torch_compat.observation_test()


def hooked_on_demand(step: _Method) -> _Method:
    """torch's wrapper for hooks and the profiler takes as long as a small step, so skip it while both are idle."""
    observed = Optimizer.profile_hook_step(step)

    @wraps(step)
    def wrapper(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        # torch wraps a subclass's own `step`, and its hooks must not run twice.
        if _is_observed(self) and type(self).step is wrapper:
            return observed(self, *args, **kwargs)
        return step(self, *args, **kwargs)

    wrapper.hooked = True  # type: ignore[attr-defined]
    return wrapper  # type: ignore[return-value]


class FusedOptimizer(RuleOptimizer):
    """The keywords and methods that every optimizer of `nesterov.torch` has beyond torch's.

    `foreach` and `fused` choose an implementation, not a result, so they are accepted and the same kernel
    runs. As in torch, `fused=True` also takes unscaling and skipping over from `GradScaler`.

    Args:
        variant: Whose formula to follow. Each optimizer lists its choices.
        momentum_schedule: A function from the step t = 1, 2, ... to μ_t, in place of the variant's own. One of
            `nesterov.schedules` may be given by name.
        rounding: How 16-bit values are stored: "stochastic" (unbiased) or "nearest".
        state_dtype: `torch.float32`, `torch.bfloat16` or `torch.int8`, or the name of one. By default state follows
            the weights, except that float16 weights get float32 state.
        weight_correction: Keep 8 more bits of each bfloat16 weight.
        max_grad_norm: Clip the gradients' global norm, and skip any step whose norm is not finite.
        ema_decay: Keep a moving average of the weights.
        lazy: Given a sparse gradient, update only the rows that it names.
        look_ahead: Take each gradient this far ahead, along the mean of the recent moves. 0.3 to 0.6 is usual.
        look_ahead_decay: The decay of that mean, by default 0.99.
        cautious_decay: Apply decoupled weight decay only where the step does not oppose it.
    """

    _showing_average = _has_own_tensors = False
    _shown: Mapping[Tensor, Tensor] = MappingProxyType({})
    _backward_steps: Any = None

    def _adopt(self, extras: Mapping[str, Any], fused: bool | None = None) -> None:
        """Finish `__init__`, once torch's has checked its own arguments and built the groups."""
        self._refuse_unknown(extras)
        chosen = {key: value for key, value in extras.items() if value is not None and value != EXTRAS[key]}
        self._variant_was_chosen = "variant" in chosen
        variant = chosen.pop("variant", self._default_variant)
        if variant and (variant, self._default_variant) != ("torch", "torch"):
            chosen["variant"] = variant
        if fused is not None:
            chosen["fused"] = fused
        if fused and (self.defaults["foreach"] or self.defaults["differentiable"]):
            raise RuntimeError("fused=True cannot be combined with foreach=True or differentiable=True")
        for group in (self.defaults, *self.param_groups):
            group.update({**chosen, **group})
        self._gate, self._functions = Gate(), Functions()
        self._start()
        self._check_all([self.defaults])
        self._check_all(self.param_groups)
        self._check_correction()

    def _refuse_unknown(self, extras: Mapping[str, Any]) -> None:
        if unknown := extras.keys() - EXTRAS.keys():
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {min(unknown)!r}")

    def _start(self) -> None:
        """Set up what a pickle leaves out."""
        self._engine, self._recipes, self._is_constructed = Engine(), {}, True
        self._imported: dict[Tensor, int] = {}  # the version at which `load_float32_weights` left each weight
        self._partition: list[Processes | None] = []  # empty until a wrapper has been looked for
        _torch_compat.offer_to_unscale(self, bool(self.defaults.get("fused")))

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], _Loss]) -> _Loss: ...
    @hooked_on_demand
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. `closure` recomputes the loss and returns it."""
        if self._showing_average:
            raise RuntimeError("step() was called inside averaged_weights(), which would discard the update")
        loss = self._evaluate(closure)
        if torch.compiler.is_compiling():
            for arithmetic in self._update_outside_graph():
                arithmetic()
        else:
            self._update()
        return loss

    def _evaluate(self, closure: Callable[[], Any] | None) -> Any:
        if closure is None:
            return None
        with torch.enable_grad():
            return closure()

    def _is_creating_state(self) -> bool:
        """Distributed checkpoints do that with a step at a rate of 0, and give it no closure."""
        return not any(group["lr"] for group in self.param_groups)

    def _update(self, **how: Any) -> None:
        is_scaled, in_backward = "found_inf" in self.__dict__, self._backward_steps is not None
        if is_scaled and in_backward:  # GradScaler sets that attribute for the length of a step
            raise RuntimeError("GradScaler cannot be used with step_in_backward, which has stepped on scaled gradients")
        if groups := self.param_groups:
            self._engine.step(
                groups, self.state, self._read_to_step, self._open_gate, is_scaled, not in_backward, **how
            )

    @torch.compiler.disable
    def _update_outside_graph(self) -> list[Callable[[], None]]:
        """A kernel is quicker than anything that torch would compile, so it gets only the plain path's work."""
        deferred: list[Callable[[], None]] = []
        self._update(deferred=deferred)
        return deferred

    def _read_to_step(self, group: Group) -> Reading:
        reading = self._read(group)
        is_global = reading.limit is not None or reading.recipe.buffers.averaged
        if is_global and not self._partition:
            remedy = "Leave them out, and set gradient_clipping in DeepSpeed's config"
            _wrappers.refuse_deepspeed(self, "max_grad_norm and ema_decay", remedy)
            wrapper = _wrappers.zero_redundancy_of(self)
            self._partition = [wrapper and _wrappers.partition_holders(wrapper)]
        if not reading.recipe.outline.is_elementwise:
            self._require_own_tensors("a rule that reads whole tensors")
        return reading

    def _require_own_tensors(self, feature: str) -> None:
        """Call it in a step, by when any wrapper exists."""
        if not self._has_own_tensors:
            _wrappers.refuse_deepspeed(self, feature, "Use FSDP2, or an optimizer such as NAdamW")
            self._has_own_tensors = True

    def _open_gate(self, limit: Any, squares: list[list[Any]], holders: Processes | None) -> tuple[Any, Any]:
        scaler = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        return self._gate.open(limit, squares, holders or next(iter(self._partition), None), *scaler)

    @torch.compiler.disable
    def zero_grad(self, set_to_none: bool = True) -> None:
        """As torch's, but it waits for a step of another thread: torch crashes if `.grad` is read as it is freed."""
        with self._engine.lock():
            super().zero_grad(set_to_none)

    def paths(self) -> dict[Tensor, str]:
        """How each parameter would be stepped now: "cpu", "gpu", or "plain: " and the reason."""
        listed = [(p, recipe) for g in self.param_groups for recipe in [self._read(g).recipe] for p in g["params"]]
        return paths(listed, self.state)

    @property
    def grad_norm(self) -> Tensor | None:
        """With `max_grad_norm`, the last step's gradient norm before clipping."""
        norm = self._gate.norm
        return (
            norm if norm is None or isinstance(norm, Tensor) else torch.tensor(norm, dtype=torch.float64, device="cpu")
        )

    @property
    def skipped_steps(self) -> int:
        """Steps that the optimizer skipped because gradients were not finite. Reading it waits for the device."""
        return int(self._gate.skipped)

    @contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Within this context, the parameters hold the averages that `ema_decay` keeps."""
        was_showing, shown = self._showing_average, self._shown
        try:
            self._showing_average, self._shown = True, shown if was_showing else self._find_averages()
            with _averages.showing(self, self._shown):
                yield
        finally:
            self._showing_average, self._shown = was_showing, shown

    def averaged_state_dict(self, model: nn.Module, batches: Iterable[Any] | None = None) -> dict[str, Any]:
        """As `model.state_dict()`, but float32 copies that hold the averages. The model stays as it is.

        Batch norm's statistics belong to the training weights, so they are computed anew from `batches`. A batch is
        the model's input, a tuple that starts with it, or a dict of the model's keyword arguments.
        """
        with self.averaged_weights():
            return _averages.exported(model, self, self._shown, batches)

    def _find_averages(self) -> dict[Tensor, Tensor]:
        return _averages.averages_of(self)

    def load_float32_weights(self, model: nn.Module, weights: Mapping[str, Any]) -> None:
        """As `model.load_state_dict(weights)`, but `weight_correction` keeps 8 bits that bfloat16 would drop."""
        self._require_training_weights("what load_float32_weights() loads would be discarded")
        imported = _weights.import_float32(model, weights, self._recipes_of(self.param_groups), self.state)
        self._imported = {param: _torch_compat.version_reader()(param) for param in imported}

    def float32_weights(self, model: nn.Module) -> dict[str, Any]:
        """As `model.state_dict()`, but in float32 and with the bits that `weight_correction` holds."""
        self._require_training_weights("the extra bits do not belong to the weights; use averaged_state_dict()")
        return _weights.export_float32(model, self._recipes_of(self.param_groups), self.state)

    def _require_training_weights(self, otherwise: str) -> None:
        if self._showing_average:
            raise RuntimeError(f"inside averaged_weights(), {otherwise}")

    @torch.compiler.disable
    def state_dict(self) -> dict[str, Any]:
        self._require_training_weights(_NO_CHECKPOINT)
        with self.register_state_dict_post_hook(self._make_portable, prepend=True):
            return super().state_dict()

    def _make_portable(self, _: Optimizer, packed: dict[str, Any]) -> None:
        _saving.make_portable(self, packed, self._gate)

    def stock_state_dict(self) -> dict[str, Any]:
        """A state dict for the class of the same name in `torch.optim`, whatever format the state has here.

        It leaves out the average and the weights' extra bits. See `averaged_state_dict` and `float32_weights`.
        """
        return _saving.to_stock(self, self.state_dict())

    @torch.compiler.disable
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of this library or of torch. If it does not fit, raise and change nothing."""
        self._require_training_weights("the weights that go with a checkpoint would be discarded")
        version = _torch_compat.version_reader()
        imported = {param for param, then in self._imported.items() if version(param) == then}
        _loading.load(self, state_dict, super().load_state_dict, self._gate, imported)

    def __getstate__(self) -> dict[str, Any]:
        self._require_training_weights(_NO_CHECKPOINT)
        own = {name: getattr(self, name) for name in ("_gate", "_functions", "_variant_was_chosen")}
        return super().__getstate__() | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        Optimizer.__setstate__(self, state)  # torch's subclasses would look for the keys of their own variant
        if not self._is_constructed:
            vars(self).setdefault("_functions", Functions())
            self._start()


_NO_CHECKPOINT = "a checkpoint would lack the weights that training goes on from; save it outside"
