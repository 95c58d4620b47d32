"""Times each row of docs/performance.md beside an earlier commit: python benchmarks/against_commit.py REVISION"""

import argparse
import importlib
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from races import race
from run import BF16, HELD_OUT, INT8, LARGE, SMALL, loop_models

from nesterov.lab.bench import shapes, table
from nesterov.lab.bench.steps import alone, in_loop, one_group_each, ours


def import_earlier(revision, folder):
    """The torch front end of that commit, under another package name."""
    git = partial(subprocess.check_output, cwd=Path(__file__).parents[1], text=True)
    for name in git(["git", "ls-tree", "-r", "--name-only", revision, "src/nesterov"]).split():
        target = Path(folder, "earlier", name.removeprefix("src/nesterov/"))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(
            re.sub(r"(from|import) nesterov\b", r"\1 earlier", git(["git", "show", f"{revision}:{name}"]))
        )
    sys.path.append(folder)
    return importlib.import_module("earlier.torch")


def rows():
    """The name of the work, a function from a factory to a sampler, the class and its options."""
    for name, sizes in {**LARGE, **SMALL, "6-tensor MLP": shapes.mlp(64, 96, 64, 10), **HELD_OUT}.items():
        yield f"NAdam, {name}", partial(alone, shapes=sizes), "NAdam", {}
    for name, sizes in SMALL.items():
        yield f"NAdam, {name}, one group each", lambda f, sizes=sizes: alone(one_group_each(f), sizes), "NAdam", {}
    for name, model, batch in loop_models():
        yield f"NAdam in a loop, {name}", partial(in_loop, model=model, batch=batch), "NAdam", {}
    for name, sizes in {**LARGE, **SMALL}.items():
        for kind in ("RMSprop", "Adamax", "SGD", "Adam", "AdamW"):
            yield f"{kind}, {name}", partial(alone, shapes=sizes), kind, {"momentum": 0.9} if kind == "SGD" else {}
    for name, dtype, options in [
        ("bf16 weights and state", BF16, {}),
        ("fp32 weights, bf16 state", torch.float32, {"state_dtype": BF16}),
        ("corrected bf16 weights, 8-bit state", BF16, {"state_dtype": INT8, "weight_correction": True}),
        ("fp32 weights, 8-bit state", torch.float32, {"state_dtype": INT8}),
        ("clip + step + average, fp32", torch.float32, {"max_grad_norm": 1.0, "ema_decay": 0.999}),
    ]:
        yield name, partial(alone, shapes=shapes.GPT2_SMALL, dtype=dtype), "NAdamW", options
    for name, sizes in {"200 LoRA matrices": shapes.lora(200), "4 of 768 x 768": [(768, 768)] * 4}.items():
        yield f"Muon, {name}", partial(alone, shapes=sizes), "Muon", {}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision")
    parser.add_argument("--only", default="", metavar="REGEX", help="just the rows whose names match")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        earlier = import_earlier(arguments.revision, folder)
        table.print_header()
        for work, sampler, kind, options in rows():
            if re.search(arguments.only, work):
                peer = {arguments.revision: partial(getattr(earlier, kind), **options)}
                race(work, sampler, ours(kind, **options), peer)
