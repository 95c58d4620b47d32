"""Kernels touch exactly the memory that they should, whatever the tensors look like or the user does to them."""

import itertools
import math
import random
from functools import partial

import pytest
import torch
from backends import kernel_calls_of
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import assert_identical, assert_matches, params_of, set_gradients, snapshot, train, weights
from table import EACH_STOCK_CLASS, STOCK, over

from nesterov.kernels.table import CHUNK
from nesterov.torch import SGD, Adam, NAdam
from nesterov.torch._engine import planner, roster

FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", [*FLOATS, torch.complex64], ids=str)
def test_every_element_moves_and_no_neighbour_does(dtype, backend):
    lengths = [0, 1, 7, 8, 9, 0, 31, 32, 33, 63, 64, 65, CHUNK - 1, CHUNK, CHUNK + 1, 0]
    memories = [torch.ones(length + 6, dtype=dtype, device=backend.device) for length in lengths]
    params = [memory[3:-3] for memory in memories]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = Adam(params, lr=0.5, rounding="nearest")
    optimizer.step()
    backend.check(optimizer)
    for param, memory, length in zip(params, memories, lengths, strict=True):
        torch.testing.assert_close(memory.cpu(), torch.tensor([1] * 3 + [0.5] * length + [1] * 3, dtype=dtype))
        assert optimizer.state[param]["step"] == 1


LAYOUTS = {
    "contiguous": lambda t: t.clone(),
    "reversed": lambda t: t.permute(order := list(range(t.dim()))[::-1]).contiguous().permute(order),
    "gaps": lambda t: torch.stack([t, t], -1)[..., 0],
    "offset": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
}
layouts = st.sampled_from(list(LAYOUTS))
tensors = st.tuples(
    st.lists(st.sampled_from([0, 1, 2, 3, 5, 17]), max_size=4).filter(lambda shape: math.prod(shape) < 5000),
    st.sampled_from([torch.float64, torch.float32, torch.complex128]),
    layouts,
    layouts,
    st.integers(0, 2),
)


@settings(derandomize=True, database=None, deadline=None, max_examples=120)
@given(st.sampled_from(STOCK), st.lists(tensors, min_size=1, max_size=6), st.randoms())
def test_any_mix_of_shapes_layouts_dtypes_and_groups_matches_torch(case, specs, random):
    def build(make):
        params = [LAYOUTS[layout](weights([shape or ()], dtype)[0].detach()) for shape, dtype, layout, _, _ in specs]
        members = [[p for p, spec in zip(params, specs, strict=True) if spec[-1] == number] for number in range(3)]
        return params, make([{"params": group, "lr": 0.01 * (1 + number)} for number, group in enumerate(members)])

    (ours, optimizer), (theirs, reference) = build(case.ours), build(case.stock)
    for step in range(4):
        set_gradients(theirs, step)
        for mine, other, spec in zip(ours, theirs, specs, strict=True):
            other.grad = other.grad if random.random() < 0.75 else None
            mine.grad = None if other.grad is None else LAYOUTS[spec[3]](other.grad)
        optimizer.step()
        reference.step()
    torch.testing.assert_close(snapshot(optimizer), snapshot(reference), rtol=1e-4, atol=1e-5)


def channels_last(device="cpu"):
    return [weights([(4, 3, 5, 5)], device=device)[0].detach().contiguous(memory_format=torch.channels_last)]


def test_dense_layouts_take_the_kernel_and_the_rest_say_why_not():
    (conv,), memory = channels_last(), torch.ones(4, 6)
    transposed, columns, expanded = torch.ones(3, 4).t(), memory[:, ::2], torch.ones(5)
    optimizer = NAdam([conv, transposed, columns, expanded])
    set_gradients([conv, transposed, columns], 0)
    expanded.grad = torch.ones(1).expand(5)
    optimizer.step()
    assert list(optimizer.paths().values()) == [
        "cpu",
        "cpu",
        "plain: weight has gaps",
        "plain: grad is laid out differently from the weight",
    ]
    assert (memory[:, 1::2] == 1).all()
    assert (memory[:, ::2] != 1).all()


def test_a_parameter_returns_to_the_kernel_with_its_gradients_layout():
    ours, theirs = NAdam(channels_last()), torch.optim.NAdam(channels_last())
    for step, layout in enumerate([torch.contiguous_format, torch.channels_last] * 2):
        for optimizer in (ours, theirs):
            set_gradients([param := params_of(optimizer)[0]], step)
            param.grad = param.grad.contiguous(memory_format=layout)
            optimizer.step()
        assert bool(kernel_calls_of(ours)) == (layout == torch.channels_last)
    assert_matches(ours, theirs)


def replace_data(optimizer, param):
    param.data = param.data * 2


def transpose_in_place(optimizer, param):
    param.data = param.data.t()


def replace_state(optimizer, param):
    optimizer.state[param]["exp_avg"] = torch.ones_like(param)


def replace_state_in_another_layout(optimizer, param):
    optimizer.state[param]["exp_avg"] = optimizer.state[param]["exp_avg"].t().contiguous().t()


def replace_state_data(optimizer, param):
    optimizer.state[param]["exp_avg_sq"].data = torch.ones_like(param)


def replace_step(optimizer, param):
    optimizer.state[param]["step"] = torch.tensor(50.0)


def edit_step(optimizer, param):
    optimizer.state[param]["step"].fill_(50)


def forget_one(optimizer, param):
    del optimizer.state[param]


def forget_all(optimizer, param):
    optimizer.state.clear()


def replace_list(optimizer, param):
    optimizer.param_groups[0]["params"] = [*weights([(2,)], device=param.device), param]


def add_group(optimizer, param):
    optimizer.add_param_group({"params": weights([(2,)], device=param.device), "lr": 0.5})


def move_between_groups(optimizer, param):
    optimizer.param_groups[1]["params"].insert(0, optimizer.param_groups[0]["params"].pop())


def flip_options(optimizer, param):
    optimizer.param_groups[0].update(maximize=True, weight_decay=0.5, betas=[0.5, 0.6])


def share_memory(optimizer, param):
    param.share_memory_()


@pytest.mark.parametrize(
    "meddle",
    [
        *(replace_data, transpose_in_place, replace_state, replace_state_in_another_layout, replace_state_data),
        *(replace_step, edit_step, forget_one, forget_all, replace_list, add_group, move_between_groups),
        *(flip_options, share_memory),
    ],
)
def test_user_code_may_change_anything_between_steps(meddle, backend):
    def run(kind, device):
        first, second, third = weights([(4, 4), (3,), (5,)], device=device)
        optimizer = train(kind([{"params": [first, second]}, {"params": [third], "lr": 0.1}]), 2)
        meddle(optimizer, first)
        return train(optimizer, 2, start=2)

    assert_matches(run(NAdam, backend.device), run(torch.optim.NAdam, "cpu"))


def test_replaced_memory_is_never_written_again(backend):
    optimizer = train(NAdam(params := weights(device=backend.device)), 2)
    old = [params[0].data, optimizer.state[params[0]]["exp_avg"]]
    before = [tensor.clone() for tensor in old]
    params[0].data, optimizer.state[params[0]]["exp_avg"] = old[0].clone(), old[1].clone()
    train(optimizer, 1)
    assert_identical(old, before)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda o, p: o.state[p].update(exp_avg=p.new_zeros(3)), r"its exp_avg is \[3\]"),
        (lambda o, p: o.state[p]["exp_avg_sq"].resize_(3), r"its exp_avg_sq is \[3\]"),
        (lambda o, p: o.state[p].update(exp_avg="zero"), "not a tensor"),
        (lambda o, p: o.state[p].update(step=torch.zeros(0)), "not a single number"),
        (lambda o, p: setattr(p.grad, "data", p.new_zeros(3)), r"its gradient is \[3\]"),
        (lambda o, p: o.state[p]["exp_avg"].untyped_storage().resize_(0), "was freed|out of bounds"),
        (lambda o, p: p.grad.untyped_storage().resize_(0), "was freed|out of bounds"),
    ],
)
def test_a_mismatch_raises_before_anything_changes(damage, message, backend):
    optimizer = train(NAdam(params := weights(device=backend.device)), 2)
    before = [param.detach().clone() for param in params]
    damage(optimizer, params[-1])
    with pytest.raises(RuntimeError, match=message):
        optimizer.step()
    assert_identical(params, before)
    assert optimizer.state[params[0]]["step"] == 2


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("views", [lambda t: [t, t], lambda t: [t, t.detach()], lambda t: [t[:30_000], t[10_000:]]])
@over(EACH_STOCK_CLASS)
def test_shared_memory_gives_torchs_result(case, views):
    ours, theirs = (make(views(weights([(50_000,)])[0].detach())) for make in (case.ours, case.stock))
    assert_matches(train(ours, 3), train(theirs, 3))
    assert all(path.startswith("plain: memory shared") for path in ours.paths().values())


def test_slices_of_one_flat_buffer_take_the_kernel():
    optimizer = train(NAdam(torch.zeros(30).split(10)), 1)
    assert set(optimizer.paths().values()) == {"cpu"}


def test_gradients_that_come_and_go_need_no_new_look_at_each_parameter(backend, monkeypatch):
    ours = train(NAdam(weights(device=backend.device), weight_decay=0.1), 1)
    theirs = train(torch.optim.NAdam(weights(), weight_decay=0.1), 1)
    monkeypatch.setattr(roster, "form_of", None)
    for step in range(1, 7):
        for optimizer in (ours, theirs):
            set_gradients(params_of(optimizer), step)
            params_of(optimizer)[step % 3].grad = params_of(optimizer)[step % 2].grad = None
            optimizer.step()
    assert_matches(ours, theirs)


@pytest.mark.parametrize("options", [{}, {"state_dtype": torch.int8, "max_grad_norm": 1.0}], ids=str)
def test_experts_reuse_one_plan_and_take_the_steps_that_each_would_alone(options, monkeypatch):
    shapes, draw = [(64, 65), (3,)] * 12, random.Random(0)
    ours, alone = (NAdam(weights(shapes, torch.bfloat16), **options) for _ in range(2))
    choices = draw.sample([*itertools.combinations(range(12), 3)], 10)
    for optimizer in (alone, ours):
        for step, experts in enumerate(choices):
            optimizer.zero_grad()
            set_gradients([params_of(optimizer)[2 * expert + part] for expert in experts for part in (0, 1)], step)
            optimizer.step()
            if optimizer is alone:
                alone._start()
            else:
                monkeypatch.setattr(planner, "calls_for", None)
    assert_identical(snapshot(ours), snapshot(alone))


def test_experts_that_share_memory_are_not_stepped_at_once():
    def run(kind):
        params = [param.detach() for param in weights([(40_000,)] * 4)]
        optimizer = kind([*params, params[3].detach()], lr=0.1, momentum=0.9)
        for step, experts in enumerate([(0, 3), (1, 4), (3, 4)]):
            optimizer.zero_grad()
            set_gradients([params_of(optimizer)[expert] for expert in experts], step)
            optimizer.step()
        return optimizer

    assert_matches(run(SGD), run(torch.optim.SGD))


def test_storage_that_moves_stays_on_its_path_until_it_overlaps(backend):
    ours = train(NAdam(weights([(6,), (6,)], device=backend.device)), 1)
    theirs = train(torch.optim.NAdam(weights([(6,), (6,)])), 1)
    for optimizer in (ours, theirs):
        torch.nn.utils.vector_to_parameters(torch.cat(params_of(optimizer)).detach(), params_of(optimizer))
        train(optimizer, 1)
    backend.check(ours)
    for optimizer in (ours, theirs):
        params_of(optimizer)[1].data = params_of(optimizer)[0].data
        train(optimizer, 1)
    assert_matches(ours, theirs)
    assert not kernel_calls_of(ours)


@pytest.mark.parametrize("state_dtype", [None, torch.int8], ids=str)
def test_state_follows_a_change_of_memory_format(state_dtype):
    model = torch.nn.Conv2d(32, 32, 3)
    optimizer = train(Adam(model.parameters(), state_dtype=state_dtype, ema_decay=0.9), 2)
    before = optimizer.stock_state_dict()["state"]
    model.to(memory_format=torch.channels_last)
    torch.testing.assert_close(optimizer.stock_state_dict()["state"], before, rtol=0.07, atol=1e-5)
    assert set(train(optimizer, 1).paths().values()) == {"cpu"}


def test_a_lazy_module_may_wait():
    model = torch.nn.ModuleList([torch.nn.Linear(2, 2), torch.nn.LazyLinear(3)])
    optimizer = Adam(model.parameters())
    for layer, stepped in zip(model, (2, 4), strict=True):
        layer(torch.ones(2)).sum().backward()
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        assert (len(optimizer.state), len(optimizer.paths())) == (stepped, 4)


def test_many_groups_share_one_kernel_call():
    optimizer = train(NAdam([{"params": [p], "lr": 0.01 / (1 + i)} for i, p in enumerate(weights([(3,)] * 465))]), 1)
    assert len(kernel_calls_of(optimizer)) == 1


@pytest.mark.parametrize("options", [{}, {"momentum": 0.9}, {"momentum": 0.9, "nesterov": True}])
def test_sparse_gradients_work_in_sgd(options):
    def run(kind):
        torch.manual_seed(0)
        table = torch.nn.Embedding(10, 3, sparse=True, dtype=torch.float64)
        optimizer = kind(table.parameters(), lr=0.1, **options)
        for rows in ([1, 1, 4], [2], [4, 9]):
            optimizer.zero_grad()
            table(torch.tensor(rows)).square().sum().backward()
            optimizer.step()
        return table.weight

    torch.testing.assert_close(run(SGD), run(torch.optim.SGD))


@over(EACH_STOCK_CLASS[1:])
def test_sparse_gradients_raise_elsewhere_before_any_change(case):
    set_gradients(params := weights(), 0)
    params[-1].grad = params[-1].grad.to_sparse()
    optimizer = case.ours(params)
    with pytest.raises(RuntimeError, match="does not support sparse"):
        optimizer.step()
    assert_identical(params, weights())
    assert not optimizer.state


def test_a_lazily_conjugated_gradient_is_not_read_raw():
    def run(kind):
        set_gradients(params := weights(dtype=torch.complex128), 0)
        for param in params:
            param.grad = param.grad.conj()
        kind(params, lr=0.1).step()
        return params

    torch.testing.assert_close(run(SGD), run(torch.optim.SGD))


def test_gradients_may_be_wider_than_the_weights(backend):
    weight = torch.ones(40, dtype=torch.bfloat16, device=backend.device, requires_grad=True)
    weight.grad_dtype = None
    weight.grad = torch.full((40,), 0.5, device=backend.device)
    SGD([weight], lr=1.0).step()
    assert (weight == 0.5).all()


@pytest.mark.huge
def test_a_tensor_past_32_bit_offsets(request):
    device = "cuda" if request.config.getoption("--gpu") else "cpu"
    weight = torch.ones(2**31 + 1024, dtype=torch.bfloat16, device=device)
    weight.grad = torch.ones_like(weight)
    places = [0, 2**31 - 1, 2**31, 2**31 + 1023]
    weight.grad[places] = torch.tensor([-1, -2, -3, -4], dtype=torch.bfloat16, device=device)
    SGD([weight], lr=0.5, momentum=0.9, state_dtype=torch.int8).step()
    assert weight[places].tolist() == [1.5, 2, 2.5, 3]
    assert sum((part != 0.5).sum() for part in weight.split(2**26)) == len(places)


def test_experts_that_are_resumed_replaced_or_listed_again_step_as_in_torch():
    def run(kind):
        params = weights([(3,)] * 20)
        (optimizer := kind(params)).load_state_dict(train(torch.optim.Adam(params), 1).state_dict())
        listed = optimizer.param_groups[0]["params"]
        for step, chosen in enumerate([(0, 1), (2, 3), (4, 5), (5, 6), (7, 8), (9, 10)]):
            if step == 3:
                listed[6] = torch.nn.Parameter(listed[6].detach().clone())
            if step == 5:
                listed[15] = listed[9]
            optimizer.zero_grad()
            set_gradients([listed[place] for place in chosen], step)
            optimizer.step()
        return optimizer

    assert_matches(run(Adam), run(partial(torch.optim.Adam, foreach=False)))


def test_parameters_may_share_one_gradient(backend):
    def run(kind, device):
        params = weights([(3,), (3,)], device=device)
        params[0].grad = params[1].grad = torch.ones_like(params[0])
        (optimizer := kind(params)).step()
        optimizer.step()
        return optimizer

    assert_matches(run(Adam, backend.device), run(torch.optim.Adam, "cpu"))


@pytest.mark.parametrize("seed", range(4))
def test_the_first_step_of_a_late_expert_is_not_dampened(seed):
    def run(kind):
        draw, params = random.Random(seed), weights([(3,)] * 9)
        optimizer = kind(params, lr=0.1, momentum=0.9, dampening=0.5)
        for step in range(25):
            optimizer.zero_grad()
            set_gradients(draw.sample(params, draw.randint(1, 2)), step)
            optimizer.step()
            if step % 7 == 6:
                optimizer.state.pop(draw.choice(params), None)
        return optimizer

    assert_matches(run(SGD), run(torch.optim.SGD))
