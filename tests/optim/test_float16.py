"""Optimisers on float16 parameters work in float32, and round only the new weights."""

import functools

import numpy as np
import pytest

import tinygrad_mlp as tg
from tinygrad_mlp import optim


class EachAdam(optim.Adam):
    elementwise = False


OPTIMISERS = {
    "Adam": optim.Adam,
    "Adam, one by one": EachAdam,
    "AMSGrad": functools.partial(optim.Adam, amsgrad=True),
    "AdamW": optim.AdamW,
    "RMSprop": optim.RMSprop,
    "centered RMSprop": functools.partial(optim.RMSprop, centered=True, momentum=0.5),
    "Adagrad": optim.Adagrad,
    "SGD": functools.partial(optim.SGD, momentum=0.9),
}
GRADIENT = np.float16([0, 1e-3, -1e-6, 300, -6e4])


def stepper(make, dtype, start=0.0):
    weight = tg.tensor(np.zeros(len(GRADIENT)) + start, dtype, requires_grad=True)
    optimiser, slope = make([weight], lr=0.01), tg.tensor(GRADIENT, dtype)

    def step():
        optimiser.zero_grad()
        (weight * slope).sum().backward()
        optimiser.step()

    return weight, optimiser, step


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", OPTIMISERS)
def test_each_step_is_the_rounded_step_of_float64(name, compiled):
    weight, _, step = stepper(OPTIMISERS[name], tg.half)
    exact, _, exact_step = stepper(OPTIMISERS[name], tg.float64)
    step = tg.compile(step, strict="pure") if compiled else step
    for _ in range(6):
        exact.data = weight.detach().double()
        step()
        exact_step()
        assert weight.dtype == tg.half
        np.testing.assert_allclose(weight.tolist(), exact.tolist(), rtol=2**-11 * 1.01, atol=3e-8)


@pytest.mark.parametrize("name", OPTIMISERS)
def test_a_saved_state_resumes_exactly(name, tmp_path):
    weight, optimiser, step = stepper(OPTIMISERS[name], tg.half)
    for _ in range(3):
        step()
    tg.save(optimiser.state_dict(), tmp_path / "state.safetensors")
    other, resumed, other_step = stepper(OPTIMISERS[name], tg.half, weight.tolist())
    resumed.load_state_dict(tg.load(tmp_path / "state.safetensors"))
    for _ in range(3):
        step()
        other_step()
    assert other.tolist() == weight.tolist()


@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_lbfgs_where_the_squared_gradient_overflows(search):
    weight = tg.zeros(2, dtype=tg.half, requires_grad=True)
    optimiser = optim.LBFGS([weight], line_search_fn=search)

    def closure():
        optimiser.zero_grad()
        loss = (tg.tensor([200.0, 90.0]) * (weight.float() - tg.tensor([2.0, -3.0])) ** 2).sum()
        loss.backward()
        return loss

    optimiser.step(closure)
    assert weight.tolist() == pytest.approx([2, -3], abs=0.01)
