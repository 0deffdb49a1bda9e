"""What the picture of a graph says."""

import gc
import io
import os
import subprocess
import sys

import numpy as np
import pygraphviz
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from matplotlib.image import imread

import tinygrad_mlp as tg
from tests.graphs import programs
from tests.viz.reading import (
    AWKWARD_NAMES,
    Page,
    Seen,
    leaf,
    neuron,
    see,
)
from tinygrad_mlp import nn


def test_a_node_shows_name_op_shape_dtype_value_and_gradient():
    y, _, _ = neuron()
    y.backward()
    seen = see(y)
    assert seen.node("y") == "y = tanh scalar float32 value 0.664 grad 1"
    assert seen.node("w") == "w [2] float32 value [0.5, 0.3] grad [1.118, -0.5591]"
    assert seen.node("x") == "x [2] float32 value [2, -1]"


def test_a_gradient_that_was_not_computed_is_not_shown():
    y, w, _ = neuron()
    assert "grad" not in see(y).all
    assert "call backward() first" in see(y, backward=True, color=True).all
    w.grad = tg.zeros(2)  # as zero_grad(set_to_none=False) leaves it
    assert "grad" not in see(y).all
    assert "grad [0, 0]" in see(w).all


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ([[1.0, 2.0], [3.0, 4.5]], "[2×2] float32 value 1 2 3 4.5"),
        (np.arange(100.0), "mean 49.5, sd 28.9"),
        (np.array([1e308, -1e308] * 10), "mean 0, sd 1e+308"),
        (np.arange(100), "0 to 99"),
        (np.arange(100) < 7, "7 True of 100"),
        (np.r_[np.nan, np.inf, -np.inf, np.ones(20)], "1 NaN, 2 inf of 23"),
        (np.zeros((0, 3)), "[0×3] float64 value empty"),
        (123456789, "value 123456789"),
    ],
)
def test_values_are_shown_whole_or_summarised(data, words):
    picture = tg.draw(tg.tensor(data, name="t"))
    assert words in Seen(picture).node("t")
    assert "requires_grad=True" in Seen(picture).all
    assert len(Page(picture).arrays) == 1


def test_each_kind_of_node_has_its_own_look():
    seen = see((leaf(1.0, "w") * tg.tensor(2.0, name="x") + 7).exp())
    assert len({seen.look(start)["fill"] for start in ("w", "x", "7", "mul", "exp")}) == 5


def test_an_operand_used_twice_has_two_edges_and_a_shared_constant_one_node():
    x, c = leaf([1.0, 2.0], "x"), tg.tensor([3.0, 4.0])
    assert see(x * x).between("x", "mul") == ["", ""]
    assert sorted(see(x - x).between("x", "sub")) == ["1st", "2nd"]
    assert see(x * c + c).titles["c"] == 1


@pytest.mark.parametrize(
    ("op", "function"),
    [
        ("sub", lambda a, b: b - a),
        ("pow", lambda a, b: b**a),
        ("matmul", lambda a, b: b @ a),
        ("stack", lambda a, b: tg.stack([b, a])),
    ],
)
def test_operand_order_is_shown_where_it_matters(op, function):
    seen = see(function(leaf([1.0, 2.0], "a"), leaf([3.0, 4.0], "b")))
    assert (seen.between("b", op), seen.between("a", op)) == (["1st"], ["2nd"])


def test_functions_are_one_op_unless_expanded():
    loss = nn.functional.mse_loss(leaf([1.0, 2.0], "p"), [0.0, 1.0])
    assert set(see(loss).titles) == {"p", "[0.0,", "loss"} and "= mse_loss" in see(loss).all
    expanded = see(loss, expand=True)
    assert "sub" in expanded.titles and "mse_loss" in expanded.frames


def test_modules_nest_and_depth_closes_them():
    model = nn.Sequential({"body": nn.MLP([3, 4, 4]), "head": nn.Linear(4, 2)})
    out = model(tg.randn(5, 3))
    whole = see(out)
    assert whole.frames == ["Sequential", "body: MLP"]
    assert "weight [4×3] bias [4]" in whole.node("0: Linear") and len(whole.nodes) == 5
    assert see(out, depth=1).frames == ["Sequential"]
    assert "36 parameters" in see(out, depth=1).node("body:")
    assert "46 parameters" in see(out, depth=0).node("out = Sequential")


def test_edges_carry_the_gradients_of_the_backward_flow():
    a, b = leaf(3.0, "a"), leaf(5.0, "b")
    y = a * b + a.square() * 2
    y.backward()
    seen = see(y.named("y"), backward=True)
    carried = sorted(words for tail, _, words in seen.edges if tail == seen.key("a"))
    assert sum(map(float, carried)) == a.grad.item() == 17 and "5" in carried
    assert [words for tail, _, words in seen.edges if tail == seen.key("b")] == ["3"]


def test_colour_darkens_with_the_size_of_the_gradient():
    sizes = {"a": 0.0, "b": 1e-4, "c": 1e-2, "d": 10.0}
    y = sum(leaf(1.0, name) * size for name, size in sizes.items())
    y.backward()
    seen = see(y, color=True)
    fills = [bytes.fromhex(seen.look(name)["fill"][1:]) for name in sizes]
    lightness = [np.dot(list(fill), [0.21, 0.72, 0.07]) for fill in fills]
    assert lightness[0] > lightness[2] > lightness[3] and lightness[1] > lightness[2]
    assert "gradient size" in seen.all


def test_a_recorded_pass_is_one_box_until_it_is_opened():
    x, t = leaf(0.5, "x"), leaf(2.0, "t")
    u = x.sin() * x * t
    slope, rate = tg.autograd.grad(u, (x, t), create_graph=True)
    (bend,) = tg.autograd.grad(slope.sum(), x, create_graph=True)
    (twist,) = tg.autograd.grad(rate, x, create_graph=True)
    seen = see([slope, rate, bend, twist])
    assert "∂u/∂x" in seen.all and "∂u/∂t" in seen.all and "∂ sin" not in seen.all
    assert f"value {4 * np.cos(0.5) - np.sin(0.5):.4g}" in seen.node("bend = ∂²u/∂x²")
    assert seen.node("twist = ∂²u/∂t∂x")
    assert "∂²u/∂x²" in see(bend, depth=1).frames and "∂ cos" in see(bend, depth=1).all
    assert {"∂ sin", "∂ cos"} <= set(see(bend, expand=True).frames)


def test_a_pass_within_a_module_stays_within_it():
    class Force(nn.Module):
        def __init__(self):
            self.net = nn.MLP([2, 4, 1], "tanh")

        def forward(self, q):
            energy = self.net(q).sum()
            return -tg.autograd.grad(energy, q, create_graph=True)[0]

    out = Force()(leaf([[1.0, 2.0]], "q"))
    assert see(out).frames == ["Force", "net: MLP"] and see(out).node("∂energy/∂q")
    assert len(see(out, depth=0).nodes) == 2


@pytest.mark.parametrize("inner", [lambda x: x**2, tg.tanh, lambda x: x / (x + 2)])
def test_no_boxes_overlap_among_many_frames(inner):
    x = leaf(0.5, "x")
    y = inner(x).sin()
    (slope,) = tg.autograd.grad(y, x, create_graph=True)
    (bend,) = tg.autograd.grad(slope, x, create_graph=True)
    graph = pygraphviz.AGraph(string=tg.draw([y, slope, bend], expand=True).source)
    graph.layout("dot")
    centres = np.array([node.attr["pos"].split(",") for node in graph], float)
    halves = 36 * np.array([[node.attr["width"], node.attr["height"]] for node in graph], float)
    overlaps = (abs(centres[:, None] - centres) < halves[:, None] + halves).all(-1)
    np.testing.assert_array_equal(overlaps, np.eye(len(centres), dtype=bool))


def test_the_rules_of_one_function_share_a_frame():
    x = leaf([1.0, 2.0], "x")
    (slope,) = tg.autograd.grad((x @ x).exp(), x, create_graph=True)
    assert see(slope, expand=True).frames.count("∂ matmul") == 1


def test_a_custom_function_shows_only_the_users_operands():
    x = leaf([1.0, 2.0], "x")
    y = tg.checkpoint(lambda x: x.sin() * x, x).sum()
    y.backward()
    picture = tg.draw(y, backward=True)
    assert set(Seen(picture).titles) == {"x", "checkpoint", "y"}
    page = Page(picture)
    assert page.parts[page.find("checkpoint")]["inputs"] == [page.find("x")]
    assert not y.grad_fn.released


def test_a_released_graph_says_so():
    old, _, _ = neuron()
    old.backward()
    before = tg.draw(old)
    neuron()[0].backward()
    after = tg.draw(old, backward=True)
    assert "released" in Seen(after).all and "not kept" in Seen(after).node("mul")
    assert "released" in Page(after).steps[0][-1]
    assert len(Page(before).steps) == 6  # a picture keeps what it saw


def test_a_picture_is_not_changed_by_later_training():
    y, w, _ = neuron()
    y.backward()
    picture = tg.draw(y)
    page = picture.html()
    with tg.no_grad():
        w -= w.grad
        w.grad.zero_()
    assert picture.html() == page


@settings(max_examples=25)
@given(programs(kinks=True, writes=True), st.booleans(), st.booleans(), st.integers(1, 60))
def test_drawing_changes_nothing(program, differentiated, fold, max_nodes):
    drawn, plain = program.tensors(), program.tensors()
    loss, calls = program(*drawn), []
    drawn[0].register_hook(calls.append)
    if differentiated:
        loss.backward()
    picture = tg.draw(loss, backward=True, color=True, fold=fold, max_nodes=max_nodes)
    assert Seen(picture).nodes and Page(picture).steps
    assert len(calls) == differentiated
    loss.backward()
    program(*plain).backward()
    for ours, expected in zip(drawn, plain, strict=True):
        np.testing.assert_array_equal(ours.grad, expected.grad * (1 + differentiated))


@pytest.mark.parametrize("name", AWKWARD_NAMES)
def test_awkward_names_are_shown_literally(name):
    model = nn.Sequential({name: nn.Linear(1, 1)})
    seen = see(model(leaf([[1.0]], name)).named(name))
    assert seen.texts.count(name) == 2
    assert f"{name}: " in seen.texts


@settings(max_examples=100)
@given(st.text(st.characters(), min_size=1, max_size=8) | st.text("<>&;#\\\"'{}|Nl ", min_size=1))
@example("x" * 20_000)
@example("\ud800\x00\n")
def test_any_name_is_shown_as_text(name):
    picture = tg.draw(leaf(1.0, name).exp())
    seen, in_page = Seen(picture), Page(picture).parts[1]["name"]
    assert len(seen.nodes) == 2 and picture.html().count("</script>") == 2
    assert in_page.isprintable() and picture.text().count("\n") == 1
    if name.isprintable() and len(name) <= 80:
        assert name in seen.texts and name == in_page


@pytest.mark.parametrize(
    ("suffix", "start"),
    [
        ("svg", b"<svg"),
        ("PNG", b"\x89PNG"),
        ("pdf", b"%PDF"),
        ("dot", b"digraph"),
        ("html", b"<!d"),
    ],
)
def test_saving_in_each_format(tmp_path, suffix, start):
    path = tmp_path / "new folder" / f"größe.{suffix}"
    assert tg.draw(neuron()[0]).save(str(path)) == path
    assert path.read_bytes().startswith(start)


def test_a_very_long_picture_still_makes_a_png(tmp_path):
    y = leaf(1.0, "x")
    for _ in range(300):
        y = y.sin()
    assert 10_000 < imread(tg.draw(y, fold=False).save(tmp_path / "long.png")).shape[0] <= 16_000


def test_rendering_needs_no_program_on_the_path(tmp_path):
    code = "import tinygrad_mlp as tg; y = tg.tensor(1.0, requires_grad=True).exp()\n"
    code += "for end in ('svg', 'png', 'pdf'): tg.draw(y).save('y.' + end)"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | {"PATH": ""})
    assert [path.stat().st_size > 1000 for path in tmp_path.glob("y.*")] == [True] * 3


def test_notebooks_get_svg_and_terminals_a_tree():
    x = leaf(2.0, "x")
    square = x * x
    picture = tg.draw({"y": (square + square.sin()).named("y")}, direction="TB")
    assert picture._repr_svg_().startswith("<svg") and "rankdir=TB" in picture.source
    assert str(picture).splitlines() == [
        "y = add  scalar float32  value 3.243",
        "├─ square = mul #1  scalar float32  value 4",
        "│  ├─ x #2  scalar float32  value 2",
        "│  └─ x #2 (see above)",
        "└─ sin  scalar float32  value -0.7568",
        "   └─ square = mul #1 (see above)",
    ]


@pytest.mark.parametrize("subject", [np.ones(3), 1.0, [], len, [tg.ones(1), None]])
def test_what_cannot_be_drawn_is_refused(subject):
    with pytest.raises(TypeError, match="draw needs a Tensor"):
        tg.draw(subject)


def test_bad_options_and_formats_are_refused(tmp_path):
    y = neuron()[0]
    for options in (
        {"depth": -1},
        {"depth": 1.5},
        {"max_nodes": 0},
        {"direction": "up"},
        {"max_bytes": 0},
    ):
        with pytest.raises(ValueError, match=next(iter(options))):
            tg.draw(y, **options)
    with pytest.raises(TypeError, match="colour"):
        tg.draw(y, colour=True)
    with pytest.raises(ValueError, match=r"\.svg, \.png"):
        tg.draw(y).save(tmp_path / "y.jpg")
    assert not list(tmp_path.iterdir()) and gc.isenabled()


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_text_prints_in_any_encoding(encoding, monkeypatch):
    model, x = nn.MLP([2, *[3] * 20, 1]), leaf([[1.0, 2.0]], "größe θ")
    (slope,) = tg.autograd.grad(model(x), x, create_graph=True)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding, write_through=True))
    for shown in tg.summary(model, x), tg.draw(slope), tg.draw(slope).text(), tg.draw(model):
        print(shown)
    written = sys.stdout.buffer.getvalue().decode(encoding)
    assert "-----" in written and "`- " in written and "\\u03b8" in written and "->" in written


def test_only_svg_png_and_pdf_need_graphviz(tmp_path):
    (tmp_path / "pygraphviz.py").write_text(
        "raise ImportError('libgobject-2.0.so.0: no such file')"
    )
    code = """if True:
        import tinygrad_mlp as tg
        model = tg.nn.MLP([2, 3, 1])
        picture = tg.draw(model(tg.ones(1, 2)))
        str(tg.summary(model)), str(picture), str(tg.draw(model)), picture.explore()
        picture.save("graph.html"), picture.save("graph.dot")
        assert picture._repr_svg_() is None
        picture.save("graph.png")
    """
    run = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert "libgobject" in run.stderr.splitlines()[-1] and "apt install" in run.stderr
    assert {path.suffix for path in tmp_path.glob("graph.*")} == {".html", ".dot"}
