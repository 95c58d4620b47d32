"""Opens pickles of format 1, which name the classes in which that release described a rule."""

import sys
from collections import namedtuple
from types import ModuleType, SimpleNamespace
from typing import Any

from nesterov.rules import Rule, adaptive, momentum, rmsprop

Hyper = namedtuple("Hyper", "lr beta nu eps weight_decay dampening momentum_decay ema_decay")


def _provide_old_names() -> None:
    base = sys.modules.setdefault("nesterov.rules.base", ModuleType("nesterov.rules.base"))
    vars(base).update(Hyper=Hyper)
    for module, name in [(adaptive, "Adam"), (adaptive, "Adamax"), (momentum, "Momentum"), (rmsprop, "RMSprop")]:
        setattr(module, name, SimpleNamespace)


_provide_old_names()


def from_format_1(rule: Rule, params: Any, program: Any, hyper: Hyper, schedule: Any, state: Any) -> dict[str, Any]:
    step = vars(program)
    options = vars(step["rule"])
    keywords = {
        **hyper._asdict(),
        **options,
        "betas": (hyper.beta, hyper.nu),
        "alpha": hyper.nu,
        "momentum": hyper.beta if options.get("has_momentum") else None,
        "dampening": hyper.dampening or None,
        "decoupled_weight_decay": step["decoupled"],
        "momentum_schedule": schedule,
    }
    if not options.get("nesterov"):
        del keywords["momentum_decay"]
    known = {name: value for name, value in keywords.items() if name in rule.keywords}
    return {"params": params, "maximize": step["maximize"], "keywords": known, "state": state}
