"""The names that people give to gradients: ``dW1``, ``grad_W1`` and ``W1_grad`` for ``W1``."""

from __future__ import annotations

import re
from typing import Any

from tinygrad_mlp.support.tree import Path

_WORDS = "gradients?|grads?|nabla|delta|deriv"
_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        "d_?(?:l|j|e|c|f|loss|cost)_?d_?(.+)",
        f"(?:{_WORDS}|d|g)_?(.+)",
        f"(?:{_WORDS})_(?:wrt|of)_(.+)",
        f"(.+?)_?(?:{_WORDS}|_g|_bar)",
    )
]
_GRADIENTS = re.compile(f"{_WORDS}|d|g|upstream|dparams", re.IGNORECASE)
_PARAMETERS = re.compile("param(eter)?s?|values?|data", re.IGNORECASE)


def stems(name: Any) -> set[str]:
    """What ``name`` may be the gradient of, in lower case."""
    matches = (pattern.fullmatch(str(name).strip("_")) for pattern in _PATTERNS)
    return {match[1].lower() for match in matches if match}


def is_gradient(name: Any) -> bool:
    """Whether ``name`` reads as that of a gradient, or of a collection of them."""
    return bool(stems(name) or _GRADIENTS.fullmatch(str(name)))


def likeness(gradient: Path, variable: Path, marked: bool) -> int:
    """How well the keys that lead to a gradient fit the last ones that lead to a variable.

    It is 0 if they do not. ``layers[0].grads['dW']`` fits ``net.layers[0].params['W']``.
    If the gradient has to be ``marked`` as one, the same keys do not fit.
    """
    given, own = _telling(gradient), _telling(variable)
    if not given or len(given) > len(own):
        return 0
    is_in_gradients = any(_GRADIENTS.fullmatch(str(key)) for key in gradient if key not in variable)
    if marked and given == own[-len(given) :] and not is_in_gradients:
        return 0
    score = 1 + (len(given) == len(own))
    for key, name in zip(given[::-1], own[::-1], strict=False):
        if key != name and str(name).strip("_").lower() not in stems(key):
            return 0
        score += 2 * (str(name) in str(key))  # dW is of W rather than of w
    return score


def _telling(path: Path) -> Path:
    """The keys without those that only say "gradients" or "parameters"."""
    words = [re.sub("^[dg]$", "", str(key)) for key in path]  # these may name a variable
    return tuple(
        key
        for key, word in zip(path, words, strict=True)
        if not (_GRADIENTS.fullmatch(word) or _PARAMETERS.fullmatch(word))
    )


def last_name(text: str) -> str:
    """The telling word of a reference: ``W1`` of ``self.params['W1']``, ``h`` of ``h[t]``."""
    found = re.findall(r"\['(\w+)'|(?:^|\.)(\w+)", re.sub(r"\[[^'][^\]]*\]", "", text))
    return "".join(found[-1]) if found else text
