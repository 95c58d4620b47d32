"""Decides which parameters Muon reads as matrices, and how."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Literal, TypeAlias, get_args

from torch import Tensor, nn

from ._recipe import Group

Route: TypeAlias = Literal["matrix", "flatten", "stack", "nadamw"]
ROUTES: tuple[Route, ...] = get_args(Route)

_EMBEDDINGS_AND_NORMS = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)
_NOT_A_LINEAR_MAP = ("bias", "emb", "token")  # as in relative_position_bias_table, pos_embed and cls_token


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
            "itself, or put the parameter in a group whose 'route' is 'flatten', 'stack' or 'nadamw'"
        )
    return (shape[-2], shape[-1]) if route == "stack" else (shape[0], math.prod(shape[1:]))


def groups_for(model: nn.Module, overrides: Mapping[str, Route]) -> list[Group]:
    """A group of named parameters for each route in use. The last pattern that matches a name wins."""
    aliases = list(model.named_parameters(remove_duplicate=False))
    if any(getattr(param, "_fsdp_flattened", False) for _, param in aliases):
        raise ValueError("FSDP1 flattens the matrices that Muon needs; use fully_shard")
    routes = _default_routes(model)
    for pattern, route in overrides.items():
        matches = [param for name, param in aliases if fnmatchcase(name, pattern)]
        if not matches:
            raise ValueError(f"routes has the pattern {pattern!r}, which matches no name in model.named_parameters()")
        routes.update(dict.fromkeys(matches, route_of({"route": route})))
    named = defaultdict(list)
    for name, param in model.named_parameters():
        named[routes[param]].append((name, param))
    return [{"params": named[route], "route": route} for route in ROUTES if route in named]


def _default_routes(model: nn.Module) -> dict[Tensor, Route]:
    modules = list(model.modules())
    # Hugging Face's models name their output embedding, which is otherwise a Linear like any other.
    heads = [module.get_output_embeddings() for module in modules if hasattr(type(module), "get_output_embeddings")]  # type: ignore[operator]
    tables = {p for m in modules if isinstance(m, _EMBEDDINGS_AND_NORMS) or m in heads for p in m.parameters()}
    filters = {p for m in modules if isinstance(m, nn.modules.conv._ConvNd) for p in m.parameters()}

    def route(name: str, param: Tensor) -> Route:
        is_vector = sum(size > 1 for size in param.shape) < 2
        named_otherwise = any(word in name.rpartition(".")[2].lower() for word in _NOT_A_LINEAR_MAP)
        if is_vector or named_otherwise or param in tables or param.is_complex():
            return "nadamw"
        if param.dim() == 2:
            return "matrix"
        return "stack" if param.dim() == 3 and param not in filters else "flatten"

    return {param: route(name, param) for name, param in model.named_parameters()}
