"""The diagram of a graph as a tree of text, with the outputs at the root."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from tinygrad_mlp.check.tables import Table
from tinygrad_mlp.viz.formatting import has_values
from tinygrad_mlp.viz.graph import labels
from tinygrad_mlp.viz.graph.diagram import Arrow, Box, frames_round
from tinygrad_mlp.viz.graph.findings import Remark
from tinygrad_mlp.viz.graph.items import Vertex
from tinygrad_mlp.viz.graph.scene import Scene

_DEEPEST = 20  # a branch that would be indented further starts a tree of its own


def tree(scene: Scene) -> str:
    """One line for each box. A box that is used again is referred to by its number."""
    operands: dict[Box, list[Arrow]] = defaultdict(list)
    for arrow in scene.diagram.arrows:
        operands[arrow.head].append(arrow)
    roots: list[Any] = list(dict.fromkeys(map(scene.box_of, scene.graph.outputs)))
    written: set[Box] = set()
    rows: list[tuple[str, Box | str, str | None]] = []
    for root in roots:  # which grows as we go
        stack = [] if root in written else [(root, "", "")]
        while stack:
            box, branch, indent = stack.pop()
            if isinstance(box, str):
                rows.append((branch, box, None))
                continue
            if box in written or (len(indent) > 3 * _DEEPEST and operands[box]):
                rows.append((branch, box, "above" if box in written else "below"))
                roots.append(box)
                continue
            written.add(box)
            rows.append((branch, box, None))
            parameters = [words + _numbers(pair) for words, pair in labels.parameter_rows(box)]
            for i, below in enumerate(reversed([*(x.tail for x in operands[box]), *parameters])):
                fork, line = ("├─ ", "│  ") if i else ("└─ ", "   ")
                stack.append((below, indent + fork, indent + line))

    referred = {box for _, box, where in rows if where}
    in_order = dict.fromkeys(box for _, box, _ in rows if box in referred)
    numbers = {box: i for i, box in enumerate(in_order, 1)}
    flags = scene.flags_by_box()
    lines = [line for remark in scene.remarks for line in _remark(remark)]
    for branch, box, where in rows:
        if isinstance(box, str):
            lines.append(branch + box)
            continue
        loops = [f" ×{x.turns:,}" for x in frames_round(box.frame) if x.kind == "repeat"]
        words = labels.plain_title(box.items) + "".join(loops)
        words += f" #{numbers[box]}" if box in numbers else ""
        if where:
            words += f" (see {where})"
        elif box.items[0].kind != "cut":
            words += f"  {labels.facts(box)}{_numbers(box.ends)}"
        lines.append(branch + words + "".join(f"  <- {x}" for x in flags.pop(box, ())))
    return "\n".join(lines)


def _numbers(ends: list[Vertex]) -> str:
    words = f"  value {labels.one_line([x.value for x in ends], gradient=False)}" if ends else ""
    if any(has_values(x.gradient) for x in ends):
        words += f"  grad {labels.one_line([x.gradient for x in ends], gradient=True)}"
    return words


def _remark(remark: Remark) -> list[str]:
    rows = [row for row, _ in remark.table]
    return labels.remark_lines(remark) + ([str(Table(rows[0], rows[1:]))] if rows else [])
