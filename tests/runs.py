"""Small training runs on made-up gradients."""

import io

import torch

SHAPES = [(5, 3), (), (37,)]


def weights(shapes=SHAPES, dtype=torch.float64, device="cpu"):
    generator = torch.Generator().manual_seed(1)
    return [torch.nn.Parameter(_normal(shape, dtype, generator).to(device)) for shape in shapes]


def _normal(shape, dtype, generator):
    # Drawn in double precision, so that every dtype sees the same numbers.
    wide = torch.complex128 if dtype.is_complex else torch.float64
    return torch.randn(shape, dtype=wide, generator=generator).to(dtype)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def set_gradients(params, step, scale=1.0):
    generator = torch.Generator().manual_seed(100 + step)
    for param in params:
        param.grad = torch.empty_like(param).copy_(scale * _normal(param.shape, param.dtype, generator))


def train(optimizer, steps, start=0):
    for step in range(start, start + steps):
        set_gradients(params_of(optimizer), step)
        optimizer.step()
    return optimizer


def through_disk(checkpoint):
    file = io.BytesIO()
    torch.save(checkpoint, file)
    file.seek(0)
    return torch.load(file, weights_only=True, map_location="cpu")


def snapshot(optimizer):
    """Copies of the weights and of all state tensors."""
    return [
        {"weight": param.detach().cpu().clone()}
        | {
            name: value.cpu().clone()
            for name, value in optimizer.state.get(param, {}).items()
            if torch.is_tensor(value)
        }
        for param in params_of(optimizer)
    ]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_matches(ours, theirs):
    """Equal weights and state, up to the last bits of their dtype."""
    actual, expected = snapshot(ours), snapshot(theirs)
    tolerance = 1e-12 if actual[0]["weight"].dtype.to_real() == torch.float64 else 5e-6
    torch.testing.assert_close(actual, expected, rtol=10 * tolerance, atol=tolerance)
