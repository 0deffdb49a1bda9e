"""The vector functions, against NumPy in higher precision."""

import numpy as np
import pytest

import tinygrad_mlp as tg

SPECIAL = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 88.7, 88.8, -103.0, 709.7, 709.9, -745.0]


def samples(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    every_scale = 2.0 ** rng.uniform(info.minexp - info.nmant, info.maxexp - 0.01, 20_000)
    near_turns = np.pi / 2 * np.append(np.arange(4200), rng.integers(1, 600_000, 2000))
    ranges = [rng.uniform(-r, r, 20_000) for r in (1, 3, 30, 800, 2e6)]
    return np.concatenate([SPECIAL, every_scale, -every_scale, near_turns, *ranges]).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "name", ["exp", "expm1", "log", "log1p", "log2", "log10", "tanh", "sin", "cos"]
)
def test_within_four_units_in_the_last_place(name, dtype):
    x = samples(dtype)
    compiled = tg.compile(getattr(tg, name), strict="pure")
    got = compiled(tg.tensor(x)).numpy()
    assert [kernel.kind for kernel in compiled.report().kernels] == ["native"]
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(x.astype(np.longdouble))
        rounded = exact.astype(dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    errors = np.abs(got[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite]))
    assert errors.max() <= 4, x[finite][errors.argmax()]


def test_a_long_float32_sum_keeps_its_digits():
    x = tg.full((3_000_000,), 0.1)
    assert tg.compile(tg.sum, strict="pure")(x).item() == pytest.approx(300_000, rel=1e-7)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "uint64", "bool", "float16"])
def test_other_dtypes(dtype):
    x = tg.tensor((np.arange(70).reshape(7, 10) * 37 % 101).astype(dtype))

    def mixed(x):
        y = x.flip(0)
        return x + y, x * y, tg.maximum(x, y), x < y, x.amax(0), x.amin(1), x.T.clone(), x.double()

    for got, expected in zip(tg.compile(mixed, strict="pure")(x), mixed(x), strict=True):
        np.testing.assert_array_equal(got.numpy(), expected.numpy(), strict=True)


def test_integer_arithmetic_and_powers():
    def mixed(n, x):
        integers = n.abs(), n.sign(), -n, n**3, ~n & 6, n >> (n + 40), (x * 9).long(), n.prod(0)
        return *integers, x**-1, x**0.5, x**0, x**1.7, 2.0**x, x.prod(0)

    n, x = tg.arange(-35, 35), tg.rand(70) + 0.5
    for got, expected in zip(tg.compile(mixed, strict="pure")(n, x), mixed(n, x), strict=True):
        np.testing.assert_allclose(got.numpy(), expected.numpy(), 1e-5 * (got.dtype.kind == "f"))


@pytest.mark.parametrize("dtype", [tg.float32, tg.float64])
def test_whole_and_half_turns_give_exactly_one(dtype):
    x = tg.tensor([0, np.pi, 2 * np.pi], dtype=dtype)
    cosines, sines = tg.compile(lambda x: (x.cos(), (x + np.pi / 2).sin()), strict="pure")(x)
    assert cosines.tolist() == sines.tolist() == [1, -1, 1]


def test_only_a_polynomial_is_rounded_otherwise_than_in_numpy():
    def both(x):
        return (x * 0.3 + 0.7) * 0.9 + 0.1, ((x * 0.3 + 0.7) * x + 0.1) * x + 0.2

    x = tg.rand(3, 1, 100)
    (line, cubic), expected = tg.compile(both, strict="pure")(x), both(x)
    np.testing.assert_array_equal(line, expected[0])
    np.testing.assert_allclose(cubic, expected[1], 1e-6)


@pytest.mark.parametrize("factor", [3.0, 0.0, np.inf, np.nan])
def test_an_unused_element_gets_no_gradient_whatever_its_factor(factor):
    gradient = tg.grad(lambda x: (x * factor)[1] + (x / factor)[1])
    x = tg.ones(9)
    np.testing.assert_array_equal(tg.compile(gradient, strict="pure")(x), gradient(x))
    assert gradient(x)[0] == 0
