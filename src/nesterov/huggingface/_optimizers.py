"""Builds an optimizer from `TrainingArguments`."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

from torch import nn
from transformers import Trainer, TrainingArguments

import nesterov.torch
from nesterov.torch import FusedOptimizer, Muon

Kind: TypeAlias = type[FusedOptimizer] | str


def optimizer_for(model: nn.Module, arguments: TrainingArguments, kind: Kind, **options: Any) -> FusedOptimizer:
    """An optimizer with the rate, betas, epsilon and weight decay of `arguments`, for `Trainer(optimizers=...)`.

    As under `Trainer`, biases and norms do not decay, and frozen parameters are left out.

    Args:
        kind: A class of `nesterov.torch` or its name, or a class from `from_rule`.
        options: More keywords for that class. They take the place of those from `arguments`.
    """
    if getattr(arguments, "deepspeed_plugin", None):
        raise ValueError(
            "under DeepSpeed, Trainer drops an optimizer that it is given and makes its own. Pass "
            "optimizer_cls_and_kwargs=optimizer_factory(arguments, ...) instead"
        )
    return _built(model, arguments, _class_of(kind), options)


def optimizer_factory(
    arguments: TrainingArguments, kind: Kind, **options: Any
) -> tuple[Callable[[], Callable[..., FusedOptimizer]], dict[str, Any]]:
    """The same for `Trainer(optimizer_cls_and_kwargs=...)`, which DeepSpeed, FSDP and `model_init` need."""
    made = _class_of(kind)
    _check_deepspeed(arguments)
    return lambda: partial(_built, arguments=arguments, made=made, options=options), {}


def _built(
    model: nn.Module, arguments: TrainingArguments, made: type[Any], options: Mapping[str, Any]
) -> FusedOptimizer:
    settings = _settings(arguments, made, options)
    decaying = set(Trainer.get_decay_parameter_names(None, model))  # type: ignore[arg-type]
    trained = [(name, param) for name, param in model.named_parameters() if param.requires_grad]
    # Muon's `routes` match names.
    listed = {name: (name, param) if issubclass(made, Muon) else param for name, param in trained}
    groups: list[dict[str, Any]] = [
        {"params": [each for name, each in listed.items() if name in decaying]},
        {"params": [each for name, each in listed.items() if name not in decaying]},
    ]
    if "weight_decay" in settings:
        groups[1]["weight_decay"] = 0.0
    optimizer: FusedOptimizer = made([group for group in groups if group["params"]], **settings)
    return optimizer


def _class_of(kind: Kind) -> type[Any]:
    offered = {name: getattr(nesterov.torch, name) for name in nesterov.torch.__all__}
    classes = {name: each for name, each in offered.items() if _is_optimizer(each)}
    if isinstance(kind, str):
        if found := [each for name, each in classes.items() if name.lower() == kind.lower()]:
            return found[0]  # type: ignore[no-any-return]
        raise ValueError(f"unknown optimizer {kind!r}; choose from {', '.join(classes)}")
    if not _is_optimizer(kind):
        raise TypeError(f"kind must be an optimizer class of nesterov.torch, or its name, not {kind!r}")
    return kind


def _is_optimizer(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, FusedOptimizer) and kind is not FusedOptimizer


def _settings(arguments: TrainingArguments, kind: type[Any], options: Mapping[str, Any]) -> dict[str, Any]:
    keywords = inspect.signature(kind).parameters
    first, second = ("momentum", "beta2") if issubclass(kind, Muon) else ("betas", "betas")
    names = {"learning_rate": "lr", "weight_decay": "weight_decay", "adam_epsilon": "eps"}
    settings: dict[str, Any] = {}
    for field, keyword in {**names, "adam_beta1": first, "adam_beta2": second}.items():
        value = getattr(arguments, field)
        if keyword in keywords:
            settings[keyword] = value
        elif value != getattr(TrainingArguments, field):
            raise ValueError(f"{kind.__name__} has no {keyword}, so {field}={value} would have no effect")
    if "betas" in settings:
        settings["betas"] = arguments.adam_beta1, arguments.adam_beta2, *keywords["betas"].default[2:]
    if issubclass(kind, Muon):
        settings["whole_model"] = True
        if arguments.adam_beta2 == TrainingArguments.adam_beta2:  # Muon refuses one that no parameter takes
            del settings["beta2"]
    return {**settings, **options}


def _check_deepspeed(arguments: TrainingArguments) -> None:
    """Either of these makes Accelerate or Trainer train with another optimizer, and say nothing."""
    plugin = getattr(arguments, "deepspeed_plugin", None)
    config = plugin.deepspeed_config if plugin else {}
    if "optimizer" in config:
        raise ValueError('DeepSpeed would use the "optimizer" in its config in place of this one; remove that entry')
    offloads = config.get("zero_optimization", {}).get("offload_optimizer", {}).get("device", "none") != "none"
    if offloads and config.get("zero_force_ds_cpu_optimizer", True):
        raise ValueError(
            'Accelerate would replace this optimizer with its own Adam; add "zero_force_ds_cpu_optimizer": false to '
            "DeepSpeed's config"
        )
