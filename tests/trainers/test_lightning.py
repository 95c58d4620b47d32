"""`nesterov.lightning`, against averages that are exported by hand."""

import copy

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from nesterov.lightning import ShipAverage
from nesterov.torch import NAdam, ScheduleFreeAdamW

pytestmark = [pytest.mark.xdist_group("trainers"), pytest.mark.filterwarnings("ignore:.*does not have many workers")]
BATCHES = [*(2 + torch.randn(4, 8, 5, generator=torch.manual_seed(0)))]
DATA = torch.utils.data.DataLoader(BATCHES, None)
KINDS = {"ema": lambda p: NAdam(p, 0.1, ema_decay=0.8), "schedule-free": lambda p: ScheduleFreeAdamW(p, 0.1)}


class Regression(lightning.LightningModule):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.kind, self.layers = kind, nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1))
        self.validated = []

    def forward(self, batch):
        return self.layers(batch - 2).square().mean()

    def training_step(self, batch, _):
        return self.layers(batch - 2).square().mean()  # it prepares its input, and has no use for `forward`

    def validation_step(self, batch, number):
        if not number and not self.trainer.sanity_checking:
            self.validated.append(copy.deepcopy(self.state_dict()))

    def configure_optimizers(self):
        return KINDS[self.kind](self.parameters())


def by_hand(kind, epochs):
    model = Regression(kind)
    optimizer = model.configure_optimizers()
    getattr(optimizer, "train", list)()
    for _ in range(epochs):
        for batch in BATCHES:
            optimizer.zero_grad()
            model(batch).backward()
            optimizer.step()
        yield optimizer.averaged_state_dict(model, BATCHES)


def fit(module, *callbacks, resume=None, epochs=3):
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=epochs, callbacks=[*callbacks, ShipAverage(norm_batches=4)], logger=False,
        enable_checkpointing=bool(callbacks), enable_progress_bar=False, enable_model_summary=False,
    )  # fmt: skip
    trainer.fit(module, DATA, DATA, ckpt_path=resume)
    return module


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("weights_only", [False, True])
def test_the_average_is_validated_saved_and_kept(kind, weights_only, tmp_path):
    expected = [*by_hand(kind, 3)]
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1, save_weights_only=weights_only)
    module = fit(Regression(kind), saver)
    torch.testing.assert_close(module.validated, expected)
    torch.testing.assert_close(module.state_dict(), expected[-1])
    first = Regression.load_from_checkpoint(tmp_path / "epoch=0.ckpt", kind=kind)
    torch.testing.assert_close(first.state_dict(), expected[0])
    if not weights_only:
        with pytest.warns(UserWarning, match="ModelCheckpoint"):
            resumed = fit(Regression(kind), resume=tmp_path / "epoch=0.ckpt")
        torch.testing.assert_close(resumed.state_dict(), module.state_dict(), rtol=0, atol=0)


def test_a_frozen_norm_keeps_its_statistics():
    module = Regression("ema")
    module.layers[1].eval()
    with pytest.warns(UserWarning, match="eval mode"):
        fit(module)
    assert not module.layers[1].running_mean.any()


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_from_after_the_end_resumes(kind, tmp_path):
    expected = [*by_hand(kind, 3)]
    fit(Regression(kind), epochs=2).trainer.save_checkpoint(end := tmp_path / "end.ckpt")
    for epochs in (2, 3):
        torch.testing.assert_close(fit(Regression(kind), resume=end, epochs=epochs).state_dict(), expected[epochs - 1])
