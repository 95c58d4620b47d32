"""AdEMAMix."""

from typing import Any

import optax

from nesterov._renames import Renames
from nesterov.rules import Array
from nesterov.rules.ademamix import ademamix as ademamix_rule

from ._keywords import check, unless_zero
from ._links import NumberOrSchedule, chained, decay_link, rule_link

_RENAMES = Renames(b1="betas[0]", b2="betas[1]", b3="betas[2]")
_FIELDS = {"exp_avg": "m1", "exp_avg_slow": "m2", "exp_avg_sq": "nu"}


def ademamix(
    learning_rate: optax.ScalarOrSchedule,
    b1: Array = 0.9,
    b2: Array = 0.999,
    b3: optax.ScalarOrSchedule = 0.9999,
    alpha: optax.ScalarOrSchedule = 5.0,
    eps: Array = 1e-8,
    eps_root: Array = 0.0,
    mu_dtype: Any = None,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any = None,
    *,
    beta3_warmup: int | None = None,
    alpha_warmup: int | None = None,
    cautious_decay: bool = False,
    look_ahead: NumberOrSchedule = None,
    look_ahead_decay: NumberOrSchedule = None,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """AdamW with a second, slow mean (Pagliardini, Ablin and Grangier, 2024), in place of `optax.contrib.ademamix`.

        m = β₁·m + (1 − β₁)·g        s = β₃·s + (1 − β₃)·g        n = β₂·n + (1 − β₂)·g²
        θ −= α·λ·θ + α · (m / (1 − β₁^t) + alpha·s) / (√(n / (1 − β₂^t) + eps_root) + ε)

    The half-life of s rises over `beta3_warmup` steps, and `alpha` over `alpha_warmup` steps. `mu_dtype` is that of m
    alone, since 16 bits would round away the changes of s and n.

    Examples:
        >>> optimizer = ademamix(1.0, b3=0.99)
        >>> update, _ = optimizer.update(1.0, optimizer.init(0.0), 0.0)
        >>> round(float(update), 3)
        -1.05
    """
    keywords = {
        "lr": 1.0, "betas": (b1, b2, b3), "alpha": alpha, "beta3_warmup": beta3_warmup, "alpha_warmup": alpha_warmup,
        "eps": eps, "eps_root": unless_zero(eps_root),
    }  # fmt: skip
    check(ademamix_rule, keywords, _RENAMES, lenient=False)
    direction = rule_link(ademamix_rule, keywords, optax.contrib.ScaleByAdemamixState, _FIELDS, mu_dtype, state_dtype)
    links = [direction, decay_link(weight_decay, mask, cautious_decay), optax.scale_by_learning_rate(learning_rate)]
    return chained(links, learning_rate, look_ahead, look_ahead_decay, state_dtype)
