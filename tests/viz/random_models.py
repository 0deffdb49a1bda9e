"""Random models with all that a picture may group: layers, loops, branches, calls and passes."""

import numpy as np
from hypothesis import strategies as st

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp import nn
from tinygrad_mlp.core.backward import ancestors

WIDTH = 3
SIMPLE = [
    "sin",
    "scale",
    "shared",
    "own",
    "data",
    "earlier",
    "call",
    "layer",
    "norm",
    "split",
    "slope",
]


def gate(x, w):
    z = x @ w
    return z.sigmoid() * x


class Piece(nn.Module):
    """Runs a plan, which is the name of a simple step or ``(kind, count, plans)``."""

    def __init__(self, plan):
        self.plan = plan
        if plan == "layer":
            self.layer = nn.Linear(WIDTH, WIDTH)
        elif not isinstance(plan, str):
            kind, count, plans = plan
            copies = 1 if kind in ("loop", "flat") else count
            self.rows = nn.ModuleList(nn.ModuleList(map(Piece, plans)) for _ in range(copies))

    def forward(self, x, seen, shared):
        if not isinstance(self.plan, str):
            return self.nested(x, seen, shared)
        if self.plan == "sin":
            x = x.sin()
        elif self.plan == "scale":
            x = (x * 0.5 + 1).tanh()
        elif self.plan == "shared":
            x = (x @ shared).tanh()
        elif self.plan == "own":
            x = x * tg.rand(WIDTH, requires_grad=True)
        elif self.plan == "data":
            x = x - tg.rand(2, WIDTH)
        elif self.plan == "earlier":
            x = (x + seen[-3:][0]) / 2
        elif self.plan == "call":
            x = gate(x, shared)
        elif self.plan == "layer":
            x = self.layer(x)
        elif self.plan == "norm":
            x = F.silu(x)
        elif self.plan == "split":
            a, b, c = x.chunk(3, 1)
            x = tg.cat([b, c * a, a], 1).tanh()
        else:
            x = tg.autograd.grad(x.cos().sum(), x, create_graph=True)[0]
        seen.append(x)
        return x

    def nested(self, x, seen, shared):
        kind, count, _ = self.plan
        results, start = [], x
        for row in list(self.rows) * (count if len(self.rows) == 1 else 1):
            x = start if kind == "branches" else x
            for piece in row:
                x = (piece.forward if kind == "flat" else piece)(x, seen, shared)
            results.append(x)
        return tg.stack(results).mean(0) if kind == "branches" else x

    def loss(self):
        x, shared = tg.randn(2, WIDTH, requires_grad=True), tg.randn(WIDTH, WIDTH).requires_grad_()
        return self(x, [x], shared).square().sum()

    def __repr__(self):
        return f"Piece({self.plan})"


def _steps(plan):
    return 1 if isinstance(plan, str) else plan[1] * sum(map(_steps, plan[2]))


def random_plan(rng, depth=3):
    if not depth or (depth < 3 and rng.random() < 0.6):
        return str(rng.choice(SIMPLE))
    kind = str(rng.choice(["loop", "flat", "stack", "branches"]))
    while True:
        plans = [random_plan(rng, depth - 1) for _ in range(rng.integers(1, 6))]
        if _steps(plan := (kind, int(rng.choice([1, 1, 2, 3, 4, 8])), plans)) <= 100:
            return plan


def random_model(seed):
    tg.manual_seed(seed)
    return Piece(random_plan(np.random.default_rng(seed)))


def models():
    return st.integers(0, 2**32 - 1).map(random_model)


def dependences(loss):
    """Each pair of a node that needs a gradient and a node that reads it."""
    nodes = ancestors([loss.grad_fn])
    return {(x, node) for node in nodes for x in node.parents if x and x.requires_grad}
