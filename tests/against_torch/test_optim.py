import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_mlp as tg
from tests.optim.cases import CYCLES, FOR_MATRICES, OPTIMIZERS, SCHEDULERS, trained
from tinygrad_mlp import nn

torch = pytest.importorskip("torch")
X, Y = np.random.default_rng(0).normal(size=(2, 40, 4))


@pytest.fixture(autouse=True)
def in_float64(monkeypatch):
    """NAdam keeps its product of momenta in the default dtype, and Muon works in bfloat16."""
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


class Run:
    """The same network, data and optimiser in either library."""

    def __init__(self, lib, name, settings):
        self.lib, self.x, self.y = lib, lib.tensor(X), lib.tensor(Y)
        self.model = lib.nn.Sequential(lib.nn.Linear(4, 6), lib.nn.Tanh(), lib.nn.Linear(6, 4))
        tg.manual_seed(0)
        weights = nn.MLP([4, 6, 4]).state_dict()
        self.model.double().load_state_dict({k: lib.tensor(v.numpy()) for k, v in weights.items()})
        self.opt = getattr(lib.optim, name)(trained(self.model, name), **settings)

    def closure(self):
        self.opt.zero_grad()
        loss = self.lib.nn.functional.mse_loss(self.model(self.x), self.y)
        loss.backward()
        return loss

    def step(self):
        return self.opt.step(self.closure)

    def weights(self):
        return self.lib.nn.utils.parameters_to_vector(self.model.parameters()).detach().numpy()


@pytest.mark.parametrize("mode", ["eager", "compiled"])
@pytest.mark.parametrize(("name", "settings"), OPTIMIZERS + FOR_MATRICES)
def test_thirty_steps(name, settings, mode):
    ours, theirs = Run(tg, name, settings), Run(torch, name, settings)
    step = tg.compile(ours.step, strict="pure") if mode == "compiled" else ours.step
    for _ in range(30):
        assert step().item() == pytest.approx(theirs.step().item(), rel=1e-10)
    assert_allclose(ours.weights(), theirs.weights(), rtol=0, atol=1e-10)
    saved = ours.opt.state_dict()["state"]
    for number, state in theirs.opt.state_dict()["state"].items():
        for key, value in state.items():
            assert_allclose(saved[number][key].numpy(), value.numpy(), rtol=0, atol=1e-10)


@pytest.mark.parametrize("mode", ["eager", "compiled"])
@pytest.mark.parametrize(
    "settings",
    [
        {"lr": 0.3, "max_iter": 1},
        {"lr": 0.2, "max_iter": 2, "max_eval": 5, "history_size": 3},
        {"max_iter": 1, "max_eval": 25, "line_search_fn": "strong_wolfe"},
        {"lr": 30, "max_iter": 1, "max_eval": 25, "line_search_fn": "strong_wolfe"},
        {"lr": 0.001, "max_iter": 1, "max_eval": 25, "line_search_fn": "strong_wolfe"},
        {"lr": 5, "max_iter": 2, "line_search_fn": "strong_wolfe"},
    ],
)
def test_thirty_steps_of_lbfgs(settings, mode):
    ours, theirs = Run(tg, "LBFGS", settings), Run(torch, "LBFGS", settings)
    closure = tg.compile(ours.closure, strict="pure") if mode == "compiled" else ours.closure
    for _ in range(30):
        assert ours.opt.step(closure).item() == pytest.approx(theirs.step().item(), rel=1e-8)
    assert_allclose(ours.weights(), theirs.weights(), rtol=0, atol=1e-7)
    counts = [run.opt.state_dict()["state"][0]["func_evals"] for run in (ours, theirs)]
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    ("name", "settings"), [*OPTIMIZERS, *FOR_MATRICES, ("LBFGS", {"max_iter": 2, "lr": 0.2})]
)
def test_a_run_begun_in_torch_continues_here(name, settings):
    ours, theirs = Run(tg, name, settings), Run(torch, name, settings)
    for _ in range(3):
        theirs.step()
    ours.model.load_state_dict(theirs.model.state_dict())
    ours.opt.load_state_dict(theirs.opt.state_dict())
    for _ in range(3):
        ours.step(), theirs.step()
    assert_allclose(ours.weights(), theirs.weights(), rtol=0, atol=1e-10)


def rates(lib, make, metrics):
    run = Run(lib, "SGD", {"lr": 0.1})
    scheduler = make(lib.optim.lr_scheduler, run.opt)
    found = [run.opt.param_groups[0]["lr"]]
    for metric in metrics:
        run.step()
        scheduler.step(*metric)
        found += scheduler.get_last_lr()
    return found


@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedules(name):
    ours, theirs = (rates(lib, SCHEDULERS[name], [()] * 20) for lib in (tg, torch))
    assert_allclose(ours, theirs, rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize("mode", ["eager", "compiled"])
@pytest.mark.parametrize("name", ["SGD", "RMSprop", "AdamW", "Adamax", "NAdam", "RAdam"])
@pytest.mark.parametrize("cycle", CYCLES)
def test_cycles_of_rate_and_momentum(cycle, name, mode):
    runs = Run(tg, name, {}), Run(torch, name, {})
    for run in runs:
        scheduler = CYCLES[cycle](run.lib.optim.lr_scheduler, run.opt)
        is_compiled = run.lib is tg and mode == "compiled"
        step = tg.compile(run.step, strict="pure") if is_compiled else run.step
        for _ in range(30):
            step()
            scheduler.step()
    assert_allclose(runs[0].weights(), runs[1].weights(), rtol=0, atol=1e-9)


@pytest.mark.parametrize("epochs", [0, 1, 5])
def test_the_schedule_of_weight_averaging(epochs):
    def found(lib):
        return rates(lib, lambda _, opt: lib.optim.swa_utils.SWALR(opt, 0.03, epochs), [()] * 8)

    assert_allclose(found(tg), found(torch), rtol=1e-12)


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("threshold_mode", ["rel", "abs"])
def test_plateau(mode, threshold_mode):
    def make(schedulers, opt):
        return schedulers.ReduceLROnPlateau(opt, mode, 0.5, 1, 0.1, threshold_mode, 2, 0.002)

    metrics = np.random.default_rng(1).uniform(1, 3, (40, 1))
    assert rates(tg, make, metrics) == rates(torch, make, metrics)


@pytest.mark.parametrize("order", [1, 2, "inf"])
def test_clipping(order):
    runs = [Run(lib, "SGD", {"lr": 1}) for lib in (tg, torch)]
    norms = []
    for run in runs:
        run.closure()
        norms.append(run.lib.nn.utils.clip_grad_norm_(run.model.parameters(), 0.1, order).item())
        run.opt.step()
    assert norms[0] == pytest.approx(norms[1], rel=1e-12)
    assert_allclose(runs[0].weights(), runs[1].weights(), rtol=0, atol=1e-12)
