"""State dicts: to and from torch, through every storage mode, and when they are wrong."""

import copy
from collections import UserList
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from runs import assert_identical, assert_matches, params_of, set_gradients, snapshot, through_disk, train, weights
from table import CASES, EACH_CLASS, EACH_STOCK_CLASS, MODES, STOCK, over
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.utils._python_dispatch import TorchDispatchMode

import nesterov.torch
from nesterov import schedules
from nesterov.torch import NAG, SGD, Adam, Muon, NAdam, NAdamW

LARGE = [(70, 61), (5,)]


def copies(optimizer, device=None):
    return [torch.nn.Parameter(param.detach().to(device or param.device, copy=True)) for param in params_of(optimizer)]


def resumed(source, target):
    target.load_state_dict(through_disk(source.state_dict()))
    return target


@over(STOCK)
def test_checkpoints_travel_to_torch_and_back(case, backend):
    first = train(case.stock(weights(dtype=torch.float32)), 2)
    second = train(resumed(first, case.ours(copies(first, backend.device), lr=9.0)), 2, start=2)
    backend.check(second)
    third = train(resumed(second, case.stock(copies(second, "cpu"))), 2, start=4)
    assert_matches(third, train(case.stock(weights(dtype=torch.float32)), 6))


@over(CASES)
def test_a_checkpoint_remembers_its_variant_and_schedule(case):
    saved = train(case.ours(weights()), 3)
    fresh = resumed(saved, type(saved)(copies(saved)))
    assert_identical(snapshot(train(fresh, 3, start=3)), snapshot(train(saved, 3, start=3)))


@pytest.mark.parametrize("mode", MODES, ids=str)
@over([EACH_CLASS[0], EACH_CLASS[3], EACH_CLASS[5]])
def test_resuming_is_bit_exact_in_every_mode(case, mode, backend):
    saved = train(mode.build(case, weights(LARGE, device=backend.device), ema_decay=0.9, max_grad_norm=5.0), 2)
    fresh = resumed(saved, case.ours(copies(saved)))
    assert_identical(snapshot(train(fresh, 1, start=2)), snapshot(train(saved, 1, start=2)))
    backend.check(fresh)


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_checkpoints_move_between_devices(mode, backend):
    saved = train(mode.build(EACH_CLASS[3], weights(LARGE), ema_decay=0.9), 1)
    away = resumed(saved, NAdam(copies(saved, backend.device)))
    assert_identical(snapshot(resumed(away, NAdam(copies(saved)))), snapshot(saved))
    backend.check(train(away, 1))


@pytest.mark.parametrize("mode", MODES, ids=str)
@over(EACH_STOCK_CLASS)
def test_stock_checkpoints_load_into_compact_optimizers_and_out_again(case, mode):
    stock = train(case.stock(weights(LARGE, torch.float32)), 3)
    compact = resumed(stock, mode.build(case, copies(stock), ema_decay=0.9))
    held = snapshot(compact)[0]
    assert {held[name].element_size() for name in stock.state_dict()["state"][0] if held[name].dim()} == {
        getattr(
            torch, mode.state or mode.weights.replace("float16", "float32").replace("bfloat32", "bfloat16")
        ).itemsize
    }
    back = case.stock(copies(stock))
    back.load_state_dict(through_disk(compact.stock_state_dict()))
    assert back.param_groups[0].keys() == stock.param_groups[0].keys()
    for ours, theirs in zip(snapshot(back), snapshot(stock), strict=True):
        torch.testing.assert_close({name: ours[name] for name in theirs}, theirs, rtol=0.07, atol=1e-5)
    assert params_of(train(back, 1))[0].isfinite().all()


@pytest.mark.parametrize("state_dtype", [None, torch.int8], ids=str)
def test_state_saved_in_another_layout_means_the_same(state_dtype):
    (conv,) = weights([(20, 25, 3, 3)], torch.float32)
    saved = train(Adam([conv.detach().contiguous(memory_format=torch.channels_last)], state_dtype=state_dtype), 2)
    fresh = resumed(saved, Adam([params_of(saved)[0].contiguous()]))
    assert set(fresh.paths().values()) == {"cpu"}
    torch.testing.assert_close(
        fresh.stock_state_dict()["state"], saved.stock_state_dict()["state"], rtol=0.07, atol=1e-5
    )


def test_old_torch_checkpoints_load():
    theirs = train(torch.optim.NAdam(weights()), 2)
    old = through_disk(theirs.state_dict())
    for state in old["state"].values():
        state.update(step=int(state["step"]), mu_product=float(state["mu_product"]))
    for key in ("maximize", "capturable", "differentiable", "decoupled_weight_decay", "foreach"):
        del old["param_groups"][0][key]
    ours = NAdam(copies(theirs), maximize=True)
    ours.load_state_dict(old)
    assert_matches(train(ours, 2, start=2), train(theirs, 2, start=2))


def test_a_loaded_optimizer_shares_nothing_with_its_source():
    source = train(NAdam(weights()), 2)
    before, target = snapshot(source), NAdam(copies(source))
    target.load_state_dict(source.state_dict())
    train(target, 1)
    assert_identical(snapshot(source), before)


def test_a_custom_schedule_must_be_passed_again():
    saved = train(NAdam(weights(), momentum_schedule=(schedule := lambda t: 1 - 1 / (t + 1))), 2)
    with pytest.raises(ValueError, match="custom momentum_schedule"):
        resumed(saved, NAdam(copies(saved)))
    fresh = resumed(saved, NAdam(copies(saved), momentum_schedule=schedule))
    assert_identical(snapshot(train(fresh, 1)), snapshot(train(saved, 1)))


def test_options_changed_just_before_saving_are_saved_whole():
    saved = train(SGD(weights(LARGE), momentum=0.9), 1)
    saved.param_groups[0].update(ema_decay=0.9, state_dtype=torch.int8)
    fresh = resumed(saved, SGD(copies(saved)))
    assert_identical(snapshot(train(fresh, 1)), snapshot(train(saved, 1)))


def test_skips_are_remembered():
    saved = train(NAdam(params := weights(), max_grad_norm=1.0), 1)
    params[0].grad.fill_(torch.nan)
    saved.step()
    assert resumed(saved, NAdam(copies(saved))).skipped_steps == 1


@pytest.mark.parametrize("options", [{}, {"state_dtype": torch.int8, "weight_correction": True, "ema_decay": 0.9}])
def test_the_dummy_step_of_distributed_checkpoint_helpers_leaves_no_trace(options):
    model = torch.nn.Linear(70, 70).bfloat16()
    saved = train(NAdam(model.parameters(), **options), 2)
    twin = copy.deepcopy(model)
    twin.zero_grad()
    fresh = NAdam(twin.parameters(), **options)
    set_optimizer_state_dict(twin, fresh, get_optimizer_state_dict(model, saved))
    assert_identical(snapshot(train(fresh, 2, start=2)), snapshot(train(saved, 2, start=2)))


def compact():
    options = {"state_dtype": torch.int8, "weight_correction": True, "ema_decay": 0.9, "max_grad_norm": 1.0}
    return NAdamW(weights(LARGE, torch.bfloat16), momentum_schedule=schedules.sutskever(), **options)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s, g: s.pop("exp_avg_sq"), "no exp_avg_sq"),
        (lambda s, g: s.pop("correction"), "no correction"),
        (lambda s, g: s.pop("ema"), "no ema"),
        (lambda s, g: s.pop("exp_avg_scale"), "float32 scales"),
        (lambda s, g: s.pop("block_order"), "block_order"),
        (lambda s, g: s.update(block_order=7), "block_order"),
        (lambda s, g: s.update(exp_avg_scale=s["exp_avg_scale"][1:]), "float32 scales"),
        (lambda s, g: s["exp_avg_scale"].neg_(), "negative"),
        (lambda s, g: s.update(exp_avg=s["exp_avg"].t()), r"exp_avg is \[61, 70\]"),
        (lambda s, g: s.update(exp_avg=s["exp_avg"].bfloat16()), "cast to floats"),
        (lambda s, g: s.update(exp_avg=s["exp_avg_sq"]), "cannot be stored as"),
        (lambda s, g: s.update(step=torch.tensor(-1.0)), "step is -1"),
        (lambda s, g: s.update(mu_product=torch.nan), "mu_product is nan"),
        (lambda s, g: s.update(block_shards="(4,) processes"), "stock_state_dict"),
        (lambda s, g: g.update(nesterov_format=3), "format 3"),
        (lambda s, g: g.update(variant="future"), "unknown variant"),
        (lambda s, g: g.update(momentum_schedule=("cosine", 0.9)), "unknown momentum schedule"),
        (lambda s, g: g.update(momentum_schedule=("warmup", 0.9)), "takes 2"),
        (lambda s, g: g.update(lr="0.1"), "lr"),
        (lambda s, g: g.update(betas=0.9), "betas"),
        (lambda s, g: g.pop("betas"), "not one of NAdamW"),
        (lambda s, g: g["params"].pop(), "doesn't match the size"),
    ],
)
def test_a_damaged_checkpoint_raises_and_changes_nothing(damage, message):
    checkpoint, optimizer = through_disk(train(compact(), 1).state_dict()), train(compact(), 2)
    before = snapshot(optimizer), copy.deepcopy(optimizer.state_dict()["param_groups"])
    checkpoint["param_groups"][0]["lr"] = 5.0
    damage(checkpoint["state"][0], checkpoint["param_groups"][0])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(checkpoint)
    assert_identical(snapshot(optimizer), before[0])
    assert optimizer.state_dict()["param_groups"] == before[1]


def test_another_optimizers_checkpoint_is_refused():
    with pytest.raises(ValueError, match="no mu_product"):
        resumed(train(torch.optim.Adam(weights()), 1), NAdam(weights()))
    with pytest.raises(ValueError, match="needs 'state' and 'param_groups'"):
        NAdam(weights()).load_state_dict(torch.nn.Linear(2, 2).state_dict())


def test_torchs_checkpoints_keep_torchs_rule_in_classes_with_another_default():
    theirs = train(torch.optim.NAdam(weights(), weight_decay=0.1, decoupled_weight_decay=True), 2)
    assert_matches(train(resumed(theirs, NAdamW(copies(theirs))), 2), train(theirs, 2))
    assert resumed(train(torch.optim.AdamW(weights()), 1), NAdamW(weights())).param_groups[0]["variant"] == "algoperf"
    with pytest.raises(ValueError, match="use SGD"):
        resumed(train(torch.optim.SGD(weights(), momentum=0.9), 1), NAG(weights()))


def test_an_export_is_usable_by_torch_or_refused():
    theirs = torch.optim.NAdam(weights())
    theirs.load_state_dict(train(NAdamW(weights()), 2).stock_state_dict())
    assert theirs.state[params_of(theirs)[0]]["mu_product"] == pytest.approx(0.81)
    with pytest.raises(ValueError, match="misread the momentum of variant 'keras'"):
        SGD(weights(), momentum=0.9, variant="keras").stock_state_dict()


@pytest.mark.parametrize("routes", [{"0.*": "nadamw"}, {"*": "matrix"}, {}], ids=str)
def test_a_checkpoint_keeps_the_routes_that_it_was_saved_with(routes):
    model = torch.nn.Sequential(*[torch.nn.Linear(8, 8, bias=False) for _ in range(2)])
    saved = train(Muon(model, routes={"1.*": "nadamw"}), 1)
    fresh = resumed(saved, Muon(copy.deepcopy(model), routes=routes))
    assert fresh.routes() == {"0.weight": "matrix", "1.weight": "nadamw"}
    assert_identical(snapshot(train(fresh, 2, start=1)), snapshot(train(saved, 2, start=1)))


def is_plain(value):
    if isinstance(value, tuple | list | dict):
        return type(value) in (tuple, list, dict) and all(
            map(is_plain, value.values() if type(value) is dict else value)
        )
    return type(value) in (int, float, bool, str, type(None), torch.Tensor, torch.nn.Parameter)


@pytest.mark.parametrize("schedule", [schedules.warmup(), lambda t: 0.5], ids=["built-in", "custom"])
@pytest.mark.parametrize("how", ["full_state_dict", "cpu_offload", "flatten_optimizer_state_dict"])
def test_groups_and_state_hold_only_what_every_tool_takes(how, schedule):
    def build(model):
        return NAdam(model.parameters(), state_dtype=torch.int8, momentum_schedule=schedule, ema_decay=0.9)

    model, options = torch.nn.Conv2d(32, 32, 3).to(memory_format=torch.channels_last), StateDictOptions(**{how: True})
    saved = train(build(model), 2)
    assert is_plain([saved.param_groups, saved.defaults, [*saved.state.values()], saved.state_dict()])
    (twin := copy.deepcopy(model)).zero_grad()
    checkpoint = through_disk(get_optimizer_state_dict(model, saved, options=options))
    set_optimizer_state_dict(twin, fresh := build(twin), checkpoint, options=options if how.startswith("fl") else None)
    assert_identical(snapshot(train(fresh, 1, start=2)), snapshot(train(saved, 1, start=2)))


@pytest.mark.parametrize("betas", [UserList([0.8, 0.9]), np.array([0.8, 0.9])], ids=["like Hydra's", "array"])
@pytest.mark.parametrize("kind", [Adam, NAdam])
def test_any_sequence_serves_as_betas(kind, betas):
    optimizer = train(kind([{"params": weights(), "betas": betas}], betas=betas), 1)
    expected = snapshot(train(kind(weights(), betas=(0.8, 0.9)), 2))
    assert_identical(snapshot(train(resumed(optimizer, optimizer), 1, start=1)), expected)


@pytest.mark.parametrize("choice", [{"variant": "paper"}, {"momentum_schedule": schedules.constant(0.9)}], ids=str)
@pytest.mark.parametrize("name", ["Adam", "NAdam"])
def test_torchs_checkpoint_does_not_undo_the_users_choice(name, choice):
    theirs, kind = train(getattr(torch.optim, name)(weights()), 3), getattr(nesterov.torch, name)
    ours, unbroken = resumed(theirs, kind(copies(theirs), **choice)), train(kind(weights(), **choice), 3)
    assert {key: ours.param_groups[0][key] for key in choice} == {key: unbroken.param_groups[0][key] for key in choice}
    if "variant" in choice or name == "Adam":  # the moments mean the same, so the next step is the variant's own
        for param, source in zip(params_of(unbroken), params_of(ours), strict=True):
            param.data.copy_(source)
        torch.testing.assert_close(params_of(train(ours, 1, start=3)), params_of(train(unbroken, 1, start=3)))


def test_torchs_momentum_is_refused_by_a_variant_that_would_misread_it():
    with pytest.raises(ValueError, match="variant 'keras' would misread"):
        resumed(train(torch.optim.SGD(weights(), momentum=0.9), 1), SGD(weights(), momentum=0.9, variant="keras"))


def test_the_order_of_loading_float32_weights_and_a_checkpoint_does_not_matter():
    source, results = torch.nn.Linear(5, 5), []
    stock = train(torch.optim.NAdam(source.parameters()), 2)
    for order in (1, -1):
        optimizer = NAdam((model := torch.nn.Linear(5, 5).bfloat16()).parameters(), weight_correction=True)
        loads = [
            partial(optimizer.load_float32_weights, model, source.state_dict()),
            partial(resumed, stock, optimizer),
        ]
        for load in loads[::order]:
            load()
        torch.testing.assert_close(optimizer.float32_weights(model), dict(source.state_dict()), rtol=2**-16, atol=0)
        results.append(snapshot(train(optimizer, 1)))
    assert_identical(*results)


@pytest.mark.parametrize("grouped", [False, True])
def test_named_parameters_find_their_state_in_any_order(grouped):
    def build(named):
        return Adam([{"params": [pair], "lr": 0.1 * len(pair[0])} for pair in named] if grouped else named)

    named = [*zip(["a", "bb", "ccc"], weights([(3,)] * 3), strict=True)]
    saved, twins = train(build(named), 2), dict(copy.deepcopy(named)[::-1])
    fresh = resumed(saved, build([*twins.items()]))
    for optimizer, params in ((saved, dict(named)), (fresh, twins)):
        set_gradients([params[name] for name, _ in named], 3)
        optimizer.step()
    assert_identical(twins, dict(named))


def test_keys_that_json_turned_into_strings_are_found_and_unknown_ones_are_refused():
    saved = train(Adam(weights()), 2)
    checkpoint, fresh = saved.state_dict(), Adam(copies(saved))
    fresh.load_state_dict({**checkpoint, "state": {str(key): held for key, held in checkpoint["state"].items()}})
    assert_identical(snapshot(fresh), snapshot(saved))
    with pytest.raises(ValueError, match="state for 'p0', which none of its groups lists"):
        fresh.load_state_dict({**checkpoint, "state": {f"p{key}": held for key, held in checkpoint["state"].items()}})


def test_saving_neither_changes_nor_moves_live_state():
    optimizer = train(Adam(params := weights(LARGE)), 1)
    for held in optimizer.state.values():  # offloaded, to a device that every machine has
        held.update(exp_avg=held["exp_avg"].to("meta"), exp_avg_sq=held["exp_avg_sq"].to("meta"))
    optimizer.param_groups[0].update(state_dtype=torch.bfloat16, amsgrad=True)
    before = dict(optimizer.state[params[0]])
    saved = optimizer.state_dict()["state"][0]
    assert (saved["exp_avg"].is_meta, saved["exp_avg"].dtype, "max_exp_avg_sq" in saved) == (True, torch.bfloat16, True)
    assert {name: id(value) for name, value in optimizer.state[params[0]].items()} == {
        name: id(value) for name, value in before.items()
    }


class LargestAllocation(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if torch.is_tensor(result) and not function.is_view and not function._schema.is_mutable:
            self.sizes.append(result.nbytes)
        return result


@pytest.mark.parametrize(("source", "target"), [(None, torch.int8), (torch.int8, torch.float32)], ids=str)
def test_converting_a_large_tensor_allocates_the_new_state_and_little_more(source, target):
    saved = train(Adam(weights([(1500, 2000)], torch.float32), state_dtype=source), 1)
    checkpoint, fresh = saved.state_dict(), Adam(copies(saved))
    checkpoint["param_groups"][0]["state_dtype"] = target
    with LargestAllocation() as allocations:
        fresh.load_state_dict(checkpoint)
    assert [size for size in allocations.sizes if size > 2**21] == [3_000_000 * target.itemsize] * 2


def test_numpy_scalars_from_a_sweep_are_stored_as_plain_numbers():
    options = {"lr": np.float64(0.5), "betas": (np.float32(0.5), 0.9), "variant": np.str_("paper")}
    saved = train(NAdam(weights(), ema_decay=np.float64(0.9), **options), 1)
    assert resumed(saved, NAdam(weights())).param_groups[0]["betas"] == (0.5, 0.9)


def test_a_stored_format_1_checkpoint_opens_whole():
    """The fixture is `compact()` after three steps. It stands for users' files, so it is never regenerated."""
    stored = torch.load(Path(__file__).parents[1] / "stored" / "format_1.pt", weights_only=True)
    model = torch.nn.ParameterList(stored["weights"])
    optimizer = NAdamW(model.parameters())
    optimizer.load_state_dict(stored["optimizer"])
    migrated = {**stored["optimizer"]["param_groups"][0], "state_dtype": "int8", "nesterov_format": 2}
    assert optimizer.state_dict()["param_groups"] == [migrated]
    assert_identical(optimizer.float32_weights(model), stored["float32_weights"])
    torch.testing.assert_close(optimizer.stock_state_dict()["state"], stored["moments"], rtol=1e-6, atol=0)
    assert_identical(optimizer.state[model[0]]["ema"], stored["optimizer"]["state"][0]["ema"])

    # The same, decoded as docs/checkpoints.md says.
    state = stored["optimizer"]["state"][0]
    for name, sign_bits in (("exp_avg", 0x80), ("exp_avg_sq", 0)):
        code = state[name].flatten().int() & 0xFF
        size, scale = code & ~sign_bits, state[f"{name}_scale"].repeat_interleave(128)[: code.numel()]
        value = (2.0 ** (1 + size // 8) * (1 + size % 8 / 8) - 2) * scale * torch.where(code & sign_bits > 0, -1, 1)
        torch.testing.assert_close(value, stored["moments"][0][name].flatten(), rtol=1e-5, atol=0)
    assert params_of(train(optimizer, 1))[0].isfinite().all()
