import copy
import json
import pickle
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tests.lazy.loops import replaying
from tests.optim.cases import FOR_MATRICES, OPTIMIZERS, trained
from tinygrad_mlp import nn, optim
from tinygrad_mlp.optim import flat
from tinygrad_mlp.support import threads
from tinygrad_mlp.trace.tracer import Trace

X, Y = np.random.default_rng(0).normal(size=(2, 12, 3))


class Run:
    def __init__(self, kind, **options):
        tg.manual_seed(0)
        self.model = nn.MLP([3, 4, 3], "tanh", dtype=np.float64)
        kind = getattr(optim, kind) if isinstance(kind, str) else kind
        self.opt = kind(trained(self.model, kind.__name__), **options)

    def closure(self):
        self.opt.zero_grad()
        loss = F.mse_loss(self.model(X), Y)
        loss.backward()
        return loss

    def step(self):
        return self.opt.step(self.closure)

    def weights(self):
        return nn.utils.parameters_to_vector(self.model.parameters()).tolist()


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("SGD", {}, 1 - 0.1 * 2 - 0.1 * 4),
        ("SGD", {"maximize": True, "weight_decay": 1}, 1.1 + 0.1 * (4 - 1.1)),
        ("SGD", {"momentum": 0.5}, 1 - 0.1 * 2 - 0.1 * 5),
        ("SGD", {"momentum": 0.5, "dampening": 0.25}, 1 - 0.1 * 2 - 0.1 * 4),
        ("SGD", {"momentum": 0.5, "nesterov": True}, 1 - 0.1 * 3 - 0.1 * 6.5),
        ("Adam", {"betas": (0.5, 0.5)}, 0.9 - 0.1 * (2.5 / 0.75) / (9 / 0.75) ** 0.5),
        ("AdamW", {"betas": (0, 0), "weight_decay": 1}, (0.9 - 0.1) * 0.9 - 0.1),
        ("RMSprop", {"alpha": 0.5}, 1 - 0.2 / 2**0.5 - 0.4 / 3),
        ("RMSprop", {"alpha": 0.5, "centered": True}, 0.8 - 0.4 / (9 - 2.5**2) ** 0.5),
        ("Adagrad", {"lr_decay": 1}, 0.9 - 0.05 * 4 / 20**0.5),
        ("Adadelta", {"rho": 0, "eps": 9}, 1 - 0.6 / 13**0.5 - 0.08 * (9 + 36 / 13) ** 0.5),
        ("Adamax", {"betas": (0.5, 0.5)}, 0.9 - 0.1 * (2.5 / 0.75) / 4),
        ("NAdam", {"betas": (0.5, 0), "momentum_decay": 0}, 0.9 - 0.04 / 3 - 0.08 - 0.1 * 10 / 63),
        ("RAdam", {"betas": (0.5, 0.6)}, 1 - 0.1 * 2 - 0.1 * 2.5 / 0.75),
        ("Rprop", {}, 1 - 0.1 - 0.12),
        ("ASGD", {"lambd": 10, "alpha": 1}, -0.2 - 0.05 * (4 - 2)),
        ("Adafactor", {"beta2_decay": -1, "d": 2}, 0.9 - 0.09 * 4 / 10**0.5),
    ],
)
def test_two_steps_by_hand(name, options, expected):
    w = tg.tensor(1.0, np.float64, requires_grad=True)
    opt = getattr(optim, name)([w], lr=0.1, **options)
    for gradient in 2, 4:
        w.grad = gradient
        opt.step()
        assert w.grad.item() == gradient
    assert w.item() == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
@settings(max_examples=12)
@given(data=st.data())
def test_flat_blocks_and_traces_equal_one_optimiser_for_each_tensor(name, options, data):
    """Whatever the shapes and dtypes, and whichever parameters sit a step out."""
    shapes = st.lists(st.integers(0, 4), max_size=2).map(tuple)
    specs = data.draw(st.lists(st.tuples(shapes, st.sampled_from("df")), min_size=1, max_size=4))
    rng = np.random.default_rng(0)
    starts = [
        np.asfortranarray(rng.normal(size=shape), dtype).reshape(shape) for shape, dtype in specs
    ]
    together, apart = ([nn.Parameter(start) for start in starts] for _ in range(2))
    kind = getattr(optim, name)
    one_by_one = type("OneByOne", (kind,), {"elementwise": False})
    opt, each = kind(together, **options), [one_by_one([p], **options) for p in apart]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flat.blocks, "BLOCK", data.draw(st.sampled_from([1, 5, 1000])))
        patch.setattr(flat.blocks, "SPLIT_FROM", 4)
        patch.setattr(flat, "_LINE", 2)
        patch.setitem(threads.settings, "threads", 2)
        for _ in range(5):
            for p, q, own in zip(together, apart, each, strict=True):
                moves = data.draw(st.integers(0, 3)) < 3
                p.grad = q.grad = rng.normal(size=p.shape) if moves else None
                own.step()
            if data.draw(st.booleans()):
                with Trace() as trace:
                    opt.step()
                assert not trace.escapes
            else:
                opt.step()
    for p, q, (_, dtype) in zip(together, apart, specs, strict=True):
        assert p.dtype == dtype
        tolerance = 1e-13 if dtype == "d" else 1e-5
        assert_allclose(p.tolist(), q.tolist(), rtol=tolerance, atol=tolerance)


class Normalised(optim.Optimizer):
    """Not elementwise, and it rebinds and adds to its state."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    def update(self, param, grad, state, group):
        state["trail"] = 0.5 * state.get("trail", 0) + grad / np.sqrt(np.sum(grad * grad))
        param -= group["lr"] * state["trail"]


class NormalisedAsInPyTorch(Normalised):
    def step(self, closure):
        loss = closure()
        with tg.no_grad():
            for group in self.param_groups:
                for p in group["params"]:
                    state = self.state[p]
                    if not state:
                        state["trail"] = tg.zeros_like(p)
                    state["trail"].mul_(0.5).add_(p.grad / p.grad.norm())
                    p.add_(state["trail"], alpha=-group["lr"])
        return loss


def test_a_new_rule_is_not_taken_to_be_elementwise():
    class Rule(optim.SGD):
        update = Normalised.update

    runs = Run(Rule, lr=0.1), Run(Normalised)
    for run in runs:
        run.step()
    assert runs[0].weights() == runs[1].weights()


def test_a_users_rule_sees_whole_tensors():
    runs = Run(Normalised), Run(NormalisedAsInPyTorch)
    for run in runs * 4:
        run.step()
    assert_allclose(runs[0].weights(), runs[1].weights(), rtol=1e-12)


@pytest.mark.parametrize(
    ("kind", "options"), [*OPTIMIZERS, *FOR_MATRICES, (Normalised, {}), (NormalisedAsInPyTorch, {})]
)
def test_compiled_and_eager_steps_mix(kind, options):
    plain, mixed = Run(kind, **options), Run(kind, **options)
    compiled = tg.compile(mixed.step, strict="pure")
    for call, way in enumerate("cccceecccec"):
        if call == 7:
            plain.opt.param_groups[0]["lr"] = mixed.opt.param_groups[0]["lr"] = 0.003
        loss = compiled() if way == "c" else mixed.step()
        assert loss.item() == pytest.approx(plain.step().item(), rel=1e-10)
    assert_allclose(mixed.weights(), plain.weights(), rtol=0, atol=1e-11)


def test_no_optimiser_goes_untested():
    kinds = {name for name in optim.__all__ if name[0].isupper()} - {"Optimizer", "LBFGS"}
    assert kinds == {name for name, _ in OPTIMIZERS + FOR_MATRICES}


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS + FOR_MATRICES)
def test_replayed_steps_equal_eager_ones(kind, options):
    def impure():
        losses.append(other.step())

    plain, other, losses = Run(kind, **options), Run(kind, **options), []
    replayed = tg.compile(impure, strict=True)
    for _ in range(6):
        replayed()
        assert losses[-1].item() == pytest.approx(plain.step().item(), rel=1e-10)
    assert replayed.report().way == "replayed"
    assert_allclose(other.weights(), plain.weights(), rtol=0, atol=1e-11)


@pytest.mark.parametrize("as_torch", [False, True])
@pytest.mark.parametrize("kind", ["Adam", "NAdam", "ASGD"])
def test_a_state_dict_is_live_only_in_a_program_for_pytorch(kind, as_torch, monkeypatch):
    if as_torch:
        monkeypatch.setitem(sys.modules, "torch", tg)
    run, plain = Run(kind), Run(kind)
    run.step(), plain.step()
    key, weight = "ax" if kind == "ASGD" else "exp_avg", plain.model[0].weight
    run.opt.state_dict()["state"][0][key].fill_(1)
    if as_torch:
        plain.opt.state[weight][key].fill_(1)
    run.step(), plain.step()
    assert run.weights() == plain.weights()
    assert tg.equal(run.opt.state_dict()["state"][0][key], plain.opt.state[weight][key])


def test_freezing_and_thawing_between_compiled_steps():
    plain, other = Run("Adam"), Run("Adam")
    for run, step in (plain, plain.step), (other, tg.compile(other.step, strict="pure")):
        for learns in [True, False, False, True, False, True, True]:
            run.model[0].requires_grad_(learns)
            step()
        assert [state["step"].item() for state in run.opt.state.values()] == [4, 4, 7, 7]
    assert_allclose(other.weights(), plain.weights(), rtol=0, atol=1e-12)


@pytest.mark.parametrize("way", ["eager", "pure", "replayed"])
@pytest.mark.parametrize(
    "write", [tg.Tensor.zero_, lambda n: n.numpy().fill(0), lambda n: n.data.view(1).sub_(3)]
)
def test_each_parameter_has_a_count_of_its_own(write, way):
    written, replaced = Run("Adam"), Run("Adam")
    step = tg.compile(written.step, strict="pure") if way == "pure" else written.step
    with replaying(patience=1) if way == "replayed" else tg.accelerate(False):
        for call in range(6):
            if call == 3:
                write(written.opt.state[written.model[0].weight]["step"])
                replaced.opt.state[replaced.model[0].weight]["step"] = 0
            step(), replaced.step()
    assert [state["step"].item() for state in written.opt.state.values()] == [3, 6, 6, 6]
    assert_allclose(written.weights(), replaced.weights(), rtol=0, atol=1e-12)


def test_a_count_that_a_pickle_shares_becomes_one_for_each():
    run = Run("Adam")
    run.step()
    count = tg.tensor(1, np.float64)
    for state in run.opt.state.values():
        state["step"] = count
    run = pickle.loads(pickle.dumps(run))
    run.step()
    assert [state["step"].item() for state in run.opt.state.values()] == [2] * 4


@pytest.mark.parametrize("kind", ["numpy", "from_numpy", "view"])
def test_memory_that_state_shares_follows_it_whichever_parameters_step(kind):
    plain, run = Run("Adam"), Run("Adam")
    plain.step(), run.step()
    state = run.opt.state[run.model[-1].bias]
    shown = state["exp_avg"].numpy()
    if kind == "from_numpy":
        state["exp_avg"] = tg.from_numpy(shown := shown.copy())
    elif kind == "view":
        state["exp_avg"], shown = (whole := tg.tensor(np.array([shown] * 2)))[1], whole[1]
    for learns in False, True, False:
        for each in plain, run:
            each.model[0].requires_grad_(learns)
            each.step()
        expected = plain.opt.state[plain.model[-1].bias]["exp_avg"]
        assert_allclose(shown, expected, rtol=1e-12)
        shown *= 0.5
        expected *= 0.5
    assert_allclose(run.weights(), plain.weights(), rtol=0, atol=1e-12)


def through_json(state):
    text = json.dumps(state, default=lambda tensor: {"values": tensor.tolist()})
    return json.loads(
        text, object_hook=lambda d: tg.tensor(d["values"], np.float64) if "values" in d else d
    )


@pytest.mark.parametrize(
    ("name", "options"), [*OPTIMIZERS, *FOR_MATRICES, ("LBFGS", {"max_iter": 2, "lr": 0.3})]
)
def test_copies_continue_bit_for_bit(name, options):
    run, loaded = Run(name, **options), Run(name)
    for _ in range(3):
        run.step()
    loaded.step()
    saved = run.opt.state_dict()
    loaded.model.load_state_dict(run.model.state_dict())
    runs = [run, loaded, copy.deepcopy(run)]
    runs.append(copy.copy(run))
    runs[-1].model, runs[-1].opt = pickle.loads(pickle.dumps((run.model, run.opt)))
    run.step()  # must not reach what was saved
    loaded.opt.load_state_dict(through_json(saved))
    for other in runs[1:] + runs * 2:
        other.step()
    for other in runs[1:]:
        assert other.weights() == run.weights()
        assert (
            through_json(other.opt.state_dict())["param_groups"]
            == through_json(saved)["param_groups"]
        )


def test_a_failed_load_changes_nothing():
    run, other = Run("Adam"), Run("SGD")
    run.step()
    before = json.dumps(run.opt.state_dict(), default=tg.Tensor.tolist)
    misshapen = run.opt.state_dict()
    misshapen["state"][3]["exp_avg"], misshapen["param_groups"][0]["lr"] = tg.ones(9), 5
    for state, message in [
        (misshapen, r"shape \(9,\)"),
        (other.opt.state_dict(), "another optimiser"),
        (optim.Adam([tg.ones(1)]).state_dict(), "groups of"),
        (run.model.state_dict(), "has the keys"),
    ]:
        with pytest.raises(ValueError, match=message):
            run.opt.load_state_dict(state)
    assert json.dumps(run.opt.state_dict(), default=tg.Tensor.tolist) == before


def test_state_may_be_read_written_and_cleared():
    w = nn.Parameter([0.0])
    opt = optim.SGD([w], lr=1, momentum=0.5)
    w.grad = [1.0]
    for change, velocity in [
        (lambda: None, 1),
        (lambda: opt.state[w]["momentum_buffer"].fill_(4), 3),
        (lambda: opt.state[w].update(momentum_buffer=tg.tensor([8.0])), 5),
        (lambda: setattr(w, "data", w.data.double()), 3.5),
        (opt.state.clear, 1),
    ]:
        change()
        before = w.item()
        opt.step()
        assert opt.state[w]["momentum_buffer"].item() == before - w.item() == velocity


def test_a_step_reaches_views_and_spares_the_graph():
    w = nn.Parameter([3.0])
    view, outside = w.data, w.detach().numpy()
    loss = (w * w).sum()
    loss.backward()
    opt = optim.SGD([w], lr=0.5)
    opt.step()
    assert view.item() == outside[0] == 0
    opt.zero_grad(set_to_none=False)
    with pytest.warns(UserWarning, match="old weights"):
        loss.backward()
    assert w.grad.item() == 6


def test_groups():
    a, b = nn.Parameter([0.0]), nn.Parameter([0.0])
    opt = optim.SGD([{"params": [("a", a)]}], lr=np.float64(1))
    opt.add_param_group({"params": b, "lr": 3})
    a.grad = b.grad = [1.0]
    opt.step()
    assert (a.item(), b.item(), opt.param_groups[0]["param_names"]) == (-1, -3, ["a"])
    assert "group 1 (1 tensors): lr=3" in repr(opt)


def test_a_dead_neurons_state_does_not_stay_subnormal():
    w = nn.Parameter([0.0, 0.0])
    opt = optim.Adam([w])
    for step in range(1200):
        w.grad = [1.0, step == 0]
        opt.step()
    assert opt.state[w]["exp_avg"].tolist() == [pytest.approx(1), 0]


W = tg.ones(1, requires_grad=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: optim.SGD(W), r"\[tensor\]"),
        (lambda: optim.SGD(nn.Linear(1, 1)), r"model\.parameters\(\)"),
        (lambda: optim.SGD([]), "no parameters"),
        (lambda: optim.SGD({W}), "order"),
        (lambda: optim.SGD([W, W]), "more than once"),
        (lambda: optim.SGD([W * 2]), "leaf"),
        (lambda: optim.SGD([np.ones(1)]), "Tensors"),
        (lambda: optim.SGD([{"params": [W], "lr": -1}]), "lr >= 0"),
        (lambda: optim.SGD([W], nesterov=True), "momentum"),
        (lambda: optim.Adam([W], betas=(0.9, 1)), "betas"),
        (lambda: optim.Muon([W]), "only matrices"),
        (lambda: optim.Adafactor([W], d=0.5), "d >= 1"),
        (lambda: optim.LBFGS([W], line_search_fn="wolfe"), "strong_wolfe"),
        (lambda: optim.LBFGS([W], history_size=0), "history_size"),
        (lambda: optim.LBFGS([{"params": [W]}, {"params": []}]), "one group"),
        (lambda: optim.LBFGS([W]).step(), "closure"),
        (lambda: optim.LBFGS([W]).step(lambda: None), "return the loss"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({}, "needs an update"),
        ({"update": lambda self, param, grad, state, group: param - grad}, "in place"),
        ({"update": Normalised.update, "elementwise": True}, "initial_state"),
        (
            {
                "update": lambda self, param, grad, state, group: state.update(step=7),
                "initial_state": lambda self, group: {"step": 0},
            },
            "counts by itself",
        ),
    ],
)
def test_a_rule_whose_work_would_be_lost_is_refused(members, message):
    run = Run(type("Rule", (optim.Optimizer,), members), defaults={"lr": 1})
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=message):
        run.step()
