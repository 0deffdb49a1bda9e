"""NumPy code gives the same answers on Tensors as on arrays, and stays on the graph."""

# ruff: noqa: E501

import functools
import warnings

import numpy as np
import pytest
import scipy.linalg
import scipy.special
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

import tinygrad_mlp as tg
from tests.functions.compare import assert_gradients, assert_values
from tests.ops import oracle
from tinygrad_mlp.interop.protocols import FUNCTIONS
from tinygrad_mlp.interop.special import _COMPOSED, _SLOPES
from tinygrad_mlp.interop.ufuncs import UFUNCS
from tinygrad_mlp.ops import TABLE

PROGRAMS = [
    "np.matmul(a, v), np.square(a), np.reciprocal(p), np.exp2(a), np.positive(a), np.conjugate(a)",
    "np.floor(a), np.ceil(a), np.trunc(a), np.fmod(a, p), *np.divmod(a, p), np.fabs(a)",
    "np.deg2rad(a), np.rad2deg(a), np.radians(a), np.degrees(a), np.float_power(p, 2)",
    "np.isnan(n), np.isinf(n), np.isfinite(n), np.isposinf(n), np.isneginf(n), np.nan_to_num(n)",
    "np.logical_and(a, k), np.logical_or(i, k), np.logical_xor(i, k), np.logical_not(i)",
    "np.fmax(n, 0.5), np.fmin(0.5, n), np.fmax(a, b), np.vecdot(a, v), np.round(a, 1), np.around(a)",
    "np.ones(4) * a, np.ones(3) @ a, np.float64(2) - a, np.ones(4) < a, np.add(a, [0.1] * 4)",
    "np.add.reduce(a), np.multiply.reduce(a, axis=1), np.maximum.reduce(a, None, keepdims=True)",
    "np.logaddexp.reduce(a), np.logical_or.reduce(k), np.add.accumulate(a), np.subtract.outer(a, w)",
    "np.add(i, 1, dtype=float), np.multiply(a, b, out=p.copy(), where=k), np.exp(v, out=a.copy())",
    "np.sum(c, (0, 1)), np.sum(a, axis=0, keepdims=True), np.sum(a, ()), np.sum(a, 0, out=v.copy())",
    "np.mean(a, 1), np.prod(c, (0, 2)), np.nansum(n[:2]), np.nanmean(n[:2]), np.ptp(a, 1)",
    "np.var(a), np.std(a, axis=0), np.var(a, 1, ddof=1), np.std(a, correction=1, keepdims=True)",
    "np.max(a, 1), np.min(a), np.amax(c, (0, 1)), np.amin(a, ()), np.argmax(a, 0), np.argmin(a)",
    "np.any(k, 1), np.all(k), np.any(k, ()), np.count_nonzero(i, axis=0), np.cumsum(a), np.cumprod(a, 1)",
    "np.median(a), np.median(c, (0, 2)), np.quantile(a, [0.2, 0.9], 1), np.percentile(a, 30)",
    "np.average(a), np.average(a, 0, p[:, 0]), np.average(a, weights=p), np.sort(a, None), np.argsort(a)",
    "np.where(i, a, 0), np.where(a > 0, 1.0, b), *np.where(k), np.clip(a, -1, 0.5), np.clip(a, None, 0.5)",
    "np.reshape(a, (2, 6)), np.reshape(a, (2, 6), order='F'), np.ravel(a, 'F'), np.ravel(e), np.copy(a)",
    "np.transpose(c), np.transpose(c, (1, 0, 2)), np.matrix_transpose(c), np.swapaxes(c, 0, 1)",
    "np.moveaxis(c, 0, 2), np.squeeze(a[None], 0), np.squeeze(a[None]), np.expand_dims(a, (0, -1))",
    "np.broadcast_to(v, (2, 4)), *np.broadcast_arrays(v, a), *np.meshgrid(v, w), np.real(a)",
    "np.atleast_1d(s), np.atleast_2d(v), np.atleast_3d(a), np.flip(a), np.fliplr(a), np.flipud(a)",
    "np.concatenate([a, np.ones((1, 4))]), np.concatenate([a, v], None), np.stack([a, b], 1)",
    "np.hstack([a, b]), np.vstack([a, v], dtype=float), np.dstack([a, b]), np.column_stack([w, w]), np.append(v, 1.0)",
    "*np.split(a, 2, 1), *np.split(a, [1]), *np.array_split(v, 3), *np.hsplit(a, 2), *np.vsplit(a, 3)",
    "np.tile(a, 2), np.repeat(a, 2, 1), np.repeat(w, j), np.roll(a, 1), np.roll(a, 1, (0, 1))",
    "np.pad(a, 1), np.pad(a, ((1, 0), (0, 2)), 'edge'), np.pad(v, 6, 'symmetric'), np.pad(v, 0, 'wrap')",
    "np.pad(a, 1, constant_values=(3, 4)), np.diff(a, axis=0), np.diff(a, prepend=0), np.linspace(v, s, 3)",
    "np.take(a, [0, 5]), np.take(a, j, 1), np.take_along_axis(a, i - 2, 1), np.tril(v), np.triu(a, 1)",
    "np.diag(v, 1), np.diagonal(c, axis1=1, axis2=2), np.trace(c), np.unique(a), np.bincount(j, w)",
    "np.dot(a, v), np.dot(2.0, a), np.dot(a.T, c), np.vdot(a, b), np.inner(a, b), np.outer(a, w)",
    "np.kron(a, b), np.tensordot(a, b.T, 1), np.einsum('ij,kj', a, b, optimize=True), np.linalg.matmul(q, c)",
    "np.linalg.solve(q, q[0, :2].T), np.linalg.solve(q[0], w), np.linalg.inv(q), np.linalg.det(q)",
    "*np.linalg.slogdet(q), np.linalg.cholesky(q @ q.mT), np.linalg.matrix_power(q / 4, 2)",
    "np.linalg.norm(a, axis=0, keepdims=True), np.linalg.vector_norm(a, axis=1), np.linalg.matrix_norm(a)",
    "np.zeros_like(a), np.ones_like(a, int), np.full_like(a, 2, shape=3), np.empty_like(a).shape",
    "np.shape(a), np.ndim(a), np.size(a), np.size(a, 0), np.astype(i, float), np.iscomplexobj(a)",
    "np.result_type(a, 1) == float, np.isclose(a, b), np.allclose(a, b=a), np.array_equal(a, b)",
    "np.array_equiv(a, a), np.argwhere(k), np.flatnonzero(k), *np.nonzero(k), np.isin(i, j)",
    "np.searchsorted(np.sort(v), w), np.digitize(a, [0]), np.argpartition(v, 0)[0], np.nanargmax(n)",
    "np.nanargmin(n), *np.unravel_index(j, (2, 2)), np.shares_memory(a, a.T), np.may_share_memory(a, b)",
    "np.array2string(j) == np.array_str(j) != np.array_repr(j)",
    "np.cbrt(a), np.logaddexp2(a, 0.5), np.ldexp(a, i), *np.modf(a), np.heaviside(a * k, p), np.signbit(a)",
    "np.maximum.accumulate(a), np.minimum.accumulate(a, 1), np.logaddexp.accumulate(v), np.sinc(a)",
    "np.imag(a), np.real_if_close(a), np.angle(a), np.angle(a, True), np.fix(a), np.isrealobj(a)",
    "np.isreal(a), np.iscomplex(a), np.lexsort(i), *np.ix_(j, j), np.ravel_multi_index((j, j), (3, 3))",
    "*np.diag_indices_from(q[0]), *np.tril_indices_from(a), *np.triu_indices_from(a, 1)",
    "*np.dsplit(c, 2), np.diagflat(a[:2], 1), np.rot90(a), np.rot90(c, -1, (2, 1)), np.resize(a, (2, 7))",
    "np.rollaxis(c, 2), np.rollaxis(c, 0, 2), np.rollaxis(c, -2, 3), np.rollaxis(c, 0, -1)",
    "np.delete(a, [0, 2], 1), np.delete(v, j[0]), np.insert(a, 1, w, 1), np.insert(v, [0, 2], 0.1)",
    "np.block([[a, b], [p, np.ones((3, 4))]]), np.compress(k[0], a, 1), np.extract(k, a)",
    "np.partition(a, 1), np.partition(c, [3, 17], None), np.lib.stride_tricks.sliding_window_view(a, (2, 2))",
    "np.select([k, a > 0], [a, b], 0.1), np.choose(j, [w, 0.1, w * w]), np.unwrap(a * 5), np.ediff1d(a)",
    "np.piecewise(a, [a < -1, a > 1], [np.sin, 2, np.exp]), np.piecewise(v, v > 0, [np.cos])",
    "np.apply_along_axis(lambda r: r.std(), 0, a), np.apply_along_axis(np.diag, 1, c), np.apply_along_axis(np.sum, 0, v)",
    "(np.put(x := a.copy(), j, w), np.putmask(x, k, v[:3]), np.fill_diagonal(x, s), x)[-1]",
    "(np.put_along_axis(x := a.copy(), u, s, 1), np.copyto(x, b, where=k), np.subtract.at(x, j, v), x)[-1]",
    "*[f(x, y, m) for f in (np.convolve, np.correlate) for m in ('full', 'same', 'valid') for x, y in [(v, w), (w, v), (v, v[:2]), (v[:2], v)]]",
    "np.convolve(v, [0.1, 0.2]), np.correlate(v, w), np.trapezoid(a), np.trapezoid(a, w, axis=0), np.trapezoid(v, dx=s)",
    "*np.gradient(a), np.gradient(v, s), np.gradient(a, np.cumsum(p[0]), axis=1, edge_order=2), *np.gradient(i, 2, 0.1)",
    "np.interp(a, np.sort(v), v * v), np.interp(w, [-9, 9], v[:2], 1, 2), np.interp([-1, 0, 1, 2], [0, 1], v[:2], s, 3)",
    "np.polyval(w, a), np.polyval([0.1, 2], a), np.polyder(v, 2), np.polyadd(w, v), np.polysub(w, v), np.vander(v, 3)",
    "np.polyfit(v, a[0], 2), np.polyfit(v, a.T, 1, w=p[0]), np.logspace(s, 2, 3), np.geomspace(s, p[0], 3)",
    "*np.linspace(0.1, s, 4, False, True), np.linspace(v, 1, 3, axis=1), np.corrcoef(a), np.corrcoef(v, a[0])",
    "np.cov(a), np.cov(v), np.cov(a, b, False, True), np.cov(a, ddof=2, fweights=i[0] + 1, aweights=p[0])",
    "*[f(np.where(k | (a > 0), a, np.nan), 0) for f in (np.nanmax, np.nanmin, np.nanprod, np.nanvar)]",
    "np.nanmax(n), np.nanmin(i), np.nanprod(n[:2]), np.nancumsum(n[:2]), np.nancumprod(n[:2]), np.nanvar(a, ddof=1), np.nanstd(a, 1)",
    "np.einsum(a, [0, 1], b, [30, 1]), np.einsum(c, [..., 1, 0], [0, ...]), np.einsum(q[0], [0, 0])",
    "np.cross(q, w), np.cross(a, b, axis=0), np.cross(a, q[0, 0], 0, 0, 0), np.linalg.cross(w, q[0, 1])",
    "np.linalg.outer(v, w), np.linalg.vecdot(a, b, axis=0), np.linalg.tensordot(a, b), np.linalg.multi_dot([w, a, b.T])",
    "np.linalg.matrix_transpose(c), np.linalg.diagonal(c, offset=1), np.linalg.trace(c), np.linalg.matrix_rank(a)",
    "*np.linalg.eigh(q), *np.linalg.eigh(q, 'U'), np.linalg.eigvalsh(q), np.linalg.cond(q)",
    "*np.linalg.svd(a, False), np.linalg.svd(a).S, np.linalg.svd(c, compute_uv=False), np.linalg.svdvals(a)",
    "*np.linalg.qr(a.T), np.linalg.qr(a, 'r'), np.linalg.pinv(a), np.linalg.norm(a, 2), np.linalg.norm(a, 'nuc')",
    "*np.linalg.lstsq(a.T, v), *np.linalg.lstsq(a, b, rcond=-1), *np.linalg.lstsq(a.T, b.T)",
    "np.linalg.cholesky(q[0] + 4 * np.eye(3)), np.linalg.cholesky(q + 4 * np.eye(3), upper=True)",
    # Methods, where the call can only be NumPy's.
    "a.size, a.size + 1, a.copy(), a.dot(b.T), a.max(axis=1), a.min(axis=(0, 1), keepdims=True)",
    "c.transpose(1, 0, 2), c.transpose((2, 0, 1)), c.transpose(), a.repeat(2, axis=0), a.clip(0, 1)",
    "a.std(axis=0, ddof=0), a.cumsum(), a.take(j, axis=1), a.round(1), a.astype(int), a.argsort(axis=0)",
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_numpy_code_runs_unchanged(program):
    assert_values(program, np, program)
    assert_gradients(program, np)


def test_every_supported_function_is_tested():
    text = " ".join(PROGRAMS)
    listed = (set(UFUNCS) | set(FUNCTIONS)) - {op.ufunc for op in TABLE.values()}
    assert [f.__name__ for f in listed if f".{f.__name__}(" not in text] == []


@settings(max_examples=60)
@given(st.data())
def test_einsum_equals_numpys(data):
    rng = np.random.default_rng(0)
    sizes = {letter: data.draw(st.integers(0, 3)) for letter in "ijkl"}
    terms = data.draw(st.lists(st.text("ijkl", max_size=3), min_size=1, max_size=4))
    stacks = [data.draw(st.sampled_from([(), (1,), (2,), (3, 1)])) for _ in terms]
    arrays = [rng.normal(size=(*s, *map(sizes.get, t))) for s, t in zip(stacks, terms, strict=True)]
    output = data.draw(st.permutations(sorted(set("".join(terms)))))[: data.draw(st.integers(0, 3))]
    equation = ",".join(f"...{t}" for t in terms)
    equation += data.draw(st.sampled_from(["", f"->{''.join(output)}..."]))
    found = np.einsum(equation, *map(tg.tensor, arrays)).numpy()
    np.testing.assert_allclose(found, np.einsum(equation, *arrays), atol=1e-12, strict=True)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (np.fft.fft, "np.fft.fft"),
        (np.linalg.eigvals, "np.linalg.eigvals"),
        (np.spacing, "np.spacing"),
        (np.subtract.reduce, "np.subtract.reduce"),
        (lambda x: np.sum(x, initial=1), "np.sum with .*initial"),
        (lambda x: np.add.reduce(x, initial=1), "initial"),
        (lambda x: np.exp(x, order="F"), "np.exp with order"),
        (lambda x: np.exp(x, where=[True, False]), "needs out="),
        (lambda x: np.pad(x, 1, "mean"), "np.pad with mode='mean'"),
        (lambda x: np.sum(x, 0.5), "one integer"),
    ],
)
def test_what_is_unsupported_names_itself(call, named):
    with pytest.raises(TypeError, match=named):
        call(tg.ones(2, requires_grad=True))


def test_writing_into_an_array_never_drops_a_gradient():
    array, x = np.ones(2), tg.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="drop the gradient"):
        array += x
    with pytest.raises(RuntimeError, match="drop the gradient"):
        np.add.at(array, [0, 0], x)
    assert array.tolist() == [1, 1]
    same = array
    array += x.detach()
    with tg.no_grad():
        array -= 3 * x
    assert array is same and array.tolist() == [-1, -1]


def test_add_at_accumulates_on_the_graph():
    x, total = tg.ones(3, requires_grad=True), tg.zeros(2)
    np.add.at(total, [1, 1, 0], x)
    total.backward([3.0, 5.0])
    assert (total.tolist(), x.grad.tolist()) == ([1, 2], [5, 5, 3])


def test_a_write_into_an_array_is_repeated_by_compiled_code():
    total = np.zeros(2, np.float32)
    step = tg.compile(lambda x: np.add(total, x, out=total) is total)
    for _ in range(4):
        step(tg.ones(2))
    assert total.tolist() == [4, 4]


def test_an_operand_that_converts_itself():
    x = tg.tensor([1.0, 2.0], requires_grad=True)

    class Wrapped:
        def __as_tensor__(self):
            return x

    (np.multiply(x, Wrapped()).sum() + np.concatenate([x, Wrapped()]).sum()).backward()
    assert x.grad.tolist() == [4, 6]


@pytest.mark.parametrize("shape", [(5, 2), (2, 2, 5)])
def test_a_full_svd_has_numpys_basis_for_the_null_space(shape):
    a = np.random.default_rng(0).normal(size=shape)
    for ours, numpys in zip(tg.vjp(np.linalg.svd, a)[0], np.linalg.svd(a), strict=True):
        np.testing.assert_allclose(ours, numpys, atol=1e-12)


def test_with_no_gradient_to_lose_numpy_does_what_we_lack():
    x = tg.tensor([1.0, 2.0])
    assert np.fft.fft(x).tolist() == [3, -1] and np.sum(x, initial=1) == 4
    assert np.gcd(tg.tensor([4]), 6).tolist() == [2]


def test_with_no_floats_to_go_by_the_dtype_is_numpys():
    x = tg.tensor([1.0, 2.0])
    assert {np.where(x > 1, 1, 0.1).dtype, np.mean(x > 1).dtype, np.exp(x.long()).dtype} == {
        tg.double
    }
    kept = [np.where(x > 1, x, 0.1), np.append(x, 0.1), np.sqrt(2) * x.long(), x / x.size]
    assert {y.dtype for y in kept} == {tg.float32} and tg.get_default_dtype() == tg.float32
    assert np.append(x.double(), 0.1)[2].item() == 0.1


POSITIVE, SHARE = np.array([0.4, 1.7, 3.2]), np.array([0.2, 0.5, 0.9])
SCIPYS = {
    **dict.fromkeys(_COMPOSED.keys() | _SLOPES.keys(), (POSITIVE,)),
    **dict.fromkeys(["logit", "erfinv", "erfcinv", "ndtri"], (SHARE,)),
    **dict.fromkeys(
        ["xlogy", "xlog1py", "rel_entr", "kl_div", "beta", "betaln"], (POSITIVE, SHARE)
    ),
    **dict.fromkeys(["gammainc", "gammaincc", "jv", "yv", "yn", "iv", "kv", "ive"], (2, POSITIVE)),
    "huber": (SHARE * 3, POSITIVE),
    "betainc": (2, 1.5, SHARE),
}


@pytest.mark.parametrize("name", sorted(SCIPYS))
def test_scipys_ufuncs(name):
    settings = [x for x in SCIPYS[name] if np.ndim(x) == 0]
    arrays = SCIPYS[name][len(settings) :]
    function = functools.partial(getattr(scipy.special, name), *settings)
    np.testing.assert_allclose(function(*map(tg.tensor, arrays)), function(*arrays), rtol=1e-12)
    oracle.assert_derivatives(function, arrays, order=2)


def test_scipys_ufuncs_in_batches_and_compiled():
    slopes = tg.vmap(tg.grad(lambda x: scipy.special.j0(x)))
    with warnings.catch_warnings(action="ignore", category=tg.CompileWarning):
        for function in (slopes, *[tg.compile(slopes)] * 3):
            np.testing.assert_allclose(function(POSITIVE), -scipy.special.j1(POSITIVE))
    with pytest.raises(TypeError, match="jv in argument 0"):
        tg.grad(scipy.special.jv)(1.0, 2.0)


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (scipy.special.logsumexp, "tg.logsumexp"),
        (scipy.special.softmax, "tg.softmax"),
        (scipy.stats.norm.logpdf, "tg.distributions"),
        (scipy.linalg.expm, "matrix_exp"),
        (np.ones((2, 2)).dot, r"np.dot\(array, t\)"),
        (lambda x: np.array([x, x]), "tinygrad_mlp.numpy"),
        (lambda x: np.array([x[0, 0], x[1, 1]]), "tinygrad_mlp.numpy"),
    ],
)
@pytest.mark.parametrize("x", [np.eye(2), tg.eye(2)])
def test_what_cannot_be_intercepted_says_what_to_use(call, advice, x):
    with pytest.raises(RuntimeError, match=advice):
        tg.vjp(call, x)


class Foreign:
    def __array_ufunc__(self, *args, **kwargs):
        return "theirs"

    __array_function__ = __radd__ = __rmatmul__ = __gt__ = __array_ufunc__


def test_a_foreign_type_gets_its_turn():
    def calls(x):
        y = Foreign()
        found = [np.add(x, y), np.concatenate([x, y]), x + y, x @ y, x < y]
        x += y
        return [*found, x]

    assert calls(tg.ones(2)) == tg.vjp(lambda x: (x, calls(x)), np.ones(2), has_aux=True)[2]
    assert set(calls(tg.ones(2))) == {"theirs"} and tg.ones(2) != object()
    with pytest.raises(TypeError, match="lack a return"):
        tg.ones(2) + None


def test_a_pseudoinverse_keeps_its_digits_at_second_order():
    left, right, u, v = np.random.default_rng(0).normal(size=(4, 5, 5))
    a = np.linalg.qr(left).Q * np.geomspace(1, 1e-6, 5) @ np.linalg.qr(right).Q
    found, exact = (
        tg.hvp(lambda x, f=f: (f(x) * u).sum(), a, v) for f in (np.linalg.pinv, np.linalg.inv)
    )
    assert np.abs(found - exact).max() < 1e-9 * np.abs(exact).max()
