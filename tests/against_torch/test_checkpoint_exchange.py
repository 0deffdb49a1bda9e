import numpy as np
import pytest

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tests.training.jobs import bits, blobs, fit, network

torch = pytest.importorskip("torch")
files = pytest.importorskip("safetensors.torch")


def test_a_state_dict_goes_to_torch_and_back(tmp_path):
    X, y = blobs()
    ours, again = network(0, norm="batch"), network(1, norm="batch")
    fit(ours, X, y)
    layers = torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.ReLU(), torch.nn.Linear(8, 3)
    theirs = torch.nn.Sequential(*layers).eval()

    tg.save(ours.state_dict(), tmp_path / "there")
    theirs.load_state_dict(files.load_file(tmp_path / "there"))
    expected = ours.eval()(X).detach()
    np.testing.assert_allclose(theirs(torch.from_numpy(X)).detach(), expected, atol=1e-5)

    files.save_file(theirs.state_dict(), tmp_path / "back")
    again.load_state_dict(tg.load(tmp_path / "back"))
    assert bits(again) == bits(ours)


def test_files_that_cannot_be_read_say_what_to_do(tmp_path):
    torch.save({"w": torch.ones(1)}, tmp_path / "pickled")
    with pytest.raises(ValueError, match="save_file"):
        tg.load(tmp_path / "pickled")


def test_bfloat16_comes_as_the_same_numbers_in_float32(tmp_path):
    theirs = torch.linspace(-3, 3, 50).bfloat16()
    files.save_file({"w": theirs}, tmp_path / "narrow")
    ours = tg.load(tmp_path / "narrow")["w"]
    assert (ours.dtype, ours.tolist()) == (tg.float32, theirs.tolist())


def test_fit_takes_a_torch_data_loader():
    X, y = blobs()
    dataset = torch.utils.data.TensorDataset(torch.from_numpy(X), torch.from_numpy(y))
    history = fit(network(), torch.utils.data.DataLoader(dataset, 16), loss=F.cross_entropy)
    assert history == fit(network(), X, y, batch_size=16, shuffle=False)
