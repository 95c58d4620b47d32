"""An average that can be shipped."""

import copy
import pickle

import pytest
import torch
from runs import assert_identical, params_of, set_gradients, snapshot, through_disk, train, weights
from torch import nn
from torch.testing import assert_close

from nesterov.torch import SGD, NAdam


def shown(optimizer):
    with optimizer.averaged_weights():
        return [param.detach().clone() for param in params_of(optimizer)]


def test_only_trained_steps_count_while_the_decay_changes(backend):
    optimizer = SGD(params := weights(device=backend.device), lr=1.0, ema_decay=0.999)
    assert_identical(shown(optimizer), params)
    totals, share = [0] * len(params), 0
    for step, decay in enumerate([0.999, 0.5, 1.0, 0.9, 0.0, 0.99]):
        optimizer.param_groups[0]["ema_decay"] = decay
        set_gradients(params, step)
        params[1].grad = params[1].grad if step in (2, 3) else None
        optimizer.step()
        totals = [decay * total + (1 - decay) * param.detach() for total, param in zip(totals, params, strict=True)]
        share = decay * share + 1 - decay
        assert_close(shown(optimizer), [total / share for total in totals])


@pytest.mark.parametrize("optimizer_first", [False, True])
def test_an_average_that_is_turned_on_at_a_resume_starts_from_the_trained_weights(optimizer_first):
    saved = train(torch.optim.NAdam((model := nn.Linear(3, 3)).parameters()), 2)
    optimizer = NAdam((twin := nn.Linear(3, 3)).parameters(), ema_decay=0.999)
    loads = [(twin, model), (optimizer, saved)]
    for target, source in loads[:: -1 if optimizer_first else 1]:
        target.load_state_dict(source.state_dict())
    assert_identical(shown(optimizer), [*model.parameters()])
    assert_close(shown(train(optimizer, 1)), [*twin.parameters()])


def test_an_average_that_was_turned_off_is_neither_shown_nor_continued():
    first, second, idle = weights()
    optimizer = train(SGD([{"params": [first]}, {"params": [second, idle]}], lr=1.0, ema_decay=0.9), 3)
    optimizer.param_groups[1]["ema_decay"] = idle.grad = None
    assert_identical(shown(optimizer)[1:], [second, idle])
    optimizer.step()
    optimizer.param_groups[1]["ema_decay"] = 0.9
    optimizer.step()
    assert_close(shown(optimizer)[1:], [second, idle])


def test_a_parameter_that_has_only_an_average_is_saved_and_resumed():
    saved = NAdam(params := weights(), ema_decay=0.5)
    set_gradients(params[:1], 0)
    saved.step()
    fresh = NAdam(copy.deepcopy(params))
    fresh.load_state_dict(through_disk(saved.state_dict()))
    assert [*saved.stock_state_dict()["state"]] == [0]
    assert_identical(snapshot(train(fresh, 1)), snapshot(train(saved, 1)))


def test_a_state_dict_taken_inside_keeps_the_average_and_one_from_outside_the_weights():
    model = nn.Linear(3, 3)
    optimizer = train(SGD(model.parameters(), lr=1.0, ema_decay=0.9), 3)
    outside, raw, expected = model.state_dict(), copy.deepcopy(model.state_dict()), shown(optimizer)
    with optimizer.averaged_weights():
        inside = model.state_dict()
    assert_identical([outside, model.state_dict()], [raw, raw])
    train(optimizer, 1)
    assert_identical([*inside.values()], expected)
    assert_identical(outside, model.state_dict())


@pytest.mark.parametrize("save", [NAdam.state_dict, NAdam.stock_state_dict, pickle.dumps, copy.deepcopy])
def test_the_optimizer_cannot_be_saved_without_its_training_weights(save):
    optimizer = train(NAdam(weights(), ema_decay=0.9), 2)
    with optimizer.averaged_weights(), pytest.raises(RuntimeError, match="save it outside"):
        save(optimizer)


def network():
    return nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.5), nn.BatchNorm1d(6, momentum=0.3), nn.Linear(6, 1))


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x, None), lambda x: {"input": x}])
def test_batch_norm_statistics_are_those_of_the_averaged_weights(wrap):
    model, batches = network(), torch.randn(5, 16, 4)
    optimizer = train(SGD(model.parameters(), lr=0.1, ema_decay=0.9), 4)
    model(batches[0])
    model[3].eval()
    before, stream = copy.deepcopy(model), torch.get_rng_state()
    exported = optimizer.averaged_state_dict(model, map(wrap, batches))
    assert_identical(model.state_dict(), before.state_dict())
    assert [(m.training, getattr(m, "momentum", 0)) for m in model] == [(True, 0), (True, 0), (True, 0.3), (False, 0)]
    assert torch.equal(stream, torch.get_rng_state())

    for param, average in zip(before.parameters(), shown(optimizer), strict=True):
        param.data = average
    before[1].p = 0
    torch.optim.swa_utils.update_bn(batches, before)
    assert_close(exported, before.state_dict())


def test_the_export_is_float32_copies():
    model = network().bfloat16()
    model[3].requires_grad_(False)
    optimizer = train(NAdam([p for p in model.parameters() if p.requires_grad], lr=0.1, ema_decay=0.9), 3)
    exported = optimizer.averaged_state_dict(model)
    assert_identical(exported["0.weight"], optimizer.state[model[0].weight]["ema"])
    assert {value.dtype for value in exported.values()} == {torch.float32, torch.int64}
    before = copy.deepcopy(exported)
    train(optimizer, 1)
    model(torch.randn(3, 4).bfloat16())
    assert_identical(exported, before)
    with pytest.raises(ValueError, match="none of this model's"):
        optimizer.averaged_state_dict(network())
    with pytest.raises(ValueError, match="batches is empty"):
        optimizer.averaged_state_dict(model, [])
