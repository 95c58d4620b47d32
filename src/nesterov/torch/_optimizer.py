"""The base of every optimizer here: torch's protocol around a `Plan`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import Any, ClassVar, TypeVar, overload

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from nesterov.rules import Rule

from . import _backends, _checkpoint, _routing, _state, _weights
from ._gate import Gate, max_grad_norm
from ._plain import PlainRow
from ._plan import Plan, staged
from ._recipe import DEFAULT_EXTRAS, Group, Recipe, recipe_for
from ._row import Row, rows_of
from ._sharding import norm_group, share_of_norm

_Loss = TypeVar("_Loss")
_Method = TypeVar("_Method", bound=Callable[..., Any])

_OPTION_KEYS = (
    *("maximize", "decoupled_weight_decay", "differentiable", "capturable", "fused"),
    *("variant", "momentum_schedule", "rounding", "state_dtype", "weight_correction"),
)


def hooked_on_demand(step: _Method) -> _Method:
    """torch's wrapper for hooks and the profiler takes as long as a small step, so skip it while both are idle."""
    observed = Optimizer.profile_hook_step(step)

    @wraps(step)
    def wrapper(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        hooks = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        watched = hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks
        # torch wraps a subclass's own `step`, and its hooks must not run twice.
        if (watched or torch.autograd.profiler._is_profiler_enabled) and type(self).step is wrapper:
            return observed(self, *args, **kwargs)
        return step(self, *args, **kwargs)

    wrapper.hooked = True  # type: ignore[attr-defined]
    return wrapper  # type: ignore[return-value]


class FusedOptimizer(Optimizer):
    """The keywords and methods that every optimizer of `nesterov.torch` has beyond torch's.

    `foreach` and `fused` choose an implementation, not a result, so they are accepted and the same kernel
    runs. As in torch, `fused=True` also takes unscaling and skipping over from `GradScaler`.

    Args:
        variant: Whose formula to follow. Each optimizer lists its choices.
        momentum_schedule: A function from the step t = 1, 2, ... to μ_t, in place of the variant's own.
        rounding: How 16-bit values are stored: "stochastic" (unbiased) or "nearest".
        state_dtype: `torch.float32`, `torch.bfloat16` or `torch.int8`. By default state follows the weights,
            except that float16 weights get float32 state.
        weight_correction: Keep 8 more bits of each bfloat16 weight.
        max_grad_norm: Clip the gradients' global norm, and skip any step whose norm is not finite.
        ema_decay: Keep a moving average of the weights.
    """

    _default_variant: ClassVar[str] = "torch"
    _required_keys: ClassVar[tuple[str, ...]] = ("lr",)
    _fixed_options: ClassVar[Group] = {}

    def _rule(self, group: Group, **common: Any) -> Rule:
        raise NotImplementedError

    def _rule_options(self, group: Group) -> tuple[Any, ...]:
        """Whatever `_rule` reads from the group."""
        return ()

    def _numbers(self, group: Group) -> tuple[Any, ...]:
        """Values for the fields of `Hyper`, in order."""
        raise NotImplementedError

    def _recipe(self, group: Group) -> Recipe:
        variant = group.get("variant") or self._default_variant
        rule = self._rule(group, variant=variant, scheduled=group.get("momentum_schedule") is not None)
        decouples = "decoupled_weight_decay" in self.defaults  # elsewhere torch ignores that key
        return recipe_for(rule, group if decouples else {**group, "decoupled_weight_decay": False})

    def _options(self, group: Group) -> tuple[Any, ...]:
        switches = group.get("ema_decay") is None, group.get("max_grad_norm") is None
        return *map(group.get, _OPTION_KEYS), switches, self._rule_options(group)

    def _adopt(self, extras: Mapping[str, Any], fused: bool | None = None) -> None:
        """Finish `__init__`, once torch's has checked its own arguments and built the groups."""
        self._refuse_unknown(extras)
        chosen = {key: value for key, value in extras.items() if value != DEFAULT_EXTRAS[key]}
        chosen.setdefault("variant", self._default_variant)
        if chosen["variant"] == self._default_variant == "torch":
            del chosen["variant"]
        if fused is not None:
            chosen["fused"] = fused
        if fused and (self.defaults["foreach"] or self.defaults["differentiable"]):
            raise RuntimeError("fused=True cannot be combined with foreach=True or differentiable=True")
        for group in (self.defaults, *self.param_groups):
            group.update({**chosen, **group})
            self._recipe(group)
        max_grad_norm(self.param_groups)
        self._check_correction()
        self._gate = Gate()
        self._reset()

    def _refuse_unknown(self, extras: Mapping[str, Any]) -> None:
        if unknown := extras.keys() - DEFAULT_EXTRAS.keys():
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {min(unknown)!r}")

    def _reset(self) -> None:
        self._plan: Plan | None = None
        self._showing_average = self._steps_in_backward = False
        self._step_supports_amp_scaling = bool(self.defaults.get("fused"))

    def _check_correction(self) -> None:
        asking = [group for group in self.param_groups if group.get("weight_correction")]
        dtypes = {param.dtype for group in asking for param in group["params"]}
        if torch.float16 in dtypes or (dtypes and torch.bfloat16 not in dtypes):
            raise ValueError(
                f"weight_correction=True needs bfloat16 weights, not {', '.join(sorted(map(str, dtypes)))}. "
                "Call model.bfloat16() first; optimizer.load_float32_weights() then restores the extra bits"
            )

    def add_param_group(self, param_group: Group) -> None:
        if hasattr(self, "_gate") and isinstance(param_group, dict):
            if self.param_groups and "max_grad_norm" in self.param_groups[0]:
                param_group.setdefault("max_grad_norm", self.param_groups[0]["max_grad_norm"])
            self._recipe({**self.defaults, **param_group})
            max_grad_norm([*self.param_groups, param_group])
        super().add_param_group(param_group)
        try:
            if hasattr(self, "_gate"):  # the constructor checks its groups together
                self._check_correction()
        except ValueError:
            self.param_groups.pop()
            raise

    def _rows(self) -> list[Row]:
        return rows_of(self, self.param_groups, self.state)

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
        grad_factor = self._update()
        for group in self.param_groups:
            if "ema_decay" in group and not self._steps_in_backward:
                self._average_idle(grad_factor)
                break
        return loss

    @_disable_dynamo
    def _average_idle(self, grad_factor: Tensor | None) -> None:
        _weights.average_idle(self.param_groups, self.state, grad_factor)

    def _evaluate(self, closure: Callable[[], Any] | None) -> Any:
        if closure is None:
            return None
        with torch.enable_grad():
            return closure()

    def _update(self) -> Tensor | None:
        """Take the step, and return the factor on its gradients if it had one."""
        if torch.compiler.is_compiling():
            return self._update_traceably(self._prepared_rows())
        if not self.param_groups:
            return None
        plan = self._plan = staged(self._plan, self, self.param_groups, self.state)
        factor = self._grad_factor(plan.params, plan.sums_of_squares) if plan.clips or self._is_scaled() else None
        plan.run(factor)
        return factor

    def _is_scaled(self) -> bool:
        return "found_inf" in self.__dict__  # GradScaler sets this for the length of a step

    def _grad_factor(self, params: list[Tensor], sums_of_squares: Callable[[], Any]) -> Tensor:
        limit = max_grad_norm(self.param_groups)
        device = params[0].device if params else torch.device("cpu")
        scaler = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        return self._gate.factor(device, limit, None if limit is None else sums_of_squares(), *scaler)

    def _update_traceably(self, rows: list[Row]) -> Tensor | None:
        steps = [PlainRow(row, self._numbers(self.param_groups[row.group]), row.position) for row in rows]
        factor = None
        if max_grad_norm(self.param_groups) is not None or self._is_scaled():
            params = [param for group in self.param_groups for param in group["params"]]
            group = norm_group(params)
            factor = self._grad_factor(
                params, lambda: ([step.sum_of_squares(share_of_norm(step.param, group)) for step in steps], group)
            )
        for step in steps:
            step.run(factor)
        return factor

    @_disable_dynamo
    def _prepared_rows(self) -> list[Row]:
        rows = [row for row in self._rows() if row.grad is not None]
        _state.prepare(rows, self.state)
        return rows

    def paths(self) -> dict[Tensor, str]:
        """How each parameter would be stepped now: "cpu", "gpu", or "plain: " and the reason."""
        rows = self._rows()
        return {
            row.param: f"plain: {obstacle}" if obstacle or not backend else backend.name
            for row, obstacle in zip(rows, _routing.obstacles(rows), strict=True)
            for backend in [_backends.backend_for(row.param.device)]
        }

    @property
    def grad_norm(self) -> Tensor | None:
        """With `max_grad_norm`, the last step's gradient norm before clipping."""
        return self._gate.norm

    @property
    def skipped_steps(self) -> int:
        """Steps that the optimizer skipped because gradients were not finite. Reading it waits for the device."""
        return int(self._gate.skipped)

    @contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Within this context, the parameters hold the averages that `ema_decay` keeps."""
        if all(group.get("ema_decay") is None for group in self.param_groups):
            raise ValueError("there is no average to show; construct the optimizer with ema_decay=")
        averages = {param: state["ema"] for param, state in self.state.items() if "ema" in state}
        was_showing = self._showing_average
        with _weights.restoring(list(averages)):
            try:
                self._showing_average = True
                with torch.no_grad():
                    for param, average in averages.items():
                        param.copy_(average)
                yield
            finally:
                self._showing_average = was_showing

    def load_float32_weights(self, model: nn.Module, weights: Mapping[str, Any]) -> None:
        """As `model.load_state_dict(weights)`, but `weight_correction` keeps 8 bits that bfloat16 would drop."""
        _weights.import_float32(model, weights, self._rows(), self.state)

    def float32_weights(self, model: nn.Module) -> dict[str, Any]:
        """As `model.state_dict()`, but in float32 and with the bits that `weight_correction` holds."""
        if self._showing_average:
            raise RuntimeError("inside averaged_weights() the extra bits do not belong to the weights")
        return _weights.export_float32(model, self._rows())

    @_disable_dynamo
    def state_dict(self) -> dict[str, Any]:
        with (
            self.register_state_dict_pre_hook(_checkpoint.settle),  # type: ignore[arg-type]
            self.register_state_dict_post_hook(_checkpoint.make_portable, prepend=True),  # type: ignore[arg-type]
        ):
            return super().state_dict()

    def stock_state_dict(self) -> dict[str, Any]:
        """A state dict for the class of the same name in `torch.optim`, whatever format the state has here.

        It leaves out the average and the weights' extra bits. See `averaged_weights` and `float32_weights`.
        """
        return _checkpoint.to_stock(self, self.state_dict())

    @_disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of this library or of torch. If it does not fit, raise and change nothing."""
        state_dict = state_dict.copy()
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            replacement = pre_hook(self, state_dict)
            state_dict = state_dict if replacement is None else replacement
        self.param_groups, self.state, skipped = _checkpoint.read(self, state_dict)  # type: ignore[assignment]
        self._gate.skipped.fill_(skipped)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_gate": self._gate}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Optimizer.__setstate__(self, state)  # torch's subclasses would look for the keys of their own variant
        self._reset()
