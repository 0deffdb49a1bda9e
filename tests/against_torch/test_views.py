"""What shares memory in PyTorch shares it here, with the same gradients, and nothing else does."""

import copy
import re

import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.functions.catalogue import ARRAYS, CALLS, evaluate
from tests.view_programs import assert_same, function_of, outcome, program

torch = pytest.importorskip("torch")

MORE = [
    "a[z], a[z, z], a[z, j], a[np.array(1)], a[True], a.select(0, z), v.take(z), F.embedding(z, a)",
    "a.ravel(), a[:, 0].ravel(), a[:, 0].flatten(), a.T.flatten(), a.T.contiguous()",
    "m.Tensor(a), m.DoubleTensor(a), m.as_tensor(a), copy.copy(a), copy.deepcopy(a)",
    "m.nn.Parameter(a), m.nn.Parameter(a.T), F.dropout(a, 0.5, False), F.pad(a, (-1, 0))",
    "m.einsum('ij->ji', a), m.einsum('ii->i', a[:, :3]), m.cat([a]), a.roll(0, 0), a.diag()",
    "s.sum(), s.max(0).values, s.sort().values, s.median(), s.flip(0), v.median(), s.unsqueeze(0)",
]


def which_follow(m, expression):
    """For each result, whether it changes when the inputs are written to."""
    tensors = {name: m.tensor(x) for name, x in {**ARRAYS, "z": np.array(1)}.items()}
    functional = m.nn.functional
    results = evaluate(expression, m, tensors, pad=functional.pad, F=functional, copy=copy)
    results = [x for x in results if m.is_tensor(x)]
    before = [str(x.tolist()) for x in results]
    for x in tensors.values():
        x.copy_(~x if x.dtype == m.bool else x + 1)
    return [str(x.tolist()) != old for x, old in zip(results, before, strict=True)]


@pytest.mark.parametrize("expression", [*CALLS, *MORE])
def test_the_same_results_share_memory_with_their_inputs(expression):
    assert which_follow(tg, expression) == which_follow(torch, expression)


def which_flatten_in_place(m, expression):
    """For each result, given transposed inputs, whether a write to its reshape would reach it."""
    tensors = {
        name: m.tensor(x.T.copy()).permute(tuple(range(x.ndim))[::-1]) for name, x in ARRAYS.items()
    }
    results = evaluate(expression, m, tensors, pad=m.nn.functional.pad)
    matrices = [x for x in results if m.is_tensor(x) and x.ndim > 1]
    return [x.reshape(-1).data_ptr() == x.data_ptr() for x in matrices]


LEFT_OUT = re.compile(
    r"einsum|left=False|svd\(|linalg\.lu\(|2\*\*"  # each library's algorithm picks the layout
    r"|as_strided|\.view\(|take_along_dim\(j|kron\(a"  # a library refuses transposed inputs
)


@pytest.mark.parametrize("expression", [e for e in CALLS if not LEFT_OUT.search(e)])
def test_a_reshape_of_a_result_is_a_view_where_it_is_in_pytorch(expression):
    pairs = zip(*[which_flatten_in_place(m, expression) for m in (tg, torch)], strict=True)
    assert [place for place, (found, wanted) in enumerate(pairs) if wanted and not found] == []


@pytest.mark.parametrize("seed", range(100))
def test_random_views_and_writes(seed):
    lines = program(seed, torch)
    assert_same(*[outcome(function_of(lines, m), m) for m in (tg, torch)], lines)
