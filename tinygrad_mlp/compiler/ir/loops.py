"""The graph's one loop: a body that runs on successive slices of its operands."""

from __future__ import annotations

from tinygrad_mlp.compiler.ir.graph import BOOL, IRGraph, IRNode, IRView, c_strides, long_axes


class Loop:
    """A body being built. It runs ``steps`` times in order, for each of ``chunks`` in any order.

    Every operand is a view whose first two axes are the chunk and the step. An array that does not
    vary along them is shared, and one that is both read and written is carried from step to step.
    """

    def __init__(self, chunks: int, steps: int) -> None:
        self.counts = chunks, steps
        self.body = IRGraph()
        #: The operand behind each input and each result of the body.
        self.reads: dict[IRNode, IRView] = {}
        self.writes: dict[IRNode, IRView] = {}
        #: The arrays that have only two slices along the steps, which take turns.
        self.alternating: set[IRNode] = set()
        #: Whether each step is to be tasks of its own, which threads share or NumPy runs.
        self.is_spelled_out = False

    def read(self, operand: IRView) -> IRView:
        """One step's slice of ``operand``, within the body."""
        if operand.literal is not None:
            return self.body.constant(operand.literal).broadcast(operand.shape[2:])
        node, inner = operand.node, operand.pick(range(2, len(operand.shape)))
        is_dense = node.pinned and node.op != "strided" and _is_run(inner)
        view = self.body.new(
            "input", "" if is_dense else "strided", (), operand.shape[2:], operand.dtype
        )
        self.reads[view.node] = _squeezed(operand)
        return view

    def write(self, operand: IRView, values: IRView) -> None:
        """Store the body's ``values`` in one step's slice of ``operand``, which must be dense."""
        self.writes[self.body.copy(values).node] = _squeezed(operand)

    def finish(self, graph: IRGraph) -> dict[IRNode, IRView]:
        """Add the loop to ``graph``. Return each array that it writes, as it is afterwards."""
        operands = [*self.reads.values(), *self.writes.values()]
        loop = graph.new("loop", "loop", operands, (), BOOL, self)
        return {
            array: graph.new("result", "", (IRView.of(array), loop), array.shape, array.dtype)
            for array in dict.fromkeys(view.node for view in self.writes.values())
        }


def _squeezed(operand: IRView) -> IRView:
    return operand.pick([0, 1, *[axis for axis in long_axes(operand.shape) if axis > 1]])


def _is_run(view: IRView) -> bool:
    """Whether a view shows consecutive elements of its node, in C order."""
    strides, wanted = c_strides(view.node.shape), c_strides(view.shape)
    return all(
        n == 1 or (axis is not None and strides[axis[0]] * axis[1] == stride)
        for n, axis, stride in zip(view.shape, view.axes, wanted, strict=True)
    )
