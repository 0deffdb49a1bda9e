"""Draw every picture in docs/images/ afresh.

    python docs/make_gallery.py [FOLDER]

The explorer's screenshot needs Playwright, and Chromium on the PATH.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp import nn, optim, viz


def one_neuron():
    w = tg.tensor([1.0, -2.0], requires_grad=True, name="w")
    x = tg.tensor([3.0, 1.0], name="x")
    loss = (w * x).sum().tanh().named("loss")
    loss.backward()
    return loss


def classify(model):
    x, labels = tg.randn(32, 4).named("x"), tg.randint(0, 3, (32,)).named("labels")
    loss = F.cross_entropy(model(x), labels).named("loss")
    loss.backward()
    return loss


def neuron():
    return tg.draw(one_neuron())


def backward():
    a = tg.tensor(2.0, requires_grad=True, name="a")
    b = tg.tensor(-3.0, requires_grad=True, name="b")
    y = (a * b + a**2).named("y")
    y.backward()
    return tg.draw(y, backward=True)


def mlp():
    return tg.draw(classify(nn.MLP([4, 16, 16, 3])))


def deep():
    return tg.draw(classify(nn.MLP([4, *[16] * 49, 3], "sigmoid")), color=True)


def rnn():
    W = (0.2 * tg.randn(16, 16)).requires_grad_().named("W")
    U = (0.2 * tg.randn(4, 16)).requires_grad_().named("U")
    h = tg.zeros(8, 16).named("h0")
    for t in range(1, 101):
        h = (h @ W + tg.randn(8, 4).named(f"x{t}") @ U).tanh().named(f"h{t}")
    loss = h.mean().named("loss")
    loss.backward()
    return tg.draw(loss, color=True)


def second_derivative():
    x = tg.tensor(0.5, requires_grad=True, name="x")
    y = (x * x).sin().named("y")
    (slope,) = tg.autograd.grad(y, x, create_graph=True)
    (bend,) = tg.autograd.grad(slope, x, create_graph=True)
    return tg.draw([y, slope.named("dy/dx"), bend.named("d²y/dx²")])


def gradcheck():
    @tg.primitive
    def cube(x):
        return x**3

    cube.defvjp(lambda g, out, x: g * 2 * x**2)  # it should be 3
    w = tg.tensor([0.5, -0.2], requires_grad=True, name="w")
    return tg.draw(tg.gradcheck(lambda w: cube(2 * w).tanh().sum(), (w,), raise_exception=False))


def nan():
    p = tg.tensor([0.8, -0.1], requires_grad=True, name="p")
    entropy = -(p * p.log()).sum()
    entropy.backward()
    return tg.draw(entropy.named("entropy"))


def network():
    return tg.draw(nn.MLP([4, 32, 6, 3]))


def kernels():
    w = tg.zeros(4, 1, requires_grad=True)
    optimizer = optim.SGD([w], lr=0.1)

    @tg.compile
    def step(x, y):
        optimizer.zero_grad()
        loss = F.mse_loss((x @ w).tanh(), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    for _ in range(3):
        step(tg.randn(32, 4), tg.randn(32, 1))
    return tg.draw(step)


PICTURES = neuron, backward, mlp, deep, rnn, second_derivative, gradcheck, nan, network, kernels


def plots(path):
    rng = np.random.default_rng(0)
    y, radius = rng.integers(3, size=600), rng.uniform(0.1, 1, 600)
    angle = 4 * radius + 2 * np.pi * y / 3 + rng.normal(scale=0.25, size=600)
    X = radius[:, None] * np.c_[np.cos(angle), np.sin(angle)]
    model = nn.MLP([2, 16, 16, 16, 3], "tanh")
    history = tg.fit(
        model,
        X[:400],
        y[:400],
        loss=F.cross_entropy,
        optimizer=optim.Adam(model.parameters(), lr=5e-3),
        epochs=40,
        validation=(X[400:], y[400:]),
        metrics=["accuracy"],
        progress=False,
    )
    model.zero_grad()
    F.cross_entropy(model(X), y).backward()
    figure = Figure(figsize=(14, 4), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    history.plot(left)
    viz.plot_gradient_flow(model, middle)
    viz.plot_decision_boundary(model, X, y, right)
    figure.savefig(path, dpi=100)


def explorer(path):
    from playwright.sync_api import sync_playwright

    flags = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page(viewport={"width": 1100, "height": 600}, device_scale_factor=1.5)
        page.goto(neuron().save(Path(folder, "neuron.html")).as_uri())
        for _ in range(3):
            page.keyboard.press("ArrowRight")
        page.screenshot(path=path)


def main(folder, screenshot=True):
    for picture in PICTURES:
        tg.manual_seed(0)
        picture().save(folder / f"{picture.__name__}.png")
    tg.manual_seed(0)
    plots(folder / "plots.png")
    if screenshot:
        explorer(folder / "explorer.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "images")
