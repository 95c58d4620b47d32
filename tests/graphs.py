"""The graphs that real optimizers compile."""

from functools import partial

import torch
from runs import set_gradients, weights

from nesterov.kernels.graph import trace
from nesterov.kernels.step import sum_of_squares
from nesterov.torch import NAdam, _fused, _state


def graph_of(dtype, norm=False, kind=NAdam, **options):
    set_gradients(params := weights([(5000,)], dtype), 0)
    optimizer = kind(params, **options)
    _state.prepare(rows := optimizer._rows(), optimizer.state)
    operands = _fused.signature(rows[0], optimizer._numbers(optimizer.param_groups[0]))
    return trace(sum_of_squares, _fused.norm_signature(operands)) if norm else trace(rows[0].recipe.program, operands)


GRAPHS = {
    **{name: partial(graph_of, getattr(torch, name)) for name in ("float64", "float32", "bfloat16", "float16")},
    "corrected": partial(graph_of, torch.bfloat16, state_dtype=torch.int8, weight_correction=True, ema_decay=0.9),
    "norm": partial(graph_of, torch.bfloat16, norm=True),
}
