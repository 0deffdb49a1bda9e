"""Exact values, tails, kinks and refusals."""

import math

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp import nn

INF, TAIL = math.inf, math.exp(-40)
logit_bce = F.binary_cross_entropy_with_logits


@pytest.mark.parametrize(
    ("function", "x", "value", "gradient"),
    [
        (lambda x: logit_bce(x, [1]), [40], TAIL, [-TAIL]),
        (lambda x: logit_bce(x, [0]), [-40], TAIL, [TAIL]),
        (lambda x: logit_bce(x, [0]), [0], math.log(2), [0.5]),
        (lambda x: logit_bce(x, [0]), [1000], 1000, [1]),
        (lambda x: logit_bce(x, [1, 0]), [INF, -INF], 0, [0, 0]),
        (lambda x: logit_bce(x, [1, 1], [0, 2]), [[0], [0]], math.log(2), [[0], [-0.5]]),
        (lambda x: F.binary_cross_entropy(x, [0]), [1e-20], 1e-20, [1]),
        (lambda x: F.binary_cross_entropy(x, [0, 1]), [0, 1], 0, [0.5, -0.5]),
        (lambda x: F.binary_cross_entropy(x, [1, 0]), [0, 1], 100, [-5e11, 5e11]),
        (lambda x: F.cross_entropy(x, [1]), [[1000, 0]], 1000, [[1, -1]]),
        (lambda x: F.cross_entropy(x, 0), [40, 0], TAIL, [-TAIL, TAIL]),
        (lambda x: F.cross_entropy(x, [[1, 0]]), [[0, -INF]], 0, [[0, 0]]),
        (
            lambda x: F.cross_entropy(x, [-100, 1]),
            [[-INF, 0], [9, 9]],
            math.log(2),
            [[0, 0], [0.5, -0.5]],
        ),
        (lambda x: F.nll_loss(x, [1]), [[-INF, -2]], 2, [[0, -1]]),
        (lambda x: F.kl_div(x, [[0, 1]], reduction="batchmean"), [[-INF, -2]], 2, [[0, -1]]),
        (lambda x: F.mse_loss(x, [1, 2, 5]), [[1], [2], [2]], 3, [[0], [0], [-2]]),
        (lambda x: F.mse_loss(x, [[1], [2], [5]]), [1, 2, 2], 3, [0, 0, -2]),
        (lambda x: F.l1_loss(x, [1, 1]), [1, 3], 1, [0, 0.5]),
        (lambda x: F.huber_loss(x, [0] * 3, "sum", 2), [1, 2, -5], 10.5, [1, 2, -2]),
        (lambda x: F.smooth_l1_loss(x, [0, 0], beta=2), [1, -5], 2.125, [0.25, -0.5]),
        (lambda x: F.cross_entropy(x, [[0.1, 0.9]]), [[0, 0]], math.log(2), [[0.4, -0.4]]),
        (lambda x: F.adaptive_avg_pool2d(x, (1, 2)), [[[1, 3, 7]]], 7, [[[0.5, 1, 0.5]]]),
        (F.elu, [1000, 0], 1000, [1, 1]),
        (F.leaky_relu, [0, -100], -1, [0.01, 0.01]),
        (F.softplus, [-40], TAIL, [TAIL]),
        (F.logsigmoid, [40], -TAIL, [TAIL]),
        (F.gelu, [-10], -7.619853024160527e-23, [-7.618400096464814e-22]),
        (F.gelu, [1], 0.8413447460685429, [1.0833154705876864]),
        *[(f, [-INF, 1e200], 1e200, [0, 1]) for f in (F.silu, F.gelu, F.mish)],
        (lambda x: F.gelu(x, "tanh"), [-1e200, 1e200], 1e200, [0, 1]),
        (lambda x: F.max_pool2d(x, 2), [[[1, 3], [3, 3]]], 3, [[[0, 1], [0, 0]]]),
        (lambda x: F.avg_pool1d(x, 2, ceil_mode=True), [[1, 3, 5]], 7, [[0.5, 0.5, 1]]),
        (lambda x: F.embedding([0, 1, 1], x, 0), [[1], [2]], 5, [[0], [2]]),
        (lambda x: F.cosine_similarity(x, [[0, 2]]), [[3, 4]], 0.8, [[-0.096, 0.072]]),
        (lambda x: F.normalize(x, eps=0.5), [[0, 0]], 0, [[2, 2]]),
    ],
)
def test_exact_values_and_gradients(function, x, value, gradient):
    x = tg.tensor(x, np.float64, requires_grad=True)
    out = function(x).sum()
    out.backward()
    assert_allclose(out.item(), value, rtol=1e-12)
    assert_allclose(x.grad.numpy(), gradient, rtol=1e-12)


@pytest.mark.parametrize(
    ("loss", "curvature"), [(F.mse_loss, 2), (F.huber_loss, 1), (logit_bce, 0.25)]
)
def test_curvature_where_the_parts_have_kinks(loss, curvature):
    assert tg.grad(tg.grad(lambda x: loss(x, 0)))(0.0).item() == curvature


def test_a_nan_shows():
    x = [[math.nan, 0.5]]
    results = [F.binary_cross_entropy(x, [[0, 1]]), logit_bce(x, [[0, 1]]), F.max_pool1d(x, 2)]
    results += [f(x).sum() for f in (F.elu, F.silu, F.gelu, F.softplus, F.leaky_relu)]
    assert all(math.isnan(result.item()) for result in results)


def test_labels_as_people_hold_them():
    logits = np.array([[1.0, 2.0], [0.5, -1.0], [0.0, 3.0]])
    labels = np.array([1, 0, 0])
    expected = np.mean(np.log(np.exp(logits).sum(1)) - logits[range(3), labels])
    forms = [labels.astype(dtype) for dtype in (np.uint8, bool, float)]
    for form in [*forms, pd.Series(labels), pd.DataFrame(labels), F.one_hot(labels)]:
        assert F.cross_entropy(logits, form).item() == pytest.approx(expected)
    assert F.mse_loss(tg.ones(3), labels.astype(float)).dtype == np.float32
    assert F.one_hot([2, 0], 4).tolist() == [[0, 0, 1, 0], [1, 0, 0, 0]]


def test_cross_entropy_options_against_the_formula():
    rng = np.random.default_rng(0)
    logits, weight = rng.normal(size=(4, 3, 2)), np.array([1.0, 2.0, 0.5])
    labels = np.array([[0, 1], [2, 2], [1, 7], [0, 7]])
    logs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    total = share = 0
    for (row, place), label in np.ndenumerate(labels):
        if label != 7:
            total -= (weight * (0.7 * np.eye(3)[label] + 0.1)) @ logs[row, :, place]
            share += weight[label]
    loss = F.cross_entropy(logits, labels, weight, ignore_index=7, label_smoothing=0.3)
    assert loss.item() == pytest.approx(total / share, rel=1e-12)


def test_convolution_against_loops():
    rng = np.random.default_rng(0)
    x, w, b = rng.normal(size=(2, 4, 6, 5)), rng.normal(size=(6, 2, 2, 3)), rng.normal(size=6)
    out = F.conv2d(x, w, b, stride=(2, 1), padding=1, dilation=(1, 2), groups=2)
    assert out.shape == (2, 6, 4, 3)
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    for (n, o, i, j), found in np.ndenumerate(out.numpy()):
        window = padded[n, o // 3 * 2 : o // 3 * 2 + 2, 2 * i : 2 * i + 2, j : j + 5 : 2]
        assert found == pytest.approx((window * w[o]).sum() + b[o])
    assert_allclose(F.conv2d(x[1], w, groups=2).numpy(), F.conv2d(x, w, groups=2)[1].numpy())


def test_normalisation_against_the_formulas():
    x = np.random.default_rng(0).normal(3, 2, (6, 4))
    norm = nn.BatchNorm1d(4, dtype=np.float64)
    assert_allclose(norm(x).tolist(), (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5))
    mean, variance = 0.1 * x.mean(0), 0.9 + 0.1 * x.var(0, ddof=1)
    assert_allclose(norm.eval()(x).tolist(), (x - mean) / np.sqrt(variance + 1e-5))
    assert norm.num_batches_tracked.item() == 1
    norm.reset_parameters()
    assert (norm.running_var.tolist(), norm.num_batches_tracked.item()) == ([1] * 4, 0)
    centred = x - x.mean(1, keepdims=True)
    assert_allclose(F.layer_norm(x, 4, eps=0).numpy(), centred / x.std(1, keepdims=True))
    assert_allclose(F.rms_norm(x, [4]).numpy(), x / np.sqrt((x * x).mean(1, keepdims=True)))


def test_dropout():
    out = F.dropout(tg.ones(20_000), 0.75).numpy()
    assert set(out.tolist()) == {0, 4} and out.mean() == pytest.approx(1, abs=0.05)
    x = tg.ones(3)
    assert nn.Dropout().eval()(x) is x
    assert nn.Dropout(1, inplace=True)(x) is x and x.tolist() == [0, 0, 0]


def test_attention():
    zeros, value = np.zeros((2, 4)), np.array([[2.0], [4.0]])

    def attend(**options):
        return F.scaled_dot_product_attention(zeros, zeros, value, **options).ravel().tolist()

    assert attend(is_causal=True) == [2, 3]
    assert attend(attn_mask=[[False, False], [False, True]]) == [0, 4]
    assert attend(attn_mask=[0, math.log(3)]) == pytest.approx([3.5, 3.5])


def test_pretrained_embedding():
    layer = nn.Embedding.from_pretrained([[1, 2], [3, 4]])
    assert layer([1]).tolist() == [[3, 4]] and not layer.weight.requires_grad


ROWS, IMAGE = np.zeros((2, 3)), np.zeros((1, 3, 4, 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.cross_entropy(ROWS, [0, -1]), "label -1"),
        (lambda: F.nll_loss(ROWS, [0, 3]), "label 3"),
        (lambda: F.one_hot([-2]), "label -2"),
        (lambda: F.one_hot([]), "num_classes"),
        (lambda: F.cross_entropy(ROWS, [0, 0.5]), "whole numbers"),
        (lambda: F.cross_entropy(ROWS, [0, 1, 2]), r"labels of shape \(2,\)"),
        (lambda: F.cross_entropy(ROWS[:, :1], [[0], [1]]), "one class"),
        (lambda: F.cross_entropy(ROWS, ROWS, ignore_index=1), "class labels"),
        (lambda: F.cross_entropy(ROWS, [0, 1], [1, 2]), "each of 3 classes"),
        (lambda: F.cross_entropy(1.0, 0), "one number"),
        (lambda: F.mse_loss(ROWS, [1, 2, 3]), r"\(2, 3\) and a target of shape \(3,\)"),
        (lambda: F.mse_loss(ROWS, ROWS, reduction="men"), "Did you mean 'mean'"),
        (lambda: F.binary_cross_entropy([1.01], [1]), "with_logits"),
        (lambda: F.binary_cross_entropy([0.5], [-1]), "from 0 to 1"),
        (lambda: logit_bce(ROWS, ROWS, pos_weight=[1, 2]), "pos_weight"),
        (lambda: F.huber_loss(ROWS, ROWS, delta=0), "delta"),
        (lambda: F.smooth_l1_loss(ROWS, ROWS, beta=-1), "beta"),
        (lambda: nn.Linear(4, 1)(ROWS), r"in_features=4.*\(2, 3\).*in_features=3"),
        (lambda: nn.Linear(2, 1)(ROWS), r"x\.T"),
        (lambda: nn.Linear(1, 1)([1, 2]), "column"),
        (lambda: nn.Linear(48, 1)(IMAGE), "Flatten"),
        (lambda: nn.Linear(2.5, 1), "whole numbers"),
        (lambda: F.linear(ROWS, ROWS, [1]), "bias"),
        (lambda: nn.Embedding(3, 2)([-1]), "index -1"),
        (lambda: nn.Embedding(3, 2, 3), "padding_idx"),
        (lambda: F.embedding([0], [1.0]), "rows, size"),
        (lambda: nn.BatchNorm1d(4)(ROWS), r"BatchNorm1d\(4\)"),
        (lambda: nn.BatchNorm1d(3)(ROWS[:1]), r"eval\(\)"),
        (lambda: F.batch_norm(ROWS, None, None), "running_mean"),
        (lambda: nn.LayerNorm(2)(ROWS), r"must be \(2,\)"),
        (lambda: nn.PReLU(2)(ROWS), "num_parameters"),
        (lambda: nn.ReLU(ROWS), r"ReLU\(\)\(x\)"),
        (lambda: nn.L1Loss(reduction="batchmean"), "reduction"),
        (lambda: nn.GroupNorm(2, 3)(ROWS), "3 channels into 2"),
        (lambda: F.softmax(IMAGE), "dim=-1"),
        (lambda: nn.Conv2d(1, 1, 3)(IMAGE), "3 channels"),
        (lambda: nn.Conv2d(3, 1, 5)(IMAGE), "smaller kernel"),
        (lambda: nn.Conv2d(3, 1, 1)(ROWS), "height, width"),
        (lambda: nn.Conv2d(3, 2, 1, groups=2), "divide"),
        (lambda: nn.Conv2d(3, 2, 3, 2, "same"), "stride"),
        (lambda: nn.Conv2d(3, 2, (1, 2, 3)), "kernel_size"),
        (lambda: F.max_pool2d(IMAGE, 2, padding=2), "half"),
        (lambda: F.scaled_dot_product_attention(ROWS, ROWS, ROWS, [1, 0]), "boolean"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises((ValueError, IndexError, TypeError), match=message):
        call()


@pytest.mark.parametrize(
    ("loss", "x", "good", "bad", "message"),
    [
        (F.cross_entropy, ROWS, [0, 1], [0, -1], "label -1"),
        (F.cross_entropy, ROWS, [0.0, 1.0], [0, 0.5], "whole numbers"),
        (F.binary_cross_entropy, np.full(2, 0.5), [0, 1], [0, 2], "from 0 to 1"),
    ],
)
def test_compiled_losses_refuse_too(loss, x, good, bad, message):
    compiled = tg.compile(loss, strict="pure")
    for _ in range(3):
        compiled(x, np.array(good))
    with pytest.raises((ValueError, IndexError), match=message):
        compiled(x, np.array(bad))


def test_a_compiled_loss_ignores_labels_that_its_trace_never_saw():
    compiled = tg.compile(F.cross_entropy, strict="pure")
    logits = np.array([[0.0, 0.0], [5.0, 1.0]])
    for _ in range(3):
        compiled(logits, np.array([0, 1]))
    assert compiled(logits, np.array([0, -100])).item() == pytest.approx(math.log(2))


@pytest.mark.parametrize(
    ("mode", "widths", "expected"),
    [
        ("reflect", (3, -3), [3, 2, 1, 0, 1]),
        ("reflect", (-4, 2), [4, 3, 2]),
        ("reflect", (3, -6), [3, 2]),
        ("replicate", (-6, 3), [4, 4]),
        ("circular", (2, -1), [2, 3, 0, 1, 2, 3]),
        ("constant", (1, -2), [0, 0, 1, 2]),
    ],
)
def test_a_pad_that_adds_on_one_side_and_cuts_on_the_other(mode, widths, expected):
    assert F.pad(tg.arange(5.0), widths, mode).tolist() == expected


def test_a_loss_on_logits_maps_over_a_view():
    logits = tg.zeros(2, requires_grad=True)
    losses = tg.vmap(logit_bce)(logits.reshape(2, 1), tg.ones(2, 1))
    assert losses.tolist() == pytest.approx([math.log(2)] * 2)
