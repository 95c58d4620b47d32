"""`nesterov.huggingface`, against `Trainer`'s own optimizer and against averages that are exported by hand."""

import copy

import pytest
import torch
import transformers
from lion import lion
from table import EACH_CLASS, over
from torch import nn
from trainers.hugging_face import TEXTS, arguments, gpt, logged, trainer_for

from nesterov.huggingface import ShipAverage, optimizer_for
from nesterov.torch import Muon, from_rule

pytestmark = pytest.mark.xdist_group("trainers")
UNUSUAL = {"learning_rate": 2e-3, "adam_beta1": 0.7, "adam_beta2": 0.9, "adam_epsilon": 1e-4, "weight_decay": 5.0}
AVERAGING = pytest.mark.parametrize(
    ("kind", "options"), [("NAdamW", {"ema_decay": 0.8}), ("ScheduleFreeAdamW", {})], ids=["ema", "schedule-free"]
)


def test_adamw_trains_as_trainers_own(tmp_path):
    ours, theirs, args = gpt(), gpt(), arguments(tmp_path, **UNUSUAL, save_strategy="no")
    chosen = optimizer_for(ours, args, "adamw"), None
    transformers.Trainer(ours, args, train_dataset=TEXTS, optimizers=chosen).train()
    transformers.Trainer(theirs, args, train_dataset=TEXTS).train()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-5)


@over(EACH_CLASS)
def test_every_class_gets_the_rate_and_the_exclusions(case, tmp_path):
    model = gpt()
    model.transformer.wpe.requires_grad_(False)
    options = {name: value for name, value in case.options.items() if name != "weight_decay"}
    optimizer = optimizer_for(model, arguments(tmp_path, learning_rate=2e-5, weight_decay=0.3), case.name, **options)
    found = {
        param: (group["lr"], group["weight_decay"]) for group in optimizer.param_groups for param in group["params"]
    }
    assert found == {p: (2e-5, 0.3 * (p.dim() == 2)) for p in model.parameters() if p.requires_grad}


def test_betas_reach_their_namesakes(tmp_path):
    model, args = gpt(), arguments(tmp_path, **UNUSUAL)
    assert optimizer_for(model, args, "AdEMAMix").defaults["betas"] == (0.7, 0.9, 0.9999)
    assert optimizer_for(model, args, "NAdam", lr=0.5).defaults["lr"] == 0.5
    muon = optimizer_for(model, args, Muon)
    assert muon.routes() == Muon(model).routes()
    assert [muon.defaults[name] for name in ("momentum", "beta2", "eps")] == [0.7, 0.9, 1e-4]
    assert optimizer_for(model, arguments(tmp_path), from_rule(lion), b1=0.5).defaults["lr"] == 0.01


@pytest.mark.parametrize(
    ("kind", "cause"), [("SGD", "adam_epsilon=0.0001 would have no effect"), ("Adan", "choose from"), (dict, "kind")]
)
def test_what_cannot_be_honoured_is_named(kind, cause, tmp_path):
    with pytest.raises((TypeError, ValueError), match=cause):
        optimizer_for(gpt(), arguments(tmp_path, **UNUSUAL), kind)


class Exports(transformers.TrainerCallback):
    def __init__(self):
        self.averages, self.weights = {}, {}

    def on_step_end(self, args, state, control, model, optimizer, **_):
        self.averages[state.global_step] = optimizer.optimizer.averaged_state_dict(model)
        self.weights[state.global_step] = copy.deepcopy(model.state_dict())


def loss_of(weights, texts, folder):
    (model := gpt()).load_state_dict(weights)
    return transformers.Trainer(model, arguments(folder)).evaluate(texts)["eval_loss"]


@AVERAGING
def test_the_average_is_evaluated_saved_and_kept_and_training_is_undisturbed(kind, options, tmp_path):
    trainer_for(gpt(), arguments(tmp_path / "plain"), kind, [expected := Exports()], **options).train()
    args = arguments(tmp_path / "whole", eval_strategy="steps", eval_steps=2, eval_on_start=True)
    (trainer := trainer_for(gpt(), args, kind, [ShipAverage(), seen := Exports()], **options)).train()

    torch.testing.assert_close(seen.weights, expected.weights, rtol=0, atol=0)
    for name, texts in (("one", TEXTS[:8]), ("two", TEXTS[8:])):
        losses = [loss_of(expected.averages[step], texts, tmp_path) for step in (2, 4, 6)]
        assert logged(trainer, f"eval_{name}_loss")[1:] == pytest.approx(losses, rel=1e-5)
    saved = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "whole" / "checkpoint-3" / "average")
    torch.testing.assert_close(saved.state_dict(), expected.averages[3])
    assert trainer.evaluate()["eval_two_loss"] == pytest.approx(losses[-1], rel=1e-5)
    torch.testing.assert_close(trainer.model.state_dict(), expected.averages[6])

    resumed = trainer_for(gpt(), arguments(tmp_path / "resumed"), kind, [ShipAverage()], **options)
    resumed.train(str(tmp_path / "whole" / "checkpoint-3"))
    torch.testing.assert_close(resumed.model.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)


@AVERAGING
def test_the_best_model_is_the_best_average(kind, options, tmp_path):
    best = {"metric_for_best_model": "one_loss", "greater_is_better": False, "load_best_model_at_end": True}
    args = arguments(tmp_path, eval_strategy="steps", eval_steps=3, save_total_limit=1, **best)
    (trainer := trainer_for(gpt(), args, kind, [ShipAverage(), seen := Exports()], **options)).train()
    assert trainer.state.best_global_step == 3
    trainer.evaluate()
    torch.testing.assert_close(trainer.model.state_dict(), seen.averages[3])


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(3, 4), nn.BatchNorm1d(4)

    def forward(self, x, labels):
        return {"loss": (self.norm(self.first(x)) - labels).square().mean()}


def test_batch_norm_gets_the_statistics_of_the_average(tmp_path):
    model, inputs = Normed(), 5 + torch.randn(24, 3)
    data = [{"x": x, "labels": torch.ones(4)} for x in inputs]
    trainer_for(model, arguments(tmp_path, learning_rate=0.3), "NAdam", [ShipAverage(6)], data, ema_decay=0.9).train()
    torch.testing.assert_close(model.norm.running_mean, model.first(inputs).mean(0))
    torch.testing.assert_close(torch.load(tmp_path / "checkpoint-6/average/pytorch_model.bin"), model.state_dict())
    finished = trainer_for(Normed(), arguments(tmp_path), "NAdam", [ShipAverage(6)], data, ema_decay=0.9)
    finished.train(resume_from_checkpoint=True)
    torch.testing.assert_close(finished.model.state_dict(), model.state_dict())


def test_an_optimizer_with_no_average_is_refused(tmp_path):
    with pytest.raises(ValueError, match="ema_decay"):
        trainer_for(gpt(), arguments(tmp_path), "NAdamW", [ShipAverage()]).train()
