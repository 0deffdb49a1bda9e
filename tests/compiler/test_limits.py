"""Long compilations show their progress, and a function with too many ops is replayed."""

import numpy as np
import pytest

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp.compiler.frontend import recording
from tinygrad_mlp.support import progress


def test_a_compilation_shows_its_stages_only_once_it_is_long(monkeypatch, capsys):
    def wave(x):
        return (x * 0.12345).sin().sum()

    tg.compile(wave)(tg.ones(3))
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    compiled = tg.compile(wave, strict="pure")
    compiled(tg.ones(1237))
    shown = capsys.readouterr()
    for stage in "tracing", "simplifying", "planning", "writing kernels":
        assert f"Compiling wave: {stage}" in shown.err
    compiled(tg.ones(1237))
    assert shown.out == capsys.readouterr().err == ""


def test_replay_shows_progress_too_but_a_quiet_fit_does_not(monkeypatch, capsys):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    model, x = tg.nn.Linear(3, 1), tg.ones(8, 3)
    optimizer = tg.optim.SGD(model.parameters(), lr=0.1)
    tg.fit(model, x, x[:, :1], loss=F.mse_loss, optimizer=optimizer, compile=True, progress=False)
    assert capsys.readouterr().err == ""
    impure = tg.compile(lambda x: print(end="") or x.exp().sum())
    for _ in range(3):
        impure(x)
    assert "Compiling: planning" in capsys.readouterr().err


def long_loop():
    weight = tg.full((4,), 0.9, requires_grad=True)
    calls = tg.zeros(())

    def step(x):
        calls.add_(1)
        for _ in range(30):
            x = (x * weight).tanh()
        x.sum().backward()
        return x.detach()

    return step, weight, calls


def test_a_function_with_too_many_ops_is_replayed_with_advice(monkeypatch):
    monkeypatch.setattr(recording, "MAX_OPS", 50)
    (plain, expected, _), (step, weight, calls) = long_loop(), long_loop()
    step = tg.compile(step)
    with pytest.warns(tg.CompileWarning, match=r"more than 50 ops.*tg.scan") as warned:
        for x in tg.randn(20, 4):
            np.testing.assert_allclose(step(x), plain(x), rtol=1e-4)
    np.testing.assert_allclose(weight.grad, expected.grad, rtol=1e-4)
    assert (len(warned), calls.item(), step.report().way) == (1, 20, "replayed")
    assert "more than 50 ops" in step.report().impurity


def test_a_strict_function_stops_at_the_limit_and_changes_nothing(monkeypatch):
    monkeypatch.setattr(recording, "MAX_OPS", 50)
    calls = tg.zeros(())

    def endless(x):
        calls.add_(1)
        for _ in range(10**9):
            x = x.tanh()

    with pytest.raises(tg.CompileError, match=r"more than 50 ops.*tg.scan"):
        tg.compile(endless, strict="pure")(tg.ones(2))
    assert calls.item() == 0
