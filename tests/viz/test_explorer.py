"""The HTML explorer, driven in headless browsers.

``make test`` runs those marked ``quick``, in Chromium. The rest are slow, and run in Firefox too.
A browser that is missing is a skip, unless ``REQUIRE_BROWSERS`` is set.
"""

import html
import json
import os
import random

import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.viz import browsers
from tests.viz.random_models import dependences, random_model
from tests.viz.reading import (
    AWKWARD_NAMES,
    Page,
    classifier,
    early_culprit,
    failed_check,
    gallery_models,
    hand_written,
    irregular,
    leaf,
    named_states,
    neuron,
    twelve_blocks,
)
from tinygrad_mlp import nn
from tinygrad_mlp.core.backward import ancestors, reverse_order

pytest.importorskip("selenium")
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.action_builder import ActionBuilder

CHROMIUM, FIREFOX = (pytest.param(name, marks=pytest.mark.slow) for name in browsers.PROGRAMS)
quick = pytest.mark.parametrize("browser", ["chromium", FIREFOX], indirect=True)
slow = pytest.mark.parametrize("browser", [CHROMIUM, FIREFOX], indirect=True)


@pytest.fixture(scope="module")
def launched():
    running = {}
    yield running
    for browser in running.values():
        browser.quit()


@pytest.fixture
def browser(request, launched):
    if not all(browsers.find(request.param)):
        report = pytest.fail if os.environ.get("REQUIRE_BROWSERS") else pytest.skip
        report(f"{request.param} and its driver are not both on the PATH")
    if request.param not in launched:
        launched[request.param] = browsers.launch(request.param)
    return launched[request.param]


class Explorer:
    """An open page, used as a reader uses it."""

    def __init__(self, browser):
        self.browser, self.run = browser, browser.execute_script
        self.within("onerror = (message) => (document.body.dataset.error = message)")

    def within(self, code):
        """Run ``code`` as a script of the page, which sees the page's variables."""
        script = "Object.assign(document.createElement('script'), {text: arguments[0]})"
        self.run(f"document.body.append({script})", f"{{{code}}}")

    def each(self, selector, expression):
        query = "return [...document.querySelectorAll(arguments[0])]"
        return self.run(f"{query}.map((e) => {expression})", selector)

    def texts(self, selector):
        return self.each(selector, "e.textContent")

    def text(self, selector):
        return self.texts(selector)[0]

    def titles(self, selector=".node"):
        return self.texts(f"#scene {selector} .title")

    def tables(self, selector):
        tables = self.each(selector, "[...e.querySelectorAll('td')].map((td) => td.textContent)")
        return [list(map(float, cells)) for cells in tables]

    def find(self, selector, words=""):
        found = self.browser.find_elements("css selector", selector)
        return found[[words in text for text in self.texts(selector)].index(True)]

    def click(self, selector, words=""):
        element = self.find(selector, words)
        self.run("arguments[0].closest('svg') || arguments[0].scrollIntoView(false)", element)
        ActionChains(self.browser, 0).click(element).perform()

    def press(self, *keys):
        ActionChains(self.browser, 0).send_keys(*keys).perform()

    def touch(self, *paths):
        """One finger for each path of points, all at once."""
        builder = ActionBuilder(self.browser)
        for i, (first, *rest) in enumerate(paths):
            finger = builder.add_pointer_input("touch", f"finger {i}")
            finger.create_pointer_move(0, *map(round, first), origin="viewport")
            finger.create_pointer_down(button=0)
            for point in rest:
                finger.create_pointer_move(20, *map(round, point), origin="viewport")
            finger.create_pointer_up(0)
        builder.perform()

    def box(self, selector):
        return self.each(selector, "e.getBoundingClientRect().toJSON()")[0]

    def middle(self, selector):
        box = self.box(selector)
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

    def in_sight(self, selector):
        canvas, boxes = (
            self.box("#canvas"),
            self.each(selector, "e.getBoundingClientRect().toJSON()"),
        )
        return [
            all(canvas[a] - 1 <= box[a] and box[b] <= canvas[b] + 1 for a, b in SIDES)
            for box in boxes
        ]

    @property
    def zoom(self):
        return self.run("return document.getElementById('scene').getCTM().a")


SIDES = ("left", "right"), ("top", "bottom")


@pytest.fixture
def explore(browser, tmp_path):
    """Opens a picture. The test fails if the page throws, or asks for another file."""
    pages = []

    def check():
        if pages:
            requests = "performance.getEntriesByType('resource').map((entry) => entry.name)"
            assert pages.pop().run(f"return [document.body.dataset.error, ...{requests}]") == [None]

    def open_picture(subject, host=None, **options):
        """``host`` is the style of a notebook's cell, if the page is to be shown in one."""
        check()
        picture, path = tg.draw(subject, **options), tmp_path / f"{random.getrandbits(64)}.html"
        if host is None:
            browsers.visit(browser, picture.save(path))
        else:
            cell = f'<body style="margin: 0; {host}">{picture.explore(700)._repr_html_()}'
            path.write_text(f'<!doctype html><meta charset="utf-8">{cell}', "utf-8")
            browser.get(path.as_uri())
            browser.switch_to.frame(0)
            browsers.wait_for_explorer(browser)
        pages.append(Explorer(browser))
        return pages[-1]

    yield open_picture
    check()


def rounded(array):
    return [float(f"{x:.4g}") for x in np.asarray(array).ravel()]


@quick
def test_stepping_shows_the_engines_numbers_in_the_engines_order(explore):
    w, b = leaf([[0.5, -1.0], [2.0, 0.3]], "w"), leaf([0.1, -0.2], "b")
    z = (tg.tensor([[1.0, 2.0], [0.5, -1.0]]) @ w + b).named("z")
    h = z.tanh().named("h")
    loss = ((h * h).named("square") - (z / b).named("ratio")).named("gap").sum().named("loss")
    arrivals = []
    for node in reverse_order([loss.grad_fn]):
        node.hooks = {0: lambda g, node=node: arrivals.append((node.name, rounded(g)))}
    page = explore(loss)
    assert arrivals == []
    loss.backward()
    for i, (name, gradient) in enumerate(arrivals):
        page.click("#next") if i % 2 else page.press(Keys.RIGHT)
        title = page.text("h2")
        assert title.split(" = ")[0] == (name or "matmul") and page.titles(".current") == [title]
        assert page.tables(".incoming") == [gradient]
        assert len(page.texts(".edge.flowing")) == len(page.texts(".target")) + (name == "square")
    assert page.text("#counter") == "backward 9 of 9"


@quick
def test_the_page_opens_on_the_first_nan_and_says_why(explore):
    page = explore(twelve_blocks())
    assert "log made NaN from values in" in page.text(".remark")
    assert "h.log()" in page.text(".remark .line")
    assert page.titles(".origin") == ["h = log"] and page.in_sight(".origin") == [True]
    fills = [
        page.each(f"{x} > rect", "getComputedStyle(e).fill")[0]
        for x in (".origin", ".spread:not(.origin)")
    ]
    assert fills[0] != fills[1]
    page.click("#close-all")
    page.click(".remark button")
    assert page.titles(".selected") == ["h = log"] and page.in_sight(".selected") == [True]


@quick
def test_a_state_in_the_middle_of_a_long_loop_is_found_and_the_graph_stays_in_view(explore):
    page = explore(named_states(200))
    page.press("/", "h100")
    assert page.text("h2") == "h100 = tanh" and page.in_sight(".selected") == [True]
    assert (
        len(page.tables("#panel .value")[0]) == 24 and "turn 100 of 200" in page.titles(".frame")[0]
    )
    page.press(*[Keys.BACKSPACE] * 4)
    assert page.text("#matches") == "" and sum(page.in_sight(".node")) >= 5
    page.press("nothing like it")
    assert page.text("#matches") == "no match" and sum(page.in_sight(".node")) >= 5


@slow
def test_a_nan_in_a_loop_is_not_hidden(explore):
    y = leaf(50.5, "x")
    for _ in range(100):
        y = (y - 1).sqrt() ** 2
    page = explore(y)
    assert page.titles(".origin") == ["sqrt"] and page.in_sight(".origin") == [True]


@slow
def test_each_op_of_a_long_loop_is_reached_by_its_turn(explore):
    page = explore(named_states(200))
    page.click(".turns .title")
    assert "turn 2 of 200" in page.titles(".frame")[0] and "h2 = " in " ".join(page.titles())
    page.click("#turn")
    page.press(Keys.END, Keys.BACKSPACE, "137", Keys.ENTER)
    assert (
        "h137 = " in " ".join(page.titles()) and "h138 … h200 = turns 138–200" in page.titles()[-2]
    )
    page.click("#search")
    page.press("matmul")
    assert page.text("#matches") == "1 of 400"


@slow
@pytest.mark.parametrize("name", ["gpt", "pinn", "rk4", "vae", "lstm", "flow"])
def test_real_models_open_whole_and_readable(explore, name):
    page = explore(gallery_models()[name]())
    assert all(page.in_sight(".node")) and page.zoom >= 0.7 and len(page.titles()) >= 5
    assert page.texts(".origin, .spread") == []
    page.click("#open-all")
    boxes = page.each(".node > :first-child", "e.getBoundingClientRect().toJSON()")
    for i, a in enumerate(boxes):
        for b in boxes[:i]:
            assert any(a[end] <= b[start] + 1 or b[end] <= a[start] + 1 for start, end in SIDES)


@slow
def test_attention_has_three_branches_no_alarm_and_a_map_that_can_be_read_whole(explore):
    attention, x = gallery_models()["Attention"](8, 2), tg.randn(2, 6, 8)
    loss = attention(x).sum()
    weights = next(
        node for node in ancestors([loss.grad_fn]) if node.name is None and str(node) == "<softmax>"
    )
    page = explore(loss, depth=1)
    assert {"query: Linear", "key: Linear", "value: Linear"} <= set(page.titles())
    assert page.texts(".origin, .spread, .remark, .repeat") == [] and page.titles().count("x") == 1
    page.press("/", "weights")
    assert page.tables("#panel .value") == [rounded(weights.value[0, 0])]
    assert page.texts("#panel .value th[scope=row]") == list("012345")
    page.find("#panel .value .pickers input").send_keys(Keys.UP)
    assert page.tables("#panel .value") == [rounded(weights.value[1, 0])]
    assert page.each("#panel .value canvas", "[e.width, e.height]") == [[6, 6]]


@slow
def test_a_tensor_of_thousands_of_values_is_there_whole(explore):
    w = leaf(tg.randn(70, 60), "w")
    y = w.exp()
    page = explore(y.sum())
    page.click(".node", "y = exp")
    assert page.text(".line") == "y = w.exp()"
    counts = page.each(".value .histogram div", "+e.title")
    assert counts == np.histogram(y.detach().numpy().astype(float), 20)[0].tolist()
    page.click(".value summary")
    page.browser.execute_async_script("setTimeout(arguments[0], 50)")
    np.testing.assert_allclose(page.tables("#panel .value")[0], y.detach().flatten(), 6e-4)


@slow
def test_rules_are_typeset_in_the_users_names_with_their_numbers(explore):
    X, W, b = tg.tensor([[1.0, 2.0]]), leaf([[3.0, -1.0]], "W"), leaf([0.5], "b")
    a, y = nn.functional.linear(X, W, b), tg.tensor([[1.0]])
    page = explore(((a - y) ** 2).mean())
    steps = []
    for _ in range(4):
        page.press(Keys.RIGHT)
        steps.append(page.texts(".share .formula, .share .worked"))
    assert steps[1] == ["∂L∂a - y=2·∂L∂out·a - y", "=2·1·0.5", "=1"]
    assert steps[3][:3] == ["∂L∂W=∂L∂aTX", "=1T12", "=12"]
    fraction = page.each(".share mfrac > *", "e.getBoundingClientRect().toJSON()")
    assert fraction[0]["bottom"] <= fraction[1]["top"]
    assert "_" not in page.text("#panel .share")


@slow
def test_both_passes_step_both_ways_and_a_function_is_one_step(explore):
    w, x = leaf([[1.0, 2.0], [3.0, 4.0]], "w"), tg.tensor([1.0, -1.0])
    z = w @ x
    page = explore(z.tanh().sum())
    assert page.titles() == ["x", "w", "z = matmul", "tanh", "sum"]
    page.click("#forward")
    assert page.text("h2") == "z = matmul" and page.tables("#panel .value") == [[-1, -1]]
    assert page.text(".formula") == "z=wx" and page.titles(".waiting") == ["tanh", "sum"]
    visited = []
    for key in [Keys.RIGHT] * 7 + [Keys.LEFT] * 7:
        page.press(key)
        visited.append(page.text("h2"))
    there = ["tanh", "sum", "Compute graph", "sum", "tanh", "z = matmul", "w"]
    assert visited == [*there, *there[-2::-1], "z = matmul"]
    page.click(".toggle")
    page.press(Keys.RIGHT)
    assert page.titles(".frame") == ["⊟ z = matmul"] and page.text("h2") == "reshape"


@slow
def test_a_linear_on_three_axes_is_one_layer_with_the_users_shapes(explore):
    query, x = nn.Linear(4, 3), tg.randn(2, 5, 4)
    page = explore(query(x).sum())
    assert page.texts(".node .shape") == ["  [2×5×4]", "  [2×5×3]", "  scalar"]
    page.press(Keys.RIGHT, Keys.RIGHT)
    assert page.text("h2") == "Linear" and "reshape" not in page.text("#panel")
    assert "∂L∂weight=∂L∂outTx" in page.texts(".formula")


@slow
@pytest.mark.parametrize(("cut", "line"), [(False, "return cube(x)"), (True, "scale = x.detach()")])
def test_a_report_opens_on_its_culprit(explore, cut, line):
    report = early_culprit(cut)
    page = explore(report)
    assert page.in_sight(".origin") == [True] and report.culprit.op in page.text(".origin")
    assert f"argument {report.culprit.argument}, element [" in page.text(".remark")
    assert page.text(".remark .line") == line
    page.press("n")
    assert page.texts(".selected") == page.texts(".origin")
    assert cut or page.text(".source") == "g * 2 * x ** 2"


@slow
def test_the_variables_of_a_hand_written_pass_lead_to_their_nodes(explore):
    page = explore(hand_written())
    assert page.texts(".variables tr.alarm td")[1:] == ["dz", "gradient of z", "wrong"]
    assert page.box(".variables table")["right"] <= page.box("#panel")["right"]
    page.click(".variables button")
    assert page.titles(".selected") == ["a = tanh"]


@slow
def test_a_closed_fold_has_the_gradient_at_both_ends_in_numbers_and_colour(explore):
    _, loss = classifier([4, *[8] * 29, 3], activation="sigmoid")
    loss.backward()
    sizes = [
        np.sqrt(np.mean(x.gradient.astype(float) ** 2))
        for x in ancestors([loss.grad_fn])
        if str(x) == "<sigmoid>"
    ]
    page = explore(loss, color=True)
    assert "Vanishing" in page.text(".remark")
    page.click(".frame .title", "×28")
    assert f"grad rms {sizes[-2]:.3g} … rms {sizes[0]:.3g}" in page.text(".node.repeat")
    assert "url(" in page.each(".node.repeat > rect", "e.style.fill")[0]
    assert len(set(page.each("#scene stop", "e.getAttribute('stop-color')"))) == 2


@slow
def test_the_strip_shows_a_gradient_vanish_and_a_click_goes_there(explore):
    page = explore(named_states(200))
    path = page.each("#strip path.grad", "e.getAttribute('d')")[0]
    across = [float(point.split()[0]) for point in path.lstrip("M").replace("M", "L").split("L")]
    assert across == sorted(across) or np.corrcoef(across, range(len(across)))[0, 1] > 0.95
    page.click("#strip")
    turn = int(page.text("h2").split()[1])
    assert 80 < turn < 110 and f"h{turn} = " in " ".join(page.titles())
    page.press(Keys.DOWN)
    assert page.text("h2") == f"turn {turn + 1} of 200"


@slow
def test_the_keyboard_alone_opens_closes_pans_and_zooms(explore):
    page = explore(gallery_models()["pinn"]())
    while "∂u/∂t" not in page.text("h2"):
        page.press(Keys.DOWN)
    page.press(Keys.ENTER)
    assert "⊞ ∂ tanh" in page.titles() and "⊟ u_t = ∂u/∂t" in page.titles(".frame")
    page.press(Keys.DOWN, Keys.BACKSPACE)
    assert "⊞ u_t = ∂u/∂t" in page.titles(".selected")
    (x, y), zoom = page.middle(".selected"), page.zoom
    ActionChains(page.browser).key_down(Keys.SHIFT).send_keys(Keys.UP).key_up(Keys.SHIFT).perform()
    assert page.middle(".selected") == pytest.approx((x, y + 80), abs=0.1)
    page.press("+")
    assert page.zoom == pytest.approx(1.25 * zoom)
    page.press(Keys.TAB, Keys.TAB, Keys.TAB)
    assert page.run("return document.activeElement.closest('#panel') !== null")


@slow
def test_the_mouse_and_fingers_pan_zoom_and_open(explore):
    page = explore(gallery_models()["gpt"]())
    x, y = page.middle(".output")
    ActionChains(page.browser, 0).drag_and_drop_by_offset(page.find("#canvas"), 50, -20).perform()
    assert page.middle(".output") == pytest.approx((x + 50, y - 20), abs=1)
    page.touch([(100, 300), (90, 300), (70, 310)])
    assert page.middle(".output") == pytest.approx((x + 20, y - 10), abs=1)
    zoom = page.zoom
    page.touch([(350, 400), (340, 400), (300, 400)], [(450, 400), (460, 400), (500, 400)])
    assert page.zoom == pytest.approx(2 * zoom, rel=0.05)
    page.press("f")
    page.touch([page.middle(".node.module:not(.whole) .title")])
    assert "⊟ attention: Attention" in page.titles(".frame")


@slow
def test_a_phone_has_room_for_the_graph_and_for_whole_numbers(explore):
    y = leaf(tg.randn(6, 6) / 1000, "w").sin()
    page = explore(y.sum(), host="width: 390px")
    assert page.run("return document.documentElement.scrollWidth") <= 390
    assert all(page.in_sight(".node")) and page.zoom >= 0.7
    assert max(page.each("header button", "e.getBoundingClientRect().right")) <= 390
    page.click(".node", "y = sin")
    assert page.box("#panel")["width"] > 380
    for scrolled in 0, 100, 1000:
        page.run("document.querySelector('.value .table').scrollLeft = arguments[0]", scrolled)
        page.browser.execute_async_script("setTimeout(arguments[0], 200)")
        (right,) = page.each(".value .table", "e.getBoundingClientRect().x + e.clientWidth")
        edges = page.box(".value th[scope=row]")["right"], right
        cells = page.each(".value td", "e.getBoundingClientRect().toJSON()")
        assert max(cell["right"] for cell in cells) - min(cell["left"] for cell in cells) > 390
        assert not any(x["left"] + 2 < edge < x["right"] - 2 for x in cells for edge in edges)


@slow
@pytest.mark.parametrize("theme", ["light", "dark"])
def test_a_notebook_shows_the_explorer_in_its_own_theme(explore, theme):
    page = explore(neuron()[0], host=f"color-scheme: {theme}")
    page.click("#next")
    assert page.text("h2") == "y = tanh"
    ink, paper = (
        np.mean([int(c) for c in color[4:-1].split(",")])
        for color in page.each(
            "body", "['color', 'backgroundColor'].map((x) => getComputedStyle(e)[x])"
        )[0]
    )
    assert (paper - ink if theme == "light" else ink - paper) > 150


@slow
def test_without_scripts_the_page_says_so_and_shows_the_graph_as_text(browser, tmp_path):
    page = html.escape(tg.draw(neuron()[0]).html())
    (path := tmp_path / "host.html").write_text(
        f'<meta charset="utf-8"><iframe sandbox srcdoc="{page}"></iframe>', "utf-8"
    )
    browser.get(path.as_uri())
    browser.switch_to.frame(0)
    shown = browser.find_element("css selector", "body").get_property("innerText")
    assert "needs JavaScript" in shown and "y = tanh" in shown and "Step" not in shown


@quick
def test_names_stay_text(explore):
    page = explore(sum(leaf(1.0, name).exp() for name in AWKWARD_NAMES), fold=False, host="")
    assert set(AWKWARD_NAMES) <= set(page.titles())
    for name in AWKWARD_NAMES:
        page.within(f"byId('search').value = {json.dumps(name)}; search(0)")
        assert page.text("h2") == name
    page.within("goTo(2)")
    assert AWKWARD_NAMES[-1] in page.text(".share .formula") and page.texts("img") == []


@slow
def test_every_step_of_many_kinds_of_graph_can_be_shown(explore):
    x = leaf([0.5, -1.0], "x")
    (slope,) = tg.autograd.grad(x.tanh().mean(), x, create_graph=True)
    image = nn.Sequential(nn.Conv2d(1, 2, 3), nn.MaxPool2d(2))(tg.randn(1, 1, 6, 6)).half()
    empty, custom = x[:0] * 2, tg.checkpoint(tg.sin, x)
    for subject in (
        irregular(60)[0],
        slope,
        x,
        tg.ones(2),
        x.sqrt(),
        failed_check(),
        image,
        empty,
        custom,
    ):
        page = explore(subject)
        page.within("""
            for (let time = -ops.length; time <= data.steps.length; time++) goTo(time);
            for (const part of parts.slice(1)) select(part);""")
        assert "NaN" not in "".join(page.each(".edge", "e.getAttribute('d')"))


@slow
def test_whatever_is_open_the_edges_are_the_engines_dependences(explore):
    for seed in range(5):
        model = random_model(seed)
        loss = model.loss()
        page, data = explore(loss), Page(tg.draw(loss))
        ids = {
            node: step[0] for node, step in zip(ancestors([loss.grad_fn]), data.steps, strict=True)
        }
        owned = {parameter._node for parameter in model.parameters()}
        pairs = [(ids[a], ids[b]) for a, b in dependences(loss) if a not in owned]
        rng = random.Random(seed)
        for _ in range(6):
            chosen = rng.randrange(1, len(data.parts))
            action = "part.children && part.kind !== 'turn' ? toggle(part) : select(part)"
            page.within(f"const part = parts[{chosen}]; {action}")
            # Parts are numbered from the outside in, so each is in the last box that starts by it.
            starts = np.sort(page.each(".node", "+e.dataset.id"))
            box_of = starts[np.searchsorted(starts, range(len(data.parts)), "right") - 1]
            expected = {(box_of[a], box_of[b]) for a, b in pairs if box_of[a] != box_of[b]}
            of_data = {
                (box_of[source], box_of[i])
                for i, part in enumerate(data.parts)
                for source in part.get("inputs", ())
                if data.parts[source]["kind"] in ("input", "constant")
            }
            drawn = set(map(tuple, page.each(".edge", "[+e.dataset.from, +e.dataset.to]")))
            assert expected <= drawn <= expected | of_data
