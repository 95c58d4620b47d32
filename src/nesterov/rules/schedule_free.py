"""Schedule-Free learning (Defazio et al., 2024).

z takes plain steps, and x is a weighted mean of all z so far. The weights hold y = (1 − β)·z + β·x, where the
gradient is taken. x is what is evaluated. It is not stored, since y and z give it.
"""

from typing import Annotated, Any, NamedTuple, TypeAlias

from .keywords import BelowOne, NonNegative, Range
from .language import Array, Moment, Scalar, rule
from .parts import Decay, decaying_square

Interpolation: TypeAlias = Annotated[float, Range(0, 1, excludes_low=True)]

# x moves by 1/t of its distance from z, and is recovered from z, so z needs all its bits.
_Z = Moment(start="weight", min_bits=32)
_PACE = {"lr_max": Scalar(), "weight_sum": Scalar(limits=Range(0, excludes_high=True))}


class Pace(NamedTuple):
    lr: Array  # after the warm-up
    share: Array  # of the new z in x


def pace(xp: Any, state: Any, t: Array, lr: Array, warmup_steps: Array, r: Array, weight_lr_power: Array) -> Pace:
    lr = lr * t / xp.maximum(t, warmup_steps)
    state.lr_max = xp.maximum(state.lr_max, lr)
    weight = t**r * state.lr_max**weight_lr_power
    state.weight_sum = state.weight_sum + weight
    return Pace(lr, weight / xp.where(state.weight_sum > 0, state.weight_sum, 1))


@rule(z=_Z, exp_avg_sq=Moment(signed=False))
def paced(
    xp: Any, weight: Array, grad: Array, state: Any, t: Array, *,
    lr: NonNegative = 0.0,
    share: NonNegative = 1.0,
    count: NonNegative = 1.0,
    momentum: Interpolation = 0.9,
    nu: BelowOne | None = None,
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative | None = None,
    cautious_decay: bool = False,
) -> Array:  # fmt: skip
    """One step at a given `Pace`, of SGD or with `nu` of AdamW. torch's front end keeps the pace for a whole group."""
    step = lr * grad
    if nu is not None:
        state.exp_avg_sq = decaying_square(state.exp_avg_sq, grad, nu)
        step = step / (xp.sqrt(state.exp_avg_sq) * (1 - nu**count) ** -0.5 + eps)
    step = Decay(xp, weight, weight_decay, True, cautious_decay).in_step(step, lr)
    change = share * (weight - state.z) + (1 - momentum * (1 - share)) * step
    state.z -= step
    return change


def _start_z(xp: Any, weight: Array, state: Any, t: Array) -> None:
    """The first step moves to z, which would undo any weights that were loaded since the state was made."""
    state.z = xp.where(t > 1, state.z, weight)


@rule(z=_Z, exp_avg_sq=Moment(signed=False), **_PACE)
def schedule_free_adamw(
    xp: Any, weight: Array, grad: Array, state: Any, t: Array, *,
    lr: NonNegative = 0.0025,
    betas: tuple[Interpolation, BelowOne] = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative | None = None,
    warmup_steps: NonNegative = 0,
    r: float = 0.0,
    weight_lr_power: NonNegative = 2.0,
    cautious_decay: bool = False,
) -> Array:  # fmt: skip
    _start_z(xp, weight, state, t)
    now = pace(xp, state, t, lr, warmup_steps, r, weight_lr_power)._asdict()
    own = {"count": t, "momentum": betas[0], "nu": betas[1], "eps": eps, "weight_decay": weight_decay}
    return paced.function(xp, weight, grad, state, t, **now, **own, cautious_decay=cautious_decay)


@rule(z=_Z, **_PACE)
def schedule_free_sgd(
    xp: Any, weight: Array, grad: Array, state: Any, t: Array, *,
    lr: NonNegative = 1.0,
    momentum: Interpolation = 0.9,
    weight_decay: NonNegative | None = None,
    warmup_steps: NonNegative = 0,
    r: float = 0.0,
    weight_lr_power: NonNegative = 2.0,
    cautious_decay: bool = False,
) -> Array:  # fmt: skip
    _start_z(xp, weight, state, t)
    now = pace(xp, state, t, lr, warmup_steps, r, weight_lr_power)._asdict()
    own = {"momentum": momentum, "weight_decay": weight_decay, "cautious_decay": cautious_decay}
    return paced.function(xp, weight, grad, state, t, **now, **own)


def check_precision(weight: str, dtype: str) -> None:
    """For hosts that keep no extra bits beside a weight."""
    if dtype not in ("float32", "float64", "complex64", "complex128"):
        raise ValueError(f"{weight} is {dtype}, which is too coarse for Schedule-Free's average; keep it in float32")


def way_to(trains: bool, weight: Array, z: Array, momentum: Array) -> Array:
    """What to subtract from x to reach y if it `trains`, and otherwise from y to reach x."""
    return (1 - momentum if trains else 1 - 1 / momentum) * (weight - z)


@rule(z=_Z)
def switch(
    xp: Any, weight: Array, grad: Array, state: Any, t: Array, *, momentum: Interpolation = 0.9, trains: bool = False
) -> Array:
    return way_to(trains, weight, state.z, momentum)
