"""The manual's recipes for PEFT, skorch, Stable-Baselines3 and LightningCLI."""

import lightning
import numpy as np
import peft
import pytest
import skorch
import stable_baselines3
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn
from trainers.hugging_face import TEXTS, arguments, gpt, trainer_for

from nesterov.huggingface import ShipAverage, optimizer_for
from nesterov.torch import Muon, NAdamW

pytestmark = pytest.mark.filterwarnings("ignore:.*does not have many workers")


def with_lora(**options):
    return peft.get_peft_model(gpt().bfloat16(), peft.LoraConfig(r=32, fan_in_fan_out=True), **options)


def loss_of(model):
    tokens = torch.stack([text["input_ids"] for text in TEXTS])
    return model.eval()(tokens, labels=tokens).loss.item()


@pytest.mark.parametrize(
    ("kind", "is_wide", "options"),
    [("NAdamW", True, {"state_dtype": "int8"}), ("NAdamW", False, {"weight_correction": True}), ("Muon", True, {})],
)
def test_lora_on_a_bfloat16_model(kind, is_wide, options, tmp_path):
    model = with_lora(autocast_adapter_dtype=is_wide)
    before = loss_of(model)
    trainer_for(model, arguments(tmp_path), kind, [ShipAverage()], ema_decay=0.5, **options).train()
    assert loss_of(model) < before
    saved = peft.PeftModel.from_pretrained(
        gpt().bfloat16(), tmp_path / "checkpoint-6" / "average", autocast_adapter_dtype=is_wide
    )
    assert loss_of(saved) == loss_of(model)


def test_float32_adapters_are_named_as_the_cause(tmp_path):
    with pytest.raises(ValueError, match="autocast_adapter_dtype=False"):
        optimizer_for(with_lora(), arguments(tmp_path), NAdamW, weight_correction=True)


def test_muon_under_skorch(tmp_path):
    inputs = np.random.default_rng(0).normal(size=(400, 6)).astype("float32")
    labels = (inputs[:, 0] * inputs[:, 1] > 0).astype("int64")
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 2))
    net = skorch.NeuralNetClassifier(
        module, criterion=nn.CrossEntropyLoss, optimizer=Muon, optimizer__whole_model=True, lr=0.03, max_epochs=30
    )
    assert net.fit(inputs, labels).score(inputs, labels) > 0.9
    assert net.optimizer_.routes() == Muon(module).routes()
    net.save_params(f_optimizer=tmp_path / "optimizer.pt")
    net.initialize().load_params(f_optimizer=tmp_path / "optimizer.pt")
    assert len(net.optimizer_.state) == 4


def test_muon_under_stable_baselines(tmp_path):
    policy = {"optimizer_class": Muon, "optimizer_kwargs": {"whole_model": True}}
    agent = stable_baselines3.PPO("MlpPolicy", "CartPole-v1", n_steps=128, policy_kwargs=policy, seed=0).learn(256)
    routes = agent.policy.optimizer.routes()
    assert (routes["mlp_extractor.policy_net.2.weight"], routes["action_net.weight"]) == ("matrix", "nadamw")
    agent.save(tmp_path / "agent")
    loaded = stable_baselines3.PPO.load(tmp_path / "agent")
    torch.testing.assert_close(
        loaded.policy.optimizer.state_dict()["state"], agent.policy.optimizer.state_dict()["state"]
    )

    agent = stable_baselines3.SAC("MlpPolicy", "Pendulum-v1", policy_kwargs=policy, learning_starts=5, seed=0).learn(10)
    assert all(len(part.optimizer.state) == len([*part.parameters()]) for part in (agent.actor, agent.critic))


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(70, 70)

    def training_step(self, batch, _):
        return self.layer(batch).square().mean()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.randn(16, 70), 4)


CONFIG = """
optimizer:
  class_path: nesterov.torch.NAdamW
  init_args:
    lr: 1e-3
    betas: [0.9, 0.99]
    state_dtype: int8
    ema_decay: 0.999
    momentum_schedule: {name: sutskever, max_momentum: 0.95}
trainer:
  max_epochs: 1
  accelerator: cpu
  callbacks: [nesterov.lightning.ShipAverage]
"""


def test_lightning_takes_every_option_from_yaml(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["train.py"])
    (tmp_path / "config.yaml").write_text(CONFIG)
    cli = LightningCLI(Regression, args=["fit", "--config", "config.yaml"])
    (optimizer,) = cli.trainer.optimizers
    assert optimizer.param_groups[0]["momentum_schedule"] == ("sutskever", 0.95, 250)
    held = optimizer.state[cli.model.layer.weight]
    assert held["exp_avg"].dtype == torch.int8
    assert torch.equal(cli.model.layer.weight, held["ema"])
