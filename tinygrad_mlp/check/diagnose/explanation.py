"""``explain``: why a gradient is NaN, zero or huge."""

from __future__ import annotations

import html
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tinygrad_mlp.check.layer_names import LayerNames, is_module, owners
from tinygrad_mlp.check.numeric.flat_function import norm
from tinygrad_mlp.check.tables import some_of
from tinygrad_mlp.core.backward import local_gradients, reverse_order
from tinygrad_mlp.core.modes import no_grad
from tinygrad_mlp.core.node import Node, Spec
from tinygrad_mlp.core.passes import run_pass
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.nn.preserving import preserved
from tinygrad_mlp.ops.op import Array
from tinygrad_mlp.support.callsite import Site
from tinygrad_mlp.support.tree import labelled_leaves
from tinygrad_mlp.transforms.unrolling import with_each_step

_POSITIVE = "Keep its argument positive: add a small epsilon, or clamp it."
_FIXES = {
    "log": f"{_POSITIVE} For probabilities, use log_softmax or a loss that takes logits.",
    "sqrt": f"{_POSITIVE} For a length, use norm().",
    "pow": "Keep the base of a fractional or negative power positive.",
    "div": "Keep the divisor away from zero: add a small epsilon.",
    "exp": "Subtract the maximum first, or use softmax, logsumexp or softplus.",
    **dict.fromkeys(("log2", "log10"), _POSITIVE),
    **dict.fromkeys(("asin", "acos", "atanh"), "Clamp its argument to just inside -1 and 1."),
}
_OTHERWISE = "Check its inputs. If they are huge, scale the data or lower the learning rate."
_INITIALISE = "Initialise with nn.init.kaiming_normal_ (ReLU) or xavier_normal_ (tanh)"


@dataclass(frozen=True)
class Finding:
    """One problem with the gradients, and a fix to try."""

    #: "not finite forward", "not finite backward", "no graph", "unreached", "zero gradient",
    #: "dead relu", "saturation", "vanishing", "exploding" or "symmetry".
    kind: str
    message: str
    fix: str
    op: str | None = None
    module: str | None = None
    site: Site | None = None
    node: Node | None = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"node": None}  # a copy leaves the graph behind

    def __str__(self) -> str:
        lines = [f"{self.kind}: {self.message}"]
        if self.site:
            layer = f"in {self.module}, " if self.module else ""
            lines.append(f"  {layer}at {self.site}: {self.site.text}".rstrip(": "))
        return "\n".join([*lines, f"  fix: {self.fix}"])


@dataclass
class Explanation:
    """What ``explain`` found, the most serious first. It is a sequence of findings."""

    findings: list[Finding]
    #: What was explained, for ``tg.draw``.
    loss: Tensor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"loss": None}

    def __len__(self) -> int:
        return len(self.findings)

    def __getitem__(self, index: int) -> Finding:
        return self.findings[index]

    def __repr__(self) -> str:
        return "\n".join(map(str, self.findings)) or "Nothing is amiss in these gradients."

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def explain(loss: Tensor, model: Any = None) -> Explanation:
    """Say why the gradients of ``loss`` are NaN, zero or huge. No ``.grad`` changes.

    It knows the parameters of the Modules that computed ``loss``. To have others looked for, pass
    a Module, or a list or dict of tensors, as ``model``.
    """
    if not isinstance(loss, Tensor):
        raise TypeError(f"explain needs the loss as a Tensor, not a {type(loss).__name__}.")
    if not loss.requires_grad:
        message = "the loss depends on no tensor that requires grad."
        fix = "Set requires_grad=True, and look for no_grad(), detach(), .item() or argmax."
        return Explanation([Finding("no graph", message, fix)], loss)
    root: Any = (whole := with_each_step(loss))._node
    nodes: list[Any] = reverse_order([root])
    rules = [node.op.joint for node in nodes if node.op and node.op.family == "custom"]
    with no_grad(), preserved(rules, [node.hooks for node in nodes if node.hooks]):
        found = run_pass([whole], [np.ones(loss.shape)], set(nodes), True, False)
    return Explanation(findings(root, {node: g._array for node, g in found.items()}, model), loss)


def findings(root: Node, gradients: dict[Node, Array], model: Any = None) -> list[Finding]:
    """What is amiss in the graph behind ``root``, given the gradient at each of its nodes."""
    with no_grad(), np.errstate(all="ignore"):
        graph = _Diagnostics(root, gradients, model)
        found = [*graph.not_finite(), *graph.unreached()]
        if not any(finding.kind.startswith("not finite") for finding in found):
            found += [*graph.symmetry(), *graph.stuck_units()]
            found += [*graph.vanishing_or_exploding(), *graph.zeros()]
    return found


def _not_finite(array: Array) -> bool:
    return not isinstance(array, Spec) and not np.isfinite(array).all()


def _what(array: Array) -> str:
    return "NaN" if np.isnan(array).any() else "an infinity"


class _Diagnostics:
    """Searches the graph of a loss, and the gradient at each node, for each kind of finding."""

    def __init__(self, root: Node, gradients: dict[Node, Array], model: Any) -> None:
        self.root, self.gradients = root, gradients
        self.nodes = reverse_order([self.root])[::-1]
        self.ops: list[Any] = [node for node in self.nodes if node.op]
        self.layers = LayerNames()
        scopes = {id(node.scope): node.scope for node in self.ops}.values()
        outermost: list[Any] = [next(filter(is_module, owners(s)[::-1]), None) for s in scopes]
        models = {id(m): m for m in [model, *outermost] if is_module(m)}
        self.parameters: dict[Tensor, str] = {}
        for i, module in enumerate(models.values()):
            prefix = f"{type(module).__name__} {i}: " if len(models) > 1 and model is None else ""
            for name, x in module.named_parameters():
                self.parameters.setdefault(x, prefix + name)
        if model is not None and not is_module(model):
            given = model if isinstance(model, dict | Tensor) else list(model)
            for label, x in labelled_leaves(given, "model"):
                self.parameters.setdefault(x, x.name or label)
        self.names = {x._node: name for x, name in self.parameters.items()}
        self.leaves = [n for n in self.nodes if n.op is None and n in self.gradients]

    def name(self, leaf: Node) -> str:
        return (
            self.names.get(leaf) or leaf.name or f"a tensor of shape {self.gradients[leaf].shape}"
        )

    def finding(self, kind: str, node: Any, message: str, fix: str | None = None) -> Finding:
        layer, fix = self.layers.name(node.scope), fix or _FIXES.get(node.op.name, _OTHERWISE)
        return Finding(kind, message, fix, node.op.name, layer, node.site, node)

    def not_finite(self) -> Iterator[Finding]:
        """The origin of any NaN or infinity that reaches the loss or a leaf's gradient."""
        if self.root.op and _not_finite(self.root.value):
            yield self._forward(self.root)
        elif origin := self._origin(
            [n for n in self.leaves if _not_finite(self.gradients[n])], _not_finite
        ):
            node, position, part = origin
            if any(map(_not_finite, [node.value, *node.args])):
                yield self._forward(node)
                return
            message = (
                f"the derivative of {node.op.name} made {_what(part)} for argument {position}, "
                "though the forward pass was finite."
            )
            yield self.finding("not finite backward", node, message)

    def _forward(self, last: Node) -> Finding:
        spoilt = {last}
        for node in self.ops[::-1]:
            if node in spoilt:
                pairs = zip(node.parents, node.args, strict=True)
                spoilt.update(p for p, arg in pairs if isinstance(arg, Spec) or _not_finite(arg))
        chain = [n for n in self.ops if n in spoilt and (n is last or _not_finite(n.value))]
        # An infinity that was put in as a constant is a mask, unless nothing else is to blame.
        made = [n for n in chain if not any(map(_not_finite, n.args)) or np.isnan(n.value).any()]
        node = made[0] if made and not any(map(_not_finite, made[0].args)) else chain[0]
        for position, (parent, arg) in enumerate(zip(node.parents, node.args, strict=True)):
            if _not_finite(arg):
                learnt = parent in self.gradients
                source = self.name(parent) if learnt else f"argument {position} of {node.op.name}"
                fix = (
                    "An earlier step diverged: lower the learning rate, or clip the gradients."
                    if learnt
                    else "Look for missing or infinite values in the data."
                )
                message = f"{source} already holds {_what(arg)}."
                return self.finding("not finite forward", node, message, fix)
        arrays = [a for a in node.args if not isinstance(a, Spec) and a.size]
        ranges = " and ".join(f"[{float(a.min()):.3g}, {float(a.max()):.3g}]" for a in arrays[:3])
        message = f"{node.op.name} made {_what(node.value)} from values in {ranges}."
        return self.finding("not finite forward", node, message)

    def _origin(self, leaves: list[Node], bad: Callable[[Array], bool]) -> Any:
        """The first op of the backward pass to spoil a good gradient on its way to ``leaves``."""
        affected, origin = set(leaves), None
        for node in self.ops:
            if node in self.gradients and not affected.isdisjoint(node.parents):
                g = self.gradients[node]
                for position, part in local_gradients(node, g, node.value, node.args, affected):
                    part = np.asarray(part)
                    if bad(part) and bad(g):
                        affected.add(node)
                    elif bad(part):
                        origin = node, position, part
        return origin

    def unreached(self) -> Iterator[Finding]:
        lost = [
            name
            for x, name in self.parameters.items()
            if x.requires_grad and x._node not in self.gradients
        ]
        if lost:
            fix = "Use them in forward(), and look for detach(), .data or no_grad() after them."
            yield Finding("unreached", f"the loss does not depend on {some_of(lost)}.", fix)

    def zeros(self) -> Iterator[Finding]:
        zero = [n for n in self.leaves if self.gradients[n].size and not self.gradients[n].any()]
        if origin := self._origin(zero, lambda g: not g.any()):
            node = origin[0]
            names = some_of([self.name(leaf) for leaf in zero])
            message = f"the gradient of {names} is exactly zero. It stops at {node.op.name}."
            fix = "Look for a flat function (round, sign, a clamp), or a factor that is all zeros."
            yield self.finding("zero gradient", node, message, fix)

    def stuck_units(self) -> Iterator[Finding]:
        for node in self.ops:
            if node.op.name not in ("relu", "tanh", "sigmoid") or not node.value.size:
                continue
            out = np.atleast_2d(node.value)
            if node.op.name == "relu":
                units = np.moveaxis(out, 1 if out.ndim > 3 else -1, 0)  # an image's are channels
                dead = ~units.reshape(len(units), -1).any(axis=1)
                # With few rows, many healthy units are off by chance.
                if dead.all() or (dead.mean() >= 0.5 and out.size >= 16 * dead.size):
                    message = f"{dead.sum()} of {dead.size} units are off for every row."
                    fix = "Lower the learning rate, look for negative biases, or use leaky_relu."
                    yield self.finding("dead relu", node, message, fix)
                continue
            share = np.mean(abs(out if node.op.name == "tanh" else 2 * out - 1) > 0.99)
            if share > 0.5:
                message = f"{share:.0%} of the outputs of {node.op.name} are on its flat tails."
                fix = "Standardise the inputs, start with smaller weights, or add a LayerNorm."
                yield self.finding("saturation", node, message, fix)

    def _weights(self) -> list[tuple[Node, Node, Array]]:
        """Each weight matrix, the op that first applies it, and its values and gradient by unit."""
        sources = {leaf: leaf for leaf in self.leaves if self.gradients[leaf].ndim > 1}
        found: dict[Node, tuple[Node, Node, Array]] = {}
        for node in self.ops:
            if node.op.view and node.parents[0] in sources:
                sources[node] = sources[node.parents[0]]
            elif node.op.name in ("linear", "matmul") and node in self.gradients:
                for side in (1, 0):
                    if (weight := node.parents[side]) in sources and weight in self.gradients:
                        both = np.stack([node.args[side], self.gradients[weight]])
                        units = both.mT if side and node.op.name == "matmul" else both
                        found.setdefault(sources[weight], (sources[weight], node, units))
                        break
        return list(found.values())

    def vanishing_or_exploding(self) -> Iterator[Finding]:
        weights = [
            (w, node, size)
            for w, node, _ in self._weights()
            if (size := norm(self.gradients[node]))
        ]
        ratio = weights[0][2] / weights[-1][2] if weights else 1.0
        largest = max(self.leaves, key=lambda leaf: norm(self.gradients[leaf]), default=None)
        if not 1e-4 < ratio < 1e3:
            shown = weights[:-1][:: len(weights) // 6 + 1] + weights[-1:]
            sizes = ", ".join(f"{self.name(w)} {size:.1e}" for w, _, size in shown)
            message = (
                f"the gradient that reaches the first layer is {ratio:.1e} times that at the last "
                f"(norms by layer: {sizes})."
            )
            extra = "add residual connections" if ratio < 1 else "use clip_grad_norm_"
            fix = f"{_INITIALISE}, add normalisation layers, or {extra}."
            yield self.finding(
                "vanishing" if ratio < 1 else "exploding", weights[0][1], message, fix
            )
        elif largest is not None and (size := norm(self.gradients[largest])) > 1e6:
            message = f"the gradient of {self.name(largest)} has norm {size:.1e}."
            fix = "Standardise inputs and targets, look for division by a tiny number, or clip."
            yield Finding("exploding", message, fix)

    def symmetry(self) -> Iterator[Finding]:
        """Units with equal weights and equal gradients stay equal for ever."""
        for weight, node, (values, gradient) in self._weights():
            if values.ndim != 2 or not values.size:
                continue
            _, first, group = np.unique(values, axis=0, return_index=True, return_inverse=True)
            twin = first[group.ravel()]
            alike = abs(gradient - gradient[twin]).max(axis=1) <= 1e-5 * abs(gradient).max()
            copies = np.count_nonzero(alike & (twin != np.arange(len(twin))))
            if copies:
                message = (
                    f"{copies} of the {len(twin)} neurons of {self.name(weight)} are identical to "
                    "another, in weights and in gradient, so they will never differ."
                )
                yield self.finding(
                    "symmetry", node, message, f"{_INITIALISE}, not with a constant."
                )
