"""Matrix products of every layout, and those of a convolution, which copies no windows."""

import pytest

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tests.compiler.test_blocks import agree, executable_of
from tinygrad_mlp.compiler.schedule import products


def works_of(compiled):
    return [task.work for task in executable_of(compiled).tasks]


@pytest.mark.parametrize(
    "columns", [64, 65, *[pytest.param(n, marks=pytest.mark.slow) for n in (1, 67, 70, 77, 95)]]
)
def test_several_panels_at_a_time(target, monkeypatch, columns):
    monkeypatch.setattr(products, "CACHE_BYTES", 2**15)
    compiled = agree(lambda a, b: (a @ b).tanh(), (199, 32), (32, columns))
    assert columns == 1 or any(getattr(work, "panels", 1) > 1 for work in works_of(compiled))


SLOW = pytest.mark.slow
CONVOLUTIONS = [
    ((2, 3, 7, 6), (16, 3, 3, 3), dict(padding=1)),
    pytest.param((1, 2, 9, 8), (17, 2, 2, 5), dict(stride=2), marks=SLOW),
    pytest.param((3, 4, 8, 9), (32, 2, 3, 2), dict(dilation=2, groups=2), marks=SLOW),
    pytest.param((2, 3, 11), (9, 3, 4), dict(padding=2), marks=SLOW),
    pytest.param((2, 1, 5, 4, 5), (2, 1, 2, 3, 2), {}, marks=SLOW),
]


@pytest.mark.parametrize(("image", "weight", "settings"), CONVOLUTIONS)
def test_convolutions(target, image, weight, settings):
    convolve = getattr(F, f"conv{len(image) - 2}d")
    agree(lambda x, w: convolve(x, w, **settings), image, weight)


def test_a_convolution_copies_no_windows():
    @tg.compile(strict="pure")
    def weight_gradient(x, w):
        return tg.grad(lambda w: F.conv2d(x, w).square().sum())(w)

    x = tg.randn(1, 16, 40, 40)
    weight_gradient(x, tg.randn(16, 16, 5, 5))
    assert executable_of(weight_gradient).nbytes < 6 * x.nbytes  # the windows are 20 times that


SLICES = {
    "overlapping": lambda x: x[1:] * x[:-1] * x[:-1].flip(0),
    "interleaved": lambda x: x[:, ::2] * x[:, 1::2],
    "as many elements, but twice over": lambda x: x[:, ::2] * x[:, 4::-2],
    "with gaps": lambda x: x[:, ::3] * x[:, 1::3] * x[::-1, ::3],
}


@pytest.mark.parametrize("name", SLICES)
def test_gradients_of_slices_add_up(name):
    agree(SLICES[name], (5, 6))


@pytest.mark.parametrize("outputs", [120, 123])
def test_a_large_weight_and_few_rows(outputs):
    compiled = agree(lambda x, w: F.linear(x, w).tanh(), (3, 90), (outputs, 90))
    assert (4, 3, 90) in [work.shape for work in works_of(compiled)]  # the gradient of x, in pieces
