"""Fine-tunes MiniLM to tell from a docstring's first words which module of Python's library it belongs to.

It needs transformers, and downloads the model once.
Run it with: nesterov compare examples/fine_tune.py --optimizers "adamw(lr=(1e-5, 1e-3)),muon(lr=(3e-5, 3e-3))"
"""

import ast
import random
import sysconfig
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor, nn
from torch.utils.data import DataLoader

from nesterov.lab.task import Metric, Task

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = ("asyncio", "email", "importlib", "logging", "unittest", "xml")
MOST_TOKENS = 32

transformers.logging.set_verbosity_error()  # The head is new, which every run would be told.
transformers.logging.disable_progress_bar()
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)


def docstrings(package: str) -> list[str]:
    files = sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py"))
    nodes = [node for file in files if "test" not in file.parts for node in ast.walk(ast.parse(file.read_bytes()))]
    documented = (node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef))
    return [text for node in documented if (text := ast.get_docstring(node))]


def model() -> nn.Module:
    return transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(PACKAGES))


def accuracy(model: nn.Module, batch: Any) -> Tensor:
    return (model(**batch).logits.argmax(1) == batch["labels"]).float().mean()


# Keeping each run of tokens once keeps validation text out of the training set.
labelled = {
    tuple(tokens): label
    for label, package in enumerate(PACKAGES)
    for tokens in tokenizer(docstrings(package), truncation=True, max_length=MOST_TOKENS)["input_ids"]
}
items = [{"input_ids": list(tokens), "label": label} for tokens, label in labelled.items()]
random.shuffle(items)
held_out, pad = len(items) // 6, transformers.DataCollatorWithPadding(tokenizer)

task = Task(
    model=model,
    train=DataLoader(items[held_out:], batch_size=16, shuffle=True, collate_fn=pad),
    validation=DataLoader(items[:held_out], batch_size=64, collate_fn=pad),
    batch_loss=lambda model, batch: model(**batch).loss,
    metric=Metric("accuracy", accuracy),
    epochs=2,
    warmup=0.1,
    decay="linear",
    max_grad_norm=1.0,
    no_decay=lambda name, weights: weights.ndim < 2,
)
