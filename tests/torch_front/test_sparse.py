"""Sparse gradients: lazy rules, `SparseAdam`, and SGD with torch's results."""

import copy

import pytest
import recommender
import torch
from backends import using
from hypothesis import given, settings
from hypothesis import strategies as st
from lamb import lamb
from lion import lion
from runs import assert_identical, params_of, set_gradients, snapshot, through_disk, weights
from table import CASES, EACH_CLASS, MODES, over
from torch.testing import assert_close

from nesterov.torch import EGD, SGD, Adam, Muon, NAdamW, SparseAdam, from_rule


@pytest.fixture(params=["cpu", "plain"])
def path(request):
    with using(request.param, request.config.getoption("--gpu")) as backend:
        yield backend


def set_rows(table, step, count=6, among=None):
    """Some ids repeat. Returns the mask of the rows that are named."""
    generator = torch.Generator().manual_seed(step)
    ids = torch.randint(among or len(table), (count,), generator=generator).repeat(2)[: count + 2]
    values = torch.randn(len(ids), *table.shape[1:], dtype=torch.float64, generator=generator).to(table.dtype)
    table.grad = torch.sparse_coo_tensor(ids[None], values, table.shape, check_invariants=True).to(table.device)
    return torch.zeros(len(table), dtype=torch.bool).index_fill_(0, ids, True)


def run(optimizer, steps, start=0, **how):
    for step in range(start, start + steps):
        set_rows(params_of(optimizer)[0], step, **how)
        optimizer.step()
    return optimizer


def lazily_by_hand(optimizer, steps):
    """Dense steps, after each of which the rows without a gradient are put back."""
    (table,) = params_of(optimizer)
    for step in range(steps):
        untouched, before = ~set_rows(table, step), snapshot(optimizer)[0]
        table.grad = table.grad.to_dense()
        optimizer.step()
        for name, tensor in {"weight": table.data, **optimizer.state[table]}.items():
            if tensor.shape == table.shape:
                first = before["weight"][untouched] if name == "z" else 0
                tensor[untouched] = before[name][untouched] if name in before else first
    return optimizer


@over(CASES)
def test_a_lazy_step_is_the_dense_one_on_the_rows_that_are_named(case, path):
    ours = run(case.ours(weights([(20, 37)], device=path.device), lazy=True), 4)
    path.check(ours)
    assert_close(snapshot(ours), snapshot(lazily_by_hand(case.ours(weights([(20, 37)])), 4)))


def test_a_users_rule_is_lazy_too_unless_it_needs_the_whole_tensor(path):
    Lion = from_rule(lion)
    ours = run(Lion(weights([(20, 5)], device=path.device), weight_decay=0.1, lazy=True), 4)
    assert_close(snapshot(ours), snapshot(lazily_by_hand(Lion(weights([(20, 5)]), weight_decay=0.1), 4)))
    for build in (from_rule(lamb), Muon, EGD):
        with pytest.raises(ValueError, match="lazy"):
            build(weights([(3, 3)]), lazy=True)


@pytest.mark.parametrize("options", [{}, {"lr": 0.1, "betas": (0.5, 0.6), "eps": 1e-3, "maximize": True}], ids=str)
def test_sparse_adam_is_torchs_and_their_checkpoints_cross(options, path):
    theirs = run(torch.optim.SparseAdam(weights([(20, 3)]), **options), 6)
    first = run(torch.optim.SparseAdam(weights([(20, 3)]), **options), 2)
    ours = SparseAdam([params_of(first)[0].detach().to(path.device)])
    ours.load_state_dict(through_disk(first.state_dict()))
    path.check(run(ours, 2, start=2))
    last = torch.optim.SparseAdam([params_of(ours)[0].cpu()])
    last.load_state_dict(through_disk(ours.state_dict()))
    assert last.param_groups[0].keys() == theirs.param_groups[0].keys()
    assert_close(params_of(run(last, 2, start=4)), params_of(theirs), rtol=1e-12, atol=1e-12)


def test_sparse_adam_refuses_a_dense_gradient_as_torch_does():
    set_gradients(params := weights(), 0)
    with pytest.raises(RuntimeError, match=r"does not support dense gradients.*lazy=True"):
        SparseAdam(params).step()


@over([case for case in CASES if case.name == "SGD"])
def test_sgd_gives_the_dense_result(case, path):
    ours, dense = run(case.ours(weights([(20, 37)], device=path.device)), 5), case.ours(weights([(20, 37)]))
    for step in range(5):
        set_rows(table := params_of(dense)[0], step)
        table.grad = table.grad.to_dense()
        dense.step()
    path.check(ours)
    assert_close(params_of(ours), params_of(dense), check_device=False)
    assert_close(ours.state_dict()["state"], dense.state_dict()["state"], check_device=False)


def halve(optimizer, table):
    optimizer.state[table]["momentum_buffer"].mul_(0.5)


def forget(optimizer, table):
    del optimizer.state[table]


def reload(optimizer, table):
    optimizer.load_state_dict(through_disk(optimizer.state_dict()))


def refuse_a_step(optimizer, table):
    if isinstance(optimizer, SGD):
        optimizer.add_param_group({"params": [other := weights([(2,)])[0]]})
        other.grad = torch.sparse_coo_tensor([[5]], [1.0], (2,), dtype=other.dtype, check_invariants=False)
        set_rows(table, 99)
        with pytest.raises(IndexError):
            optimizer.step()
        other.grad = None


@pytest.mark.parametrize("meddle", [halve, forget, reload, refuse_a_step])
def test_a_momentum_that_holds_only_some_rows_follows_edits(meddle):
    def result(kind):
        optimizer = run(kind(weights([(50, 4)]), lr=0.1, momentum=0.9, dampening=0.2), 2)
        (table,) = params_of(optimizer)
        assert optimizer.state[table]["momentum_buffer"].is_sparse
        meddle(optimizer, table)
        return params_of(run(optimizer, 3, start=2))[0]

    assert_close(result(SGD), result(torch.optim.SGD))


@pytest.mark.parametrize("width", [1, 16, 100, 256])
@pytest.mark.parametrize("mode", MODES, ids=str)
def test_every_mode_is_lazy_and_leaves_other_rows_alone(mode, width, path):
    start = weights([(4100 // width + 3, width)])[0].detach().bfloat16().float()
    options, rows = {"lr": 0.1, "lazy": True, "max_grad_norm": 1.0}, len(start) // 2
    exact = run(EACH_CLASS[4].ours([start.clone()], **options), 4, among=rows)
    narrow = run(mode.build(EACH_CLASS[4], [start.to(path.device, copy=True)], **options), 4, among=rows)
    path.check(narrow)
    actual, expected = params_of(narrow)[0].cpu().float(), params_of(exact)[0]
    assert (actual - expected).norm() < 0.1 * (expected - start).norm()
    assert torch.equal(actual[expected == start], start[expected == start])


@pytest.mark.parametrize("state_dtype", [None, torch.int8], ids=str)
def test_tables_and_dense_layers_share_a_norm_and_an_average(state_dtype, path):
    table, dense = params = weights([(300, 15), (7,)], device=path.device)
    optimizer = NAdamW(params, lr=0.1, lazy=True, max_grad_norm=0.5, ema_decay=0.5, state_dtype=state_dtype)
    history = []
    for step in range(3):
        set_gradients([dense], step)
        before, untouched = table.detach().clone(), ~set_rows(table, step)
        optimizer.step()
        assert_close(optimizer.grad_norm, torch.cat([table.grad.to_dense().flatten(), dense.grad]).norm())
        assert torch.equal(table[untouched], before[untouched])
        history.append(table.detach().clone())
    with optimizer.averaged_weights():
        assert_close(table, (history[0] + 2 * history[1] + 4 * history[2]) / 7)


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(
    st.sampled_from([(9,), (9, 1), (9, 33), (3, 4, 5), (2, 9000)]),
    st.sampled_from([torch.float64, torch.complex128]),
    st.sampled_from([0, 0.3, 1]),
    st.booleans(),
    st.data(),
)
def test_any_sparse_form_and_layout_gives_the_dense_result(shape, dtype, density, is_transposed, data):
    (table,) = weights([shape], dtype)
    table = table.detach().transpose(0, -1).contiguous().transpose(0, -1) if is_transposed else table.detach()
    twin, options = table.clone(), data.draw(st.sampled_from([{}, {"momentum": 0.9}, {"weight_decay": 0.1}]))
    ours, theirs = SGD([table], lr=0.1, **options), torch.optim.SGD([twin], lr=0.1, **options)
    for step in range(3):
        set_gradients([twin], step)
        twin.grad[torch.rand(len(twin)) >= density] = 0
        table.grad = twin.grad.to_sparse(data.draw(st.integers(1, len(shape))))
        ours.step()
        theirs.step()
    assert_close(table, twin)


@pytest.mark.parametrize("wrong", [-1, 20, 2**40])
@pytest.mark.parametrize("build", [SGD, SparseAdam, lambda params: SGD(params, momentum=0.9)])
def test_an_id_out_of_range_is_refused_before_any_write(build, wrong, path):
    first, second = params = weights([(20, 3)] * 2, device=path.device)
    optimizer = build(params)
    set_rows(first, 0)
    second.grad = torch.sparse_coo_tensor([[0, wrong]], second[:2].detach(), (20, 3), check_invariants=False)
    with pytest.raises(IndexError, match=f"parameter 1: .*row {wrong}, of 20"):
        optimizer.step()
    assert_identical([param.cpu() for param in params], weights([(20, 3)] * 2))


def test_without_lazy_the_error_names_it():
    with pytest.raises(RuntimeError, match="pass lazy=True"):
        run(Adam(weights([(20, 3)])), 1)


def test_many_threads_give_the_result_of_one():
    def result(threads):
        torch.set_num_threads(threads)
        return snapshot(run(Adam(weights([(5000, 64)], torch.bfloat16), lazy=True, state_dtype="int8"), 2, count=2000))

    before = torch.get_num_threads()
    try:
        assert_identical(result(3), result(1))
    finally:
        torch.set_num_threads(before)


def test_muon_steps_a_models_tables_lazily():
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4, sparse=True), torch.nn.Linear(4, 4))
    before = copy.deepcopy(model)
    model(torch.tensor([2])).sum().backward()
    Muon(model, lazy=True).step()
    assert (model[0].weight != before[0].weight).any(1).nonzero().flatten().tolist() == [2]


def test_the_recommender_learns(monkeypatch):
    monkeypatch.setattr(recommender, "USERS", 2000)
    monkeypatch.setattr(recommender, "ITEMS", 500)
    model = recommender.Recommender()
    optimizer = NAdamW(model.parameters(), lr=0.01, lazy=True, state_dtype="int8", max_grad_norm=1.0)
    losses = [recommender.iteration(model, [optimizer]) for _ in range(40)]
    assert losses[-1] < losses[0] / 3
