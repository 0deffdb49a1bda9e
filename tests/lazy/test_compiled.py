"""``tg.compile`` and ``fit`` on steps that are not pure."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tests.lazy.loops import Halved
from tests.lazy.test_effects import ByHand, Job
from tinygrad_mlp import nn, optim

pytestmark = pytest.mark.filterwarnings("error::tinygrad_mlp.compiler.CompileWarning")


def counting(job):
    job.steps = getattr(job, "steps", 0) + 1
    (job.loss() / job.steps).backward()
    job.optimizer.step()


def carrying(job):
    job.h = (job.model(job.x) + getattr(job, "h", tg.zeros(6, 3)).detach()).tanh()
    job.optimizer.zero_grad()
    job.h.square().mean().backward()
    job.optimizer.step()


def asserting(job):
    loss = job.loss()
    assert loss.item() < 100
    loss.backward()
    job.optimizer.step()


def noisy(job):
    job.x = tg.tensor(job.rng.normal(size=(6, 4)), requires_grad=True).float()
    job.step()


def hooked(job):
    loss = job.loss()
    job.logits.register_hook(lambda g: job.log.append(g.shape) or g * 2)
    (loss + Halved.apply(job.logits).mean()).backward()
    job.optimizer.step()


def searching(job):
    def closure():
        loss = job.loss() + job.logits.square().mean()
        loss.backward()
        return loss

    job.optimizer.step(closure)


STEPS = {f.__name__: (f, optim.Adam) for f in (counting, carrying, asserting, noisy, hooked)}
STEPS["own optimiser"] = (lambda job: job.log.append(job.step().item()), ByHand)
STEPS["closure"] = (searching, lambda params, lr: optim.LBFGS(params, 0.1, max_iter=2))


@pytest.mark.parametrize("name", STEPS)
def test_any_python_runs_every_time_and_its_arithmetic_natively(name):
    def trained(prepare):
        job = Job(STEPS[name][1])
        job.log, job.rng = [], np.random.default_rng(0)
        step = prepare(lambda: STEPS[name][0](job))
        for _ in range(8):
            step()
        return job, step

    (expected, _), (job, step) = trained(lambda f: f), trained(tg.compile(strict=True))
    assert_allclose(job.weights(), expected.weights(), rtol=1e-3, atol=1e-5)
    assert len(job.log) == len(expected.log)
    report = step.report()
    assert (report.way, report.fallback) == ("replayed", None)
    assert {kernel.kind for kernel in report.kernels} == {"native"}


def test_the_report_says_where_it_pauses_and_what_would_make_it_pure():
    job = Job()
    step = tg.compile(lambda: asserting(job))
    for _ in range(4):
        step()
    (pause,) = step.report().pauses
    assert pause.endswith("assert loss.item() < 100")
    assert ".item()" in step.report().impurity
    assert repr(step.report()).startswith("Replayed: ")
    assert "Replayed" in tg.draw(step).source


def test_a_compiled_function_within_a_replayed_one_joins_its_stretch():
    job, log = Job(), []
    job.model = tg.compile(job.model)
    step = tg.compile(lambda: log.append(job.step()))
    for _ in range(5):
        step()
    assert step.report().pauses == []
    assert_allclose([loss.item() for loss in log], Job().run(5), rtol=1e-4)


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


class Checking(nn.Linear):
    def forward(self, x):
        y = super().forward(x).tanh()
        return y if y.abs().max() < 2 else y / 2


class Printing(nn.Linear):
    def forward(self, x):
        print(end="")
        return super().forward(x)


@pytest.mark.parametrize("batch_size", [pytest.param(16, marks=pytest.mark.slow), 50])
@pytest.mark.parametrize("first", [Counting, Checking, Printing])
def test_fit_replays_and_resumes_bit_for_bit(first, batch_size, tmp_path):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(50, 5)).astype("f"), rng.integers(0, 3, 50)

    def fitted(epochs, compile=True, **options):
        tg.manual_seed(0)
        model = nn.Sequential(first(5, 20), nn.BatchNorm1d(20), nn.Dropout(0.1), nn.Linear(20, 3))
        options |= dict(epochs=epochs, batch_size=batch_size, compile=compile, progress=False)
        tg.fit(
            model,
            x,
            y,
            loss=F.cross_entropy,
            optimizer=optim.SGD(model.parameters(), 0.1),
            **options,
        )
        return np.concatenate([np.ravel(p.tolist()) for p in model.state_dict().values()])

    whole = fitted(5)
    assert_allclose(whole, fitted(5, compile=False), rtol=1e-3, atol=1e-4)
    assert (whole != fitted(5, compile=False)).any()
    for epochs in 1, 3, 5:
        resumed = fitted(epochs, checkpoint=tmp_path / "run.safetensors")
    assert (resumed == whole).all()


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.Identity])
def test_an_activation_in_place_does_not_pause(norm):
    model = nn.Sequential(nn.Conv2d(1, 2, 3), norm(2), nn.ReLU(inplace=True), nn.Dropout(0.1))
    optimizer, x, log = optim.SGD(model.parameters()), tg.randn(2, 1, 5, 5), []

    @tg.compile
    def step():
        optimizer.zero_grad()
        loss = model(x).sum()
        loss.backward()
        optimizer.step()
        log.append(loss.item())

    for _ in range(4):
        step()
    assert (step.report().way, step.report().pauses) == ("replayed", [])
