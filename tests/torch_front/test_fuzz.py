"""Random edits between steps, made alike to one of our optimizers and to torch's."""

import copy
import random

import pytest
import torch
from backends import using
from runs import params_of, set_gradients, snapshot, through_disk, weights
from table import STOCK

SHAPES = [(), (1,), (7,), (4, 4), (3, 11), (2, 3, 2, 2), (9000,)]


def arrays(optimizer, param):
    return sorted(
        name for name, value in optimizer.state.get(param, {}).items() if value.shape == param.shape and value.dim()
    )


def relaid(tensor):
    order = [*range(tensor.dim())][::-1]
    return tensor.permute(order).contiguous().permute(order)


def move_data(optimizer, param, draw):
    param.data = draw.choice([torch.clone, relaid, lambda t: torch.stack([t, t], -1)[..., 0]])(param.data)


def move_state(optimizer, param, draw):
    for name in arrays(optimizer, param):
        optimizer.state[param][name] = draw.choice([torch.clone, relaid])(optimizer.state[param][name])


def scale_state(optimizer, param, draw):
    for name in arrays(optimizer, param):
        optimizer.state[param][name].mul_(0.5)


def set_count(optimizer, param, draw):
    if "step" in (held := optimizer.state.get(param, {})):
        held["step"] = held["step"].fill_(9) if draw.random() < 0.5 else torch.tensor(4.0)


def forget(optimizer, param, draw):
    optimizer.state.pop(param, None) if draw.random() < 0.8 else optimizer.state.clear()


def grow(optimizer, param, draw):
    """As Gaussian splatting does: a new parameter takes over the state, with rows of zeros added."""
    if param.dim():
        longer = torch.nn.Parameter(torch.cat([param.detach(), param.detach()[:1]]))
        names, held = arrays(optimizer, param), optimizer.state.pop(param, {})
        optimizer.state[longer] = held | {name: torch.cat([held[name], 0 * held[name][:1]]) for name in names}
        for group in optimizer.param_groups:
            group["params"][:] = [longer if each is param else each for each in group["params"]]


def retune(optimizer, param, draw):
    group = draw.choice(optimizer.param_groups)
    key = draw.choice([key for key in ("lr", "weight_decay", "maximize", "betas", "eps") if key in group])
    values = {"maximize": [True, False], "betas": [(0.5, 0.6), [0.9, 0.99]], "eps": [1e-3, 1e-6]}
    group[key] = copy.copy(draw.choice(values.get(key, [0.0, 0.01, 0.03])))


def edit_in_place(optimizer, param, draw):
    group = draw.choice(optimizer.param_groups)
    if isinstance(group.get("betas"), list):
        group["betas"][0] = draw.choice([0.3, 0.7])
    group["lr"] = group["lr"].mul_(0.5) if torch.is_tensor(group["lr"]) else torch.tensor(0.02, dtype=torch.float64)


def regroup(optimizer, param, draw):
    draw.shuffle(optimizer.param_groups)
    source, target = draw.choice(optimizer.param_groups), draw.choice(optimizer.param_groups)
    if len(source["params"]) > 1:
        target["params"] = [source["params"].pop(), *target["params"]]


def add_group(optimizer, param, draw):
    optimizer.add_param_group({"params": weights([draw.choice(SHAPES)]), "lr": 0.02})


def reload(optimizer, param, draw):
    optimizer.load_state_dict(through_disk(optimizer.state_dict()))


def flatten(optimizer, param, draw):
    params = params_of(optimizer)
    torch.nn.utils.vector_to_parameters(torch.cat([each.detach().reshape(-1) for each in params]), params)


EDITS = [move_data, move_state, scale_state, set_count, forget, grow, retune, edit_in_place, regroup, add_group]
EDITS += [reload, flatten]


def history(make, seed):
    draw = random.Random(seed)
    optimizer = make(weights(draw.choices(SHAPES, k=4)))
    for step in range(25):
        for edit in draw.choices(EDITS, k=draw.randrange(3)):
            edit(optimizer, draw.choice(params_of(optimizer)), draw)
        set_gradients(params_of(optimizer), step)
        for param in params_of(optimizer):
            param.grad = draw.choices([param.grad, None, relaid(param.grad)], [6, 3, 1])[0]
        with torch.inference_mode(draw.random() < 0.1 and hasattr(optimizer, "paths")):
            optimizer.step()
        yield snapshot(optimizer)


@pytest.mark.parametrize("seed", range(80))
def test_any_edits_between_steps_give_torchs_result(seed):
    case = STOCK[seed % len(STOCK)]
    with using("plain" if seed % 3 == 2 else "cpu"):
        # torch's loader turns NAdam's float32 product into the weights' float64.
        torch.testing.assert_close(
            [*history(case.ours, seed)], [*history(case.stock, seed)], rtol=1e-5, atol=1e-7, check_dtype=False
        )
