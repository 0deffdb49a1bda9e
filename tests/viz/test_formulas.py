"""The page's formulas read as a textbook's do, and compute what the engine's rules compute."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tests.ops.cases import calls
from tests.viz.reading import Page, failed_check, leaf
from tinygrad_mlp.core.record import apply
from tinygrad_mlp.export.syntax import formula
from tinygrad_mlp.ops import TABLE
from tinygrad_mlp.viz.explorer.mathml import typeset
from tinygrad_mlp.viz.explorer.terms import RESULT, Terms, operands_of
from tinygrad_mlp.viz.graph.gradients import operand_gradients
from tinygrad_mlp.viz.graph.snapshot import Snapshot

SHAPES = {"a": (2, 3), "y": (2, 3), "X": (5, 2, 3), "W": (4, 3), "b": (4,), "v": (3,)}


@pytest.mark.parametrize(
    ("code", "rules"),
    [
        ("a ** 2", {"a": "2 · g ⊙ a"}),
        ("a * a", {"a": "2 · g ⊙ a"}),
        ("a ** y", {"a": "g ⊙ y ⊙ a^(y − 1)", "y": "g ⊙ out ⊙ log(a)"}),
        ("a - y", {"a": "g", "y": "− g"}),
        ("a.mean()", {"a": "g/6 for each element"}),
        ("a.tanh()", {"a": "g ⊙ (1 − out^2)"}),
        ("a.relu()", {"a": "g ⊙ [out ≠ 0]"}),
        ("a.norm()", {"a": "g · a/out"}),
        ("a.softmax(1)", {"a": "out ⊙ (g − ∑_(dim 1) g ⊙ out)"}),
        ("a.log_softmax(1)", {"a": "g − exp(out) ⊙ (∑_(dim 1) g)"}),
        ("W @ v", {"W": "g v^T", "v": "W^T g"}),
        ("F.linear(a, W, b)", {"a": "g W", "W": "g^T a", "b": "∑_(dim 0) g"}),
        ("F.linear(X, W, b)", {"X": "g W", "W": "g^T X", "b": "∑_(dim 0) g"}),
        ("F.linear(a, W)", {"a": "g W", "W": "g^T a"}),
        ("F.mse_loss(a, y.detach().named('t'))", {"a": "2 · g/6 ⊙ (a − t)"}),
        ("F.cross_entropy(a, labels)", {"a": "g/2 · (softmax_(dim 1)(a) − onehot(labels))"}),
        ("a[:, 1]", {"a": "g at [:, 1] and 0 elsewhere"}),
    ],
)
def test_rules_read_as_in_a_textbook(code, rules):
    names = {name: leaf(tg.rand(shape), name) for name, shape in SHAPES.items()}
    out = eval(code, {"F": F, "labels": tg.tensor([0, 2], name="labels"), **names})
    page = Page(tg.draw(out.named("out")))
    assert page.rules(next(part["title"] for part in page.parts if "slots" in part)) == rules


def evaluated(term, values, g):
    if term.name == "value":
        return values[term.params]
    if not term.args:
        return g if term.name == "gradient" else term.params
    op, args = TABLE[term.name], [np.asarray(evaluated(x, values, g)) for x in term.args]
    if not op.kinds and op.family != "index":  # a formula takes a condition as 0 or 1
        args = [x.astype(float) for x in args]
    return np.asarray(op.forward(*args, **term.params))


@pytest.mark.parametrize("op", [x for x in TABLE.values() if any(x.rules) or x.joint], ids=repr)
@settings(max_examples=3)
@given(data=st.data())
def test_the_formulas_of_each_op_give_what_its_rules_give(op, data):
    args, params = data.draw(calls(op))
    out = apply(op, *(tg.tensor(x, requires_grad=x.dtype.kind == "f") for x in args), **params)
    assume(out.requires_grad)
    (vertex,) = Snapshot([out]).ops
    terms, slots = Terms([vertex]), [position for _, position in operands_of([vertex])]
    values = {slot: args[position] for slot, position in enumerate(slots)} | {RESULT: vertex.value}
    g = np.random.default_rng(0).normal(size=out.shape)
    expected, rules = operand_gradients(vertex, g), terms.gradients()
    assert {slots[slot] for slot in rules} == set(expected) and typeset(terms.forward)
    for slot, term in rules.items():
        assert typeset(term, True)
        with np.errstate(all="ignore"):
            found = evaluated(term, values, g)
        np.testing.assert_allclose(found, expected[slots[slot]], 1e-7, 1e-9)


def test_a_users_rule_is_typeset_and_quoted():
    page = Page(tg.draw(failed_check()))
    assert page.rules("cube") == {"?": "2 · g ⊙ ?^2"}
    assert "g * 2 * x ** 2" in [found.get("source") for found in page.formulas]


def test_a_rule_that_runs_only_on_arrays_is_quoted():
    cube = tg.primitive(lambda x: x**3)
    cube.defvjp(
        lambda g, out, x: g * 3 * np.vectorize(lambda a: a.item() ** 2, "f")(x.view(np.ndarray))
    )
    page = Page(tg.draw(cube(leaf([1.0, 2.0], "x"))))
    assert page.formulas[0]["rules"] == {} and "np.vectorize" in page.formulas[0]["source"]


def test_source_is_quoted_from_the_right_lambda():
    first, second = (lambda g, out, a, b: g * b), (lambda g, out, a, b: (lambda: g * a)())
    assert (formula(first), formula(second)) == ("g * b", "(lambda: g * a)()")
    assert formula(eval("lambda g, out, x: g")) == "<lambda>(g, …)"
    assert formula(np.multiply) == "multiply(g, …)"


def test_a_hook_that_changed_a_gradient_is_respected():
    h = leaf(2.0, "x") * 3
    h.register_hook(lambda g: g * 10)
    y = h + 1
    y.backward()
    page = Page(tg.draw(y))
    assert page.array(page.steps[-1][1]) == 30


def test_a_rule_that_raises_ends_the_steps_with_its_error():
    y = tg.primitive(np.cbrt)(leaf(8.0, "x"))
    assert "no derivative" in Page(tg.draw(y)).steps[-1][-1]
