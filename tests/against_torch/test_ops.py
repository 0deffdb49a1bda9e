"""Values, dtypes, gradients and kinks against PyTorch, and where we differ on purpose."""

import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.functions.catalogue import ARRAYS, CALLS, evaluate
from tests.ops import kinks
from tests.ops.test_derivatives import for_layouts
from tinygrad_mlp.ops import TABLE

torch = pytest.importorskip("torch")


def outcome(m, expression, arrays):
    """The results of an expression, then the gradients of a weighted sum of them."""
    tensors = {name: m.tensor(x, requires_grad=x.dtype.kind == "f") for name, x in arrays.items()}
    results = evaluate(expression, m, tensors, pad=tg.pad if m is tg else torch.nn.functional.pad)
    for x in results:
        if m.is_tensor(x) and x.requires_grad:
            weights = np.linspace(1, 2, x.numel()).reshape(tuple(x.shape))
            x.backward(m.tensor(weights, dtype=x.dtype), retain_graph=True)
    floats = [x for x in tensors.values() if x.requires_grad]
    results += [m.zeros_like(x) if x.grad is None else x.grad for x in floats]
    return [np.asarray(x.detach().numpy() if m.is_tensor(x) else x) for x in results]


def assert_agree(expression, arrays):
    ours, theirs = (outcome(m, expression, arrays) for m in (tg, torch))
    for place, (found, wanted) in enumerate(zip(ours, theirs, strict=True)):
        tolerance = 1e-9 if wanted.dtype == np.float64 else 2e-4
        np.testing.assert_allclose(
            found, wanted, tolerance, tolerance, err_msg=str(place), strict=True
        )


def in_dtype(arrays, dtype):
    return {name: x.astype(dtype) if x.dtype.kind == "f" else x for name, x in arrays.items()}


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("expression", CALLS)
def test_catalogue(expression, dtype):
    assert_agree(expression, in_dtype(ARRAYS, dtype))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(
    "name", [name for op in TABLE.values() for name in op.public if hasattr(torch, name)]
)
def test_plain_elementwise_ops(name, dtype):
    op = next(op for op in TABLE.values() if name in op.public)
    if name == "floor_divide":  # PyTorch has no derivative for it
        expression = "m.floor_divide(p.detach(), b.detach())"
    else:
        first = "i" if "i" in op.kinds else "p + 1" if op.name == "acosh" else "p"
        second = ", i" if op.kinds == "ii" else ", b" if len(op.kinds or op.rules) == 2 else ""
        expression = f"m.{name}({first}{second})"
    assert_agree(expression, in_dtype(ARRAYS, dtype))


def in_torch(op, tensors, params):
    """The op's counterpart in PyTorch. With no axes to reduce it would reduce all, so add one."""
    if op.family != "reduction":
        library = torch if hasattr(torch, op.name) else torch.nn.functional
        return getattr(library, op.name)(*tensors, *[params[name] for name in op.settings])
    (x,), axis = tensors, params["axis"]
    function = torch.linalg.vector_norm if op.name == "norm" else getattr(torch, op.name)
    others = {name: params[name] for name in op.settings}
    return function(x[..., None], dim=(*axis, x.ndim), **others)


NOT_AS_IN_PYTORCH = {
    "astype": "it has no derivative",
    "floor_divide": "it has no derivative",
    "hypot": "it gives NaN",
    "probability_cross_entropy": "it gives 0 for a certain, right answer, where the slope is ±1",
}


@pytest.mark.parametrize("name", sorted(kinks.STATED.keys() - NOT_AS_IN_PYTORCH.keys()))
def test_the_stated_slopes_at_kinks_are_pytorchs(name):
    op, reached = TABLE[name], []

    def check(layout, rng):
        args, g, stated = kinks.on_kinks(op, layout, rng, np.float64)
        reached.append(g.any())
        tensors = [torch.tensor(x, requires_grad=True) for x in args]
        out = in_torch(op, tensors, layout.params)
        out.backward(torch.tensor(g).reshape(out.shape))
        for x, wanted in zip(tensors, stated, strict=True):
            np.testing.assert_allclose(x.grad.numpy(), wanted, rtol=1e-9, atol=1e-12)

    for_layouts(op, 60, check)
    assert any(reached)


KINKED = {"x": np.array([0.0, 1.0, 1.0, -1.0, 0.5]), "y": np.array([0.0, 1.0, 2.0, -1.0, 0.0])}


@pytest.mark.parametrize(
    "expression",
    [
        *[
            "x.relu()",
            "x.abs()",
            "x.sign()",
            "x.floor()",
            "x.ceil()",
            "x.round()",
            "x.trunc()",
            "x.frac()",
        ],
        *[
            "x.maximum(y)",
            "x.minimum(y)",
            "x.clamp(0,1)",
            "x.clamp(min=y)",
            "x.clamp(max=y)",
            "x%1",
        ],
        *[
            "x.max()",
            "x.amax()",
            "x.abs().min()",
            "x.max(0)[0]",
            "x.median()",
            "x.sort(stable=True)[0]",
        ],
        *[
            "x.prod()",
            "y.prod()",
            "x.cumprod(0)",
            "x.norm(1)",
            "x.norm(m.inf)",
            "(x*0).norm()",
            "(x*0).std()",
        ],
        *["x.cummax(0)[0]", "x.cummin(0)[0]", "x.copysign(y - 1)"],
        *[f"x.scatter_reduce(0, y.long().abs(), x, {how!r})" for how in ("amax", "amin", "prod")],
        *["x**2", "x**1", "x**0", "x.abs()**(y+2)", "x.clamp(y,y+1)", "x.clamp(1,0)", "x.atan2(y)"],
    ],
)
def test_kinks(expression):
    assert_agree(expression, KINKED)


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int32", "int64", "float16", "float32", "float64"]
)
def test_promotion(dtype):
    arrays = {
        "x": np.ones(2, dtype),
        "f": np.ones(2, "f4"),
        "d": np.array(2.0),
        "i": np.ones(2, "i4"),
    }
    expression = (
        "x * 2, x * 0.5, x * True, x * f, x * d, x * i, x / 2, x.sum(), x.cumsum(0), x.exp()"
    )
    ours, theirs = (
        outcome(m, f"{expression}, m.cat([x, i]), x > 0.5", arrays) for m in (tg, torch)
    )
    assert [x.dtype for x in ours] == [x.dtype for x in theirs]
    for other in "bool", "uint8", "int8", "int64", "float16", "float64":
        ours, theirs = (m.promote_types(getattr(m, dtype), getattr(m, other)) for m in (tg, torch))
        assert f"torch.{ours}" == str(theirs)


@pytest.mark.parametrize(
    ("expression", "x", "right"),
    [
        ("x.sqrt()[1]", np.array([0.0, 4]), [0, 0.25]),
        ("m.where(x > 0, x.sqrt(), x)[0]", np.array([-1.0, 4]), [1, 0]),
        ("1 / (1 + (-x).exp())", np.array(-1000.0), 0),
        ("x.norm()", np.float32([3e20, 4e20]), [0.6, 0.8]),
        ("x.logsumexp(0)", np.array([-np.inf, -np.inf]), [0, 0]),
        ("x.prod()", np.float32([1e-30, 1e-30]), [1e-30, 1e-30]),
        ("m.atan2(x[0], x[1])", np.float32([3e20, 4e20]), [1.6e-21, -1.2e-21]),
        ("m.hypot(x[0], x[1])", np.zeros(2), [0, 0]),
    ],
)
def test_where_we_are_right_and_pytorch_is_not(expression, x, right):
    ours, theirs = (outcome(m, expression, {"x": x})[-1] for m in (tg, torch))
    np.testing.assert_allclose(ours, right, rtol=1e-6)
    assert not np.allclose(theirs, right, rtol=1e-6, atol=0)
