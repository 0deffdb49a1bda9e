"""Calls of every public function, written so that they run on this package or on PyTorch.

Each entry is ``expression: reference``. The expression uses the library as ``m``; the reference
is plain NumPy, or None if the expression itself runs on NumPy with the same meaning.
"""

# ruff: noqa: E501

import re

import numpy as np
import scipy.linalg
import scipy.special

_rng = np.random.default_rng(0)
ARRAYS = {
    "a": _rng.normal(size=(3, 4)),
    "b": _rng.normal(size=(3, 4)),
    "c": _rng.normal(size=(2, 3, 4)),
    "v": _rng.normal(size=4),
    "w": _rng.normal(size=3),
    "p": _rng.uniform(0.1, 0.9, (3, 4)),
    "q": _rng.normal(size=(2, 3, 3)) + 4 * np.eye(3),
    "s": np.array(1.7),
    "e": np.zeros((0, 3)),
    "i": np.array([[0, 2, 2, 1], [3, 3, 0, 1], [1, 0, 3, 2]]),
    "j": np.array([2, 0, 2]),
    "u": np.array([[2, 0], [1, 3], [0, 1]]),
    "k": np.array([[True, False, True, True], [False] * 4, [True] * 4]),
    "n": np.array([1.5, np.nan, -np.inf, np.inf, -2.0]),
}


def put(x, key, values, add=False):
    x = x.copy()
    np.add.at(x, key, values) if add else x.__setitem__(key, values)
    return x


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def grouped(x, index, src, how, include_self):
    x = x.copy()
    for row, column in np.ndindex(x.shape):
        if group := [x[row, column]] * include_self + list(src[row, index[row] == column]):
            x[row, column] = how(group)
    return x


HELPERS = {"np": np, "put": put, "softmax": softmax, "rows": np.arange(3)[:, None]}
HELPERS |= {"sp": scipy.special, "expm": scipy.linalg.expm, "grouped": grouped}
HELPERS |= {"plu": scipy.linalg.lu, "lu_factor": scipy.linalg.lu_factor}

CALLS = {
    # Elementwise
    "m.add(a, v, alpha=2)": "a + 2 * v",
    "a.sub(3, alpha=0.5)": "a - 1.5",
    "m.subtract(a, b) * m.divide(a, p) + m.multiply(a, s) - m.negative(b)": None,
    "a.div(p, rounding_mode='floor')": "a // p",
    "a.div(p, rounding_mode='trunc')": "np.trunc(a / p)",
    "(i - 2).div(2, rounding_mode='trunc')": "np.trunc((i - 2) / 2).astype(int)",
    "m.fmod(a, -p), m.fmod(i - 3, 2), a % p, i // 2, 2**i, i << 1, i >> 1, i & 1, i | 4, i ^ 1": None,
    "p.pow(exponent=a), a**2, a**3, 2**a, p**0.5, p**-1": "p**a, a**2, a**3, 2**a, p**0.5, 1 / p",
    "m.square(a), m.reciprocal(p), m.exp2(a), m.deg2rad(a), m.rad2deg(a), +a, -a, abs(a)": None,
    "p.rsqrt(), p.logit(), a.logit(0.2)": "p**-0.5, np.log(p / (1 - p)), -np.log(1 / a.clip(0.2, 0.8) - 1)",
    "m.xlogy(a, p), m.xlogy(a, 3.0), m.xlogy(0.0, p)": "a * np.log(p), a * np.log(3), 0 * p",
    "m.floor(a), m.ceil(a), m.trunc(a), m.round(a), m.sign(a), m.round(a, decimals=1)": None,
    "m.round(a * 100, decimals=-1)": None,
    "i.floor(), i.ceil(), i.round(), i.nan_to_num(), a.frac()": "i, i, i, i, a - np.trunc(a)",
    "a.clamp(-0.5, 0.5), a.clamp(min=b), a.clamp(max=0), a.clip(1, -1)": "a.clip(-0.5, 0.5), a.clip(b), a.clip(max=0), a.clip(1, -1)",
    "a.clamp_min(v), a.clamp_max(v)": "np.maximum(a, v), np.minimum(a, v)",
    "a.lerp(b, p), a.lerp(b, 0.25), a.lerp(b, 0.75)": "a + p * (b - a), a + (b - a) / 4, b + (a - b) / 4",
    "a.addcmul(b, p, value=2), a.addcdiv(b, p, value=-1)": "a + 2 * b * p, a - b / p",
    "m.where(k, a, v), m.where(k, a, 0.1), *m.where(k), ~k": None,
    "a.where(k, b), a.masked_fill(k[0], -9), i.masked_fill(k, 7)": "np.where(k, a, b), np.where(k[0], -9, a), np.where(k, 7, i)",
    "m.isnan(n), m.isinf(n), m.isfinite(n), m.isfinite(i), m.isclose(n, n), m.isclose(i, i + k)": None,
    "m.nan_to_num(n, nan=1.0, posinf=2.0, neginf=-3.0), m.isclose(n, n, equal_nan=True)": None,
    "m.allclose(a, a + 1e-9), m.allclose(a, b)": None,
    "m.equal(a, a), m.equal(a, b), m.equal(a, a[None])": "True, False, False",
    "m.logical_and(i, k), m.logical_or(i, k), m.logical_xor(i, k), m.logical_not(i)": None,
    "a < b, a <= b, a > 0, 0 >= a, i == 2, i != 2, 3 in i, 9 in i": None,
    "m.hypot(a, b), m.arctan2(a, b), m.logaddexp(a, v), m.maximum(a, v), m.minimum(a, v)": None,
    "m.copysign(a, b), m.copysign(i, -0.0), m.nextafter(a, b)": "np.copysign(a, b), -1.0 * i, np.nextafter(a, b)",
    # Special functions
    "a.lgamma(), a.digamma(), p.erfinv(), p.polygamma(1), m.polygamma(2, p), m.polygamma(0, p)": "sp.gammaln(a), sp.psi(a), sp.erfinv(p), sp.polygamma(1, p), sp.polygamma(2, p), sp.psi(p)",
    "(p + 1).mvlgamma(3), m.igamma(i.double() + 0.5, 3 * p), m.igammac(i.double() + 1, 9 * p)": "sp.multigammaln(p + 1, 3), sp.gammainc(i + 0.5, 3 * p), sp.gammaincc(i + 1, 9 * p)",
    "m.special.erfcx(a), m.special.ndtr(a), m.special.log_ndtr(4 * a), m.special.ndtri(p)": "sp.erfcx(a), sp.ndtr(a), sp.log_ndtr(4 * a), sp.ndtri(p)",
    "m.sinc(a), m.special.sinc(a * k / 9)": "np.sinc(a), np.sinc(a * k / 9)",
    "m.special.entr(p), m.special.xlog1py(a, p), m.special.expit(a), m.special.gammaln(p), m.special.psi(p)": "sp.entr(p), sp.xlog1py(a, p), sp.expit(a), sp.gammaln(p), sp.psi(p)",
    # Reductions
    "a.sum(), c.sum((0, -1)), c.sum(axis=1, keepdims=True), s.sum(), e.sum(0), k.sum(), i.sum(1)": None,
    "a.mean(), c.mean((0, 2)), c.mean(axis=-1, keepdims=True), s.mean(), e.mean(1)": None,
    "s.sum(0), s.mean(-1), s.prod(0), s.cumsum(0), s.softmax(0), s.amax(0)": "s, s, s, s, s / s, s",
    "i.sum(dtype=m.float64), i.mean(dtype=m.float64), i.sum(dtype=m.int32), i.prod(1)": None,
    "m.nansum(n[:2]), m.nanmean(n[:2]), m.count_nonzero(i), m.count_nonzero(i, 1)": None,
    "a.prod(), c.prod(1), e.prod(0), a.cumsum(1), a.cumprod(0), k.cumsum(-1), e.cumprod(0)": None,
    "a.var(), a.var(False), a.std(0), c.var((0, 2), correction=2, keepdim=True), a.std(1, False)": "a.var(ddof=1), a.var(), a.std(0, ddof=1), c.var((0, 2), ddof=2, keepdims=True), a.std(1)",
    "c.norm(), a.norm(1, 0), a.norm(3, 1, True), a.norm(m.inf), a.norm(-m.inf), a.norm(-1), e.norm()": "np.sqrt((c * c).sum()), abs(a).sum(0), np.linalg.norm(a, 3, 1, True), abs(a).max(), abs(a).min(), 1 / (1 / abs(a)).sum(), 0.0",
    "(a * k).norm(0, 1)": "k.sum(1) * 1.0",
    "m.amax(c, (0, 2)), m.amin(a, 1), a.max(), a.min(), a.argmax(), c.argmin(1), s.argmax()": None,
    "a.argmax(1, keepdim=True), k.any(), k.any(1), k.all(1), i.all(), e.any(), e.all(0)": "a.argmax(1)[:, None], k.any(), k.any(1), k.all(1), i.all(), e.any(), e.all(0)",
    "*a.max(1), *a.min(dim=0, keepdim=True), *s.max(0)": "a.max(1), a.argmax(1), a.min(0)[None], a.argmin(0)[None], s, 0",
    "m.max(a, b), a.min(other=v)": "np.maximum(a, b), np.minimum(a, v)",
    "c.logsumexp((0, 1)), a.softmax(0), a.log_softmax(-1)": "np.log(np.exp(c).sum((0, 1))), softmax(a, 0), np.log(softmax(a, 1))",
    # Order
    "*a.sort(), *a.sort(0, descending=True), *s.sort()": "np.sort(a), a.argsort(), -np.sort(-a, 0), (-a).argsort(0), s, 0",
    "i.argsort(dim=1, descending=True, stable=True), n.argsort(), n.argsort(descending=True)": "(-i).argsort(stable=True), n.argsort(), n.argsort()[::-1]",
    "*a.topk(2), *a.topk(1, 0, largest=False), a.topk(0).values": "np.sort(a)[:, :1:-1], a.argsort()[:, :1:-1], a.min(0)[None], a.argmin(0)[None], a[:, :0]",
    "c.flatten().topk(2).values, c.flatten().topk(2, largest=False).indices": "np.sort(c, None)[:-3:-1], c.argsort(None)[:2]",
    "*a.kthvalue(2), a.median(), *a.median(0), i.median(), s.median()": "np.sort(a)[:, 1], a.argsort()[:, 1], np.sort(a, None)[5], np.median(a, 0), a.argsort(0)[1], 1, s",
    "*a.cummax(1), a.cummin(0).values, i.cummax(1).indices, i.cummin(-1).indices, *s.cummax(0)": "np.maximum.accumulate(a, 1), np.stack([a[:, :end].argmax(1) for end in (1, 2, 3, 4)], 1), np.minimum.accumulate(a), [[0, 1, 2, 2], [0, 1, 1, 1], [0, 0, 2, 2]], [[0, 0, 0, 0], [0, 1, 2, 2], [0, 1, 1, 1]], s, 0",
    "m.quantile(a, 0.3), m.quantile(c, 0.5, 1), m.quantile(a, 1.0, 0)": None,
    "m.unique(i), *m.unique(i, return_inverse=True, return_counts=True), m.bincount(j, minlength=5)": None,
    "m.bincount(j, j.double())": "np.bincount(j, j)",
    # Shapes
    "c.reshape(-1, 4), c.reshape((4, 6)), s.reshape(1, 1), e.reshape(-1, 1), a.ravel(), a.T, c.mT": None,
    "a.view(2, -1), a.view_as(a.T), a.T.reshape_as(a), c.flatten(1), s.flatten(), a.unflatten(1, (2, -1))": "a.reshape(2, 6), a.reshape(4, 3), a.T.reshape(3, 4), c.reshape(2, 12), s[None], a.reshape(3, 2, 2)",
    "a[None, :, None].squeeze(), a[None].squeeze((0, 1)), a.unsqueeze(-1), s.unsqueeze(0), s.squeeze(0)": "a, a, a[..., None], s[None], s",
    "c.permute(2, 0, 1), c.transpose(0, -1), a.t(), v.t(), c.movedim((0, 1), (2, 0))": "c.transpose(2, 0, 1), c.swapaxes(0, 2), a.T, v, np.moveaxis(c, (0, 1), (2, 0))",
    "m.swapaxes(c, 0, 1), m.moveaxis(c, 0, -1), m.broadcast_to(v, (2, 4)), m.tile(a, (2,)), m.tile(v, (2, 1, 2))": None,
    "w[:, None].expand(2, -1, 4), v.expand_as(a), v.expand(4), *m.broadcast_tensors(v, a)": "np.broadcast_to(w[:, None], c.shape), v + 0 * a, v, v + 0 * a, a",
    "m.atleast_1d(s), *m.atleast_2d(s, v, c), *m.atleast_3d(s, v, a)": None,
    "c.select(1, -1), c.narrow(2, -3, 2), c.flip(0, -1), m.flip(a, dims=[1])": "c[:, -1], c[..., 1:3], c[::-1, :, ::-1], a[:, ::-1]",
    "a.diagonal(), a.diagonal(2), a.T.diagonal(-1), c.diagonal(-1, 2, 0), a[:2, :2].diagonal(), a.diagonal(9)": None,
    "a.size(), a.size(-1), a.dim(), a.numel(), a.element_size(), a.is_floating_point(), m.is_tensor(a)": "(3, 4), 4, 2, 12, a.itemsize, True, True",
    "a.T.is_contiguous(), a.T.contiguous().is_contiguous(), a.contiguous(), m.clone(a), m.detach(i)": "False, True, a, a, i",
    "m.cat([a, b], -1), m.cat([a.new_zeros(0), a]), m.cat([i, a]), m.stack([a, b], dim=-1), m.stack([s, s])": "np.hstack([a, b]), a, np.vstack([i, a]), np.stack([a, b], -1), np.stack([s, s])",
    "m.concatenate([a, b], axis=1), m.hstack([v, s]), m.hstack([a, b]), m.vstack([a, v]), m.column_stack([w, a])": None,
    "*a.split(3, 1), *a.split([1, 0, 2]), *a.chunk(2), *e.chunk(2), *a.unbind(1)": "a[:, :3], a[:, 3:], a[:1], a[:0], a[1:], a[:2], a[2:], e, e, *a.T",
    "*a.tensor_split(3, 1), *a.tensor_split([1, 5])": "*np.array_split(a, 3, 1), *np.array_split(a, [1, 5])",
    "a.repeat(2, 1, 3), a.repeat_interleave(2), a.repeat_interleave(j, dim=0)": "np.tile(a, (2, 1, 3)), a.repeat(2), a.repeat(j, 0)",
    "m.roll(a, 5), m.roll(c, (1, -1), (0, 2)), m.roll(e, 1, 0), m.diff(a), m.diff(k), m.diff(a, 2, 0, prepend=b)": None,
    "pad(a, (1, 2, 1, 0), value=7), pad(a, (-1, 1))": "np.pad(a, ((1, 0), (1, 2)), constant_values=7), np.pad(a[:, 1:], ((0, 0), (0, 1)))",
    "[pad(c, (2, 1), mode) for mode in ('reflect', 'replicate', 'circular')]": "[np.pad(c, ((0, 0), (0, 0), (2, 1)), mode) for mode in ('reflect', 'edge', 'wrap')]",
    # Indexing
    "a[1], a[-1, 2], a[:, 1:3], c[..., None, 0], a[j], a[j, j], a[k], a[:, i], c[:, j, [0, 1, 1]], a[[]]": None,
    "a.gather(1, i), a.gather(1, i[:2, :3]), s.gather(0, j[1])": "a[rows, i], a[rows[:2], i[:2, :3]], s",
    "a.take_along_dim(i[:1], 1), a.take_along_dim(j), a.index_select(1, j), a.take(i), a.masked_select(k[0])": "a[:, i[0]], a.take(j), a[:, j], a.take(i), a[:, k[0]].ravel()",
    "a.scatter(1, u, b[:, :2]), a.scatter(1, u, 5.0), a.scatter(1, u, value=2), a.scatter_add(1, i, b)": "put(a, (rows, u), b[:, :2]), put(a, (rows, u), 5), put(a, (rows, u), 2), put(a, (rows, i), b, True)",
    "[a.scatter_reduce(1, i, b, how) for how in ('sum', 'prod', 'mean', 'amax', 'amin')]": "[grouped(a, i, b, how, True) for how in (np.sum, np.prod, np.mean, np.max, np.min)]",
    "[a.scatter_reduce(1, i, b, how, include_self=False) for how in ('sum', 'prod', 'mean', 'amax', 'amin')]": "[grouped(a, i, b, how, False) for how in (np.sum, np.prod, np.mean, np.max, np.min)]",
    "a.index_add(0, j, b, alpha=2), a.index_copy(0, j[:2], b[:2]), a.index_fill(1, j, 3)": "put(a, j, 2 * b, True), put(a, j[:2], b[:2]), put(a, (..., j), 3)",
    "a.index_put((j, j), w, accumulate=True), a.index_put((k,), s)": "put(a, (j, j), w, True), put(a, k, s)",
    "k.nonzero(), *k.nonzero(as_tuple=True)": "np.argwhere(k), *k.nonzero()",
    "m.tril(c), m.triu(a, 1), m.tril(k, -1), m.diag(v), m.diag(v, -2), m.diag(a, 1), m.trace(a)": None,
    "a.diag_embed(1)": "np.stack([np.diag(row, 1) for row in a])",
    # Products
    "a @ b.T, a @ v, w @ a, v @ v, c @ a.T, c @ v, w @ c, q @ c, a.T @ c, e @ a, i @ i.T, v.dot(v)": None,
    "a.mm(b.T), a.mv(v), q.bmm(c), m.addmm(w, a, b.T, beta=2, alpha=3), w.addmm(a, b.T, beta=0)": "a @ b.T, a @ v, q @ c, 2 * w + 3 * a @ b.T, a @ b.T",
    "m.outer(v, w), m.inner(c, a), m.inner(s, a), m.kron(a, v), m.tensordot(c, a), m.tensordot(c, q, ([0, 1], [0, 2]))": None,
    "m.cdist(a, b + 1), m.cdist(c, a, 1)": "np.linalg.norm(a[:, None] - b - 1, axis=-1), abs(c[:, :, None] - a).sum(-1)",
    "m.einsum('bij,kj->bki', c, a), m.einsum('bii->b', q), m.einsum('ij,ij', a, b), m.einsum('...j,j', c, v)": None,
    "m.einsum('i,ij,kj,k->', w, a, b, w), m.einsum('i,j->ji', v, w), m.einsum('ji', a), m.einsum(',i', s, v)": None,
    "m.einsum('ij,ij->j', [a, b[:1]])": "(a * b[:1]).sum(0)",
    "m.linalg.solve(q, c), m.linalg.solve(q, w), m.linalg.inv(q), m.linalg.det(q), *m.linalg.slogdet(-q)": None,
    "m.linalg.solve(q, c.mT, left=False), m.linalg.solve(q, c[..., 0]), q.logdet(), q.inverse()": "c.mT @ np.linalg.inv(q), np.linalg.solve(q, c)[..., 0], np.log(np.linalg.det(q)), np.linalg.inv(q)",
    "m.linalg.cholesky(q @ q.mT), m.linalg.cholesky(q @ q.mT, upper=True)": None,
    "[m.linalg.matrix_power(q / 4, power) for power in (0, 1, 5, -2)]": None,
    "m.linalg.norm(c), m.linalg.norm(v, 1), m.linalg.norm(a, axis=1), m.linalg.vector_norm(c, ord=3)": None,
    "[m.linalg.norm(a, order) for order in ('fro', 1, -1, m.inf, -m.inf)] + [m.linalg.matrix_norm(c)]": None,
    "[m.linalg.norm(a, order) for order in ('nuc', 2, -2)] + [m.linalg.norm(c, 2, (2, 0), True), m.linalg.cond(q), m.linalg.cond(a, -2)]": None,
    "a.norm('nuc'), m.linalg.svdvals(c), m.linalg.eigvalsh(q + q.mT), m.linalg.matrix_rank(c), m.linalg.matrix_rank(w[:, None] * v)": "np.linalg.norm(a, 'nuc'), np.linalg.svdvals(c), np.linalg.eigvalsh(q + q.mT), [3, 3], 1",
    "[abs(x) for x in (*m.linalg.svd(c, False), *m.linalg.svd(q))]": None,
    "[abs(x) for x in (*m.linalg.eigh(q + q.mT), *m.linalg.eigh(q + q.mT, 'U'), *m.linalg.svd(a.T, False))]": None,
    "[abs(x) for x in a.svd()]": "[abs(x).T if x.shape == (3, 4) else abs(x) for x in np.linalg.svd(a, False)]",
    "*m.linalg.qr(c), *m.linalg.qr(c.mT), *m.linalg.qr(q, 'complete'), m.linalg.qr(a.T)[1]": None,
    "m.linalg.pinv(c), m.linalg.pinv(a.T), m.linalg.pinv(q + q.mT, hermitian=True)": None,
    "q.pinverse(), m.linalg.lstsq(a.T, v).solution, m.linalg.lstsq(c, q).solution": "np.linalg.inv(q), np.linalg.lstsq(a.T, v)[0], np.linalg.pinv(c) @ q",
    "m.linalg.lstsq(a.T, b.T, driver='gelsd').residuals": "np.linalg.lstsq(a.T, b.T)[1]",
    "m.linalg.solve_triangular(q, c, upper=True), m.linalg.solve_triangular(q, a.T, upper=False, left=False, unitriangular=True)": "np.linalg.solve(np.triu(q), c), a.T @ np.linalg.inv(np.tril(q, -1) + np.eye(3))",
    "c.cholesky_solve(q.tril()), m.cholesky_solve(a, q.triu(), upper=True), q.tril().cholesky_inverse()": "np.linalg.solve(np.tril(q) @ np.tril(q).mT, c), np.linalg.solve(np.triu(q).mT @ np.triu(q), a), np.linalg.inv(np.tril(q) @ np.tril(q).mT)",
    "*m.linalg.lu(c), *m.linalg.lu(c.mT), *m.lu_unpack(*a[:, :3].lu()), m.linalg.lu_factor(a).pivots": "*plu(c), *plu(c.mT), *plu(a[:, :3]), lu_factor(a)[1] + 1",
    "m.linalg.lu_solve(*m.linalg.lu_factor(c[..., :3]), a), m.linalg.lu_solve(*m.lu(c[..., :3]), a.T, left=False), a.lu_solve(*q.lu())": "np.linalg.solve(c[..., :3], a), a.T @ np.linalg.inv(c[..., :3]), np.linalg.solve(q, a)",
    "*m.linalg.cholesky_ex(q @ q.mT), *q.qr(), c.triangular_solve(q, False, True).solution": "np.linalg.cholesky(q @ q.mT), np.int32([0, 0]), *np.linalg.qr(q), np.linalg.solve(np.tril(q).mT, c)",
    "m.linalg.matrix_exp(q / 4), (3 * (q - q.mT)).matrix_exp()": "expm(q / 4), expm(3 * (q - q.mT))",
    "m.linalg.cross(q, q[:1].mT), m.cross(a, b, 0), m.linalg.vecdot(c, a), m.linalg.multi_dot([w, a, b.T, q[0]])": "np.cross(q, q[:1].mT), np.cross(a, b, axis=0), np.vecdot(c, a), w @ a @ b.T @ q[0]",
    # New tensors and casts
    "m.zeros_like(a), m.ones_like(i), m.full_like(a, 0.1), m.full((2,), 3), m.full((2,), True), m.arange(4), m.arange(5, 0, -2)": None,
    "m.zeros(2, 3), m.ones(size=(2,)), m.eye(2, 3), m.arange(0, 1, 0.25), m.linspace(0, 1, 3), m.logspace(0, 2, 3)": "np.zeros((2, 3)), np.ones(2), np.eye(2, 3), np.arange(0, 1, 0.25), np.linspace(0, 1, 3), np.logspace(0, 2, 3)",
    "i.new_zeros(2), a.new_ones((1, 2)), a.new_full((2,), 3), a.new_tensor([1, 2]), m.empty_like(a).shape, m.empty(2).shape, a.new_empty(1).shape": "np.zeros(2, int), np.ones((1, 2)), np.full(2, 3.0), np.array([1.0, 2]), (3, 4), (2,), (1,)",
    "*m.meshgrid(v, w, indexing='xy'), *m.meshgrid(v, w, v, indexing='ij')": None,
    "a.long(), a.int(), a.short(), i.byte(), i.bool(), i.float(), i.half(), i.double()": "a.astype(int), a.astype('i4'), a.astype('i2'), i.astype('u1'), i != 0, i.astype('f4'), i.astype('f2'), i * 1.0",
    "a.to('cpu'), i.to(a), i.to(m.device('cpu'), m.int32), a.to(dtype=m.long), a.cpu(), i.type_as(a), i.type(m.bool)": "a, i * 1.0, i.astype('i4'), a.astype(int), a, i * 1.0, i != 0",
    "m.FloatTensor([1, 2]), m.LongTensor([1]), m.DoubleTensor(2, 3).shape, m.BoolTensor([True]), m.IntTensor([2])": "np.float32([1, 2]), [1], (2, 3), [True], np.int32([2])",
    "a.type(m.LongTensor), a.shape == m.Size([3, 4])": "a.astype(int), True",
    "c.shape.numel(), c.size()[1:].numel(), (c.shape[:1] + (5,)).numel(), m.broadcast_shapes((3, 1), v.shape).numel()": "24, 12, 10, 12",
    "a.new(c.shape[1:]).shape, a.new(2, 1).shape, a.new().shape, i.new([1, 2]), m.LongTensor(v.size()).shape, m.Tensor(a.shape).shape, m.ByteTensor([1])": "(3, 4), (2, 1), (0,), [1, 2], (4,), (3, 4), np.uint8([1])",
    "i.type('torch.IntTensor'), i.char(), i.type() == 'torch.LongTensor', isinstance(i, m.LongTensor), isinstance(i, m.FloatTensor)": "i.astype('i4'), i.astype('i1'), True, True, False",
    "m.scalar_tensor(2), m.asarray(i), m.asarray([1, 2], dtype=m.int32, copy=True), m.as_tensor(j, device='cpu'), j.clone().apply_(lambda n: n + 1)": "2.0, i, np.int32([1, 2]), j, j + 1",
    "m.zeros_like(a, memory_format=m.preserve_format), m.ones(2, layout=m.strided, pin_memory=False), a.clone(memory_format=m.contiguous_format)": "0 * a, np.ones(2), a",
    "m.result_type(i, 1) == m.int64, m.result_type(i, a) == a.dtype, a.is_complex(), a.conj(), a.is_sparse, i.nbytes, i.itemsize, a.get_device()": "True, True, False, a, False, 96, 8, -1",
    "i.view(m.uint8)[0, 8:10], i.float().view(dtype=m.int32), m.frombuffer(bytearray(b'abcd'), dtype=m.uint8, count=2, offset=1), a[1].untyped_storage().nbytes(), c.mH, a.H": "i.view('u1')[0, 8:10], i.astype('f4').view('i4'), np.uint8([98, 99]), 96, c.mT, a.T",
    "m.where(k.byte(), a, b)": "np.where(k, a, b)",
    # Made of others
    "m.rsub(a, b, alpha=2), a.sgn(), m.signbit(a * i), m.heaviside(i - 1, j[0]), m.isposinf(n), m.isneginf(n)": "b - 2 * a, np.sign(a), np.signbit(a * i), np.heaviside(i - 1, 2).astype(int), np.isposinf(n), np.isneginf(n)",
    "m.fmax(a, v), m.fmin(a, v), m.fmax(n.detach(), s), m.fmin(s, n.detach()), m.float_power(i, 2)": "np.fmax(a, v), np.fmin(a, v), np.fmax(n, s), np.fmin(s, n), i**2.0",
    "w.addmv(a, v, beta=2), a.addr(w, v, alpha=3), c.baddbmm(q, c, alpha=2), a.addbmm(q, c, beta=0.5)": "2 * w + a @ v, a + 3 * np.outer(w, v), c + 2 * q @ c, a / 2 + (q @ c).sum(0)",
    "*i.aminmax(dim=1), *m.var_mean(a, 1), *m.std_mean(a, False), a.dist(b), a.dist(v, 1)": "i.min(1), i.max(1), a.var(1, ddof=1), a.mean(1), a.std(), a.mean(), np.linalg.norm(a - b), abs(a - v).sum()",
    "*i.mode(), i.mode(0, True).values, a.mode().values": "[2, 3, 0], [2, 1, 1], [[0, 0, 0, 1]], a.min(1)",
    "m.cov(a), m.cov(v), m.corrcoef(a), m.cov(a, fweights=i[0], aweights=p[0].detach().round() + 1)": "np.cov(a), np.cov(v), np.corrcoef(a), np.cov(a, fweights=i[0], aweights=p[0].round() + 1)",
    "m.searchsorted(j.sort().values, i), m.bucketize(i, j.sort().values, right=True), m.searchsorted(a, b, sorter=a.argsort())": "np.searchsorted(np.sort(j), i), np.searchsorted(np.sort(j), i, 'right'), (a[:, None] < b[..., None]).sum(-1)",
    "m.histc(p.detach(), 4, 0, 1), m.histc(i.double(), 3), m.isin(i, j), m.isin(i, 3, invert=True)": "np.histogram(p, 4, (0, 1))[0] * 1.0, np.histogram(i, 3)[0] * 1.0, np.isin(i, j), i != 3",
    "*i[0].unique_consecutive(True, True), m.unique_consecutive(i[[0, 0, 1]], dim=0)": "[0, 2, 1], [0, 1, 1, 2], [1, 2, 1], i[:2]",
    "c.logcumsumexp(1), (v * 300).logcumsumexp(0)": "np.logaddexp.accumulate(c, 1), np.logaddexp.accumulate(v * 300)",
    "m.trapezoid(a, v), m.trapezoid(a, w, dim=0), m.trapz(a, b), m.cumulative_trapezoid(v, dx=2)": "np.trapezoid(a, v), np.trapezoid(a, w, axis=0), np.trapezoid(a, b), (v[1:] + v[:-1]).cumsum()",
    "a.renorm(2, 0, 1.2)": "a * np.minimum(1, 1.2 / (np.linalg.norm(a, axis=1, keepdims=True) + 1e-7))",
    "m.fliplr(a), m.flipud(a), m.rot90(a), m.rot90(c, -1, (2, 1)), m.dstack([a, b]), *m.hsplit(a, 2), *m.vsplit(a, [1]), m.diagflat(w, 1), m.vander(j), m.argwhere(k)": None,
    "a.unfold(1, 2, 2), v.unfold(0, 3, 1), a.unfold(0, 3, 1)": "a.reshape(3, 2, 2), np.stack([v[:3], v[1:]]), a.T[None]",
    "v.as_strided((3, 2), (1, 1)), m.as_strided(a[1:], (2,), (5,), 6), a.T.as_strided((2,), (1,)), s.as_strided((2,), (0,)), a[1].storage_offset()": "np.c_[v[:3], v[1:]], a.ravel()[[6, 11]], a[0, :2], [s, s], 4",
    "m.relu_(a.clone()), m.clamp_(a.clone(), max=0), m.real(a), a.real, *v.split_with_sizes((1, 3))": "a.clip(0), a.clip(max=0), a, a, v[:1], v[1:]",
    "m.range(1, 3), m.range(1, 0, -0.5), m.range(0, 1.2, 0.5), i.resize(2, 6)": "[1.0, 2, 3], [1, 0.5, 0], [0, 0.5, 1], i.reshape(2, 6)",
    "m.tensor([[j[:1]], [j[1:2]]]), m.LongTensor([i[:1, :1], 5])": "j[:2, None], [0, 5]",
    "a.add(2, b), m.sub(a, 2, b), a.clone().addcmul_(2, b, p), a.addcdiv(-1, b, p)": "a + 2 * b, a - 2 * b, a + 2 * b * p, a - b / p",
    "*m._foreach_add([a, v], [b, v], alpha=2), *m._foreach_addcmul([a], [b], [p], 3), *m._foreach_mul([a, v], [2, 3]), *m._foreach_norm([v], 1)": "a + 2 * b, 3 * v, a + 3 * b * p, 2 * a, 3 * v, abs(v).sum()",
    "m.block_diag(a, w), a.masked_scatter(k, b)": "np.block([[a, np.zeros((3, 3))], [np.zeros(4), w]]), put(a, k, b.ravel()[:7])",
    "m.cartesian_prod(w[:2], v[:2]), m.combinations(w)": "[[x, y] for x in w[:2] for y in v[:2]], w[[[0, 1], [0, 2], [1, 2]]]",
    "*m.unravel_index(i, (2, 2)), m.tril_indices(3, 4, 1), m.triu_indices(3, 2)": "i // 2, i % 2, np.tril_indices(3, 1, 4), np.triu_indices(3, 0, 2)",
    "(a * 2).unsqueeze_(0).transpose_(1, 2).squeeze_().t_() * b, i.clone().resize_(2, 2), i.clone().resize_as_(u)": "2 * a * b, i[0].reshape(2, 2), i.ravel()[:6].reshape(3, 2)",
    "[v.quantile(0.4, interpolation=how) for how in ('lower', 'higher', 'nearest', 'midpoint')]": "[np.quantile(v, 0.4, method=how) for how in ('lower', 'higher', 'nearest', 'midpoint')]",
    "*v.split(split_size=3), w.repeat_interleave(2, output_size=6), m.cdist(a, a + 1, compute_mode='donot_use_mm_for_euclid_dist')[0, 0]": "v[:3], v[3:], w.repeat(2), 2.0",
    # In place
    "a.clone().add_(b, alpha=2).mul_(p).clamp_(min=0).addcmul_(b, p).lerp_(b, 0.5)": "(((a + 2 * b) * p).clip(0) + b * p + b) / 2",
    "a.clone().zero_(), a.clone().fill_(s), a.clone().copy_(v), i.clone().copy_(a), a.clone().fill_diagonal_(2)": "0 * a, 0 * a + s, 0 * a + v, a.astype(int), put(a, (range(3), range(3)), 2)",
    "a.clone().masked_fill_(k, 1).scatter_(1, u, b[:, :2]).tril_()": "np.tril(put(put(a, k, 1), (rows, u), b[:, :2]))",
}


def evaluate(expression, library, values, **names):
    """The list of results of an expression."""
    text = expression if expression.startswith("[") else f"[{expression}]"
    return eval(text, {"m": library, **HELPERS, **names, **values})


def names_in(expression):
    """The float arrays that an expression uses."""
    used = set(re.findall(r"(?<![\w.'])\w(?![\w'])", expression))
    return [name for name, x in ARRAYS.items() if name in used and x.dtype.kind == "f"]
