"""The shortcut for a whole call of a composite function, whose Python is then skipped."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tinygrad_mlp.compiler.shortcuts.extension import Repetition
from tinygrad_mlp.compiler.shortcuts.routines import Ref
from tinygrad_mlp.core.dtypes import get_default_dtype
from tinygrad_mlp.core.modes import active_trace, grad_enabled
from tinygrad_mlp.core.node import Node
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.lazy.replayer import Replayer
from tinygrad_mlp.lazy.samples import SampleCall


def for_call(sample: SampleCall) -> Callable[..., Any] | None:
    """``shortcut(stretch, args, kwargs)``, which stands for the function."""
    if not sample.is_repeatable():
        return None
    r = _Call(sample.span, 3)
    for mode in active_trace.get, grad_enabled.get, get_default_dtype:
        r.same(r.call(mode), mode())
    r.match(r.arguments[1], sample.args)
    r.match(r.arguments[2], sample.kwargs)
    tensors = r.pack(*r.tensors.values())  # code may ask whether ``query is key``
    r.equal(r.call(len, r.call(set, tensors)), len(r.tensors))
    r.make_nodes(sample.results, Replayer.composite)
    results = [x if x is None else r.result(x) for x in sample.results]
    result: Any = r.pack(*results) if type(sample.result) is tuple else results[0]
    r.commit(sample.span.stretch.tip, r.position)
    return r.returning(result)


class _Call(Repetition):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.tensors: dict[Tensor, Ref] = {}

    def match(self, given: Ref, sample: Any) -> None:
        if sample is None or type(sample) is bool:
            self.same(given, sample)
            return
        self.same(self.type_of(given), type(sample))
        if isinstance(sample, Tensor):
            self._match_tensor(given, sample)
        elif type(sample) in (tuple, list, dict):
            self.equal(self.call(len, given), len(sample))
            for key in sample if type(sample) is dict else range(len(sample)):
                self.match(
                    self.attempt(KeyError, type(sample).__getitem__, given, key), sample[key]
                )
        else:
            self.equal(given, sample)

    def _match_tensor(self, given: Ref, sample: Tensor) -> None:
        if sample in self.tensors:
            self.same(given, self.tensors[sample])
            return
        self.tensors[sample] = given
        self.note(self.array_of(given, sample._array), sample._array)
        node, old = self.field(given, Tensor, "_node"), sample._node
        if old in self.nodes:
            self.same(node, self.nodes[old])
        elif old is not None:
            self.nodes[old] = node
            self.holds(node, Node, op=old.op, requires_grad=old.requires_grad)
            if not old.requires_grad:  # or its name might be handed on
                self.equal(self.field(node, Node, "name"), old.name)
