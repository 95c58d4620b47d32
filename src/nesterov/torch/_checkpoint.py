"""State dicts: torch's format, with the additions that docs/checkpoints.md describes."""

import math
from collections import defaultdict
from collections.abc import Mapping
from copy import deepcopy
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from nesterov.kernels.graph import Scope
from nesterov.kernels.storage import scale_name
from nesterov.rules import Momentum
from nesterov.schedules import Schedule

from . import _state
from ._gate import max_grad_norm
from ._recipe import DEFAULT_EXTRAS, Group
from ._row import Row, rows_of
from ._views import is_sharded, local

if TYPE_CHECKING:
    from ._optimizer import FusedOptimizer

FORMAT = 1
_FORMAT_KEY, _SKIPPED_KEY, _CUSTOM_SCHEDULE = "nesterov_format", "skipped_steps", "custom"
_RULE_EXTRAS = ("variant", "momentum_schedule")


def settle(optimizer: "FusedOptimizer") -> None:
    """Apply option changes that no step has seen yet, so that what is saved agrees with itself."""
    for row in rows_of(optimizer, optimizer.param_groups, optimizer.state):
        if row.state and not _state.state_fault(row):
            _state.conform(row)


def make_portable(optimizer: "FusedOptimizer", saved: dict[str, Any]) -> None:
    """Turn what torch packed into plain data that `weights_only=True` accepts."""
    for group in saved["param_groups"]:
        group.update({key: _without_numpy(value) for key, value in group.items()})
        if isinstance(schedule := group.get("momentum_schedule"), Schedule):
            group["momentum_schedule"] = (schedule.name, *schedule.arguments)
        elif schedule is not None:
            group["momentum_schedule"] = _CUSTOM_SCHEDULE
        if group.get("max_grad_norm") is not None:
            group[_SKIPPED_KEY] = optimizer.skipped_steps
        if group.keys() & DEFAULT_EXTRAS.keys():
            group[_FORMAT_KEY] = FORMAT
        if group.get("capturable") or group.get("fused"):
            continue
        for key in group["params"]:  # torch would wait on every counter that it found on a device
            state = saved["state"].get(key, {})
            if far := [name for name in ("step", "mu_product") if getattr(state.get(name), "is_cuda", False)]:
                saved["state"][key] = {**state, **{name: state[name].cpu() for name in far}}


def _without_numpy(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_without_numpy, value))
    return value.item() if isinstance(value, np.generic) else value


def to_stock(optimizer: "FusedOptimizer", saved: dict[str, Any]) -> dict[str, Any]:
    """The same checkpoint with float moments, and without what torch has no place for."""
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    states = dict(saved["state"])
    for key, row in zip(keys, rows_of(optimizer, optimizer.param_groups, optimizer.state), strict=True):
        rule = row.recipe.buffers.rule
        sums_as_torch = rule.variant == "torch" or (isinstance(rule, Momentum) and rule.variant == "optax")
        if "momentum_buffer" in row.buffers and not sums_as_torch:
            raise ValueError(
                f"torch would misread the momentum of variant {rule.variant!r}. For a checkpoint with float state, "
                "set each group's state_dtype to torch.float32 and call state_dict()"
            )
        if row.state:
            dtype = torch.promote_types(row.param.dtype.to_real(), torch.float32)
            arrays = {name for name, buffer in row.buffers.items() if buffer.scope != Scope.SCALAR}
            states[key] = {k: v for k, v in states[key].items() if k not in {*arrays, *_state.BLOCK_KEYS, "ema"}}
            for moment in rule.moments:
                states[key][moment.name] = _state.moment_values(row.param, row.state, moment.name, dtype)
            if isinstance(optimizer, torch.optim.NAdam) and not rule.tracks_product:
                states[key]["mu_product"] = optimizer.param_groups[row.group]["betas"][0] ** states[key]["step"]
    ours = {*DEFAULT_EXTRAS, _FORMAT_KEY, _SKIPPED_KEY} - set(_RULE_EXTRAS)
    groups = [{k: v for k, v in group.items() if k not in ours} for group in saved["param_groups"]]
    return {**saved, "state": states, "param_groups": groups}


def read(optimizer: "FusedOptimizer", saved: Mapping[str, Any]) -> tuple[list[Group], dict[Any, Any], int]:
    """Check a state dict, and build new groups, state and the skip count without touching the optimizer."""
    if not isinstance(saved.get("state"), Mapping) or not isinstance(saved.get("param_groups"), list | tuple):
        raise ValueError("this is not an optimizer's state dict: it needs 'state' and 'param_groups'")
    if len(saved["param_groups"]) != len(optimizer.param_groups):
        raise ValueError("loaded state dict has a different number of parameter groups")
    pairs = list(zip(saved["param_groups"], optimizer.param_groups, strict=True))
    as_saved = [_read_group(optimizer, *pair) for pair in pairs]
    # How state is stored, clipped and averaged is the constructor's choice wherever the checkpoint is silent.
    kept = DEFAULT_EXTRAS.keys() - set(_RULE_EXTRAS)
    groups = [
        {**{key: current[key] for key in kept & current.keys()}, **group}
        for group, current in zip(as_saved, optimizer.param_groups, strict=True)
    ]
    max_grad_norm(groups)
    _check_routes(groups, optimizer.param_groups)

    keys = [key for group, _ in pairs for key in group["params"]]
    known = set(keys)
    state: dict[Any, Any] = defaultdict(dict, {k: v for k, v in saved["state"].items() if k not in known})
    for key, old, new in zip(keys, rows_of(optimizer, as_saved, {}), rows_of(optimizer, groups, {}), strict=True):
        if key in saved["state"]:
            if not isinstance(saved["state"][key], Mapping):
                raise ValueError(f"cannot load the state of parameter {key}: it is not a dict")
            old.state = {name: value for name, value in saved["state"][key].items() if value is not None}
            if old.state and (fault := _damage(old)):
                raise ValueError(f"cannot load the state of parameter {key}: {fault}")
            new.state = state[new.param] = {name: _copy(old, name) for name in old.state}
            if new.state:
                _state.conform(new)
    return groups, state, int(saved["param_groups"][0].get(_SKIPPED_KEY, 0))


def _read_group(optimizer: "FusedOptimizer", saved: Group, current: Group) -> Group:
    if len(saved.get("params", ())) != len(current["params"]):
        raise ValueError(
            "loaded state dict contains a parameter group that doesn't match the size of optimizer's group"
        )
    if saved.get(_FORMAT_KEY, FORMAT) != FORMAT:
        raise ValueError(f"the checkpoint has format {saved[_FORMAT_KEY]!r}; this release reads format {FORMAT}")
    group = deepcopy({key: value for key, value in saved.items() if key not in (_FORMAT_KEY, _SKIPPED_KEY)})
    if missing := [key for key in optimizer._required_keys if key not in group]:
        raise ValueError(f"the checkpoint is not one of {type(optimizer).__name__}: it has no {', '.join(missing)}")
    for key, default in optimizer.defaults.items():
        if key not in DEFAULT_EXTRAS:  # a switch that an older torch did not have was off
            group.setdefault(key, False if isinstance(default, bool) and key != "fused" else default)
    for key in optimizer._required_keys:
        numbers = group[key] if key == "betas" and isinstance(group[key], tuple | list) else [group[key]]
        if len(numbers) != 1 + (key == "betas") or not all(isinstance(x, Real | Tensor) for x in numbers):
            raise ValueError(f"the checkpoint's {key} is {group[key]!r}")
    if "variant" not in saved and optimizer._default_variant != "torch":
        # The checkpoint is torch's. Adam's moments, or timm's, suit any variant of NAdamW; no other state does.
        is_adams = "betas" in saved and "momentum_decay" not in saved
        group["variant"] = current.get("variant") if is_adams else "torch"
    group.update(optimizer._fixed_options, params=current["params"])
    if "param_names" in current:
        group.setdefault("param_names", current["param_names"])
    if group.get("capturable") and any(param.is_cpu for param in current["params"]):
        group["capturable"] = False

    schedule = group.get("momentum_schedule")
    if schedule == _CUSTOM_SCHEDULE:
        group["momentum_schedule"] = current.get("momentum_schedule")
        if group["momentum_schedule"] is None or isinstance(group["momentum_schedule"], Schedule):
            raise ValueError("the checkpoint used a custom momentum_schedule; pass the same one to the optimizer")
    elif isinstance(schedule, tuple | list):
        group["momentum_schedule"] = Schedule(schedule[0], tuple(schedule[1:]))
    return group


def _check_routes(loaded: list[Group], current: list[Group]) -> None:
    """Muon sorts a model's parameters into groups by route, so other routes mean other positions."""
    saved_names, names = (
        [n for g in groups if "route" in g for n in g.get("param_names", ())] for groups in (loaded, current)
    )
    if saved_names != names and sorted(saved_names) == sorted(names):
        raise ValueError("the checkpoint's parameters take other routes; construct the optimizer with the same routes=")


def _damage(row: Row) -> str | None:
    rule = row.recipe.buffers.rule
    # torch's SGD keeps no step, and which moments have scales is for `state_fault` to say.
    missing = [
        name
        for name, buffer in row.buffers.items()
        if name not in row.state and buffer.scope != Scope.BLOCK and (name != "step" or rule.counts_steps)
    ]
    if missing:
        return f"it has no {', '.join(missing)}, so it is damaged or belongs to another optimizer"
    if fault := _state.state_fault(row):
        return fault
    for name, limit in (("step", math.inf), ("mu_product", 1)):
        if name in row.state and not (0 <= (value := float(row.state[name])) <= limit and math.isfinite(value)):
            return f"its {name} is {value}"
    for moment in rule.moments:
        if (scales := row.state.get(scale_name(moment.name))) is not None:
            if row.state[moment.name].is_floating_point():
                return "its 8-bit state was cast to floats, as torch's own load_state_dict does"
            if (local(scales) < 0).any():
                return f"its {moment.name} has negative scales"
    return None


def _copy(row: Row, name: str) -> Any:
    """A private copy in the parameter's layout, so that it stays on the fused path."""
    value = row.state[name]
    if not isinstance(value, Tensor):
        return deepcopy(value)
    value = value.detach()
    if value.layout != torch.strided:
        value = value.to_dense()
    if row.scope(name) == Scope.SCALAR:
        return value.clone()
    if value.shape == row.param.shape and is_sharded(value) == is_sharded(row.param):
        return torch.empty_like(row.param, dtype=value.dtype).copy_(value)
    return value.to(row.param.device, copy=True)
