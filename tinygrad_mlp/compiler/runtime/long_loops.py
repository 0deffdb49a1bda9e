"""Running a long loop natively even while its function is being traced.

The whole program then finds the loop's kernels compiled already.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.compiler.runtime.executable import Executable, Output
from tinygrad_mlp.compiler.runtime.guards import Guards, Like
from tinygrad_mlp.compiler.runtime.launcher import Status
from tinygrad_mlp.core.modes import quiet
from tinygrad_mlp.ops.op import Array, Op
from tinygrad_mlp.trace.steps import Value
from tinygrad_mlp.trace.totals import made_step

LEAST_OPS = 20_000  # in all the steps. NumPy would take about as long as planning the loop does.


def run_loop(op: Op, args: Sequence[Array], params: dict[str, Any]) -> np.ndarray | None:
    """The result of a loop's op, unless NumPy is to compute it, or to raise its error."""
    loop = params["loop"]
    if loop.length * len(loop.steps) < LEAST_OPS:
        return None
    result = np.empty(loop.size, loop.results[0].dtype)
    arrays = [*[np.asarray(x, order="C") for x in args], result]
    *inputs, out = values = [Value(x.shape, x.dtype) for x in arrays]
    steps = [made_step(op, inputs, out, **params)]
    guards = Guards(quiet.copy().run(Executable, steps, inputs, [Output(out)]))
    guards.expect_facts(())
    guards.expect_words(())
    guards.expect_arguments(
        [Like(np.ndarray, x.shape, x.dtype, i, i) for i, x in enumerate(values)]
    )
    return result if guards.complete(guards.enter(*arrays)) == Status.DONE else None
