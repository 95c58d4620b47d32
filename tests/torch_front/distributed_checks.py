"""One rank of test_distributed.py. Each check compares two gloo processes with one unsharded run."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import two_ranks
from lamb import lamb
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from nesterov.rules import rule
from nesterov.torch import Muon, NAdam, from_rule, step_in_backward

OPTIONS = {"lr": 0.01, "eps": 1e-4, "max_grad_norm": 0.05, "ema_decay": 0.9}
COMPACT = {"lr": 0.01, "eps": 1e-4, "state_dtype": torch.int8}


def network(inputs=150):
    """Its last weights have three rows and one, so shards are uneven and empty."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(inputs, 33), nn.Tanh(), nn.Linear(33, 3), nn.Linear(3, 1))


def sharded(model, ranks=2):
    mesh = init_device_mesh("cpu", (2 // ranks, ranks), mesh_dim_names=("replicas", "shards"))
    return fully_shard(model, mesh=mesh["shards"] if ranks == 2 else mesh)


def fit(model, optimizer, steps=range(3), split=True):
    inputs = next(model.parameters()).shape[1]
    for step in steps:
        batch = torch.randn(8, inputs, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        (model(batch.chunk(2)[dist.get_rank()] if split else batch) - 1).square().mean().backward()
        optimizer.step()
    return optimizer


def whole(model):
    return [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]


def unsharded(steps=3, **options):
    model = network()
    return model, fit(model, NAdam(model.parameters(), **options), range(steps), split=False)


def assert_same_run(model, optimizer):
    expected, reference = unsharded(**OPTIONS)
    assert set(optimizer.paths().values()) == {"cpu"}
    assert reference.grad_norm > OPTIONS["max_grad_norm"]
    torch.testing.assert_close(optimizer.grad_norm, reference.grad_norm, rtol=1e-5, atol=0)
    torch.testing.assert_close(whole(model), whole(expected))


def ddp_with_bucket_views(_):
    model = nn.parallel.DistributedDataParallel(network(), gradient_as_bucket_view=True)
    assert_same_run(model, fit(model, NAdam(model.parameters(), **OPTIONS)))
    with pytest.raises(ValueError, match="before DDP averages"):
        step_in_backward(NAdam(model.parameters()))


def zero_redundancy(_):
    model = nn.parallel.DistributedDataParallel(network())
    optimizer = fit(model, ZeroRedundancyOptimizer(model.parameters(), NAdam, **OPTIONS))
    assert_same_run(model, optimizer.optim)


def zero_redundancy_resumes_compact_state(_):
    def build(model):
        model = nn.parallel.DistributedDataParallel(model)
        return model, ZeroRedundancyOptimizer(model.parameters(), NAdam, max_grad_norm=1.0, **COMPACT)

    model, optimizer = build(network())
    fit(model, optimizer).consolidate_state_dict(to=0)
    saved = [copy.deepcopy(optimizer.state_dict()) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(saved)
    twin, fresh = build(copy.deepcopy(model.module))
    fresh.load_state_dict(saved[0])
    fit(twin, fresh, [3])
    fit(model, optimizer, [3])
    torch.testing.assert_close(whole(twin), whole(model), rtol=0, atol=0)


def fsdp_with_uneven_and_empty_shards(_):
    model = sharded(network())
    optimizer = fit(model, NAdam(model.parameters(), **OPTIONS))
    assert_same_run(model, optimizer)
    expected, reference = unsharded(**OPTIONS)
    with optimizer.averaged_weights(), reference.averaged_weights():
        torch.testing.assert_close(whole(model), whole(expected))


def fsdp_forgets_the_whole_weights_that_it_gathered(_):
    runs = []
    for model in (sharded(network()), network()):
        is_split = isinstance(model[0].weight, DTensor)
        optimizer = fit(model, NAdam(model.parameters(), **OPTIONS), split=is_split)
        with torch.no_grad():
            outputs = [model(torch.ones(150))]
            with optimizer.averaged_weights():
                outputs.append(model(torch.ones(150)))
            runs.append([*outputs, model(torch.ones(150))])
    torch.testing.assert_close(*runs)


def fsdp_offloads_to_the_host(folder):
    def offloaded(kind, options):
        model = fully_shard(network(128), offload_policy=CPUOffloadPolicy(pin_memory=False))
        return model, kind(model.parameters(), **options)

    for number, (kind, options) in enumerate([(NAdam, OPTIONS), (NAdam, COMPACT), (Muon, {"whole_model": True})]):
        (model, optimizer), (twin, fresh), expected = offloaded(kind, options), offloaded(kind, options), network(128)
        fit(model, optimizer)
        fit(expected, kind(expected.parameters(), **options), split=False)
        torch.testing.assert_close(whole(model), whole(expected), rtol=0, atol=5e-3 if options is COMPACT else 1e-5)
        dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder / str(number))
        dcp.load(saved := dict(zip("mo", get_state_dict(twin, fresh), strict=True)), checkpoint_id=folder / str(number))
        set_state_dict(twin, fresh, model_state_dict=saved["m"], optim_state_dict=saved["o"])
        fit(twin, fresh, [3])
        fit(model, optimizer, [3])
        torch.testing.assert_close(whole(twin), whole(model), rtol=0, atol=0)


def fsdp_steps_in_backward(_):
    model = sharded(network())
    with step_in_backward(optimizer := NAdam(model.parameters(), lr=0.01, eps=1e-4)):
        fit(model, optimizer)
    assert all(param.grad is None for param in model.parameters())
    torch.testing.assert_close(whole(model), whole(unsharded(lr=0.01, eps=1e-4)[0]))


def fsdp_corrects_weights(_):
    exact = sharded(network()).state_dict()
    model = sharded(network().bfloat16())
    optimizer = NAdam(model.parameters(), weight_correction=True, **COMPACT)
    optimizer.load_float32_weights(model, exact)
    for name, value in optimizer.float32_weights(model).items():
        torch.testing.assert_close(value.full_tensor(), exact[name].full_tensor(), rtol=2**-16, atol=0)


def one_all_reduce_counts_every_element_once(_):
    mesh = init_device_mesh("cpu", (2,))
    placements = [Shard(0), Shard(1), Replicate(), Replicate()]
    params = [distribute_tensor(torch.ones(3, 5), mesh, [placement]) for placement in placements] + [torch.ones(4)]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer, calls, all_reduce = NAdam(params, max_grad_norm=1.0), [], dist.all_reduce
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_reduce", lambda *args, **kwargs: calls.append(all_reduce(*args, **kwargs)))
        optimizer.step()
    assert (optimizer.grad_norm.item(), len(calls)) == (8, 1)

    params[3].grad = DTensor.from_local(torch.full((3, 5), 0.5), mesh, [Partial()])
    optimizer.step()
    assert optimizer.grad_norm == 8
    torch.testing.assert_close(params[3].full_tensor(), params[2].full_tensor())

    if dist.get_rank() == 1:
        params[0].grad.to_local().fill_(torch.inf)
    optimizer.step()
    assert optimizer.skipped_steps == 1


def save(model, optimizer, folder):
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)


def load(model, optimizer, folder):
    state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])


def resume(folder, ranks, options, inputs=150):
    """A run on two shards, and the same run resumed halfway on `ranks` shards."""
    model = sharded(network(inputs))
    save(model, optimizer := fit(model, NAdam(model.parameters(), **options)), folder)
    twin = sharded(network(inputs), ranks)
    load(twin, fresh := NAdam(twin.parameters(), **options), folder)
    fit(twin, fresh, [3])
    fit(model, optimizer, [3])
    assert set(fresh.paths().values()) == {"cpu"}
    return whole(twin), whole(model)


def checkpoint_resumes_exactly(folder):
    torch.testing.assert_close(*resume(folder / "stock", 2, OPTIONS), rtol=0, atol=0)
    torch.testing.assert_close(*resume(folder / "compact", 2, COMPACT), rtol=0, atol=0)


def checkpoint_reshards(folder):
    torch.testing.assert_close(*resume(folder / "stock", 1, OPTIONS))
    torch.testing.assert_close(*resume(folder / "whole blocks", 1, COMPACT, inputs=256))


def compact_state_that_cannot_reshard_is_exported(folder):
    with pytest.raises(ValueError, match=r"cannot be resharded.*stock_state_dict"):
        resume(folder / "refused", 1, COMPACT)

    model = sharded(network())
    optimizer = fit(model, NAdam(model.named_parameters(), **COMPACT))
    dcp.save({"m": model.state_dict(), "o": optimizer.stock_state_dict()}, checkpoint_id=folder / "stock")
    twin = sharded(network(), 1)
    fresh = fit(twin, NAdam(twin.named_parameters(), **COMPACT), [0])
    dcp.load(state := {"m": twin.state_dict(), "o": fresh.stock_state_dict()}, checkpoint_id=folder / "stock")
    fresh.load_state_dict(state["o"])
    fit(twin, fresh, [3])
    fit(model, optimizer, [3])
    torch.testing.assert_close(whole(twin), whole(model), rtol=0, atol=2e-3)


def rules_reduce_over_all_shards(_):
    for chosen, options in ((lamb, {"max_grad_norm": 0.05}), (peaked, {"centre": lambda x: x - x.mean(0)})):
        model, expected = sharded(network()), network()
        optimizer = fit(model, from_rule(chosen)(model.parameters(), lr=0.01, **options))
        fit(expected, from_rule(chosen)(expected.parameters(), lr=0.01, **options), split=False)
        assert set(optimizer.paths().values()) == {"cpu"}
        torch.testing.assert_close(whole(model), whole(expected), rtol=1e-4, atol=1e-5)


@rule()
def peaked(xp, weight, grad, state, t, *, centre, lr=0.1):
    return lr * (xp.apply(centre, grad) + xp.mean(grad)) / (1 + xp.max(abs(grad)))


def compact_state_saves_as_trainers_do(_):
    for options in (StateDictOptions(full_state_dict=True), StateDictOptions(flatten_optimizer_state_dict=True)):
        model, twin = sharded(network()), sharded(network())
        optimizer, fresh = fit(model, NAdam(model.parameters(), **COMPACT)), NAdam(twin.parameters(), **COMPACT)
        get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        weights, saved = get_state_dict(model, optimizer, options=options)
        set_state_dict(twin, fresh, model_state_dict=weights, optim_state_dict=saved, options=options)
        fit(twin, fresh, [3])
        fit(model, optimizer, [3])
        torch.testing.assert_close(whole(twin), whole(model), rtol=0, atol=0)


def averages_are_whole_and_outlive_their_context(_):
    expected, reference = unsharded(**OPTIONS)
    averages = reference.averaged_state_dict(expected)
    model = sharded(network())
    optimizer = fit(model, NAdam(model.parameters(), **OPTIONS))
    with optimizer.averaged_weights():
        inside = model.state_dict()
    for entries in (inside, optimizer.averaged_state_dict(model)):
        torch.testing.assert_close({name: value.full_tensor() for name, value in entries.items()}, dict(averages))

    model = nn.parallel.DistributedDataParallel(network())
    partitioned = fit(model, ZeroRedundancyOptimizer(model.parameters(), NAdam, **OPTIONS))
    torch.testing.assert_close(partitioned.optim.averaged_state_dict(model.module), averages)
    torch.testing.assert_close(whole(model), whole(expected))


def a_partition_is_recognised_however_it_was_built(_):
    model = nn.parallel.DistributedDataParallel(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), NAdam, **OPTIONS)
    optimizer.optim = NAdam(optimizer.optim.param_groups, **OPTIONS)
    gc.freeze()
    assert_same_run(model, fit(model, optimizer).optim)


CHECKS = [
    rules_reduce_over_all_shards,
    compact_state_saves_as_trainers_do,
    averages_are_whole_and_outlive_their_context,
    a_partition_is_recognised_however_it_was_built,
    ddp_with_bucket_views,
    zero_redundancy,
    zero_redundancy_resumes_compact_state,
    fsdp_with_uneven_and_empty_shards,
    fsdp_forgets_the_whole_weights_that_it_gathered,
    fsdp_offloads_to_the_host,
    fsdp_steps_in_backward,
    fsdp_corrects_weights,
    one_all_reduce_counts_every_element_once,
    checkpoint_resumes_exactly,
    checkpoint_reshards,
    compact_state_that_cannot_reshard_is_exported,
]

if __name__ == "__main__":
    two_ranks.serve(CHECKS)
