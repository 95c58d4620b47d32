import pytest
import torch
from torch import nn

import nesterov.torch
from nesterov.lab.compare.budget import Budget
from nesterov.lab.compare.lineup import Preset, parse_lineup
from nesterov.lab.compare.runs import Settings
from nesterov.lab.compare.trainer import Trainer
from nesterov.lab.errors import LabError
from nesterov.lab.task import Task


def test_short_names_prefer_our_classes_and_fall_back_on_torchs():
    lineup = parse_lineup("NADAM, adagrad,torch.optim.NAdam", {})
    assert [each.optimizer for each in lineup] == [
        nesterov.torch.NAdam,
        torch.optim.Adagrad,
        torch.optim.NAdam,
    ]
    assert [each.label for each in lineup] == ["NAdam", "torch.optim.Adagrad", "torch.optim.NAdam"]


def test_options_are_literals_words_and_dtypes():
    text = "nadam(variant=paper, betas=(0.9, 0.99), state_dtype=bfloat16, maximize=false, lr=(1e-3, 1))"
    (nadam,) = parse_lineup(text, {})
    assert nadam.rates == (1e-3, 1.0)
    assert nadam.options == {
        "variant": "paper",
        "betas": (0.9, 0.99),
        "state_dtype": torch.bfloat16,
        "maximize": False,
    }


def test_options_override_a_preset():
    presets = {"heavy": Preset("Heavy", "SGD", {"lr": 0.5, "momentum": 0.9, "nesterov": True})}
    (heavy,) = parse_lineup("heavy(momentum=0.5)", presets)
    assert heavy.label == "Heavy(momentum=0.5)"
    assert heavy.definition == "nesterov.torch.SGD(lr=0.5, momentum=0.5, nesterov=True)"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "cannot read"),
        ("adam nadam", "cannot read"),
        ("adamm", "adamm is not an optimizer.* adamw"),
        ("torch.nn.Linear", "not an optimizer"),
        ("torch.optim.Nope", "cannot import"),
        ("adam,Adam", "Adam is listed twice"),
        ("adam(0.1)", "name=value"),
        ("adam(eps=1, eps=2)", "each option once"),
        ("adam(eps=print(1))", "not a literal"),
        ("adam(eps=(1, 0.1))", "a range for eps"),
        ("adam(task_schedule=half)", "full, warmup or none"),
        ("adam(lr=0)", "positive number or a range"),
        ("adam(lr=(1, 0.1))", "positive number or a range"),
    ],
)
def test_mistakes_are_named(text, cause):
    with pytest.raises(LabError, match=cause):
        parse_lineup(text, {})


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def optimizer_names(module):
    classes = {name: getattr(module, name) for name in module.__all__}
    return [
        f"{module.__name__}.{name}"
        for name, value in classes.items()
        if isinstance(value, type) and issubclass(value, torch.optim.Optimizer)
        if not name.endswith("Optimizer")
    ]


@pytest.mark.parametrize("name", optimizer_names(nesterov.torch) + optimizer_names(torch.optim))
def test_every_optimizer_can_compete(name):
    (contestant,) = parse_lineup(name, {})
    x, build = torch.eye(4), model
    if name.endswith("SparseAdam"):
        x, build = torch.arange(4), lambda: nn.Embedding(4, 4, sparse=True)
    task = Task(model=build, train=(x, torch.eye(4)), validation=(x, torch.eye(4)), loss=nn.MSELoss())
    run = Trainer(task, Budget(3), torch.device("cpu")).train(
        contestant, Settings(1e-3), seed=1, advance=lambda fraction: None
    )
    assert run.loss < run.epochs[0].train_loss


@pytest.mark.parametrize("text", ["nadam(variant=paper, betas=(0.5, 0.9))", "muon", "torch.optim.Muon(momentum=0.5)"])
@pytest.mark.parametrize("recipe", [{}, {"max_grad_norm": 0.1, "no_decay": lambda name, weights: weights.ndim < 2}])
def test_the_printed_code_builds_the_optimizer_that_ran(text, recipe):
    (contestant,) = parse_lineup(text, {})
    ran, rebuilt = model(), model()
    pair = torch.eye(4), torch.eye(4)
    task = Task(model=model, train=pair, validation=pair, loss=nn.MSELoss(), **recipe)
    names = {"torch": torch, "nesterov": nesterov, "model": rebuilt, "task": task}
    exec(contestant.code(Settings(0.1), task), names)
    optimizer = contestant.build(ran, Settings(0.1), task)
    for _ in range(2):
        optimizer.step(lambda: ran(torch.eye(4)).sum().backward())
        rebuilt(torch.eye(4)).sum().backward()
        for each in names.get("optimizers") or [names["optimizer"]]:
            each.step()
    torch.testing.assert_close(rebuilt.state_dict(), ran.state_dict(), rtol=0, atol=0)
