"""From one fused group of nodes to its tasks."""

from __future__ import annotations

from tinygrad_mlp.compiler.codegen.body import Instr
from tinygrad_mlp.compiler.ir.graph import IRNode, IRView
from tinygrad_mlp.compiler.ir.reshapes import ungrouped
from tinygrad_mlp.compiler.schedule.fuse import Group, elementwise_args
from tinygrad_mlp.compiler.schedule.kernels import Job, KernelPlanner, Result
from tinygrad_mlp.compiler.schedule.plan import (
    Access,
    Planner,
    Task,
)
from tinygrad_mlp.compiler.schedule.products import ProductPlanner

_REDUCTIONS = {
    "add": "sum",
    "mul": "prod",
    "maximum": "amax",
    "minimum": "amin",
    "bitwise_or": "any",
}


def plan_group(planner: Planner, group: Group, stored: set[IRNode]) -> None:
    """Add the tasks of a group. ``stored`` holds the nodes that other groups need."""
    node = group.anchor
    if node.kind in ("alias", "put", "result"):
        planner.share_home(node, node.args[0].node)
    if node.kind in ("check", "call"):
        arrays = [planner.access(arg) for arg in node.args]
        result = [planner.access(IRView.of(node, node.data.step.out.shape))] if node.data else []
        writes = [len(arrays)] * len(result)
        planner.tasks.append(Task(node.data, arrays + result, writes, node.shape, [node.op]))
    elif node.kind not in ("alias", "blank", "result"):
        reader = _Reader(planner, group, stored)
        if (recipe := planner.recipes.get(reader.job)) is None:
            kind = ProductPlanner if node.kind == "product" else KernelPlanner
            scratch = Planner(planner.target, planner.threads)
            recipe = planner.recipes[reader.job] = kind(scratch, reader.job).recipe()
        homes = planner.follow(recipe, reader.arrays)
        planner.homes.update(zip(reader.results, homes, strict=True))


class _Reader:
    """Writes the loop body of a group, and collects the arrays that it uses."""

    def __init__(self, planner: Planner, group: Group, stored: set[IRNode]) -> None:
        self.planner, anchor = planner, group.anchor
        self.body: list[Instr] = []
        self.arrays: list[Access] = []
        self.lines: dict[IRNode | IRView, int] = {}
        for node in group.nodes:
            self.lines[node] = self.compute(node, tuple(map(self.operand, elementwise_args(node))))
        self.results = [node for node in group.nodes if node in stored and node.kind != "put"]
        results = tuple(map(self.result, self.results))
        factors = anchor.args if anchor.kind == "product" else ()
        self.arrays += map(planner.access, factors)
        self.job = Job(
            group.shape,
            anchor.data if anchor.kind == "reduce" else (),
            tuple(self.body),
            results,
            tuple([array[2:] for array in self.arrays]),
            (anchor.data or tuple(map(ungrouped, factors))) if factors else (),
            anchor.kind == "put" and len(anchor.args) > 2,
            tuple([_REDUCTIONS[n.op] if n.kind == "reduce" else n.op for n in group.nodes]),
        )

    def line(self, instr: Instr) -> int:
        self.body.append(instr)
        return len(self.body) - 1

    def memory(self, op: str, array: Access, args: tuple[int, ...] = ()) -> int:
        self.arrays.append(array)
        return self.line(Instr(op, array.dtype, args, len(self.arrays) - 1, array.strides))

    def compute(self, node: IRNode, args: tuple[int, ...]) -> int:
        if node.kind == "put" or node.op == "take":
            start, strides = node.data
            array = Access(self.planner.home(node.args[0].node).buffer, start, strides, node.dtype)
            return self.memory("load" if node.op == "take" else node.op, array, args)
        if node.kind == "reduce" or node.op == "copy":
            return args[0]
        return self.line(Instr("product" if node.kind == "product" else node.op, node.dtype, args))

    def operand(self, view: IRView) -> int:
        if view.node in self.lines:
            return self.lines[view.node]
        if (line := self.lines.get(view)) is None:
            if view.literal is not None:
                line = self.line(Instr("literal", view.dtype, data=view.literal.tobytes()))
            elif view.node.kind == "iota":
                _, start, strides, dtype = self.planner.access(view)
                line = self.line(Instr("iota", dtype, strides=strides, data=start))
            else:
                line = self.memory("load", self.planner.access(view))
            self.lines[view] = line
        return line

    def result(self, node: IRNode) -> Result:
        pointer = None
        if node in self.planner.homes:
            pointer = len(self.arrays)
            self.arrays.append(self.planner.homes[node])
        reduction = node.op if node.kind == "reduce" else None
        return Result(self.lines[node], reduction, node.pinned, pointer)
