"""Muon under FSDP2 on two real processes, each of which compares its run with an unsharded one."""

import copy
from unittest import mock

import torch
import torch.distributed as dist
import two_ranks
from torch import nn

from nesterov.torch import Muon


class Model(nn.Module):
    """Split in two, 1 row leaves a process empty-handed, and 3, 5 or 7 rows leave it with less."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv1d(2, 5, 3)
        self.experts = nn.Parameter(torch.randn(3, 10, 7))
        self.squares = nn.ModuleList(nn.Linear(7, 7) for _ in range(3))
        self.wide = nn.Linear(7, 160)
        self.large = nn.Linear(160, 131)  # enough work for bfloat16
        self.unsharded = nn.Linear(131, 3)
        self.last = nn.Linear(3, 1)
        self.lone_expert = nn.Parameter(torch.randn(1, 3, 3))

    def forward(self, x, step):
        x = (self.convolution(x).flatten(1) @ self.experts).tanh().mean(0)
        for square in self.squares[step % 2 :]:  # the first has no gradient on every other step
            x = square(x).tanh()
        x = self.unsharded(self.large(self.wide(x).tanh()).tanh())
        return self.last(x @ self.lone_expert[0]).square().mean()


def compare_with_unsharded(tolerance, **options):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    whole = Model()
    sharded, start = copy.deepcopy(whole), copy.deepcopy([*whole.parameters()])
    fully_shard(sharded, ignored_params=set(sharded.unsharded.parameters()))
    models = whole, sharded
    optimizers = [Muon(model, lr=0.02, routes={"last.weight": "matrix"}, **options) for model in models]
    for step in range(4):
        x = torch.randn(16, 2, 4)
        if step == 2:
            saved = get_optimizer_state_dict(sharded, optimizers[1])
            optimizers[1] = Muon(sharded, routes={"last.weight": "matrix"}, **options)
            set_optimizer_state_dict(sharded, optimizers[1], saved)
        for model, optimizer in zip(models, optimizers, strict=True):
            model(x, step).backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(optimizers[1].grad_norm, optimizers[0].grad_norm, rtol=tolerance, atol=0)
    assert sharded.last.weight.to_local().numel() == (3, 0)[dist.get_rank()]
    for (name, param), expected, first in zip(sharded.named_parameters(), whole.parameters(), start, strict=True):
        gathered = getattr(param, "full_tensor", param.detach)()
        assert (error := (gathered - expected).norm() / (expected - first).norm()) < tolerance, (name, error)


def equals_the_unsharded_run(_):
    # These gradients have a low rank, so in bfloat16 one differing bit moves a step by a few percent.
    compare_with_unsharded(0.15)
    with mock.patch("torch.cpu.get_capabilities", dict):
        compare_with_unsharded(1e-3)
        compare_with_unsharded(1e-4, max_grad_norm=1e-3, normalize_rows=True, look_ahead=0.5, ns_method="classic")


def test_fsdp2_equals_the_unsharded_run(tmp_path):
    two_ranks.assert_passed(equals_the_unsharded_run, two_ranks.launch(__file__, tmp_path))


if __name__ == "__main__":
    two_ranks.serve([equals_the_unsharded_run])
