"""The wrong line of a hand-written backward pass is named, or none is."""

import cProfile
import pickle
import sys
from collections import Counter

import numpy as np
import pytest
import scipy.stats

import tinygrad_mlp as tg
from tests.check import programs
from tests.check.bugs import BUGS, as_cell, check
from tests.check.cases import verdict
from tinygrad_mlp.check.lines.running import Hooks, Sources

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(5, 3)), RNG.normal(size=(3, 3))


def bug(program, text):
    return next(each for each in BUGS if each.program == program and text in each.text + " ")


def test_a_script_that_a_tool_runs_is_the_users(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", cProfile)
    planted = bug("objects", "return s * (1 + s)")
    assert check(planted.load()).culprit.site.line == planted.line


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "text", "mistake", "expression"),
    [
        ("two_layers", "dscores /= D", "constant factor", "dscores /= N"),
        ("two_layers", "dz1 = da1  ", "missing step", "da1 * (1 - a1 * a1)"),
        ("two_layers", '["b2"] = dscores', "constant factor", "dscores.sum(axis=0)"),
        ("columns", "m = X.shape[0]", "wrong index", "m = X.shape[1]"),
        ("modular", "dz2 = dh2", "missing step", None),
        ("objects", "return s * (1 + s)", "flipped sign", "s * (1 - s)"),
        ("objects", "dsigmoid(self.a)", "wrong variable", "delta = grad * dsigmoid(self.z)"),
        ("layer_norm", "centre = dnorm.sum", "mean and sum mixed up", None),
        ("recurrent", "dnext = Whh @ draw", "transposed", "Whh.T @ draw"),
        ("recurrent", "dby = dy", "overwritten instead of accumulated", "dby += dy"),
        ("embedding", "dU[words] += du", "overwritten instead of accumulated", None),
        ("attention", '"btd,bte->de", x, dq),', "wrong variable", None),
    ],
)
def test_lines_and_mistakes(program, text, mistake, expression):
    planted = bug(program, text)
    culprit = check(planted.load()).culprit
    assert (culprit.site.line, culprit.line) == (planted.line, planted.text.strip())
    assert culprit.mistake == mistake
    assert expression in (None, culprit.expression)


def test_the_report_has_the_sentence_the_table_and_the_graph():
    planted = bug("two_layers", "(1 - a1)")
    report = check(planted.load())
    culprit = report.culprit
    assert "dz1 should be the gradient of z1, which is `da1 * (1 - a1 ** 2)`" in str(report)
    assert (culprit.variable, culprit.gradient_of, culprit.node.name) == ("dz1", "z1", "z1")
    rows = {row.name: (row.meaning, row.status) for row in report.variables}
    assert rows["da1"] == ("gradient of a1", "right")
    assert rows["dz1"] == ("gradient of z1", "wrong")
    assert rows["grads['W1']"][1] == "affected"
    assert "<td>gradient of a1</td>" in report._repr_html_()
    assert report.output.requires_grad
    assert str(pickle.loads(pickle.dumps(report))) == str(report)


def test_where_two_lines_could_be_at_fault_neither_is_named():
    culprit = check(bug("batch_norm", "var, std, gamma").load()).culprit
    assert (culprit.site, culprit.line) == (None, None)
    assert "No line is named: the mistake seems to be in line" in culprit.explanation


def test_of_two_wrong_lines_one_is_named_and_the_other_is_mentioned():
    def backward(dout, cache):
        x, w = cache
        dx = dout @ w
        dw = 2 * x.T @ dout
        return dx, dw

    culprit = verdict(lambda x, w: (x @ w, (x, w)), X, W, backward=backward).culprit
    assert culprit.line == "dx = dout @ w"
    assert "Other gradients are wrong" in culprit.explanation


def test_code_that_cannot_be_followed_names_the_inputs():
    def off_the_graph(x):
        return np.sum(x**2) + np.sum(
            scipy.stats.rankdata(x.tolist()) * np.array(x.tolist()).ravel()
        )

    unsaved = {"np": np}
    exec("f = lambda x: np.sum(x**2)\ng = lambda x: 3 * x", unsaved)
    for f, g in (off_the_graph, lambda x: 3 * x), (unsaved["f"], unsaved["g"]):
        culprit = verdict(f, X, grad=g).culprit
        assert culprit.line is None
        assert "The wrong gradients are those of x. No line is named" in culprit.explanation


def test_cells_inheritance_private_names_and_prints(capsys):
    cell = as_cell(
        "from numpy import tanh, zeros\n"
        "class Base:\n"
        "    def forward(self, x):\n"
        "        self.__y = zeros(x.shape)\n"
        "        self.__y[:] = tanh(x)\n"
        "        return self.__y\n"
        "    def backward(self, g):\n"
        "        print('backward')\n"
        "        return g * (1 - self.__y)\n"
        "class Layer(Base):\n"
        "    def backward(self, g, i=0):\n"
        "        while i < 1:\n"
        "            g, i = super().backward(g), i + 1\n"
        "        return g\n",
        "<a cell>",
    )
    layer, code = cell["Layer"](), cell["Base"].backward.__code__
    culprit = verdict(layer.forward, X[0], backward=layer.backward).culprit
    assert culprit.site == ("<a cell>", 9, "backward")
    assert (vars(layer), cell["Base"].backward.__code__) == ({}, code)
    assert capsys.readouterr().out.count("backward") < 20


def test_trying_edits_leaves_the_users_data_alone():
    data = X.copy()

    def gradient(w):
        scaled = 2 * data
        scaled *= np.cos(data @ w) ** 3
        return data.T @ scaled

    assert verdict(lambda w: np.sum(np.sin(data @ w)), W, grad=gradient).verdict == "wrong"
    assert np.array_equal(data, X)


def test_gradients_are_followed_through_lists_and_into_buffers():
    def forward(x, w):
        y = np.zeros((2, 3))
        for t in range(2):
            y[t, :2] = np.tanh(x[t] @ w)[:2]
        return y, (x, w, y)

    def backward(dy, cache):
        x, w, y = cache
        dz, parts, totals = np.zeros((2, 3)), [np.zeros((2, 3)), np.zeros((3, 3))], [0, 0]
        for t in range(2):
            dz[t, :2] = dy[t, :2] * (1 + y[t, :2] ** 2)
        parts[0][...], parts[1][...] = dz @ w.T, x.T @ dz
        for i, part in enumerate(parts):
            totals[i] += part
        return totals

    assert verdict(forward, X[:2], W, backward=backward).culprit.line.startswith("dz[t, :2] =")


def test_a_line_is_not_blamed_because_the_next_would_have_nothing_to_do():
    def backward(g, p):
        dx = p * g
        total = dx.sum(axis=1, keepdims=True)
        dx -= 2 * p * total
        return dx

    culprit = verdict(lambda x: (programs.softmax(x),) * 2, X, backward=backward).culprit
    assert culprit.line == "dx -= 2 * p * total"


def test_a_mask_of_nothing_and_a_branch_that_is_not_taken():
    def masked(g, x):
        mask = x > 100
        return g * mask

    def skipped(w, decay=0.1):
        g = np.cos(w)
        if decay < 0:
            g += 2 * decay * w
        return g

    assert verdict(lambda x: np.maximum(x, 0), X, backward=masked).culprit.line == "mask = x > 100"
    culprit = verdict(lambda w: np.sum(np.sin(w) + 0.1 * w**2), W, grad=skipped).culprit
    assert culprit.line == "if decay < 0:"


def test_a_line_is_not_blamed_for_a_later_factor_or_an_earlier_bound():
    mask = np.array([1.0, 0, 1, 1, 0])[:, None]

    def masked(x):
        dx = np.cos(x)
        dx /= 10
        dx *= mask
        return dx

    def looped(x, rows=5):
        dx = np.zeros_like(x)
        count = len(x) - 5
        for i in range(count):
            dx[i] = np.cos(x[i])
        return dx

    culprit = verdict(lambda x: np.sum(np.sin(x) * mask) / 5, X, grad=masked).culprit
    assert culprit.line in (None, "dx /= 10")
    culprit = verdict(lambda x: np.sum(np.sin(x)), X, grad=looped).culprit
    assert culprit.line in (None, "count = len(x) - 5")


def test_an_edit_cannot_ask_for_all_the_memory():
    def gradient(x):
        counts = np.arange(20, 35)
        return np.tile(counts, 1).reshape(x.shape) * np.sin(x) ** 3

    assert verdict(lambda x: np.sum(np.sin(x)), X, grad=gradient).verdict == "wrong"
    with pytest.raises(MemoryError, match="too large"):
        Hooks(Sources(), {}).call(np.tile, 1, [1000, 1000, 200])


def test_under_replay():
    with tg.accelerate():
        assert check(bug("two_layers", "(1 - a1)").load()).culprit.gradient_of == "z1"


@pytest.mark.slow
def test_planted_bugs():
    """A third of those that benchmarks/hand_written.py runs."""
    found = Counter()
    for planted in BUGS[::3]:
        report = check(planted.load())
        assert report.verdict == "wrong", str(planted)
        site = report.culprit.site
        assert site is None or site.line == planted.line, str(planted)
        found[site is not None] += 1
    assert found[True] >= 0.85 * found.total()
    assert {planted.program for planted in BUGS[::3]} == {p.__name__ for p in programs.PROGRAMS}
