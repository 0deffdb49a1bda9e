import gc
import pickle
import weakref

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp import nn


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


@pytest.mark.parametrize("sizes", [[3, 1], [3, 4, 1], [3, 5, 4, 2, 1]])
@pytest.mark.parametrize(
    ("name", "phi", "slope"),
    [
        ("tanh", np.tanh, lambda z: 1 - np.tanh(z) ** 2),
        ("sigmoid", sigmoid, lambda z: sigmoid(z) * (1 - sigmoid(z))),
        ("relu", lambda z: np.maximum(z, 0), lambda z: z > 0),
    ],
)
def test_gradients_equal_backpropagation_by_hand(sizes, name, phi, slope):
    """The textbook's notation: samples are columns, and Z[l] = W[l] A[l-1] + b[l]."""
    rng = np.random.default_rng(0)
    m, L = 7, len(sizes) - 1
    X, Y = rng.normal(size=(sizes[0], m)), rng.integers(2, size=(1, m))
    model = nn.MLP(sizes, name, "sigmoid", dtype=np.float64)
    W, b = {}, {}
    for k, layer in enumerate(model.layers, 1):
        nn.init.normal_(layer.bias)
        W[k], b[k] = np.array(layer.weight.tolist()), np.array(layer.bias.tolist())[:, None]

    Z, A = {}, {0: X}
    for k in range(1, L + 1):
        Z[k] = W[k] @ A[k - 1] + b[k]
        A[k] = sigmoid(Z[k]) if k == L else phi(Z[k])
    cost = -np.mean(Y * np.log(A[L]) + (1 - Y) * np.log(1 - A[L]))
    dZ, dA, dW, db = {}, {L: ((1 - Y) / (1 - A[L]) - Y / A[L]) / m}, {}, {}
    for k in range(L, 0, -1):
        dZ[k] = (A[L] - Y) / m if k == L else dA[k] * slope(Z[k])
        dW[k] = dZ[k] @ A[k - 1].T
        db[k] = dZ[k].sum(axis=1)
        dA[k - 1] = W[k].T @ dZ[k]

    values = model.inspect(X.T)
    loss = F.binary_cross_entropy(values.output, Y.T)
    loss.backward()
    pairs = [(loss, cost)]
    for k, layer in enumerate(model.layers, 1):
        pairs += [(layer.weight.grad, dW[k]), (layer.bias.grad, db[k])]
        pairs += [(values.Z[k].T, Z[k]), (values.Z[k].grad.T, dZ[k])]
    for k in range(L + 1):
        pairs += [(values.A[k].T, A[k]), (values.A[k].grad.T, dA[k])]
    for ours, by_hand in pairs:
        assert_allclose(ours.tolist(), by_hand, rtol=1e-12, atol=1e-15)


def test_inspect_names_its_values_and_leaves_the_input_alone():
    model = nn.MLP([2, 3, 1], nn.ReLU(inplace=True), norm="layer").eval()
    x = tg.tensor([[1.0, -2.0]], name="x", requires_grad=True)
    Z, A, output = model.inspect(x)
    assert [z.name for z in Z.values()] == ["Z[1]", "Z[2]"]
    assert (x.name, A[0].name, A[1].name) == ("x", "A[0]", "A[1]")
    assert output is A[2] and output.tolist() == model(x).tolist()
    output.sum().backward()
    assert x.grad.tolist() == A[0].grad.tolist()
    plain = nn.MLP([2, 30, 1], nn.ReLU(inplace=True))
    with tg.no_grad():
        assert plain.inspect(x).Z[1].min() < 0


def test_a_call_keeps_no_graph_alive():
    model = nn.MLP([2, 3, 1])
    gc.disable()
    try:
        called = weakref.ref(model([[1, 2]]).grad_fn)
        inspected = weakref.ref(model.inspect([[1, 2]]).Z[1].grad_fn)
        assert called() is None and inspected() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("settings", "variance"),
    [
        ({}, 2 / 200),
        ({"activation": F.leaky_relu}, 2 / 200),
        ({"activation": nn.GELU}, 2 / 200),
        ({"activation": "Tanh"}, 2 / 250),
        ({"activation": "selu"}, 1 / 200),
        ({"init": "kaiming_uniform"}, 2 / 200),
        ({"init": "glorot_uniform"}, 2 / 250),
        ({"init": "orthogonal"}, 1 / 200),
        ({"init": 0.25}, 0.25),
        ({"init": nn.init.normal_}, 1),
        ({"init": lambda w: np.resize([3, -3], w.shape)}, 9),
    ],
)
def test_the_variance_of_the_first_weights(settings, variance):
    layer = nn.MLP([200, 50, 1], **settings).layers[0]
    assert layer.weight.var().item() == pytest.approx(variance, rel=0.05)
    assert not layer.bias.any()


def test_layout_and_pickling():
    model = nn.MLP(np.array([3, 4, 4, 2]), nn.PReLU(), "softmax", dropout=0.5, norm="batch")
    names = [type(module).__name__ for module in model]
    assert names == ["Linear", "BatchNorm1d", "PReLU", "Dropout"] * 2 + ["Linear", "Softmax"]
    assert model[2].weight is not model[6].weight
    frame = pd.DataFrame({"a": [1, 2], "b": [0.5, 0.1], "c": [True, False]})
    expected = model.eval()(frame.to_numpy(np.float32)).tolist()
    assert pickle.loads(pickle.dumps(model))(frame).tolist() == expected
    assert "Lambda(sin)" in repr(nn.MLP([1, 2, 1], np.sin, norm=nn.RMSNorm))
    assert list(nn.MLP([1, 1], bias=False).state_dict()) == ["0.weight"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"activation": "rellu"}, "Did you mean 'relu'"),
        ({"output_activation": "sigmod"}, "Did you mean 'sigmoid'"),
        ({"init": "xaiver"}, "Did you mean 'xavier'"),
        ({"norm": "batchnorm"}, "Did you mean 'batch'"),
        ({"init": -1.0}, "variance"),
        ({"init": lambda weight: np.ones(2)}, "returned shape"),
        ({"dropout": 2}, "from 0 to 1"),
        *[({"sizes": sizes}, "two or more") for sizes in (3, [3], [3, 0], [3, 2.5])],
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        nn.MLP(**{"sizes": [2, 1], **settings})
