"""Writes state dicts: torch's format, with the additions that docs/checkpoints.md describes."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from nesterov.kernels.nodes import Scope
from nesterov.kernels.storage import scale_name
from nesterov.rules import look_ahead

from ._base import RuleOptimizer
from ._engine import blocks
from ._engine.conversion import converted
from ._engine.faults import state_fault
from ._engine.recipe import Group, Recipe
from ._engine.state import AVERAGE, Held, conformed, has_stepped, upgraded
from ._gate import Gate
from ._groups import EXTRAS, STAGE_EXTRAS

FORMAT = 2
FORMAT_KEY, SKIPPED_KEY = "nesterov_format", "skipped_steps"


def _listed(optimizer: RuleOptimizer, packed: dict[str, Any]) -> Iterator[tuple[Any, Tensor, Group, Recipe]]:
    """Each parameter that has state, with its key in the state dict."""
    for saved, group in zip(packed["param_groups"], optimizer.param_groups, strict=True):
        recipe = optimizer._read({**group}).recipe
        for key, param in zip(saved["params"], group["params"], strict=True):
            if packed["state"].get(key):
                yield key, param, group, recipe


def make_portable(optimizer: RuleOptimizer, packed: dict[str, Any], gate: Gate) -> None:
    """Turn what torch packed into plain data that agrees with itself. Live state is neither changed nor moved."""
    for key, param, group, recipe in _listed(optimizer, packed):
        held = upgraded(packed["state"][key])
        blocks.refuse_edits(param, held, recipe.buffers.moments)
        if not state_fault(param, held, recipe):  # options may have changed since the last step
            wanted = recipe.state_of(param, has_stepped(held))
            held = conformed(param, held, recipe, wanted, counters_on=None)
            # torch would wait on every counter that it found on a device.
            for name in wanted if not (group.get("capturable") or group.get("fused")) else ():
                if wanted[name].scope == Scope.SCALAR and held[name].is_cuda:
                    held[name] = held[name].cpu()
        # As in torch, an edit of the state dict's entry reaches the optimizer, wherever they are the same.
        live = packed["state"][key]
        if held.keys() != live.keys() or any(value is not live[name] for name, value in held.items()):
            packed["state"][key] = held
    for group in packed["param_groups"]:
        optimizer._functions.make_plain(group, optimizer.defaults | EXTRAS)
        if group.get("max_grad_norm") is not None:
            group[SKIPPED_KEY] = int(gate.skipped)
        if group.keys() & EXTRAS.keys():
            group[FORMAT_KEY] = FORMAT


def to_stock(optimizer: RuleOptimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """The same checkpoint with float moments, and without what torch has no place for."""
    for group in optimizer.param_groups:
        optimizer._stock_state(group, {})
    states = dict(saved["state"])
    for key, param, group, recipe in _listed(optimizer, saved):
        held: Held = states.pop(key)
        if has_stepped(held):
            dtype, moments = torch.promote_types(param.dtype.to_real(), torch.float32), recipe.buffers.moments
            left_out = {*AVERAGE, *look_ahead.STATE, "correction", *blocks.BLOCK_KEYS, *map(scale_name, moments)}
            stock = {name: value for name, value in held.items() if name not in left_out}
            for name in moments.keys() - left_out:
                stock |= converted(param, held, name, dtype, held[name].device)
            if "step" in stock and torch.get_default_dtype() != torch.float64:
                stock["step"] = stock["step"].to(getattr(torch, optimizer._traits(group).step_dtype))
            states[key] = optimizer._stock_state(group, stock)
    ours = {*STAGE_EXTRAS, "cautious_decay", FORMAT_KEY, SKIPPED_KEY}
    groups = [{k: v for k, v in group.items() if k not in ours} for group in saved["param_groups"]]
    return {**saved, "state": states, "param_groups": groups}
