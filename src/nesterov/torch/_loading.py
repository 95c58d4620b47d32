"""Reads state dicts of every format, and torch's own. One that does not fit changes nothing."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Set
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nesterov.kernels.nodes import Scope
from nesterov.kernels.storage import scale_name
from nesterov.kernels.whole import natively
from nesterov.rules import Range

from ._base import RuleOptimizer
from ._engine.faults import state_fault
from ._engine.member import counter_device
from ._engine.recipe import Group, Recipe
from ._engine.state import Held, conformed, has_stepped, upgraded
from ._engine.views import is_sharded, local
from ._gate import Gate
from ._groups import CUSTOM, EXTRAS
from ._matching import Match, matched, states_of
from ._saving import FORMAT, FORMAT_KEY, SKIPPED_KEY

_COUNTS = Range(0, excludes_high=True)


def load(
    optimizer: RuleOptimizer, saved: Any, torch_load: Callable[[Any], None], gate: Gate, imported: Set[Tensor]
) -> None:
    """torch's loader would cast all state to the weights' dtype, so it gets none. It is called for the hooks.

    The parameters in `imported` keep the extra bits that they have.
    """
    outcome = [{"param_groups": optimizer.param_groups, "state": optimizer.state}, {"skipped": gate.skipped}]
    loaded: list[dict[str, Any]] = []

    def read(_: Any, hooked: Any) -> Any:
        with torch.inference_mode(False), torch.no_grad():
            groups, state = _read(optimizer, hooked, imported)
        skipped = int(hooked["param_groups"][0].get(SKIPPED_KEY, 0))
        loaded[:] = {"param_groups": groups, "state": state}, {"skipped": skipped}
        return {"state": {}, "param_groups": [{"params": range(len(g["params"]))} for g in optimizer.param_groups]}

    def install(*_: Any) -> None:
        natively([partial(vars(optimizer).update, outcome[0]), partial(vars(gate).update, outcome[1])])

    def accept(_: Any) -> None:
        outcome[:] = loaded
        install()

    try:
        with (
            optimizer.register_load_state_dict_pre_hook(read),
            optimizer.register_load_state_dict_post_hook(accept, prepend=True),
        ):
            torch_load(saved)
    except BaseException:
        install()
        raise


def _read(optimizer: RuleOptimizer, saved: Any, imported: Set[Tensor]) -> tuple[list[Group], dict[Any, Any]]:
    if not isinstance(saved.get("state"), Mapping) or not isinstance(saved.get("param_groups"), list | tuple):
        raise ValueError("this is not an optimizer's state dict: it needs 'state' and 'param_groups'")
    matches = matched(saved["param_groups"], optimizer.param_groups, optimizer._chooses_groups)
    as_saved = [_as_saved(optimizer, match) for match in matches]
    groups = [_continued(optimizer, match, group) for match, group in zip(matches, as_saved, strict=True)]
    try:
        for group in as_saved:
            optimizer._check_all([group])
        optimizer._check_all(groups)
    except TypeError as error:
        raise ValueError(f"in the checkpoint, {error}") from error

    states, others = states_of(matches, saved["state"])
    state: dict[Any, Any] = defaultdict(dict, others)
    for match, old, new in zip(matches, as_saved, groups, strict=True):
        old_recipe, recipe = optimizer._read(old).recipe, optimizer._read(new).recipe
        for key, param in zip(match.keys, match.params, strict=True):
            held = _checked(key, param, states.get(key, {}), old_recipe, bool(old.get("weight_correction")))
            if "ema" in held and match.saved.get(FORMAT_KEY) == 1:
                held["ema_weight"] = 1.0  # a partial load of a distributed checkpoint leaves a made-up one
            if held and any(old.get(key) != new.get(key) for key in ("variant", "momentum_schedule")):
                held = optimizer._from_stock(new, held)
            if param in imported and "correction" in optimizer.state.get(param, {}):
                held["correction"] = optimizer.state[param]["correction"]
            if held:
                state[param] = _own(param, held, recipe, new.get("max_grad_norm") is not None)
    return groups, state


def _as_saved(optimizer: RuleOptimizer, match: Match) -> Group:
    """The group that made the checkpoint's state."""
    saved, current = match.saved, match.current
    if saved.get(FORMAT_KEY, FORMAT) not in range(1, FORMAT + 1):
        raise ValueError(f"the checkpoint has format {saved[FORMAT_KEY]!r}; this release reads up to format {FORMAT}")
    group = deepcopy({key: value for key, value in saved.items() if key not in (FORMAT_KEY, SKIPPED_KEY, "params")})
    if missing := [key for key in optimizer._required_keys if key not in group]:
        raise ValueError(f"the checkpoint is not one of {type(optimizer).__name__}: it has no {', '.join(missing)}")
    for key, default in optimizer.defaults.items():
        if key not in EXTRAS:  # a switch that an older torch did not have was off
            is_switch = optimizer._follows_torch and isinstance(default, bool) and key not in optimizer._own_switches
            group.setdefault(key, False if is_switch else default)
    if "variant" not in saved and optimizer._default_variant not in (None, "torch"):
        group["variant"] = optimizer._variant_of_stock(saved, current)
    group.update(optimizer._fixed_options, params=match.params)
    if match.names is not None:
        group["param_names"] = [*match.names]
    if group.get("capturable") and any(param.is_cpu for param in match.params):
        group["capturable"] = False
    for key in optimizer._rule.functions & group.keys():
        if isinstance(group[key], str) and group[key].startswith(CUSTOM):
            group[key] = current.get(key)
            if not (callable(group[key]) or (isinstance(group[key], str) and group[key] in optimizer._functions)):
                raise ValueError(f"the checkpoint used a custom {key}; pass the same one to the optimizer")
    return group


def _continued(optimizer: RuleOptimizer, match: Match, as_saved: Group) -> Group:
    """Wherever the checkpoint is silent on an added keyword, the user's choice stays."""
    chosen = {key: match.current[key] for key in EXTRAS if key in match.current and key not in match.saved}
    if chosen.get("variant") == optimizer._default_variant and not optimizer._variant_was_chosen:
        chosen.pop("variant", None)
    return {**as_saved, **chosen}


def _checked(key: Any, param: Tensor, saved: Any, recipe: Recipe, was_corrected: bool) -> Held:
    if not isinstance(saved, Mapping):
        raise ValueError(f"cannot load the state of parameter {key}: it is not a dict")
    held = upgraded(saved)
    if held and (fault := _damage(param, held, recipe, was_corrected)):
        raise ValueError(f"cannot load the state of parameter {key}: {fault}")
    return held


def _damage(param: Tensor, held: Held, recipe: Recipe, was_corrected: bool) -> str | None:
    # torch's SGD keeps no step, and which moments have scales is for `state_fault` to say.
    may_lack = {"step": not recipe.buffers.always_counts, "correction": not was_corrected}
    missing = [
        name
        for name, operand in recipe.state_of(param, has_stepped(held)).items()
        if name not in held and operand.scope != Scope.BLOCK and not may_lack.get(name)
    ]
    if missing:
        return f"it has no {', '.join(missing)}, so it is damaged or belongs to another optimizer"
    if fault := state_fault(param, held, recipe):
        return fault
    for name in held.keys() & {"step", "ema_weight", *recipe.buffers.scalars}:
        limits = recipe.buffers.scalars[name].limits if name in recipe.buffers.scalars else _COUNTS
        if limits and (value := float(held[name])) not in limits:
            return f"its {name} is {value}"
    for name in recipe.buffers.moments:
        if (scales := held.get(scale_name(name))) is not None and (local(scales) < 0).any():
            return f"its {name} has negative scales"
    return None


def _own(param: Tensor, held: Held, recipe: Recipe, is_clipped: bool) -> Held:
    """State in the optimizer's formats that shares nothing with the checkpoint, with each tensor copied once."""
    held = {name: value.detach() if isinstance(value, Tensor) else deepcopy(value) for name, value in held.items()}
    wanted = recipe.state_of(param, has_stepped(held) or "ema" not in held)
    new = conformed(param, held, recipe, wanted, counter_device(param, recipe, is_clipped))
    for name, value in new.items():
        if value is held.get(name, ...) and isinstance(value, Tensor):
            is_like_weight = value.shape == param.shape and is_sharded(value) == is_sharded(param) and value.dim()
            # In the parameter's layout, so that it stays on the kernel.
            is_array = is_like_weight and not value.is_sparse and name in wanted and wanted[name].scope == Scope.ELEMENT
            new[name] = torch.empty_like(param, dtype=value.dtype).copy_(value) if is_array else value.clone()
    return new
