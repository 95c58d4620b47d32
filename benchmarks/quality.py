"""Final validation loss in each storage mode: python benchmarks/quality.py autoencoder|distilgpt2"""

import argparse
import statistics
from pathlib import Path
from pydoc_data.topics import topics

import torch

from nesterov.lab.reproduce import mnist
from nesterov.lab.reproduce.autoencoder import Autoencoder
from nesterov.torch import NAdamW

BF16, FP32 = torch.bfloat16, torch.float32
MODES = {
    "fp32": (FP32, {}),
    "fp32 weights, bf16 state": (FP32, {"state_dtype": BF16}),
    "fp32 weights, 8-bit state": (FP32, {"state_dtype": torch.int8}),
    "bf16 weights and state": (BF16, {}),
    "corrected bf16 weights, 8-bit state": (BF16, {"state_dtype": torch.int8, "weight_correction": True}),
    "bf16, rounded to nearest": (BF16, {"rounding": "nearest"}),
}


class Reconstruction:
    """Three epochs of the paper's autoencoder."""

    lr, batch, epochs = 7e-4, 128, 3  # at higher rates, seeds differ by more than any mode does
    model = Autoencoder

    def __init__(self, data):
        images = torch.tensor(mnist.read(data) if data else mnist.download()).reshape(-1, 1, 28, 28) / 255
        self.train, self.validation = images[:50_000], images[50_000:]

    @staticmethod
    def loss(model, images):
        return (model(images.to(next(model.parameters()).dtype)).float() - images).square().mean()


class FineTune:
    """60 steps on the text of Python's language reference, which ships with Python."""

    lr, batch, epochs = 5e-5, 2, 1

    def __init__(self, _):
        import transformers

        self._transformers, self._name = transformers, "distilbert/distilgpt2"
        text = " ".join(
            dict.fromkeys(" ".join(part.split()) for page in topics.values() for part in page.split("\n\n"))
        )
        tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(self._name)(text, verbose=False).input_ids)
        passages = tokens[: len(tokens) // 128 * 128].view(-1, 128)
        passages = passages[torch.randperm(len(passages), generator=torch.Generator().manual_seed(0))]
        self.train, self.validation = passages[:120], passages[120:144]

    def model(self):
        # Without dropout, a seed means the same run in every mode.
        return self._transformers.AutoModelForCausalLM.from_pretrained(self._name, dtype=FP32).eval()

    @staticmethod
    def loss(model, tokens):
        return model(tokens, labels=tokens).loss


def final_loss(task, dtype, options, seed):
    torch.manual_seed(seed)
    model = task.model()
    exact = model.state_dict()
    optimizer = NAdamW(model.to(dtype).parameters(), lr=task.lr, **options)
    if options.get("weight_correction"):
        optimizer.load_float32_weights(model, exact)
    batches = [batch for _ in range(task.epochs) for batch in torch.randperm(len(task.train)).split(task.batch)]
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for batch in batches:
        optimizer.zero_grad()
        task.loss(model, task.train[batch]).backward()
        optimizer.step()
        scheduler.step()
    model.float()  # the weights are judged, not bfloat16's arithmetic
    with torch.no_grad():
        return statistics.fmean(task.loss(model, part).item() for part in task.validation.chunk(8))


if __name__ == "__main__":
    tasks = {"autoencoder": Reconstruction, "distilgpt2": FineTune}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--data", type=Path, help="a copy of MNIST (default: download it)")
    arguments = parser.parse_args()
    task, baseline = tasks[arguments.task](arguments.data), None
    for mode, (dtype, options) in MODES.items():
        losses = [final_loss(task, dtype, options, seed) for seed in range(3)]
        mean = statistics.fmean(losses)
        baseline = baseline or mean
        print(
            f"| {mode} | {mean:.4g} | {min(losses):.4g} to {max(losses):.4g} | {mean / baseline - 1:+.2%} |", flush=True
        )
