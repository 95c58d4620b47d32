"""The bits of the weights that `weight_correction` holds, on their way to and from float32."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nesterov.kernels.whole import holding_signals

from ._engine.conversion import exact_weight, set_exact_weight
from ._engine.member import counter_device
from ._engine.recipe import Recipe
from ._engine.state import State, conformed, install, upgraded


@contextmanager
def restoring(params: Sequence[Tensor]) -> Iterator[None]:
    """Put the exact weights back afterwards, whatever happens."""
    originals = [param.detach().clone() for param in params]
    try:
        yield
    finally:
        holding_signals(partial(copy_each, params, originals))


@torch.no_grad()
def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def _corrected(model: nn.Module, recipes: Mapping[Tensor, Recipe]) -> dict[str, Tensor]:
    named = model.named_parameters(remove_duplicate=False)
    corrected = {name: p for name, p in named if p in recipes and "correction" in recipes[p].state_of(p)}
    if not corrected:
        raise ValueError("this needs weight_correction=True, and the model whose bfloat16 weights it corrects")
    return dict(corrected)


@torch.no_grad()
def export_float32(model: nn.Module, recipes: Mapping[Tensor, Recipe], state: State) -> dict[str, Any]:
    exact = {name: exact_weight(p, state.get(p, {}), torch.float32) for name, p in _corrected(model, recipes).items()}
    return {
        name: exact[name]
        if name in exact
        else value.float()
        if getattr(value, "dtype", None) == torch.bfloat16
        else value
        for name, value in model.state_dict().items()
    }


@torch.no_grad()
def import_float32(
    model: nn.Module, weights: Mapping[str, Any], recipes: Mapping[Tensor, Recipe], state: State
) -> list[Tensor]:
    """Returns the parameters whose extra bits were set."""
    corrected, current = _corrected(model, recipes), model.state_dict()
    if differing := sorted(current.keys() ^ weights.keys()):
        raise ValueError(f"only one of the model and the weights has {', '.join(differing)}")
    for name, value in current.items():
        if isinstance(value, Tensor) and value.shape != weights[name].shape:
            raise ValueError(
                f"{name} is {list(value.shape)} in the model but {list(weights[name].shape)} in the weights"
            )
    model.load_state_dict(weights)
    trained = {name: p for name, p in corrected.items() if p.requires_grad}  # a frozen weight's bits are never read
    for name, param in trained.items():
        recipe, held = recipes[param], upgraded(state.get(param, {}))
        with torch.inference_mode(False):
            correction = torch.zeros_like(param, dtype=torch.int8)
        set_exact_weight(param, correction, weights[name])
        # All the state is created, since distributed checkpoints load only what an optimizer has.
        held = (held if float(held.get("step", 1)) else {}) | {"correction": correction}
        install(
            state, param, conformed(param, held, recipe, recipe.state_of(param), counter_device(param, recipe, False))
        )
    return [*trained.values()]
