"""Bad arguments, and what shares memory with what."""

import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.functions.compare import on_tensors

REFUSED = {
    IndexError: {
        "a.sum(2)": "dim 2 is out of range .* from -2 to 1",
        "s.size(0)": "0-d",
        "a[[5]]": "5",
        "a.gather(1, i - 1)": "gather index -1",
        "a.index_select(0, j + 1)": "index_select index 3",
        "a.narrow(0, 2, 2)": "do not fit",
    },
    TypeError: {
        "a.softmax((0, 1))": "one integer",
        "a.sum(dim=0, axis=1)": "both axis and dim",
        "a.max(0, axis=1)": "only one",
        "a.var(unbiased=True, correction=0)": "only one",
        "a.reshape(2.0, 6)": "integers",
        "m.zeros(2, size=(2,))": "not both",
        "m.zeros(2, names=('n',))": "names",
        "m.where(a, a, b)": "boolean mask",
        "m.where(k, a)": "both",
        "a.masked_select(i)": "boolean mask",
        "a.gather(1, a)": "integer indices",
        "a.scatter(1, i)": "src or value",
        "a.flip()": "dims",
        "a.repeat_interleave(1.5)": "integers",
        "m.einsum(a, [0, 1])": "equation",
        "m.exp(a, out=[])": "out=",
        "m.rand(2, dtype=m.long)": "randint",
        "m.randint(5)": "size",
        "m.arange(s.requires_grad_())": "no gradient",
        "i**-1": r"\.float",
        "i.div_(2)": "does not fit",
        "m.set_default_dtype(m.long)": "float32 or float64",
        "m.tensor([1j])": "Complex",
        "m.tensor(['1'])": "text",
    },
    ValueError: {
        "a.sum((0, -2))": "twice",
        "a.reshape(5, -1)": r"\(3, 4\) to \(5, -1\)",
        "a.reshape(-1, -12)": "same 12 elements",
        "e.reshape(0, -1)": "determine",
        "c.flatten(2, 1)": "comes after",
        "c.permute(0, 1)": "all 3 dims",
        "c.t()": "at most 2",
        "v.mT": "at least 2",
        "c.movedim((0, 1), 2)": "one destination",
        "a.expand(3, 5)": "size 1",
        "a.expand(4)": "broadcast_to of",
        "v.expand(-1, 4)": "broadcast_to of",
        "m.cat([])": "at least one",
        "m.cat([s, s])": "stack",
        "m.cat([a, a.T])": "must match",
        "m.stack([a, v])": r"1 has \(4,\)",
        "a.split([1, 1])": "add up to 3",
        "a.chunk(0)": "at least 1",
        "a.repeat(2)": "repeat_interleave",
        "a.roll((1, 2), 0)": "one shift",
        "m.pad(a, (1,))": "pairs",
        "m.pad(a, (1, 1), 'mirror')": "mode",
        "a.diff(-1)": "at least 0",
        "a.gather(1, j)": "unsqueeze",
        "a.take_along_dim(j, 1)": "2-d indices",
        "a.index_select(1, i)": "vector",
        "a.scatter(1, i, b[:2])": "does not cover",
        "v.tril()": "at least 2",
        "c.diag()": "vector or a matrix",
        "c.trace()": "matrix",
        "e.max()": "no element",
        "e.argmin(0)": "no element",
        "a.topk(5)": "from 0 to 4",
        "a.quantile(2)": "from 0 to 1",
        "a.norm('max')": "number",
        "a.clamp()": "min, max",
        "a.div(b, rounding_mode='up')": "rounding_mode",
        "a @ b": r"\(3, 4\) and \(3, 4\).*\.T",
        "a.mm(v)": "2 and 2 dimensions",
        "q.bmm(c[:1])": "equally long",
        "m.einsum('ij', a, b)": "1 terms for 2",
        "m.einsum('i1', a)": "only letters",
        "m.einsum('i', a)": "one letter for each",
        "m.einsum('ij->k', a)": "from an operand",
        "m.einsum('ij,jk', a, b)": "'j' stands for both 4 and 3",
        "m.tensordot(a, b, 1)": "differ",
        "m.linalg.inv(a)": "square",
        "m.linalg.inv(q * 0)": "Singular",
        "m.linalg.cholesky(-q)": "positive definite",
        "m.linalg.solve(q, v)": "as many rows",
        "m.linalg.norm(c, 1)": "two dims",
        "m.zeros(-1)": "negative",
        "m.arange(0, 1, 0)": "step",
        "m.meshgrid(v, indexing='ji')": "indexing",
        "a.to('cuda')": "CPU only",
        "m.ones(1, device='cuda')": "CPU only",
        "a.fill_(v)": "copy_",
        "v.add_(a)": "does not fit",
        "m.randint(3, 3, (1,))": "low < high",
        "m.randint(300, (1,), dtype=m.uint8)": "do not fit",
        "m.normal(a, -p)": "at least 0",
        "m.bernoulli(p + 1)": "from 0 to 1",
        "m.multinomial(-p, 1)": "at least 0",
        "m.multinomial(k, 1)": "too few",
        "m.multinomial(c, 1)": "vector or matrix",
        "a.uniform_(1, 0)": "a <= b",
        "a.exponential_(0)": "positive",
        "np.squeeze(a, 0)": "size 1",
        "np.split(a, 2)": "equal parts",
        "np.reshape(a, -1, order='A')": "order",
        "np.average(a, weights=v)": "Weights",
        "np.pad(a, -1)": "at least 0",
        "m.tensor(np.ma.array([1], mask=[True]))": "masked",
    },
}


@pytest.mark.parametrize(
    ("error", "expression", "words"),
    [(error, *case) for error, cases in REFUSED.items() for case in cases.items()],
)
def test_bad_arguments_say_what_is_wrong(error, expression, words):
    with pytest.raises(error, match=words):
        on_tensors(expression, tg)


VIEWS = [
    "view(-1)",
    "reshape(4,3)",
    "flatten()",
    "T",
    "t()",
    "transpose(0,1)",
    "permute(1,0)",
    "movedim(0,1)",
    "unsqueeze(0)",
    "squeeze()",
    "expand(3,4)",
    "diagonal()",
    "T.diagonal(1)",
    "split(2)[1]",
    "chunk(2)[0]",
    "unbind()[0]",
    "narrow(1,1,2)",
    "select(0,1)",
]
COPIES = [
    "flip(0)",
    "repeat(1,1)",
    "roll(0,0)",
    "diag()",
    "tril(9)",
    "clamp(-9,9)",
    "copy()",
    "sum(())",
    "prod(())",
    "sort().values",
    "repeat_interleave(1)",
    "to(copy=True)",
    "diff(0)",
    "index_select(0,j)",
    "max(0).values",
    "round()",
    "nan_to_num()",
]


@pytest.mark.parametrize("call", VIEWS + COPIES)
def test_a_write_reaches_the_source_of_a_view_and_not_of_a_copy(call):
    x, result = on_tensors(f"a, a.{call}", tg)
    result.fill_(77)
    assert (x == 77).sum() == (result.numel() if call in VIEWS else 0)


@pytest.mark.parametrize("call", ["v.expand(2, 4)", "v.expand(2, 4).view(-1)"])
def test_a_write_that_would_be_lost_raises(call):
    with pytest.raises(RuntimeError, match="clone"):
        on_tensors(f"{call}.zero_()", tg)


def test_out_receives_the_result():
    x, values, indices = tg.tensor([2.0, 1.0]), tg.zeros(2), tg.zeros(2, dtype=tg.long)
    tg.sort(x, out=(values, indices))
    assert (values.tolist(), indices.tolist()) == ([1, 2], [1, 0])
    assert tg.add(x, 1, out=values) is values and values.tolist() == [3, 2]


def test_operators_in_place():
    x = same = tg.eye(2) * 2
    x @= [[1.0, 2.0], [3.0, 4.0]]
    assert x is same and x.tolist() == [[2, 4], [6, 8]]
    assert round(x[0, 0] / 3, 2) == 0.67 and divmod(x, 4)[1].tolist() == [[2, 0], [2, 0]]


def test_factories_make_named_leaves_of_the_default_dtype():
    for make in (tg.zeros, tg.ones, tg.eye, tg.rand, tg.randn):
        x = make(2, requires_grad=True, name="x", device=tg.ones(1).device)
        assert (x.is_leaf, x.requires_grad, x.name, x.dtype) == (True, True, "x", tg.float32)
    assert not tg.cuda.is_available() and tg.ones(1).to("float64").dtype == tg.double


def test_scalars_and_integers_do_not_widen():
    x = tg.ones(2)
    results = [x * np.float64(0.5), x.clamp(np.float64(0)), x.lerp(2.0, 0.5), tg.arange(2).exp()]
    results += [tg.arange(2).mean(), (x > 0).mean(), x.norm(3), x.quantile(0.5), np.dot(x, 2.0)]
    assert {result.dtype for result in results} == {tg.float32}
    assert x.byte().sum().dtype == tg.int64


def test_scatter_reads_the_corner_of_a_larger_source():
    result = tg.zeros(2, 2).scatter(1, [[1]], [[5.0, 6.0], [7.0, 8.0]])
    assert result.tolist() == [[0, 5], [0, 0]]


def test_an_integer_that_does_not_fit_neither_wraps_nor_raises():
    x = tg.tensor([156], tg.uint8)
    assert ((x == -100).item(), (x < 300).item(), (x * -1).item()) == (False, True, -156)
    assert (x + 1).dtype == tg.uint8


def test_dlpack_shares_memory_both_ways():
    x, array = tg.zeros(2), np.zeros(2)
    exported, imported = np.from_dlpack(x), tg.from_dlpack(array)
    x += 1
    array += 2
    assert exported.tolist() == [1, 1] and imported.tolist() == [2, 2]
    with pytest.raises(BufferError, match="detach"):
        np.from_dlpack(x.requires_grad_())
