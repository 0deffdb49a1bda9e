"""Editors and type checkers see the whole API."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import jedi
import pytest

import tinygrad_mlp as tg
from scripts.make_stubs import stubs

ROOT = Path(tg.__file__).parent.parent
SCRIPT = Path(__file__).with_name("user_script.py")
METHODS = [name for name in dir(tg.Tensor) if name[0] != "_"]


def editor(code):
    return jedi.Script(
        f"import tinygrad_mlp as tg\n{code}",
        project=jedi.Project(ROOT),
        environment=jedi.InterpreterEnvironment(),
    )


def test_the_stubs_are_current():
    stale = [path.name for path, text in stubs().items() if path.read_text("utf-8") != text]
    assert not stale, "Run: make stubs"


@pytest.mark.parametrize(
    ("code", "names"),
    [("tg.", tg.__all__), ("tg.ones(2).exp().", METHODS), ("tg.ones(2).grad.", METHODS)],
)
def test_an_editor_completes_every_name(code, names):
    assert not set(names) - {completion.name for completion in editor(code).complete()}


@pytest.mark.parametrize("code", ["tg.sum(", "tg.ones(2).sum("])
def test_an_editor_shows_the_signature_and_docstring(code):
    (signature,) = editor(code).get_signatures()
    assert {"dim", "axis", "keepdims"} <= {parameter.name for parameter in signature.params}
    assert tg.sum.__doc__ in signature.docstring()


def test_the_users_script_runs():
    runpy.run_path(str(SCRIPT))


@pytest.mark.slow
def test_strict_mypy_passes_the_script_and_finds_each_misspelling(tmp_path):
    wrong = ["X.summ()", "tg.zeroes(2)", "model(X).rellu()", "w.grad.zero()", "X.sum(dims=0)"]
    wrong += ["tg.autograd.gard(w, w)", "tg.grad(model.forward)(X, y)"]
    text = SCRIPT.read_text("utf-8")
    (tmp_path / "script.py").write_text(text + "\n".join(wrong), "utf-8")
    options = ["--strict", "--follow-imports=silent", "--config-file=", f"--cache-dir={tmp_path}"]
    command = [sys.executable, "-m", "mypy", *options, str(tmp_path / "script.py")]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    lines = [int(n) - text.count("\n") for n in re.findall(r":(\d+): error", report)]
    assert lines == [1, 2, 3, 4, 5, 6, 7], report
