"""Muon against torch's, against its formula in float64, and with the keywords that every optimizer has."""

import copy
import inspect
import math
import weakref

import pytest
import runs
import torch
from backends import calls_of
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import assert_identical, set_gradients, snapshot, through_disk, train
from torch import nn
from torch.testing import assert_close

from nesterov import schedules
from nesterov.torch import AdamW, Muon, NAdamW, step_in_backward
from nesterov.torch._muon import batches

SHAPES = [(24, 8), (8, 24), (24, 8), (5, 5), (1, 7)]


def weights(shapes=SHAPES, dtype=torch.float32, device="cpu"):
    return runs.weights(shapes, dtype, device)


def clones(params):
    return [nn.Parameter(param.detach().clone()) for param in params]


def assert_moved_alike(ours, stock, start):
    """torch orthogonalises in bfloat16, so its steps are good to a few percent."""
    for mine, theirs, first in zip(ours, stock, start, strict=True):
        assert (mine - theirs).norm() < 0.04 * (theirs - first).norm()


def transcribed(weight, m, g, lr, mu=0.95, mu_next=0.95, decay=0.1):
    m = mu * m + (1 - mu) * g
    left, x, right = torch.linalg.svd(mu_next * m + (1 - mu) * g, full_matrices=False)
    x = x / x.norm()
    for _ in range(5):
        x = 3.4445 * x - 4.775 * x**3 + 2.0315 * x**5
    rows, columns = weight.shape
    return weight * (1 - lr * decay) - lr * math.sqrt(max(1, rows / columns)) * (left * x @ right), m


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.pos_embed = nn.Parameter(torch.randn(1, 4, 8))
        self.experts = nn.Parameter(torch.randn(3, 8, 6))
        self.gain = nn.Parameter(torch.ones(8, 1, 1))
        self.words = nn.Embedding(600, 8)
        self.image = nn.Conv2d(3, 8, 3, bias=False)
        self.sound = nn.Conv1d(4, 8, 3, bias=False)
        self.norm = nn.LayerNorm((4, 8), bias=False)
        self.hidden = nn.Linear(64, 80)
        self.head = nn.Linear(8, 600, bias=False)
        self.head.weight = self.words.weight


def test_signature_starts_with_torchs():
    ours, stock = (list(inspect.signature(kind).parameters.values()) for kind in (Muon, torch.optim.Muon))
    assert [(p.name, p.kind, p.default) for p in ours[: len(stock)]] == [(p.name, p.kind, p.default) for p in stock]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": torch.tensor(0.05), "weight_decay": 2.0},
        {"momentum": 0.5, "nesterov": False},
        {"momentum": 0.0},
        {"ns_steps": 2},
        {"ns_coefficients": (1.5, -0.5, 0.0)},
        {"eps": 100.0, "ns_steps": 3},
        {"adjust_lr_fn": "original"},
        {"adjust_lr_fn": "match_rms_adamw"},
    ],
    ids=str,
)
def test_follows_torch_under_a_scheduler(options):
    runs = []
    for kind in (Muon, torch.optim.Muon):
        params = weights()
        optimizer = kind(params, **copy.deepcopy({"lr": 0.02, **options}))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        for step in range(6):
            train(optimizer, 1, start=step)
            scheduler.step()
        runs.append((params, optimizer.state_dict()))
    (ours, our_state), (stock, stock_state) = runs
    assert_moved_alike(ours, stock, weights())
    assert our_state["param_groups"] == stock_state["param_groups"]
    assert_close(our_state["state"], stock_state["state"])


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"lr": -1}, torch.zeros(2, 2)),
        ({"lr": torch.ones(2)}, torch.zeros(2, 2)),
        ({"momentum": -1}, torch.zeros(2, 2)),
        ({"weight_decay": -1}, torch.zeros(2, 2)),
        ({"adjust_lr_fn": "other"}, torch.zeros(2, 2)),
        ({"ns_steps": 100}, torch.zeros(2, 2)),
        ({"ns_coefficients": (1, 2)}, torch.zeros(2, 2)),
        ({}, torch.zeros(2)),
        ({}, torch.zeros(2, 2, 2)),
        ({}, torch.zeros(2, 2, dtype=torch.complex64)),
    ],
)
def test_raises_torchs_errors(options, param):
    param.grad, errors = torch.ones_like(param), []
    for kind in (Muon, torch.optim.Muon):
        with pytest.raises((ValueError, RuntimeError)) as caught:
            kind([param], **options).step()
        errors.append(caught.value)
    assert type(errors[0]) is type(errors[1])
    assert str(errors[0]).startswith(str(errors[1]))


@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_sparse_gradient_is_named_before_anything_changes(steps_before):
    params = weights()
    optimizer = Muon(params)
    train(optimizer, steps_before)
    before = snapshot(optimizer)
    set_gradients(params, 9)
    params[3].grad = params[3].grad.to_sparse()
    with pytest.raises(RuntimeError, match=r"parameter 3: .*does not support sparse gradients"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize(("first", "second"), [(Muon, torch.optim.Muon), (torch.optim.Muon, Muon)])
def test_checkpoints_cross_over(first, second):
    params = weights()
    optimizer = first(params, lr=0.02, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    train(optimizer, 3)
    halfway, resumed_params = clones(params), clones(params)
    resumed = second(resumed_params)
    resumed.load_state_dict(through_disk(optimizer.state_dict()))
    train(optimizer, 3, start=3)
    train(resumed, 3, start=3)
    assert_moved_alike(resumed_params, params, halfway)
    assert_close(resumed.state_dict()["state"], optimizer.state_dict()["state"])


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.sampled_from([1, 3, 17]), st.sampled_from([2, 17])), min_size=1, max_size=6), st.data())
def test_any_shapes_groups_and_missing_gradients_follow_the_formula(shapes, data):
    params = weights(shapes)
    optimizer = Muon([{"params": [param], "lr": 0.01 * (1 + place)} for place, param in enumerate(params)])
    expected = [(param.detach().double(), 0) for param in params]
    for step in range(4):
        set_gradients(params, step)
        for place, param in enumerate(params):
            if data.draw(st.booleans()):
                param.grad = None
            else:
                expected[place] = transcribed(*expected[place], param.grad.double(), lr=0.01 * (1 + place))
        grads = copy.deepcopy([param.grad for param in params])
        optimizer.step()
        assert_identical([param.grad for param in params], grads)
    assert_close(params, [weight.float() for weight, _ in expected])


def test_momentum_schedule_follows_the_formula(backend):
    (param,), schedule = weights([(6, 9)], torch.float64, backend.device), schedules.sutskever(0.95, period=2)
    optimizer, expected = Muon([param], lr=0.1, momentum_schedule=schedule), (param.detach().clone(), 0)
    for t in range(1, 6):
        train(optimizer, 1, start=t)
        expected = transcribed(*expected, param.grad, 0.1, schedule(t), schedule(t + 1))
    assert_close(param, expected[0], rtol=0, atol=1e-5 if param.is_cpu else 1e-2)
    backend.check(optimizer)


def test_options_edited_between_steps_take_effect():
    ours, stock = weights(), weights()
    for kind, params in ((Muon, ours), (torch.optim.Muon, stock)):
        optimizer = kind(params[:3], lr=0.02)
        train(optimizer, 1)
        optimizer.param_groups[0].update(ns_steps=2, nesterov=False, adjust_lr_fn="match_rms_adamw")
        optimizer.add_param_group({"params": params[3:], "lr": 0.1})
        train(optimizer, 2, start=1)
    assert_moved_alike(ours, stock, weights())


def test_a_parameter_listed_twice_steps_twice():
    ours, stock = weights([(6, 4)]), weights([(6, 4)])
    for kind, params in ((Muon, ours), (torch.optim.Muon, stock)):
        with pytest.warns(UserWarning, match="duplicate"):
            optimizer = kind(params * 2, lr=0.02)
        train(optimizer, 3)
    assert_moved_alike(ours, stock, weights([(6, 4)]))


@pytest.mark.parametrize(
    ("route", "shape", "lay_out"),
    [
        ("matrix", (12, 5), lambda x: x.T.contiguous().T),
        ("matrix", (12, 5), lambda x: x.repeat_interleave(2, 1)[:, ::2]),
        ("matrix", (0, 5), torch.clone),
        ("stack", (3, 12, 5), lambda x: x.mT.contiguous().mT),
        ("stack", (3, 12, 5), lambda x: x.transpose(0, 1).contiguous().transpose(0, 1)),
        ("flatten", (6, 4, 3, 3), lambda x: x.contiguous(memory_format=torch.channels_last)),
        ("flatten", (6, 4, 3), lambda x: x.transpose(0, 2).contiguous().transpose(0, 2)),
    ],
)
def test_layout_does_not_change_the_result(route, shape, lay_out):
    usual = weights([shape])
    unusual = [nn.Parameter(lay_out(usual[0].detach()))]
    for params in (usual, unusual):
        train(Muon([{"params": params, "route": route}], lr=0.02), 3)
    assert_close(unusual, usual)


def test_many_matrices_share_a_small_workspace(monkeypatch):
    shapes = [(8, 6)] * 7 + [(5, 8, 6)]
    roomy, cramped = weights(shapes), weights(shapes)
    train(Muon([{"params": roomy, "route": "stack"}], lr=0.02), 2)
    monkeypatch.setattr(batches, "_CPU_BATCH_ELEMENTS", 100)
    optimizer = Muon([{"params": cramped, "route": "stack"}], lr=0.02)
    train(optimizer, 2)
    assert_close(cramped, roomy)
    storages = {
        (s.data_ptr(), s.nbytes()) for call in calls_of(optimizer) for s in [call.stack.tensor.untyped_storage()]
    }
    assert [size for _, size in storages] == [cramped[-1].nbytes]


def test_dropping_the_optimizer_frees_its_state_at_once():
    params = weights()
    Muon(params)  # torch's first optimizer imports dynamo, which keeps the frames that were then on the stack
    optimizer = Muon(params)
    train(optimizer, 2)
    buffer = weakref.ref(optimizer.state[params[0]]["momentum_buffer"])
    del optimizer
    assert buffer() is None


def test_a_model_is_routed_by_what_its_parameters_are():
    assert Muon(Everything()).routes() == {
        **{"hidden.weight": "matrix", "image.weight": "flatten", "sound.weight": "flatten", "experts": "stack"},
        **dict.fromkeys(["pos_embed", "gain", "words.weight", "norm.weight", "hidden.bias"], "nadamw"),
    }


def test_an_untied_output_embedding_goes_to_nadamw():
    class LanguageModel(nn.Sequential):
        def get_output_embeddings(self):
            return self[1]

    model = LanguageModel(nn.Linear(4, 4, bias=False), nn.Linear(4, 9, bias=False))
    assert Muon(model).routes() == {"0.weight": "matrix", "1.weight": "nadamw"}


class Named(nn.Module):
    def __init__(self, *names):
        super().__init__()
        for name in names:
            self.register_parameter(name, nn.Parameter(torch.zeros(4, 4)))


def blocks():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 32), 2, enable_nested_tensor=False)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (lambda: nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 3)), ["2.weight"]),
        (lambda: nn.Sequential(nn.Embedding(20, 8), blocks(), nn.Linear(8, 20)), ["0.weight", "2.weight"]),
        (lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 3, 3)), ["1.weight"]),
        (lambda: nn.ModuleDict({"value_head": nn.Linear(8, 8), "body": nn.Linear(8, 8)}), ["value_head.weight"]),
        (lambda: nn.ModuleDict({"rnn": nn.GRU(3, 8), "out": nn.Linear(8, 5)}), ["out.weight"]),
        (blocks, []),
        (lambda: nn.Linear(4, 3), []),
        (lambda: Named("ensemble_weight", "membrane", "token_mixer", "unbiased"), []),
        (lambda: Named("posemb", "cls_token", "pos_embedding"), ["posemb", "cls_token", "pos_embedding"]),
    ],
)
def test_of_the_matrices_only_embeddings_and_output_layers_go_to_nadamw(model, expected):
    routes = Muon(model := model()).routes()
    assert [name for name, p in model.named_parameters() if p.dim() > 1 and routes[name] == "nadamw"] == expected


def test_biases_and_norms_are_not_decayed():
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4))
    before = copy.deepcopy(model.state_dict())
    set_gradients(model.parameters(), 0, scale=0)
    Muon(model, lr=0.5).step()
    decayed = {name: 0.95 * value if value.dim() == 2 else value for name, value in before.items()}
    assert_close(model.state_dict(), decayed)


def test_the_unclamped_factor_shortens_a_wide_matrix_step():
    steps = []
    for adjust_lr_fn in ("original", "spectral_unclamped"):
        (weight,) = params = [nn.Parameter(torch.zeros(4, 16))]
        train(Muon(params, adjust_lr_fn=adjust_lr_fn), 1)
        steps.append(weight.detach())
    assert_close(steps[1], steps[0] / 2)


def test_a_first_gradient_may_arrive_late(backend):
    ours, stock = weights(device=backend.device), weights()
    for kind, params in ((Muon, ours), (torch.optim.Muon, stock)):
        optimizer = kind(params, lr=0.02)
        for step in range(4):
            set_gradients(params, step)
            params[2].grad = params[2].grad if step > 1 else None
            optimizer.step()
    assert_moved_alike([param.cpu() for param in ours], stock, weights())


def test_it_steps_in_backward():
    early, late = Everything(), Everything()
    hooked, usual = Muon(early, lr=0.02), Muon(late, lr=0.02)
    with step_in_backward(hooked):
        for model in (early, late) * 2:
            sum(param.sin().sum() for param in model.parameters()).backward()
            usual.step()
            usual.zero_grad()
    assert_close(early.state_dict(), late.state_dict())


def test_the_last_matching_pattern_overrides_a_route():
    routes = Muon(Everything(), routes={"*": "nadamw", "h*.weight": "matrix"}).routes()
    assert {name for name, route in routes.items() if route != "nadamw"} == {"hidden.weight", "words.weight"}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda model: Muon(model, routes={"hiden.*": "nadamw"}), "matches no name"),
        (lambda model: Muon(model, routes={"hidden.*": "adam"}), "unknown route 'adam'"),
        (lambda model: Muon(model, routes={"hidden.*": "flatten"}), r"size: torch.Size\(\[80\]\)"),
        (lambda model: Muon(model.parameters()), "Pass the model or whole_model"),
        (lambda model: Muon([model.hidden.weight], routes={}), "pass the model"),
        (lambda model: Muon([model.hidden.weight], beta2=0.9), "no parameter takes"),
        (lambda model: Muon(model, beta2=1.0), r"beta2 must lie in \[0, 1\)"),
        (lambda model: Muon(model, ns_steps=-1), "whole number"),
        (lambda model: Muon(model, variant="paper"), "unknown variant"),
        (lambda model: Muon(model.add_module("lazy", nn.LazyLinear(2)) or model), "lazy.weight has no shape yet"),
    ],
)
def test_bad_requests_name_their_cause(build, message):
    with pytest.raises(ValueError, match=message):
        build(Everything())


@pytest.mark.parametrize(("nesterov", "elementwise"), [(True, NAdamW), (False, AdamW)])
def test_a_model_steps_as_its_parts_would_under_one_cycle(nesterov, elementwise):
    model = Everything()
    whole = Muon(model, ns_method="classic", nesterov=nesterov, beta2=0.9)
    params, routes = dict(model.named_parameters()), whole.routes()

    def cut(name, tensor):
        pieces = {"stack": tensor.unbind, "flatten": lambda: [tensor.flatten(1)]}.get(routes[name], lambda: [tensor])
        return [piece.detach().clone() for piece in pieces()]

    parts = {name: clones(cut(name, param)) for name, param in params.items()}
    matrices, rest = ([p for n in parts if (routes[n] == "nadamw") == side for p in parts[n]] for side in (False, True))
    optimizers = [
        whole,
        Muon(matrices, nesterov=nesterov, adjust_lr_fn="match_rms_adamw"),
        elementwise(rest, betas=(0.95, 0.9), eps=1e-7, weight_decay=0),
    ]
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=8) for optimizer in optimizers]
    for step in range(6):
        set_gradients(params.values(), step)
        for name, param in params.items():
            for part, grad in zip(parts[name], cut(name, param.grad), strict=True):
                part.grad = grad
        for stepper in optimizers + schedulers:
            stepper.step()
    assert_close({name: cut(name, param) for name, param in params.items()}, parts)


def test_one_lr_gives_every_route_a_step_of_adamws_size():
    model = Everything()
    params = list(model.parameters())
    optimizer = Muon(model, lr=1e-3, weight_decay=0)
    train(optimizer, 40)
    before = clones(params)
    train(optimizer, 1, start=40)
    for param, old in zip(params, before, strict=True):
        assert 0.1e-3 < (param - old).square().mean().sqrt() < 0.4e-3


MODES = [
    (torch.float32, {}),
    (torch.float32, {"state_dtype": torch.int8, "ema_decay": 0.9, "max_grad_norm": 1.0}),
    (torch.bfloat16, {}),
    (torch.bfloat16, {"weight_correction": True, "momentum_schedule": schedules.warmup(0.95)}),
]


@pytest.mark.parametrize(("dtype", "options"), MODES, ids=str)
def test_resume_is_exact(dtype, options):
    model = Everything().to(dtype)
    optimizer = Muon(model, lr=0.01, **options)
    train(optimizer, 3)
    twin = copy.deepcopy(model)
    resumed = Muon(twin, **options)
    resumed.load_state_dict(through_disk(optimizer.state_dict()))
    train(optimizer, 3, start=3)
    train(resumed, 3, start=3)
    assert_identical(snapshot(resumed), snapshot(optimizer))


@pytest.mark.parametrize("state_dtype", [torch.bfloat16, torch.int8])
def test_compact_momentum_stays_close_and_exports_to_torch(state_dtype):
    exact, compact = weights([(64, 80)]), weights([(64, 80)])
    train(Muon(exact, lr=0.02), 3)
    optimizer = Muon(compact, lr=0.02, state_dtype=state_dtype)
    train(optimizer, 3)
    assert optimizer.state[compact[0]]["momentum_buffer"].dtype == state_dtype
    assert_moved_alike(compact, exact, weights([(64, 80)]))
    stock = torch.optim.Muon(compact)
    stock.load_state_dict(optimizer.stock_state_dict())
    assert stock.state[compact[0]]["momentum_buffer"].dtype == torch.float32


@pytest.mark.parametrize(("options", "mean"), [({}, 0.99**5), ({"rounding": "nearest"}, 1.0)])
def test_bfloat16_weights_decay_unless_rounded_to_nearest(options, mean):
    param = nn.Parameter(torch.ones(100, 100, dtype=torch.bfloat16))
    param.grad, optimizer = torch.zeros_like(param), Muon([param], lr=0.01, **options)
    for _ in range(50):
        optimizer.step()
    assert param.float().mean().item() == pytest.approx(mean, abs=1e-3)


def test_clipping_spans_all_routes_and_a_skip_leaves_no_trace():
    ours, reference = Everything(), Everything()
    clipping, plain = Muon(ours, lr=0.01, max_grad_norm=0.5), Muon(reference, lr=0.01)
    for step in range(3):
        set_gradients(ours.parameters(), 99)
        ours.gain.grad[0] = math.inf
        clipping.step()
        for model in (ours, reference):
            set_gradients(model.parameters(), step)
            model.experts.grad *= 10**step
        norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        clipping.step()
        plain.step()
        assert_close(clipping.grad_norm.float(), norm)
    assert clipping.skipped_steps == 3
    assert_close(ours.state_dict(), reference.state_dict())


def test_the_average_moves_once_a_step():
    model = Everything()
    params = list(model.parameters())
    optimizer, expected = Muon(model, lr=0.1, ema_decay=0.75), clones(params)
    for step in range(3):
        train(optimizer, 1, start=step)
        expected = [
            average.lerp(param, 0.25 / (1 - 0.75 ** (step + 1)))
            for average, param in zip(expected, params, strict=True)
        ]
    with optimizer.averaged_weights():
        assert_close(params, expected)


def test_grad_scaler_skips_an_overflow():
    scaled, plain = weights(), weights()
    optimizer, scaler = Muon(scaled, lr=0.02, max_grad_norm=1.0), torch.amp.GradScaler("cpu")
    for step, overflow in [(0, 1), (9, math.inf), (1, 1)]:
        set_gradients(scaled, step, scale=scaler.scale(torch.tensor(1.0)).item() * overflow)
        scaler.step(optimizer)
        scaler.update()
    train(Muon(plain, lr=0.02, max_grad_norm=1.0), 2)
    assert_close(scaled, plain)


def test_fsdp1_is_refused_rather_than_routed_to_nadamw():
    model = nn.Linear(4, 4)
    model.weight.data, model.weight._fsdp_flattened = model.weight.data.flatten(), True  # as use_orig_params does
    with pytest.raises(ValueError, match="use fully_shard"):
        Muon(model)
