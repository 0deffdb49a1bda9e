"""Large graphs make small pictures, which keep every dependence and invent none."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tinygrad_mlp as tg
from tests.viz.random_models import dependences, models
from tests.viz.reading import (
    Page,
    Seen,
    classifier,
    gallery_models,
    irregular,
    leaf,
    see,
    unrolled,
)
from tinygrad_mlp import nn
from tinygrad_mlp.core.backward import ancestors
from tinygrad_mlp.viz.graph.diagram import Diagram, frames_round, parameters_of
from tinygrad_mlp.viz.graph.items import groups_in, holders, members
from tinygrad_mlp.viz.graph.overview import Options
from tinygrad_mlp.viz.graph.scene import Scene


def fits_a_screen(seen):
    return max(seen.size) < 1800 and seen.scale > 0.9


def test_repeated_layers_fold_into_one_frame():
    model, loss = classifier([4, *[8] * 49, 3], activation="tanh")
    loss.backward()
    seen = see(loss, backward=True, color=True)
    assert "×48" in seen.frames and len(seen.nodes) == 8
    first, last = (np.sqrt(np.mean(model.layers[i].weight.grad.numpy() ** 2)) for i in (1, 48))
    assert f"weight [8×8] grad rms {first:.3g} … {last:.3g}" in seen.node("2 … 96: Linear")
    assert see(loss, fold=False).all.count("Linear") == 50


def test_an_unrolled_loop_folds_with_an_edge_to_the_next_turn():
    picture = tg.draw(unrolled(100))
    seen = Seen(picture)
    assert seen.frames == ["×100"] and "100 of [4×6]" in seen.node("tg.randn(4, 6)")
    assert seen.between("h = tanh", "matmul") == ["1st next turn"]
    assert seen.between("W", "matmul") == ["2nd"]
    assert "tanh ×100" in picture.text()


def test_small_graphs_fold_only_on_request():
    assert see(unrolled(3)).frames == []
    assert see(unrolled(3), fold=True).frames == ["×3"]


def test_loops_within_loops():
    y = leaf(1.0, "x")
    for _ in range(20):
        for i in range(5):
            y = y * (1 + i / 100)
        y = y.sin()
    seen = see(y)
    assert seen.frames == ["×20", "×5"] and seen.node("1") == "1 … 1.04"


def test_projections_of_one_input_are_branches_and_not_a_loop():
    attention = gallery_models()["Attention"](8, 2)
    x = tg.randn(2, 6, 8)
    seen = see(attention(x), fold=True)
    assert "×3" not in seen.frames and "next turn" not in seen.all
    assert all(name in seen.all for name in ("query", "key", "value"))
    assert sum(tail == seen.key("x") for tail, *_ in seen.edges) == 3


def test_many_branches_share_a_box_that_is_no_loop():
    heads, x = nn.ModuleList(nn.Linear(4, 2) for _ in range(64)), tg.randn(3, 4)
    seen = see(tg.cat([head(x) for head in heads], 1))
    assert fits_a_screen(seen) and "×64" not in seen.all and "next turn" not in seen.all


def test_lines_that_are_written_out_are_no_loop():
    seen = see(gallery_models()["rk4"]())
    assert seen.frames == ["×50"] and all(seen.node(f"k{i} = f") for i in (1, 2, 3, 4))


@pytest.mark.parametrize("name", ["gpt", "pinn", "rk4", "vae", "lstm", "flow"])
def test_real_models_fit_a_screen_and_still_show_their_parts(name):
    seen = see(gallery_models()[name]())
    assert fits_a_screen(seen) and 6 <= len(seen.nodes) <= 25


def test_a_scalar_network_in_the_manner_of_micrograd_fits_a_screen():
    sizes = [(2, 8), (8, 8), (8, 1)]
    weights = [[[leaf(0.1, None) for _ in range(n)] for _ in range(m)] for n, m in sizes]
    losses = []
    for point in np.random.default_rng(0).normal(size=(12, 2)).tolist():
        for layer in weights:
            point = [sum(w * x for w, x in zip(row, point, strict=True)).tanh() for row in layer]
        losses.append((point[0] - 1) ** 2)
    assert fits_a_screen(see(sum(losses)))


def test_modules_close_to_fit_and_open_on_request():
    out = nn.Sequential(*[nn.MLP([i + 1, 30 + i, 60 + i, i + 2]) for i in range(12)])(
        tg.randn(2, 1)
    )
    assert fits_a_screen(see(out)) and "depth= or max_nodes=" in see(out).all
    assert see(out, depth=2).all.count("Linear") == 36


def test_a_graph_with_no_pattern_shows_its_ends():
    y, _ = irregular(2000)
    seen = see(y)
    assert fits_a_screen(seen) and seen.node("x") and "ops" in seen.all
    longer = tg.draw(y, max_nodes=40)
    assert 30 < len(Seen(longer).nodes) <= 40
    assert "(see below)" in longer.text() and max(map(len, longer.text().splitlines())) < 180


def test_an_op_with_thousands_of_operands():
    y = tg.stack([leaf(float(i), f"p{i}") for i in range(3000)]).sum()
    y.backward()
    picture = tg.draw(y, backward=True)
    assert fits_a_screen(Seen(picture)) and "p2999" in Seen(picture).all
    assert Page(picture).find("p1500") and len(picture.html()) < 2e6


def test_beyond_the_limit_on_ops_the_named_and_the_faulty_keep_their_numbers(monkeypatch):
    monkeypatch.setattr("tinygrad_mlp.viz.explorer.page.MOST_OPS", 200)
    y = x = leaf(0.5, "x")
    for i in range(1000):
        y = y.sin() if i != 600 else y + (y - y.detach()).sqrt()
        y.name = "middle" if i == 400 else None
    y.backward()
    page = Page(tg.draw(y))
    assert sum(part["kind"] == "op" for part in page.parts) == 1002
    assert sum(part.get("omitted", False) and part["kind"] == "op" for part in page.parts) > 790
    assert 0 < page.array(page.parts[page.find("middle")]["value"]) < 0.5
    assert page.array(page.parts[page.remarks[0]["part"]]["value"]) == 0
    np.testing.assert_equal(page.array(page.steps[-1][1]), x.grad.item())


def test_a_page_keeps_to_its_size_and_values_come_first():
    _, loss = classifier([64] * 21, activation="tanh")
    loss.backward()
    whole, light = tg.draw(loss), tg.draw(loss, max_bytes=6e5)
    assert len(light.html().encode()) < 6e5 < len(whole.html().encode())
    assert all("start" in array for array in Page(whole).arrays)
    page = Page(light)
    assert all("start" in page.arrays[x["value"]] for x in page.parts if x["kind"] == "op")


@settings(max_examples=60)
@given(models(), st.booleans(), st.randoms(use_true_random=False), st.sampled_from([0.5, 0.9, 1]))
def test_closing_folding_and_opening_keep_every_dependence_and_invent_none(model, fold, rng, share):
    loss = model.loss()
    outline = Scene([loss], Options(fold=fold)).overview.outline
    groups = [*groups_in(outline.root)]
    groups += [
        x
        for group in groups
        for bundle in group.leaves
        if bundle.kind == "leaves"
        for x in groups_in(bundle)
    ]
    diagram = Diagram(outline, {group for group in groups if rng.random() < share})

    # Each op is in one item of one box. A leaf without a box lies in the group that holds it.
    items = {item: box for box in diagram.boxes for item in box.items}
    inside = [(x, item) for item in items for x in members(item)]
    ops = [x.node for x, _ in inside if x.op]
    assert sorted(map(id, ops)) == sorted(id(x) for x in ancestors([loss.grad_fn]) if x.op)
    item_of = {x.node: item for x, item in inside}
    owned = {x._node for x in model.parameters()}
    for x in outline.graph.leaves():
        if x.differentiable and x.node not in owned:
            item_of.setdefault(x.node, next(y for y in (x, *holders(x)) if y in items))

    expected = set()
    for source, reader in dependences(loss):
        if source in owned:
            assert source in [x.node for x in parameters_of(item_of[reader])]
        elif item_of[source] is not item_of[reader]:
            expected.add((item_of[source], item_of[reader]))
    drawn = [a for a in diagram.arrows if any(x.inputs[i].differentiable for _, x, i in a.uses)]
    assert {(a.tail, a.head) for a in drawn} == {(items[a], items[b]) for a, b in expected}

    # What a loop shows once holds in each of its turns, and each turn does read the one before.
    for arrow in drawn:
        if arrow.tail.rank >= 0 and not arrow.loops and arrow.tail.frame is arrow.head.frame:
            assert set(zip(arrow.tail.items, arrow.head.items, strict=True)) <= expected
    for loop in {x for box in diagram.boxes for x in frames_round(box.frame) if x.kind == "repeat"}:
        turns = [{x.node for x in members(turn)} for turn in loop.groups[0].children]
        for before, after in itertools.pairwise(turns):
            assert any(not before.isdisjoint(node.parents) for node in after)
        assert any(arrow.loops for arrow in drawn if loop in frames_round(arrow.head.frame))


@settings(max_examples=12)
@given(models())
def test_any_model_fits_a_screen_and_the_numbers_in_its_page_are_the_engines(model):
    loss = model.loss()
    before = Page(tg.draw(loss))
    loss.backward()
    picture = tg.draw(loss)
    assert max(Seen(picture).size) < 1800 and Seen(picture).scale > 0.75
    nodes = ancestors([loss.grad_fn])
    for page in before, Page(picture):
        assert len(page.steps) == len(nodes)
        totals = {}
        for node, (i, incoming, shares) in zip(nodes, page.steps, strict=True):
            gradient = node.gradient if node.op else node.grad.numpy()
            np.testing.assert_array_equal(page.array(incoming), gradient, strict=True)
            np.testing.assert_array_equal(page.array(page.parts[i]["grad"]), gradient)
            np.testing.assert_array_equal(totals.get(i, 1), gradient)
            if node.op:
                np.testing.assert_array_equal(page.array(page.parts[i]["value"]), node.value)
            for source, part, total in shares:
                added = totals.get(source, 0) + page.array(part)
                totals[source] = page.array(total)
                np.testing.assert_allclose(totals[source], added, 1e-5, 1e-6 * abs(added).max())


def test_a_wide_graph_of_few_steps_runs_across_and_hides_nothing():
    x = leaf(0.5, "x")
    seen = see([x * i for i in range(5)] + [x.sin(), x.cos(), x.exp(), x.tanh(), -x])
    assert fits_a_screen(seen) and len(seen.nodes) == 16
