"""Every example runs in its quick mode, and its results are checked."""

import gzip
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import tinygrad_mlp as tg

TESTS = Path(__file__).parent
EXAMPLES = TESTS.parent / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, picture=None):
        results = runpy.run_path(str(EXAMPLES / name))["main"](quick=True, out=tmp_path / "out")
        assert picture is None or (tmp_path / "out" / picture).stat().st_size > 2000
        return results

    return run


def test_no_example_goes_untested():
    tests = "".join(path.read_text(encoding="utf-8") for path in TESTS.rglob("*.py"))
    names = {path.stem for path in EXAMPLES.iterdir() if path.suffix in (".py", ".ipynb")}
    marks = ('{}.py"', '{}.ipynb"', "{}.main(")
    untested = {name for name in names if not any(mark.format(name) in tests for mark in marks)}
    assert untested == {"common"}


def test_curve_fitting(run):
    results = run("curve_fitting.py", "curve_fitting.png")
    assert results["sigmas_off"] < 3 and results["disagreement"] < 1e-4
    assert results["error_bar_ratio"] == pytest.approx(1, abs=0.1)


def test_demo(run):
    results = run("demo.py", "graph.svg")
    assert results["accuracy"] > 0.93
    assert results["gradients_ok"]


@pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").exists(), reason="needs dataset-fashion-mnist"
)
def test_fashion_mnist(run):
    assert run("fashion_mnist.py")["accuracy"] > 0.75


def test_fashion_mnist_from_the_command_line_and_a_folder(run, tmp_path, monkeypatch, capsys):
    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["example", "--quick", *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / "fashion_mnist.py"), run_name="__main__")

    def idx(array):
        return (
            bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
        )

    with pytest.raises(SystemExit, match="--data FOLDER"):
        command("--data", tmp_path)
    labels = (np.arange(1280) % 10).astype(np.uint8)
    stripes = np.broadcast_to(np.arange(28) // 2 == labels[:, None, None], (1280, 28, 28))
    for part in "train", "t10k":
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(
            gzip.compress(idx(stripes * np.uint8(255)))
        )
        (tmp_path / f"{part}-labels-idx1-ubyte").write_bytes(idx(labels))
    command("--data", tmp_path, "--out", tmp_path)
    assert "Test accuracy 1.0000" in capsys.readouterr().out
    assert tg.load(tmp_path / "fashion_mnist.safetensors")["0.weight"].shape == (256, 784)


def test_regression(run):
    results = run("regression.py", "regression.png")
    assert results["linear_error"] < 1e-4
    assert results["logistic_error"] < 1e-3


def test_housing(run):
    results = run("housing.py", "housing.png")
    assert results["MLP"] > 0.795 > results["linear"]


def test_breast_cancer(run):
    results = run("breast_cancer.py", "breast_cancer.png")
    assert results["accuracy"] > 0.93
    assert results["recall"] > 0.9


def test_initialisation(run):
    results = run("initialisation.py", "initialisation.png")
    assert results["equal_spread"] < 1e-4 and results["random_spread"] > 0.3
    assert results["small_loss"] > 0.5 and results["He_loss"] < 0.1
    assert results["worst_seed_loss"] > 1.5 * results["best_seed_loss"]


def test_spirals(run):
    results = run("spirals.py", "spirals.png")
    assert results["deep, linear"] < 0.65
    assert results["deep, ReLU"] > max(0.93, results["shallow, ReLU"] + 0.1)


def test_physics_informed(run):
    assert run("physics_informed.py", "physics_informed.png")["error"] < 0.01


def test_autoencoder(run):
    results = run("autoencoder.py", "autoencoder.png")
    assert results["loss"] < 23.5  # a model of independent pixels gets 24.5
    assert results["neighbour_accuracy"] > 0.5


def test_attention(run):
    assert run("attention.py", "attention.png")["words_right"] > 0.9


def test_recurrent(run):
    assert run("recurrent.py", "recurrent.png")["GRU"] < 0.01  # a constant answer gives 1/6


def test_convolution(run):
    assert run("convolution.py", "convolution.png")["accuracy"] > 0.85


def test_meta_learning(run):
    results = run("meta_learning.py", "meta_learning.png")
    assert results["after"] < results["before"] / 2


@pytest.mark.slow
def test_policy_gradient(run):
    results = run("policy_gradient.py", "policy_gradient.png")
    assert results["first"] < 30 and results["last"] > 100
