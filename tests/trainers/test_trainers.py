"""Real runs under Hugging Face's Trainer and Lightning, with their own clipping and mixed precision."""

import pytest
import torch

from nesterov.torch import NAdam

COMPACT = {"state_dtype": torch.int8, "ema_decay": 0.9}
pytestmark = pytest.mark.xdist_group("trainers")


def hugging_face_run(kind, folder, resume=None, **options):
    transformers = pytest.importorskip("transformers")
    transformers.set_seed(0)
    sizes = {"vocab_size": 64, "n_positions": 8, "n_embd": 64, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (24, 8))]
    arguments = transformers.TrainingArguments(
        folder, max_steps=6, save_steps=3, per_device_train_batch_size=4, learning_rate=1e-3, max_grad_norm=0.5,
        bf16=True, use_cpu=True, report_to=[], disable_tqdm=True,
    )  # fmt: skip
    chosen = kind, {"lr": 1e-3, "eps": 1e-4, **options}
    trainer = transformers.Trainer(model, arguments, train_dataset=data, optimizer_cls_and_kwargs=chosen)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return model.state_dict()


def test_hugging_face_trainer_follows_torch_and_resumes_its_checkpoint(tmp_path):
    expected = hugging_face_run(torch.optim.NAdam, tmp_path / "torch")
    torch.testing.assert_close(hugging_face_run(NAdam, tmp_path / "ours"), expected, rtol=0, atol=2e-4)
    resumed = hugging_face_run(NAdam, tmp_path / "resumed", tmp_path / "torch" / "checkpoint-3")
    torch.testing.assert_close(resumed, expected, rtol=0, atol=2e-4)


def test_hugging_face_trainer_resumes_compact_state_exactly(tmp_path):
    expected = hugging_face_run(NAdam, tmp_path / "whole", **COMPACT)
    resumed = hugging_face_run(NAdam, tmp_path / "resumed", tmp_path / "whole" / "checkpoint-3", **COMPACT)
    torch.testing.assert_close(resumed, expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [torch.optim.NAdam, NAdam], ids=["torch", "ours"])
def test_accelerate_sees_an_overflow_and_holds_the_scheduler(kind):
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(cpu=True)
    accelerator.scaler = torch.amp.GradScaler("cpu")  # it makes one itself only for a GPU
    weight = torch.ones(3, requires_grad=True)
    optimizer = kind([weight])
    optimizer, scheduler = accelerator.prepare(optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))
    skipped = []
    for factor in (1, torch.inf, 1):
        accelerator.backward(weight.sum() * factor)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        skipped.append(optimizer.step_was_skipped)
    assert skipped == [False, True, False]
    assert optimizer.state[weight]["step"] == scheduler.scheduler.last_epoch == 2


def lightning_run(kind, folder, epochs=2, resume=None, **options):
    lightning = pytest.importorskip("lightning")

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(70, 70)

        def training_step(self, batch, number):
            return self.layer(batch).float().square().mean() * (torch.inf if number == 1 else 1)

        def configure_optimizers(self):
            return kind(self.parameters(), eps=1e-4, **options)

    torch.manual_seed(0)
    module, data = Regression(), torch.utils.data.DataLoader(torch.randn(16, 70), 4)
    precision = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 64.0))
    trainer = lightning.Trainer(
        accelerator="cpu", plugins=precision, gradient_clip_val=0.1, max_epochs=epochs, logger=False,
        enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
    )  # fmt: skip
    trainer.fit(module, data, ckpt_path=resume)
    trainer.save_checkpoint(folder / f"{epochs}.ckpt")
    return module.state_dict(), trainer.optimizers[0].state[module.layer.bias]["step"], precision.scaler.get_scale()


@pytest.mark.filterwarnings("ignore:.*does not have many workers")
def test_lightning_skips_overflows_as_with_torch_and_resumes(tmp_path):
    ours = lightning_run(NAdam, tmp_path)
    torch.testing.assert_close(ours, lightning_run(torch.optim.NAdam, tmp_path), rtol=0, atol=1e-4)
    assert ours[1:] == (6, 16)
    lightning_run(NAdam, tmp_path, epochs=1, **COMPACT)
    resumed = lightning_run(NAdam, tmp_path, resume=tmp_path / "1.ckpt", **COMPACT)
    torch.testing.assert_close(resumed, lightning_run(NAdam, tmp_path, **COMPACT), rtol=0, atol=0)
