"""The graphs that real optimizers compile."""

from functools import partial

import torch
from backends import calls_of, using
from runs import train, weights

from nesterov.torch import NAdam


def compiled_by(dtype, norm=False, kind=NAdam, **options):
    """The operands, and the pass that steps or that measures the gradient."""
    with using("plain"):
        (call,) = calls_of(train(kind(weights([(5000,)], dtype), max_grad_norm=1.0 if norm else None, **options), 1))
    return call.graph.operands, call.graph.measure if norm else call.graph.passes[-1]


GRAPHS = {
    **{name: partial(compiled_by, getattr(torch, name)) for name in ("float64", "float32", "bfloat16", "float16")},
    "8-bit": partial(compiled_by, torch.float32, state_dtype=torch.int8),
    "corrected": partial(compiled_by, torch.bfloat16, state_dtype=torch.int8, weight_correction=True, ema_decay=0.9),
    "norm": partial(compiled_by, torch.bfloat16, norm=True),
}
