"""Searching for the inputs on which an op's gradient is wrong, and shrinking them."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.check.checker import gradcheck
from tinygrad_mlp.check.report import GradcheckError, Report
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.functions.construction import tensor
from tinygrad_mlp.ops.op import Op
from tinygrad_mlp.support.imports import require
from tinygrad_mlp.support.signatures import positional_parameters

Interval = tuple[float, float]
Shapes = Sequence[tuple[int, ...]]

# With no domain given, some of these suit log, some asin, and some only show at larger values.
_RANGES = ((-3.0, 3.0), (0.0, 3.0), (0.0, 1.0), (1.0, 10.0), (-10.0, 10.0))
_GUESSES_PER_EXAMPLE = 100


class Case(NamedTuple):
    """One call of the op: its distinct arrays, and which of them each argument is."""

    arrays: list[np.ndarray]
    uses: list[int]

    def source(self, name: str, settings: Mapping[str, Any], order: int) -> str:
        """Python code that checks this call."""
        names = [f"x{i}" for i in range(len(self.arrays))]
        lines = [
            f"{x} = tg.tensor({array.tolist()}, dtype=tg.float64, requires_grad=True)"
            for x, array in zip(names, self.arrays, strict=True)
        ]
        given = [names[i] for i in self.uses] + [f"{k}={v!r}" for k, v in settings.items()]
        inputs = ", ".join(names)
        call = f"lambda {inputs}: {name}({', '.join(given)})"
        return "\n".join([*lines, f"tg.gradcheck({call}, ({inputs},), order={order})"])


class FuzzResult(NamedTuple):
    """How many calls passed, and how many could not be judged, by reason."""

    passed: int
    skipped: dict[str, int]


class FuzzError(GradcheckError):
    """``fuzz`` found a wrong gradient. ``reproducer`` is the smallest code that shows it."""

    def __init__(self, report: Report, reproducer: str) -> None:
        super().__init__(report)
        self.args, self.reproducer = (report, reproducer), reproducer

    def __str__(self) -> str:
        return f"{self.report}\n\nTo reproduce it:\n\n{self.reproducer}"


def sample(rng: np.random.Generator, shape: tuple[int, ...], interval: Interval) -> np.ndarray:
    """Numbers of a few digits, well inside an open interval. An infinite end counts as near."""
    low, high = interval
    if math.isinf(low):
        low = (0 if math.isinf(high) else min(high, 0)) - 3
    if math.isinf(high):
        high = max(low, 0) + 3
    if low < 0 < high:  # by chance alone, the elements of an array would seldom share a sign
        low, high = [(low, high), (low, high), (low, 0), (0, high)][rng.integers(4)]
    width = high - low
    values = rng.uniform(low + width / 20, high - width / 20, shape)
    return np.asarray(np.round(values, 4 - math.floor(math.log10(width))))


def shapes(count: int, signature: str | None = None, min_side: int = 1) -> Any:
    """A Hypothesis strategy for ``count`` shapes that broadcast, or that fit ``signature``."""
    arrays = require("hypothesis.extra.numpy", "fuzz")
    which = (
        {"signature": signature, "max_dims": 2}
        if signature
        else {"num_shapes": count, "max_dims": 3}
    )
    found = arrays.mutually_broadcastable_shapes(**which, min_side=min_side, max_side=4)
    return found.map(lambda both: both.input_shapes)


def _guess_shapes(rng: np.random.Generator, count: int) -> Shapes:
    """Shapes that ops commonly take: equal ones, ones that broadcast, or ones that share sizes."""
    sizes = rng.integers(1, 5, 3)
    whole, kind = sizes[: rng.integers(4)], rng.integers(3)
    if kind == 0:
        found = [whole] * count
    elif kind == 1:
        tails = [whole[rng.integers(len(whole) + 1) :] for _ in range(count)]
        found = [np.where(rng.random(len(tail)) < 0.3, 1, tail) for tail in tails]
    else:  # sizes taken from a small pool tend to match, as a product of matrices needs
        found = [rng.choice(sizes, rng.integers(1, 3)) for _ in range(count)]
    return [tuple(shape.tolist()) for shape in found]


def _accepted_shapes(
    op: Callable[..., Any], count: int, domain: Sequence[Interval] | None, wanted: int, seed: int
) -> list[Shapes]:
    """Guessed shapes on which the op runs, smallest first; if there are none, one that it refuses.

    An op may take one guess in fifty. Finding those first costs only forward calls, and leaves
    all the examples for calls that can be checked.
    """
    rng, accepted = np.random.default_rng(seed), []
    for _ in range(wanted * _GUESSES_PER_EXAMPLE):
        sizes = _guess_shapes(rng, count)
        intervals = _each_interval(domain or [_RANGES[rng.integers(len(_RANGES))]], count)
        arrays = [sample(rng, *pair) for pair in zip(sizes, intervals, strict=True)]
        if not _refusal(op, arrays):
            accepted.append(sizes)
        if len(accepted) == wanted:
            break
    accepted.sort(key=lambda sizes: sum(math.prod(shape) + len(shape) for shape in sizes))
    return accepted or [sizes]


def _refusal(op: Callable[..., Any], arrays: Sequence[np.ndarray]) -> str | None:
    """Why the op does not run on these arrays, or None if it does."""
    try:
        op(*[tensor(array, requires_grad=True) for array in arrays])
    except Exception as error:
        return f"the op raised {type(error).__name__}: {str(error).split(':')[0][:80]}"
    return None


def _each_interval(domain: Sequence[Interval], count: int) -> list[Interval]:
    return [domain[min(i, len(domain) - 1)] for i in range(count)]


def _cases(count: int, domain: Sequence[Interval] | None, layouts: Any) -> Any:
    st = require("hypothesis.strategies", "fuzz")

    def build(sizes: Shapes, guess: Interval, seed: int, twins: list[int]) -> Case:
        rng = np.random.default_rng(seed)
        intervals = _each_interval(domain or [guess], count)
        case = Case([], [])
        for i, (shape, interval, j) in enumerate(zip(sizes, intervals, twins, strict=True)):
            if 0 <= j < i and (sizes[j], intervals[j]) == (shape, interval):
                case.uses.append(case.uses[j])
            else:
                case.uses.append(len(case.arrays))
                case.arrays.append(sample(rng, shape, interval))
        return case

    twins = st.lists(st.integers(-1, count - 1), min_size=count, max_size=count)
    return st.builds(build, layouts, st.sampled_from(_RANGES), st.integers(0, 2**16), twins)


def _arity(op: Callable[..., Any], settings: Mapping[str, Any]) -> int:
    if isinstance(op, Op | np.ufunc):
        return len(op.rules) if isinstance(op, Op) else op.nin
    return sum(p.default is p.empty and p.name not in settings for p in positional_parameters(op))


def _intervals(domain: Any) -> list[Interval]:
    found = np.array(domain, float, ndmin=2)
    if found.shape[1:] != (2,) or not (found[:, 0] < found[:, 1]).all():
        raise ValueError(f"domain must be (low, high), or one such for each argument: {domain}.")
    return [(low, high) for low, high in found.tolist()]


def fuzz(
    op: Callable[..., Any],
    *,
    arity: int | None = None,
    domain: Interval | Sequence[Interval] | None = None,
    signature: str | None = None,
    settings: Mapping[str, Any] | None = None,
    order: int = 2,
    examples: int = 100,
    seed: int = 0,
) -> FuzzResult:
    """Run ``gradcheck`` on many calls of ``op``: shapes, broadcasting and aliased arguments.

    A wrong gradient raises ``FuzzError``, which prints the smallest call that shows it. Calls
    that the op refuses, or that lie outside its domain, are skipped and counted.

    Args:
        op: A primitive, or any function of Tensors.
        arity: How many arrays it takes. By default, its arguments that have no default.
        domain: The open interval of the arguments, or one for each. By default several are tried.
        signature: Its core axes, such as "(m,k),(k,n)->(m,n)". By default, many shapes are tried.
        settings: Keyword arguments for each call.
        order: Check the derivatives up to this order.
        examples: How many calls to try.
        seed: Chooses the calls.
    """
    hypothesis = require("hypothesis", "fuzz")
    settings = dict(settings or {})
    if isinstance(op, Op):
        domain = domain or [(edges[0], edges[-1]) for edges in op.domain]
        signature = signature or op.signature
    count = signature.partition("->")[0].count("(") if signature else arity or _arity(op, settings)
    if count < 1:
        raise TypeError("fuzz cannot tell how many arrays the op takes. Say so with arity=.")
    name = str(getattr(op, "__name__", getattr(op, "name", "op")))
    call = functools.partial(op, **settings)
    intervals = None if domain is None else _intervals(domain)
    if signature:
        layouts = shapes(count, signature)
    else:
        accepted = _accepted_shapes(call, count, intervals, max(examples, 1), seed)
        layouts = require("hypothesis.strategies", "fuzz").sampled_from(accepted)
    outcomes: Counter[str] = Counter()
    failures: list[Exception] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=examples,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
    )
    @hypothesis.given(_cases(count, intervals, layouts))
    def search(case: Case) -> None:
        source = functools.partial(case.source, name if name.isidentifier() else "op", settings)
        try:
            outcomes[_judge(call, case, order, source)] += 1
        except Exception as error:
            failures.append(error)
            raise AssertionError from None  # one kind of failure, so that all shrink together

    try:
        search()
    except AssertionError:
        raise failures[-1] from None
    passed = outcomes.pop("passed", 0)
    if not passed:
        raise ValueError(
            f"No call of {name} could be checked. Narrow the search with domain= or signature=. "
            f"The commonest obstacle: {outcomes.most_common(1)[0][0]}"
        )
    return FuzzResult(passed, dict(outcomes))


def _judge(op: Callable[..., Any], case: Case, order: int, source: Callable[[int], str]) -> str:
    """Check one call. Return "passed", or why it cannot be judged."""

    def call(*tensors: Tensor) -> Any:
        return op(*[tensors[i] for i in case.uses])

    if refusal := _refusal(call, case.arrays):
        return refusal
    inputs = tuple(tensor(array, requires_grad=True) for array in case.arrays)
    try:
        report = gradcheck(call, inputs, raise_exception=False, order=order)
    except Exception as error:
        error.add_note(
            f"The op ran, but its derivative raised. To reproduce it:\n\n{source(order)}"
        )
        raise
    if report.verdict == "wrong":
        raise FuzzError(report, source(report.order))
    return "passed" if report else report.reason.split(":")[0]
