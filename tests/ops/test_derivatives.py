"""The rules of every op in the table, over its whole domain. tests/mutation measures these."""

import functools
import itertools
import math

import numpy as np
import pytest
from hypothesis import Phase, given, settings

import tinygrad_mlp as tg
from tests.ops import exact, kinks, oracle, values
from tests.ops.cases import COSTLY, EFFORT, FEWER_ELEMENTS, SEEDS, Layout, each, layouts, operands
from tests.ops.oracle import WrongDerivative
from tinygrad_mlp.ops import TABLE

DIFFERENTIABLE = [op for op in TABLE.values() if op.rules or op.joint]
DTYPES = (np.float64, np.float32)

CHECKS = []
"""Each test, and which ops it is for."""


def for_ops(applies=lambda op: True, slow=COSTLY):
    def register(test):
        CHECKS.append((test, applies))
        return each(filter(applies, DIFFERENTIABLE), slow)(test)

    return register


def check_rules(op):
    """Run those tests of this file that are for ``op``."""
    for test, applies in CHECKS:
        if applies(op):
            test(op)


def for_layouts(op, examples, check, long=False):
    """Run ``check(layout, rng)``. The examples are the same under pytest and under mutation."""

    examples *= EFFORT * math.prod(map(len, op.settings.values()))

    @settings(max_examples=examples, phases=[Phase.generate], report_multiple_bugs=False)
    @given(layouts(op, long=long), SEEDS)
    def run(layout, seed):
        with np.errstate(all="ignore"):
            check(layout, np.random.default_rng([seed, *op.name.encode()]))

    run()


def away_from_kinks(op, args, params, rng):
    """Which elements of the result stay clear of a kink when the operands are nudged."""
    args = oracle.widened(args)
    here = kinks.distances(op, args, params)
    clear = here != 0
    for nudge in 1e-15, 1e-11, 1e-9, 1e-7:  # a single one could land on a later tooth of a sawtooth
        moved = [x * (1 + nudge * rng.uniform(-1, 1, x.shape)) for x in args]
        clear = clear & ~(np.abs(kinks.distances(op, moved, params) - here) > np.abs(here) / 1e3)
    return clear


def smooth_part(op, args, params, rng):
    """The op as a function of arrays or Tensors, with zeros where it is on a kink or not finite.

    None if the result is not of floats, or overflows in an op that mixes its elements.
    """
    function = functools.partial(op, **params)
    out = function(*args)
    clear = np.isfinite(out)
    if out.dtype.kind != "f" or not (op.family == "elementwise" or clear.all()):
        return None
    if op.kinks:
        clear = clear & away_from_kinks(op, args, params, rng)
    return function if clear.all() else lambda *xs: np.where(clear, function(*xs), 0)


def draw_call(op, layout, rng, dtype, scale):
    """Operands of which one, or all, have the given scale."""
    count = len(layout.shapes)
    scales = [scale] * count
    if count > 1 and rng.integers(2):
        scales[1:] = rng.choice(values.MODERATE, count - 1)
    args = operands(op, layout, rng, dtype, rng.permutation(scales))
    return args, smooth_part(op, args, layout.params, rng)


def positions(op, args):
    """The operands that have a gradient."""
    return [i for i in oracle.floats_of(args) if op.joint or op.rules[i]]


def incoming_scale(rng):
    return 10.0 ** rng.choice([0, 0, -5, 5])


def check_first_order(op, layout, rng, dtype, scale):
    args, function = draw_call(op, layout, rng, dtype, scale)
    for i in positions(op, args) if function else ():
        oracle.assert_gradient(function, args, i, rng, function, incoming_scale(rng))


def check_second_order(op, layout, rng, dtype, scale):
    """A gradient is a function like any other, of the operands and of the incoming gradient.

    It may come from ``1 - out``, so a tiny one can be exact in absolute terms only.
    """
    args, function = draw_call(op, layout, rng, dtype, scale)
    for i in positions(op, args) if function else ():
        g = np.asarray(values.ordinary(rng, function(*args).shape, dtype), dtype)
        j = rng.choice([*positions(op, args), len(args)])
        oracle.assert_gradient(oracle.gradient_of(function, i), [*args, g], j, rng, least_size=1)


@for_ops(slow=FEWER_ELEMENTS)
def test_gradients(op):
    def check(layout, rng):
        for scale in values.MODERATE:
            check_first_order(op, layout, rng, rng.choice([*DTYPES, np.float64]), scale)
        if op.family != "elementwise":  # those have an exact oracle for this
            check_first_order(op, layout, rng, rng.choice(DTYPES), values.extreme)
        else:  # by chance alone, operands are seldom equal, or lone elements
            few = layout._replace(shapes=[(rng.choice([1, 1, 2]),) for _ in layout.shapes])
            same = values.ordinary(rng, (), np.float64)
            check_first_order(op, few, rng, np.float64, lambda _, shape, __: np.full(shape, same))

    for_layouts(op, 12 if op.family == "elementwise" else 30, check)


# These rules subtract numbers of about this size, so their slopes are exact in absolute terms only.
CANCELLING = {
    "tanh": lambda x: np.abs(np.tanh(x)),
    "erfcx": lambda x: 8.0 * ((x > 0) & (x < 28)),
    "lgamma": lambda x: 4 * np.log(np.abs(x) + 3),
    "sigmoid": lambda x: 1.0 * (x > 0),
    "logit_cross_entropy": lambda x, t: np.minimum(np.abs(t), np.abs(1 - t)) * (np.abs(x) < 40),
}


@np.errstate(all="ignore")
def check_exactly(op, args, rng, number=None):
    """Each element's value and slopes. The operand at ``number`` is given as a Python float."""
    limits, wide = np.finfo(args[0].dtype), np.broadcast_arrays(*oracle.widened(args))
    points = zip(*[x.tolist() for x in wide], strict=True)
    value, *slopes = np.transpose([exact.value_and_slopes(exact.definition(op), p) for p in points])
    judged = np.abs(value) < limits.max
    if op.kinks:
        judged &= op.kinks(*wide) != 0
    tensors = [x.item() if i == number else tg.tensor(x) for i, x in enumerate(args)]
    # Rounding the argument of an exponential costs up to that many units in the last place.
    tolerance = limits.eps * math.log(limits.max)
    floor = 1e3 * limits.tiny

    movement = sum(np.nan_to_num(np.abs(x * s)) for x, s in zip(wide, slopes, strict=True))
    miss = np.abs(op(*tensors).numpy() - value)
    assert (miss <= tolerance * (np.abs(value) + movement) + floor)[judged].all(), f"at {args}"

    slack = 4 * limits.eps * CANCELLING.get(op.name, lambda *xs: 0)(*wide) + floor
    for i, slope in enumerate(slopes):
        if i != number:
            g = np.asarray(rng.choice([-1, 1], value.shape), args[0].dtype)
            found = oracle.pull_back(op, tensors, i, tg.tensor(g)).numpy() * g
            right = np.abs(found - slope) <= tolerance * np.abs(slope) + slack
            for k in np.flatnonzero(judged & (np.abs(slope) < limits.max) & ~right):
                point = [x[k].item() for x in wide]
                raise WrongDerivative(f"Slope {i} at {point} is {slope[k]}, not {found[k]}.")


@for_ops(exact.definition)
def test_slopes_against_exact_arithmetic(op):
    """Each element by its own relative error, out to the limits of the dtype."""
    count, scales = len(op.rules), (*values.MODERATE, values.extreme)
    rng = np.random.default_rng(0)
    for dtype, chosen in itertools.product(DTYPES, itertools.product(scales, repeat=count)):
        rounds = EFFORT * (1 if count > 1 else 24 if values.extreme in chosen else 8)
        pieces = [
            operands(op, Layout([(3,)] * count, {}), rng, dtype, chosen) for _ in range(rounds)
        ]
        check_exactly(op, [np.concatenate(x) for x in zip(*pieces, strict=True)], rng)
    for number in range(count) if count > 1 else ():  # as in ``x ** 2``, which has its own path
        for dtype, x in itertools.product(DTYPES, [-2, -1, -0.5, 0.5, 1, 2, 3]):
            args = [np.array([-2, -0.3, 0, 1.7, 3], dtype)] * count
            args[number] = np.array(x, dtype)
            check_exactly(op, args, rng, number)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("factor", [1, -1, 2, -2, 1 + 2**-9])
def test_a_negative_base_to_a_power_too_large_to_be_odd(dtype, factor):
    y = factor * 2.0 ** (np.finfo(dtype).nmant + 1)
    for exponent in y, tg.tensor([y, y], dtype=dtype):
        x = tg.tensor([-1, 1], dtype=dtype, requires_grad=True)
        (x**exponent).sum().backward()
        assert x.grad.tolist() == [-y, y]


@for_ops(lambda op: op.kinks)
def test_kinks_have_their_stated_slopes(op):
    reached = []

    def check(layout, rng):
        for dtype in DTYPES * 2:
            args, g, stated = kinks.on_kinks(op, layout, rng, dtype)
            reached.append(g.any())
            for i, wanted in enumerate(stated):
                function, tensors = functools.partial(op, **layout.params), map(tg.tensor, args)
                found = oracle.pull_back(function, list(tensors), i, tg.tensor(g)).numpy()
                if not np.allclose(found, wanted, 0, 1e-5 * np.abs(wanted).max(initial=0)):
                    raise WrongDerivative(f"Gradient {i} at {args} is {wanted}, not {found}.")

    for_layouts(op, 20, check)
    assert any(reached)


@for_ops()
def test_gradients_at_larger_sizes(op):
    def check(layout, rng):
        check_first_order(op, layout, rng, np.float64, values.ordinary)
        check_first_order(op, layout, rng, rng.choice(DTYPES), rng.choice(values.MODERATE))

    for_layouts(op, 8 if op.family == "elementwise" else 16, check, long=True)


@for_ops()
def test_second_derivatives(op):
    def check(layout, rng):
        check_second_order(op, layout, rng, rng.choice(DTYPES), values.ordinary)
        check_second_order(op, layout, rng, np.float64, rng.choice(values.MODERATE))

    for_layouts(op, 8 if op.family == "elementwise" else 14, check)


@pytest.mark.parametrize("axes", [p for n in range(5) for p in itertools.permutations(range(n))])
def test_every_permutation(axes):
    for shape in (2, 3, 4, 5), (2, 2, 2, 2):
        x = np.random.default_rng(0).normal(size=shape[: len(axes)])
        oracle.assert_derivatives(functools.partial(TABLE["transpose"], axes=axes), [x], order=1)
