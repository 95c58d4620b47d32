"""A small CNN with batch norm on Fashion-MNIST (Xiao, Rasul and Vollgraf).

Run it with: nesterov compare examples/fashion.py --optimizers adamw,muon --trials 6
"""

import numpy as np
import torch
from downloads import fetch
from torch import Tensor, nn

from nesterov.lab.reproduce import mnist
from nesterov.lab.task import Metric, Task

URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
SHA256 = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
}
LABELS_HEADER_BYTES = 8
HELD_OUT = 5000


def stage(inputs: int, outputs: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def model() -> nn.Module:
    layers = nn.Sequential(stage(1, 16), stage(16, 32), stage(32, 64), nn.Flatten(), nn.Linear(64 * 3 * 3, 10))
    return layers.to(memory_format=torch.channels_last)


def accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(1) == labels).float().mean()


images_file, labels_file = (fetch(f"{URL}/{name}.gz", sha256, f"fashion-{name}") for name, sha256 in SHA256.items())
images = torch.tensor(mnist.read(images_file)).unsqueeze(1) / 255
labels = torch.tensor(np.fromfile(labels_file, np.uint8, offset=LABELS_HEADER_BYTES)).long()

task = Task(
    model=model,
    train=(images[HELD_OUT:], labels[HELD_OUT:]),
    validation=(images[:HELD_OUT], labels[:HELD_OUT]),
    loss=nn.functional.cross_entropy,
    metric=Metric("accuracy", accuracy),
    batch_size=128,
    steps=650,
    warmup=0.05,
    decay="linear",
    no_decay=lambda name, weights: weights.ndim < 2,
)
