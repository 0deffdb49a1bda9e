"""Chains of row-wise ops run a block of rows at a time, and give what eager mode gives."""

import numpy as np
import pytest

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tests.compiler.programs import fenced
from tinygrad_mlp import nn
from tinygrad_mlp.compiler.schedule import blocks


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 16)


def executable_of(compiled):
    return compiled._on_arguments.latest.executable


def loops_of(compiled):
    return [kernel.shape for kernel in compiled.report().kernels if "loop" in kernel.ops]


def with_gradients(function):
    def both(*inputs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        out = function(*leaves)
        return [out.detach(), *tg.autograd.grad(out.sin().sum(), leaves)]

    return both


def agree(function, *shapes):
    """Compare the values and gradients with eager mode's, and return the compiled function."""
    rng, function = np.random.default_rng(0), with_gradients(function)
    compiled = tg.compile(function, strict="pure")
    for _ in range(2):  # nothing may be left over from the run before
        inputs = [fenced(rng.normal(size=shape)) for shape in shapes]
        results = []
        for way in (compiled, function):
            tg.manual_seed(0)
            results.append(way(*inputs))
        for got, expected in zip(*results, strict=True):
            np.testing.assert_allclose(got, expected, 1e-10, 1e-10)
    assert executable_of(compiled).canaries_intact()
    return compiled


def two_layers(x, w, v):
    return (x @ w).tanh() @ v


EVEN = [160, 162, 165]
UNEVEN = [161, 178, 163, 164, 173, 166, 167]  # from one to seven rows are left over


@pytest.mark.parametrize(
    "rows",
    [
        0,
        1,
        160,
        161,
        *[pytest.param(n, marks=pytest.mark.slow) for n in [7, *EVEN[1:], *UNEVEN[1:]]],
    ],
)
def test_every_remainder(target, small_blocks, monkeypatch, rows):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 400)
    loops = loops_of(agree(two_layers, (rows, 2), (2, 3), (3, 2)))
    assert len(loops) == (0 if rows < 160 else 1 if rows in EVEN else 2)


@pytest.mark.parametrize("rows", [8, 11, 17, 23])
def test_blocks_of_one_row(small_blocks, rows):
    assert loops_of(agree(two_layers, (rows, 20, 2), (2, 3), (3, 2)))[0][0] >= 8


def normalised_convolutions(x, w):
    for stride in (1, 2):
        x = F.batch_norm(F.conv2d(x, w, stride=stride, padding=1), None, None, training=True).tanh()
    return x


CHAINS = {
    "statistics of the batch": (
        lambda x, w: F.batch_norm((x @ w).tanh() @ w, None, None, training=True).tanh() @ w,
        [(203, 3), (3, 3)],
    ),
    "extremes": (lambda x, w: ((x @ w).tanh() @ w).amax(0) + (x @ w).amin(0), [(203, 3), (3, 3)]),
    "dropout": (lambda x, w: F.dropout(x @ w, 0.3) @ w, [(203, 3), (3, 3)]),
    "dropout by columns": (lambda x, w: w @ F.dropout(w @ x, 0.3), [(3, 203), (3, 3)]),
    "gathered rows": (
        lambda x, w: (x[tg.arange(203) % 5 - 2] @ w).tanh() @ w,
        [(5, 3), (3, 3)],
    ),
    "reversed and joined": (
        lambda x, w: tg.cat([(x @ w)[:, ::-2], (x @ w)[:, 1:2].tanh()], 1) @ w,
        [(203, 3), (3, 3)],
    ),
    "shifted rows": (lambda x, w: two_layers((x @ w)[1:] * (x @ w)[:-1], w, w), [(204, 3), (3, 3)]),
    "a NumPy call between": (
        lambda x, w: (((x @ w).tanh() @ w).cumsum(0) @ w).tanh() @ w,
        [(203, 3), (3, 3)],
    ),
    "convolution": (
        lambda x, w: F.max_pool2d(F.conv2d(x, w, padding=1).relu(), 2),
        [(11, 2, 6, 5), (3, 2, 3, 3)],
    ),
    "normalised convolutions": (normalised_convolutions, [(11, 2, 6, 5), (2, 2, 3, 3)]),
    "attention": (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, dropout_p=0.2, is_causal=True),
        [(2, 67, 2)] * 3,
    ),
}


@pytest.mark.parametrize("name", CHAINS)
def test_chains(small_blocks, name):
    function, shapes = CHAINS[name]
    assert loops_of(agree(function, *shapes))


def training(rows):
    tg.manual_seed(0)
    model = nn.MLP([4, 32, 32, 3], activation="tanh")
    optimizer = tg.optim.Adam(model.parameters())

    @tg.compile(strict="pure")
    def step(x, y):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    return model, step, tg.randn(rows, 4), tg.randint(0, 3, (rows,))


def test_any_number_of_threads_gives_the_same_bits():
    weights = []
    for threads in (1, 3):
        tg.set_num_threads(threads)
        model, step, x, y = training(8200)
        step(x, y), step(x, y)
        assert loops_of(step)
        weights.append([p.tolist() for p in model.parameters()])
    assert weights[0] == weights[1]


def test_a_bad_label_in_a_late_block_changes_nothing():
    model, step, x, y = training(8200)
    step(x, y)
    before = [p.tolist() for p in model.parameters()]
    y[-20] = 3
    with pytest.raises(IndexError, match="label"):
        step(x, y)
    assert [p.tolist() for p in model.parameters()] == before


@pytest.mark.parametrize("is_causal", [False, True])
def test_the_memory_of_attention_grows_with_the_length(monkeypatch, is_causal):
    def attention(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal)

    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1024)
    tg.set_num_threads(1)
    short, long = (executable_of(agree(attention, *[(n, 2)] * 3)).nbytes for n in (160, 640))
    assert long < 5 * short
    assert long < 640 * 640 * 8 / 4


def test_windows_are_not_stored_from_one_stage_to_the_next():
    tg.set_num_threads(1)
    image = 64, 16, 16, 16
    compiled = agree(normalised_convolutions, image, (16, 16, 3, 3))
    assert executable_of(compiled).nbytes < 9 * 8 * np.prod(image)


def residual_of_a_pde(x, w, v):
    (slopes,) = tg.autograd.grad(((x @ w).tanh() @ v).tanh().sum(), x, create_graph=True)
    return slopes


@pytest.mark.parametrize("rows", [600, pytest.param(601, marks=pytest.mark.slow)])
def test_threads_take_rows_through_a_chain_of_small_kernels(rows):
    assert loops_of(agree(residual_of_a_pde, (rows, 2), (2, 12), (12, 12)))[0][0] < 8


def test_trying_without_the_workers_changes_no_bit():
    tg.set_num_threads(2)
    w, x = tg.randn(64, 64), tg.randn(64, 64)
    layer = tg.compile(lambda x: (x @ w).tanh().sum(0), strict="pure")
    assert len({layer(x).numpy().tobytes() for _ in range(200)}) == 1
    assert executable_of(layer).threads == 2
