"""nanoGPT's CPU recipe (Karpathy): a transformer that predicts the next character of tiny Shakespeare.

Run it with: nesterov compare examples/shakespeare.py --optimizers "adamw(weight_decay=0.1),muon" --trials 6
"""

import math

import torch
from downloads import fetch
from torch import Tensor, nn

from nesterov.lab.task import Task

URL = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
LAYERS, HEADS, WIDTH, CONTEXT = 4, 4, 128, 64
# Training windows overlap. Starting one at every character would only make the data slower to check.
WINDOW_SPACING = 7
# A third of the held-out text keeps validation cheap.
VALIDATION_SPACING = 3 * CONTEXT

characters, text = torch.tensor(list(fetch(URL, SHA256, "tinyshakespeare.txt").read_bytes())).unique(
    return_inverse=True
)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_in = nn.Sequential(nn.LayerNorm(WIDTH, bias=False), nn.Linear(WIDTH, 3 * WIDTH, bias=False))
        self.attention_out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp_in = nn.Sequential(nn.LayerNorm(WIDTH, bias=False), nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.GELU())
        self.mlp_out = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, states: Tensor) -> Tensor:
        queries, keys, values = self.attention_in(states).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        states = states + self.attention_out(attended.transpose(1, 2).flatten(2))
        return states + self.mlp_out(self.mlp_in(states))


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(len(characters), WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm = nn.LayerNorm(WIDTH, bias=False)
        self.head = nn.Linear(WIDTH, len(characters), bias=False)
        self.head.weight = self.tokens.weight
        for name, weights in self.named_parameters():
            if weights.ndim == 2:
                # As in GPT-2, the layers that add to the residual stream start smaller.
                nn.init.normal_(weights, std=0.02 / math.sqrt(2 * LAYERS) if "_out" in name else 0.02)

    def forward(self, window: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.tokens(window) + self.positions.weight)))


def windows(part: Tensor, spacing: int) -> tuple[Tensor, Tensor]:
    rows = part.unfold(0, CONTEXT + 1, spacing)
    return rows[:, :-1], rows[:, 1:]


last_tenth = len(text) * 9 // 10

task = Task(
    model=GPT,
    train=windows(text[:last_tenth], WINDOW_SPACING),
    validation=windows(text[last_tenth:], VALIDATION_SPACING),
    loss=lambda logits, targets: nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten()),
    batch_size=12,
    steps=2000,
    warmup=0.05,
    decay="linear",
    max_grad_norm=1.0,
    no_decay=lambda name, weights: weights.ndim < 2,
)
