"""The convolutional autoencoder of Dozat (2016)."""

import torch
from torch import nn


class Autoencoder(nn.Module):
    """Compresses `(N, 1, 28, 28)` images to 16 numbers each and reconstructs them.

    The paper fixes the number of layers and the size of the code. The other sizes are those of the
    network that it adapts (Swarbrick Jones, 2015): 224,177 parameters in all.
    """

    def __init__(self) -> None:
        super().__init__()
        # ReLU commutes with max-pooling and upsampling, so it stands where the image is smaller.
        self.encoder = nn.Sequential(
            nn.Conv2d(1, 16, 3),
            nn.ReLU(inplace=True),
            nn.Conv2d(16, 16, 3),
            nn.MaxPool2d(2),
            nn.ReLU(inplace=True),
            nn.Conv2d(16, 32, 3),
            nn.MaxPool2d(2),
            nn.ReLU(inplace=True),
            nn.Flatten(),
            nn.Linear(800, 128),
            nn.ReLU(inplace=True),
            nn.Linear(128, 16),
        )
        self.expander = nn.Sequential(
            nn.Linear(16, 128),
            nn.ReLU(inplace=True),
            nn.Linear(128, 800),
            nn.ReLU(inplace=True),
            nn.Unflatten(1, (32, 5, 5)),
        )
        self.decoder = nn.Sequential(
            nn.Upsample(scale_factor=2),
            nn.Conv2d(32, 16, 3, padding=2),
            nn.ReLU(inplace=True),
            nn.Upsample(scale_factor=2),
            nn.Conv2d(16, 16, 3, padding=2),
            nn.ReLU(inplace=True),
            nn.Conv2d(16, 1, 3, padding=2),
        )
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)
        # CPU convolutions are much faster in this layout.
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.expander(self.encoder(images))
        reconstructions: torch.Tensor = self.decoder(features.contiguous(memory_format=torch.channels_last))
        return reconstructions
