"""From one neuron to backpropagation, with the graph at each step.

Open the SVG files in order. The last picture is also an HTML page, in which the arrow keys step
through the backward pass.
"""

from pathlib import Path

from common import run

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp import nn, optim


def main(quick=False, out=Path("out")):
    def show(name, subject, **options):
        picture = tg.draw(subject, **options)
        print(f"\n{picture.save(out / f'{name}.svg')}\n{picture}")
        return picture

    # 1. A neuron weighs its inputs, adds a bias, and squashes the sum.
    x = tg.tensor([2.0, -1.0], name="x")
    w = tg.tensor([0.5, 0.3], requires_grad=True, name="w")
    b = tg.tensor(0.1, requires_grad=True, name="b")

    def neuron():
        return ((w * x).sum() + b).named("z").tanh().named("y")

    y = neuron()
    show("1_neuron", y)

    # 2. A loss says how far the output is from its target, here 1.
    loss = ((y - 1) ** 2).named("loss")
    show("2_loss", loss)

    # 3. Backpropagation sends the loss's gradient back along the same edges. Each op multiplies
    # what arrives by its own slope. That is the chain rule, so we can also do it by hand.
    loss.backward()
    show("3_backward", loss, backward=True)
    by_hand = (2 * (y - 1) * (1 - y**2) * x).tolist()
    gradient = w.grad.tolist()
    print(f"The gradient of w is {gradient}, and by hand {by_hand}")

    # 4. A small step against the gradient lowers the loss.
    with tg.no_grad():
        w -= 0.1 * w.grad
        b -= 0.1 * b.grad
    lower = ((neuron() - 1) ** 2).named("loss")
    show("4_step", lower)

    # 5. One neuron cannot learn XOR, but a layer of them can, by the same steps.
    tg.manual_seed(0)
    inputs = tg.tensor([[0.0, 0.0], [0.0, 1.0], [1.0, 0.0], [1.0, 1.0]], name="inputs")
    targets = tg.tensor([[0.0], [1.0], [1.0], [0.0]], name="targets")
    model = nn.MLP([2, 4, 1], activation="tanh")
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(150 if quick else 500):
        optimizer.zero_grad()
        error = F.mse_loss(model(inputs), targets).named("loss")
        error.backward()
        optimizer.step()
    show("5_network", model)
    print(show("6_network_graph", error).save(out / "6_network_graph.html"))

    return {
        "gradient": gradient,
        "by_hand": by_hand,
        "losses": [loss.item(), lower.item()],
        "xor": model(inputs).reshape(-1).round().tolist(),
    }


if __name__ == "__main__":
    run(main)
