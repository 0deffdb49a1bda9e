"""Forward and backward of ops and layers, beside PyTorch.

Run: python benchmarks/ops.py [NAME ...] [--elements N ...]. Everything is float32, on one thread.
"""

import argparse
import functools
import math
import os
import time

for variable in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ[variable] = "1"

import numpy as np  # noqa: E402
import torch  # noqa: E402

import tinygrad_mlp as tg  # noqa: E402

# Each expression runs in either library, as ``m`` and ``F``. See ``operands`` for its other names.
CASES = {
    "add": "a + b",
    "mul": "a * b",
    "div": "a / p",
    "broadcast": "a * row",
    "square": "a**2",
    "cube": "a**3",
    "power": "p**1.7",
    "pow": "p**a",
    "rsqrt": "p.rsqrt()",
    **{name: f"p.{name}()" for name in ("sqrt", "log", "log1p", "lgamma")},
    **{name: f"a.{name}()" for name in ("abs", "exp", "expm1", "sin", "atan", "sinh", "erf")},
    **{name: f"F.{name}(a)" for name in ("relu", "leaky_relu", "elu", "gelu", "silu", "mish")},
    **{name: f"F.{name}(a)" for name in ("tanh", "sigmoid", "softplus", "hardtanh", "hardswish")},
    "clamp": "a.clamp(-1, 1)",
    "maximum": "m.maximum(a, b)",
    "where": "m.where(a > 0, a, b)",
    "dropout": "F.dropout(a, 0.1)",
    **{name: f"a.{name}(1)" for name in ("sum", "mean", "amax", "var", "std", "logsumexp")},
    "max": "a.max(1).values",
    "norm": "a.norm(dim=1)",
    **{name: f"a.{name}(1)" for name in ("softmax", "log_softmax", "cumsum")},
    "sort": "a.sort(dim=1, stable=True).values",
    "topk": "a.topk(2).values",
    "matmul": "a @ b.T",
    "einsum": "m.einsum('ij,ij->i', a, b)",
    "reshape": "a.T.reshape(-1)",
    "cat": "m.cat([a, b], 1)",
    "slice": "a[:, 1:]",
    "pad": "F.pad(image, (1, 1, 1, 1))",
    "embedding": "F.embedding(rows, a)",
    "index_add": "a.index_add(0, rows, b)",
    "gather": "a.gather(1, picks)",
    "mask": "a[a > 0]",
    "layer_norm": "F.layer_norm(a, row.shape, row, row)",
    "rms_norm": "F.rms_norm(a, row.shape, row)",
    "batch_norm": "F.batch_norm(image, None, None, channel, channel, training=True)",
    "group_norm": "F.group_norm(image, 2, channel, channel)",
    "conv2d": "F.conv2d(image, kernel, channel, padding=1)",
    "conv_transpose2d": "F.conv_transpose2d(image, kernel, channel, stride=2)",
    "max_pool2d": "F.max_pool2d(image, 2)",
    "avg_pool2d": "F.avg_pool2d(image, 2)",
    "interpolate": "F.interpolate(image, scale_factor=2)",
    "attention": "F.scaled_dot_product_attention(image, image, image, is_causal=True)",
    "mse_loss": "F.mse_loss(a, b)",
    "cross_entropy": "F.cross_entropy(a, picks[:, 0])",
    "logit_loss": "F.binary_cross_entropy_with_logits(a, (b > 0).float())",
}
RANDOM = {"dropout"}


def operands(elements):
    """Matrices ``a``, ``b`` and the positive ``p``, and an ``image``, each of about that size."""
    rng, columns, side = np.random.default_rng(0), math.isqrt(elements), 20 if elements > 999 else 2
    shape, channels = (elements // columns, columns), 16 if elements > 9999 else 2
    shapes = dict(
        a=shape, b=shape, row=columns, channel=channels, kernel=(channels, channels, 3, 3)
    )
    shapes["image"] = (math.ceil(elements / channels / side**2), channels, side, side)
    arrays = {name: rng.standard_normal(size, np.float32) for name, size in shapes.items()}
    indices = dict(
        rows=rng.integers(shape[0], size=shape[0]), picks=rng.integers(columns, size=shape)
    )
    return arrays | indices | {"p": np.abs(arrays["b"]) + np.float32(0.1)}


def contender(m, expression, arrays):
    """A function that gives the expression's result and its gradients."""
    code = compile(expression, "case", "eval")
    used = {name: x for name, x in arrays.items() if name in code.co_names}
    tensors = {name: m.tensor(x, requires_grad=x.dtype.kind == "f") for name, x in used.items()}
    forward = functools.partial(eval, code, {"m": m, "F": m.nn.functional, **tensors})
    seed = m.tensor(np.random.default_rng(1).standard_normal(forward().shape, np.float32))

    def run():
        for x in tensors.values():
            x.grad = None
        out = forward()
        out.backward(seed)
        return [out, *[x.grad for x in tensors.values() if x.grad is not None]]

    return run


def microseconds(functions, repeats, rounds=9):
    """The least time of each function, over interleaved rounds."""
    times = [[] for _ in functions]
    for _ in range(rounds):
        for function, found in zip(functions, times, strict=True):
            start = time.process_time()
            for _ in range(repeats):
                function()
            found.append((time.process_time() - start) / repeats * 1e6)
    return [min(found) for found in times]


def measure(name, elements):
    runs = [contender(m, CASES[name], operands(elements)) for m in (tg, torch)]
    for ours, theirs in zip(*[run() for run in runs], strict=True):
        if name not in RANDOM:
            np.testing.assert_allclose(ours.detach(), theirs.detach(), 1e-2, 1e-2, err_msg=name)
    return microseconds(runs, 20 if elements < 1000 else 3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES), help="the cases to run")
    parser.add_argument("--elements", type=int, nargs="+", default=[10, 100_000])
    options = parser.parse_args()
    print("| Op |", *[f"{n:,}: ours, µs | torch, µs | Ours ÷ torch |" for n in options.elements])
    print("|---|" + "---|" * 3 * len(options.elements))
    for name in options.names:
        times = [measure(name, elements) for elements in options.elements]
        print(f"| {name} |", *[f"{a:.0f} | {b:.0f} | {a / b:.2f} |" for a, b in times], flush=True)


if __name__ == "__main__":
    main()
