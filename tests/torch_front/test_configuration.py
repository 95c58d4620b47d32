"""Options that come from a file, and frameworks that hand over parameters or show one group at a time."""

import inspect
import json

import pytest
import torch
import yaml
from lion import lion
from torch import nn

import nesterov.torch
from nesterov import schedules
from nesterov.torch import SGD, AdamW, FusedOptimizer, Muon, NAdam, NAdamW, from_rule
from nesterov.torch._engine import engine
from nesterov.torch._groups import EXTRAS

CLASSES = [
    *(each for each in vars(nesterov.torch).values() if isinstance(each, type) and each is not FusedOptimizer),
    from_rule(lion),
]
FILE = """
lr: 3e-3
betas: [0, 0.99]
eps: 1E-6
state_dtype: torch.int8
max_grad_norm: 1e0
variant: paper
momentum_schedule: {name: sutskever, max_momentum: 9e-1, period: 2}
"""
MEANT = {"lr": 3e-3, "betas": (0.0, 0.99), "eps": 1e-6, "state_dtype": torch.int8, "max_grad_norm": 1.0}
MEANT |= {"variant": "paper", "momentum_schedule": schedules.sutskever(0.9, 2)}


def trained(make):
    weight = torch.ones(64, 64, requires_grad=True)
    optimizer = make(weight)
    for step in range(4):
        weight.grad = torch.randn(64, 64, generator=torch.manual_seed(step))
        optimizer.step()
    return weight


@pytest.mark.parametrize("kind", [NAdam, AdamW])
def test_a_file_gives_the_result_of_the_code(kind):
    expected, options = trained(lambda weight: kind([weight], **MEANT)), yaml.safe_load(FILE)
    assert torch.equal(trained(lambda weight: kind([weight], **options)), expected)
    assert torch.equal(trained(lambda weight: kind([{"params": [weight], **options}])), expected)


@pytest.mark.parametrize("kind", CLASSES, ids=lambda kind: kind.__name__)
def test_each_option_survives_a_file_and_a_wrong_type_is_named(kind):
    parameters = [each for each in inspect.signature(kind).parameters.values() if each.default is not each.empty]
    defaults = json.loads(json.dumps({each.name: each.default for each in parameters}))
    assert kind([torch.ones(2, 2)], **{**defaults, "lr": "1e-5"}).param_groups[0]["lr"] == 1e-5
    for name in [*defaults, *EXTRAS]:
        for wrong in ("wrong", {"wrong": 1}, ["wrong"]):
            with pytest.raises((TypeError, ValueError), match=name):
                kind([torch.ones(2, 2)], **{name: wrong})


@pytest.mark.parametrize(
    ("described", "expected"),
    [
        ("warmup", schedules.warmup()),
        (["sutskever", 0.9], schedules.sutskever(0.9)),
        ({"name": "constant", "momentum": 0.5}, schedules.constant(0.5)),
    ],
)
def test_schedules_by_name(described, expected):
    saved = SGD([torch.ones(1)], momentum_schedule=described).state_dict()
    assert saved["param_groups"][0]["momentum_schedule"] == (expected.name, *expected.arguments)


@pytest.mark.parametrize("described", ["constant", [], ["warmup", "high"], {"name": "warmup", "period": 1}])
def test_a_bad_schedule_is_named(described):
    with pytest.raises((TypeError, ValueError), match="momentum_schedule"):
        SGD([torch.ones(1)], momentum_schedule=described)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 3))


@pytest.mark.parametrize(
    "handed", [nn.Module.parameters, nn.Module.named_parameters, lambda model: [{"params": model.parameters()}]]
)
def test_whole_model_muon_from_parameters_is_that_of_the_model(handed):
    models = network(), network()
    wrapper = nn.ModuleList([models[1], nn.Linear(1, 1)])
    optimizers = Muon(models[0]), Muon(handed(wrapper[0]), whole_model=True)
    for model, optimizer in zip(models, optimizers, strict=True):
        model(torch.arange(9)).square().sum().backward()
        optimizer.step()
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict(), rtol=0, atol=0)
    assert optimizers[1].state_dict()["param_groups"] == optimizers[0].state_dict()["param_groups"]


def test_whole_model_muon_keeps_the_settings_of_groups():
    table, hidden, *others = network().parameters()
    with pytest.raises(ValueError, match="no module"):
        Muon([table, torch.ones(2)], whole_model=True)
    table, hidden, *others = (model := network()).parameters()
    optimizer = Muon([{"params": [table, hidden], "weight_decay": 0.3}, {"params": others, "lr": 2}], whole_model=True)
    assert optimizer.routes() == Muon(model).routes()
    found = [(group["route"], group["weight_decay"], group["lr"]) for group in optimizer.param_groups]
    assert found == [("matrix", 0.3, 1e-3), ("nadamw", 0.3, 1e-3), ("nadamw", 0, 2)]


def test_float32_adapters_are_named_as_the_cause():
    model = nn.ModuleDict({"base": nn.Linear(2, 2).bfloat16(), "a": nn.Linear(2, 1), "b": nn.Linear(1, 2)})
    with pytest.raises(ValueError, match="PEFT's adapters"):
        NAdamW([model.a.weight, model.b.weight], weight_correction=True)


@pytest.mark.parametrize("empties", [False, True], ids=["as ZeRO 1 and 2", "as ZeRO 3"])
def test_groups_that_are_shown_in_turn_are_planned_once(empties, monkeypatch):
    planners, planner = [], engine.Planner
    monkeypatch.setattr(engine, "Planner", lambda *args: planners.append(args) or planner(*args))
    ours, theirs = ([torch.ones(5, requires_grad=True) for _ in range(3)] for _ in range(2))
    optimizer, stock = (
        kind([{"params": [p], "weight_decay": n / 2} for n, p in enumerate(params)])
        for kind, params in ((AdamW, ours), (torch.optim.AdamW, theirs))
    )
    groups = optimizer.param_groups
    for _ in range(4):
        for shown, param, twin in zip(groups, ours, theirs, strict=True):
            param.grad = twin.grad = torch.randn(5)
            for group in groups:
                group["params"] = [param] if group is shown else []
            optimizer.param_groups = groups if empties else [shown]
            optimizer.step()
        stock.step()
    torch.testing.assert_close(ours, theirs)
    assert len(planners) == 3


def test_a_switch_is_no_rate():
    with pytest.raises(TypeError, match="lr must be a number"):
        NAdam([torch.ones(1)], **yaml.safe_load("lr: yes"))
