"""Finding the op to blame: one whose rule is wrong, or one that cuts the graph."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from typing import Any

import numpy as np

from tinygrad_mlp.check.diagnose.mistakes import diagnose, diagnose_shape, named
from tinygrad_mlp.check.diagnose.single_ops import FunctionSubject, OpSubject
from tinygrad_mlp.check.frameworks import Foreign
from tinygrad_mlp.check.layer_names import LayerNames, rule_of
from tinygrad_mlp.check.numeric.comparison import SMALL, Comparison, Mismatch
from tinygrad_mlp.check.numeric.flat_function import GraphSubject, Point, Shifted, Subject
from tinygrad_mlp.check.numeric.sandbox import is_copy
from tinygrad_mlp.check.numeric.slopes import Outcome
from tinygrad_mlp.check.report import Culprit
from tinygrad_mlp.core.backward import reverse_order
from tinygrad_mlp.core.errors import GradientShapeError
from tinygrad_mlp.core.node import Node, Spec
from tinygrad_mlp.trace.steps import Escape, Step, Value
from tinygrad_mlp.transforms.custom import Attached


def describe(comparison: Comparison, mismatch: Mismatch, op: str, argument: Any) -> Culprit:
    """A mismatch as a culprit, with the kind of mistake."""
    element = comparison.subject.variable_of(mismatch.element).locate(mismatch.element)
    numbers = mismatch.claimed, mismatch.measured
    return Culprit(op, argument, element, *numbers, *diagnose(comparison, mismatch))


def located(culprit: Culprit, node: Node) -> Culprit:
    """The culprit, with the layer and the line of ``node``."""
    layer = LayerNames().name(node.scope)
    return dataclasses.replace(culprit, module=layer, site=node.site, node=node)


def on_kink(node: Node) -> bool:
    """Whether an op ran where it declares that it has no derivative, to within rounding."""
    if node.op is None or node.op.kinks is None or any(isinstance(a, Spec) for a in node.args):
        return False
    return bool(np.any(abs(node.op.kinks(*node.args, **node.params)) <= 1e-12))


class OpAudit:
    """Rechecks the ops between the outputs and one variable (or all), each on its own."""

    def __init__(self, subject: GraphSubject, point: Point, element: int | None = None) -> None:
        self.subject, self.point = subject, point
        self.nodes = subject.nodes(point)
        if element is not None:
            leaf = subject.leaves[subject.variables.index(subject.variable_of(element))]
            self.nodes = reverse_order(self.nodes, [leaf])
        self._on_path, self._kinked = set(self.nodes), False
        #: The ops that could be neither cleared nor blamed.
        self.undecided: list[Node] = []

    def culprit(self, custom_only: bool = False) -> Culprit | None:
        """The first op whose rule is wrong. A user's own ops are the likeliest, and go first.

        With ``custom_only``, a rule that is merely close is let off.
        """
        ops: list[Any] = [node for node in self.nodes if node.op]
        custom = [node for node in ops if is_custom(node)]
        for node in custom if custom_only else custom + [n for n in ops if not is_custom(n)]:
            positions = [i for i, parent in enumerate(node.parents) if parent in self._on_path]
            self._kinked = False
            culprits = (self._recheck(node, position, custom_only) for position in positions)
            culprit = next(filter(None, culprits), None)
            if self._kinked and is_custom(node):
                culprit = culprit or _at_ties(self._alone(node, positions), node.op.name)
            if culprit:
                return located(culprit, node)
        return None

    def _alone(self, node: Node, positions: list[int]) -> OpSubject:
        if isinstance(node.op, Attached):
            return FunctionSubject(node, positions, self.subject, self.point)
        return OpSubject(node, positions)

    def _recheck(self, node: Node, position: int, lenient: bool) -> Culprit | None:
        subject = self._alone(node, [position])
        compare = functools.partial(Comparison, subject, lenient=lenient)
        name, position = subject.op.name, subject.argument
        if not subject.x.size or 0 in node.value.shape:
            return None
        try:
            comparison = compare(small=1).run(6 if SMALL < subject.x.size < 1e4 else 1)
        except GradientShapeError as error:
            mistake = diagnose_shape(error.found, subject.variables[0].shape)
            return Culprit(name, position, None, None, None, *mistake)
        if subject.x.size <= SMALL and (
            comparison.outcome or comparison.partial or (is_custom(node) and not lenient)
        ):
            comparison = compare().run()
        mismatch = comparison.mismatch
        self._kinked |= comparison.kinked
        tied = subject.op.family != "elementwise" and on_kink(node)  # a tie in a sort, say
        if tied or (comparison.partial and not mismatch):
            comparison = compare(subject.at(comparison.nudged(1e-3))).run()
            mismatch = comparison.mismatch
        if mismatch:
            return describe(comparison, mismatch, name, position)
        if comparison.outcome > Outcome.KINK or comparison.imprecise:
            self.undecided.append(node)
        return None


def _at_ties(subject: Subject, name: str) -> Culprit | None:
    """Move all of an op's operands together: ties then stay ties, and have just one slope."""
    mismatch = Comparison(Shifted(subject, subject.x, slice(None)), lenient=True).run().mismatch
    if mismatch is None or mismatch.kinked:
        return None
    return Culprit(name, 0, None, mismatch.claimed, mismatch.measured, *named("ties not shared"))


def find_foreign(whole: Foreign, point: Point) -> Culprit | None:
    """The first of PyTorch's or JAX's custom ops whose rule is wrong on its own."""
    for call in whole.custom_calls(point.x):
        with contextlib.ExitStack() as stack:
            subject: Any = type(whole)(call.function, call.args, stack)  # type: ignore[arg-type, call-arg]
            if not subject.x.size:
                continue
            comparison = Comparison(subject, lenient=True).run(4)
            culprit = None
            if mismatch := comparison.mismatch:
                index = subject.variables.index(subject.variable_of(mismatch.element))
                culprit = describe(comparison, mismatch, call.name, subject.positions[index])
            elif comparison.kinked:
                culprit = _at_ties(subject, call.name)
        if culprit:
            return dataclasses.replace(culprit, site=call.site)
    return None


def is_custom(node: Node) -> bool:
    """Whether the node's op is a user's own."""
    return node.op is not None and node.op.family == "custom"


def find_cut(subject: GraphSubject, point: Point, mismatch: Mismatch) -> Culprit | None:
    """The op, such as ``detach``, that explains a mismatch by cutting the graph, if any."""
    trace: Any = point.trace
    sandbox, index = trace.policy, subject.variables.index(subject.variable_of(mismatch.element))
    tensor = list(subject.tensors)[index]
    moving = {value for value, x in trace.inputs.items() if x is tensor}
    for step in trace.steps:
        if step.out.dtype.kind == "f" and not moving.isdisjoint(step.args):
            moving.add(step.out)
    cuts = [position for position in sandbox.cuts if sandbox.steps[position].out in moving]

    def slope(held: list[int]) -> float:
        shift = np.zeros_like(point.x)
        shift[mismatch.element] = mismatch.step
        frozen = {position: sandbox.cuts[position] for position in held}
        ahead, behind = (subject.at(point.x + t * shift, frozen).y for t in (1, -1))
        return float(mismatch.upstream @ np.nan_to_num(ahead - behind)) / (2 * mismatch.step)

    # Freezing a cut that matters brings the slope nearer the claim; a softmax's shift would not.
    weight = 1 if mismatch.output is None else mismatch.upstream[mismatch.output]

    def miss(held: list[int]) -> float:
        return abs(slope(held) / weight - mismatch.claimed)

    enough = 0.99 * miss([]) if cuts else 0.0
    while len(cuts) > 32:
        half = len(cuts) // 2
        cuts = min(cuts[:half], cuts[half:], key=miss)
    misses = {position: miss([position]) for position in cuts}
    if cuts and min(misses.values()) < enough:
        return _cut(sandbox.steps[min(cuts, key=misses.__getitem__)], subject, mismatch)
    return _overwrite(point, index, subject, mismatch) or _escape(point, moving, subject, mismatch)


def _overwrite(
    point: Point, index: int, subject: GraphSubject, mismatch: Mismatch
) -> Culprit | None:
    """Blame a write that changed a tensor's values and left its history as it was."""
    trace: Any = point.trace
    path = set(reverse_order(subject.nodes(point), [subject.leaves[index]]))
    sites = [*{site: None for node, site in trace.policy.unrecorded_writes() if node in path}]
    if not sites:
        return None
    how = "a write through .data or under no_grad() changes values without the graph's knowing."
    several = f" There are such writes at {', '.join(map(str, sites))}." if sites[1:] else ""
    return _blame("data", subject, mismatch, how + several, site=None if several else sites[0])


def _blame(op: str, subject: GraphSubject, mismatch: Mismatch, how: str, **place: Any) -> Culprit:
    variable = subject.variable_of(mismatch.element)
    explanation = (
        f"Cut dependence: the result depends on {variable.name} through this line, but {how}"
    )
    numbers = mismatch.claimed, mismatch.measured
    element = variable.locate(mismatch.element)
    return Culprit(op, variable.name, element, *numbers, "cut dependence", explanation, **place)


def _cut(step: Step, subject: GraphSubject, mismatch: Mismatch) -> Culprit:
    op, rule = step.op.name, rule_of(step.scope)
    if op == "detach":
        how = "detach() or .data lets no gradient through."
    elif not (step.op.rules or step.op.joint):
        how = f"{op} has no derivative."
    elif rule is not None:
        op, how = "grad", "a gradient was taken without create_graph=True."
    else:
        op, how = "no_grad", f"{op} ran under no_grad()."
    if rule is not None and rule.op is not None and is_custom(rule) and op != "grad":
        op, how = rule.op.name, f"in the rule of {rule.op.name}, {how}"
    place = {"module": LayerNames().name(step.scope), "site": step.site, "node": rule}
    return _blame(op, subject, mismatch, how, **place)


def _escape(
    point: Point, moving: set[Value], subject: GraphSubject, mismatch: Mismatch
) -> Culprit | None:
    """Blame a read such as ``.item()``, after which Python may have computed off the graph."""
    trace: Any = point.trace
    reads = [e for e in trace.escapes if e.value in moving and e.kind in ("item", "values")]
    if not reads:
        return None
    # Some reads are only for a log. One that matters tends to come back as a constant.
    constants = [arg.data for step in trace.steps for arg in step.args if arg.data is not None]

    def returns(escape: Escape) -> bool:
        return any(is_copy(constant, trace.policy.peeked[escape.value]) for constant in constants)

    escape = max(reads[::-1], key=returns)
    how = f"{escape.how} takes the values off the graph. Compute with the tensor itself."
    return _blame(escape.how.strip(".()"), subject, mismatch, how, site=escape.site)
