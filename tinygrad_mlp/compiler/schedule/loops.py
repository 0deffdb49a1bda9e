"""Planning a whole graph, and within it the body of each loop."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection

import numpy as np

from tinygrad_mlp.compiler.codegen.repeat import RepeatKernel
from tinygrad_mlp.compiler.ir.graph import INT64, IRGraph, IRNode, live_nodes
from tinygrad_mlp.compiler.ir.loops import Loop
from tinygrad_mlp.compiler.ir.pieces import in_pieces
from tinygrad_mlp.compiler.ir.reshapes import read_through_reshapes
from tinygrad_mlp.compiler.ir.slices import add_slices_in_place
from tinygrad_mlp.compiler.schedule.blocks import run_in_blocks
from tinygrad_mlp.compiler.schedule.fuse import fuse
from tinygrad_mlp.compiler.schedule.groups import plan_group
from tinygrad_mlp.compiler.schedule.memory import ALIGNMENT, Uses
from tinygrad_mlp.compiler.schedule.plan import Access, Buffer, Planner, Task
from tinygrad_mlp.support import progress

CHUNKS = 8  # or a few more, for threads to share. Each chunk adds up its own part of a sum.
# Bytes between the arrays of two threads, as each core fetches past the end of its own.
APART = 4160


def plan_graph(
    planner: Planner,
    graph: IRGraph,
    results: Collection[IRNode],
    overwrites: dict[IRNode, IRNode | None],
    chunks: int = CHUNKS,
) -> None:
    """Add the tasks that compute ``results``. ``fuse`` explains ``overwrites``."""
    graph.restart(live_nodes(graph, results))
    placed = {*overwrites, *[node for node in results if node in planner.homes]}
    run_in_blocks(graph, results, placed, chunks)
    add_slices_in_place(graph, results)
    read_through_reshapes(graph, results)
    graph.rewrite(functools.partial(in_pieces, is_shared=chunks > 1))
    groups = fuse(graph.nodes, overwrites)
    home = {node: group for group in groups for node in group.nodes}
    stored = {
        arg.node for node in home for arg in node.args if home.get(arg.node) is not home[node]
    }.union(results)
    for group in progress.counted("planning", groups):
        if group.anchor.kind == "loop":
            _plan_loop(planner, group.anchor)
        else:
            plan_group(planner, group, stored)


def _plan_loop(planner: Planner, node: IRNode) -> None:
    loop: Loop = node.data
    inner = Planner(planner.target, planner.threads if loop.is_spelled_out else 1)
    #: For each buffer of the body: where it is outside, with strides as in a ``RepeatKernel``.
    places: dict[Buffer, Access] = {}
    for port, operand in zip([*loop.reads, *loop.writes], node.args, strict=True):
        array, buffer = planner.access(operand), Buffer(port.nbytes)
        inner.homes[port] = Access(buffer, 0, array.strides[2:], array.dtype)
        across, along = array.strides[:2]
        steps = (0, along) if operand.node in loop.alternating else (along, 0)
        places[buffer] = array._replace(strides=(across, *steps, 0))
    plan_graph(inner, loop.body, loop.writes, {}, CHUNKS if loop.is_spelled_out else 1)

    written = {planner.access(operand).buffer for operand in loop.writes.values()}
    tasks = _hoisted(planner, inner.tasks, places, written)
    if loop.is_spelled_out:
        _spell_out(planner, tasks, places, loop.counts[1])
        return
    parts = min(planner.threads, loop.counts[0])
    private = functools.cache(lambda offset, nbytes: Buffer(parts * nbytes))
    offsets = Uses(tasks).pack(places, 0)[0]
    arrays, moves = [], []
    for array in (array for task in tasks for array in task.arrays):
        buffer, itemsize = array.buffer, array.dtype.itemsize
        if buffer in places:
            outer = places[buffer]
            arrays.append(array._replace(buffer=outer.buffer, start=outer.start + array.start))
            moves.append([stride * itemsize for stride in outer.strides])
        elif buffer.data is not None:
            arrays.append(array)
            moves.append([0, 0, 0, 0])
        else:
            nbytes = -(-buffer.nbytes // ALIGNMENT) * ALIGNMENT + APART * (parts > 1)
            arrays.append(array._replace(buffer=private(offsets[buffer], nbytes)))
            moves.append([0, 0, 0, nbytes])

    kernel = RepeatKernel(*loop.counts, tuple((t.work, len(t.arrays)) for t in tasks), parts)
    writes = [i for i, array in enumerate(arrays) if array.buffer in written]
    table = np.array(moves, np.int64).T.copy()
    for buffer in Buffer(table.nbytes, table), Buffer(parts * kernel.room):
        arrays.append(Access(buffer, 0, (1,), INT64))
    ops = ["loop", *[op for task in tasks for op in task.ops if op != "loop"]]
    planner.tasks.append(Task(kernel, arrays, writes, loop.counts, ops))


def _spell_out(
    planner: Planner, tasks: list[Task], places: dict[Buffer, Access], steps: int
) -> None:
    """Add the same tasks for each step, on its own slices."""

    def at(step: int, array: Access) -> Access:
        if (outer := places.get(array.buffer)) is None:
            return array
        moved = outer.start + step * outer.strides[1] + step % 2 * outer.strides[2]
        return Access(outer.buffer, moved + array.start, array.strides, array.dtype)

    for step in range(steps):
        for task in tasks:
            arrays = [at(step, array) for array in task.arrays]
            planner.tasks.append(Task(task.work, arrays, task.writes, task.shape, task.ops))


def _hoisted(
    planner: Planner, tasks: list[Task], places: dict[Buffer, Access], written: set[Buffer]
) -> list[Task]:
    """Hand the tasks that do the same at every step to ``planner``, and return the others."""
    writers = Counter(task.arrays[i].buffer for task in tasks for i in task.writes)
    fixed = {b for b, at in places.items() if not any(at.strides) and at.buffer not in written}
    kept = []
    for task in tasks:
        made = {task.arrays[i].buffer for i in task.writes}
        is_fixed = all(array.buffer in fixed or array.buffer in made for array in task.arrays)
        if not is_fixed or any(writers[buffer] > 1 or buffer in places for buffer in made):
            kept.append(task)
            continue
        fixed |= made
        places.update({buffer: Access(buffer, 0, (0, 0, 0, 0), INT64) for buffer in made})
        task.arrays = [
            a._replace(buffer=places[a.buffer].buffer, start=places[a.buffer].start + a.start)
            for a in task.arrays
        ]
        planner.tasks.append(task)
    return kept
