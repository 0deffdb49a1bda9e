"""Terms as MathML, which browsers typeset by themselves.

An element is a list of its tag and its children. A dict stands for a slot, which the page fills
in with the user's name for it or with its numbers.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tinygrad_mlp.export.expressions import subscript
from tinygrad_mlp.viz.explorer.terms import Term, bare, number_in, swaps_last_axes
from tinygrad_mlp.viz.formatting import has_values, number

Element = Any

# How tightly each kind of expression holds together.
COMPARISON, SUM, PRODUCT, FRACTION, POWER, ATOM = range(6)

_RELATIONS = {"eq": "=", "ne": "≠", "lt": "<", "le": "≤", "gt": ">", "ge": "≥"}
_RELATIONS |= {"bitwise_and": "and", "bitwise_or": "or"}
_FUNCTIONS = {"sigmoid": "σ", "maximum": "max", "minimum": "min", "amax": "max", "amin": "min"}
_FUNCTIONS |= {"clamp_min": "max", "clamp_max": "min", "transpose": "permute", "concatenate": "cat"}
_CONSTANTS = {"ln 2": math.log(2), "ln 10": math.log(10), "2/√π": 2 / math.sqrt(math.pi)}


def typeset(term: Term, is_gradient: bool = False) -> Element:
    """A whole formula. Changes of shape are left out, unless they are all that it does."""
    inner, count = bare(term), math.prod(term.shape)
    if term.name == "reshape" and not inner.args and math.prod(inner.shape) == count > 1:
        return _function("reshape", [_at(term.args[0], COMPARISON)])
    element = _at(term, COMPARISON)
    if is_gradient and math.prod(inner.shape) < count:
        return ["mrow", element, _aside("for each element")]
    return element


def _at(term: Term, least: int) -> Element:
    """``term`` in a place that needs it to hold together at ``least`` so tightly."""
    inner = bare(term)
    if inner.name in ("value", "gradient"):
        shape = term.shape if math.prod(term.shape) == math.prod(inner.shape) else inner.shape
        slot = {"slot": inner.params, "gradient": inner.name == "gradient", "shape": shape}
        return slot | {"factor": least > SUM, "base": least > POWER}
    element, tightness = _element(inner)
    return element if tightness >= least else ["mrow.parentheses", element]


def _element(term: Term) -> tuple[Element, int]:
    match term.parts:
        case ("constant",):
            return _constant(term)
        case "add", x, y:
            return _infix(_at(x, SUM), "+", _at(y, SUM if bare(y).name == "add" else PRODUCT)), SUM
        case "sub", x, y:
            return _infix(_at(x, SUM), "−", _at(y, PRODUCT)), SUM
        case "neg", x:
            return ["mrow", ["mo", "−"], _at(x, PRODUCT)], SUM
        case "mul" | "masked", x, y:
            both = all(math.prod(bare(factor).shape) > 1 for factor in (x, y))
            return _product(x, "⊙" if both else "·", y)
        case "matmul", x, y:
            return _product(x, "", y)
        case "linear", x, weight, bias:
            product = ["mrow", _at(x, FRACTION), ["mspace"], _superscript(weight, "T")]
            return _infix(product, "+", _at(bias, PRODUCT)), SUM
        case "div", x, y:
            return ["mfrac", _at(x, SUM), _at(y, SUM)], FRACTION
        case "pow", x, y:
            return ["msup", _at(x, ATOM), _at(y, SUM)], POWER
        case "exp", x:
            return _function("exp", [_at(x, SUM)]), POWER
        case "sqrt", x:
            return ["msqrt", _at(x, SUM)], POWER
        case "abs", x:
            return ["mrow.bars", _at(x, SUM)], ATOM
        case "inv", x:
            return _superscript(x, "−1"), POWER
        case "transpose", x if swaps_last_axes(term):
            return _superscript(x, "T"), POWER
        case "relu", x:
            return _function("max", [_at(x, SUM), ["mn", "0"]]), POWER
        case "sum", x:
            is_whole = math.prod(term.shape) == 1
            sign = ["mo", "∑"] if is_whole else ["munder", ["mo", "∑"], _axes(term)]
            return ["mrow", sign, _at(x, PRODUCT)], PRODUCT
        case "eq", labels, classes if _counts_up(classes):
            return _function("onehot", [_at(labels, SUM)]), POWER
        case name, x, y if name in _RELATIONS:  # 1 where it holds, and 0 elsewhere
            return ["mrow.brackets", _infix(_at(x, SUM), _RELATIONS[name], _at(y, SUM))], ATOM
        case "bitwise_not", x:
            return _infix(["mn", "1"], "−", _at(x, PRODUCT)), SUM
        case "getitem", x, *arrays:
            return ["mrow", _at(x, ATOM), _index(term, arrays)], POWER
        case "scatter", x, *arrays:
            where = [_aside("at"), _index(term, arrays), _aside("and 0 elsewhere")]
            return ["mrow", _at(x, PRODUCT), *where], COMPARISON
        case "setitem", x, y, *arrays:
            change = [_aside("with"), _at(y, SUM), _aside("at"), _index(term, arrays)]
            return ["mrow", _at(x, PRODUCT), *change], COMPARISON
    arguments = [_at(x, SUM) for x in term.args]
    arguments = arguments if len(arguments) <= 4 else [*arguments[:2], ["mo", "…"], arguments[-1]]
    has_axes = "axis" in term.params and math.prod(term.shape) > 1
    name = _FUNCTIONS.get(term.name, term.name)
    return _function(name, arguments, _axes(term) if has_axes else None), POWER


def _constant(term: Term) -> tuple[Element, int]:
    x, array = number_in(term), term.params
    if x is None:
        is_square = has_values(array) and len(term.shape) == 2 and term.shape[0] == term.shape[1]
        if is_square and np.array_equal(array, np.eye(len(array))):
            return ["mi", "I"], ATOM
        if is_square and np.array_equal(array, np.tri(len(array))):
            return ["mtext", "lower triangle"], POWER
        return ["mtext", "constants" if term.shape else "NaN"], ATOM
    x = float(x)
    known = [
        name for name, value in _CONSTANTS.items() if math.isclose(abs(x), value, rel_tol=1e-6)
    ]
    words = "−" * (x < 0) + (known[0] if known else number(abs(x), 6).replace("inf", "∞"))
    return ["mn", words], SUM if x < 0 else PRODUCT if known else ATOM


def _product(x: Term, sign: str, y: Term) -> tuple[Element, int]:
    """A minus sign may lead a product. Products of two kinds are kept apart by parentheses."""
    name, kinds = bare(x).name, ("mul", "masked") if sign else ("matmul",)
    if name == "neg":
        return ["mrow", ["mo", "−"], _product(bare(x).args[0], sign, y)[0]], SUM
    left, right = (_at(z, PRODUCT if bare(z).name in kinds else FRACTION) for z in (x, y))
    return ["mrow", left, ["mo", sign] if sign else ["mspace"], right], PRODUCT


def _infix(left: Element, sign: str, right: Element) -> Element:
    return ["mrow", left, _aside(sign) if sign.isalpha() else ["mo", sign], right]


def _aside(words: str) -> Element:
    return ["mtext.aside", words]


def _superscript(x: Term, words: str) -> Element:
    return ["msup", _at(x, ATOM), ["mtext", words]]


def _function(name: str, arguments: list[Element], below: Element = None) -> Element:
    listed = [part for argument in arguments for part in (["mo", ","], argument)][1:]
    head = ["msub", ["mtext", name], below] if below else ["mtext", name]
    return ["mrow", head, ["mrow.parentheses", *listed]]


def _axes(term: Term) -> Element:
    return ["mtext", f"dim {', '.join(map(str, np.ravel(term.params['axis'])))}"]


def _index(term: Term, arrays: list[Term]) -> Element:
    pieces = subscript(term.params["index"], ["\0"] * len(arrays)).split("\0")
    parts = [x for pair in zip(pieces, arrays, strict=False) for x in pair] + pieces[-1:]
    filled = [["mtext", x] if isinstance(x, str) else _at(x, SUM) for x in parts if x]
    return ["mrow.brackets", *filled]


def _counts_up(term: Term) -> bool:
    array = bare(term).params
    is_vector = bare(term).name == "constant" and np.ndim(array) == 1
    return is_vector and np.array_equal(array, np.arange(len(array)))
