"""Where a NaN or an infinity starts, and where it spreads. One that does no harm is passed over."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tinygrad_mlp.ops.op import Array
from tinygrad_mlp.viz.formatting import has_values, not_finite
from tinygrad_mlp.viz.graph.gradients import operand_gradients
from tinygrad_mlp.viz.graph.items import Vertex
from tinygrad_mlp.viz.graph.snapshot import Snapshot


class Faults:
    """The NaNs and infinities that reach an output of ``graph``, or the gradient of a leaf."""

    def __init__(self, graph: Snapshot, gradients: Mapping[Vertex, Array]) -> None:
        #: The vertices at which one starts, first the oldest, and what to say there.
        self.origins: dict[Vertex, str] = {}
        #: The vertices with a spoilt value, and those with a spoilt gradient.
        self.values: set[Vertex] = set()
        self.gradients: set[Vertex] = set()
        for output in graph.outputs:
            origins, spoilt = _trace(output, self.values)
            # An array with infinities that were put there, as a mask's are, is a result like any.
            is_mask = output.value.shape and not any(x.op for x in origins)
            if spoilt and (not is_mask or _has_nan(output.value)):
                self.origins |= origins
                self.values |= spoilt
        self._trace_gradients(graph, gradients)
        self.origins = dict(sorted(self.origins.items(), key=lambda item: item[0].index))

    def _trace_gradients(self, graph: Snapshot, gradients: Mapping[Vertex, Array]) -> None:
        self.gradients = {x for x in graph.leaves() if not_finite(gradients.get(x))}
        is_explained = bool(self.origins)
        for op in graph.ops if self.gradients else ():
            g: Any = gradients.get(op)
            if g is None or self.gradients.isdisjoint(op.inputs):
                continue
            if not_finite(g):
                self.gradients.add(op)
            elif not is_explained:
                for position, part in operand_gradients(op, g).items():
                    if op.inputs[position] in self.gradients and not_finite(part):
                        what = "NaN" if _has_nan(part) else "inf"
                        origins, spoilt = _trace(op, self.values)
                        self.origins |= origins or {op: f"{what} gradient starts here"}
                        self.values |= spoilt


def _trace(last: Vertex, known: set[Vertex]) -> tuple[dict[Vertex, str], set[Vertex]]:
    """The origins of a spoilt value, and the way from them. A NaN is blamed on NaNs first."""
    origins = {}
    pending = [last] if not_finite(last.value) and last not in known else []
    reached = set(pending)
    for vertex in pending:  # the list grows as we go
        pairs = zip(vertex.inputs, vertex.args, strict=True)
        spoilt = [(x, arg) for x, arg in pairs if x and _is_spoilt(x, arg)]
        with_nan = [(x, arg) for x, arg in spoilt if not has_values(arg) or _has_nan(arg)]
        is_nan = not_finite(vertex.value) and _has_nan(vertex.value)
        if is_nan and not with_nan:
            origins[vertex] = "NaN starts here"
        elif not_finite(vertex.value) and not spoilt:
            origins[vertex] = "inf starts here"
        for source, _ in with_nan if is_nan and with_nan else spoilt:
            if source not in reached and source not in known:
                reached.add(source)
                pending.append(source)
    return origins, {vertex for vertex in reached if not_finite(vertex.value)}


def _is_spoilt(source: Vertex, array: Array) -> bool:
    """An array that the graph no longer has may have been."""
    return not_finite(array) if has_values(array) else source.op is not None and not source.released


def _has_nan(array: Array) -> bool:
    return bool(np.isnan(array).any())
