import argparse
import errno
import io
import json
import os
import pickle
import random
import stat
import subprocess
import sys
import time
import zipfile
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tinygrad_mlp as tg
from tests.training.jobs import bits, network
from tinygrad_mlp.training import CheckpointError

arrays = hnp.arrays(
    st.sampled_from(["f2", "f4", "f8", "i1", "i8", "u1", "?"]),
    hnp.array_shapes(min_dims=0, min_side=0, max_side=3),
)
layouts = st.sampled_from([np.asarray, np.transpose, lambda a: a[::-2] if a.ndim else a])
strided = st.builds(lambda array, layout: layout(array), arrays, layouts)
keys = st.sampled_from(["a", "a.0", "0", 0, "", "__metadata__", "tensor", "ß", (1, "x"), None])
trees = st.recursive(
    st.one_of(strided, strided.map(tg.from_numpy), st.floats(), st.integers(), st.text(), keys),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner),
    max_leaves=8,
)


def described(item):
    if isinstance(item, dict):
        return [(key, described(value)) for key, value in item.items()]
    if isinstance(item, list | tuple):
        return type(item), [described(value) for value in item]
    if isinstance(item, tg.Tensor | np.ndarray):
        return type(item), item.dtype, item.shape, np.asarray(item).tobytes()
    return repr(item)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.safetensors"


@given(trees)
def test_any_nesting_comes_back_as_it_was(tmp_path_factory, tree):
    path = tmp_path_factory.getbasetemp() / "tree.safetensors"
    tg.save(tree, path)
    assert described(tg.load(path)) == described(tree)


def test_a_runs_settings_are_saved_beside_its_weights(path):
    args = argparse.Namespace(out=Path("runs/a"), device=tg.device("cuda:1"), dtype=tg.float16)
    state = SimpleNamespace(seen={1, (2, "b")}, scores=deque([0.5], 3), token=b"\0\xff")
    tg.save({"args": args, "state": state, "net": SimpleNamespace(w=tg.ones(2))}, path)
    loaded = tg.load(path)
    assert (loaded["args"], loaded["state"]) == (args, state)
    assert (loaded["args"].device.index, loaded["state"].scores.maxlen) == (1, 3)
    assert loaded["args"].dtype is tg.float16 and loaded["net"].w.tolist() == [1, 1]
    with pytest.raises(TypeError, match=r"function at 'args\.loss'"):
        tg.save({"args": argparse.Namespace(loss=network)}, path)


def test_names_that_collide_are_kept_apart(path):
    tree = {"a.0": np.ones(1), "a": [np.zeros(1)], "n": np.float32(0.5), "big": np.ones(2, ">f4")}
    tg.save(tree, path)
    loaded = tg.load(path)
    assert (loaded["a.0"], loaded["a"][0], loaded["n"]) == (1, 0, 0.5)
    assert loaded["big"].tolist() == [1, 1]


def test_a_state_dict_is_a_plain_safetensors_file_both_ways(path):
    model, other = network(0, norm="batch"), network(1, norm="batch")
    tg.save(model.state_dict(), path)
    plain = safetensors.numpy.load_file(path)
    assert {name: array.tobytes() for name, array in plain.items()} == bits(model)
    safetensors.numpy.save_file(plain, path, {"format": "pt"})
    other.load_state_dict(tg.load(path))
    assert bits(other) == bits(model)


def test_loaded_tensors_can_be_written_and_outlive_the_file(path):
    tg.save({"w": tg.tensor([1.0], requires_grad=True)}, path)
    loaded = tg.load(path)
    path.write_bytes(b"")
    loaded["w"] += 1
    assert loaded["w"].item() == 2


def test_every_truncation_is_reported(path):
    tg.save({"w": tg.tensor([1.0, 2.0])}, path)
    content = path.read_bytes()
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(CheckpointError, match="truncated"):
            tg.load(path)


def test_foreign_files_are_refused(path):
    path.write_bytes(pickle.dumps({"weights": [1, 2, 3]}))
    with pytest.raises(CheckpointError, match="pickle"):
        tg.load(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data.pkl", "")
    with pytest.raises(CheckpointError, match=r"torch\.save"):
        tg.load(path)
    path.write_text("height,weight\n1,2\n")
    with pytest.raises(CheckpointError, match="not a safetensors file"):
        tg.load(path)
    safetensors.numpy.save_file({"z": np.ones(1, np.complex64)}, path)
    with pytest.raises(CheckpointError, match="'z' as C64"):
        tg.load(path)
    with pytest.raises(FileNotFoundError):
        tg.load(path.with_name("absent"))


@pytest.mark.parametrize(
    ("version", "structure", "message"),
    [
        ("2", "{}", r"version 2.*Upgrade"),
        ("1", "{", "damaged"),
        ("1", json.dumps({"tensor": "absent"}), "damaged"),
        ("1", json.dumps({"class": "Net"}), "damaged"),
        ("1", json.dumps({"arguments": 3}), "damaged"),
    ],
)
def test_unreadable_metadata_is_refused(path, version, structure, message):
    metadata = {"tinygrad_mlp.version": version, "tinygrad_mlp.structure": structure}
    safetensors.numpy.save_file({"w": np.ones(1)}, path, metadata)
    with pytest.raises(CheckpointError, match=message):
        tg.load(path)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def full_disk(_):
        raise OSError(errno.ENOSPC, "No space left")

    tg.save("old", path)
    with pytest.raises(TypeError, match=r"MLP at 'model'.*state_dict"):
        tg.save({"model": network()}, path)
    with pytest.raises(OSError, match="folder"):
        tg.save("new", path.parent)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        tg.save("new", path.parent / "absent" / "file")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        tg.save("new", path)
    assert tg.load(path) == "old"
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix", reason="file modes and links")
def test_modes_and_links_behave_as_for_any_file(path):
    ordinary, link = path.with_name("ordinary"), path.with_name("link")
    ordinary.touch()
    tg.save(1, path)
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    tg.save(2, link)
    assert (link.is_symlink(), tg.load(path)) == (True, 2)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


SAVER = """
import itertools, sys, numpy as np, tinygrad_mlp as tg
for count in itertools.count():
    tg.save({"count": count, "w": np.full(200_000, count)}, sys.argv[1])
    if not count:
        print(flush=True)
"""


def test_a_process_killed_while_saving_leaves_a_whole_checkpoint(path):
    moments = random.Random(0)
    for _ in range(8):
        with subprocess.Popen([sys.executable, "-c", SAVER, path], stdout=subprocess.PIPE) as saver:
            try:
                assert saver.stdout.readline()
                time.sleep(moments.uniform(0, 0.05))
            finally:
                saver.kill()
        loaded = tg.load(path)
        assert np.array_equal(loaded["w"], np.full(200_000, loaded["count"]))


def test_load_takes_pytorchs_arguments_where_they_are_true_of_it(tmp_path):
    tg.save({"epoch": 3}, path := tmp_path / "run.safetensors")
    assert tg.load(path, map_location=tg.device("cpu"), weights_only=True) == {"epoch": 3}
    with pytest.raises(ValueError, match="CPU only"):
        tg.load(path, "cuda")
    path.write_bytes(pickle.dumps({"epoch": 3}))
    with pytest.raises(tg.CheckpointError, match="a pickle"):
        tg.load(path, weights_only=False)


def test_file_objects(tmp_path):
    saved = {"weight": tg.arange(6.0).reshape(2, 3).T, "epoch": 3}
    tg.save(saved, buffer := io.BytesIO())
    (tmp_path / "copy").write_bytes(buffer.getvalue())
    with open(tmp_path / "copy", "rb") as file:
        for source in io.BytesIO(buffer.getvalue()), file, tmp_path / "copy":
            loaded = tg.load(source, lambda storage, place: storage, weights_only=False)
            assert loaded["epoch"] == 3 and tg.equal(loaded["weight"], saved["weight"])
    with pytest.raises(tg.CheckpointError, match="The file is truncated"):
        tg.load(buffer)  # which is at its end
    with pytest.raises(TypeError, match="binary file object"):
        tg.save(saved, io.StringIO())


def test_bfloat16_loads_as_float32():
    halves = np.array([0x3F80, 0xC049, 0x7F80, 0x0001], "<u2").tobytes()
    entries = {
        "count": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]},
        "weight": {"dtype": "BF16", "shape": [2, 2], "data_offsets": [1, 9]},
    }
    header = json.dumps(entries).encode()
    loaded = tg.load(io.BytesIO(len(header).to_bytes(8, "little") + header + b"\x07" + halves))
    assert loaded["weight"].dtype == tg.float32 and loaded["count"].item() == 7
    assert loaded["weight"].tolist() == [[1, -3.140625], [np.inf, 2.0**-133]]
