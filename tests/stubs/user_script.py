"""A user's script, for ``mypy --strict``. It also runs."""

from typing import Any, assert_type

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp import Tensor, nn


class Net(nn.Module):
    def __init__(self) -> None:
        self.hidden, self.last = nn.Linear(2, 8), nn.Linear(8, 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.last(self.hidden(x).tanh())


X = tg.randn(16, 2, dtype=tg.float32)
y = (X[:, 0] * X[:, 1] > 0).long()
model = Net()
optimizer = tg.optim.SGD(model.parameters(), lr=0.1)


@tg.compile
def step(x: Tensor, labels: Tensor) -> Tensor:
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), labels)
    loss.backward()
    optimizer.step()
    return loss.detach()


@tg.no_grad()
def accuracy() -> float:
    return (model(X).argmax(axis=1) == y).float().mean().item()


assert_type(step(X, y), Tensor)
assert_type(accuracy(), float)
assert_type(X.max(1).indices, Tensor)
assert_type(X.size(0), int)
assert_type(tg.sum(2 * X, axis=0, keepdims=True, out=tg.zeros(1, 2)), Tensor)
assert_type(tg.linalg.norm(X, axis=1).softmax(axis=0), Tensor)
step.report()

w = tg.ones(2, requires_grad=True)
(X @ w).square().sum().backward()
with tg.no_grad():
    w -= 0.1 * w.grad
    w.grad.zero_()
    w.data.clamp_(min=0)

history = tg.fit(model, X, y, loss=F.cross_entropy, epochs=1, progress=False)
assert history.epochs == 1
assert tg.gradcheck(model, (X[:2],)).verdict == "ok"
assert tg.draw(model(X).sum()).svg()
assert tg.autograd.gradcheck(tg.sin, (w,)).verdict == "ok"
assert_type(tg.value_and_grad(Tensor.sum)(X), tuple[Any, Any])
assert tg.vmap(tg.grad(tg.sum))(X).shape == X.shape
