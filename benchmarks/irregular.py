"""Work that is not one dense step on the kernel: sparse tables, experts, the plain path and stepping in backward."""

import copy
import gc
import itertools
import random
import statistics
import time
from functools import partial

import torch
from races import compare, race
from recommender import Recommender, iteration
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import nesterov.torch
from nesterov.lab.bench import shapes, table
from nesterov.lab.bench.steps import alone, eager_peers, ours, parameters, perceptron, stock
from nesterov.lab.bench.timing import timed

MOMENTUM = {"momentum": 0.9}


def on_table(factory, rows, width, ids, dtype=torch.float32):
    weight = nn.Parameter(torch.ones(rows, width, dtype=dtype))
    values, step = torch.randn(ids, width, dtype=dtype), timed(factory([weight]).step)

    def sample():
        weight.grad = torch.sparse_coo_tensor(
            torch.randint(rows, (1, ids)), values.clone(), weight.shape, check_invariants=False
        )
        return step()

    return sample


def mean_of_first(steps, samplers, rounds):
    """For work whose cost changes as it goes: the median over fresh starts of the mean of the first steps."""
    means = {name: [] for name in samplers}
    for _ in range(rounds):
        started = {name: start() for name, start in samplers.items()}
        gc.collect()  # or a collection of all these new tensors lands in one of the steps
        seconds = [{name: sample() for name, sample in started.items()} for _ in range(steps)]
        for name in samplers:
            means[name].append(statistics.mean(turn[name] for turn in seconds))
    return {name: statistics.median(values) for name, values in means.items()}


def sparse():
    large, small = partial(on_table, rows=10**6, width=64, ids=8192), partial(on_table, rows=10**5, width=16, ids=512)
    sparse_adam = {"torch SparseAdam": stock("SparseAdam")}
    for name, on in [
        ("1 M x 64, 8,192 ids", large),
        ("10 M x 64, 8,192 ids", partial(large, rows=10**7)),
        ("100,000 x 16, 512 ids", small),
        ("300,000 x 100, 3,000 ids", partial(on_table, rows=300_000, width=100, ids=3000)),
    ]:
        race(f"SparseAdam, {name}", on, ours("SparseAdam"), sparse_adam)
        race(f"SGD, {name}", on, ours("SGD"), {"torch SGD": stock("SGD")})
    compact = ours("AdamW", lazy=True, state_dtype="int8", max_grad_norm=1.0)
    race("lazy AdamW, 8-bit state, clipped, 1 M x 64", large, compact, sparse_adam)

    models = Recommender(), Recommender()
    separate = [torch.optim.SparseAdam(models[1].tables.parameters()), torch.optim.AdamW(models[1].head.parameters())]
    compare(
        "a whole iteration of the recommender",
        timed(partial(iteration, models[0], [nesterov.torch.AdamW(models[0].parameters(), lazy=True)])),
        {"torch SparseAdam with AdamW": timed(partial(iteration, models[1], separate))},
    )


def sparse_momentum():
    on = partial(on_table, rows=10**6, width=64, ids=8192)
    starts = {"ours": partial(on, ours("SGD", **MOMENTUM)), "torch SGD": partial(on, stock("SGD", **MOMENTUM))}
    starts["ours"]()()  # compiles the kernel
    for steps, rounds in ((10, 7), (200, 1)):  # torch's steps keep growing, and 1,000 would take too long
        seconds = mean_of_first(steps, starts, rounds)
        table.print_row(f"SGD with momentum, 1 M x 64, first {steps:,} steps", seconds.pop("ours"), seconds)


def on_experts(factory, choose, experts=3000, shape=(64, 64)):
    params = parameters([shape] * experts)
    grads, step, chooser = [param.grad for param in params], timed(factory(params).step), choose(experts)
    chosen = range(experts)

    def sample():
        nonlocal chosen
        for place in chosen:
            params[place].grad = None
        for place in (chosen := next(chooser)):
            params[place].grad = grads[place]
        return step()

    return sample


def at_random(experts, warm=False):
    draw = random.Random(0)
    return itertools.chain([range(experts)] * warm, (draw.sample(range(experts), 24) for _ in itertools.count()))


def alternately(experts):
    return itertools.cycle([range(0, experts, 2), range(1, experts, 2)])


def experts():
    for kind, options in (("AdamW", {}), ("SGD", MOMENTUM)):
        peers = eager_peers(kind, **options) | {f"torch {kind}, fused": stock(kind, fused=True, **options)}
        if kind == "SGD":  # torch's fused SGD cannot take buffers that start at different steps
            peers.popitem()
        factories = {"ours": ours(kind, **options), **peers}
        seconds = mean_of_first(30, {name: partial(on_experts, f, at_random) for name, f in factories.items()}, 3)
        table.print_row(f"{kind}, 24 of 3,000 experts, nearly all new", seconds.pop("ours"), seconds)
        warm = partial(on_experts, choose=partial(at_random, warm=True))
        race(f"{kind}, 24 of 3,000 experts, all seen", warm, ours(kind, **options), peers)
        halves = partial(on_experts, choose=alternately, experts=200)
        race(f"{kind}, alternate halves of 200 frozen", halves, ours(kind, **options), peers)


class Dispatches(TorchDispatchMode):
    """Counts operations other than views and readings of counters."""

    count = 0

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        self.count += not function.is_view and "_local_scalar_dense" not in str(function)
        return function(*args, **kwargs or {})


def dispatches(factory):
    (optimizer := factory(parameters(shapes.lora(20)))).step()
    with Dispatches() as mode:
        optimizer.step()
    return mode.count


def plain():
    nesterov.torch.use_kernels(False)
    sets = {"GPT-2 small": shapes.GPT2_SMALL, "ResNet-18": shapes.RESNET18, "465 vectors of 256": [(256,)] * 465}
    for kind, options in (("NAdam", {}), ("AdamW", {}), ("SGD", MOMENTUM), ("RMSprop", {})):
        factory, peer = ours(kind, **options), stock(kind, foreach=True, **options)
        work = f"plain {kind} ({dispatches(factory)} operations, torch {dispatches(peer)})"
        for name, sizes in {**sets, "6-tensor MLP": shapes.mlp(64, 96, 64, 10)}.items():
            race(f"{work}, {name}", partial(alone, shapes=sizes), factory, {"torch, foreach": peer}, seconds=1)
    nesterov.torch.use_kernels(True)


def backward():
    def whole_iteration(model, batch, in_backward):
        optimizer = nesterov.torch.NAdam((model := copy.deepcopy(model)).parameters())
        if in_backward:
            nesterov.torch.step_in_backward(optimizer)

        def sample():
            start = time.perf_counter()
            (model(batch) - torch.rand_like(batch)).square().mean().backward()
            if not in_backward:
                optimizer.step()
                optimizer.zero_grad()
            return time.perf_counter() - start

        return sample

    for width, layers in ((64, 48), (256, 24), (2048, 6)):
        on = partial(whole_iteration, perceptron(*[width] * (layers + 1)), torch.rand(32, width))
        compare(f"stepping in backward, {layers} layers of {width}", on(True), {"our ordinary step": on(False)})
