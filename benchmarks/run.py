"""Measures the figures of docs/performance.md: python benchmarks/run.py [SUITE ...]"""

import argparse
from functools import partial

import irregular
import torch
from peers import clip_step_average, compiled, traffic_only, training, with_gradients_put_back
from races import compare, race

import nesterov.torch
from nesterov.lab.bench import shapes, table
from nesterov.lab.bench.steps import (
    alone,
    eager_peers,
    in_loop,
    one_group_each,
    ours,
    parameters,
    perceptron,
    stock,
    timed_on,
)
from nesterov.lab.bench.timing import timed
from nesterov.lab.reproduce.autoencoder import Autoencoder

LARGE = {"ResNet-18": shapes.RESNET18, "GPT-2 small": shapes.GPT2_SMALL}
SMALL = {"200 LoRA matrices": shapes.lora(200), "465 vectors of 256": [(256,)] * 465}
HELD_OUT = {
    "transformer of width 520": shapes.transformer(520, 7, 30011, 333),
    "333 odd matrices": [(3 + number * 37 % 211, 5 + number * 53 % 389) for number in range(333)],
    "2,000 LoRA matrices": shapes.lora(2000, 640, 4),
    "4,650 vectors of 100": [(100,)] * 4650,
}
FUSED_ADAM = {"torch Adam, fused": stock("Adam", fused=True)}
BF16, INT8 = torch.bfloat16, torch.int8


def large():
    for name, sizes in LARGE.items():
        on = partial(alone, shapes=sizes)
        compare(
            f"NAdam, {name}",
            on(ours("NAdam")),
            {label: on(peer) for label, peer in eager_peers("NAdam").items()},
            {"torch NAdam, compiled": compiled(parameters(sizes))},
            {label: on(peer) for label, peer in FUSED_ADAM.items()},
            traffic_only(sizes),
            seconds=5,
        )


def small():
    for name, sizes in {**SMALL, "6-tensor MLP": shapes.mlp(64, 96, 64, 10)}.items():
        race(f"NAdam, {name}", partial(alone, shapes=sizes), ours("NAdam"), FUSED_ADAM)
    for name, sizes in SMALL.items():
        grouped = lambda factory, sizes=sizes: alone(one_group_each(factory), sizes)  # noqa: E731
        race(f"NAdam, {name}, one group each", grouped, ours("NAdam"), FUSED_ADAM)


def loop_models():
    models = [(perceptron(784, width, width, 10), torch.rand(128, 784)) for width in (280, 700, 1400, 2080)]
    for model, batch in [*models, (Autoencoder(), torch.rand(128, 1, 28, 28))]:
        kind = "autoencoder" if isinstance(model, Autoencoder) else "MLP"
        yield f"{kind} of {sum(p.numel() for p in model.parameters()) / 1e6:.1f} M", model, batch


def loop():
    for name, model, batch in loop_models():
        on = partial(in_loop, model=model, batch=batch)
        race(f"NAdam in a loop, {name}", on, ours("NAdam"), FUSED_ADAM, seconds=3)


def family():
    for name, sizes in {**LARGE, **SMALL}.items():
        on = partial(alone, shapes=sizes)
        for kind in ("RMSprop", "Adamax"):
            race(f"{kind}, {name}", on, ours(kind), eager_peers(kind), seconds=1)
        for kind, options in (("SGD", {"momentum": 0.9}), ("Adam", {}), ("AdamW", {})):
            fused = {f"torch {kind}, fused": stock(kind, fused=True, **options)}
            race(f"{kind}, {name}", on, ours(kind, **options), fused, seconds=1)


def compact():
    import bitsandbytes

    on = partial(alone, shapes=shapes.GPT2_SMALL)
    fused = {"torch AdamW, fused fp32": on(stock("AdamW", fused=True))}
    fused_bf16 = {"torch AdamW, fused bf16": on(stock("AdamW", fused=True), dtype=BF16)}
    compare("bf16 weights and state", on(ours("NAdamW"), dtype=BF16), fused, fused_bf16)
    compare("fp32 weights, bf16 state", on(ours("NAdamW", state_dtype=BF16)), fused)
    corrected = ours("NAdamW", state_dtype=INT8, weight_correction=True)
    compare("corrected bf16 weights, 8-bit state", on(corrected, dtype=BF16), fused)
    eight_bit = {"bitsandbytes AdamW8bit": on(bitsandbytes.optim.AdamW8bit)}
    compare("fp32 weights, 8-bit state", on(ours("NAdamW", state_dtype=INT8)), fused, eight_bit)


def one_pass():
    def separately(factory):
        return timed(clip_step_average(factory, parameters(shapes.GPT2_SMALL)))

    compare(
        "clip + step + average, fp32",
        alone(ours("NAdamW", max_grad_norm=1.0, ema_decay=0.999), shapes.GPT2_SMALL),
        {"the same with fused AdamW": separately(stock("AdamW", fused=True))},
        {f"the same with {name}": separately(peer) for name, peer in eager_peers("NAdam").items()},
    )


def held_out():
    """Shapes that no constant was tuned on."""
    for name, sizes in HELD_OUT.items():
        race(f"NAdam, {name}", partial(alone, shapes=sizes), ours("NAdam"), eager_peers("NAdam"), FUSED_ADAM)


def own_rules():
    from lamb import lamb
    from lion import lion
    from timm_optim import timm_module

    for name, sizes in {"GPT-2 small": shapes.GPT2_SMALL, "200 LoRA matrices": shapes.lora(200)}.items():
        on = partial(alone, shapes=sizes)
        for rule, kind, options in ((lion, "Lion", {}), (lamb, "Lamb", {"max_grad_norm": None})):
            theirs = partial(getattr(timm_module(kind.lower()), kind), weight_decay=0.01, **options)
            rivals = [{f"timm's, foreach={each}": on(partial(theirs, foreach=each)) for each in (False, True)}]
            if rule is lion and name in LARGE:
                rivals.append(traffic_only(sizes, moments=1))
            compare(
                f"{kind}, {name}", on(partial(nesterov.torch.from_rule(rule), weight_decay=0.01)), *rivals, seconds=4
            )


def newer_rules():
    """Each peer has a race of its own, since they would not all fit into memory."""
    import heavyball
    import pytorch_optimizer as collected
    import schedulefree

    def on(factory):
        return with_gradients_put_back(training(factory), parameters(shapes.GPT2_SMALL))

    for kind, moments, rivals in [
        ("ScheduleFreeAdamW", 2, [schedulefree.AdamWScheduleFree, collected.ScheduleFreeAdamW, heavyball.SFAdamW]),
        ("ScheduleFreeSGD", 1, [schedulefree.SGDScheduleFree, collected.ScheduleFreeSGD]),
        ("AdEMAMix", 3, [collected.AdEMAMix, heavyball.AdEMAMix]),
    ]:
        work, mine = f"{kind}, GPT-2 small", on(ours(kind, weight_decay=0.01))
        compare(work, mine, traffic_only(shapes.GPT2_SMALL, moments))
        for rival in rivals:
            package = rival.__module__.partition(".")[0]
            compare(work, mine, {package: on(partial(rival, weight_decay=0.01))})
    ahead = on(ours("NAdamW", look_ahead=0.5, cautious_decay=True))
    compare("NAdamW, look-ahead, cautious, GPT-2 small", ahead, traffic_only(shapes.GPT2_SMALL, 3))


def gpu():
    on_gpu = partial(alone, device="cuda")
    foreach = {"torch NAdam, foreach": stock("NAdam", foreach=True)}
    fused = {"torch AdamW, fused fp32": stock("AdamW", fused=True)}
    for name, sizes in (("GPT-2 small", shapes.GPT2_SMALL), ("1 B weights", shapes.transformer(2048, 18))):
        on = partial(on_gpu, shapes=sizes)
        source = torch.empty(sum(torch.Size(size).numel() for size in sizes) * 14, dtype=INT8, device="cuda")
        copy = timed_on("cuda", partial(torch.empty_like(source).copy_, source))
        compare(f"NAdam, {name}", on(ours("NAdam")), {"a copy of as many bytes": copy})
        del source, copy
        race(f"NAdam, {name}", on, ours("NAdam"), foreach, fused)
        compare(f"NAdam, {name}", on(ours("NAdam")), {"torch NAdam, compiled": compiled(parameters(sizes, "cuda"))})
        for mode, options in (
            ("bf16", {}),
            ("corrected bf16, 8-bit", {"state_dtype": INT8, "weight_correction": True}),
        ):
            rival = {label: on(peer) for label, peer in fused.items()}
            compare(f"NAdamW, {mode}, {name}", on(ours("NAdamW", **options), dtype=BF16), rival)
    for name, sizes in SMALL.items():
        race(f"NAdam, {name}", partial(on_gpu, shapes=sizes), ours("NAdam"), foreach, fused)


SUITES = {
    suite.__name__: suite
    for suite in (
        *(large, small, loop, family, compact, one_pass, held_out, own_rules, newer_rules),
        *(irregular.sparse, irregular.sparse_momentum, irregular.experts, irregular.plain, irregular.backward, gpu),
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: all but gpu)")
    chosen = parser.parse_args().suites or [name for name in SUITES if name != "gpu"]
    if unknown := set(chosen) - SUITES.keys():
        parser.error(f"unknown suite: {', '.join(sorted(unknown))}")
    print(table.describe_machine("cuda" if "gpu" in chosen else "cpu"), end="\n\n")
    table.print_header()
    for name in chosen:
        SUITES[name]()
