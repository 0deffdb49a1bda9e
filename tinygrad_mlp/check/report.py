"""The result of a gradient check, as data, as text and as HTML."""

from __future__ import annotations

import html
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

from tinygrad_mlp.check.tables import Table, some_of
from tinygrad_mlp.core.node import Node
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.support.callsite import Site

Verdict: TypeAlias = Literal["ok", "close", "kink", "wrong", "inconclusive"]


@dataclass(frozen=True)
class Culprit:
    """Where a wrong gradient comes from."""

    #: The op's name, which for a primitive is its function's; or what cut the graph.
    op: str
    #: The position of the operand whose gradient is wrong. With ``grad=``, the input's name.
    argument: int | str | None = None
    #: The index of the worst element that was found in that argument.
    element: tuple[int, ...] | None = None
    #: The derivative that the rule gives for that element, and the one that was measured.
    analytic: float | None = None
    numeric: float | None = None
    #: A short name for the kind of mistake, such as "flipped sign", if it is a usual one.
    mistake: str | None = None
    #: The mistake and its likely fix, in words.
    explanation: str = ""
    #: The layer in which the op ran, such as "layers.1 (Linear)".
    module: str | None = None
    #: The user's line that ran the op, or the wrong line of a hand-written backward pass.
    site: Site | None = None
    #: The op's place in the graph of ``Report.output``.
    node: Node | None = field(default=None, repr=False)
    #: On a wrong line: what it computes, and the forward variable that this is the gradient of.
    variable: str | None = None
    gradient_of: str | None = None
    #: Code that makes the gradients right in the place of the line's expression, if any was found.
    expression: str | None = None

    @property
    def line(self) -> str | None:
        """The source text of the user's line."""
        return self.site.text if self.site else None

    def __str__(self) -> str:
        where = [self.op]
        if self.argument is not None:
            where.append(f"argument {self.argument}")
        if self.element:
            where.append(f"element {list(self.element)}")
        lines = [f"culprit: {', '.join(where)}" + (f", in {self.module}" if self.module else "")]
        if self.site:
            lines.append(f"  at {self.site}: {self.line}".rstrip(": "))
        if self.analytic is not None and self.variable is None:
            lines.append(f"  analytic {self.analytic:.8g}, numeric {self.numeric:.8g}")
        return "\n".join([*lines, f"  {self.explanation}"]).rstrip()


class Row(NamedTuple):
    """The result for one input or parameter. Errors are absolute."""

    name: str
    shape: tuple[int, ...]
    #: "unchecked" if the check ended before it came to this input.
    verdict: Verdict | Literal["unchecked"]
    #: The largest entry of the gradient.
    largest: float
    #: The largest difference between the gradient and the measured slopes.
    error: float
    #: An error of this size in any one entry would have been found.
    detectable: float


class BackwardVariable(NamedTuple):
    """One variable of a hand-written backward pass."""

    name: str
    site: Site
    #: What it holds or should hold, such as "gradient of z1". It is empty if that is not known.
    meaning: str
    #: "affected" is wrong only because of an earlier line.
    status: Literal["right", "wrong", "affected", "unknown"]
    #: The forward value that it is about, in the graph of ``Report.output``.
    node: Node | None = None


@dataclass
class Report:
    """What ``gradcheck`` found. It is true if the verdict is "ok", "close" or "kink"."""

    verdict: Verdict
    #: Why, in words. For "inconclusive" it starts with "outside the domain", "not deterministic",
    #: "lost in rounding" or "nothing to compare".
    reason: str
    culprit: Culprit | None = None
    rows: list[Row] = field(default_factory=list)
    #: "full Jacobian" or "random projections".
    method: str = ""
    #: The order of the derivative that the verdict is about.
    order: int = 1
    #: The function's float64 result, with its graph, for ``tg.draw``.
    output: Tensor | list[Tensor] | None = field(default=None, repr=False)
    #: Whose backward pass ran.
    backward: str = ""
    #: The floating-point inputs whose gradients were not checked.
    unchecked: list[str] = field(default_factory=list)
    #: For "close": to how many digits the gradient agrees.
    digits: int | None = None
    #: For a wrong hand-written gradient: the variables of its backward pass, in order.
    variables: list[BackwardVariable] = field(default_factory=list)

    @property
    def detectable(self) -> float:
        """The smallest error that is sure to be found, in whichever entry of the gradient."""
        limits = [row.detectable for row in self.rows if row.verdict != "unchecked"]
        return max(limits, default=float("nan"))

    @property
    def table(self) -> Table:
        """One row for each input and parameter."""
        return Table(("input", "shape", "verdict", "largest", "error", "detectable"), self.rows)

    @property
    def variable_table(self) -> Table:
        """One row for each variable of a hand-written backward pass."""
        rows = [(v.site.line, v.name, v.meaning, v.status) for v in self.variables]
        return Table(("line", "variable", "meaning", "status"), rows)

    def __getstate__(self) -> dict[str, Any]:
        """A copy leaves the graph behind, so that an error can pass between processes."""
        culprit = self.culprit and replace(self.culprit, node=None)
        variables = [variable._replace(node=None) for variable in self.variables]
        return vars(self) | {"output": None, "culprit": culprit, "variables": variables}

    def __bool__(self) -> bool:
        return self.verdict in ("ok", "close", "kink")

    def _headline(self) -> str:
        order = f" (order {self.order})" if self.order > 1 else ""
        parts = [f"gradcheck{order}: {self.verdict}. {self.reason[:1].upper()}{self.reason[1:]}"]
        parts += [f"Checked: {self.backward}."] if self.backward else []
        parts += [f"Not checked: {some_of(self.unchecked)}."] if self.unchecked else []
        return " ".join(parts)

    def _short_table(self) -> Table:
        table = self.table
        if len(self.rows) > 12:
            table.rows = sorted(self.rows, key=lambda row: row.verdict in ("ok", "unchecked"))[:10]
            table.note = f"and {len(self.rows) - 10} more in report.table"
        return table

    def _tables(self) -> list[Table]:
        return [table for table in (self.variable_table, self._short_table()) if table.rows]

    def __repr__(self) -> str:
        return "\n".join(str(p) for p in [self._headline(), self.culprit, *self._tables()] if p)

    def _repr_html_(self) -> str:
        colour = {"ok": "#1a7f37", "wrong": "#cf222e"}.get(self.verdict, "#9a6700")
        culprit = f"<pre>{html.escape(str(self.culprit))}</pre>" if self.culprit else ""
        return (
            f'<div style="border-left: 4px solid {colour}; padding-left: 1em">'
            f"<p><b>{html.escape(self._headline())}</b></p>{culprit}"
            f"{''.join(table._repr_html_() for table in self._tables())}</div>"
        )


class GradcheckError(AssertionError):
    """A gradient check did not pass. ``report`` holds the details."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report
