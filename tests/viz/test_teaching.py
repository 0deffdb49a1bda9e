"""The first example, the notebook and the gallery."""

import re
import runpy
from pathlib import Path

import pytest
from matplotlib.image import imread

ROOT = Path(__file__).parents[2]


def test_from_one_neuron_to_backpropagation(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    main = runpy.run_path(str(ROOT / "examples" / "backpropagation.py"))["main"]
    results = main(quick=True, out=tmp_path)
    assert results["gradient"] == pytest.approx(results["by_hand"])
    assert results["losses"][1] < results["losses"][0]
    assert results["xor"] == [0, 1, 1, 0]
    assert len(list(tmp_path.glob("*.svg"))) == 6


def test_the_tour(tmp_path, monkeypatch):
    nbformat, nbclient = map(pytest.importorskip, ("nbformat", "nbclient"))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(ROOT / "examples" / "tour.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    checks = "assert (wrong.culprit.op, mended.verdict) == ('cube', 'ok')\n"
    checks += "assert history['val_accuracy'][-1] > 0.9"
    notebook.cells.append(nbformat.v4.new_code_cell(checks))
    nbclient.execute(notebook, cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    kinds = [kind for output in outputs for kind in output.get("data", ())]
    assert (kinds.count("image/svg+xml"), kinds.count("image/png")) == (3, 2)
    assert sum("<iframe" in output.get("data", {}).get("text/html", "") for output in outputs) == 1
    assert "Step →" in (tmp_path / "out" / "tour.html").read_text("utf-8")


@pytest.mark.slow
def test_one_command_draws_the_gallery_and_each_graph_fits_a_screen(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs")
    runpy.run_path(str(ROOT / "docs" / "make_gallery.py"))["main"](tmp_path, with_browser=False)
    shown = re.findall(r"\(images/(.*?)\)", (ROOT / "docs" / "gallery.md").read_text("utf-8"))
    drawn = {name for name in shown if not name.endswith(("_page.png", "explorer.png"))}
    assert {path.name for path in tmp_path.iterdir()} == drawn
    for name in shown:
        assert (ROOT / "docs" / "images" / name).exists()
    for path in tmp_path.iterdir():
        assert max(imread(path).shape) < 2 * 1300, path.name  # at two pixels to the point
