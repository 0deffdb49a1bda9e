"""The networks that are timed, with the weights and data that every contender starts from."""

import itertools
from dataclasses import dataclass

import numpy as np

LEARNING_RATE = 1e-3
VISCOSITY = 0.01 / np.pi
BATCHES = 8  # a step goes round these, so that no network learns its one batch by heart


@dataclass(frozen=True)
class Workload:
    name: str
    sizes: tuple
    batch: int
    activations: tuple = ("relu",)  # one for each hidden layer, repeated as needed
    loss: str = "cross_entropy"
    norm: str | None = None
    dropout: float = 0.0
    dtype: str = "float32"

    def __str__(self):
        return f"MLP, {self.norm or 'no'} norm, dropout {self.dropout}, {self.dtype}"

    def hidden(self):
        return list(itertools.islice(itertools.cycle(self.activations), len(self.sizes) - 2))

    def weights(self):
        """(weight, bias) for each layer. A weight has a row for each output."""
        rng = np.random.default_rng(0)
        return [
            (rng.normal(0, (1.5 / m) ** 0.5, (n, m)).astype(self.dtype), np.zeros(n, self.dtype))
            for m, n in itertools.pairwise(self.sizes)
        ]

    def data(self, batches=BATCHES):
        """Inputs and targets, with a first axis that counts batches."""
        rng = np.random.default_rng(1)
        x = rng.standard_normal((batches, self.batch, self.sizes[0]), self.dtype)
        if self.loss == "cross_entropy":
            return x, rng.integers(0, self.sizes[-1], (batches, self.batch))
        return x, rng.standard_normal((batches, self.batch, self.sizes[-1]), self.dtype)

    def steps_per_epoch(self):
        return min(2000, 60_000 // self.batch, 3_000_000_000 // self.flops() * 8)

    def flops(self):
        """The arithmetic in the matrix products of one step."""
        products = [m * n for m, n in itertools.pairwise(self.sizes)]
        passes = 4 if self.loss == "burgers" else 1  # u, its gradient, and the gradient of that
        return 2 * self.batch * (3 * passes * sum(products) - products[0])


STANDARD = [
    Workload("tiny", (2, 16, 16, 2), 32),
    Workload("tabular", (30, 64, 64, 2), 64),
    Workload("deep", (32,) * 17 + (10,), 64),
    Workload("mnist", (784, 128, 10), 64),
    Workload("mid", (784, 256, 128, 10), 128),
    Workload("wide", (784, 1024, 1024, 10), 256),
    Workload("regress", (4, 32, 16, 4), 10_000, ("tanh",), "mse"),
    Workload("pinn", (2, 20, 20, 20, 1), 256, ("tanh",), "burgers"),
]


@dataclass(frozen=True)
class Custom:
    """A network that is not an MLP. ``kind`` names its builder in ``networks.py``."""

    name: str
    kind: str
    sizes: tuple
    batch: int
    length: int = 0  # tokens, steps, edges, or the side of an image
    depth: int = 0
    heads: int = 0
    loss: str = "cross_entropy"
    dropout = 0.0

    def __str__(self):
        settings = {"length": self.length, "depth": self.depth, "heads": self.heads}
        return ", ".join([self.kind, *[f"{name} {n}" for name, n in settings.items() if n]])

    def edges(self):
        return np.random.default_rng(2).integers(0, self.batch, (2, self.length))

    def data(self, batches=BATCHES):
        """Inputs and targets, with a first axis that counts batches."""
        rng, rows, first = np.random.default_rng(1), (batches, self.batch), self.sizes[0]
        if ids := {"transformer": self.length, "recommender": 2}.get(self.kind):
            x = rng.integers(0, first, (*rows, ids))
        else:
            sequence, image = (self.length, first), (first, self.length, self.length)
            sample = {"conv": image, "lstm": sequence, "lstm_loop": sequence}.get(self.kind)
            x = rng.standard_normal((*rows, *(sample or [first])), np.float32)
        if self.loss == "cross_entropy":
            return x, rng.integers(0, self.sizes[-1], rows)
        return x, rng.standard_normal((*rows, self.sizes[-1]), np.float32)


CUSTOM = [
    Custom("conv", "conv", (1, 16, 32, 10), 64, 28),
    Custom("transformer", "transformer", (1000, 64, 256, 10), 16, 64, depth=2, heads=4),
    Custom("transformer_512", "transformer", (1000, 64, 256, 10), 16, 512, depth=2, heads=4),
    Custom("lstm", "lstm", (16, 64, 10), 32, 100),
    Custom("lstm_loop", "lstm_loop", (16, 64, 10), 32, 100),
    Custom("ode", "ode", (2, 32, 2), 16, 200, loss="mse"),
    Custom("recommender", "recommender", (10_000, 32, 64, 1), 512, loss="mse"),
    Custom("residual", "residual", (128, 256, 10), 256, depth=4),
    Custom("graph", "graph", (32, 7), 3000, 12_000, depth=2),
    Custom("field", "field", (2, 64, 64, 64, 3), 65_536, loss="mse"),
]


def random_workloads(seed, count=10):
    rng = np.random.default_rng(seed)

    def spread(low, high):  # half evenly, half evenly in the logarithm
        evenly = rng.random() < 0.5
        return round(rng.uniform(low, high) if evenly else low * (high / low) ** rng.random())

    def conv():
        channels = [spread(4, 48) for _ in range(rng.integers(1, 4))]
        return (spread(1, 3), *channels, spread(2, 20)), spread(4, 128), spread(8, 32)

    def transformer():
        heads, depth = spread(1, 6), spread(1, 3)
        sizes = spread(50, 5000), heads * spread(4, 24), spread(16, 256), spread(2, 20)
        return sizes, spread(2, 32), spread(8, 160), depth, heads

    def lstm():
        return (spread(2, 64), spread(8, 128), spread(2, 20)), spread(1, 64), spread(5, 120)

    def recommender():
        return (spread(100, 50_000), spread(4, 64), spread(8, 200), spread(2, 5)), spread(8, 1024)

    for number in range(count):
        depth, batch = int(rng.integers(1, 13)), spread(1, 512)
        norm = [None, "layer", "batch" if batch > 3 else "layer"][rng.integers(3)]
        yield Workload(
            f"random {number}",
            tuple(spread(3, 500) for _ in range(depth + 1)),
            batch,
            tuple(rng.choice(["relu", "tanh", "sigmoid", "gelu", "silu"], depth).tolist()),
            str(rng.choice(["cross_entropy", "mse"])),
            norm,
            float(rng.choice([0, 0.1])),
            str(rng.choice(["float32", "float64"])),
        )
    for draw in (conv, transformer, lstm, recommender) * 2:
        yield Custom(f"random {draw.__name__}", draw.__name__, *draw())
