"""The quicker ways that large arrays take give what the plain ones do."""

import numpy as np
import pytest

import tinygrad_mlp as tg
from tinygrad_mlp.ops import TABLE, tuned
from tinygrad_mlp.ops.indexing import ARRAY, along

SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-38, -1e30, 1e-45]


def sample(*shape, dtype=np.float32, special=False):
    x = np.random.default_rng(sum(shape)).standard_normal(shape) * 3
    if special:
        x.flat[: len(SPECIAL)] = SPECIAL
    with np.errstate(all="ignore"):
        return x.astype(dtype)


def assert_same_bits(found, wanted):
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    assert found.tobytes() == wanted.tobytes()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int8, np.int64, bool])
def test_where_keeps_every_bit(dtype):
    condition, x = sample(70, 70) > 0, sample(70, 70, dtype=dtype, special=True)
    for pair in [(x, x.T), (x[0], x[:, :1]), (dtype(1), x), (x[::-1], np.stack([x, x.T]))]:
        assert_same_bits(tuned.where(condition, *pair), np.where(condition, *pair))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("exponent", [3, 4, 5, 16, -2, -3, -16, 1.5, -0.5, 7.5, 2.25, 17, np.inf])
def test_powers_are_right_to_rounding(dtype, exponent):
    plain = sample(600, dtype=dtype)
    for x in (sample(600, dtype=dtype, special=True), plain * (np.abs(plain) > 1), np.abs(plain)):
        with np.errstate(all="ignore"):
            found = tuned.power(x, float(exponent))
            wanted = (x.astype(np.longdouble) ** exponent).astype(dtype)
        numbers = ~np.isnan(wanted)
        assert found.dtype == dtype
        assert np.isnan(found[~numbers]).all()
        np.testing.assert_array_max_ulp(found[numbers], wanted[numbers], 1)
        assert (np.signbit(found) == np.signbit(wanted))[numbers].all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_erfc_in_place_equals_its_expansion(dtype):
    x, op = sample(5000, dtype=dtype, special=True) * 4, TABLE["erfc"]
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(op(x), op.expansion(x), strict=True)


def test_expm1_keeps_its_digits_when_most_elements_are_far_below_zero():
    x = np.concatenate([-2 - np.abs(sample(5000)), sample(500, special=True) * 1e-3]).reshape(-1, 5)
    for each in (x, x.T):
        found, far = tuned.expm1(each), each <= -2
        np.testing.assert_allclose(found[far], np.expm1(each[far].astype(np.float64)), rtol=1.2e-7)
        np.testing.assert_array_equal(found[~far], np.expm1(each[~far]))


@pytest.mark.parametrize("key", [np.s_[..., 1:8], np.s_[:, ::-2, 2:], np.s_[..., ::2], np.s_[1:]])
def test_short_rows_are_copied_added_and_joined(key):
    x = sample(40, 30, 9)
    part, other = x[key], sample(*x[key].shape)
    assert_same_bits(tuned.copy(part), part.copy())
    for axis in range(3):
        for parts in ([part, other, part], [part, other.astype(np.float64)]):
            assert_same_bits(tuned.concatenate(*parts, axis=axis), np.concatenate(parts, axis))
    for values in (other, other[0], other[..., :1], other.astype(np.float64), np.float32(2)):
        found, wanted = x.copy(), x.copy()
        tuned.add_into(found[key], values)
        wanted[key] += values
        assert_same_bits(found, wanted)
        tuned.copy_into(found[key], values)
        wanted[key] = values
        assert_same_bits(found, wanted)


@pytest.mark.parametrize(("low", "high"), [(0, 2000), (0, 300), (0, 2), (-2000, 2000)])
@pytest.mark.parametrize("shape", [(3000,), (60, 50)])
def test_repeated_rows_add_up_in_their_order(low, high, shape):
    rows, values = np.random.default_rng(0).integers(low, high, shape), sample(*shape, 4, 8)
    wanted = np.zeros((2000, 4, 8), np.float32)
    np.add.at(wanted, rows, values)
    assert_same_bits(TABLE["scatter"](values, rows, index=(ARRAY, ...), shape=wanted.shape), wanted)

    table = tg.zeros(wanted.shape, requires_grad=True)  # and on top of a gradient that is there
    tg.autograd.backward([table[rows], table[rows], table * 1], [values, values, wanted])
    np.testing.assert_allclose(table.grad, 3 * wanted, rtol=1e-6)


@pytest.mark.parametrize("shape", [(70_001, 1), (3, 7000, 5), (9, 9000)])
def test_a_row_is_added_to_every_row(shape):
    x, row = sample(*shape), sample(shape[-1])
    wanted = x + row
    tuned.add_to_each_row(x, row)
    assert_same_bits(x, wanted)


@pytest.mark.parametrize("axis", [1, 2])
def test_picks_along_a_later_axis(axis):
    x, picks = sample(50, 40, 30), np.random.default_rng(0).integers(-30, 30, (3, 20))
    key, index = (*[slice(None)] * axis, picks), along(axis)
    assert_same_bits(TABLE["getitem"](x, picks, index=index), x[key])
    values, wanted = sample(*x[key].shape), np.zeros_like(x)
    np.add.at(wanted, key, values)
    assert_same_bits(TABLE["scatter"](values, picks, index=index, shape=x.shape), wanted)


def test_of_many_writes_to_one_element_the_last_stays():
    x, values = sample(30, 20), sample(30, 50)
    key = np.arange(30)[:, None], np.random.default_rng(0).integers(20, size=(30, 50))
    found = TABLE["setitem"](x, values, *key, index=(ARRAY, ARRAY, ...))
    x[key] = values
    assert_same_bits(found, x)


def test_a_row_out_of_range_is_refused():
    with pytest.raises(IndexError, match="2000"):
        tg.zeros(2000, 8).index_put((tg.arange(1000, 2001),), tg.ones(1001, 8), accumulate=True)


def test_a_mask_that_keeps_everything_still_gives_a_tensor_of_its_own():
    x = tg.ones(5000)
    view, kept = x[:2], TABLE["masked"](x, x > 0)
    view += 1
    kept[2] = 5
    assert (x[:3].tolist(), kept[:3].tolist()) == ([2, 2, 1], [1, 1, 5])
