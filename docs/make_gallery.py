"""Draw every picture in docs/images/ afresh.

    python docs/make_gallery.py [FOLDER]

The explorer's screenshots need Selenium, and Chromium and its driver on the PATH.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from gallery_models import MODELS
from matplotlib.figure import Figure
from PIL import Image

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp import nn, optim, viz


def classify(model):
    x, labels = tg.randn(32, 4), tg.randint(0, 3, (32,))
    loss = F.cross_entropy(model(x), labels)
    loss.backward()
    return loss


def one_layer():
    X, y = tg.tensor([[1.0, 2.0], [0.5, -1.0]]), tg.tensor([[1.0], [0.0]])
    W, b = tg.tensor([[0.5, -0.3]], requires_grad=True), tg.zeros(1, requires_grad=True)
    Z = F.linear(X, W, b)
    A = Z.sigmoid()
    L = ((A - y) ** 2).mean()
    L.backward()
    return L


class Residual(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.linear, self.activation = nn.Linear(4, 4), activation

    def forward(self, x):
        h = self.activation(self.linear(x))
        return x + h


def faulty_blocks():
    return classify(nn.Sequential(*(Residual(tg.log if i == 3 else tg.tanh) for i in range(12))))


def neuron():
    w = tg.tensor([1.0, -2.0], requires_grad=True)
    x = tg.tensor([3.0, 1.0])
    loss = (w * x).sum().tanh()
    loss.backward()
    return tg.draw(loss)


def backward():
    a, b = tg.tensor(2.0, requires_grad=True), tg.tensor(-3.0, requires_grad=True)
    y = a * b + a**2
    y.backward()
    return tg.draw(y, backward=True)


def mlp():
    return tg.draw(classify(nn.MLP([4, 16, 16, 3])))


def deep():
    return tg.draw(classify(nn.MLP([4, *[16] * 49, 3], "sigmoid")), color=True)


def rnn():
    W, U = (0.2 * tg.randn(16, 16)).requires_grad_(), (0.2 * tg.randn(4, 16)).requires_grad_()
    x, h = tg.randn(100, 8, 4), tg.zeros(8, 16)
    for t in range(100):
        h = (h @ W + x[t] @ U).tanh()
    loss = h.mean()
    loss.backward()
    return tg.draw(loss, color=True)


def second_derivative():
    x = tg.tensor(0.5, requires_grad=True)
    y = (x * x).sin()
    (slope,) = tg.autograd.grad(y, x, create_graph=True)
    (bend,) = tg.autograd.grad(slope, x, create_graph=True)
    return tg.draw([y, slope, bend])


def gradcheck():
    @tg.primitive
    def cube(x):
        return x**3

    cube.defvjp(lambda g, out, x: g * 2 * x**2)  # it should be 3
    w = tg.tensor([0.5, -0.2], requires_grad=True, name="w")

    def f(w):
        return cube(2 * w).tanh().sum()

    return tg.draw(tg.gradcheck(f, (w,), raise_exception=False))


def nan():
    p = tg.tensor([0.8, -0.1], requires_grad=True)
    entropy = -(p * p.log()).sum()
    entropy.backward()
    return tg.draw(entropy)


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


def screenshots(folder):
    """The explorer on each real model, on a NaN, and in the middle of a backward pass."""
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from selenium.webdriver import Keys

    from tests.viz.browsers import launch, visit

    pages = {f"{model.__name__}_page": (model, "") for model in MODELS}
    pages |= {"explorer": (one_layer, 5 * Keys.RIGHT), "nan_page": (faulty_blocks, "")}
    with tempfile.TemporaryDirectory() as scratch, launch("chromium") as browser:
        for name, (model, keys) in pages.items():
            tg.manual_seed(0)
            visit(browser, tg.draw(model()).save(Path(scratch, f"{name}.html")))
            browser.find_element("tag name", "body").send_keys(keys)
            browser.save_screenshot(folder / f"{name}.png")


def main(folder, with_browser=True):
    for picture in PICTURES:
        tg.manual_seed(0)
        picture().save(folder / f"{picture.__name__}.png")
    for model in MODELS:
        tg.manual_seed(0)
        tg.draw(model()).save(folder / f"{model.__name__}.png")
    tg.manual_seed(0)
    plots(folder / "plots.png")
    if with_browser:
        screenshots(folder)
    for path in folder.glob("*.png"):  # a palette takes a third of the space
        if (image := Image.open(path)).mode != "P":
            image.convert("RGB").quantize().save(path, optimize=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "images")
