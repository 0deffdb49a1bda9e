from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tests.nn.cases import LAYERS, LOSSES, case_name, layer_input, loss_data
from tinygrad_mlp import nn

torch = pytest.importorskip("torch")


def same(ours, theirs):
    assert ours.shape == theirs.shape
    assert_allclose(ours.detach().numpy(), theirs.detach().numpy(), rtol=1e-10, atol=1e-12)


def compare(ours, theirs, *arrays):
    """The same result, and the same gradient for each floating input."""
    mine, other = (
        [lib.tensor(a, requires_grad=a.dtype.kind == "f") for a in arrays] for lib in (tg, torch)
    )
    out, expected = ours(*mine), theirs(*other)
    same(out, expected)
    seed = np.random.default_rng(0).normal(size=out.shape)
    out.backward(seed)
    expected.backward(torch.tensor(seed))
    for x, y in zip(mine, other, strict=True):
        if y.grad is not None:
            same(x.grad, y.grad)


@pytest.mark.parametrize("case", LAYERS, ids=case_name)
def test_layers(case):
    name, args, kwargs, _ = case
    ours, theirs = (getattr(lib, name)(*args, **kwargs).double() for lib in (nn, torch.nn))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    rng = np.random.default_rng(1)
    for training in (False,) if name == "Dropout" else (True, True, False):
        compare(ours.train(training), theirs.train(training), layer_input(case, rng, 5))
    for p, q in zip(ours.parameters(), theirs.parameters(), strict=True):
        same(p.grad, q.grad)
    for a, b in zip(ours.buffers(), theirs.buffers(), strict=True):
        same(a, b)


@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("extra", [(), (2, 4)])
@pytest.mark.parametrize("case", LOSSES, ids=case_name)
def test_losses(case, extra, reduction):
    name, kwargs, *_ = case
    tensors = {k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in kwargs.items()}
    ours = getattr(nn, name)(**kwargs, reduction=reduction)
    theirs = getattr(torch.nn, name)(**tensors, reduction=reduction)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    compare(ours, theirs, *loss_data(case, np.random.default_rng(2), 6, extra))


@pytest.mark.parametrize("name", ["relu", "leaky_relu", "elu", "selu"])
def test_kinks(name):
    compare(getattr(F, name), getattr(torch.nn.functional, name), np.zeros(2))


@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d"])
def test_pooling_over_all_small_settings_with_ties(name):
    x = np.random.default_rng(3).integers(2, size=(2, 10, 11)).astype(float)
    for size in (1, 2, 3, 4, 9):
        for stride in (1, 2, 3, 5):
            for padding in range(size // 2 + 1):
                for ceil_mode in (False, True):
                    settings = dict(stride=stride, padding=padding, ceil_mode=ceil_mode)
                    ours, theirs = (
                        partial(getattr(lib, name), kernel_size=size, **settings)
                        for lib in (F, torch.nn.functional)
                    )
                    compare(ours, theirs, x)


@pytest.mark.parametrize(
    ("name", "shapes", "kwargs"),
    [
        ("normalize", [(3, 4)], {"p": 3}),
        ("cosine_similarity", [(3, 4), (1, 4)], {}),
        ("scaled_dot_product_attention", [(2, 3, 4), (2, 5, 4), (2, 5, 2)], {"is_causal": True}),
        ("scaled_dot_product_attention", [(3, 4), (5, 4), (5, 2), (3, 5)], {"scale": 0.3}),
        ("conv2d", [(2, 5, 5), (3, 2, 3, 3), (3,)], {"padding": "same"}),
        ("kl_div", [(3, 4), (3, 4)], {"reduction": "batchmean", "log_target": True}),
    ],
)
def test_functions(name, shapes, kwargs):
    rng = np.random.default_rng(4)
    ours, theirs = (partial(getattr(lib, name), **kwargs) for lib in (F, torch.nn.functional))
    compare(ours, theirs, *[rng.normal(size=shape) for shape in shapes])


def test_a_state_dict_goes_to_torch_and_back(tmp_path):
    files = pytest.importorskip("safetensors.torch")

    def network():
        return nn.MLP([5, 7, 3], "gelu", norm="batch", dropout=0.1, dtype=np.float64)

    T = torch.nn
    layers = T.Linear(5, 7), T.BatchNorm1d(7), T.GELU(), T.Dropout(0.1), T.Linear(7, 3)
    ours, theirs, again = network(), T.Sequential(*layers).double(), network()
    x = np.random.default_rng(5).normal(size=(8, 5))
    ours(x)  # moves the running statistics
    tg.save(ours.state_dict(), tmp_path / "ours.safetensors")
    theirs.load_state_dict(files.load_file(tmp_path / "ours.safetensors"))
    files.save_file(theirs.state_dict(), tmp_path / "theirs.safetensors")
    again.load_state_dict(tg.load(tmp_path / "theirs.safetensors"))
    same(ours.eval()(x), theirs.eval()(torch.tensor(x)))
    assert again.eval()(x).tolist() == ours(x).tolist()
