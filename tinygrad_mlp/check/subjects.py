"""Turning a user's function and its nested inputs into a ``Subject``."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tinygrad_mlp.check.by_hand.conventions import Convention, convention_of
from tinygrad_mlp.check.by_hand.subject import HandWritten
from tinygrad_mlp.check.frameworks import foreign_subject
from tinygrad_mlp.check.numeric.arguments import (
    as_arguments,
    labelled,
    modules_of,
    parameters_of,
    with_arrays,
)
from tinygrad_mlp.check.numeric.flat_function import GraphSubject, Subject
from tinygrad_mlp.check.numeric.sandbox import on_graph
from tinygrad_mlp.core.tensor import Tensor, wrap
from tinygrad_mlp.nn.preserving import save_global_generators
from tinygrad_mlp.support import tree
from tinygrad_mlp.trace.journal import Journal


@contextlib.contextmanager
def subject_of(
    fn: Callable[..., Any], inputs: Any, grad: Any = None, convention: Convention | None = None
) -> Iterator[Subject]:
    """The function under test. Its tensors and the random state are restored after the block."""
    if not callable(fn):
        raise TypeError(
            f"The first argument must be a function or a Module, not a {type(fn).__name__}. "
            "Pass the function and its inputs, rather than its result."
        )
    args = as_arguments(inputs)
    with Journal() as journal, np.errstate(all="ignore"), contextlib.ExitStack() as stack:
        save_global_generators(journal)
        subject: Subject
        if convention := convention or convention_of(fn, grad):
            subject = HandWritten(convention, args)
            stack.callback(subject.program.surroundings.restore, wary=True)
        else:
            subject = foreign_subject(fn, args, stack) or _graph_subject(fn, args)
        if not subject.variables:
            raise ValueError(
                "There is nothing to check: no input is a floating-point tensor or array. Write "
                "1.0 rather than 1, and pass a Module among the inputs to have its parameters "
                "checked."
            )
        for x in subject.tensors if isinstance(subject, GraphSubject) else ():
            journal.save_tensor(x)
        yield subject


def _graph_subject(fn: Any, args: tuple[Any, ...]) -> GraphSubject:
    """What requires grad is checked. If nothing does, every floating-point input is."""
    models = modules_of(fn, args)
    parameters = parameters_of(models)
    if parameters or any(map(on_graph, tree.leaves(args))):
        given = [(label, x) for label, x in labelled(fn, args) if on_graph(x)]
    else:
        args = tree.map_leaves(_float_tensor, with_arrays(args))
        given = [(label, x) for label, x in labelled(fn, args) if _is_float(x)]
    tensors: dict[Tensor, str] = {}
    for label, x in [(x.name or label, x) for label, x in given] + parameters:
        tensors.setdefault(x, label)
    modules = [module for _, model in models for module in model.modules()]
    subject = GraphSubject(lambda: fn(*tree.map_leaves(lambda x: x, args)), tensors, modules)
    others = [*labelled(fn, args), *(p for _, model in models for p in model.named_parameters())]
    subject.unchecked = [
        name for name, x in others if _is_float(x) and not (isinstance(x, Tensor) and x in tensors)
    ]
    return subject


def _is_float(x: Any) -> bool:
    return isinstance(x, Tensor | np.ndarray) and x.dtype.kind == "f"


def _float_tensor(x: Any) -> Any:
    return wrap(x) if isinstance(x, np.ndarray) and _is_float(x) else x
