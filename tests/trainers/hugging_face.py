"""A tiny language model under `Trainer`."""

import torch
import transformers

from nesterov.huggingface import optimizer_factory

TEXTS = [{"input_ids": row, "labels": row} for row in torch.randint(64, (24, 8), generator=torch.manual_seed(0))]


def gpt():
    transformers.set_seed(0)
    sizes = {"vocab_size": 64, "n_positions": 8, "n_embd": 64, "n_layer": 1, "n_head": 2}
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0))


def arguments(folder, **settings):
    usual = {"max_steps": 6, "save_steps": 3, "per_device_train_batch_size": 4, "learning_rate": 0.01}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    return transformers.TrainingArguments(str(folder), **{**usual, **quiet, **settings})


def trainer_for(model, args, kind, callbacks=(), data=TEXTS, **options):
    return transformers.Trainer(
        model, args, train_dataset=data, eval_dataset={"one": data[:8], "two": data[8:]}, callbacks=[*callbacks],
        optimizer_cls_and_kwargs=optimizer_factory(args, kind, **options),
    )  # fmt: skip


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]
