"""The diagram of a graph, written in Graphviz's DOT language."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence

import graphviz

from tinygrad_mlp.ops.op import Array
from tinygrad_mlp.viz import formatting, style
from tinygrad_mlp.viz.formatting import has_values, not_finite, rms
from tinygrad_mlp.viz.graph import labels
from tinygrad_mlp.viz.graph.diagram import Arrow, Box, Frame, frames_round
from tinygrad_mlp.viz.graph.findings import Remark
from tinygrad_mlp.viz.graph.gradients import operand_gradients
from tinygrad_mlp.viz.graph.items import Vertex, is_layer, members
from tinygrad_mlp.viz.graph.overview import LARGEST
from tinygrad_mlp.viz.graph.scene import Scene
from tinygrad_mlp.viz.style import ALARM, BLUE, INK, MUTED, ORANGE, cell, table, text

_MOST_ROWS = 12  # of a table in the caption


class GraphDot:
    """Writes ``scene`` as DOT. The options are those of ``draw``."""

    def __init__(self, scene: Scene, backward: bool, color: bool, direction: str | None) -> None:
        self.scene, self.backward = scene, backward
        diagram = scene.diagram
        self.ids = {box: f"n{i}" for i, box in enumerate(diagram.boxes)}
        self.outputs = {scene.box_of(x) for x in scene.graph.outputs if x.op}
        self.flags = scene.flags_by_box()
        self.spoilt = set(map(scene.box_of, scene.faults.values))
        self.sizes = {box: _gradient_sizes(box) for box in diagram.boxes} if color else {}
        self.scale = style.Scale(size for sizes in self.sizes.values() for size in sizes)
        self.recorded_parts = functools.cache(_recorded_parts)
        self.layout = scene.overview.layout(direction)

        self.contents: dict[Frame | None, dict[Box | Frame, None]] = defaultdict(dict)
        for box in diagram.boxes:
            self.contents[box.frame][box] = None
            for frame in frames_round(box.frame):
                self.contents[frame.parent][frame] = None

        caption = [line for remark in scene.remarks[:2] for line in _remark(remark)]
        caption += [text(note, MUTED, 11) for note in self._notes(backward or color)]
        if any(self.sizes.values()):
            caption.append(self.scale.legend())
        # The overview goes by estimates. Should they be too low, Graphviz scales the picture down.
        limit = scene.overview.options.fits_screen and not direction
        size = {"size": f"{LARGEST / 72:.1f}"} if limit else {}
        dot = style.canvas(
            "LR" if self.layout == "across" else "TB", caption, newrank="true", **size
        )
        self._fill(dot, None)
        for arrow in diagram.arrows:
            self._add_arrow(dot, arrow)
        self.source: str = dot.source

    def _notes(self, wants_gradients: bool) -> list[str]:
        notes = self.scene.notes(wants_gradients)
        kinds = {box.items[0].kind for box in self.ids} | {x.kind for x in self.contents if x}
        if "repeat" in kinds:
            notes.append("Under ×N, “a … b” gives the first turn and the last.")
        if self.scene.overview.left_closed():
            notes.append("The 3-D boxes open in the HTML page, or with depth= or max_nodes=.")
        return notes

    def _fill(self, dot: graphviz.Digraph, frame: Frame | None) -> None:
        for i, part in enumerate(self.contents[frame]):
            if isinstance(part, Box):
                dot.node(self.ids[part], self._label(part), **self._look(part))
                continue
            name = f"cluster{'' if frame is None else dot.name.removeprefix('cluster')}_{i}"
            look = {"style": "rounded,filled", **style.FRAMES[part.kind]}
            look |= {"label": _frame_label(part), "labeljust": "l", "margin": "8"}
            with dot.subgraph(name=name, graph_attr=look) as inner:
                self._fill(inner, part)

    def _look(self, box: Box) -> dict[str, str]:
        item = box.items[0]
        if isinstance(item, Vertex) or item.kind == "leaves":
            look = dict(style.NODES[members(item)[0].kind])
        elif item.kind == "function" or is_layer(item):
            look = dict(style.NODES["op"])
        else:
            look = style.NODES["closed"] | style.NODES.get(item.kind, {})
        if box in self.outputs:
            look |= style.NODES["output"]
        if sizes := self.sizes.get(box):
            look["fillcolor"] = ":".join(dict.fromkeys(map(self.scale, sizes)))
        if box in self.flags:
            look |= style.NODES["origin"]
        elif box in self.spoilt:
            look |= {"color": ALARM, "style": f"{look.get('style', 'rounded,filled')},dashed"}
        return look

    def _label(self, box: Box) -> str:
        """What a box is, its shape, its value and gradient, and the parameters within it."""
        kind, values = box.items[0].kind, [x.value for x in box.ends]
        name, path, label = labels.title(box.items)
        if kind == "constant" and all(map(has_values, values)):
            number = labels.one_line(values, gradient=False)
            rows = [cell(text(f"{name} = {number}" if name else number, size=13))]
        else:
            title = [text(name, BLUE if label else INK, 14, bold=True)] if name else []
            if label:
                is_bare_leaf = box.rank < 0 and label == kind
                words = text(label, MUTED if is_bare_leaf else INK, 14, bold=not is_bare_leaf)
                title.append((text(f"{path}: ", MUTED, 13) if path else "") + words)
            heading = [cell(text(" = ", MUTED, 14).join(title))]
            if kind == "cut":
                rows = heading
            else:
                heading.append(cell(text(labels.facts(box), MUTED, 10)))
                parts = [cell(table(heading, 0)), cell(table(self._numbers(box), 0))]
                rows = [cell("  ").join(parts)] if self.layout == "beside" else parts
        span = 3 if self.layout == "beside" else 1
        bands = [self._parameter(words, pair) for words, pair in labels.parameter_rows(box)]
        rows += [
            cell(band, bgcolor=style.NODES["parameter"]["fillcolor"], colspan=span)
            for band in bands
        ]
        for flag in self.flags.get(box, ()):
            rows.append(
                cell(text(f" {flag} ", "#ffffff", 12, bold=True), bgcolor=ALARM, colspan=span)
            )
        return f"<{table(rows)}>"

    def _numbers(self, box: Box) -> list[str]:
        faults, ends = self.scene.faults, box.ends
        rows = [
            _row("value", [x.value for x in ends], INK if faults.values.isdisjoint(ends) else ALARM)
        ]
        if any(has_values(x.gradient) for x in ends):
            color = INK if self.sizes.get(box) else ORANGE
            color = color if faults.gradients.isdisjoint(ends) else ALARM
            rows.append(_row("grad", [x.gradient for x in ends], color))
        return rows

    def _parameter(self, words: str, pair: Sequence[Vertex]) -> str:
        band = text(f" {words} ", INK, 11)
        if pair and has_values(pair[0].value) and pair[0].value.size <= 2:
            band += text(f" {labels.one_line([x.value for x in pair], False)} ", INK, 11)
        if any(has_values(x.gradient) for x in pair):
            color = ORANGE if self.scene.faults.gradients.isdisjoint(pair) else ALARM
            gradient = labels.one_line([x.gradient for x in pair], gradient=True, most=2)
            band += text(" grad ", MUTED, 10) + text(f"{gradient} ", color, 11)
        return band

    def _add_arrow(self, dot: graphviz.Digraph, arrow: Arrow) -> None:
        look: dict[str, str] = {}
        words = [text(label, MUTED, 10)] if (label := labels.arrow_label(arrow)) else []
        if arrow.loops:
            color = style.FRAMES["repeat"]["color"]
            look = {"constraint": "false", "style": "dashed", "color": color}
            words.append(text("next turn", color, 10))
        elif arrow.length > 1:
            look["minlen"] = str(arrow.length)
        if self.backward and (parts := self._parts(arrow)):
            color = ALARM if any(map(not_finite, parts)) else ORANGE
            look |= {"dir": "back", "color": color, "penwidth": "1.6"}
            words.append(text(labels.one_line(parts, gradient=True), color, 11))
        if words:
            look["label"] = style.lines(words, padding=2 if self.layout == "across" else 1)
        dot.edge(self.ids[arrow.tail], self.ids[arrow.head], **look)

    def _parts(self, arrow: Arrow) -> list[Array]:
        """The gradient that goes back along an arrow, in the first turn and in the last."""
        groups = defaultdict(list)
        for item, vertex, position in arrow.uses:
            groups[item, vertex.inputs[position]].append((vertex, position))
        turns = list(groups.values())
        totals = []
        for uses in turns[:1] + turns[1:][-1:]:
            parts = [self.recorded_parts(vertex).get(position) for vertex, position in uses]
            if known := [part for part in parts if part is not None]:
                totals.append(sum(known[1:], known[0]))
        return totals


def _row(heading: str, arrays: Sequence[Array], color: str) -> str:
    grid = formatting.cells(arrays[0]) if len(arrays) == 1 and has_values(arrays[0]) else None
    if grid and len(grid) > 1:
        content = table(
            ["".join(cell(text(f"   {x}", color), align="right") for x in row) for row in grid], 0
        )
    else:
        content = text("  " + labels.one_line(arrays, gradient=heading == "grad"), color)
    return cell(text(heading, MUTED, 10), align="left") + cell(content, align="right")


def _frame_label(frame: Frame) -> str:
    """A call's name and type, or how many turns a loop has."""
    if frame.kind == "repeat":
        return f"<{text(f'×{frame.turns:,}', style.FRAMES['repeat']['color'], 18, bold=True)}>"
    _, path, label = labels.title(frame.groups)
    words = text(label, ORANGE if frame.kind in ("pass", "rule") else MUTED, bold=True)
    return f"<{text(f'{path}: ', MUTED) if path else ''}{words}>"


def _remark(remark: Remark) -> list[str]:
    title, *details = labels.remark_lines(remark)
    lines = [text(title, ALARM if remark.is_fault else INK, bold=True), *map(text, details)]
    if remark.table:
        head, *body = (row for row, _ in remark.table)
        wrong = next((i for i, row in enumerate(body) if "wrong" in row), 0)
        start = max(min(wrong - _MOST_ROWS // 2, len(body) - _MOST_ROWS), 0)
        rows = [(head, MUTED)]
        rows += [(row, ALARM if "wrong" in row else INK) for row in body[start:][:_MOST_ROWS]]
        cells = [[cell(text(x, color, 11), align="left") for x in row] for row, color in rows]
        lines.append(table(map("".join, cells), padding=3))
        if len(body) > _MOST_ROWS:
            lines.append(text(f"and {len(body) - _MOST_ROWS} more in the HTML page", MUTED, 11))
    return lines


def _recorded_parts(vertex: Vertex) -> dict[int, Array]:
    return {} if vertex.gradient is None else operand_gradients(vertex, vertex.gradient)


def _gradient_sizes(box: Box) -> list[float]:
    return [rms(x.gradient) for x in box.ends if has_values(x.gradient)]
