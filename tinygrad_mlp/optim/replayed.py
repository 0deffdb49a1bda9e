"""An update rule as one entry of a replayed stretch, whose Python is then skipped."""

from __future__ import annotations

from typing import Any

import numpy as np

from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.support.callsite import is_ours
from tinygrad_mlp.support.locks import load
from tinygrad_mlp.support.tree import leaves, map_leaves

_PLAIN = (bool, int, float, str, type(None), np.generic)
_PROOFS = 3  # after which a rule whose state keeps changing is left to NumPy
#: A rule is written for arrays. Only these of their attributes mean just the same on Tensors.
_ALIKE = "T astype clip copy dtype mean ndim ravel reshape shape sum"


def is_our_rule(optimizer: Any) -> bool:
    """Whether an optimiser's ``update`` is this package's, and so has no other effects."""
    code = getattr(optimizer.update, "__code__", None)
    return code is not None and is_ours[code.co_filename]


class ReplayedRule:
    """One bucket's rule, as ``lazy.Update``. All but our elementwise ones need a proof."""

    def __init__(self, params: list[Tensor], keys: list[str]) -> None:
        self._params, self._keys = params, keys
        self._optimizer: Any = None
        self._given: Any = None
        self._settings: dict[str, Any] = {}
        self._live: dict[str, Any] = {}
        self._proof: Any = None
        self._proofs = 0
        #: If it needs a proof: what stands for the state that it can reach.
        self._identity: object = None
        self._is_refused = False
        #: What tells it from other rules, and the settings that are inputs of the program.
        self.key: Any = None
        self.numbers: list[np.ndarray] = []

    def offer(self, replayer: Any, optimizer: Any, settings: Any, arrays: Any, state: Any) -> Any:
        """The new parameters, from ``arrays`` of the old and of gradients; or None for NumPy."""
        if self._is_refused:
            return None
        code = getattr(optimizer.update, "__code__", None)
        given = {**settings, "params": (optimizer.live_settings, code)}
        if self._proof is not None and not self._proof.holds():
            self._proof = self._given = self._identity = None
        if not (_are_equal(given, self._given) or self._follow_scheduler(given)):
            self._describe(optimizer, settings)
            self._given = map_leaves(lambda x: x, given)  # a copy, as a list may be changed
        if self._is_refused or (self._identity and replayer.is_reproducible):
            return None
        self._optimizer, self._settings = optimizer, settings
        try:
            return replayer.update(self, arrays + self.numbers, state)
        finally:
            self._optimizer = None

    def _follow_scheduler(self, given: dict[str, Any]) -> bool:
        """Take up new values of the live floats, if nothing else has changed."""
        floats = {key: x for key in self._live if type(x := given.get(key)) is float and x}
        if self._given is None or not _are_equal(given, self._given | floats):
            return False
        self._given |= floats
        self._live |= floats
        self.numbers = [np.array(float(x)) for x in leaves(self._live)]
        return True

    def _describe(self, optimizer: Any, settings: dict[str, Any]) -> None:
        needs_proof = not (optimizer.elementwise and is_our_rule(optimizer))
        names = settings.keys() - {"params"} if needs_proof else optimizer.defaults
        self._live = {key: settings[key] for key in optimizer.live_settings if settings.get(key)}
        fixed = {key: settings.get(key) for key in sorted(names, key=str) if key not in self._live}
        self._identity = (self._identity or object()) if needs_proof else None
        self.key = type(optimizer), self._identity, repr([fixed, map_leaves(bool, self._live)])
        others = [x for x in leaves([fixed, self._live]) if not isinstance(x, _PLAIN)]
        if any(needs_proof or hasattr(x, "shape") for x in others):  # it may change unseen
            self.refuse()
        else:
            self.numbers = [np.array(float(x)) for x in leaves(self._live)]

    def is_ready(self) -> bool:
        """Whether it may be traced now. First it must have run once and left its proof intact."""
        if self._identity is None or self._proof is not None:
            return True
        self._proofs += 1
        unlike = {name for name in dir(np.ndarray) if name[0] != "_"} - {*_ALIKE.split()}
        prove = load("tinygrad_mlp.compiler.runtime.proofs").prove
        self._proof = prove(self._optimizer.update, unlike) if self._proofs <= _PROOFS else None
        self._is_refused |= self._proof is None
        return False

    def refuse(self) -> None:
        """It cannot be compiled, so it runs on NumPy from now on."""
        self._is_refused = True

    def __call__(self, *given: Tensor) -> list[Tensor]:
        """The new parameters, from the old, the gradients, the numbers and the state."""
        rest, optimizer = iter(given), self._optimizer
        params = [next(rest).clone() for _ in self._params]
        grads = [next(rest) for _ in params]
        settings = self._settings | map_leaves(lambda _: next(rest), self._live)
        shared = {"step": next(rest).add_(1)[0]} if "step" in self._keys else {}
        states = [shared | {key: next(rest) for key in self._keys if key != "step"} for _ in params]
        added = optimizer._step_traced(params, grads, states, settings)
        most = max(len(optimizer.state.get(p, ())) for p in self._params)
        if any(added) or (most > len(self._keys) and not optimizer.elementwise):
            raise ValueError("the rule keeps state that initial_state() does not name")
        return params


def _are_equal(settings: dict[str, Any], others: Any) -> bool:
    try:
        return bool(settings == others)
    except (ValueError, RuntimeError):  # a setting is an array or a tensor
        return False
