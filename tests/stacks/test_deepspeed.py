"""A client optimizer of ZeRO 1 to 3, and `Trainer` under DeepSpeed and DDP, on two real processes."""

from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
import transformers
import two_ranks
from deepspeed.utils import safe_get_full_fp32_param
from lamb import lamb
from torch import nn
from trainers.hugging_face import TEXTS, arguments, gpt, trainer_for

from nesterov.huggingface import ShipAverage, optimizer_factory, optimizer_for
from nesterov.torch import Muon, NAdam, ScheduleFreeAdamW, from_rule
from nesterov.torch._engine import engine as our_engine

STAGES = (1, 2, 3)
OPTIONS = {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.5, "decoupled_weight_decay": True}


def configuration(stage, offloads=True):
    offload = {"offload_optimizer": {"device": "cpu", "pin_memory": False}} if offloads else {}
    return {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": 0.1,
        "zero_optimization": {"stage": stage, "sub_group_size": 10_000, **offload},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


def built(kind, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(150, 161), nn.Tanh(), nn.Linear(161, 130), nn.Tanh(), nn.Linear(130, 1))
    matrices, vectors = ([p for p in model.parameters() if p.dim() == dims] for dims in (2, 1))
    return model, kind([{"params": matrices}, {"params": vectors, "weight_decay": 0.0}], **options)


def engine_for(config, kind=NAdam, **options):
    model, optimizer = built(kind, **options)
    getattr(optimizer, "train", list)()
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def batch(step):
    return torch.randn(8, 150, generator=torch.Generator().manual_seed(step))


def fit(engine, steps=range(4)):
    for step in steps:
        inputs = (
            batch(step).chunk(2)[dist.get_rank()].to(torch.bfloat16 if engine.bfloat16_enabled() else torch.float32)
        )
        engine.backward((engine(inputs) - 1).square().mean())
        engine.step()
    return [safe_get_full_fp32_param(param) for param in engine.module.parameters()]


def every_stage_follows_torch_and_plans_once(_):
    model, optimizer = built(torch.optim.NAdam, **OPTIONS)
    for step in range(4):
        optimizer.zero_grad()
        (model(batch(step)) - 1).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    for stage in STAGES:
        for offloads in (True, False):
            fit(engine := engine_for(configuration(stage, offloads), **OPTIONS), range(1))
            with pytest.MonkeyPatch.context() as patch:
                patch.delattr(our_engine, "Planner")
                torch.testing.assert_close(fit(engine, range(1, 4)), [*model.parameters()], rtol=0, atol=2e-5)


def every_stage_resumes_exactly(folder):
    for stage in STAGES:
        for state_dtype in (None, "int8"):
            config = configuration(stage) | {"bf16": {"enabled": True}}
            first, second = (engine_for(config, **OPTIONS, state_dtype=state_dtype) for _ in range(2))
            fit(first, range(2))
            first.save_checkpoint(place := folder / f"{stage}-{state_dtype}")
            second.load_checkpoint(place)
            torch.testing.assert_close(fit(second, range(2, 4)), fit(first, range(2, 4)), rtol=0, atol=0)
            dtypes = {held["exp_avg"].dtype for held in second.basic_optimizer.state.values()}
            assert (torch.int8 in dtypes) == bool(state_dtype)


def what_needs_the_models_tensors_is_refused(_):
    for stage in (2, 3):
        for kind, options in [
            (NAdam, {"max_grad_norm": 1.0}),
            (NAdam, {"ema_decay": 0.9}),
            (from_rule(lamb), {}),
            (Muon, {"whole_model": True}),
            (ScheduleFreeAdamW, {}),
        ]:
            with pytest.raises(RuntimeError, match="steps its own flat copies"):
                fit(engine_for(configuration(stage), kind, **options))


def trainer_ships_the_average_under_ddp(folder):
    trainer = trainer_for(gpt(), arguments(folder, ddp_backend="gloo"), "NAdamW", [ShipAverage()], ema_decay=0.8)
    trainer.train()
    dist.barrier()
    saved = transformers.GPT2LMHeadModel.from_pretrained(folder / "checkpoint-6" / "average")
    assert isinstance(trainer.model_wrapped, nn.parallel.DistributedDataParallel)
    torch.testing.assert_close(saved.state_dict(), trainer.model.state_dict())


# Accelerate runs DeepSpeed on several processes only where it finds an accelerator.
@mock.patch("accelerate.state.PartialState._prepare_backend", mock.Mock(return_value=("gloo", "MULTI_CPU")))
def trainer_keeps_our_optimizer(folder):
    config = configuration(2) | {"gradient_clipping": "auto", "train_batch_size": "auto"}
    for change, cause in [({"zero_force_ds_cpu_optimizer": True}, "Accelerate would"), ({"optimizer": {}}, "remove")]:
        with pytest.raises(ValueError, match=cause):
            optimizer_factory(arguments(folder, deepspeed=config | change), "NAdamW")
    with pytest.raises(ValueError, match="Trainer drops"):
        optimizer_for(gpt(), arguments(folder, deepspeed=config), "NAdamW")
    trainer = trainer_for(gpt(), arguments(folder, deepspeed=config, use_cpu=False), "NAdamW", state_dtype="int8")
    before = gpt()(tokens := TEXTS[0]["input_ids"][None], labels=tokens).loss
    trainer.train()
    held = trainer.deepspeed.basic_optimizer.state.values()
    assert {(int(each["step"]), each["exp_avg"].dtype) for each in held} == {(6, torch.int8), (6, torch.float32)}
    assert trainer.model(tokens, labels=tokens).loss < before


CHECKS = [
    every_stage_follows_torch_and_plans_once,
    every_stage_resumes_exactly,
    what_needs_the_models_tensors_is_refused,
    trainer_ships_the_average_under_ddp,
    trainer_keeps_our_optimizer,
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return two_ranks.launch(__file__, tmp_path_factory.mktemp("ranks"), DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1")


@pytest.mark.parametrize("check", CHECKS)
def test_on_two_processes(check, folder):
    two_ranks.assert_passed(check, folder)


if __name__ == "__main__":
    two_ranks.serve(CHECKS)
