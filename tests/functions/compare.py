"""Holding an expression on Tensors to NumPy's values and to finite differences."""

import numpy as np

import tinygrad_mlp as tg
from tests.functions.catalogue import ARRAYS, evaluate, names_in
from tests.ops import oracle


def on_tensors(expression, library, **replaced):
    tensors = {name: tg.tensor(x) for name, x in ARRAYS.items()}
    return evaluate(expression, library, tensors | replaced, pad=tg.pad)


def assert_values(expression, library, reference):
    tg.set_default_dtype("float64")
    with np.errstate(all="ignore"):
        expected = evaluate(reference, np, ARRAYS)
    for place, pair in enumerate(zip(on_tensors(expression, library), expected, strict=True)):
        found, wanted = map(np.asarray, pair)
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), f"result {place}"
        np.testing.assert_allclose(found, wanted, rtol=1e-11, atol=1e-12, err_msg=f"result {place}")


def assert_gradients(expression, library):
    tg.set_default_dtype("float64")
    names = [name for name in names_in(expression) if name != "n"]

    def joined(*tensors):
        results = on_tensors(expression, library, **dict(zip(names, tensors, strict=True)))
        floats = [x.flatten() for x in results if tg.is_tensor(x) and x.dtype == tg.float64]
        return tg.cat([tg.zeros(1), *floats]).nan_to_num(0, 0, 0)

    oracle.assert_derivatives(joined, [ARRAYS[name] for name in names], order=2 if names else 0)
