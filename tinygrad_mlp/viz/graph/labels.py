"""The words on a diagram's boxes, frames and arrows, whatever they are then drawn with."""

from __future__ import annotations

import ast
import math
import os
import textwrap
from collections.abc import Sequence
from typing import Any

from tinygrad_mlp.ops.op import Array
from tinygrad_mlp.support.callsite import Site
from tinygrad_mlp.viz import formatting
from tinygrad_mlp.viz.formatting import counted, has_values, not_finite, printable
from tinygrad_mlp.viz.graph.diagram import Arrow, Box, parameters_of
from tinygrad_mlp.viz.graph.findings import Remark
from tinygrad_mlp.viz.graph.items import MADE_FROM, Group, Item, Vertex, arguments, holders, members

MOST_PARAMETERS = 3  # that a box lists; it counts any more
_LONGEST_LABEL = 44
_SYMMETRIC = ("add", "mul", "maximum", "minimum", "logaddexp", "hypot", "masked", "getitem")


def span(names: Sequence[str | None]) -> str | None:
    """The first and the last of some names, as in "h1 … h9" or "layers.0 … 8"."""
    first, last = (printable(name) if name else None for name in (names[0], names[-1]))
    if not (first and last) or first == last:
        return first or last
    stem, _, end = last.rpartition(".")
    is_numbered = end.isdigit() and stem[:1].isalpha() and first.rpartition(".")[0] == stem
    return f"{first} … {end if is_numbered else last}"


def title(items: Sequence[Any]) -> tuple[str | None, str | None, str | None]:
    """The variable, the module's path and the label of ``name = path: label``. Any may be None.

    ``items`` are the same item in each turn of a loop.
    """
    item = items[0]
    label = printable(item.label, _LONGEST_LABEL if isinstance(item, Group) else 80)
    first, name = _result_names(item), _result_names(items[-1])
    name = span([name if ", " in f"{first}{name}" else first, name])
    if item.kind in ("repeat", "branches"):
        first, last = item.children[0].children[0], items[-1].children[-1].children[0]
        if first.kind == "module":
            return None, span([_path(first), _path(last)]), label
        return span([item.children[0].result.name, items[-1].result.name]), None, label
    if item.kind == "expression" and isinstance(item.place.syntax, ast.AugAssign):
        return None, None, label
    if item.kind == "leaves":
        return None, span([members(item)[0].name, items[-1].result.name]), label
    if item.kind == "module":
        return name, span([_path(item), _path(items[-1])]), label
    if item.kind in ("input", "parameter", "constant") and item.label == item.kind:
        return (name, None, None) if name else (None, None, label)
    return name, None, label


def _result_names(item: Any) -> str | None:
    """The variables that hold what an item gives, as in "q, k, v"."""
    if item.kind in ("stretch", "turn") or (item.kind == "op" and item.parent.kind == "function"):
        return None  # the function has the name, and not the reshape that it may end with
    if item.kind not in ("module", "function", "expression", "call"):
        return item.result.name
    *others, last = members(item)
    names = [op.name for op in others if op.last_use > last.index] + [last.name]
    return ", ".join(dict.fromkeys(names)) if all(names) and len(names) <= 4 else last.name  # type: ignore[arg-type]


def _path(call: Any) -> str | None:
    """A module's path from the module that called it."""
    outer = next((group for group in holders(call) if group.kind == "module"), None)
    return call.name and call.name.removeprefix(f"{outer.name}." if outer else "")


def plain_title(items: Sequence[Any]) -> str:
    """The title as one string."""
    name, path, label = title(items)
    return " = ".join(filter(None, [name, ": ".join(filter(None, [path, label]))]))


def facts(box: Box) -> str:
    """The shape and dtype, and how many leaves share the box."""
    shape = formatting.shape_and_dtype(box.ends[-1].value)
    return f"{len(box.items):,} of {shape}" if box.rank < 0 and len(box.items) > 1 else shape


def parameter_rows(box: Box) -> list[tuple[str, list[Vertex]]]:
    """A line for each parameter in a box, with it in the first and last turns; or their count."""
    (first, last), item = box.parameters, box.items[0]
    if len(first) > MOST_PARAMETERS or item.kind in ("pass", "rule") or len(first) != len(last):
        return [(parameter_count(item, first), [])] if first else []
    paths = [f"{x.name}." if x.kind == "module" else "" for x in (item, box.items[-1])]
    rows = []
    for pair in zip(first, last, strict=True):
        name = span([str(x.name).removeprefix(path) for x, path in zip(pair, paths, strict=True)])
        shape = formatting.shape_and_dtype(pair[0].value).rpartition(" ")[0]
        rows.append((f"{name} {shape}", list(dict.fromkeys(pair))))
    return rows


def parameter_count(item: Item, parameters: Sequence[Vertex]) -> str:
    """How many numbers the parameters of a box hold."""
    words = counted(sum(math.prod(x.value.shape) for x in parameters), "parameter")
    return f"reads {words}" if item.kind in ("pass", "rule") else words


def box_size(item: Item, is_folded: bool, side_by_side: bool) -> tuple[float, float]:
    """About the width and height of an item's box, in points."""
    value = item.result.value
    if item.kind == "constant":
        return 50 + 7 * len(item.name or ""), 20
    heading = max(7.3 * len(plain_title([item])), 90)
    numbers = 165 if value.shape or is_folded else 85
    is_grid = 0 < math.prod(value.shape) <= 12 and not is_folded
    rows = min(math.prod(value.shape[:-1]), 4) if is_grid else 1
    rows = max(rows * (1 + has_values(item.result.gradient)), 2)
    count = len(parameters_of(item))
    bands = 16 * (count if count <= MOST_PARAMETERS else 1)
    if side_by_side:
        return heading + numbers + 25, 12 + 14 * rows + bands
    return max(heading, numbers, 220 * bool(bands)) + 20, 42 + 14 * rows + bands


def one_line(arrays: Sequence[Array], gradient: bool, most: int = 6) -> str:
    """One array in brief, or how it goes from the first turn of a loop to the last."""
    first, last = arrays[0], arrays[-1]
    if not (has_values(first) and has_values(last)):
        return "not computed" if first is None or last is None else "not kept"
    if len(arrays) == 1:
        return formatting.brief(first.reshape(()) if first.size == 1 else first, gradient, most)
    if first.size == last.size == 1:
        return span([formatting.number(end.flat[0]) for end in (first, last)]) or ""
    ends = [
        formatting.non_finite_counts(end)
        if not_finite(end)
        else formatting.number(formatting.rms(end), 3)
        for end in (first, last)
    ]
    return f"{'' if not_finite(first) else 'rms '}{span(ends)}"


def arrow_label(arrow: Arrow) -> str | None:
    """Which part of an input an arrow carries, and which operand it is if the order matters."""
    reader: Any
    item, reader, position = arrow.uses[0]
    words = []
    portion = (reader.portions or {}).get(position)
    if portion and portion != MADE_FROM:
        _, last, at = arrow.uses[-1]
        words.append(span([portion, (last.portions or {}).get(at)]))
    if item.kind == "function" or (item.kind == "op" and reader.op.name not in _SYMMETRIC):
        given = arguments(item)
        sources = {op.inputs[i] for used, op, i in arrow.uses if used is item}
        places = [i + 1 for i, source in enumerate(given) if source in sources]
        if isinstance(item, Vertex) and len(places) > 1 and len(sources) == 1:  # as in x - x
            places = [position + (item.inputs[0] is not None)]
        # A layer's own weight and bias say by their names what they are.
        is_plain = all(x is None or x.owned for x in given[1:]) and item.label != "matmul"
        if places and len(given) > 1 and not is_plain:
            words.append(span([_ordinal(places[0]), _ordinal(places[-1])]))
    return " ".join(filter(None, words)) or None


def _ordinal(n: int) -> str:
    return f"{n}{'th' if 10 < n % 100 < 14 else {1: 'st', 2: 'nd', 3: 'rd'}.get(n % 10, 'th')}"


def where(site: Site) -> str:
    """A line's file, number and function."""
    return f"{os.path.basename(site.file)}:{site.line} in {site.function}"


def remark_lines(remark: Remark) -> list[str]:
    """A remark as a title and some short lines."""
    details = list(remark.details)
    if remark.site:
        details.append(f"{where(remark.site)}: {printable(remark.site.text, 160)}".rstrip(": "))
    return [remark.title, *(line for detail in details for line in textwrap.wrap(detail, 80))]
