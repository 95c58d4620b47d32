"""The trainer against the loops that users write."""

import random
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, WeightedRandomSampler

from nesterov.lab.compare.budget import Budget
from nesterov.lab.compare.lineup import parse_lineup
from nesterov.lab.compare.runs import Settings
from nesterov.lab.compare.trainer import Trainer
from nesterov.lab.task import Metric, Task
from nesterov.lab.task.fingerprint import fingerprint

X = torch.linspace(-1, 1, 30).view(10, 3).sin()
Y = 5 * X.sum(1, keepdim=True)
PAIRS = Task(model=lambda: nn.Linear(3, 1), train=(X, Y), validation=(X, Y), loss=nn.MSELoss(), batch_size=4)


class ScheduleFreeToy(torch.optim.SGD):
    """Doubles the weights in eval mode, and notes its rates."""

    training = False
    rates = ()

    def step(self, closure=None):
        assert self.training
        type(self).rates += (self.param_groups[0]["lr"],)
        return super().step(closure)

    def train(self):
        if hasattr(self, "shown"):
            self.param_groups[0]["params"][0].data /= 2
        self.training = True

    def eval(self):
        self.param_groups[0]["params"][0].data *= 2
        self.training, self.shown = False, True


def train(task, name="sgd", lr=0.1, steps=10, seed=1, **keywords):
    (contestant,) = parse_lineup(name, {}, {"Toy": ScheduleFreeToy})
    trainer = Trainer(task, Budget(steps, "steps"), torch.device("cpu"))
    return trainer.train(contestant, Settings(lr), seed, lambda fraction: None, **keywords)


def dict_loss(model, batch):
    return nn.functional.mse_loss(model(batch["x"]), batch["y"])


@pytest.mark.parametrize("name", ["adamw(weight_decay=0.5)", "torch.optim.AdamW(weight_decay=0.5)"])
def test_a_whole_recipe_equals_a_loop_written_with_torch(name):
    torch.manual_seed(1)
    model, shuffler = PAIRS.model(), torch.Generator().manual_seed(1)
    groups = [{"params": [model.weight]}, {"params": [model.bias], "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, lr=0.1, weight_decay=0.5)
    rising = torch.optim.lr_scheduler.LinearLR(optimizer, 0.5, total_iters=1)
    falling = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
    schedule = torch.optim.lr_scheduler.SequentialLR(optimizer, [rising, falling], [2])
    for batch in [part for _ in range(4) for part in torch.randperm(10, generator=shuffler).split(4)][:10]:
        optimizer.zero_grad()
        PAIRS.loss(model(X[batch]), Y[batch]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()

    task = replace(PAIRS, warmup=0.2, decay="cosine", max_grad_norm=1.0, no_decay=lambda name, _: name == "bias")
    expected = pytest.approx(PAIRS.loss(model(X), Y).item(), rel=1e-5)
    assert train(task, name).loss == expected
    assert train(task, name, steps=1000, curve=False).loss != expected


def test_a_shorter_run_has_a_whole_schedule_of_its_own():
    task = replace(PAIRS, warmup=0.2, decay="linear")
    (sgd,) = parse_lineup("sgd", {})
    trainer = Trainer(task, Budget(100), torch.device("cpu"))
    assert trainer.train(sgd, Settings(0.1), 1, lambda fraction: None, steps=10).loss == train(task).loss


@pytest.mark.parametrize(
    ("name", "rates"),
    [("toy", (0.5, 1, 1, 1)), ("toy(task_schedule=none)", (1, 1, 1, 1)), ("toy(task_schedule=full)", (0.5, 1, 1, 0.5))],
)
def test_a_contestant_can_go_without_the_schedule(name, rates):
    train(replace(PAIRS, warmup=0.5, decay="linear"), name, lr=1, steps=4)
    assert ScheduleFreeToy.rates[-4:] == rates


def test_eval_mode_is_validated_with_its_own_batch_statistics_and_leaves_no_trace():
    task = replace(PAIRS, model=lambda: nn.Sequential(nn.Linear(3, 1), nn.BatchNorm1d(1)), batch_size=10)
    toy, plain = train(task, "toy", steps=5), train(task, "torch.optim.SGD", steps=5)
    assert [each.train_loss for each in toy.epochs] == [each.train_loss for each in plain.epochs]
    # Batch norm undoes the doubling, so one step's validation is the next one's training loss.
    assert toy.epochs[0].val_loss == pytest.approx(toy.epochs[1].train_loss, rel=0.05)
    assert train(PAIRS, "toy").loss != train(PAIRS, "torch.optim.SGD").loss


@pytest.mark.parametrize(
    "examples", [{"x": X, "y": Y}, [{"x": x.tolist(), "y": y.tolist()} for x, y in zip(X, Y, strict=True)]]
)
def test_dicts_train_like_pairs(examples):
    task = replace(PAIRS, train=examples, validation=examples, loss=None, batch_loss=dict_loss)
    assert train(task).loss == train(PAIRS).loss
    assert fingerprint(task) == fingerprint(PAIRS)


@pytest.mark.filterwarnings("ignore:.*(fork|worker)")
@pytest.mark.parametrize("weighted", [False, True])
def test_a_loader_gives_every_contestant_the_same_batches_with_any_workers(weighted):
    def augmented(rows):
        return {"x": X[rows] + torch.rand(3) + random.random(), "y": Y[rows]}

    order = {"sampler": WeightedRandomSampler(range(1, 11), 10, generator=torch.Generator())}

    def observe(draws, workers, seed=1):
        seen = []

        def loss(model, batch):
            torch.rand(draws)
            seen.append(batch["x"].tolist())
            return dict_loss(model, batch)

        settings = (order if weighted else {"shuffle": True}) | {"num_workers": workers, "drop_last": True}
        loader = DataLoader(range(10), 4, collate_fn=augmented, **settings)
        task = Task(model=PAIRS.model, train=loader, validation={"x": X, "y": Y}, batch_loss=loss)
        train(task, steps=5, seed=seed, curve=False)
        return seen[:5]

    batches = observe(draws=1, workers=0)
    assert [len(batch) for batch in batches] == [4] * 5
    assert batches == observe(draws=7, workers=2) != observe(draws=1, workers=0, seed=2)


def test_autocast_covers_training_and_validation():
    dtypes = set()
    train(replace(PAIRS, autocast=torch.bfloat16, loss=lambda a, b: dtypes.add(a.dtype) or (a - b).square().mean()))
    assert dtypes == {torch.bfloat16}


def test_a_metric_is_a_mean_over_examples():
    run = train(replace(PAIRS, metric=Metric("height", lambda outputs, targets: targets.abs().mean())))
    assert run.epochs[-1].metric == pytest.approx(Y.abs().mean().item())
