"""A small recommender: two large tables and a dense head, stepped by one lazy optimizer.

python examples/recommender.py
"""

import torch
from torch import nn

from nesterov.torch import AdamW

USERS, ITEMS, WIDTH, BATCH = 1_000_000, 100_000, 64, 4096


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, WIDTH, sparse=True) for rows in (USERS, ITEMS))
        self.head = nn.Sequential(nn.Linear(2 * WIDTH, 32), nn.ReLU(), nn.Linear(32, 1))
        for table in self.tables:
            nn.init.normal_(table.weight, std=0.01)

    def forward(self, users, items):
        return self.head(torch.cat([self.tables[0](users), self.tables[1](items)], 1)).squeeze(1)


def clicks():
    """Made-up data, in which a few users and items are far more frequent than the rest."""
    users, items = ((rows ** torch.rand(BATCH) - 1).long() for rows in (USERS, ITEMS))
    return users, items, ((users % 3 == 0) | (items % 4 == 0)).float()


def iteration(model, optimizers):
    users, items, clicked = clicks()
    model.zero_grad()
    loss = nn.functional.binary_cross_entropy_with_logits(model(users, items), clicked)
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
    return loss.item()


if __name__ == "__main__":
    torch.manual_seed(0)
    model = Recommender()
    optimizer = AdamW(model.parameters(), lr=3e-3, lazy=True, state_dtype=torch.int8, max_grad_norm=1.0)
    for step in range(301):
        loss = iteration(model, [optimizer])
        if step % 100 == 0:
            print(f"step {step}: loss {loss:.3f}")
