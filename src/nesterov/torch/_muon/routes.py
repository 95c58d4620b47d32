"""Decides which parameters Muon reads as matrices, and how."""

import math
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import product
from typing import Any, Literal, TypeAlias, get_args

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import Optimizer, ParamsT

from nesterov._torch_compat import is_fsdp1_shard

from .._engine.recipe import Group, all_params
from .._search import owner_of

Route: TypeAlias = Literal["matrix", "flatten", "stack", "nadamw"]
ROUTES: tuple[Route, ...] = get_args(Route)

_EMBEDDINGS_AND_NORMS = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
# As in relative_position_bias_table, pos_embed, posemb and cls_token, but not in ensemble_weight or token_mixer.
_NOT_A_LINEAR_MAP = re.compile(r"(?<![a-z])bias|emb(ed|s?(?![a-z]))|tokens?$")
_OUTPUT_LAYER = re.compile(r"(^|[._])(head|classifier|logits|action_net)$")


def route_of(group: Group) -> Route:
    """A group that names no route is torch's."""
    route: Route = group.get("route", "matrix")
    if route not in ROUTES:
        raise ValueError(f"unknown route {route!r}; choose from {', '.join(ROUTES)}")
    return route


def matrix_shape(route: Route, shape: Sequence[int]) -> tuple[int, int]:
    """The rows and columns of each matrix in a parameter."""
    if len(shape) < 2 or (route == "matrix" and len(shape) > 2):
        raise ValueError(
            f"Muon only supports 2D parameters whereas we found a parameter with size: {shape}. Pass the model "
            "or whole_model=True, or put the parameter in a group whose 'route' is 'flatten', 'stack' or 'nadamw'"
        )
    return (shape[-2], shape[-1]) if route == "stack" else (shape[0], math.prod(shape[1:]))


def groups_for(given: nn.Module | ParamsT, overrides: Mapping[str, Route]) -> list[Group]:
    """A group of named parameters for each route in use, within each group that was given."""
    # torch reads every form that it takes, and gives back groups of lists.
    groups = Optimizer(_copied(given.parameters() if isinstance(given, nn.Module) else given), {}).param_groups
    if (model := given if isinstance(given, nn.Module) else owner_of(all_params(groups))) is None:
        raise ValueError("whole_model=True found no module that has all these parameters; give each group a 'route'")
    given_names = [
        pair for group in groups for pair in zip(group.pop("param_names", ()), group["params"], strict=False)
    ]
    aliases = given_names or [*model.named_parameters(remove_duplicate=False)]
    routes, names = _routes_in(model, aliases, overrides), {param: name for name, param in reversed(aliases)}
    split = []
    for group, route in product(groups, ROUTES):
        chosen = route_of(group) if "route" in group else None
        if named := [(names[param], param) for param in group["params"] if (chosen or routes[param]) == route]:
            undecayed = {"weight_decay": 0.0} if route == "nadamw" else {}  # decay is for hidden weights
            split.append({**undecayed, **group, "params": named, "route": route})
    return split


def _copied(params: ParamsT) -> Any:
    return params if isinstance(params, Tensor) else [{**each} if isinstance(each, dict) else each for each in params]


def _routes_in(
    model: nn.Module, aliases: Sequence[tuple[str, Tensor]], overrides: Mapping[str, Route]
) -> dict[Tensor, Route]:
    """The last pattern that matches a name wins."""
    if any(is_fsdp1_shard(param) for _, param in aliases):
        raise ValueError("FSDP1 flattens the matrices that Muon needs; use fully_shard")
    if lazy := [name for name, param in aliases if is_lazy(param)]:
        raise ValueError(f"{lazy[0]} has no shape yet, so it has no route; run the model once before Muon(model)")
    routes = _default_routes(model)
    for pattern, route in overrides.items():
        matches = [param for name, param in aliases if fnmatchcase(name, pattern)]
        if not matches:
            raise ValueError(f"routes has the pattern {pattern!r}, which matches no name in model.named_parameters()")
        routes.update(dict.fromkeys(matches, route_of({"route": route})))
    return routes


def _default_routes(model: nn.Module) -> dict[Tensor, Route]:
    modules = list(model.modules())
    tables = {
        p
        for m in [*_output_layers(model), *(m for m in modules if isinstance(m, _EMBEDDINGS_AND_NORMS))]
        for p in m.parameters()
    }
    filters = {p for m in modules if isinstance(m, _CONVOLUTIONS) for p in m.parameters()}

    def route(name: str, param: Tensor) -> Route:
        is_vector = sum(size > 1 for size in param.shape) < 2
        named_otherwise = _NOT_A_LINEAR_MAP.search(name.rpartition(".")[2].lower())
        if is_vector or named_otherwise or param in tables or param.is_complex():
            return "nadamw"
        if param.dim() == 2:
            return "matrix"
        return "stack" if param.dim() == 3 and param not in filters else "flatten"

    return {param: route(name, param) for name, param in model.named_parameters()}


def _output_layers(model: nn.Module) -> list[nn.Module]:
    """Those that the model or their names call so, and a last layer whose width is not a hidden one."""
    # Hugging Face's models name their output embedding, which is otherwise a Linear like any other.
    declared = [m.get_output_embeddings() for m in model.modules() if hasattr(type(m), "get_output_embeddings")]  # type: ignore[operator]
    layers = {name: m for name, m in model.named_modules() if isinstance(m, (nn.Linear, *_CONVOLUTIONS))}
    found = [*filter(None, declared), *(layer for name, layer in layers.items() if _OUTPUT_LAYER.search(name))]
    sources = [m for m in model.modules() if isinstance(m, (nn.Linear, nn.Embedding, nn.RNNBase, *_CONVOLUTIONS))]
    if not found and layers and len(sources) > 1:
        last = [*layers.values()][-1]
        # A stack of blocks with no head ends in the width that other layers produce too.
        if _width(last) not in [_width(module) for module in sources if module is not last]:
            found.append(last)
    return found


def _width(module: nn.Module) -> int:
    names = ("out_features", "out_channels", "embedding_dim", "hidden_size")
    return next(int(getattr(module, name)) for name in names if hasattr(module, name))
