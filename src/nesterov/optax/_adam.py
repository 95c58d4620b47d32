"""Adam, Adamax and their Nesterov forms."""

from typing import Any

import optax

from nesterov._renames import Renames
from nesterov.kernels.tracing import outline
from nesterov.rules import Array, Rule, adaptive

from ._keywords import unless_zero
from ._links import MomentumSchedule, NumberOrSchedule, chained, checked, decay_link, rule_link
from ._transform import ScaleByNadamState

_RENAMES = Renames(b1="betas[0]", b2="betas[1]")
_FIELDS = {"exp_avg": "mu", "exp_avg_sq": "nu", "exp_inf": "nu", "mu_product": "mu_product"}


def _scale_by(rule: Rule, mu_dtype: Any, state_dtype: Any, **arguments: Any) -> optax.GradientTransformation:
    formula, keywords = checked(rule, _RENAMES, **arguments)
    state_type = ScaleByNadamState if "mu_product" in outline(formula).state else optax.ScaleByAdamState
    return rule_link(rule, keywords, state_type, _FIELDS, mu_dtype, state_dtype)


def _scale_by_adam(mu_dtype: Any, state_dtype: Any, eps_root: Array, **arguments: Any) -> optax.GradientTransformation:
    return _scale_by(adaptive.adam, mu_dtype, state_dtype, eps_root=unless_zero(eps_root), **arguments)


def adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: Array = 0.9,
    b2: Array = 0.999,
    eps: Array = 1e-8,
    eps_root: Array = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
    variant: str = "optax",
    momentum_schedule: MomentumSchedule = None,
    look_ahead: NumberOrSchedule = None,
    look_ahead_decay: NumberOrSchedule = None,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Adam (Kingma and Ba, 2015), in place of `optax.adam`.

        m = β·m + (1 − β)·g        n = ν·n + (1 − ν)·g²
        θ −= α · m / (1 − β^t) / (√(n / (1 − ν^t) + eps_root) + ε)

    `variant` is "optax", "torch" or "paper" (as above) or "keras" (ε is added before the bias correction).
    `momentum_schedule` maps the step t = 1, 2, ..., as a JAX array, to μ_t. `state_dtype` is "bfloat16" or "int8"
    for moments that take less memory, and are rounded without bias.

    Examples:
        >>> optimizer = adam(0.1)
        >>> update, _ = optimizer.update(1.0, optimizer.init(0.0))
        >>> round(float(update), 3)
        -0.1
    """
    direction = _scale_by_adam(
        mu_dtype, state_dtype, eps_root, b1=b1, b2=b2, eps=eps, nesterov=nesterov, variant=variant,
        momentum_schedule=momentum_schedule,
    )  # fmt: skip
    links = [direction, optax.scale_by_learning_rate(learning_rate)]
    return chained(links, learning_rate, look_ahead, look_ahead_decay, state_dtype)


def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: Array = 0.9,
    b2: Array = 0.999,
    eps: Array = 1e-8,
    eps_root: Array = 0.0,
    mu_dtype: Any = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
    variant: str = "optax",
    momentum_schedule: MomentumSchedule = None,
    cautious_decay: bool = False,
    look_ahead: NumberOrSchedule = None,
    look_ahead_decay: NumberOrSchedule = None,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019), in place of `optax.adamw`.

        θ −= α·λ·θ + `adam`'s step

    Examples:
        >>> optimizer = adamw(0.1, weight_decay=0.5)
        >>> update, _ = optimizer.update(1.0, optimizer.init(1.0), 1.0)
        >>> round(float(update), 3)
        -0.15
    """
    direction = _scale_by_adam(
        mu_dtype, state_dtype, eps_root, b1=b1, b2=b2, eps=eps, nesterov=nesterov, variant=variant,
        momentum_schedule=momentum_schedule,
    )  # fmt: skip
    links = [direction, decay_link(weight_decay, mask, cautious_decay), optax.scale_by_learning_rate(learning_rate)]
    return chained(links, learning_rate, look_ahead, look_ahead_decay, state_dtype)


def nadam(
    learning_rate: optax.ScalarOrSchedule,
    b1: Array = 0.9,
    b2: Array = 0.999,
    eps: Array = 1e-8,
    eps_root: Array = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
    variant: str = "optax",
    momentum_schedule: MomentumSchedule = None,
    look_ahead: NumberOrSchedule = None,
    look_ahead_decay: NumberOrSchedule = None,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Adam with Nesterov momentum (Dozat, 2016), in place of `optax.nadam`.

        N = μ_{t+1}·m / (1 − P_{t+1}) + (1 − μ_t)·g / (1 − P_t)        P_t = μ_1 ··· μ_t
        θ −= α · N / (√(n / (1 − ν^t) + eps_root) + ε)

    `variant` is "optax" (μ_t = β), "torch", "keras", "paper" or "algoperf". docs/which-nadam.md tells them apart.

    Examples:
        >>> optimizer = nadam(1.0, variant="torch")
        >>> update, _ = optimizer.update(1.0, optimizer.init(0.0))
        >>> round(float(update), 3)
        -1.056
    """
    return adam(
        learning_rate, b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov, variant=variant,
        momentum_schedule=momentum_schedule, look_ahead=look_ahead, look_ahead_decay=look_ahead_decay,
        state_dtype=state_dtype,
    )  # fmt: skip


def nadamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: Array = 0.9,
    b2: Array = 0.999,
    eps: Array = 1e-8,
    eps_root: Array = 0.0,
    mu_dtype: Any = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = True,
    variant: str = "optax",
    momentum_schedule: MomentumSchedule = None,
    cautious_decay: bool = False,
    look_ahead: NumberOrSchedule = None,
    look_ahead_decay: NumberOrSchedule = None,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """`nadam` with decoupled weight decay, in place of `optax.nadamw`.

        θ −= α·λ·θ + `nadam`'s step

    The NAdamW of AlgoPerf (Dahl et al., 2023) and timm is `variant="algoperf"`.

    Examples:
        >>> optimizer = nadamw(1.0, variant="algoperf")
        >>> update, _ = optimizer.update(1.0, optimizer.init(0.0), 0.0)
        >>> round(float(update), 3)
        -1.9
    """
    return adamw(
        learning_rate, b1, b2, eps, eps_root, mu_dtype, weight_decay, mask, nesterov=nesterov, variant=variant,
        momentum_schedule=momentum_schedule, cautious_decay=cautious_decay, look_ahead=look_ahead,
        look_ahead_decay=look_ahead_decay, state_dtype=state_dtype,
    )  # fmt: skip


def adamax(
    learning_rate: optax.ScalarOrSchedule,
    b1: Array = 0.9,
    b2: Array = 0.999,
    eps: Array = 1e-8,
    *,
    nesterov: bool = False,
    variant: str = "optax",
    momentum_schedule: MomentumSchedule = None,
    look_ahead: NumberOrSchedule = None,
    look_ahead_decay: NumberOrSchedule = None,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Adam with the infinity norm (Kingma and Ba, 2015), in place of `optax.adamax`.

        m = β·m + (1 − β)·g        u = max(ν·u, |g| + ε)        θ −= α · m / (1 − β^t) / u

    `variant` is "optax" or "torch" (as above) or "keras" (ε is added to u when dividing).

    Examples:
        >>> optimizer = adamax(0.1)
        >>> update, _ = optimizer.update(1.0, optimizer.init(0.0))
        >>> round(float(update), 3)
        -0.1
    """
    direction = _scale_by(
        adaptive.adamax, None, state_dtype, b1=b1, b2=b2, eps=eps, nesterov=nesterov, variant=variant,
        momentum_schedule=momentum_schedule,
    )  # fmt: skip
    links = [direction, optax.scale_by_learning_rate(learning_rate)]
    return chained(links, learning_rate, look_ahead, look_ahead_decay, state_dtype)


def nadamax(
    learning_rate: optax.ScalarOrSchedule,
    b1: Array = 0.9,
    b2: Array = 0.999,
    eps: Array = 1e-8,
    *,
    variant: str = "optax",
    momentum_schedule: MomentumSchedule = None,
    look_ahead: NumberOrSchedule = None,
    look_ahead_decay: NumberOrSchedule = None,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Adamax with Nesterov momentum, as Dozat (2016) suggests. Its variants and N are `nadam`'s.

        u = max(ν·u, |g|)        θ −= α · N / (u + ε)

    Examples:
        >>> optimizer = nadamax(1.0)
        >>> update, _ = optimizer.update(1.0, optimizer.init(0.0))
        >>> round(float(update), 3)
        -1.474
    """
    return adamax(
        learning_rate, b1, b2, eps, nesterov=True, variant=variant, momentum_schedule=momentum_schedule,
        look_ahead=look_ahead, look_ahead_decay=look_ahead_decay, state_dtype=state_dtype,
    )  # fmt: skip
