"""Pairs the groups and parameters of a checkpoint with an optimizer's."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ._engine.recipe import Group


class Match(NamedTuple):
    saved: Group
    current: Group  # the group whose settings stay where the checkpoint is silent
    params: list[Tensor]
    names: list[str] | None
    keys: list[Any]  # of each parameter in the checkpoint's state


def matched(saved: Sequence[Group], current: Sequence[Group], may_regroup: bool) -> list[Match]:
    """By name where both sides have the same names, and otherwise by position, as in torch."""
    names = [name for group in current for name in group.get("param_names", ())]
    saved_names = [_names_in(group) for group in saved]
    is_named = (
        names and len(set(names)) == len(names) and sorted(names) == sorted(n for own in saved_names for n in own)
    )
    if len(saved) != len(current) and not (is_named and may_regroup):
        raise ValueError("loaded state dict has a different number of parameter groups")
    if is_named:
        return [
            _by_name(group, own, current, place)
            for place, (group, own) in enumerate(zip(saved, saved_names, strict=True))
        ]
    if any(len(ours["params"]) != len(theirs.get("params", ())) for theirs, ours in zip(saved, current, strict=True)):
        raise ValueError(
            "loaded state dict contains a parameter group that doesn't match the size of optimizer's group"
        )
    return [
        Match(theirs, ours, ours["params"], theirs.get("param_names", ours.get("param_names")), [*theirs["params"]])
        for theirs, ours in zip(saved, current, strict=True)
    ]


def _names_in(saved: Group) -> list[str]:
    """Distributed checkpoints list parameters by name, in an order that need not be that of `param_names`."""
    keys, names = saved.get("params", ()), saved.get("param_names", ())
    if any(isinstance(key, str) and not key.isdigit() for key in keys):
        return [*keys]
    return [*names] if len(names) == len(keys) else []


def _by_name(saved: Group, names: list[str], groups: Sequence[Group], place: int) -> Match:
    keys = dict(zip(names, saved["params"], strict=True))
    homes = {name: group for group in groups for name in group.get("param_names", ())}
    current = homes[names[0]] if names else groups[min(place, len(groups) - 1)]
    if set(current.get("param_names", ())) == set(names):
        params, names = current["params"], current.get("param_names", [])
    else:
        params = [homes[name]["params"][homes[name]["param_names"].index(name)] for name in names]
    return Match(saved, current, params, names, [keys[name] for name in names])


def states_of(matches: Sequence[Match], saved: Mapping[Any, Any]) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """The state under each match's keys, and what belongs to no parameter. JSON turns the keys into strings."""
    listed = {str(key): key for match in matches for key in match.keys}
    states = {listed[str(key)]: value for key, value in saved.items() if str(key) in listed}
    others = {key: value for key, value in saved.items() if str(key) not in listed}
    for key, value in others.items():
        if isinstance(value, Mapping) and any(isinstance(part, Tensor) for part in value.values()):
            raise ValueError(f"the checkpoint has state for {key!r}, which none of its groups lists")
    return states, others
