"""The quick paths give what the general ones give; and some small promises of Tensor."""

import operator
import subprocess
import sys
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp import nn, optim
from tinygrad_mlp.core.record import apply
from tinygrad_mlp.ops import TABLE

OPERANDS = st.tuples(
    st.sampled_from([(), (3,), (2, 3)]),
    st.sampled_from(["float32", "float64", "int64"]),
    st.sampled_from(["data", "leaf", "view", "named", "number"]),
)


def operand(shape, dtype, kind):
    if kind == "number":
        return np.dtype(dtype).type(2).item()
    x = tg.tensor(np.random.default_rng(0).uniform(1, 4, shape).astype(dtype))
    x.requires_grad_(kind != "data" and dtype != "int64")
    return x[...] if kind == "view" else x.named("x") if kind == "named" else x


def outcome(function, *recipes):
    operands = [operand(*recipe) for recipe in recipes]
    y = function(*operands)
    learnt = [x for x in operands if getattr(x, "requires_grad", False)]
    gradients = tg.autograd.grad(y.sum(), learnt) if y.requires_grad else ()
    site = y.grad_fn and y.grad_fn.site.file
    return [(x.dtype, x.tolist()) for x in (y, *gradients)], site


@given(st.sampled_from(["add", "sub", "mul", "truediv", "pow"]), OPERANDS, OPERANDS, st.booleans())
def test_operators_agree_with_apply(name, left, right, recording):
    left = (*left[:2], "leaf") if left[2] == right[2] == "number" else left
    op = TABLE[name.removeprefix("true")]
    with tg.set_grad_enabled(recording):
        expected = outcome(lambda x, y: apply(op, x, y), left, right)
        assert outcome(getattr(operator, name), left, right) == expected


@given(st.sampled_from(["tanh", "relu", "exp", "neg"]), OPERANDS)
def test_functions_agree_with_apply(name, x):
    assert outcome(getattr(tg, name), x) == outcome(lambda x: apply(TABLE[name], x), x)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_an_unused_row_of_logits_has_no_gradient(bad):
    logits = tg.tensor([[0.0, 0.0], [bad, bad]], requires_grad=True)
    labels = tg.tensor([0, 1])
    for loss in (
        F.cross_entropy(logits, [0, -100]),
        F.cross_entropy(logits, labels, reduction="none")[0],
        F.cross_entropy(logits[:1], labels[:1]) + 0 * F.cross_entropy(logits, labels),
    ):
        (gradient,) = tg.autograd.grad(loss, logits, retain_graph=True)
        assert gradient.tolist() == [[-0.5, 0.5], [0, 0]]


def test_a_used_row_of_nans_shows():
    logits = tg.tensor([[np.nan, 0.0]], requires_grad=True)
    F.cross_entropy(logits, tg.tensor([0])).backward()
    assert logits.grad.isnan().all()


def test_writing_into_an_array_is_not_silent():
    x, array = tg.tensor(2.0, requires_grad=True), np.zeros(2)
    with pytest.warns(UserWarning, match="drops its gradient"):
        array[0] = x
    with warnings.catch_warnings(action="error"):
        array[1] = float(x)
        array[1] = x.detach()
    assert array.tolist() == [2, 2]


def test_the_constructor_means_what_pytorchs_does():
    assert tg.Tensor([[1, 2]]).dtype == tg.float32
    assert [tg.Tensor(*sizes).shape for sizes in [(), (3,), (2, 3)]] == [(0,), (3,), (2, 3)]
    assert tg.Tensor(3, requires_grad=True).item() == tg.Tensor(3.0).item() == 3
    with pytest.raises(TypeError, match="in one list"):
        tg.Tensor(1.0, 2.0)


def test_booleans_stay_booleans_in_expansions():
    mask = tg.tensor([True, False])
    assert TABLE["masked"].expansion(mask, mask).dtype == bool
    assert TABLE["relu"].expansion(mask).dtype == mask.relu().dtype


def test_familiar_spellings():
    assert tg.autograd.gradcheck is tg.gradcheck
    parameters = nn.ParameterList([nn.Parameter([1.0])])
    assert optim.SGD(parameters).param_groups[0]["params"][0] is parameters[0]
    with pytest.raises(ValueError, match="CPU only"):
        tg.ones(1).cuda()


def test_importing_leaves_numpys_heavy_parts_alone():
    script = (
        "import sys, tinygrad_mlp; sys.exit(bool({'numpy.ma', 'numpy.random'} & {*sys.modules}))"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_strides_flatten_and_identity():
    x = tg.ones(2, 3)
    assert (x.stride(), x.T.stride(-1)) == ((3, 1), 3)
    assert F.identity(x) is x and F.flatten(x).shape == (6,)


def test_scipys_sigmoid_stays_on_the_graph():
    special = pytest.importorskip("scipy.special")
    assert tg.grad(special.expit)(0.0).item() == 0.25


def test_compiled_state_does_not_linger_in_subnormals():
    w = nn.Parameter([1.0, 1.0])
    optimizer = optim.SGD([w], momentum=0.5)
    w.grad = [1e-37, 1.0]
    optimizer.step()
    w.grad = [0.0, 0.0]
    step = tg.compile(lambda: optimizer.step(), strict=True)
    for _ in range(8):
        step()
    assert optimizer.state[w]["momentum_buffer"].tolist() == [0, 0.5**8]
