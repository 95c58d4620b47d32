"""A small transformer that predicts the next byte of the language reference that ships with Python.

Run it with: nesterov compare examples/language_model.py --trials 6 --epochs 3
"""

from pydoc_data.topics import topics

import torch
from torch import nn

from nesterov.lab.task import Task

CONTEXT, WIDTH, BYTES = 32, 64, 256


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(BYTES, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BYTES))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        future = nn.Transformer.generate_square_subsequent_mask(CONTEXT, device=text.device)
        states = self.tokens(text) + self.positions.weight
        for block in self.blocks:
            states = block(states, future, is_causal=True)
        return self.head(states)


# Topics quote one another. Keeping each paragraph once keeps validation text out of the training set.
paragraphs = dict.fromkeys(" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
windows = torch.tensor(list("\n".join(paragraphs).encode())).unfold(0, CONTEXT + 1, CONTEXT)
train, validation = windows[:3000], windows[3000:3500]

task = Task(
    model=Transformer,
    train=(train[:, :-1], train[:, 1:]),
    validation=(validation[:, :-1], validation[:, 1:]),
    loss=lambda logits, targets: nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten()),
    batch_size=32,
)
