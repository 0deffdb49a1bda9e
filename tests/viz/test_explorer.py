"""The HTML explorer, driven in a headless browser."""

import shutil

import numpy as np
import pytest
from hypothesis import given, settings

import tinygrad_mlp as tg
from tests.graphs import programs
from tests.viz.reading import (
    AWKWARD_NAMES,
    classifier,
    failed_check,
    irregular,
    leaf,
    neuron,
    page_data,
    unrolled,
)
from tinygrad_mlp.core.backward import reverse_order
from tinygrad_mlp.export.syntax import formula
from tinygrad_mlp.ops import TABLE

BROWSERS = "chromium", "chromium-browser", "google-chrome"
QUIET = "gpu", "quic", "background-networking", "component-update", "sync"
READ_TABLES = "tables => tables.map(t => [...t.querySelectorAll('td')].map(td => td.textContent))"


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, BROWSERS)), None)
    if program is None:
        pytest.skip("Chromium is not on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{feature}" for feature in QUIET)]
        yield playwright.chromium.launch(executable_path=program, args=flags)


@pytest.fixture
def explore(browser, tmp_path):
    """Opens a picture. The test fails if the page logs anything or asks for another file."""
    page, complaints, path = browser.new_page(), [], tmp_path / "graph.html"
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(str(error)))
    page.on("request", lambda r: r.url == path.as_uri() or complaints.append(r.url))

    def open_picture(subject, **options):
        page.goto(tg.draw(subject, **options).save(path).as_uri())
        return page

    yield open_picture
    page.close()
    assert complaints == []


def tables(page, selector):
    return [list(map(float, t)) for t in page.eval_on_selector_all(selector, READ_TABLES)]


def rounded(array):
    return [float(f"{x:.4g}") for x in np.asarray(array).ravel()]


def titles(page, selector=".node"):
    return page.locator(f"{selector} .title").all_text_contents()


@pytest.mark.parametrize("before_backward", [True, False])
def test_stepping_shows_the_engines_numbers_in_the_engines_order(explore, before_backward):
    w, b = leaf([[0.5, -1.0], [2.0, 0.25]], "w"), leaf([0.1, -0.2], "b")
    z = (tg.tensor([[1.0, 2.0], [0.5, -1.0]]) @ w + b).named("z")
    h = z.tanh().named("h")
    loss = ((h * h).named("square") - (z / b).named("ratio")).named("gap").sum().named("loss")
    arrivals = []
    for node in reverse_order([loss.grad_fn]):
        node.hooks = {0: lambda g, node=node: arrivals.append((node.name, rounded(g)))}
    if not before_backward:
        loss.backward()
    page = explore(loss)
    if before_backward:
        loss.backward()

    totals = {}
    for i, (name, gradient) in enumerate(arrivals):
        page.click("#next") if i % 2 else page.keyboard.press("ArrowRight")
        title = page.inner_text("h2")
        assert title.split(" = ")[0] == (name or "matmul") and titles(page, ".current") == [title]
        assert tables(page, ".incoming") == [gradient]
        assert totals.get(title, gradient) == gradient
        targets = page.locator(".target").all_text_contents()
        for target, part, total in zip(
            targets, tables(page, ".part"), tables(page, ".total"), strict=True
        ):
            np.testing.assert_allclose(total, np.add(totals.get(target, 0), part), rtol=3e-3)
            totals[target] = total
        assert page.locator(".edge.flowing").count() == len(targets)
    assert (totals["w"], totals["b"]) == (rounded(w.grad), rounded(b.grad))
    assert page.is_disabled("#next") and page.inner_text("#counter") == "9 of 9"


def test_a_step_shows_the_rule_and_can_be_taken_back(explore):
    page = explore(neuron()[0])
    page.keyboard.press("End")
    page.keyboard.press("Home")
    page.click("#next")
    page.click("#next")
    page.keyboard.press("ArrowLeft")
    assert page.inner_text(".formula") == "g * (1 - out * out)"
    assert "out here stands for this result: 0.664" in page.inner_text(".share")
    page.click("#reset")
    assert page.is_disabled("#previous")


def test_clicking_a_node_shows_its_values_histogram_and_line(explore):
    w = leaf(np.linspace(-1, 1, 100), "w")
    y = w.exp().named("y")
    page = explore(y.sum())
    page.click(".node:has-text('y = exp')")
    assert tables(page, "#panel .value") == [rounded(y.detach()[:5])]
    assert page.inner_text("#panel .grad") == "not computed"
    assert page.inner_text(".line") == 'y = w.exp().named("y")'
    counts = page.eval_on_selector_all(".histogram div", "bars => bars.map(bar => +bar.title)")
    assert counts == np.histogram(y.detach().numpy(), 20)[0].tolist()


def test_modules_open_and_close_and_no_boxes_overlap(explore):
    page = explore(classifier([4, 8, 8, 3])[1])
    assert "0.weight" in titles(page)
    page.click(".frame .title:has-text('0: Linear')")
    assert "0.weight" not in titles(page) and "⊞ 0: Linear" in titles(page)
    page.click("#close-all")
    assert sorted(titles(page)) == ["labels", "x", "⊞ MLP", "⊞ cross_entropy"]
    page.click(".node .title:has-text('MLP')")
    assert "⊞ 2: Linear" in titles(page)
    page.click("#open-all")
    boxes = page.eval_on_selector_all(".node rect", "rs => rs.map(r => r.getBoundingClientRect())")
    for i, a in enumerate(boxes):
        for b in boxes[:i]:
            across = a["right"] <= b["left"] or b["right"] <= a["left"]
            assert across or a["bottom"] <= b["top"] or b["bottom"] <= a["top"]


def test_search_opens_a_fold_and_the_view_pans_and_zooms(explore):
    page = explore(classifier([4, *[8] * 49, 3])[1])
    assert any("×48" in title for title in titles(page))
    page.keyboard.press("/")
    page.keyboard.type("40.")
    page.keyboard.press("Enter")
    assert page.inner_text("#matches") == "2 of 2" and page.inner_text("h2") == "40.bias"
    start = page.locator(".selected rect").bounding_box()
    assert 0 < start["y"] < page.viewport_size["height"]
    page.mouse.move(20, 300)
    page.mouse.down()
    page.mouse.move(70, 320)
    page.mouse.up()
    assert page.locator(".selected rect").bounding_box()["x"] == pytest.approx(start["x"] + 50)
    page.mouse.wheel(0, -300)
    page.wait_for_function("() => camera.zoom > 1.2")
    assert page.locator(".selected rect").bounding_box()["width"] > 1.5 * start["width"]
    page.fill("#search", "nothing like it")
    assert page.inner_text("#matches") == "no match"


def test_names_stay_text(explore):
    page = explore(sum(leaf(1.0, name).exp() for name in AWKWARD_NAMES), fold=False)
    assert set(AWKWARD_NAMES) <= set(titles(page))
    for name in AWKWARD_NAMES:
        page.fill("#search", name)
        assert page.text_content("h2") == name
    assert page.locator("img").count() == 0


def test_other_kinds_of_graph_run_to_the_end(explore):
    x = leaf([0.5, -1.0], "x")
    (slope,) = tg.autograd.grad(x.tanh().mean(), x, create_graph=True)
    for subject in (unrolled(100), irregular(4000)[0], slope, x, x.sqrt(), failed_check()):
        page = explore(subject)
        page.keyboard.press("End")
        assert "A leaf" in page.inner_text("#panel")
        assert "NaN" not in page.inner_html("#scene > g:nth-child(2)")
    assert titles(page, ".broken") == ["cube"]


@settings(max_examples=25)
@given(programs(kinks=True, writes=True))
def test_the_steps_of_any_graph_end_on_the_engines_gradients(program):
    inputs = [x.named(f"v{i}") for i, x in enumerate(program.tensors())]
    loss = program(*inputs)
    data = page_data(tg.draw(loss))
    loss.backward()
    arrived = {data["parts"][s["node"]].get("name"): s["incoming"] for s in data["steps"]}
    for x in inputs:
        shown = data["arrays"][arrived[x.name]]["rows"]
        assert [float(cell) for row in shown for cell in row] == rounded(x.grad)


def test_a_hook_that_changed_a_gradient_is_respected():
    x = leaf(2.0, "x")
    h = x * 3
    h.register_hook(lambda g: g * 10)
    y = h + 1
    y.backward()
    data = page_data(tg.draw(y))
    assert data["arrays"][data["steps"][-1]["incoming"]]["brief"] == "30"


def test_a_rule_that_raises_ends_the_steps_with_its_error():
    y = tg.primitive(np.cbrt)(leaf(8.0, "x"))
    assert "no derivative" in page_data(tg.draw(y))["steps"][-1]["problem"]


def test_formulas_are_the_rules_own_source():
    first, second = (lambda g, out, a, b: g * b), (lambda g, out, a, b: (lambda: g * a)())
    assert formula(first) == ("g * b", ["g", "out", "a", "b"])
    assert formula(second)[0] == "(lambda: g * a)()"
    assert formula(eval("lambda g, out, x: g")) == ("<lambda>(g, …)", [])
    assert formula(np.multiply) == ("multiply(g, …)", [])
    shares = [
        share for step in page_data(tg.draw(failed_check()))["steps"] for share in step["shares"]
    ]
    assert "g * 2 * x ** 2" in [share["formula"] for share in shares]
    for op in TABLE.values():
        for rule in filter(None, [*op.rules, op.joint]):
            assert "g" in formula(rule)[1], op
