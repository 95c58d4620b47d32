"""Every rule once more, in float64 NumPy and straight from its source. It shares no code with the library."""

import math

import numpy as np

DEFAULT_LR = {"RMSprop": 1e-2, "NAdam": 2e-3, "NAdamax": 2e-3, "Adamax": 2e-3}


def trajectory(case, theta, gradients, rates=None):
    """The weights after each step."""
    name, o = case.name, case.options
    variant = o.get("variant", "algoperf" if name == "NAdamW" else "torch")
    beta, nu = o.get("betas", (0.9, 0.999))
    if name in ("SGD", "RMSprop"):
        beta, nu = o.get("momentum", 0.0), o.get("alpha", 0.99)
    eps, is_nadam = o.get("eps", 1e-8), name.startswith("NAdam")
    decay = o.get("weight_decay", 0.01 if name.endswith("W") else 0.0)

    def mu(t):
        if "momentum_schedule" in o:
            return o["momentum_schedule"](t)
        if is_nadam and variant in ("torch", "keras"):
            return beta * (1 - 0.5 * 0.96 ** (t * (o.get("momentum_decay", 0.004) if variant == "torch" else 1)))
        return beta

    def product(t):
        return math.prod(mu(i) for i in range(1, t + 1))

    def nesterov_mean(m, g, t):
        return mu(t + 1) * m / (1 - product(t + 1)) + (1 - mu(t)) * g / (1 - product(t))

    m = n = peak = mean = np.zeros_like(theta)
    for t, g in enumerate(gradients, 1):
        lr = rates[t - 1] if rates is not None else o.get("lr", DEFAULT_LR.get(name, 1e-3))
        g = -g if o.get("maximize") else g
        if name.endswith("W") or o.get("decoupled_weight_decay"):
            theta = theta * (1 - lr * decay)
        else:
            g = g + decay * theta

        if name == "SGD":
            ahead = o.get("nesterov")
            if variant == "paper":
                m = mu(t) * m + (1 - mu(t)) * g
                theta = theta - lr * (nesterov_mean(m, g, t) if ahead else m / (1 - product(t)))
            elif variant == "sutskever":
                m = mu(t) * m + lr * g
                theta = theta - (mu(t + 1) * m + lr * g if ahead else m)
            elif variant == "keras":
                m = beta * m - lr * g
                theta = theta + (beta * m - lr * g if ahead else m)
            else:
                m = g if t == 1 or not beta else beta * m + (1 - o.get("dampening", 0)) * g
                theta = theta - lr * (g + beta * m if ahead else m)
        elif name == "RMSprop":
            n, mean = nu * n + (1 - nu) * g**2, nu * mean + (1 - nu) * g
            variance = n - mean**2 if o.get("centered") else n
            if variant == "torch":
                m = beta * m + g / (np.sqrt(variance) + eps)
                theta = theta - lr * m
            elif variant == "paper":
                theta = theta - lr * g / (np.sqrt(n / (1 - nu**t)) + eps)
            else:
                m = beta * m + lr * g / np.sqrt(variance + eps)
                theta = theta - m
        else:
            keep = mu(t) if variant == "paper" else beta
            m = keep * m + (1 - keep) * g
            if not is_nadam:
                numerator = m / (1 - product(t))
            elif variant == "algoperf":
                numerator = (beta * m + (1 - beta) * g) / (1 - beta**t)
            else:
                numerator = nesterov_mean(m, g, t)
            if name.endswith("max"):
                outside = is_nadam or variant == "keras"
                n = np.maximum(nu * n, np.abs(g) + (0 if outside else eps))
                denominator = n + (eps if outside else 0)
            else:
                n = nu * n + (1 - nu) * g**2
                n_hat = (nu if is_nadam and variant == "paper" else 1) * n / (1 - nu**t)
                if o.get("amsgrad"):
                    peak = np.maximum(peak, n_hat if variant == "optax" else n)
                    n_hat = peak if variant == "optax" else peak / (1 - nu**t)
                denominator = np.sqrt(n_hat) + (
                    eps / math.sqrt(1 - nu**t) if (name, variant) == ("Adam", "keras") else eps
                )
            theta = theta - lr * numerator / denominator
        yield theta
