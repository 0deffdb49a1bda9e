"""Pickles of release 0.1.0 still open, and new ones refer to public names only."""

import gzip
import importlib
import io
import pickle
import pickletools
import pkgutil
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.nn.catalogue import CASES
from tests.pickles.things import THINGS, made, public_objects, used
from tinygrad_mlp import nn, optim

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

FILE = Path(__file__).with_name("0.1.0.pickle.gz")  # see things.py; never write it again
RELEASED = pickle.loads(gzip.decompress(FILE.read_bytes()))
PUBLIC = {name.partition(":")[0] for name, _ in public_objects()}
PUBLIC |= {f"tinygrad_mlp.{name}" for name in tg.__all__}
WERE_ONE = {  # in the release, each pair was a single function
    "tinygrad_mlp:inference_mode": "tinygrad_mlp:no_grad",
    "tinygrad_mlp.autograd:backward": "tinygrad_mlp:Tensor.backward",
}


def assert_same(result, expected):
    if isinstance(expected, dict):
        assert_same(list(result.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(result, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, float):
        assert result == pytest.approx(expected, rel=1e-6, abs=1e-12)
    else:
        assert result == expected


def private_names_in(thing):
    """In protocol 3 each reference to a class or function is one GLOBAL opcode."""
    opcodes = pickletools.genops(pickle.dumps(thing, 3))
    references = [text.split() for opcode, text, _ in opcodes if opcode.name == "GLOBAL"]
    ours = [(path, name) for path, name in references if path.startswith("tinygrad_mlp")]
    assert ours
    return [
        (path, name)
        for path, name in ours
        if path not in PUBLIC
        or name.startswith("_")
        or name not in getattr(importlib.import_module(path), "__all__", [name])
    ]


@pytest.mark.parametrize("name", RELEASED["things"])
def test_what_the_release_pickled_works_the_same(name):
    stored, expected = RELEASED["things"][name]
    assert_same(used(name, pickle.loads(stored)), expected)
    assert not private_names_in(pickle.loads(stored))


def test_the_releases_classes_and_functions_are_found_by_their_public_names():
    found = {name: pickle.loads(stored) for name, stored in RELEASED["objects"].items()}
    assert found == {name: pkgutil.resolve_name(WERE_ONE.get(name, name)) for name in found}


@pytest.mark.parametrize("name", ["tensors", "compiled", "Adam", "datasets", "MLPRegressor sgd"])
def test_the_releases_pickles_open_before_anything_is_imported(name):
    script = (
        "import pickle, sys; sys.stdout.buffer.write(pickle.dumps(pickle.load(sys.stdin.buffer)))"
    )
    stored, expected = RELEASED["things"][name]
    run = subprocess.run([sys.executable, "-c", script], input=stored, capture_output=True)
    assert not run.stderr
    assert_same(used(name, pickle.loads(run.stdout)), expected)


@pytest.mark.parametrize("name", THINGS)
def test_a_new_pickle_has_public_names_only_and_works_the_same(name):
    thing, file = made(name), io.BytesIO()
    assert not private_names_in(thing)
    joblib.dump(thing, file)
    file.seek(0)
    if name != "tensors":  # one of which is no leaf until it has been copied
        assert_same(used(name, joblib.load(file)), used(name, thing))


def test_every_public_class_and_function_pickles_by_a_public_name():
    for name, found in public_objects():
        assert not private_names_in(found), name
        assert pickle.loads(pickle.dumps(found)) is found, name


def test_every_layer_optimiser_and_schedule_is_among_the_things():
    bases = nn.Module, optim.Optimizer, optim.lr_scheduler.LRScheduler
    kinds = {x for _, x in public_objects() if isinstance(x, type) and issubclass(x, bases)}
    stored = b"".join(pickle.dumps(made(name), 3) for name in THINGS)
    stored += b"".join(pickle.dumps(case.build(tg), 3) for case in CASES)  # see test_catalogue
    assert not [
        x
        for x in kinds - {*bases, nn.RNNBase, nn.RNNCellBase}
        if f"\n{x.__name__}\n".encode() not in stored
    ]


class Tagged(tg.Tensor):
    def __new__(cls, tag):
        return super().__new__(cls)

    def __init__(self, tag):
        super().__init__(np.ones(2))
        self.tag, self.itself = tag, self


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_subclass_of_tensor_keeps_its_attributes(protocol):
    twin = pickle.loads(pickle.dumps(Tagged("a"), protocol))
    assert (type(twin), twin.tag, twin.tolist()) == (Tagged, "a", [1, 1])
    assert twin.itself is twin


def test_paths_that_the_release_did_not_have_stay_errors():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("tinygrad_mlp.core.functions.nothing")
    with pytest.raises(AttributeError):
        pickle.loads(b"ctinygrad_mlp.core.functions.shape\nnothing\n.")


def test_the_checkers_results_pickle_under_public_names():
    x, wrong = tg.ones(2, requires_grad=True), tg.primitive(np.sin).defvjp(lambda g, out, x: g)
    report = tg.gradcheck(wrong, x, raise_exception=False)
    errors = [tg.check.FuzzError(report, "code"), tg.check.NotAnalytic("it is not")]
    results = [
        report,
        report.table,
        tg.explain((x - 1).sqrt().sum()),
        tg.check.step_sweep(wrong, x),
    ]
    for thing in errors + results:
        assert not private_names_in(thing)
        assert str(pickle.loads(pickle.dumps(thing))) == str(thing)
