import math
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from nesterov.lab.compare.budget import Budget
from nesterov.lab.compare.lineup import parse_lineup
from nesterov.lab.compare.runs import Settings
from nesterov.lab.compare.trainer import Trainer
from nesterov.lab.task import Task
from nesterov.lab.task.fingerprint import fingerprint

X = torch.linspace(-1, 1, 30).view(10, 3)
Y = X.sum(1, keepdim=True)
TASK = Task(model=lambda: nn.Linear(3, 1), train=(X, Y), validation=(X[:7], Y[:7]), loss=nn.MSELoss(), batch_size=4)


def train(task, name="sgd", lr=0.1, seed=1, epochs=2, advance=lambda fraction: None):
    (contestant,) = parse_lineup(name, {})
    return Trainer(task, Budget(epochs), torch.device("cpu")).train(contestant, Settings(lr), seed, advance)


def losses(run):
    return [(epoch.steps, epoch.train_loss, epoch.val_loss) for epoch in run.epochs]


def test_losses_are_means_over_examples_when_the_last_batch_is_short():
    torch.manual_seed(1)
    errors = (TASK.model()(X) - Y).detach() ** 2
    fractions = []
    run = train(TASK, lr=0.0, advance=fractions.append)
    expected = pytest.approx(errors.mean().item()), pytest.approx(errors[:7].mean().item())
    assert losses(run) == [(3, *expected), (6, *expected)]
    assert sum(fractions) == pytest.approx(1)


def test_the_seed_alone_decides_weights_and_batches():
    def observe(name, seed):
        seen = []

        def model():
            layer = nn.Linear(3, 1)
            seen.append(layer.weight.tolist())
            layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].tolist()))
            # Draws from the global generator, as many as the optimizer's name has letters.
            layer.register_forward_pre_hook(lambda *_: torch.rand(len(name)).shape and None)
            return layer

        train(replace(TASK, model=model), name, seed=seed)
        return seen

    assert observe("sgd", 1) == observe("nadam", 1) != observe("sgd", 2)


def test_dropout_is_off_in_validation_and_on_again_after_it():
    modes = []

    def model():
        layer = nn.Linear(3, 1)
        layer.register_forward_pre_hook(lambda layer, _: modes.append(layer.training))
        return layer

    train(replace(TASK, model=model))
    assert modes == [True, True, True, False, False] * 2


def test_a_dataset_trains_like_its_tensors():
    as_dataset = replace(TASK, train=TensorDataset(X, Y), validation=TensorDataset(X[:7], Y[:7]))
    assert losses(train(as_dataset)) == losses(train(TASK))
    assert fingerprint(as_dataset) == fingerprint(TASK) != fingerprint(replace(TASK, train=(X, -Y)))


def strict_loss(outputs, targets):
    if not outputs.isfinite().all():
        raise ValueError("overflow")
    return nn.functional.mse_loss(outputs, targets)


@pytest.mark.parametrize("loss", [nn.MSELoss(), strict_loss])
def test_divergence_ends_the_run_and_is_its_result(loss):
    run = train(replace(TASK, loss=loss), lr=1e15, epochs=20)
    assert run.diverged
    assert run.loss == math.inf
    assert len(run.epochs) < 20


def test_kept_outputs_come_from_the_weights_that_were_validated():
    (contestant,) = parse_lineup("adam(ema_decay=0.9)", {})
    run = Trainer(TASK, Budget(2), torch.device("cpu"), kept_outputs=7).train(
        contestant, Settings(0.1), 1, lambda fraction: None
    )
    assert TASK.loss(torch.tensor(run.outputs), Y[:7]).item() == pytest.approx(run.loss, rel=0.02)
