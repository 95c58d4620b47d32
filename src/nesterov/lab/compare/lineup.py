"""Reads `--optimizers`: names and Python-style calls, such as `adam,nadam(variant=paper)`."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, cast, get_args

import torch

from nesterov.lab.compare.contestants import Contestant, TaskSchedule, keywords
from nesterov.lab.compare.optimizer_names import OptimizerClass, built_in_optimizers, find_optimizer, own_optimizers
from nesterov.lab.compare.ranges import find_ranges
from nesterov.lab.compare.search import HIGHEST_RATE, LOWEST_RATE
from nesterov.lab.errors import LabError

# Most optimizers normalise their steps. These do not, or find their own scale, and want larger rates.
_UNNORMALISED = {"SGD", "NAG", "ASGD", "LBFGS", "Adadelta", "ScheduleFreeSGD", "SGDScheduleFree"}
_UNNORMALISED_RATES = (1e-4, 10.0)
_NORMALISED_RATES = (1e-5, 1.0)


@dataclass(frozen=True)
class Preset:
    """A name that stands for an optimizer with options, which the user's own options override."""

    label: str
    optimizer: str
    options: dict[str, Any] = field(default_factory=dict)


def parse_lineup(
    text: str, presets: Mapping[str, Preset], namespace: Mapping[str, object] | None = None
) -> list[Contestant]:
    """`namespace` holds a task file's names, among which may be optimizers of the user's own."""
    try:
        tree = ast.parse(text.strip(), mode="eval").body
    except SyntaxError as error:
        raise LabError(f'cannot read {text!r}; write it like "adam,nadam(variant=paper)"') from error
    entries = tree.elts if isinstance(tree, ast.Tuple) and tree.elts else [tree]
    own = own_optimizers(namespace or {})
    lineup = [_contestant(entry, presets, own) for entry in entries]
    labels = [contestant.label for contestant in lineup]
    for label in labels:
        if labels.count(label) > 1:
            raise LabError(f"{label} is listed twice")
    return lineup


def _contestant(entry: ast.expr, presets: Mapping[str, Preset], own: Mapping[str, OptimizerClass]) -> Contestant:
    call = entry if isinstance(entry, ast.Call) else ast.Call(entry, [], [])
    given = {keyword.arg: _value(keyword.value) for keyword in call.keywords if keyword.arg}
    if call.args or len(given) < len(call.keywords):
        raise LabError(f"in {ast.unparse(entry)}, give each option once, as name=value")
    name = ast.unparse(call.func)
    preset = presets.get(name.lower())
    built_in = built_in_optimizers()
    built_in |= {alias: built_in[each.optimizer.lower()] for alias, each in presets.items()}
    name_in_code, optimizer = find_optimizer(name, built_in, own)
    label = preset.label if preset else name_in_code.removeprefix("nesterov.torch.")
    options = (preset.options if preset else {}) | given
    may_widen = "lr" not in options
    default_rates = _UNNORMALISED_RATES if optimizer.__name__ in _UNNORMALISED else _NORMALISED_RATES
    rates = _rates(options.pop("lr", default_rates))
    label = f"{label}({keywords(given)})" if given else label
    schedule = _task_schedule(optimizer, options)
    options.pop("task_schedule", None)
    return Contestant(
        label, optimizer, name_in_code, options, rates, may_widen, find_ranges(optimizer, options), schedule
    )


def _task_schedule(optimizer: OptimizerClass, options: dict[str, Any]) -> TaskSchedule:
    default = "full"
    if any("ScheduleFree" in ancestor.__name__ for ancestor in optimizer.__mro__):
        default = "none" if options.get("warmup_steps") else "warmup"
    schedule = options.get("task_schedule", default) or "none"
    if schedule not in get_args(TaskSchedule):
        raise LabError(f"task_schedule must be full, warmup or none, not {schedule!r}")
    return cast(TaskSchedule, schedule)


def _value(node: ast.expr) -> Any:
    """A Python literal, a torch dtype, or a bare word, which saves a second level of shell quotes."""
    source = ast.unparse(node)
    if isinstance(dtype := vars(torch).get(source.removeprefix("torch.")), torch.dtype):
        return dtype
    if source.lower() in ("true", "false", "none"):
        # As a bare word `false` would be a string, and so true.
        return ast.literal_eval(source.capitalize())
    if isinstance(node, ast.Name):
        return source
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError) as error:
        raise LabError(f"{source} is not a literal, a word or a dtype") from error


def _rates(lr: object) -> tuple[float, float]:
    match lr if isinstance(lr, tuple | list) else (lr, lr):
        case (bool(), _) | (_, bool()):
            pass
        case (int() | float() as low, int() | float() as high) if 0 < low <= high:
            if low < LOWEST_RATE or high > HIGHEST_RATE:
                raise LabError(f"lr must lie between {LOWEST_RATE:g} and {HIGHEST_RATE:g}, not {lr!r}")
            return float(low), float(high)
    raise LabError(f"lr must be a positive number or a range (low, high), not {lr!r}")
