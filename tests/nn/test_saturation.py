"""Sigmoids and softmaxes whose results have rounded to 0 or 1, and the losses on them."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp import nn

SIZES = [0, 1, 8.5, 12, 15.5, 16.7, 17.4, 20, 27.5, 30, 40, 60, 87, 95, 100, 110, 800]
LOGITS = np.array([*SIZES, *[-z for z in SIZES]])
bce = F.binary_cross_entropy


def by_backward(loss, z):
    z = tg.tensor(z, requires_grad=True)
    loss(z).backward()
    return z.grad


def compiled(loss, z):
    step = tg.compile(tg.grad(loss), strict="pure")
    for _ in range(3):  # it is traced on logits that do not saturate
        step(tg.zeros_like(tg.tensor(z)))
    return step(tg.tensor(z))


def compiled_forward(loss, z):
    forward = tg.compile(loss, strict="pure")
    for _ in range(3):
        by_backward(forward, 0 * z)
    return by_backward(forward, z)


WAYS = {
    "backward": by_backward,
    "grad": lambda loss, z: tg.grad(loss)(z),
    "vmap of grad": lambda loss, z: tg.vmap(tg.grad(loss))(np.stack([0 * z, z]))[1],
    "grad of vmap": lambda loss, z: by_backward(
        lambda zs: tg.vmap(loss)(zs).sum(), np.stack([0 * z, z])
    )[1],
    "checkpoint": lambda loss, z: by_backward(tg.checkpoint(loss), z),
    "compiled": compiled,
    "compiled forward": compiled_forward,
}
COMPILED = tg.compile(nn.Sequential(nn.Sigmoid()))
COMPILED_PAIR = tg.compile(lambda z: (z * 1, z.sigmoid()))
ROUTES = {
    "direct": tg.sigmoid,
    "module": nn.Sigmoid(),
    "in place": lambda z: z.clone().sigmoid_(),
    "squeeze": lambda z: z[:, None].sigmoid().squeeze(1),
    "column": lambda z: tg.stack([z, -z], 1).sigmoid()[:, 0],
    "views": lambda z: z.view(2, -1).T.sigmoid().T.contiguous().flatten(),
    "diagonal": lambda z: z.sigmoid().expand(len(z), -1).diagonal(),
    "picked": lambda z: z.flip(0).sigmoid()[tg.arange(len(z) - 1, -1, -1)],
    "joined": lambda z: tg.cat([z[:5].sigmoid(), z[5:].sigmoid()]),
    "mapped": tg.vmap(tg.sigmoid),
    "among others": lambda z: tg.cat([z.sigmoid(), z.cos()])[: len(z)],
    "compiled": tg.compile(lambda z: z.sigmoid()),
    "compiled, then a view": lambda z: COMPILED(z[:, None])[:, 0],
    "one of two compiled": lambda z: COMPILED_PAIR(z)[1],
    "checkpointed": tg.checkpoint(tg.sigmoid),
    "one of two checkpointed": lambda z: tg.checkpoint(lambda z: (z.cos(), z.sigmoid()), z)[1],
    "checkpoint of compiled": lambda z: tg.checkpoint(lambda z: COMPILED(z * 1), z),
    "float": lambda z: z.sigmoid().float(),
    "double": lambda z: z.sigmoid().double(),
    "half and back": lambda z: z.sigmoid().half().float(),
}


def assert_exact(found, z, y, factor=1):
    wanted = factor * (expit(z.astype(float)) - y)
    assert_allclose(found, wanted, rtol=0, atol=4 * np.max(factor) * np.finfo(z.dtype).eps)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_bce_gives_the_logits_their_exact_gradient(way, dtype):
    z = np.tile(LOGITS, 3).astype(dtype)
    y = np.repeat([0, 1, 0.25], len(LOGITS))
    target = tg.tensor(y)
    assert_exact(WAYS[way](lambda z: bce(z.sigmoid(), target, reduction="sum"), z), z, y)


@pytest.mark.parametrize("way", ["backward", "vmap of grad", "compiled"])
@pytest.mark.parametrize("route", ROUTES)
def test_bce_finds_the_logits_behind_views_and_casts(route, way):
    z = LOGITS.astype("float64" if route == "float" else "float32")
    y, probabilities = np.roll(z > 0, 3) ^ (np.abs(z) > 10), ROUTES[route]
    target = tg.tensor(y)
    found = WAYS[way](lambda z: bce(probabilities(z), target, reduction="sum"), z)
    assert_allclose(found, expit(z) - y, rtol=0, atol=2e-3 if "half" in route else 5e-7)


AROUND_THE_LOSS = {
    "compiled": lambda loss: tg.compile(loss, strict="pure"),
    "checkpointed": tg.checkpoint,
    "mapped": tg.vmap,
    "mapped twice": lambda loss: lambda *xs: tg.vmap(tg.vmap(loss))(*[x.view(2, -1) for x in xs]),
    "compiled and mapped": lambda loss: tg.compile(tg.vmap(loss), strict="pure"),
    "checkpoint of compiled": lambda loss: tg.checkpoint(tg.compile(loss)),
}


@pytest.mark.parametrize("around", AROUND_THE_LOSS)
@pytest.mark.parametrize(
    ("dtype", "route"),
    [
        ("float16", "direct"),
        ("float32", "views"),
        ("float32", "compiled"),
        ("float32", "double"),
        ("float64", "direct"),
        ("float64", "float"),
    ],
)
def test_bce_finds_a_sigmoid_outside_its_transform(around, dtype, route):
    z, y = np.tile(LOGITS, 3).astype(dtype), np.repeat([0, 1, 0.25], len(LOGITS))
    inner = AROUND_THE_LOSS[around](lambda p, y: bce(p[None], y[None], reduction="sum"))
    for logits in 0 * z, 0 * z, z:
        found = by_backward(lambda z: inner(ROUTES[route](z), tg.tensor(y)).sum(), logits)
    assert_allclose(found, expit(z.astype(float)) - y, 0, 4e-3 if dtype == "float16" else 5e-7)


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("loss", [bce, lambda p, y: 2 * bce(p, y) - bce(p, y)])
def test_weighted_rows_move_a_saturated_model(loss, compile):
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Sigmoid())
    nn.init.constant_(model[0].weight, 30)
    job = {"optimizer": tg.optim.SGD(model.parameters(), 1), "compile": compile, "progress": False}
    tg.fit(model, np.ones((4, 1)), [0, 0, 1, 1], loss=loss, sample_weight=[3, 3, 1, 1], **job)
    assert model[0].weight.item() == pytest.approx(29.25)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_bce_with_weights_and_reductions(reduction):
    z, y = LOGITS.astype("float32"), LOGITS < 0
    weight = np.linspace(1, 1000, len(z))
    loss = nn.BCELoss(tg.tensor(weight), reduction=reduction)
    found = by_backward(lambda z: loss(z[:, None].sigmoid(), y).sum(), z)
    assert_exact(found, z, y, weight / (len(z) if reduction == "mean" else 1))


@pytest.mark.parametrize("y", [0, 1, 0.25])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_bce_has_the_curvature_of_the_loss_on_logits(dtype, y):
    target = np.full(len(LOGITS), y)
    found = tg.hessian(lambda z: bce(z.sigmoid(), target, reduction="sum"))(LOGITS.astype(dtype))
    wanted = np.diag(expit(LOGITS) * expit(-LOGITS))
    assert_allclose(found, wanted, rtol=0, atol=8 * np.finfo(dtype).eps)


@pytest.mark.parametrize("y", [0.0, 1.0])
@pytest.mark.parametrize("z", [2, 15.5, 16.7, 20, 30, 40, -40, 100, -110])
def test_bce_of_a_sigmoid_passes_gradcheck(z, y):
    logits = tg.tensor([z, 0.5], requires_grad=True)
    assert tg.gradcheck(lambda z: bce(z.sigmoid(), [y, y]), logits).verdict == "ok"


def test_the_value_of_bce_does_not_depend_on_the_grad_mode():
    z = tg.tensor(LOGITS, tg.float32, requires_grad=True)
    for y in (LOGITS > 0, LOGITS < 0):
        recorded = bce(z.sigmoid(), y, reduction="none")
        with tg.no_grad():
            assert bce(z.sigmoid(), y, reduction="none").tolist() == recorded.tolist()
    assert recorded[SIZES.index(20)].item() == 100


def test_the_probabilities_keep_a_gradient_of_their_own():
    z, seen = tg.tensor([0.0, 20.0], requires_grad=True), []
    p = z.sigmoid()
    p.retain_grad()
    p.register_hook(seen.append)
    loss = bce(p, [0, 0], reduction="sum")
    assert tg.autograd.grad(loss, p, retain_graph=True)[0].tolist() == pytest.approx([2, 1e12])
    loss.backward()
    assert p.grad.tolist() == seen[1].tolist() == pytest.approx([2, 1e12])
    assert z.grad.tolist() == [0.5, 1]
    assert "sigmoid" in str(tg.viz.draw(loss).text())


def test_a_compiled_bce_refuses_what_is_no_probability():
    loss = tg.compile(lambda p: bce(p, [0.0]), strict="pure")
    for _ in range(3):
        loss(tg.tensor([0.5]))
    with pytest.raises(ValueError, match="from 0 to 1"):
        loss(tg.tensor([1.5]))


def test_a_hook_on_the_probabilities_changes_the_gradient():
    z = tg.tensor([0.0, 3.0, 20.0], requires_grad=True)
    p = z.sigmoid()
    p.register_hook(lambda g: g * tg.tensor([-2.0, 0.0, 1.0]))
    bce(p, [0, 0, 0], reduction="sum").backward()
    assert z.grad.tolist() == [-1, 0, 1]


def test_probabilities_that_were_written_to_are_taken_as_they_are():
    def recorded(p):
        p[1:] = 0.5

    def unrecorded(p):
        p.data[1:] = tg.tensor([0.5, 0.0])

    def through_numpy(p):
        p.detach().numpy()[1:] = [0.5, 0]

    for write, last in (recorded, math.log(2)), (unrecorded, 0), (through_numpy, 0):
        z = tg.tensor([0.0, 20.0, 20.0], requires_grad=True)
        p = z.sigmoid()
        write(p)
        losses = bce(p, [0, 0, 0], reduction="none")
        losses.sum().backward()
        assert losses.tolist() == pytest.approx([math.log(2), math.log(2), last])
        assert z.grad.tolist() == [0.5, 0, 0]


def test_logits_that_were_written_to_afterwards_count_as_they_were():
    z = tg.tensor([20.0], requires_grad=True)
    hidden = z * 1
    p = hidden.sigmoid()
    hidden.zero_()
    bce(p, [0]).backward()
    assert z.grad.item() == 1


def test_a_compiled_loss_does_not_keep_logits_from_outside():
    loss = tg.compile(lambda p, y: bce(p, y), strict="pure")
    for logit in (20.0, 20.0, 20.0, 1.0, -2.0):
        z = tg.tensor([logit], tg.float64, requires_grad=True)
        loss(z.sigmoid(), tg.zeros(1)).backward()
        assert z.grad.item() == pytest.approx(expit(logit))


def test_bce_of_plain_float16_probabilities_is_finite():
    p = tg.tensor([0, 1, 0, 1], tg.half, requires_grad=True)
    losses = bce(p, [1, 0, 0, 1], reduction="none")
    losses.sum().backward()
    assert losses.tolist() == [100, 100, 0, 0]
    assert p.grad.isfinite().all() and p.grad.sign().tolist() == [-1, 1, 1, -1]


PROBABILITIES = {
    "sigmoid": lambda z: z[0].sigmoid(),
    "softmax": lambda z: z.softmax(0)[0],
    "tanh": lambda z: (z[0] / 2).tanh(),
    "bce of softmax": None,
}


@pytest.mark.parametrize("way", ["backward", "compiled"])
@pytest.mark.parametrize("name", PROBABILITIES)
def test_a_hand_written_log_of_the_complement_has_a_bounded_gradient(name, way):
    probability = PROBABILITIES[name]

    def loss(z):
        if probability is None:
            return bce(z.softmax(0)[0], tg.zeros(()))
        return -(1 - probability(z) + 1e-12).log()

    for logit in (17, 18, 20, 25, 40, 110):
        assert WAYS[way](loss, np.float32([logit, 0])).abs().max() <= 1
    assert WAYS[way](loss, np.float32([5, 0]))[0].item() == pytest.approx(expit(5), rel=1e-4)


@pytest.mark.parametrize("way", WAYS)
def test_an_infinite_loss_on_a_softmax_shows_in_the_gradient(way):
    for loss in (lambda z: -z.softmax(0).log()[1], lambda z: -(1 - z.softmax(0)[0]).log()):
        assert not np.isfinite(WAYS[way](loss, np.float32([110, 0]))).all()
    found = WAYS[way](lambda z: -z.softmax(0).log()[1], np.float32([40, 0]))
    assert found.tolist() == pytest.approx([1, -1])


@pytest.mark.parametrize("way", ["backward", "compiled"])
@pytest.mark.parametrize(
    "penalty",
    [tg.sqrt, lambda p: tg.xlogy(p, p), lambda p: tg.where(p > 0, p * p.log(), 0)],
    ids=["sqrt", "xlogy", "where"],
)
def test_masked_logits_leave_a_finite_loss_a_finite_gradient(penalty, way):
    scores = np.random.default_rng(0).normal(size=(4, 3))
    allowed = tg.ones(4, 3).tril(-1).bool()  # nothing at all in the first row
    found = WAYS[way](
        lambda z: penalty(z.masked_fill(~allowed, -math.inf).softmax(1)).sum(), scores
    )
    wanted = np.zeros((4, 3))
    for row in (1, 2, 3):
        wanted[row, :row] = tg.grad(lambda z: penalty(z.softmax(0)).sum())(scores[row, :row])
    assert_allclose(found.numpy(), wanted, atol=1e-14)
