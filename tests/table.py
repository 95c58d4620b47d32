"""The one table of optimizers that every test walks. It imports torch only when asked for an optimizer."""

from dataclasses import dataclass, field
from importlib import import_module

import pytest

from nesterov import schedules


@dataclass(frozen=True)
class Case:
    name: str
    options: dict = field(default_factory=dict)

    def __str__(self):
        shown = (f"{key}={getattr(value, 'name', value)}" for key, value in self.options.items())
        return "-".join([self.name, *shown])

    @property
    def is_stock(self):
        added = {"variant", "momentum_schedule", "look_ahead", "cautious_decay"}
        return self.name in ("SGD", "Adam", "AdamW", "NAdam", "RMSprop", "Adamax") and not added & self.options.keys()

    @property
    def is_schedule_free(self):
        return self.name.startswith("ScheduleFree")

    @property
    def takes_int8(self):
        return self.takes_bfloat16 and not self.options.get("amsgrad")

    @property
    def takes_bfloat16(self):
        stateless = self.name == "SGD" and not {"momentum", "momentum_schedule", "look_ahead"} & self.options.keys()
        return not (stateless or self.options.get("centered") or self.is_schedule_free)

    def ours(self, params, **more):
        optimizer = getattr(import_module("nesterov.torch"), self.name)(params, **{**self.options, **more})
        if self.is_schedule_free:
            optimizer.train()
        return optimizer

    def stock(self, params, **more):
        return getattr(import_module("torch.optim"), self.name)(params, **{**self.options, "foreach": False, **more})


def case(name, **options):
    return Case(name, options)


RISING = schedules.sutskever(0.95, period=3)
NADAM_VARIANTS = ("keras", "optax", "paper", "algoperf")

CASES = [
    case("SGD"),
    case("SGD", momentum=0.9),
    case("SGD", momentum=0.8, dampening=0.3, weight_decay=0.1),
    case("SGD", momentum=0.9, nesterov=True, maximize=True),
    *[
        case("SGD", momentum=0.9, nesterov=nesterov, variant=variant)
        for variant in ("optax", "keras", "sutskever", "paper")
        for nesterov in (False, True)
    ],
    case("SGD", nesterov=True, variant="sutskever", momentum_schedule=RISING),
    case("SGD", nesterov=True, variant="paper", momentum_schedule=RISING),
    case("Adam"),
    case("Adam", amsgrad=True, betas=(0.8, 0.5), eps=1e-3, weight_decay=0.1),
    case("Adam", decoupled_weight_decay=True, weight_decay=0.1, maximize=True),
    case("Adam", variant="keras", eps=1e-3),
    case("Adam", variant="optax", amsgrad=True),
    case("Adam", variant="paper", momentum_schedule=RISING),
    case("AdamW"),
    case("AdamW", amsgrad=True, weight_decay=0.3),
    case("NAdam"),
    case("NAdam", betas=(0.8, 0.9), eps=1e-3, momentum_decay=0.5, weight_decay=0.1, maximize=True),
    case("NAdam", decoupled_weight_decay=True, weight_decay=0.1),
    *[case("NAdam", variant=variant) for variant in NADAM_VARIANTS],
    case("NAdam", variant="paper", momentum_schedule=RISING),
    case("NAdamW"),
    case("RMSprop"),
    case("RMSprop", alpha=0.9, eps=1e-3, momentum=0.8, weight_decay=0.1, maximize=True),
    case("RMSprop", centered=True),
    case("RMSprop", variant="keras", momentum=0.8, eps=1e-3),
    case("RMSprop", variant="optax", centered=True, eps=1e-3),
    case("RMSprop", variant="paper"),
    case("Adamax"),
    case("Adamax", betas=(0.8, 0.9), eps=1e-3, weight_decay=0.1, maximize=True),
    case("Adamax", variant="keras", eps=1e-3),
    case("Adamax", variant="optax", eps=1e-3),
    case("NAdamax"),
    case("NAdamax", variant="paper", eps=1e-3),
    case("AdEMAMix"),
    case("AdEMAMix", betas=(0.5, 0.9, 0.95), alpha=2.0, beta3_warmup=5, alpha_warmup=3, weight_decay=0.1),
    case("ScheduleFreeAdamW", warmup_steps=3, weight_decay=0.1, r=0.5, cautious_decay=True),
    case("ScheduleFreeSGD", lr=0.1, momentum=0.8, weight_decay=0.1, weight_lr_power=1),
    case("SGD", look_ahead=0.6, look_ahead_decay=0.8),
    case("AdamW", weight_decay=0.3, cautious_decay=True, look_ahead=0.5),
]
STOCK = [entry for entry in CASES if entry.is_stock]

# One of each class, for tests of what the classes share.
EACH_CLASS = [
    case("SGD", momentum=0.9),
    *map(case, ("Adam", "AdamW", "NAdam", "NAdamW", "RMSprop", "Adamax", "NAdamax")),
    case("AdEMAMix", weight_decay=0.1, cautious_decay=True, look_ahead=0.5),
]
# One for each way of keeping moments, for tests of storage that the Triton interpreter makes slow.
EACH_KIND_OF_STATE = [entry for entry in EACH_CLASS if entry.name in ("SGD", "NAdam", "Adamax", "AdEMAMix")]
EACH_STOCK_CLASS = [entry for entry in EACH_CLASS if entry.is_stock]


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=str)


@dataclass(frozen=True)
class Mode:
    """A way to store weights and state."""

    weights: str
    state: str | None = None
    corrected: bool = False

    def __str__(self):
        return f"{'corrected_' * self.corrected}{self.weights}-{self.state or 'default'}"

    def build(self, case, tensors, **more):
        torch = import_module("torch")
        params = [tensor.detach().to(getattr(torch, self.weights)).requires_grad_() for tensor in tensors]
        state_dtype = self.state and getattr(torch, self.state)
        return case.ours(params, state_dtype=state_dtype, weight_correction=self.corrected, **more)


MODES = [
    Mode("bfloat16"),
    Mode("float16"),
    Mode("bfloat16", "float32"),
    Mode("float32", "bfloat16"),
    Mode("float32", "int8"),
    Mode("bfloat16", "int8", corrected=True),
]
