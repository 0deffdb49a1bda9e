"""A wrong gradient is traced to its op, its layer and its line."""

import pickle

import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.check.cases import leaf, op, verdict
from tinygrad_mlp import nn
from tinygrad_mlp.ops import TABLE

X = np.random.default_rng(0).uniform(0.2, 0.9, (3, 3))


@tg.primitive
def cube(x):
    return x**3


cube.defvjp(lambda g, out, x: 2 * g * x**2)


class Cubed(nn.Module):
    def forward(self, x):
        return cube(x)


def test_the_report_gives_layer_line_and_node():
    model = nn.Sequential(nn.Linear(3, 4), nn.Sequential(nn.Tanh(), Cubed()), nn.Linear(4, 2))
    with pytest.raises(AssertionError, match="Constant factor") as caught:
        tg.gradcheck(model, X)
    report = caught.value.report
    culprit = report.culprit
    assert (culprit.op, culprit.argument, culprit.module) == ("cube", 0, "1.1 (Cubed)")
    assert (culprit.line, culprit.site.file) == ("return cube(x)", __file__)
    assert culprit.analytic == pytest.approx(culprit.numeric * 2 / 3)
    assert [row.verdict for row in report.rows] == ["wrong", "wrong", "ok", "ok"]
    assert culprit.node in report.output.grad_fn.parents


def test_the_error_survives_a_trip_between_processes():
    with pytest.raises(tg.GradcheckError) as caught:
        tg.gradcheck(cube, X)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize(
    ("name", "fn"),
    [
        ("tanh", tg.tanh),
        ("matmul", lambda x: x @ X),
        ("softmax", lambda x: x.softmax(0)),
        ("amax", lambda x: x.amax(0)),
        ("getitem", lambda x: x[[0, 0, 2]]),
        ("transpose", lambda x: x.T),
        ("relu", lambda x: x.relu() + (0 * x).abs()),
    ],
)
def test_a_built_in_rule_is_not_above_suspicion(name, fn, monkeypatch):
    first, *others = TABLE[name].rules
    monkeypatch.setattr(
        TABLE[name], "rules", (lambda *a, **k: 3 * np.asarray(first(*a, **k)), *others)
    )
    report = verdict(lambda x: fn(x.exp()).sin().sum(), leaf(X))
    assert (report.culprit.op, report.culprit.mistake) == (name, "constant factor")


@pytest.mark.parametrize(
    ("rule", "mistake"),
    [
        (lambda g, out, x: np.ones((3, 2)), "transposed"),
        (lambda g, out, x: np.ones(5), "wrong shape"),
        (None, "no gradient"),
    ],
)
def test_a_misshapen_or_missing_gradient(rule, mistake):
    total = op(np.sum, rule)
    report = verdict(lambda x: total(x * x), leaf(X[:2]))
    assert (report.verdict, report.culprit.op, report.culprit.mistake) == ("wrong", "sum", mistake)


def under_no_grad(x):
    with tg.no_grad():
        scale = x.std()
    return x / scale


def logged_and_used(x):
    total = (x * x).sum()
    _ = total.item()
    return total * x[0, 0].item()


def among_harmless_detaches(x):
    for i in range(40):
        x = (x - x.max().detach()).softmax(1) + x
        if i == 27:
            x = x * x.data.mean().cos()
    return x.sum()


@pytest.mark.parametrize(
    ("fn", "name", "text"),
    [
        (under_no_grad, "no_grad", "x.std()"),
        (logged_and_used, "item", "x[0, 0].item()"),
        (among_harmless_detaches, "detach", "x.data"),
        (lambda x: tg.tensor(np.sin(x.detach().numpy())), "detach", "x.detach()"),
        (lambda x: tg.autograd.grad(x.sin().sum(), x)[0] * x, "grad", "autograd.grad"),
        (lambda x: (x - x).relu() + x.detach(), "detach", "x.detach()"),
    ],
)
def test_cut_dependences(fn, name, text):
    culprit = verdict(fn, leaf(X[:1])).culprit
    assert (culprit.op, culprit.mistake) == (name, "cut dependence")
    assert text in culprit.line


def test_a_detach_that_cuts_nothing_passes():
    assert verdict(lambda x: (x - x.max().detach()).softmax(0), leaf(X)).verdict == "ok"


def test_a_hook_that_changes_the_gradient():
    def fn(x):
        y = x.sin()
        y.register_hook(lambda g: -g)
        return y * 2

    culprit = verdict(fn, leaf(X)).culprit
    assert (culprit.op, culprit.mistake) == ("hook", "flipped sign")


def test_a_special_case_with_no_slope_of_its_own():
    report = verdict(lambda x: tg.where(x == 0, 0, x), leaf([0.0]))
    assert (report.verdict, report.culprit) == ("wrong", None)


class Product(tg.autograd.Function):
    @staticmethod
    def forward(ctx, x, y, slip):
        ctx.save_for_backward(x, y)
        ctx.slip = slip
        return tg.tensor(x.detach().numpy() * y.detach().numpy())

    @staticmethod
    def backward(ctx, g):
        x, y = ctx.saved_tensors
        return g * y, g * x * ctx.slip, None


def test_a_function_class_is_blamed_only_when_it_is_wrong():
    def fn(x, slip):
        return Product.apply(x, Product.apply(x, x, 1).sin(), slip).tanh()

    assert verdict(fn, leaf(X), 1).verdict == "ok"
    culprit = verdict(fn, leaf(X), -1).culprit
    assert (culprit.op, culprit.argument, culprit.mistake) == ("Product", 1, "flipped sign")
    assert verdict(lambda x: fn(x, 1) + x.detach(), leaf(X)).culprit.op == "detach"


def test_higher_orders():
    assert tg.gradcheck(lambda x: (x.tanh() @ x, x.sum()), leaf(X[:2, :2]), order=3).order == 3
    assert tg.gradcheck(lambda x: x.relu() * 2, leaf([0.0, 1.0]), order=2).verdict == "kink"

    cos = op(np.cos, lambda g, out, x: g * np.sin(x))
    sin = op(np.sin, lambda g, out, x: g * cos(x))
    assert verdict(sin, leaf(X)).verdict == "ok"
    report = verdict(sin, leaf(X), order=2)
    assert (report.verdict, report.order, report.culprit.op) == ("wrong", 2, "cos")


def test_a_rule_that_detaches_is_wrong_at_second_order():
    def rule(g, out, x):
        return g * (out.detach() if isinstance(out, tg.Tensor) else out)

    report = verdict(op(np.exp, rule), leaf(X), order=2)
    assert (report.culprit.op, report.culprit.mistake) == ("exp", "cut dependence")


def test_a_wrong_rule_is_found_where_rounding_hides_it():
    report = verdict(lambda x: cube(x) + 1e20, leaf(X))
    assert (report.verdict, report.culprit.op) == ("wrong", "cube")


def test_text_and_html():
    inputs = [leaf([1.0]).named(f"<b>{i}") for i in range(15)]
    report = verdict(lambda *xs: sum(xs) + cube(xs[-1]), *inputs)
    assert "and 5 more" in str(report)
    assert str(report).splitlines()[6].startswith("<b>14")
    assert len(report.table.rows) == 15
    assert "&lt;b&gt;14" in report._repr_html_()
    assert "<b>14" not in report._repr_html_()


@pytest.mark.parametrize("size", [0.37, 1.3, -250.1])
def test_a_value_that_is_wrapped_again_as_a_new_leaf_is_a_cut(size):
    def fn(x):
        return tg.tensor([x[0].item()], requires_grad=True) * 2

    x = tg.tensor([size, 2.0], dtype=tg.float64, requires_grad=True)
    culprit = tg.gradcheck(fn, x, raise_exception=False).culprit
    assert (culprit.op, culprit.mistake) == ("item", "cut dependence")


def clamped_through_data(x):
    y = x * 4
    y.data.clamp_(-1, 1)
    return y.sin()


def input_doubled_through_data(x):
    x.data *= 2
    return x.sin()


def overwritten_under_no_grad(x):
    y = x.exp()
    y[1] = 2 * y[1]
    with tg.no_grad():
        y[0] = 5.0
    return y


@pytest.mark.parametrize(
    ("fn", "line"),
    [
        (clamped_through_data, "y.data.clamp_(-1, 1)"),
        (input_doubled_through_data, "x.data *= 2"),
        (overwritten_under_no_grad, "y[0] = 5.0"),
    ],
)
def test_a_write_that_the_graph_does_not_see(fn, line):
    culprit = verdict(fn, leaf(X[0])).culprit
    assert (culprit.mistake, culprit.line) == ("cut dependence", line)
