"""Every op in the table gives the same results, whichever way it is run."""

import dataclasses
import functools
import inspect
import re

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tinygrad_mlp as tg
from tests.ops import oracle
from tests.ops.cases import COSTLY, EFFORT, FEWER_ELEMENTS, calls, each
from tests.ops.test_derivatives import check_rules
from tinygrad_mlp.export.syntax import formula
from tinygrad_mlp.functions.elementwise import publish
from tinygrad_mlp.ops import TABLE
from tinygrad_mlp.ops.elementwise import NONZERO, elementwise
from tinygrad_mlp.ops.indexing import fill

DTYPES = st.sampled_from([np.float64, np.float32])


def assert_close(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    tolerance = 200 * np.finfo(actual.dtype).eps if actual.dtype.kind == "f" else 0
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1) if tolerance else 0
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def weighted_sum(function):
    """Unlike ``oracle.scalar``, this does not blow up the last bit of a huge result."""

    def loss(*tensors):
        out = function(*tensors).double()
        return (out * oracle.weights(out.shape)).sum()

    return loss


def with_gradients(op, params, scalar=oracle.scalar):
    """A function that gives the op's result and its gradients."""

    def run(*tensors):
        function = functools.partial(op, **params)
        floats = tuple(i for i, x in enumerate(tensors) if x.dtype.kind == "f")
        if not (op.rules or op.joint):
            return [function(*tensors)]
        return [function(*tensors), *tg.grad(scalar(function), floats)(*tensors)]

    return run


@each(TABLE.values(), slow=FEWER_ELEMENTS)
@settings(max_examples=8 * EFFORT)
@given(data=st.data(), dtype=DTYPES)
def test_tensors_arrays_and_the_expansion_agree(op, data, dtype):
    long = data.draw(st.booleans())
    args, params = data.draw(calls(op, dtype, empty=not long, long=long))
    before = [x.copy() for x in args]
    with np.errstate(all="ignore"):
        expected = op(*args, **params)
    if expected.dtype.kind == "f" and "dtype" not in params:
        assert expected.dtype == dtype
    tensors = [tg.tensor(x) for x in args]
    result, *slopes = with_gradients(op, params)(*tensors)
    assert_close(result, expected)
    assert [g.shape for g in slopes] == [x.shape for x in args if x.dtype.kind == "f"][
        : len(slopes)
    ]
    if op.expansion:
        assert_close(op.expansion(*tensors, **params), expected)
        with np.errstate(all="ignore"):  # exported source runs it on arrays
            assert_close(op.expansion(*args, **params), expected)
    if op.ufunc:
        assert_close(op.ufunc(*tensors), op.ufunc(*args))
    for name in op.public:
        assert_close(getattr(tg, name)(*tensors), expected)
        assert_close(getattr(tensors[0], name)(*tensors[1:]), expected)
    for old, new in zip(before, args, strict=True):
        np.testing.assert_array_equal(old, new)


@each(TABLE.values())
def test_rules_show_no_private_helpers_and_no_tests_of_type(op):
    for rule in filter(None, [*op.rules, op.joint]):
        assert not re.search(r"\b_\w|\bisinstance\(|(?<!\.)\btype\(", formula(rule)[0])


@pytest.mark.parametrize("name", ["softmax", "cross_entropy"])
@pytest.mark.parametrize("classes", [3, 40])
@pytest.mark.parametrize("order", "CF")
def test_tuned_forwards_equal_their_expansions_in_the_tails(name, classes, order):
    logits = np.full((5, classes), -np.inf, order=order)
    logits[:4, :3] = [[40, 0, 0], [0, 700, 0], [-np.inf, 1, 1], [1e300, -1e300, 1e300]]
    args, params = (
        ([logits], {"axis": 1}) if name == "softmax" else ([logits, np.zeros(5, int)], {})
    )
    op = TABLE[name]
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(op(*args, **params), op.expansion(*args, **params), rtol=1e-14)


def test_cross_entropys_slopes_in_the_tails_and_on_masked_rows():
    masks = [[-np.inf, 0], [-np.inf, -np.inf]]
    logits = tg.tensor([[40, 0], [0, 800], *masks], dtype=tg.float64, requires_grad=True)
    TABLE["cross_entropy"](logits, tg.tensor([0, 0, 0, 0])).sum().backward()
    tail = np.exp(-40)
    wanted = [[-tail, tail], [-1, 1], [-1, 1], [0, 0]]
    np.testing.assert_allclose(logits.grad.numpy(), wanted, rtol=1e-14)


# These forwards change their method with the size. Finite differences take them on trust.
PLAIN = {
    "getitem": lambda x, *arrays, index: x[fill(index, arrays)],
    "matmul": np.matmul,
    "linear": lambda x, weight, bias: x @ weight.mT + bias[..., None, :],
    "relu": lambda x: np.maximum(x, 0),
    "sum": np.sum,
    "mean": np.mean,
    "amax": np.max,
    "amin": np.min,
    "norm": np.linalg.vector_norm,
}
for name in ("scatter", "setitem", "where", "concatenate", "clone"):
    PLAIN[name] = inspect.unwrap(TABLE[name].forward)


@each(map(TABLE.get, PLAIN))
@settings(max_examples=25 * EFFORT)
@given(data=st.data())
def test_tuned_forwards_equal_numpy_at_larger_sizes(op, data):
    args, params = data.draw(calls(op, long=True))
    wanted = PLAIN[op.name](*args, **params)
    np.testing.assert_allclose(op(*args, **params), wanted, rtol=1e-10, atol=1e-10, strict=True)


@each(TABLE.values(), slow=COSTLY)
@settings(max_examples=4 * EFFORT)
@given(data=st.data(), dtype=DTYPES)
def test_vmap_equals_a_loop(op, data, dtype):
    args, params = data.draw(calls(op, dtype))
    fixed = [op.family == "index" and x.dtype == bool for x in args]  # a mask decides a shape
    mapped = [not stays and data.draw(st.sampled_from([True, False])) for stays in fixed]
    assume(any(mapped))
    others = [x * dtype(0.99) if x.dtype.kind == "f" else np.flip(x) for x in args]
    second = [y if varies else x for x, y, varies in zip(args, others, mapped, strict=True)]
    batch = [np.stack([x, y]) if v else x for x, y, v in zip(args, second, mapped, strict=True)]
    run = with_gradients(op, params)
    found = tg.vmap(run, tuple(0 if varies else None for varies in mapped))(*map(tg.tensor, batch))
    looped = zip(run(*map(tg.tensor, args)), run(*map(tg.tensor, second)), strict=True)
    for together, apart in zip(found, looped, strict=True):
        assert_close(together, tg.stack(apart))


@each(TABLE.values(), slow=COSTLY)
@settings(max_examples=2 * EFFORT)
@given(data=st.data(), dtype=DTYPES)
def test_compiled_equals_eager(op, data, dtype):
    args, params = data.draw(calls(op, dtype))
    assume(not (op.family == "index" and any(x.dtype == bool for x in args)))
    run = with_gradients(op, params, weighted_sum)
    compiled = tg.compile(run, strict="pure")
    for scale in (1, 0.999, 0.998, 0.997):  # the later calls are replays, on values not yet seen
        tensors = [tg.tensor(x * dtype(scale) if x.dtype.kind == "f" else x) for x in args]
        for native, eager in zip(compiled(*tensors), run(*tensors), strict=True):
            assert_close(native, eager)


@pytest.mark.parametrize(
    ("name", "rules"),
    [
        ("sin", [lambda g, out, x: -g * np.cos(x)]),
        ("exp", [lambda g, out, x: g * out * 1.0005]),
        ("tanh", [lambda g, out, x: 1 - out * out]),
        ("mul", [lambda g, out, x, y: g * y, lambda g, out, x, y: g * y]),
        ("inv", [lambda g, out, a: -(out @ g @ out)]),
        ("cumsum", [lambda g, out, x, axis: np.cumsum(g, axis)]),
        # Right at first order, and wrong only at the second.
        ("sin", [lambda g, out, x: g * np.cos(TABLE["detach"](x))]),
    ],
)
def test_a_planted_wrong_rule_fails(name, rules):
    with pytest.raises(oracle.WrongDerivative):
        check_rules(dataclasses.replace(TABLE[name], rules=rules))


def test_one_declaration_makes_an_op_public_and_tested(monkeypatch):
    for name in ("cbrt", "cbrt_"):
        monkeypatch.setattr(tg.Tensor, name, None, raising=False)
    for table in (TABLE, tg.functions.FUNCTIONS):
        monkeypatch.setitem(table, "cbrt", None)
    op = elementwise("cbrt", np.cbrt, lambda g, out, x: g / (3 * out * out), domain=[NONZERO])
    publish(op)
    assert tg.tensor(8.0).cbrt().item() == tg.tensor(8.0).cbrt_().item() == 2
    check_rules(op)
