"""Every rule once more, in float64 NumPy and straight from its source. It shares no code with the library."""

import math

import numpy as np

DEFAULT_LR = {"RMSprop": 1e-2, "NAdam": 2e-3, "NAdamax": 2e-3, "Adamax": 2e-3, "ScheduleFreeAdamW": 0.0025}


def trajectory(case, theta, gradients, rates=None):
    """The weights after each step. With a look-ahead they are the point ahead, which is kept apart from x here."""
    o = case.options
    rates = [o.get("lr", DEFAULT_LR.get(case.name, 1e-3))] * len(gradients) if rates is None else rates
    rule = {"AdEMAMix": ademamix, "ScheduleFreeAdamW": schedule_free, "ScheduleFreeSGD": schedule_free}
    step, x, mean = rule.get(case.name, classic)(case), theta, 0
    next(step)
    for t, (g, lr) in enumerate(zip(gradients, rates, strict=False), 1):
        new = step.send((t, theta, -g if o.get("maximize") else g, lr))
        mean = o.get("look_ahead_decay", 0.99) * mean + (1 - o.get("look_ahead_decay", 0.99)) * (new - x)
        x, theta = new, new + o.get("look_ahead", 0) * lr / max(rates[:t]) * mean
        yield theta


def decay_mask(options, step, theta):
    return step * theta >= 0 if options.get("cautious_decay") else 1


def ademamix(case):
    """Like the other rules, it is sent (t, θ, g, α) and yields the next θ."""
    o, m1, m2, n, theta = case.options, 0, 0, 0, None
    (b1, b2, b3), alpha = o.get("betas", (0.9, 0.999, 0.9999)), o.get("alpha", 5)
    while True:
        t, theta, g, lr = yield theta
        a_t, part = min(t * alpha / o.get("alpha_warmup", 1), alpha), min(t / o.get("beta3_warmup", 1), 1)
        b3_t = math.exp(math.log(b1) * math.log(b3) / ((1 - part) * math.log(b3) + part * math.log(b1)))
        m1, m2, n = b1 * m1 + (1 - b1) * g, b3_t * m2 + (1 - b3_t) * g, b2 * n + (1 - b2) * g**2
        step = (m1 / (1 - b1**t) + a_t * m2) / (np.sqrt(n / (1 - b2**t)) + o.get("eps", 1e-8))
        theta = theta - lr * (step + o.get("weight_decay", 0) * decay_mask(o, step, theta) * theta)


def schedule_free(case):
    o, y, n, largest, total = case.options, None, 0, 0, 0
    b1, b2 = o.get("betas", (o.get("momentum", 0.9), 0.999))
    while True:
        t, y, g, lr = yield y
        if t == 1:
            x = z = y
        lr = lr * min(1, t / o.get("warmup_steps", 1))
        if case.name.endswith("AdamW"):
            n = b2 * n + (1 - b2) * g**2
            g = g / (np.sqrt(n / (1 - b2**t)) + o.get("eps", 1e-8))
        z = z - lr * (g + o.get("weight_decay", 0) * decay_mask(o, g, y) * y)
        largest = max(largest, lr)
        total += (weight := t ** o.get("r", 0) * largest ** o.get("weight_lr_power", 2))
        x = (1 - weight / total) * x + weight / total * z
        y = (1 - b1) * z + b1 * x


def classic(case):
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

    m = n = peak = mean = 0
    theta, is_decoupled = None, name.endswith("W") or o.get("decoupled_weight_decay")
    while True:
        t, theta, g, lr = yield theta
        before, g = theta, g if is_decoupled else g + decay * theta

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
        if is_decoupled:
            theta = theta - lr * decay * decay_mask(o, before - theta, before) * before
