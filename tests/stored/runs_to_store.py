"""The runs whose state each format's fixtures hold. `python tests/stored/runs_to_store.py FOLDER` stores them.

Fixtures stand for users' files, so those of a released format are never regenerated. Each holds a run after three
steps, and where that release went with two more.
"""

import copy
import gzip
import os
import pickle
import sys
from pathlib import Path

import numpy as np

from nesterov import schedules

BEFORE, AFTER, KEPT = range(3), range(3, 5), 140
RISING = schedules.sutskever(0.95, period=2)

CLASSES = {
    "SGD": ("SGD", {}),
    "dampened": ("SGD", {"momentum": 0.9, "dampening": 0.5}),
    "paper's momentum": ("SGD", {"nesterov": True, "variant": "paper", "momentum_schedule": RISING}),
    "amsgrad": ("Adam", {"amsgrad": True}),
    "centered": ("RMSprop", {"centered": True, "momentum": 0.5}),
    "paper's Nadam": ("NAdam", {"variant": "paper"}),
    **{name: (name, {}) for name in ("Adam", "AdamW", "NAdam", "NAdamW", "NAdamax", "Adamax", "RMSprop", "NAG")},
}
TORCH_CLASSES = {**CLASSES, "Muon": ("Muon", {}), "whole Muon": ("Muon", {}), "EGD": ("EGD", {"nesterov": True})}
TORCH_MODES = {
    "float32": ("float32", None, {}),
    "float64": ("float64", None, {"ema_decay": 0.5}),
    "float16": ("float16", None, {}),
    "bfloat16": ("bfloat16", None, {}),
    "nearest": ("bfloat16", "float32", {"rounding": "nearest"}),
    "bfloat16 state": ("float32", "bfloat16", {"max_grad_norm": 1.0}),
    "8-bit": ("float32", "int8", {}),
    "corrected": ("bfloat16", "int8", {"weight_correction": True, "ema_decay": 0.9, "max_grad_norm": 1.0}),
}
OPTAX = {
    **{name: (name, {}) for name in ("adam", "adamw", "nadam", "nadamw", "adamax", "nadamax", "rmsprop", "sgd")},
    "torch's nadam": ("nadam", {"variant": "torch"}),
    "scheduled": ("sgd", {"variant": "paper", "nesterov": True, "momentum_schedule": RISING}),
    "velocity": ("sgd", {"variant": "keras", "momentum": 0.9}),
    "centered": ("rmsprop", {"centered": True, "momentum": 0.5, "bias_correction": True}),
    "torch's rmsprop": ("rmsprop", {"variant": "torch", "momentum": 0.5}),
}
KERAS = {
    **{name: (name, {}) for name in ("Adam", "AdamW", "Nadam", "Nadamax", "Adamax", "RMSprop", "SGD")},
    "amsgrad": ("Adam", {"amsgrad": True}),
    "scheduled": ("SGD", {"variant": "paper", "nesterov": True, "momentum_schedule": RISING}),
    "centered": ("RMSprop", {"centered": True, "momentum": 0.5}),
    "algoperf": ("Nadam", {"variant": "algoperf", "weight_decay": 0.1}),
}


def wave(shape, number):
    """Numbers that depend on no library's random generator."""
    return np.sin(np.arange(1.0, np.prod(shape) + 1) * (1 + number) + number).reshape(shape)


def torch_model(mode):
    import torch

    dtype, state_dtype, _ = TORCH_MODES[mode]
    width = 820 if state_dtype == "int8" else 7
    model = torch.nn.Sequential(torch.nn.Linear(width, 5), torch.nn.Linear(5, 2))
    for number, param in enumerate(model.parameters()):
        param.data = torch.tensor(wave(param.shape, 10 + number) / 4, dtype=getattr(torch, dtype))
    return model


def torch_optimizer(label, model, **options):
    import nesterov.torch

    name, own = TORCH_CLASSES[label]
    params = {"whole Muon": model, "Muon": [layer.weight for layer in model]}.get(label, model.parameters())
    return getattr(nesterov.torch, name)(params, **own, **options)


def torch_steps(optimizer, model, steps):
    """The loss is a bowl whose centre moves. Returns the first weights of each parameter."""
    import torch

    for step in steps:

        def closure(step=step):
            optimizer.zero_grad()
            loss = sum((p.double() - torch.tensor(wave(p.shape, step))).square().sum() for p in model.parameters())
            if type(optimizer).__name__ != "EGD":
                loss.backward()
            return loss

        optimizer.step(closure)
    return [param.detach().flatten()[:KEPT].clone() for param in model.parameters()]


def store_torch(folder):
    import torch

    runs, pickles = {}, {}
    for mode, (_, state_dtype, options) in TORCH_MODES.items():
        for label in TORCH_CLASSES:
            model, dtype = torch_model(mode), state_dtype and getattr(torch, state_dtype)
            try:
                optimizer = torch_optimizer(label, model, lr=0.02, state_dtype=dtype, **options)
            except ValueError:  # that class does not take this mode
                continue
            torch_steps(optimizer, model, BEFORE)
            run = copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
            if mode == "float64" or (mode, label) == ("corrected", "NAdam"):
                model.zero_grad()
                pickles[f"{label}, {mode}"] = copy.deepcopy((model, optimizer))
            run["later"] = torch_steps(optimizer, model, AFTER)
            averages = [optimizer.state.get(param, {}).get("ema") for param in model.parameters()]
            run["later averages"] = [a if a is None else a.flatten()[:KEPT].clone() for a in averages]
            runs[f"{label}, {mode}"] = run
    for name, content in (("torch", runs), ("torch_pickles", pickles)):
        with gzip.open(folder / f"{name}.pt.gz", "wb") as file:
            torch.save(content, file)


def numpy_steps(optimizer, steps):
    for step in steps:

        def gradients(weights, step=step):
            return {key: weight - wave(weight.shape, step) for key, weight in weights.items()}

        optimizer.step(gradients if type(optimizer).__name__ == "NAG" else gradients(optimizer.params))
    return copy.deepcopy(optimizer.params)


def store_numpy(folder):
    import nesterov.numpy

    runs = {}
    for label, (name, options) in CLASSES.items():
        weights = {dtype: wave((3, 2), 10).astype(dtype) for dtype in ("float64", "float32", "float16", "complex64")}
        optimizer = getattr(nesterov.numpy, name)(weights, lr=0.02, weight_decay=0.1, **options)
        run = {"weights": numpy_steps(optimizer, BEFORE), "state": optimizer.state_dict()}
        runs[label] = {**run, "pickle": pickle.dumps(optimizer), "later": numpy_steps(optimizer, AFTER)}
    (folder / "numpy.pickle.gz").write_bytes(gzip.compress(pickle.dumps(runs)))


def optax_steps(label, weight, state, steps):
    import nesterov.optax

    name, options = OPTAX[label]
    transform = getattr(nesterov.optax, name)(0.02, **options)
    state = transform.init(weight) if state is None else state
    for step in steps:
        update, state = transform.update(weight - wave(weight.shape, step).astype("float32"), state, weight)
        weight = np.asarray(weight + update)
    return weight, state


def store_optax(folder):
    import jax

    runs = {}
    for label in OPTAX:
        weight, state = optax_steps(label, wave((3, 2), 10).astype("float32"), None, BEFORE)
        later, _ = optax_steps(label, weight, state, AFTER)
        runs[label] = {"weight": weight, "state": jax.tree.map(np.asarray, state), "later": later}
    (folder / "optax.pickle.gz").write_bytes(gzip.compress(pickle.dumps(runs)))


def keras_steps(model, steps):
    for step in steps:
        model.train_on_batch(wave((4, 3), step), wave((4, 2), step + 1))
    return model.get_weights()


def store_keras(folder):
    import keras

    import nesterov.keras

    runs, file = {}, folder / "model.keras"
    for label, (name, options) in KERAS.items():
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, kernel_initializer="ones")])
        model.compile(getattr(nesterov.keras, name)(0.02, **options), "mse")
        keras_steps(model, BEFORE)
        model.save(file)
        runs[label] = {"file": file.read_bytes(), "later": keras_steps(model, AFTER)}
    file.unlink()
    (folder / "keras.pickle.gz").write_bytes(gzip.compress(pickle.dumps(runs)))


if __name__ == "__main__":
    os.environ["KERAS_BACKEND"] = "jax"
    (target := Path(sys.argv[1])).mkdir()
    for store in (store_torch, store_numpy, store_optax, store_keras):
        store(target)
