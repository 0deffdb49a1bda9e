"""A picture leads to the fault, and raises no false alarm."""

import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.viz.reading import (
    Page,
    Seen,
    classifier,
    early_culprit,
    failed_check,
    gallery_models,
    hand_written,
    leaf,
    see,
    twelve_blocks,
)
from tinygrad_mlp.viz.style import ALARM


def flagged(seen, words="starts here"):
    return [text for text in seen.nodes.values() if words in text]


def test_where_a_nan_starts_looks_unlike_where_it_spreads():
    picture = tg.draw(twelve_blocks())
    seen = Seen(picture)
    assert flagged(seen) == [seen.node("h = log")] and "3: Residual" in seen.frames
    origin, spread, before = map(seen.look, ["h = log", "loss = mean", "h = linear: Linear"])
    assert origin["stroke"] == spread["stroke"] == ALARM != before["stroke"]
    assert "stroke-dasharray" in spread and "stroke-dasharray" not in origin
    assert "log made NaN from values in" in seen.all and "h.log() if" in seen.all
    assert max(seen.size) < 1800 and "<- NaN starts here" in picture.text()


def test_the_turn_in_which_a_nan_starts_is_unfolded():
    y = leaf(50.5, "x")
    for _ in range(100):
        y = (y - 1).sqrt() ** 2
    assert flagged(see(y)) == ["sqrt scalar float32 value NaN NaN starts here"]


def test_a_closed_box_names_the_op_in_it_that_is_at_fault():
    assert "NaN starts here: " in flagged(see(twelve_blocks(), depth=0))[0]


def test_an_overflow_is_marked_as_well_as_the_nan_that_it_leads_to():
    e = leaf([1.0, 100.0], "x").exp()
    seen = see((e / e.sum()).sum())
    assert "inf starts here" in seen.node("e = exp") and "NaN starts here" in seen.node("div")


def test_a_rule_that_spoils_a_gradient_is_marked():
    y = (leaf([0.0, 1.0], "w") + 0).sqrt().sum()
    before = Page(tg.draw(y))
    assert before.remarks[0]["part"] == before.find("sqrt")
    y.backward()
    assert flagged(see(y)) == [see(y).node("sqrt")] and "inf gradient starts" in see(y).all


def test_a_nan_in_the_data_or_in_a_weight_is_marked_there():
    x, layer = tg.tensor([[1.0, np.nan]]), tg.nn.Linear(2, 1)
    assert flagged(see(layer(x))) == [see(layer(x)).node("x")]
    layer.weight.data[0, 0] = np.nan
    assert "NaN starts here: weight" in flagged(see(layer(tg.ones(1, 2))))[0]


def test_an_infinity_or_a_nan_that_does_no_harm_is_not_marked():
    x = leaf([-1.0, 2.0], "x")
    guarded = tg.where(x > 0, x.log(), 0).sum()
    guarded.backward(retain_graph=True)
    for subject in guarded, x.masked_fill(x < 0, -np.inf), gallery_models()["gpt"]():
        picture = tg.draw(subject, fold=False)
        assert ALARM not in picture.source and not Page(picture).remarks
        assert not any(part.get("flag") or part.get("spoilt") for part in Page(picture).parts)


def test_a_mask_is_not_blamed_for_a_nan_that_passes_it():
    x = leaf([-1.0, 2.0, 3.0], "x")
    seen = see(x.log().masked_fill(x > 2, -np.inf).softmax(0).sum())
    assert flagged(seen) == [seen.node("log")]


def test_the_page_has_the_findings_of_explain():
    _, loss = classifier([4, *[8] * 14, 3], activation="sigmoid")
    loss.backward()
    explanation = tg.explain(loss)
    for subject in loss, explanation:
        remarks = Page(tg.draw(subject)).remarks
        assert [x["details"][0] for x in remarks] == [x.message for x in explanation] != []
    assert flagged(see(explanation), "vanishing")[0].startswith("0: Linear")


def test_a_failed_check_marks_its_culprit():
    picture = tg.draw(failed_check())
    seen = Seen(picture)
    assert "the check fails here" in seen.node("cube") and seen.look("cube")["stroke"] == ALARM
    assert seen.all.count("fails here") == 1 and "wrong, at cube" in seen.all
    assert "<- the check fails here" in picture.text()
    assert tg.draw(tg.GradcheckError(failed_check())).source == picture.source


@pytest.mark.parametrize(("cut", "line"), [(False, "return cube(x)"), (True, "scale = x.detach()")])
def test_an_early_culprit_is_shown_with_its_element_and_line(cut, line):
    report = early_culprit(cut)
    culprit = report.culprit
    for options in {}, {"depth": 0}, {"max_nodes": 3}:
        seen = see(report, **options)
        (box,) = flagged(seen, "fails here")
        assert culprit.op in box and line in seen.all
        assert f"argument {culprit.argument}, element {list(culprit.element)}" in seen.all


def test_a_hand_written_pass_has_its_table_of_variables():
    picture = tg.draw(hand_written())
    seen = Seen(picture)
    assert flagged(seen, "fails here")[0].startswith("z = ") and "wrong, at dz" in seen.all
    assert "da gradient of a right" in seen.all and "dz gradient of z wrong" in seen.all
    assert "dz = da * (1 - a)" in seen.all and "gradient of z  " in picture.text()


def test_a_cut_that_leaves_no_trace_in_the_graph_gets_a_box():
    def f(w):
        total = w.sum().item()
        return (w * 2).sum() + 3 * total

    seen = see(tg.gradcheck(f, (leaf([1.0, 2.0], "w"),), raise_exception=False))
    assert flagged(seen, "fails here") == ["item the check fails here"]


def test_reports_without_a_culprit_or_a_graph():
    report = tg.gradcheck(tg.sin, (leaf(1.0, "x"),))
    assert "Gradient check: ok" in see(report).all
    report.output = None
    with pytest.raises(ValueError, match="no graph to draw"):
        tg.draw(report)
