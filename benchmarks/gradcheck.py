"""Gradient checkers compared: misses, false alarms and time, on the same cases.

python benchmarks/gradcheck.py [--graphs 1000] [--only ours torch ...] [--part cases|speed]

Each checker runs with its default tolerances, in reverse mode, to first order.
"""

import argparse
import statistics
import sys
import time
import warnings
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace

# The cases are those of the tests.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np

import tinygrad_mlp as tg
from tests.check.cases import NAMES, STYLES, check, correct, planted
from tinygrad_mlp import nn


def library(module, **others):
    return SimpleNamespace(**{name: getattr(module, name) for name in NAMES}, **others)


def torch_checker(fast):
    import torch

    def custom(forward, rules):
        class Custom(torch.autograd.Function):
            @staticmethod
            def forward(ctx, *xs):
                ctx.arrays = [x.detach().numpy().copy() for x in xs]
                ctx.out = forward(*ctx.arrays)
                return torch.tensor(ctx.out)

            @staticmethod
            def backward(ctx, g):
                parts = [rule(g.numpy(), ctx.out, *ctx.arrays) for rule in rules]
                return tuple(torch.tensor(part.copy()) for part in parts)

        return Custom.apply

    lib = library(
        torch,
        relu=torch.relu,
        sigmoid=torch.sigmoid,
        softmax=lambda x: x.softmax(-1),
        rowmax=lambda x: x.amax(-1, keepdim=True),
        custom=custom,
    )

    def passes(case):
        torch.manual_seed(0)
        inputs = [torch.tensor(x, requires_grad=True) for x in case.inputs]
        run = partial(case.run, lib)
        return torch.autograd.gradcheck(run, inputs, raise_exception=False, fast_mode=fast)

    return passes


def jax_checker():
    import jax
    from jax.test_util import check_grads

    jax.config.update("jax_enable_x64", True)

    def custom(forward, rules):
        op = jax.custom_vjp(lambda *xs: jax.numpy.asarray(forward(*map(np.asarray, xs))))

        def backward(saved, g):
            parts = [rule(*map(np.asarray, (g, *saved))) for rule in rules]
            return tuple(jax.numpy.asarray(part, g.dtype) for part in parts)

        op.defvjp(lambda *xs: (op(*xs), (op(*xs), *xs)), backward)
        return op

    lib = library(
        jax.numpy,
        relu=jax.nn.relu,
        sigmoid=jax.nn.sigmoid,
        softmax=jax.nn.softmax,
        rowmax=lambda x: x.max(-1, keepdims=True),
        custom=custom,
    )
    return partial(survives, lambda c: check_grads(partial(c.run, lib), c.inputs, 1, ["rev"]))


def autograd_checker():
    import autograd.numpy as anp
    from autograd.extend import defvjp, primitive
    from autograd.test_util import check_grads

    def custom(forward, rules):
        op = primitive(forward)
        defvjp(op, *[lambda out, *xs, r=rule: lambda g: r(g, out, *xs) for rule in rules])
        return op

    def softmax(x):
        weights = anp.exp(x - anp.max(x, axis=-1, keepdims=True))
        return weights / anp.sum(weights, axis=-1, keepdims=True)

    lib = library(
        anp,
        relu=lambda x: anp.maximum(x, 0),
        sigmoid=lambda x: (1 + anp.tanh(x / 2)) / 2,
        softmax=softmax,
        rowmax=lambda x: anp.max(x, axis=-1, keepdims=True),
        custom=custom,
    )

    def run(case):
        np.random.seed(0)  # noqa: NPY002
        check_grads(lambda xs: case.run(lib, *xs), modes=["rev"], order=1)(tuple(case.inputs))

    return partial(survives, run)


def survives(run, case):
    try:
        run(case)
    except AssertionError:
        return False
    return True


CHECKERS = {
    "ours": lambda: check,
    "torch": partial(torch_checker, fast=False),
    "torch-fast": partial(torch_checker, fast=True),
    "jax": jax_checker,
    "autograd": autograd_checker,
}


def compare_on_cases(names, graphs):
    wrong, right = planted(), [correct(seed) for seed in range(graphs)]
    print(f"{len(wrong)} wrong rules and {len(right)} right graphs. All that does not pass fails.")
    print(f"| Checker | Misses | False alarms | {' | '.join(STYLES)} | CPU seconds |")
    for name in names:
        passes, start = CHECKERS[name](), time.process_time()
        on_wrong, on_right = [passes(case) for case in wrong], [passes(case) for case in right]
        seconds = time.process_time() - start
        alarms = Counter(STYLES[i % 4] for i, result in enumerate(on_right) if not result)
        cells = [sum(map(bool, on_wrong)), alarms.total(), *(alarms[style] for style in STYLES)]
        print(f"| {name} | {' | '.join(map(str, cells))} | {seconds:.1f} |", flush=True)
        if name == "ours":
            blamed = [report.culprit and report.culprit.op for report in on_wrong]
            named = sum(op == case.culprit[0] for op, case in zip(blamed, wrong, strict=True))
            verdicts = [dict(Counter(r.verdict for r in part)) for part in (on_wrong, on_right)]
            print(f"  wrong rules: {verdicts[0]}, op named in {named}; right: {verdicts[1]}")


def timed(run, repeats=3):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        assert run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def compare_speed():
    import torch

    tg.manual_seed(0)
    rng = np.random.default_rng(0)
    model, x, y = (
        nn.MLP([30, 64, 64, 2], "tanh"),
        rng.normal(size=(64, 30)),
        rng.integers(2, size=64),
    )
    ours = timed(lambda: tg.gradcheck(lambda m: nn.functional.cross_entropy(m(x), y), model))

    def loss(w1, b1, w2, b2, w3, b3):
        hidden = (torch.from_numpy(x) @ w1.T + b1).tanh()
        logits = (hidden @ w2.T + b2).tanh() @ w3.T + b3
        return torch.nn.functional.cross_entropy(logits, torch.from_numpy(y))

    weights = [torch.tensor(p.tolist(), dtype=torch.float64) for p in model.parameters()]
    theirs = timed(lambda: torch.autograd.gradcheck(loss, [w.requires_grad_() for w in weights]))
    print(f"30-64-64-2 tanh: ours {ours:.3f} s, torch {theirs:.2f} s, ratio {theirs / ours:.0f}")
    for activation in ("tanh", "relu"):
        large = nn.MLP([784, 1024, 256, 10], activation)
        count = sum(p.numel() for p in large.parameters())
        seconds = timed(partial(tg.gradcheck, large, rng.normal(size=(64, 784))))
        print(f"{count:,} parameters, {activation}: {seconds:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=int, default=1000)
    parser.add_argument("--only", nargs="+", choices=CHECKERS, default=list(CHECKERS))
    parser.add_argument("--part", choices=["cases", "speed"])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.part != "speed":
        compare_on_cases(options.only, options.graphs)
    if options.part != "cases":
        compare_speed()
