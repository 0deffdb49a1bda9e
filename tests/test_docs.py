"""The Python blocks of each page run, from top to bottom, as one script."""

import importlib
import inspect
import re
import runpy
from pathlib import Path

import pytest

import tinygrad_mlp as tg

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda p: p.name
)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    script = tmp_path / "page.py"
    script.write_text("\n".join(BLOCK.findall(page.read_text("utf-8"))), "utf-8")
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_files_exist(page):
    text = page.read_text("utf-8")
    links = re.findall(r"\]\((?!http|#)([^)#]+)", BLOCK.sub("", text))
    assert [link for link in links if not (page.parent / link).exists()] == []
    files = re.findall(r"\b(?:benchmarks|examples|tests)/[\w/]+\.(?:py|ipynb)\b", text)
    assert [file for file in files if not (ROOT / file).exists()] == []


def test_the_reference_has_every_public_name():
    fill = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))["on_page_markdown"]
    text = "\n".join(fill(page.read_text("utf-8")) for page in ROOT.glob("docs/reference/*.md"))
    listed = {*re.findall(r"`(\w+)`", text), *re.findall(r"^::: .*\.(\w+)$", text, re.MULTILINE)}
    listed.update(re.findall(r"def (\w+)", inspect.getsource(tg.core.tensor)))  # Tensor's entry
    packages = "autograd linalg nn nn.functional nn.init optim check viz training transforms"
    packages += " func autograd.functional"
    modules = [importlib.import_module(f"tinygrad_mlp.{name}") for name in packages.split()]
    public = {name for name in dir(tg.Tensor) if not name.startswith("_")}
    for module in tg, tg.compiler, tg.sklearn, tg.utils.data, *modules:
        public.update(n for n in module.__all__ if not inspect.ismodule(getattr(module, n)))
    assert public - listed == set()
    assert "\nNone\n" not in text  # a missing docstring
